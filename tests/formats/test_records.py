"""What all records get, whatever their format."""

import pickle
import shutil

import numpy as np
import pytest

import maskloom as ml
from tests import toy
from tests.formats import naive
from tests.formats.support import as_rows, whole

ROWS = naive.bert_rows(24)


@pytest.fixture(params=naive.WRITERS)
def path(request, tmp_path):
    naive.WRITERS[request.param](tmp_path / request.param, ROWS)
    return tmp_path / request.param


@pytest.fixture
def records(path):
    return ml.open(path, toy.tokenizer())


def test_rows_and_widths_are_as_stored(records):
    assert as_rows(records) == ROWS
    assert repr(records).endswith("24 pairs, seq_len=16, max_predictions=4)")
    assert list(records[-1]["segment_ids"])[:5] == ROWS[-1]["segment_ids"][:5]
    assert (records.origin(5).file, records.origin(5).line) == (str(records.paths[0]), 6)
    for index in (24, -25):
        with pytest.raises(IndexError):
            records[index]
        with pytest.raises(IndexError):
            records.read(np.array([index]))


def test_ranks_share_one_shuffle_and_resume_anywhere(records):
    in_order = toy.fingerprints([whole(records, "hf")])
    shuffled = toy.fingerprints(ml.Loader(records, batch_size=6, threads=2))
    assert shuffled != in_order and sorted(shuffled) == sorted(in_order)
    second = ml.Loader(records, batch_size=3, rank=1, world_size=2)
    assert toy.fingerprints([next(iter(second))]) == shuffled[3:6]
    resumed = ml.Loader(pickle.loads(pickle.dumps(records)), batch_size=2)
    resumed.load_state_dict(second.state_dict())
    assert toy.fingerprints(resumed) == shuffled[6:]


def test_an_objective_masks_the_original_tokens_anew(records):
    stored, fresh = whole(records, "triple"), whole(records, "triple", objective=ml.MLM(rate=0.3))
    assert toy.MASK not in stored["target"]
    np.testing.assert_array_equal(fresh["target"], stored["target"])
    assert (fresh["mask"] != stored["mask"]).any() and (fresh["target"][fresh["mask"]] > toy.MASK).all()
    assert fresh["meta"].tolist() == [[index, 0] for index in range(24)]


def test_the_static_layout_is_the_stored_features_rearranged(records):
    batch = whole(records, ml.layouts.Static(micro_batch_size=4, int_dtype="int32", float_dtype="float16"))
    stored = {name: np.array([row[name] for row in ROWS]) for name in ROWS[0]}
    expected = {
        "input_ids": stored["input_ids"],
        "segment_ids": stored["segment_ids"],
        "input_mask": (stored["input_mask"].reshape(24, 1, 1, 16) - 1) * 1e3,
        "masked_lm_positions": (stored["masked_lm_positions"] + np.arange(24)[:, None] % 4 * 16).ravel(),
        "masked_lm_labels": np.where(stored["masked_lm_weights"], stored["masked_lm_ids"], -1).ravel(),
        "next_sentence_labels": stored["next_sentence_labels"].ravel(),
        "masked_lm_scale": stored["masked_lm_weights"].sum(axis=1, keepdims=True),
        "position_ids": np.tile(np.arange(16), (24, 1)),
    }
    assert list(batch) == list(expected)
    for name, values in expected.items():
        np.testing.assert_array_equal(
            batch[name], values.astype("f2" if values.dtype.kind == "f" else "i4"), strict=True
        )


def test_the_digest_is_of_content_alone(path, records, tmp_path_factory):
    copy = shutil.copytree(path.parent, tmp_path_factory.mktemp("elsewhere") / "copy") / path.name
    assert ml.open(copy, toy.tokenizer()).digest == records.digest
    saved, state = pickle.dumps(ml.open(copy, toy.tokenizer())), ml.Loader(records).state_dict()
    naive.WRITERS[path.name](copy, [*ROWS[:10], ROWS[11], ROWS[10], *ROWS[12:]])
    with pytest.raises(ml.StateError):
        ml.Loader(ml.open(copy, toy.tokenizer())).load_state_dict(state)
    with pytest.raises(ml.DataError, match="has changed since it was opened"):
        pickle.loads(saved)


@pytest.mark.parametrize("name", ["input_ids", "masked_lm_ids"])
def test_check_names_a_record_with_an_id_outside_the_vocabulary(tmp_path, name):
    rows = naive.bert_rows(8)
    rows[5][name][0] = 70_000
    naive.write_tfrecord(tmp_path / "a", rows)
    records = ml.open(tmp_path / "a", toy.tokenizer())
    assert as_rows(records) == rows
    with pytest.raises(ml.DataError, match=r"a:6, .* 70000 .*vocabulary of 256"):
        whole(records, check=True)
    with pytest.raises(ml.DataError, match=r"a, record 6: token id 70000"):
        whole(records, objective=ml.MLM())
    with pytest.raises(ml.OptionError, match="tokenizer="):
        whole(ml.open(tmp_path / "a"), check=True)


def test_check_passes_good_records(records):
    assert whole(records, check=True)["input_ids"].tolist() == [row["input_ids"] for row in ROWS]
