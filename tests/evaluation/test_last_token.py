import gzip
import json
import pickle

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.evaluation import LastTokenLoader
from tests.evaluation.tiny import TEXTS, reference_tokenizer, tokenizer
from tests.support import BERT, GPT2


def load(data, name=GPT2, **options):
    return LastTokenLoader(data, tokenizer(name), framework="numpy", **options)


def rows(loader):
    """Each passage's (ids, labels, label indices), without padding, in input order."""
    found = {}
    for batch in loader:
        for row, passage in enumerate(batch["passages"]):
            labels, indices = np.atleast_1d(batch["labels"][row], batch["label_indices"][row])
            ids = batch["input_ids"][row][batch["attention_mask"][row] == 1]
            assert passage == -1 or passage not in found
            found[passage] = ids.tolist(), labels[labels != -100].tolist(), indices[labels != -100].tolist()
    return [found[passage] for passage in sorted(found) if passage >= 0]


@given(
    st.lists(st.lists(st.sampled_from([5, 6, 50256]), min_size=2, max_size=12), min_size=1, max_size=9),
    st.integers(1, 4),
    st.integers(1, 12),
    st.booleans(),
)
def test_rows_end_before_the_label_and_are_cut_from_the_left(passages, batch_size, width, static):
    loader = load(passages, batch_size=batch_size, **{"pad_to" if static else "seq_len": width})
    expected = [(ids[:-1][-width:], ids[-1:], [min(width, len(ids) - 1) - 1]) for ids in passages]
    assert rows(loader) == rows(loader) == expected
    assert loader.truncated == sum(len(ids) - 1 > width for ids in passages)
    assert len(loader) == len(list(loader))


@pytest.mark.parametrize("target", ["token", "word"])
def test_every_kind_of_input_gives_the_same_rows(tmp_path, target):
    import datasets

    ids = [reference_tokenizer(GPT2).encode(text) for text in TEXTS]
    (tmp_path / "lines.txt").write_bytes(("\ufeff" + " \r\n\r\n".join(TEXTS)).encode())
    (tmp_path / "a.jsonl.gz").write_bytes(gzip.compress("\n".join(json.dumps({"text": t}) for t in TEXTS).encode()))
    corpus = ml.build([f"{text} \n" for text in TEXTS], tmp_path / "corpus", tokenizer=tokenizer(GPT2), workers=1)
    dataset = datasets.Dataset.from_dict({"text": TEXTS})
    tokenized = datasets.Dataset.from_dict({"input_ids": ids}).with_format("torch")
    files = [tmp_path / "lines.txt", str(tmp_path / "a.jsonl.gz"), tmp_path / "corpus"]
    expected = rows(load(TEXTS, target=target))
    for data in [*files, ids, iter(ids), iter(TEXTS), corpus, dataset, tokenized, dataset["text"]]:
        assert rows(load(data, target=target, batch_size=3)) == expected
    assert rows(LastTokenLoader(corpus, target=target, framework="numpy")) == expected
    assert (dataset.column_names, dataset.format["type"], tokenized.format["type"]) == (["text"], None, "torch")


def test_ids_that_are_framed_and_padded_give_the_rows_of_their_text():
    encoded = reference_tokenizer(BERT)(TEXTS, padding=True)
    records = [
        {"input_ids": ids, "attention_mask": encoded["attention_mask"][n]} for n, ids in enumerate(encoded["input_ids"])
    ]
    assert rows(load(records, BERT)) == rows(load(TEXTS, BERT))


def test_masked_rows_hide_every_piece_of_the_word_and_keep_their_frame_when_cut():
    [(ids, labels, indices)] = rows(load(["one two three four unaffable"], BERT, target="word", seq_len=8))
    assert tokenizer(BERT).pieces(ids) == ["[CLS]", "three", "four", "[MASK]", "[MASK]", "[MASK]", ".", "[SEP]"]
    assert (tokenizer(BERT).decode(labels), indices) == ("unaffable", [3, 4, 5])


@pytest.mark.parametrize(("text", "options"), [("one two!", {}), ("one two three", {"ending": ""})])
def test_no_full_stop_follows_masks_that_hide_punctuation_or_an_empty_ending(text, options):
    [(ids, _, _)] = rows(load([text], BERT, **options))
    assert tokenizer(BERT).pieces(ids) == ["[CLS]", "one", "two", "[MASK]", "[SEP]"]


def test_an_ending_follows_the_masks_and_takes_room_from_the_context():
    [(ids, _, indices)] = rows(load(["one two three"], BERT, ending=".", seq_len=5))
    assert (tokenizer(BERT).pieces(ids), indices) == (["[CLS]", "two", "[MASK]", ".", "[SEP]"], [2])


