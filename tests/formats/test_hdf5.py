import sys

import h5py
import numpy as np
import pytest

import maskloom as ml
from tests.formats import naive
from tests.formats.support import as_rows, flip, read_all

ROWS = naive.bert_rows(6)
IDS = np.array([row["input_ids"] for row in ROWS])


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.hdf5"


def test_other_integer_types_and_a_column_of_labels_are_read(path):
    naive.write_hdf5(
        path, ROWS, input_ids=IDS.astype(">u2"), next_sentence_labels=[row["next_sentence_labels"] for row in ROWS]
    )
    assert as_rows(ml.open(path)) == ROWS


@pytest.mark.parametrize(
    ("replaced", "message"),
    [
        ({"input_mask": None}, "lacks input_mask; it holds 'input_ids'"),
        ({"input_ids": IDS[:5]}, r"input_mask is int8 \(6, 16\), not integers \(5, 16\)"),
        ({"input_ids": IDS + 0.5}, "input_ids is float64"),
        ({"input_ids": IDS.ravel()}, "not rows of one width"),
        ({"input_ids": IDS + 2**32 * (np.arange(6) == 2)[:, None]}, "record 3: its input_ids holds 4294967298"),
        ({"masked_lm_positions": np.full((6, 4), 16)}, "record 1: .* outside its tokens"),
        ({"masked_lm_positions": np.full((6, 4), 1)}, "two targets at one position"),
    ],
)
def test_datasets_that_make_no_sense_are_named(path, replaced, message):
    naive.write_hdf5(path, ROWS, **replaced)
    with pytest.raises(ml.DataError, match=message):
        read_all(path)


@pytest.mark.parametrize("chunks", [True, None])
def test_rows_that_were_claimed_and_never_written_are_refused(path, chunks):
    with h5py.File(path, "w") as file:
        for name, values in ROWS[0].items():
            file.create_dataset(name, (2**40, len(values)), "i4", chunks=chunks)
    with pytest.raises(ml.DataError, match="never written"):
        ml.open(path)


def test_a_link_to_another_file_is_not_followed(path):
    naive.write_hdf5(path.with_stem("b"), ROWS)
    naive.write_hdf5(path, ROWS, input_ids=None)
    with h5py.File(path, "a") as file:
        file["input_ids"] = h5py.ExternalLink(path.with_stem("b"), "input_ids")
    with pytest.raises(ml.DataError, match="lacks input_ids"):
        ml.open(path)


def test_a_damaged_chunk_is_an_error_and_leaves_nothing_in_the_cache(path, cache_root):
    naive.write_hdf5(path, ROWS)
    with h5py.File(path) as file:
        at = file["input_ids"].id.get_chunk_info(0).byte_offset
    flip(path, at + 20)
    with pytest.raises(ml.DataError, match=r"a.hdf5, from record 1: can't be read"):
        ml.open(path)
    assert not list(cache_root.glob("*/*"))


def test_without_h5py_the_error_names_the_extra(path, monkeypatch):
    naive.write_hdf5(path, ROWS)
    monkeypatch.setitem(sys.modules, "h5py", None)
    with pytest.raises(ml.MissingExtraError, match=r"\[h5py\]"):
        ml.open(path)
