"""Columns, and the views that `where` and `select` make of them."""

import json
import pickle
import random
from functools import cache

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from tests import toy

LANGUAGES = ["en", "de", "nan", None]


@cache
def records():
    rng = random.Random(0)
    return [
        {
            "text": "\n".join(" ".join(f"w{id}" for id in sentence if id in toy.WORDS) for sentence in document),
            "lang": rng.choice(LANGUAGES),
            "meta": {"quality": rng.choice([None, 0, 0.25, 0.5, 1])},
            "safe": rng.choice([True, False, None]),
        }
        for document in toy.documents(120)
    ]


@cache
def corpus():
    folder = toy.new_folder()
    for name, some in (("a", records()[:50]), ("b", records()[50:])):
        (folder / f"{name}.jsonl").write_text("".join(json.dumps(record) + "\n" for record in some))
    options = {"keep": ["lang", "meta.quality", "safe"], "split": "line", "shard_tokens": 1000, "workers": 1}
    return ml.build(folder / "*.jsonl", folder / "corpus", tokenizer=toy.tokenizer(), **options)


def naive_values():
    return [
        {
            "lang": record["lang"],
            "meta.quality": record["meta"]["quality"],
            "safe": record["safe"],
            "tokens": len(record["text"].split()),
            "file": corpus().origin(index).file,
        }
        for index, record in enumerate(records())
    ]


def naive_match(value, condition):
    if not isinstance(condition, dict):
        return value is not None and value in (condition if isinstance(condition, list) else [condition])
    if value is None:
        return condition.keys() == {"not"}
    return condition.get("min", value) <= value <= condition.get("max", value) and value not in condition.get("not", [])


def contents(data):
    return [tokens.tolist() for tokens in data]


def test_columns_hold_each_documents_values():
    assert len(corpus().shards) > 3
    for name in corpus().columns:
        found = [None if value != value else value for value in corpus().column(name).tolist()]
        assert found == [values[name] for values in naive_values()]
    assert corpus().where({"safe": [True, False]}).column("safe").dtype == bool


def conditions_on(values):
    some, one = st.lists(values, min_size=1, max_size=3), values
    return one | some | st.fixed_dictionaries({}, optional={"min": one, "max": one, "not": some}).filter(bool)


@given(
    st.fixed_dictionaries(
        {},
        optional={
            "lang": conditions_on(st.sampled_from(LANGUAGES[:3])),
            "meta.quality": conditions_on(st.sampled_from([0, 0.25, 0.3, 1])),
            "safe": conditions_on(st.booleans()),
            "tokens": st.fixed_dictionaries({"min": st.integers(0, 40)}),
        },
    ),
    st.booleans(),
)
def test_a_view_has_exactly_the_documents_that_meet_its_conditions(conditions, not_file_a):
    conditions |= {"file": {"not": [corpus().origin(0).file]}} if not_file_a else {}
    chosen = [all(naive_match(values[name], each) for name, each in conditions.items()) for values in naive_values()]
    if not any(chosen):
        with pytest.raises(ml.OptionError, match=r"no document meets .* most often"):
            corpus().where(conditions)
        return
    view, chained, numbers = corpus().where(conditions), corpus(), np.flatnonzero(chosen)
    for name, condition in conditions.items():
        chained = chained.where({name: condition})
    assert contents(view) == contents(chained) == [corpus()[number].tolist() for number in numbers]
    assert view.digest == corpus().select(np.array(chosen)).digest == corpus().select(numbers.tolist()).digest
    assert view.column("tokens").tolist() == list(map(len, view)) and view.num_tokens == sum(map(len, view))
    assert view.origin(-1) == corpus().origin(numbers[-1])


