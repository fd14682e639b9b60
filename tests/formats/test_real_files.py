"""Files that other programs wrote."""

import h5py
import numpy as np
import pytest

import maskloom as ml
from tests.formats import naive
from tests.formats.support import documents_of, whole
from tests.support import BERT, XLMR, real_data

PLAIN = ["seq128.tfrecord", "seq512.tfrecord.gz", "graphcore_sample_text.tfrecord"]
PACKED = "graphcore_sample_text_packed.tfrecord"


def opened(name):
    with np.load(real_data(f"bert-records/{name.split('.')[0]}.npz")) as expected:
        return ml.open(real_data(f"bert-records/{name}")), dict(expected)


def assert_same(found, expected):
    assert found.keys() == expected.keys()
    for name, values in expected.items():
        np.testing.assert_array_equal(found[name], values, strict=True)


@pytest.mark.parametrize("name", [*PLAIN, PACKED])
def test_stored_features_are_what_tensorflow_read(name):
    records, expected = opened(name)
    rows = list(records)
    assert_same({name: np.stack([row[name] for row in rows]) for name in rows[0]}, expected)


@pytest.mark.parametrize("name", PLAIN)
def test_the_bert_layout_is_what_tensorflow_read(name):
    records, expected = opened(name)
    assert_same(whole(records), expected)


def test_graphcore_packs_come_out_with_each_cls_before_its_sequence():
    records, stored = opened(PACKED)
    batch = whole(records, "segments")
    assert batch["segment_ids"].max() == 2
    for row in range(len(records)):
        own = {name.removeprefix("packed_"): values[row] for name, values in stored.items()}
        used = own["masked_lm_mask"] > 0
        labels = np.full(128, -100)
        labels[own["masked_lm_positions"][used]] = own["masked_lm_ids"][used]
        numbers = range(1, own["input_mask"].max() + 1)
        places = [place for s in numbers for place in (128 - s, *np.flatnonzero(own["input_mask"] == s)[:-1])]
        expected = {"input_ids": own["input_ids"], "labels": labels, "segment_ids": own["input_mask"]}
        expected |= {"position_ids": own["position_ids"], "token_type_ids": own["segment_ids"]}
        for name, values in expected.items():
            assert batch[name][row, : len(places)].tolist() == values[places].tolist()
        pair_labels = [own["next_sentence_labels"][3 - s] if s in numbers else -100 for s in (1, 2, 3)]
        assert batch["next_sentence_label"][row].tolist() == pair_labels


def test_nvidias_file_is_what_h5py_reads():
    path = real_data("bert-records/nvidia_seq128.hdf5")
    batch = whole(ml.open(path))
    with h5py.File(path) as file:
        assert len(file["input_ids"]) == 659
        for name in file:
            np.testing.assert_array_equal(batch[name].squeeze(), file[name])
        np.testing.assert_array_equal(batch["masked_lm_weights"], file["masked_lm_positions"][:] > 0)


@pytest.mark.parametrize(
    ("name", "message"),
    [("penguins.tfrecord.gz", "features are 'body_mass_g', .*'species'"), ("not-examples.tfrecord", "not a tf.train")],
)
def test_records_of_another_kind_say_what_they_hold(name, message):
    with pytest.raises(ml.DataError, match=message):
        ml.open(real_data(f"other-records/{name}"))


def test_megatrons_sentence_files_are_read_and_written_again_byte_for_byte(tmp_path):
    index = real_data("megatron/fsi-en-bert-large-cased-small3-win10_text_sentence.idx")
    corpus = ml.open(index, BERT)
    assert documents_of(corpus) == naive.read_megatron(index)
    (written,) = ml.export(corpus, tmp_path, "megatron").files
    for suffix in (".idx", ".bin"):
        assert written.with_suffix(suffix).read_bytes() == index.with_suffix(suffix).read_bytes()


def test_megatrons_int32_documents_are_read_and_their_vocabulary_is_checked():
    index = real_data("megatron/ag_news_prompt_inputs_document.idx")
    corpus = ml.open(index, XLMR)
    assert documents_of(corpus) == naive.read_megatron(index)
    with pytest.raises(ml.DataError, match="outside the vocabulary"):
        list(ml.Loader(corpus, 128, 4, last="pad"))
