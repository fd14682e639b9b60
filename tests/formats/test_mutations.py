"""Cut, flipped and lying files give the right data or an ml.Error. Kernels check their bounds under pytest."""

import gzip
import struct
import zlib
from contextlib import suppress

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maskloom as ml
from maskloom.batch import IGNORE
from maskloom.formats.tfrecord.example import parse_example
from maskloom.stream.row_maker import find_fault
from tests import toy
from tests.formats import naive
from tests.formats.support import as_rows, documents_of, read_all
from tests.formats.test_tfrecord import PACK

pytestmark = pytest.mark.filterwarnings("ignore::maskloom.DataWarning")
ROWS = naive.bert_rows(4)
BIG = [0, 1, 127, 2**31 - 1, 2**31, 2**32, 2**40, 2**63 - 1, 2**63, 2**64 - 17, 2**64 - 1]

# A place is a share of the length, so that one strategy serves every file.
places = st.integers(0, 9999).map(lambda place: place * 7919 % 10_000 / 10_000)
lies = st.sampled_from(BIG).flatmap(lambda big: st.sampled_from([struct.pack("<Q", big), naive.varint(big)]))
edit = st.one_of(
    st.tuples(st.just("flip"), places, st.integers(0, 7)),
    st.tuples(st.just("cut"), places, st.none()),
    st.tuples(st.sampled_from(["overwrite", "insert"]), places, lies | st.binary(min_size=1, max_size=4)),
)
edits = st.lists(edit, min_size=1, max_size=2)


def mutated(data, edits):
    data = bytearray(data)
    for kind, place, value in edits:
        at = int(place * len(data))
        if kind == "cut" or not data:
            del data[at:]
        elif kind == "flip":
            data[at] ^= 1 << value
        else:
            data[at : at + len(value) * (kind == "overwrite")] = value
    return bytes(data)


def assert_sound(examples):
    assert find_fault(examples, 2**31) is None
    assert (examples.bounds[:, 0] == 0).all()
    assert (
        (examples.bounds[:, :-1] <= examples.second_starts) & (examples.second_starts <= examples.bounds[:, 1:])
    ).all()
    assert (examples.inputs[np.arange(examples.shape.seq_len) >= examples.lengths[:, None]] == 0).all()


@settings(max_examples=200)
@given(edits, st.sampled_from([bytes, lambda data: gzip.compress(data, mtime=0), zlib.compress]))
def test_a_damaged_tfrecord_never_gives_a_wrong_row(edits, compress):
    path = toy.new_folder() / "a.tfrecord"
    naive.write_tfrecord(path, ROWS)
    path.write_bytes(mutated(compress(path.read_bytes()), edits))
    with suppress(ml.Error):
        rows = as_rows(ml.open(path))
        assert rows == ROWS[: len(rows)]  # a cut between two records leaves a valid file


@pytest.mark.parametrize("length", BIG)
def test_a_lying_length_with_a_true_crc_is_an_error(tmp_path, length):
    record = naive.example(ROWS[0])
    (tmp_path / "a").write_bytes(naive.frame(record) + naive.frame(record, length) + naive.frame(record))
    with pytest.raises(ml.DataError, match=r"record [23]"):
        read_all(tmp_path / "a")


@settings(max_examples=500)
@given(edits, st.booleans(), st.booleans(), st.sampled_from([ROWS[0], PACK]))
def test_a_damaged_example_with_a_true_crc_is_refused_or_read_as_python_reads_it(edits, packed, first, row):
    path, good = toy.new_folder() / "a.tfrecord", naive.example(row, packed)
    bad = mutated(good, edits)
    path.write_bytes(naive.frame(bad if first else good) + naive.frame(bad))
    with suppress(ml.Error):
        examples = read_all(path)
        assert_sound(examples)
        if row is not PACK:
            features, length = parse_example(bad), examples.lengths[1]
            assert examples.inputs[1, :length].tolist() == features["input_ids"][:length].tolist()
            targets = features["masked_lm_ids"][features["masked_lm_weights"] > 0]
            assert set(examples.labels[1].tolist()) - {IGNORE} == set(targets.tolist())


@given(edits)
def test_a_damaged_index_never_gives_a_wrong_row(edits):
    path = toy.new_folder() / "a.tfrecord"
    starts = naive.write_tfrecord(path, ROWS)
    index = b"".join(b"%d %d\n" % (start, size) for start, size in zip(starts, np.diff(starts), strict=False))
    path.with_suffix(".index").write_bytes(mutated(index, edits))
    try:
        assert as_rows(ml.open(path)) == ROWS
    except ml.DataError as error:
        assert "a.index" in str(error)


DOCUMENTS = toy.documents(5, sentences=3)


@settings(max_examples=200)
@given(edits, st.sampled_from([".idx", ".bin"]), st.sampled_from([4, 8]))
def test_damaged_megatron_files_give_what_they_now_hold_or_an_error(edits, suffix, code):
    index = toy.new_folder() / "a.idx"
    naive.write_megatron(index, DOCUMENTS, code)
    index.with_suffix(suffix).write_bytes(mutated(index.with_suffix(suffix).read_bytes(), edits))
    with suppress(ml.Error):
        corpus = ml.open(index, toy.tokenizer())
        examples = toy.rows(ml.Loader(corpus, 12, objective=ml.MLM(unit="word")))
        assert find_fault(examples, len(toy.VOCABULARY)) is None
        assert documents_of(corpus) == naive.read_megatron(index)
        assert suffix == ".bin" or np.concatenate(list(corpus)).tolist() == toy.arrays(DOCUMENTS)[0].tolist()


@given(edits, st.booleans())
def test_a_damaged_raw_shard_gives_sound_rows_or_an_error(edits, masked):
    path = toy.new_folder() / "0.npy"
    rows = [[0, 7, number, 5, 4, 7, 5, 6, 7, 0, 1, 0] for number in range(6)]
    path.write_bytes(mutated(np.array(rows, "<u2").tobytes(), edits))
    with suppress(ml.Error):
        assert_sound(read_all(path, seq_len=3 if masked else 9, masked=masked))


@settings(max_examples=150)
@given(edits)
def test_a_damaged_epoch_file_never_gives_unsound_rows(edits):
    path = toy.new_folder() / "epoch_0.json"
    naive.write_jsonl(path, ROWS)
    path.write_bytes(mutated(path.read_bytes(), edits))
    with suppress(ml.Error):
        examples = read_all(path, toy.tokenizer())
        assert len(examples) == len(ROWS)
        assert_sound(examples)


@given(places)
def test_a_cut_hdf5_file_is_an_error(place):
    path = toy.new_folder() / "a.hdf5"
    naive.write_hdf5(path, ROWS)
    path.write_bytes(mutated(path.read_bytes(), [("cut", place, None)]))
    with pytest.raises(ml.DataError, match=r"a.hdf5"):
        read_all(path)