@pytest.mark.parametrize(
    "rows", [ml.Sentences(pack=True), ml.Chunks(across_documents=True), ml.Pairs(task="sop")], ids=repr
)
def test_a_loader_takes_a_views_tokens_once_and_no_others(rows, monkeypatch):
    monkeypatch.setattr("maskloom.rows.windows.BLOCK_TOKENS", 300)
    view = pickle.loads(
        pickle.dumps(corpus().split(0.2)[0].where({"lang": {"not": ["de"]}}).split(tokens=200, seed=0)[0])
    )
    loader = ml.Loader(view, 24, 1000, rows=rows, layout="triple", last="short", shuffle_window=2)
    seen = []
    for tokens, sources in zip(loader.batch_at(0)["target"], loader.sources(0), strict=True):
        assert tokens[tokens > toy.MASK].tolist() == [id for s in sources for id in view[s.document][s.start : s.end]]
        seen += [(source.document, place) for source in sources for place in range(source.start, source.end)]
    assert len(set(seen)) == len(seen) == loader.account.used == view.num_tokens - loader.account.dropped
    assert "de" not in view.column("lang")


def test_a_split_of_a_view_holds_out_what_the_same_split_of_its_corpus_does():
    english = {"lang": "en"}
    assert corpus().where(english).split(0.3)[1].digest == corpus().split(0.3)[1].where(english).digest
    assert len(corpus().split(0.3)[0].where(english).split(0.3)[1]) > 0


def test_a_state_saved_on_another_selection_is_refused():
    state = ml.Loader(corpus().where({"lang": "en"}), 16).state_dict()
    ml.Loader(corpus().select(corpus().column("lang") == "en"), 16).load_state_dict(state)
    for other in (corpus(), corpus().where({"lang": "de"})):
        with pytest.raises(ml.StateError, match="other data"):
            ml.Loader(other, 16).load_state_dict(state)


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda data: data.select([3, 1]), "ascend"),
        (lambda data: data.select([1, 1]), "ascend"),
        (lambda data: data.select([-1, 3]), "from -1"),
        (lambda data: data.select([0.5]), "float64"),
        (lambda data: data.select([True]), "one for each"),
        (lambda data: data.select([]), "none"),
        (lambda data: data.where({"lnag": "en"}), "Did you mean 'lang'"),
        (lambda data: data.where({"lang": False}), "put quotes"),
        (lambda data: data.where({"lang": None}), "only `not`"),
        (lambda data: data.where({"meta.quality": "1"}), "holds numbers"),
        (lambda data: data.where({"tokens": {"gt": 3}}), "unknown condition"),
        (lambda data: ml.merge([data.where({"lang": "en"})], toy.new_folder()), "not a whole corpus"),
    ],
)
def test_a_wrong_selection_is_refused(make, said):
    with pytest.raises(ml.OptionError, match=said):
        make(corpus())


@pytest.mark.parametrize("condition", ["dee", ["en", "DE"], {"not": ["de "]}])
def test_a_misspelt_value_is_refused(condition):
    with pytest.raises(ml.OptionError, match="Did you mean 'de'"):
        corpus().where({"lang": condition})


def test_a_value_that_no_document_has_draws_a_warning_and_none_can_be_excluded():
    with pytest.warns(ml.DataWarning, match="no document's lang is 'da'"):
        view = corpus().where({"lang": {"not": ["da", None]}})
    assert len(view) == sum(record["lang"] is not None for record in records())


def test_a_recipe_selects_and_mixes(tmp_path):
    np.save(tmp_path / "first.npy", np.arange(100))
    data = {
        "path": str(corpus().path),
        "select": str(tmp_path / "first.npy"),
        "where": {"safe": True},
        "mix_by": "lang",
    }
    mix = ml.Loader.from_config({"data": data}, ["data.where.meta.quality.min=0.25"]).data
    view = corpus().select(range(100)).where({"safe": True, "meta.quality": {"min": 0.25}})
    assert mix.parts["nan"][0].digest == view.where({"lang": "nan"}).digest
    assert list(mix.parts) == ["de", "en", "nan", "none"]
