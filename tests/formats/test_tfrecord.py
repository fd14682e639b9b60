import gzip
import os
import random
import subprocess
import sys
import zlib
from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.formats.tfrecord import offsets
from maskloom.formats.tfrecord.crc import ends_in_crc
from tests import toy
from tests.formats import naive
from tests.formats.support import as_rows, flip, read_all, whole

ROWS = naive.bert_rows(12)


@pytest.fixture
def path(tmp_path):
    return tmp_path / "a.tfrecord"


def write_index(path, starts):
    path.with_suffix(".index").write_text("".join(f"{start} {end - start}\n" for start, end in pairwise(starts)))


@given(st.binary(max_size=70))
def test_the_crc_matches_the_naive_one(data):
    assert ends_in_crc(data + naive.masked_crc(data))
    assert not ends_in_crc(data + naive.masked_crc(data + b"x"))


PORTABLE = """
import sys, numba, numpy as np
from maskloom.formats.tfrecord import crc, numbers

data, out = sys.stdin.buffer.read(), np.empty(50, np.int32)
read = numba.njit(lambda data, out, scratch: numbers._short_integers(data, out, scratch))
count = read(np.frombuffer(data[:-4], np.uint8), out, np.empty(200, np.int32))
print(crc.ends_in_crc(data), crc.ends_in_crc(data[1:]), out[:count].tolist())
"""


def test_a_processor_without_the_crc_and_shuffle_instructions_gets_the_same():
    ids = [7**power % 20_011 >> power % 9 for power in range(50)]
    data = bytes(2) + b"".join(map(naive.varint, ids))
    options = {"input": data + naive.masked_crc(data), "env": os.environ | {"NUMBA_CPU_NAME": "generic"}}
    output = subprocess.check_output([sys.executable, "-c", PORTABLE], **options)
    assert output.decode() == f"True False {ids}\n"


@given(st.sampled_from([7, 14, 21, 31]), st.integers(1, 90))
def test_ids_of_every_length_are_read_as_the_naive_writer_wrote_them(bits, count):
    ids = [random.Random(count + place).getrandbits(bits) >> place * 5 % bits for place in range(count)]
    path = toy.new_folder() / "a"
    widths = {"input_ids": ids, "input_mask": [1] * count, "segment_ids": [0] * count}
    naive.write_tfrecord(path, [ROWS[0] | widths | {"masked_lm_weights": [0.0] * 4}])
    assert read_all(path).inputs.tolist() == [ids]


@given(st.permutations(list(ROWS[0])), st.booleans(), st.booleans(), st.integers(0, 2**31 - 1))
def test_features_come_in_any_order_packed_or_not_and_among_others(names, packed, name_last, id):
    rows = [{**row, "input_ids": [id, *row["input_ids"][1:]]} for row in ROWS[:3]]
    others = {"url": [b"x"], "input_idz": [2**40], "score": [0.5]}
    path = toy.new_folder() / "a"
    naive.write_tfrecord(
        path, [others | {name: row[name] for name in names} for row in rows], packed=packed, name_last=name_last
    )
    records = ml.open(path)
    assert as_rows(records) == rows
    assert {name: list(values) for name, values in records[-1].items()} == rows[-1] | others


@pytest.mark.parametrize("compress", [gzip.compress, zlib.compress])
def test_compressed_files_are_the_same_data_and_nothing_is_written_beside_them(path, compress):
    starts = naive.write_tfrecord(path, ROWS)
    data, compressed = path.read_bytes(), path.with_name("no-suffix")
    compressed.write_bytes(compress(data[: starts[3] + 5]) + compress(data[starts[3] + 5 :]))
    assert as_rows(ml.open(compressed)) == ROWS
    assert ml.open(compressed).digest == ml.open(path).digest
    assert sorted(path.parent.iterdir()) == [path, compressed]
    compressed.write_bytes(compress(data)[:-5])
    with pytest.raises(ml.DataError, match="no-suffix: can't be decompressed"):
        ml.open(compressed)


def test_a_length_that_spells_zlibs_signature_is_still_a_length(path):
    rows = ({**ROWS[0], "filling": [bytes(size)]} for size in range(300))
    naive.write_tfrecord(path, [next(row for row in rows if len(naive.example(row)) == 0x178)])
    assert path.read_bytes()[:2] == zlib.compress(b"", 1)[:2]
    assert as_rows(ml.open(path)) == ROWS[:1]


