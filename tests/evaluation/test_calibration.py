import numpy as np
import pytest
import torch
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.evaluation import CalibrationLoader
from tests.evaluation.tiny import tiny, tokenizer
from tests.support import BERT, GPT2, PROSE

EOS = 50256
TEXTS = [text[:600] for text in PROSE[:30]]


def load(data, name=GPT2, **options):
    return CalibrationLoader(data, tokenizer(name), framework="numpy", **options)


def rows(loader):
    return np.concatenate([batch["input_ids"] for batch in loader]).tolist()


@pytest.mark.parametrize("pad", [False, True])
def test_five_samples_are_the_same_five_at_any_batch_size(pad):
    options = {"samples": 5, "seq_len": 32, "pad": pad}
    loader = load(TEXTS, batch_size=4, **options)
    assert (len(loader), [batch["input_ids"].shape for batch in loader]) == (2, [(4, 32), (1, 32)])
    for batch_size in (1, 5, 64):
        assert rows(load(TEXTS, batch_size=batch_size, **options)) == rows(loader)
    assert rows(load(TEXTS, seed=1, **options)) != rows(loader)
    assert rows(load(TEXTS, **{**options, "samples": 9}))[:5] == rows(loader)


@given(st.lists(st.lists(st.integers(0, 99), max_size=12), min_size=1, max_size=8), st.integers(1, 9))
def test_windows_are_a_cut_of_the_joined_documents_and_none_comes_twice(documents, width):
    joined = [id for document in documents if document for id in [*document, EOS]][:-1]
    windows = [joined[start : start + width] for start in range(0, len(joined) - width + 1, width)]
    if windows:
        loader = load(documents, samples=len(windows), seq_len=width)
        assert sorted(rows(loader)) == sorted(windows)
        assert all(batch["attention_mask"].all() for batch in loader)
    with pytest.raises(ml.OptionError, match=f"only {len(windows)} windows"):
        load(documents, samples=len(windows) + 1, seq_len=width)


def test_samples_come_from_all_over_the_data():
    drawn = [row[0] for row in rows(load([list(range(10_000))], samples=400, seq_len=1))]
    assert np.histogram(drawn, 4, (0, 10_000))[0].min() > 70


def test_lengths_two_and_ten_together_get_a_mask_that_keeps_a_real_eos():
    loader = load([[5, EOS], [], list(range(10))], samples=2, seq_len=10, batch_size=2, pad=True)
    [(inputs, labels)] = loader.as_tuples()
    assert sorted(inputs["attention_mask"].tolist()) == [[1] * 2 + [0] * 8, [1] * 10]
    assert sorted(labels.tolist()) == [list(range(10)), [5, EOS] + [-100] * 8]
    assert list(inputs) == list(loader.example_inputs) == ["input_ids", "attention_mask"]


@pytest.mark.parametrize("pad", [False, True])
def test_rows_are_framed_after_cutting(pad):
    assert {(row[0], row[-1], len(row)) for row in rows(load(TEXTS, BERT, samples=9, seq_len=8, pad=pad))} == {
        (101, 102, 8)
    }


@pytest.mark.parametrize("pad", [False, True])
def test_a_corpus_or_a_side_of_one_gives_the_samples_of_its_documents(tmp_path, pad):
    corpus = ml.build(TEXTS, tmp_path / "corpus", tokenizer=tokenizer(GPT2), workers=1, shard_tokens=1000)
    side, options = corpus.split(0.5)[1], {"samples": 5, "seq_len": 200, "pad": pad}
    assert rows(load(corpus, **options)) == rows(load(TEXTS, **options))
    assert rows(load(corpus, limit=20, **options)) == rows(load(TEXTS[:20], **options))
    assert rows(load(side, **options)) == rows(load(list(side), **options))


def test_pairs_can_be_looped_over_again_and_have_a_batch_size():
    loader = load(TEXTS, samples=3, seq_len=8, batch_size=2)
    pairs = loader.as_tuples()
    assert (len(pairs), pairs.batch_size) == (2, 2)
    assert [row for ids, _ in pairs for row in ids.tolist()] == rows(loader)
    assert [row for _, labels in pairs for row in labels.tolist()] == rows(loader)


@pytest.mark.parametrize("pad", [False, True])
def test_run_fn_shows_every_sample_as_example_inputs_does_without_dropout_or_gradients(pad):
    model, name = tiny("gpt2")
    loader, calls = CalibrationLoader(TEXTS, tokenizer(name), 5, 16, 4, pad=pad), []

    def watch(module, positional, named):
        assert not module.training and not torch.is_grad_enabled()
        calls.append(named or positional)

    model.train().register_forward_pre_hook(watch, with_kwargs=True)
    loader.run_fn(model)
    assert torch.cat([call["input_ids" if pad else 0] for call in calls]).tolist() == rows(loader)
    torch.testing.assert_close(calls[0], loader.example_inputs)
    assert model.training


@pytest.mark.parametrize(
    ("data", "options", "message"),
    [
        ([], {}, "only 0 windows"),
        (TEXTS, {"pad": True}, "only 30 documents"),
        (TEXTS, {"samples": 0}, "samples=0"),
        (TEXTS, {"name": BERT, "seq_len": 2}, "at least 3"),
    ],
)
def test_too_little_data_or_room_is_refused(data, options, message):
    with pytest.raises(ml.OptionError, match=message):
        load(data, **options)
