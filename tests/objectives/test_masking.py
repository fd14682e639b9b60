from itertools import pairwise

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.objectives.objective import word_ids
from tests import naive, toy
from tests.support import BERT, MBERT, MODERNBERT, PROSE, ROBERTA, XLMR
from tests.toy import MASK

UNITS = ["token", "word", "span"]
texts = st.lists(st.sampled_from([*toy.WORDS[:4], *toy.PIECES[:4], toy.UNK]), min_size=1, max_size=60)
rates = st.sampled_from([0.05, 0.15, 0.3, 0.5, 1.0])


def masked(tokens, epochs, seq_len=None, **options):
    """One text in many epochs."""
    loader = ml.Loader(toy.corpus([[tokens]]), seq_len or len(tokens) + 2, objective=ml.MLM(**options))
    return toy.rows(loader, epochs)


def targets(examples):
    return examples.labels != -100


def with_keys(tokens, objective):
    loader = ml.Loader(toy.corpus([[tokens]]), 64, objective=objective)
    keys = loader.row_maker.stream.select(np.arange(3)).keys.tolist()
    examples = toy.rows(loader, 3)
    return zip(keys, examples.inputs[:, : len(tokens) + 2].tolist(), targets(examples), strict=True)


@given(texts, rates)
def test_token_masks_match_the_naive_ones(tokens, rate):
    for key, inputs, chosen in with_keys(tokens, ml.MLM(rate=rate, mask_share=0.5, random_share=0)):
        assert (inputs, np.flatnonzero(chosen).tolist()) == naive.mask_tokens([toy.CLS, *tokens, toy.SEP], key, rate)


@given(texts, rates)
def test_word_masks_match_the_naive_ones(tokens, rate):
    for key, _, chosen in with_keys(tokens, ml.MLM(rate=rate, unit="word", max_predictions=64)):
        assert np.flatnonzero(chosen).tolist() == naive.mask_words([toy.CLS, *tokens, toy.SEP], key, rate)


@given(texts, rates)
def test_spans_are_whole_words_within_the_budget(tokens, rate):
    words = naive.words([toy.CLS, *tokens])
    for _, _, chosen in with_keys(tokens, ml.MLM(rate=rate, unit="span", max_predictions=64)):
        taken = [word for word in words if chosen[word].all()]
        assert sum(map(len, taken)) == chosen.sum()
        shortest = min(map(len, words), default=0)
        assert shortest <= chosen.sum() <= max(naive.budget(tokens, rate), shortest)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("rows", [ml.Sentences(), ml.Pairs(pack=True), ml.Chunks(across_documents=True)], ids=repr)
def test_rate_1_takes_every_ordinary_token_and_nothing_else(unit, rows):
    corpus = toy.corpus([*toy.documents(30), [[5, toy.UNK, 6]]])
    examples = toy.rows(ml.Loader(corpus, 48, rows=rows, objective=ml.MLM(rate=1, unit=unit), layout="segments"))
    assert np.array_equal(targets(examples), examples.tokens > MASK)


@pytest.mark.parametrize("unit", UNITS)
@pytest.mark.parametrize("tokens", [[5, 6, 7, 8], [5, 205, 206]])
def test_a_tiny_text_still_has_a_target(unit, tokens):
    counts = targets(masked(tokens, 50, seq_len=128, unit=unit)).sum(axis=1)
    assert set(counts) == {3 if unit != "token" and tokens[-1] in toy.PIECES else 1}


def test_fifty_two_piece_words_at_15_percent_give_14_pieces():
    assert set(targets(masked([5, 205] * 50, 50, unit="word")).sum(axis=1)) == {14}


@given(st.lists(st.integers(1, 50), min_size=1, max_size=6))
def test_long_words_are_cut_as_by_the_naive_rule(lengths):
    tokens = [token for length in lengths for token in [5] + [205] * (length - 1)]
    ids = word_ids(masked(tokens, 1), toy.tokenizer().token_flags)[0, 1:-1]
    assert ids.tolist() == [number for number, word in enumerate(naive.words(tokens)) for _ in word]


def test_a_word_longer_than_the_cap_is_cut_to_it():
    assert set(targets(masked([5, 205, 206, 207], 5, unit="word", max_predictions=2)).sum(axis=1)) == {2}


@pytest.mark.parametrize("unit", UNITS)
def test_targets_are_masked_replaced_and_kept_80_10_10(unit):
    examples = toy.rows(ml.Loader(toy.sample(), 64, objective=ml.MLM(unit=unit)), 20_000)
    shown, original = examples.inputs[targets(examples)], examples.labels[targets(examples)]
    shares = [(shown == MASK).mean(), ((shown != MASK) & (shown != original)).mean(), (shown == original).mean()]
    assert shares == pytest.approx([0.8, 0.1, 0.1], abs=0.007)
    replacements = np.bincount(shown[(shown != MASK) & (shown != original)], minlength=256)
    assert not replacements[[*range(5), 255]].any()
    assert ((replacements[5:255] - replacements[5:255].mean()) ** 2 / replacements[5:255].mean()).sum() < 350


@pytest.mark.parametrize("unit", ["token", "word"])
def test_every_place_is_equally_likely(unit):
    chances = targets(masked(list(toy.WORDS[:40]), 20_000, unit=unit)).mean(axis=0)[1:-1]
    assert chances == pytest.approx(np.full(40, 0.15), abs=0.01)


def test_bernoulli_counts_are_binomial():
    counts = targets(masked(list(toy.WORDS[:100]), 20_000, count="bernoulli")).sum(axis=1)
    assert (counts.mean(), counts.var()) == pytest.approx((15, 12.75), rel=0.03)


