import contextlib
import copy
import dataclasses
import inspect
import threading
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import pytest

import maskloom as ml
from maskloom.recipe import Recipe
from tests import toy
from tests.toy import fingerprints


def make(data=None, **options):
    return ml.Loader(data or toy.sample(), 32, **{"batch_size": 4, **options})


def test_the_loaders_arguments_are_the_recipes_fields():
    _, *parameters = inspect.signature(ml.Loader).parameters.values()
    defaults = {field.name: field.default for field in dataclasses.fields(Recipe)}
    assert [each.name for each in parameters if each.name != "model"] == list(defaults)
    assert all(each.default in (None, defaults.get(each.name)) for each in parameters)


@pytest.mark.parametrize("name", ["data", *(field.name for field in dataclasses.fields(Recipe))])
def test_an_option_cannot_be_changed(name):
    with pytest.raises(ml.OptionError, match=f"{name} can't be changed") as caught:
        setattr(make(), name, 16)
    assert isinstance(caught.value, AttributeError)


def test_a_subclass_may_take_more_arguments():
    class Own(ml.Loader):
        def __init__(self, data, batch_size, seed, note):
            super().__init__(data, 32, batch_size, seed=seed)
            self.note = note

    own = Own.from_config({"batch_size": 4, "seed": 3, "note": "x"}, data=toy.sample())
    assert (own.note, fingerprints(own)) == ("x", fingerprints(make(seed=3)))


@pytest.mark.parametrize("duplicate", [copy.copy, copy.deepcopy])
def test_a_copy_moves_and_loads_by_itself(duplicate):
    other, loader = (make(ml.Mix({"a": (toy.sample(12), weight), "b": (toy.sample(9), 1)})) for weight in (9, 1))
    other.seek(800)
    before = loader.state_dict(), fingerprints([loader.batch_at(800)])
    (twin := duplicate(loader)).load_state_dict(other.state_dict())
    assert fingerprints(islice(twin, 1)) != before[1]
    assert (loader.state_dict(), fingerprints([loader.batch_at(800)])) == before


@pytest.mark.parametrize(
    "options",
    [
        {"batch_size": 2**63},
        {"batch_size": 10**9},
        {"batch_size": 2**20, "rows": ml.Chunks(pack=True, max_per_row=2**20), "layout": "segments"},
        {"batch_size": 2**20, "objective": ml.MLM(max_predictions=2**20)},
        {"rank": 0, "world_size": 10**18},
        {"prefetch": 10**9},
        {"batch_size": 0},
    ],
)
def test_a_size_past_its_limit_is_refused_at_once(options):
    with pytest.raises(ml.OptionError, match=r"from \d+ to \d+|limit of"):
        make(last="wrap", **options)


def test_so_is_a_launchers_world_size(monkeypatch):
    monkeypatch.setenv("RANK", "0")
    monkeypatch.setenv("WORLD_SIZE", str(10**18))
    with pytest.raises(ml.OptionError, match="world_size"):
        make(last="wrap").batch_at(0)


def test_a_loop_that_another_thread_overtook_is_an_error():
    loader = make()
    ours = iter(loader)
    next(ours)
    with ThreadPoolExecutor(1) as thread:
        thread.submit(next, ours).result()  # handing one loop to another thread is fine
        next(ours)
        thread.submit(lambda: next(iter(loader))).result()
    with pytest.raises(ml.StateError, match="two threads"):
        next(ours)
    assert loader.position == 16


@pytest.mark.parametrize("epoch", [None, 0])
def test_racing_threads_never_get_the_same_batch_unless_each_replays(epoch):
    loader, first, start, seen = make(batch_size=1, epoch=epoch), threading.Lock(), threading.Barrier(2), []

    def loop(_):
        batches = iter(loader)
        with first:
            seen.append(next(batches))
        start.wait(60)
        with contextlib.suppress(ml.StateError):
            for batch in batches:
                seen.append(batch)

    with ThreadPoolExecutor(2) as threads:
        list(threads.map(loop, range(2)))
    if epoch is None:
        assert sorted(fingerprints(seen)) == sorted(fingerprints(make(batch_size=1)))
    else:
        assert sorted(fingerprints(seen)) == sorted(2 * fingerprints(make(batch_size=1)))


def test_closing_does_not_wait_for_a_stuck_objective():
    stuck, released, calls = threading.Event(), threading.Event(), []

    def objective(tokens, *_):
        if len(calls) == 4:
            stuck.set()
            released.wait(60)
        calls.append(None)
        return tokens, tokens

    loader = make(objective=ml.Custom(objective), threads=1)
    batches = iter(loader)
    next(batches)
    assert stuck.wait(60)
    loader.close()
    assert len(calls) == 4
    released.set()
