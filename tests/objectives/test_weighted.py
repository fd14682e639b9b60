import json
import random
from collections import Counter

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from tests import naive, toy
from tests.support import BERT, PROSE, ROBERTA


def weighted(tokens, weights, count, **options):
    loader = ml.Loader(toy.corpus([[tokens]]), len(tokens) + 2, objective=ml.MLM(word_weights=weights, **options))
    return toy.rows(loader, count).labels[:, 1:-1] != -100


@pytest.mark.parametrize("power", [1, 0.5, 0, -1])
def test_words_are_drawn_as_by_a_naive_sampler(power):
    weights = dict(zip(toy.WORDS, [1, 2, 3, 5, 8, 13, 40, 100, 300, 1000], strict=False))
    chosen = weighted(
        list(weights), {f"w{id}": weight for id, weight in weights.items()}, 20_000, rate=0.3, power=power
    )
    rng, powered = random.Random(0), {id: weight**power for id, weight in weights.items()}
    expected = Counter(id for _ in range(20_000) for id in naive.weighted_draws(powered, 3, rng))
    assert chosen.mean(axis=0) == pytest.approx([expected[id] / 20_000 for id in weights], abs=0.018)


def test_a_repeated_word_counts_once_and_any_occurrence_can_be_drawn():
    chosen = weighted([5] * 20 + [6], {"w5": 1, "w6": 1}, 20_000, rate=0.05)
    assert chosen.mean(axis=0) == pytest.approx([0.025] * 20 + [0.5], abs=0.012)
    assert chosen[:, :20].mean(axis=0).min() > 0.02


def test_all_occurrences_masks_as_many_as_the_budget_holds():
    tokens, weights = [5, 6, 7, 8] * 5, {f"w{id}": 1 for id in (5, 6, 7, 8)}
    for row in weighted(tokens, weights, 50, rate=0.35, all_occurrences=True):
        assert sorted(Counter(np.array(tokens)[row]).values()) == [2, 5]


@pytest.mark.filterwarnings("ignore::maskloom.DataWarning")
@given(st.lists(st.sampled_from([5, 6, 7, 205, toy.UNK]), min_size=1, max_size=40), st.booleans())
def test_only_whole_listed_words_are_drawn(tokens, everywhere):
    weights = {"w5": 1e-30, "w5p205": 3, "w6p205p205": 1e30, "w7": 0}
    spelled = {
        tuple(word): "".join(toy.VOCABULARY[tokens[at]].lstrip("#") for at in word) for word in naive.words(tokens)
    }
    listed = [list(word) for word, spelling in spelled.items() if weights.get(spelling)]
    for row in weighted(tokens, weights, 4, rate=0.3, all_occurrences=everywhere, max_predictions=40):
        assert sum(len(word) for word in listed if row[word].all()) == row.sum()
        assert row.any() == bool(listed)
        assert row.sum() <= max(naive.budget(tokens, 0.3), 3)


@pytest.mark.parametrize(
    ("weights", "message"),
    [
        ({"other": 1}, "covers only 0.0%"),
        ({}, "covers only"),
        ({"w5": 0}, "1 of 1 words"),
        ({"w5": -2}, "1 have a negative"),
    ],
)
def test_a_useless_table_is_reported_and_masks_nothing(weights, message):
    with pytest.warns(ml.DataWarning) as caught:
        assert not weighted([5, 6], weights, 10, power=-1).any()
    assert any(message in str(warning.message) for warning in caught)


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("[1]", "holds a list"),
        ("{", "not JSON"),
        ('{"a": "3"}', "'a': '3'"),
        ('{"a": NaN}', "finite"),
        (None, "can't be read"),
    ],
)
def test_a_bad_file_is_refused_by_name(content, message, tmp_path):
    if content:
        (tmp_path / "weights.json").write_text(content)
    with pytest.raises(ml.Error, match=f"weights.json.*{message}"):
        weighted([5], tmp_path / "weights.json", 1)


@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16"])
def test_a_users_file_works_and_its_coverage_is_reported(encoding, tmp_path):
    (tmp_path / "weights.json").write_text(json.dumps({"w5": 2, "w6p205": 1}), encoding)
    objective = ml.MLM(word_weights=str(tmp_path / "weights.json"))
    assert ml.Loader(toy.corpus([[[5, 6, 205, 6]]]), 8, objective=objective).word_coverage == 0.75


@pytest.mark.filterwarnings("error::maskloom.DataWarning")
@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_a_corpus_covers_itself(name, tmp_path):
    corpus = ml.build([{"text": text} for text in PROSE[:20]], tmp_path / "c", tokenizer=name)
    assert ml.Loader(corpus, 128, objective=ml.MLM(word_weights=corpus.document_frequencies())).word_coverage > 0.97


def test_a_cased_table_covers_an_uncased_corpus(tmp_path):
    corpus = ml.build([{"text": "the cat of Paris"}], tmp_path / "c", tokenizer=BERT)
    loader = ml.Loader(corpus, objective=ml.MLM(word_weights={"the": 1, "The": 2, "cat": 1, "Paris": 1}))
    assert loader.word_coverage == 0.75