def test_span_lengths_are_geometric_and_a_span_has_one_fate():
    examples = masked(list(toy.WORDS) * 20, 200, unit="span", random_share=0)
    edges = np.flatnonzero(np.diff(targets(examples).reshape(-1).astype(int))).reshape(-1, 2) + 1
    expected = 0.8 ** np.arange(10) / (0.8 ** np.arange(10)).sum()
    assert np.bincount(edges[:, 1] - edges[:, 0])[1:] / len(edges) == pytest.approx(expected, abs=0.01)
    is_mask = examples.inputs.reshape(-1) == MASK
    assert all(len(set(is_mask[start:end])) == 1 for start, end in edges[:2000])


def test_a_packed_rows_sequences_have_budgets_of_their_own_and_share_a_cap_in_proportion():
    corpus = toy.corpus([[[5] * 60], [[6] * 20], [[7] * 2]])
    for cap, expected in [(None, [30, 10, 1]), (20, [14, 5, 1]), (1, [0, 0, 1])]:
        objective = ml.MLM(rate=0.5, max_predictions=cap)
        loader = ml.Loader(corpus, 100, rows=ml.Sentences(pack=True), objective=objective, layout="segments")
        assert [(toy.rows(loader).labels == id).sum() for id in (5, 6, 7)] == expected


@pytest.mark.parametrize(
    ("rows", "objective", "expected"),
    [
        (ml.Sentences(), ml.MLM(), 15),
        (ml.Sentences(), ml.MLM(rate=0.07), 7),
        (ml.Sentences(pack=True, max_per_row=4), ml.MLM(rate=ml.Ramp(0.1, 0.301, over_rows=9)), 35),
        (ml.Sentences(), ml.MLM(count="bernoulli"), 100),
    ],
)
def test_the_default_cap_leaves_room_for_every_budget(rows, objective, expected):
    assert (
        ml.Loader(toy.sample(), 100, rows=rows, objective=objective, layout="segments").shape.max_predictions
        == expected
    )


def test_a_ramp_is_a_function_of_position():
    counts = targets(masked([5] * 100, 30, rate=ml.Ramp(0.3, 0.1, over_rows=20))).sum(axis=1)
    assert counts.tolist() == [*range(30, 10, -1), *[10] * 10]


def test_masks_differ_by_row_epoch_and_seed_and_not_by_shuffling():
    corpus = toy.corpus([[list(toy.WORDS[:100])]] * 4, shards=2)

    def masks(seed, **options):
        return [row.tobytes() for row in toy.rows(ml.Loader(corpus, 102, seed=seed, **options), 8).labels]

    assert len({*masks(0), *masks(1)}) == 16
    assert set(masks(0)) == set(masks(0, shuffle=False)) == set(masks(0, shuffle_window=1))


@pytest.mark.parametrize(("mask_share", "random_share"), [(0.8, 0.2), (0.9, 0.1), (0.7, 0.3), (1, 0), (0, 1)])
def test_shares_that_add_up_to_1_keep_no_token(mask_share, random_share):
    examples = masked([255] * 50, 200, mask_share=mask_share, random_share=random_share)
    assert not (examples.inputs[targets(examples)] == 255).any()


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"mask_share": -0.1}, "mask_share=-0.1"),
        ({"mask_share": 0.9, "random_share": 0.2}, "more than 1"),
        ({"rate": 15}, "rate=15 must be a number from 0 to 1"),
        ({"rate": 0}, "nothing"),
        ({"rate": float("nan")}, "rate=nan"),
        ({"unit": "words"}, "Did you mean 'word'"),
        ({"max_predictions": 1.5}, "whole number"),
        ({"max_predictions": 2**70}, "whole number from 1"),
        ({"word_weights": {"a": 1}, "power": 1e308}, "power=1e"),
        ({"power": -1}, "Give word_weights"),
        ({"word_weights": {"a": 1}, "unit": "span"}, "single words"),
    ],
)
def test_wrong_options_are_refused(options, message):
    with pytest.raises(ml.Error, match=message):
        ml.MLM(**options)


@pytest.mark.parametrize("name", [BERT, MBERT, ROBERTA, XLMR, MODERNBERT])
def test_real_words_are_masked_whole(name, tmp_path):
    words = ["The", "antidisestablishmentarian", "#", "Tchaikovsky", "naïveté", "of", "zygomorphic", "#", "flowers"]
    corpus = ml.build([{"text": " ".join(words)}], tmp_path / "c", tokenizer=name)
    ends = [1 + len(corpus.tokenizer.encode(" ".join(words[:count]))) for count in range(len(words) + 1)]
    assert np.diff(ends).max() >= 3
    examples = toy.rows(ml.Loader(corpus, 64, objective=ml.MLM(rate=0.4, unit="word")), 200)
    for start, end in pairwise(ends):
        chosen = targets(examples)[:, start:end]
        assert np.array_equal(chosen.any(axis=1), chosen.all(axis=1))
        assert 0 < chosen.mean() < 1
    assert word_ids(examples, corpus.tokenizer.token_flags)[0].max() == len(words) - 1


def test_text_without_spaces_is_masked_at_about_the_rate(tmp_path):
    corpus = ml.build([{"text": "人人生而自由在尊严和权利上一律平等" * 60}], tmp_path / "c", tokenizer=ROBERTA)
    examples = toy.rows(ml.Loader(corpus, 512, objective=ml.MLM(unit="word")), 20)
    assert 0.11 < targets(examples).sum() / examples.lengths.sum() <= 0.15


def test_text_that_spells_a_special_token_can_be_a_target(tmp_path):
    corpus = ml.build([{"text": "type [SEP] here " + PROSE[0][:20]}], tmp_path / "c", tokenizer=BERT)
    examples = toy.rows(ml.Loader(corpus, 32, objective=ml.MLM(rate=1)))
    assert targets(examples).sum() == len(corpus[0])
