"""A loader takes from a state whatever it was not given."""

import json
from dataclasses import fields
from itertools import islice

import pytest

import maskloom as ml
from maskloom.recipe import KINDS
from maskloom.stream import upgrade
from tests import toy
from tests.toy import fingerprints


def mix(**options):
    return ml.Mix({"long": (toy.sample(40), 1), "short": (toy.corpus(toy.documents(99, 1, 1, 3)), 1)}, **options)


def goes_on_alike(saving, loading):
    list(islice(saving, 3))
    loading.load_state_dict(json.loads(json.dumps(saving.state_dict())))
    assert loading.state_dict() == saving.state_dict()
    assert fingerprints(islice(loading, 6)) == fingerprints(islice(saving, 6))


@pytest.mark.parametrize(
    "options",
    [
        {"seed": 3, "shuffle_window": 2},
        {"shuffle": False, "seq_len": 24},
        {"seq_len": 24, "rows": ml.Chunks(across_documents=True, ends="document")},
        {"seq_len": 24, "rows": ml.Pairs(task="sop", short_prob=1e-05)},
    ],
)
@pytest.mark.parametrize("stages", [None, [ml.Stage(tokens=20_000)]])
def test_options_that_were_not_given_come_from_the_state(options, stages):
    corpus = toy.sample(40, 4)
    goes_on_alike(ml.Loader(corpus, batch_size=2, stages=stages, **options), ml.Loader(corpus, None, 2, stages=stages))


@pytest.mark.parametrize("by", ["rows", "tokens"])
@pytest.mark.parametrize("stages", [None, [ml.Stage(tokens=300), ml.Stage(tokens=900)]])
def test_a_mix_that_names_no_measure_takes_the_states(by, stages):
    loader = ml.Loader(mix(), 32, 2, stages=stages)
    goes_on_alike(ml.Loader(mix(by=by), 32, 2, stages=stages), loader)
    assert loader.data.by == by


def test_an_option_that_was_given_is_never_replaced_and_a_refused_state_changes_nothing():
    loader = ml.Loader(toy.sample(40), None, 2, seed=0)
    before = loader.state_dict()
    with pytest.raises(ml.StateError, match="seed was 3 and is now 0"):
        loader.load_state_dict(ml.Loader(toy.sample(40), 32, seed=3).state_dict())
    assert (loader.state_dict(), loader.seq_len) == (before, 512)


def test_a_state_that_was_loaded_before_no_longer_counts():
    loader = ml.Loader(mix(), None, 4)
    start, first = loader.state_dict(), fingerprints([loader.batch_at(0)])
    loader.load_state_dict(ml.Loader(mix(by="rows"), 16, seed=5).state_dict())
    loader.load_state_dict(start)
    assert fingerprints([loader.batch_at(0)]) == first


def test_every_option_of_rows_has_a_meaning_where_a_state_lacks_it():
    assert {kind: {field.name for field in fields(rows)} for kind, rows in KINDS["rows"].items()} == {
        kind: set(options) for kind, options in upgrade.ROWS_BY_KIND.items()
    }


@pytest.mark.parametrize("rows", [3, {}, {"kind": "novel"}, {"kind": 'sentences {"novelty": 8}'}, {"kind": "pairs {"}])
def test_rows_that_are_damaged_or_of_a_later_release_are_a_state_error(rows):
    loader = ml.Loader(toy.sample(40))
    state = loader.state_dict()
    with pytest.raises(ml.StateError, match="damaged, or are those of a later maskloom"):
        loader.load_state_dict({**state, "settings": {**state["settings"], "rows": rows}})


def test_an_even_mix_of_corpora_holds_even_text():
    text = {"long": 0, "short": 0}
    for row in ml.Loader(mix(), 64, 4000).sources(0):
        text[row[0].part] += sum(source.end - source.start for source in row)
    assert text["long"] / text["short"] == pytest.approx(1, abs=0.05)


def test_a_loader_of_one_epoch_yields_every_row():
    loader = ml.Loader(toy.sample(40), 32, epoch=0)
    assert loader.num_rows % 64 and len(fingerprints(loader)) == loader.num_rows


def documents(*corpora):
    return {document.tobytes() for corpus in corpora for document in corpus}


@pytest.mark.parametrize("separate", [False, True])
def test_no_document_is_both_held_out_and_trained_on(separate):
    texts = toy.documents(400)
    web = toy.corpus(texts, 3)
    best = toy.corpus(texts[::5]) if separate else web.select(range(0, 400, 5))
    rest, held_out = ml.Mix({"all": (web, 1), "best": (best, 1), "other": (toy.sample(seed=9), 1)}).split(tokens=300)
    assert len(held_out) == 3 and not documents(*held_out.values()) & documents(*rest.corpora.values())
    assert documents(rest.corpora["best"]) < documents(best)
    assert documents(held_out["other"]) == documents(toy.sample(seed=9)) - documents(rest.corpora["other"])


def test_a_recipes_held_out_parts_lose_what_its_other_parts_train_on():
    def opened(side):
        splits = {"a": {"fraction": 0.1, "side": side}, "b": {"fraction": 0.3, "side": side}}
        parts = {name: {"path": str(toy.sample().path), "weight": 1, "split": split} for name, split in splits.items()}
        return documents(*ml.Loader.from_config({"data": {"mix": parts}}).data.corpora.values())

    assert opened("held_out") and not opened("held_out") & opened("train")