@pytest.mark.parametrize("name", [GPT2, BERT])
def test_the_last_word_is_what_follows_the_last_space(name):
    [(_, labels, _)] = rows(load(["it is  well-known \n"], name, target="word"))
    assert tokenizer(name).decode(labels).replace(" ", "") == "well-known"


@pytest.mark.parametrize("target", ["token", "word"])
def test_pad_to_gives_every_batch_one_shape_and_tuples_no_filler(target):
    loader = load(TEXTS, batch_size=7, pad_to=96, pad_id=1, target=target)
    batches = list(loader)
    assert len({tuple(array.shape for array in batch.values()) for batch in batches}) == 1
    assert np.concatenate([batch["passages"] for batch in batches]).tolist() == [*range(16), *[-1] * 5]
    assert (batches[-1]["labels"][2:] == -100).all() and (batches[0]["input_ids"][:, -1] == 1).all()
    tuples = loader.as_tuples()
    assert (len(tuples), tuples.batch_size) == (3, 7)
    assert [ids.shape for ids, _, _ in tuples] == [ids.shape for ids, _, _ in tuples] == [(7, 96), (7, 96), (2, 96)]


def test_rows_are_grouped_by_length():
    assert [batch["input_ids"].shape for batch in load([[1] * 3, [1] * 30] * 2, batch_size=2)] == [(2, 29), (2, 2)]


def test_a_batch_is_the_callers_to_change_and_a_loader_can_be_pickled():
    loader = load(TEXTS)
    expected = rows(loader)
    for array in next(iter(loader)).values():
        array[...] = 0
    assert rows(loader) == rows(pickle.loads(pickle.dumps(loader))) == expected


def test_padded_tuples_for_a_masked_model_are_refused_as_they_have_no_mask():
    with pytest.raises(ml.OptionError, match="no attention mask"):
        load(TEXTS, BERT, batch_size=4).as_tuples()
    assert len(list(load(TEXTS, BERT, batch_size=1).as_tuples())) == len(TEXTS)


def test_passages_with_no_context_or_no_room_are_counted():
    with pytest.warns(ml.DataWarning, match="left out 3 of 4 passages"):
        loader = load(["Hello", "", "a b", "a antidisestablishmentarianism"], target="word", seq_len=2)
    assert (loader.skipped, [batch["passages"].tolist() for batch in loader]) == ([0, 1, 3], [[2]])


def test_limit_reads_no_further():
    assert load(([1, 2, number] for number in range(10**12)), limit=5).num_rows == 5


@pytest.mark.parametrize(
    ("content", "message"),
    [("", "it is empty"), ("Hello\n", "none of its 1 passages"), ('{"text": "a b"}\n{"body": "a"}\n', "passages:2")],
)
def test_a_file_with_nothing_to_score_or_a_bad_record_is_refused(tmp_path, content, message):
    (tmp_path / "passages").write_text(content)
    with pytest.raises(ml.InputError, match=message):
        load(tmp_path / "passages")


def test_bad_records_are_counted_when_skipping_is_asked_for():
    with pytest.warns(ml.DataWarning, match="left out 1 bad record"):
        assert load([{"body": "a b"}, {"body": None}], text_field="body", on_error="skip").num_rows == 1


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "it is empty"),
        ([[1, 2], [1, 70_000]], {}, "record 2.*70000"),
        ([[1, 2], [1.5, 2]], {}, "record 2"),
        ([[1, 2], "a b"], {}, "record 2"),
        ([[1, 2], [[1], [2, 3]]], {}, "record 2"),
        ([1, 2, 3], {}, "record 1"),
        (TEXTS, {"target": "words"}, "Did you mean 'word'"),
        (TEXTS, {"batch_size": 0}, "batch_size=0"),
        (TEXTS, {"pad_id": -1}, "pad_id=-1"),
        (TEXTS, {"masked": True}, "needs a mask token"),
        (TEXTS, {"ending": "."}, "masked models only"),
        (TEXTS, {"text_feld": "a"}, "Did you mean 'text_field'"),
    ],
)
def test_bad_input_is_named(data, options, message):
    with pytest.raises(ml.Error, match=message):
        load(data, **options)


def test_a_corpus_in_the_home_folder_is_not_taken_for_text(tmp_path, monkeypatch):
    corpus = ml.build(TEXTS, tmp_path / "corpus", tokenizer=tokenizer(GPT2), workers=1)
    monkeypatch.setenv("HOME", str(tmp_path))
    assert rows(load("~/corpus")) == rows(load(corpus))


def test_a_corpus_needs_the_same_vocabulary_but_not_the_same_roles(tmp_path):
    corpus = ml.build(TEXTS, tmp_path / "corpus", tokenizer=tokenizer(GPT2), workers=1)
    assert LastTokenLoader(corpus, ml.Tokenizer(tokenizer(GPT2), pad=0), framework="numpy").pad_id == 0
    with pytest.raises(ml.OptionError, match="another vocabulary"):
        load(corpus, BERT)