def test_a_file_short_of_its_last_five_bytes_names_the_record(path):
    starts = naive.write_tfrecord(path, ROWS)
    os.truncate(path, starts[-1] - 5)
    with pytest.raises(ml.DataError, match=r"a.tfrecord, record 12 .*the file ends before"):
        ml.open(path)


def test_a_flipped_bit_anywhere_in_a_record_names_it(path):
    starts = naive.write_tfrecord(path, ROWS)
    for at in range(starts[6], starts[7]):
        flip(path, at, 1 << at % 8)
        with pytest.raises(ml.DataError, match=r"a.tfrecord, record 7\b.* does not match its CRC"):
            read_all(path)
        flip(path, at, 1 << at % 8)


def test_crcs_can_be_turned_off(path):
    flip(path, naive.write_tfrecord(path, ROWS)[2] - 1)
    assert as_rows(ml.open(path, check_crc=False)) == ROWS


def test_twenty_slots_read_as_ten_gives_both_numbers(path):
    twenty, ten = naive.bert_rows(2, 32, 20), naive.bert_rows(2, 32, 10)
    naive.write_tfrecord(path, twenty)
    with pytest.raises(ml.OptionError, match="max_predictions=10, but its records have 20"):
        ml.open(path, max_predictions=10)
    naive.write_tfrecord(path.with_stem("b"), ten + twenty)
    with pytest.raises(ml.DataError, match=r"b.tfrecord: .* 10 prediction slots, but .*a.tfrecord .* 20 prediction"):
        ml.open(path.parent)
    with pytest.raises(ml.DataError, match="record 3: its masked_lm_positions has 20 values, not 10"):
        read_all(path.with_stem("b"))


def test_records_of_another_kind_list_their_features(path):
    naive.write_tfrecord(path, [{"image": [b"png"], "label": [3]}])
    with pytest.raises(ml.DataError, match="its features are 'image', 'label'"):
        ml.open(path)


@pytest.mark.parametrize(
    ("name", "place", "value", "message"),
    [
        ("input_ids", 1, 2**32 + 5, "holds 4294967301"),
        ("input_ids", 1, -7, "negative id"),
        ("masked_lm_ids", 0, -100, "negative id"),
        ("input_mask", 1, 0, "input mask"),
        ("input_mask", 1, 3, "input mask"),
        ("segment_ids", 0, 1, "segment ids"),
        ("masked_lm_positions", 0, 15, "outside its tokens"),
        ("masked_lm_positions", 0, 16, "outside its tokens"),
        ("masked_lm_positions", 0, -1, "outside its tokens"),
        ("masked_lm_weights", 0, 0.5, "holds 0.5"),
        ("masked_lm_weights", 0, float("nan"), "holds nan"),
        ("masked_lm_weights", 0, 2.0, "weight is neither"),
        ("next_sentence_labels", 0, 2, "next-sentence label"),
    ],
)
def test_a_record_that_makes_no_sense_is_named_whatever_its_crc(path, name, place, value, message):
    rows = naive.bert_rows(5)
    rows[3][name][place] = value
    naive.write_tfrecord(path, rows)
    with pytest.raises(ml.DataError, match=f"a.tfrecord, record 4: .*{message}"):
        read_all(path)


def test_a_slot_is_unused_by_its_weight_and_not_by_its_position(path):
    slots = {"masked_lm_positions": [0, 2, -1, 0], "masked_lm_ids": [7, 8, 9, 0], "masked_lm_weights": [1.0, 0, 0, 0]}
    naive.write_tfrecord(path, [ROWS[0] | slots])
    assert read_all(path).labels[0].tolist() == [7] + [-100] * 15


def test_an_index_spares_the_scan(path, monkeypatch):
    write_index(path, naive.write_tfrecord(path, ROWS))
    monkeypatch.delattr(offsets, "_scan")
    assert as_rows(ml.open(path)) == ROWS


@pytest.mark.parametrize("text", ["", "0 1 2\n", "\xff", "0 99999999999999999999999\n", "-5 5\n", None])
def test_an_index_of_something_else_is_refused_until_it_is_deleted(path, text):
    write_index(path, naive.write_tfrecord(path, ROWS[::-1]))
    if text is not None:
        path.with_suffix(".index").write_text(text)
    naive.write_tfrecord(path, ROWS)
    with pytest.raises(ml.DataError, match=r"a.index lists.*delete the index"):
        ml.open(path)
    path.with_suffix(".index").unlink()
    assert as_rows(ml.open(path)) == ROWS


