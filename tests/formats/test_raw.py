import numpy as np
import pytest

import maskloom as ml
from tests.formats.support import read_all, whole


def write(folder, shards):
    for number, rows in enumerate(shards):
        np.array(rows, "<u2").tofile(folder / f"{number}.npy")


@pytest.mark.parametrize("count", [21, 22])
def test_filler_is_left_out_even_where_it_is_a_whole_shard(tmp_path, count):
    rows = [[1, 5, number, 9, 65_535, 0] for number in range(count)] + [[0] * 6] * (24 - count)
    write(tmp_path, np.reshape(rows, (12, 2, 6)))
    records = ml.open(tmp_path, seq_len=3, masked=False)
    batch = whole(records, "triple")
    assert batch["meta"].tolist() == [[65_541, number] for number in range(count)]
    assert batch["target"].tolist() == [[9, 65_535, 0]] * count and not batch["mask"].any()
    assert whole(records, "hf")["attention_mask"].all()
    assert (records[3]["tokens"].tolist(), records.origin(3).id) == ([9, 65_535, 0], 65_541)


def test_masked_rows_are_the_triple_layout(tmp_path):
    write(tmp_path, [[[0, 7, 2, 4, 6, 7, 5, 6, 7, 1, 0, 1]]])
    batch = {
        name: values.tolist() for name, values in whole(ml.open(tmp_path, seq_len=3, masked=True), "triple").items()
    }
    assert batch == {"input": [[4, 6, 7]], "target": [[5, 6, 7]], "mask": [[True, False, True]], "meta": [[7, 2]]}
    with pytest.raises(ml.DataError, match=r"2 targets. Raise max_predictions=1"):
        read_all(tmp_path, seq_len=3, masked=True, max_predictions=1)


def test_missing_or_wrong_widths_and_cut_shards_are_errors(tmp_path):
    row = [0, 7, 2, *range(5, 14)]
    write(tmp_path, [[row, row]])
    with pytest.raises(ml.OptionError, match="Give seq_len, and masked"):
        ml.open(tmp_path, seq_len=9)
    with pytest.raises(ml.DataError, match="48 bytes are no whole rows of 22"):
        ml.open(tmp_path, seq_len=8, masked=False)
    with pytest.raises(ml.DataError, match=r"0.npy, record 1: its mask"):
        read_all(tmp_path, seq_len=3, masked=True)
    write(tmp_path, [[[0] * 12, row]])
    with pytest.raises(ml.DataError, match="record 1: it is all zeros"):
        read_all(tmp_path, seq_len=9, masked=False)
    write(tmp_path, [[row, row], [row]])
    with pytest.raises(ml.DataError, match=r"1.npy: has 24 bytes and 0.npy 48"):
        ml.open(tmp_path, seq_len=9, masked=False)


def test_a_real_numpy_file_is_refused_and_never_unpickled(tmp_path):
    np.save(tmp_path / "0.npy", np.array([{}], object))
    with pytest.raises(ml.DataError, match="is a NumPy file"):
        ml.open(tmp_path, seq_len=1, masked=False)
