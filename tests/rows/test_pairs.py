from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from tests import toy
from tests.support import BERT, ROBERTA, real_data
from tests.toy import CLS, SEP


def pairs(loader, epochs=1):
    """(A's source, B's source, label) of every pair."""
    positions = np.arange(epochs * loader.num_rows)
    labels = loader.row_maker.at(positions).pair_labels
    sources = [source for row in loader.row_maker.sources(positions) for source in row]
    return list(zip(sources[::2], sources[1::2], labels[labels >= 0].tolist(), strict=True))


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("window", [1, 1024])
def test_nsp_label_0_is_the_true_next_text_and_1_is_another_document(pack, window):
    rows = ml.Pairs(pack=pack)
    found = pairs(ml.Loader(toy.sample(200, 4), 48, rows=rows, shuffle_window=window, layout="segments"), epochs=4)
    for a, b, label in found:
        assert a.document != b.document if label else (a.document, a.end) == (b.document, b.start)
        assert a.end > a.start
        assert b.end > b.start
    assert np.mean([label for _, _, label in found]) == pytest.approx(0.5, abs=0.04)


def test_sop_label_1_is_swapped():
    found = pairs(ml.Loader(toy.sample(), 48, rows=ml.Pairs(task="sop")), epochs=4)
    for a, b, label in found:
        first, second = (b, a) if label else (a, b)
        assert (first.document, first.end) == (second.document, second.start)
    assert np.mean([label for _, _, label in found]) == pytest.approx(0.5, abs=0.04)


def test_an_epoch_changes_the_split_and_the_label_but_not_the_cut():
    loader = ml.Loader(toy.sample(), 64, rows=ml.Pairs(), shuffle=False)
    found = pairs(loader, epochs=2)
    both = list(zip(found[: loader.num_rows], found[loader.num_rows :], strict=True))
    assert all((one[0].document, one[0].start) == (two[0].document, two[0].start) for one, two in both)
    assert np.mean([one[0].end != two[0].end for one, two in both]) > 0.4
    assert np.mean([one[2] != two[2] for one, two in both]) > 0.4


def test_random_bs_stay_within_their_side_of_a_split():
    train, held_out = toy.sample().split(0.2)
    forbidden = {tokens.tobytes() for tokens in held_out}
    loader = ml.Loader(train, 48, rows=ml.Pairs())
    examples = toy.rows(loader)
    for row, (_, b, _) in enumerate(pairs(loader)):
        assert train[b.document].tobytes() not in forbidden
        shown = examples.tokens[row, examples.second_starts[row, 0] : examples.lengths[row] - 1]
        assert shown.tolist() == train[b.document][b.start : b.end].tolist()


@given(st.integers(0, 10**6), st.integers(5, 24), st.booleans(), st.sampled_from(["nsp", "sop"]))
def test_an_over_long_pair_never_loses_its_framing(seed, seq_len, pack, task):
    corpus = toy.corpus([*toy.documents(3, seed, sentences=3, words=30), [[5, 6], [7]], [[8, 9]]], shards=1 + seed % 3)
    loader = ml.Loader(corpus, seq_len, rows=ml.Pairs(task=task, pack=pack), shuffle_window=1, layout="segments")
    for row in toy.sequences(toy.rows(loader, 3 * loader.num_rows)):
        for sequence in row:
            assert (sequence[0], sequence[-1], sequence.count(SEP)) == (CLS, SEP, 2)
            assert 1 < sequence.index(SEP) < len(sequence) - 2


@pytest.mark.parametrize("shards", [1, 2])
def test_a_document_that_fills_its_window_still_finds_a_random_b(shards):
    corpus = toy.corpus([[[5, 6, 7]] * 3000, [[8], [9]]], shards)
    found = pairs(ml.Loader(corpus, 9, rows=ml.Pairs(short_prob=0), shuffle_window=1))
    assert {b.document for a, b, label in found if label and a.document == 0} == {1}


def test_pairs_that_cannot_be_made_are_refused_at_once():
    one_document = toy.corpus([[[5, 6], [7, 8]] * 50])
    with pytest.raises(ml.Error, match="only one document"):
        ml.Loader(one_document, 16, rows=ml.Pairs())
    assert ml.Loader(one_document, 16, rows=ml.Pairs(task="sop")).num_rows > 1
    for task in ("nsp", "sop"):
        with pytest.raises(ml.Error, match="is one sentence"):
            ml.Loader(toy.corpus([[[5, 6, 7]]] * 9), 16, rows=ml.Pairs(task=task))


def test_pairs_follow_the_tokenizers_template(tmp_path):
    corpus = ml.build([{"text": "One fish. Two fish."}], tmp_path / "c", tokenizer=ROBERTA)
    loader = ml.Loader(corpus, 16, 1, rows=ml.Pairs(task="sop"))
    text = corpus.tokenizer.decode(toy.sequences(toy.rows(loader))[0][0])
    assert text in ("<s>One fish.</s></s> Two fish.</s>", "<s> Two fish.</s></s>One fish.</s>")
    assert not loader.batch_at(0)["token_type_ids"].any()


def guessing_accuracy(first_lengths, second_lengths, last_tokens, labels, full_stop):
    """How well the best of several tables, learned on even rows, tells the labels of odd ones."""
    total, ends = first_lengths + second_lengths, last_tokens == full_stop
    scores = []
    for columns in (
        [total // 4],
        [second_lengths // 8],
        [first_lengths // 8],
        [ends],
        [total // 16, second_lengths // 16, ends],
    ):
        keys = list(zip(*columns, strict=True))
        votes = Counter()
        for key, label in zip(keys[::2], labels[::2], strict=True):
            votes[key] += 1 if label else -1
        scores.append(np.mean([(votes[key] > 0) == label for key, label in zip(keys[1::2], labels[1::2], strict=True)]))
    return max(scores)


def leak(batch, full_stop):
    lengths, second = batch["input_mask"].sum(axis=1), batch["segment_ids"].sum(axis=1)
    last = batch["input_ids"][np.arange(len(lengths)), lengths - 2]
    return guessing_accuracy(lengths - second, second, last, batch["next_sentence_labels"].reshape(-1), full_stop)


def test_lengths_and_endings_do_not_tell_the_label():
    documents = [[[*sentence, 204] for sentence in document] for document in toy.documents(300, sentences=20)]
    loader = ml.Loader(toy.corpus(documents), 64, 6000, rows=ml.Pairs(), layout="bert", last="wrap")
    assert leak(loader.batch_at(0), 204) < 0.53


def test_real_pairs_leak_less_than_googles_records(tmp_path):
    text = real_data("text/sentence-per-line.txt")
    corpus = ml.build(text, tmp_path / "c", tokenizer=BERT, split="line", document_per="paragraph")
    full_stop = corpus.tokenizer.piece_ids(["."])[0]
    ours = leak(ml.Loader(corpus, 128, 6000, rows=ml.Pairs(), layout="bert", last="wrap").batch_at(0), full_stop)
    theirs = leak(np.load(real_data("bert-records/seq128.npz")), full_stop)
    print(f"guessing the label: {ours:.1%} on ours, {theirs:.1%} on Google's")
    assert ours < min(theirs, 0.54)