@pytest.mark.parametrize("kept", [0, 3])
def test_a_file_cut_between_two_records_is_refused_by_its_index(path, kept):
    write_index(path, starts := naive.write_tfrecord(path, ROWS))
    naive.write_tfrecord(path.with_stem("b"), ROWS)
    os.truncate(path, starts[kept])
    for named in (path, path.parent):
        with pytest.raises(ml.DataError, match=r"a\.index lists"):
            ml.open(named)


def test_an_empty_files_index_and_one_that_only_shares_a_stem_are_no_fault(path):
    path.touch()
    path.with_suffix(".index").touch()
    naive.write_tfrecord(path.with_suffix(".00001"), ROWS)
    assert as_rows(ml.open([path, path.with_suffix(".00001")])) == ROWS


@pytest.mark.parametrize("check_crc", [True, False])
def test_an_index_that_lies_between_the_spot_checks_is_caught_when_read(path, monkeypatch, cache_everything, check_crc):
    monkeypatch.setattr(offsets, "_SPOT_CHECKS", 2)
    starts = naive.write_tfrecord(path, ROWS)
    write_index(path, starts[:5] + starts[6:])
    with pytest.raises(ml.DataError, match=r"record 5: .*a.index says"):
        read_all(path, check_crc=check_crc)
    path.with_suffix(".index").unlink()
    assert as_rows(ml.open(path)) == ROWS


def test_offsets_past_four_gigabytes_are_read(path):
    """The file is sparse: its second record is a hole."""
    hole = 2**32 + 5
    with open(path, "wb") as file:
        file.write(naive.frame(naive.example(ROWS[0])) + naive.frame(b"", hole)[:12])
        file.seek(hole + 4, os.SEEK_CUR)
        file.write(naive.frame(naive.example(ROWS[1])))
    assert ml.open(path).read(np.array([2, 0])).inputs.tolist() == [ROWS[1]["input_ids"], ROWS[0]["input_ids"]]
    path.unlink()


PACK = {
    "packed_input_ids": [4, 3, 11, 3, 12, 3, 4, 3, 0, 0, 2, 2],
    "packed_input_mask": [1, 1, 1, 1, 2, 2, 2, 2, 0, 0, 2, 1],
    "packed_segment_ids": [0, 0, 1, 1, 0, 0, 1, 1, 0, 0, 0, 0],
    "packed_position_ids": [1, 2, 3, 4, 1, 2, 3, 4, 0, 0, 0, 0],
    "packed_masked_lm_positions": [0, 6, 0],
    "packed_masked_lm_ids": [10, 13, 0],
    "packed_masked_lm_mask": [1.0, 2.0, 0.0],
    "packed_next_sentence_labels": [0, 0, 1],
    "packed_next_sentence_mask": [0.0, 1.0, 1.0],
}


def test_a_graphcore_pack_becomes_framed_sequences(path):
    naive.write_tfrecord(path, [PACK])
    batch = {name: values[0].tolist() for name, values in whole(ml.open(path), "segments").items()}
    assert batch["input_ids"] == [2, 4, 3, 11, 3, 2, 12, 3, 4, 3, 0, 0]
    assert batch["labels"] == [-100, 10, *[-100] * 6, 13, *[-100] * 3]
    assert batch["token_type_ids"] == [0, 0, 0, 1, 1, 0, 0, 0, 1, 1, 0, 0]
    assert (batch["cls_positions"], batch["next_sentence_label"]) == ([0, 5, 0], [1, 0, -100])


@pytest.mark.parametrize(
    ("name", "place", "value"),
    [
        ("input_mask", 0, 4),
        ("input_mask", 0, 2),
        ("position_ids", 1, 1),
        ("segment_ids", 0, 1),
        ("masked_lm_positions", 0, 12),
        ("masked_lm_positions", 0, 8),
        ("next_sentence_mask", 0, 1.0),
    ],
)
def test_a_pack_that_makes_no_sense_is_named(path, name, place, value):
    values = list(PACK[f"packed_{name}"])
    values[place] = value
    naive.write_tfrecord(path, [PACK, PACK | {f"packed_{name}": values}])
    with pytest.raises(ml.DataError, match=r"a.tfrecord, record 2: "):
        read_all(path)
