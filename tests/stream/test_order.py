import json
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.stream.order import Order
from tests import toy
from tests.toy import fingerprints


def make(batch_size=4, corpus=None, **options):
    return ml.Loader(corpus or toy.sample(30, 5), 32, batch_size, **{"shuffle_window": 2, **options})


def numbered(count):
    """Row r of this corpus holds the one word 5 + r."""
    return toy.corpus([[[5 + row]] for row in range(count)])


def numbers(batch):
    return (batch["labels"][:, 1][batch["attention_mask"][:, 0] == 1] - 5).tolist()


def in_step(loaders, steps=None):
    """The ranks' batches, in the order of their positions."""
    return [batch for step in islice(zip(*loaders, strict=True), steps) for batch in step]


def stream(count, **options):
    return fingerprints([make(count, last="wrap", **options).batch_at(0)])


@given(st.lists(st.integers(1, 30), min_size=1, max_size=20), st.integers(1, 25), st.integers(0, 9))
def test_an_epoch_visits_every_row_once_a_window_at_a_time(sizes, window, epoch):
    order, rows, firsts = Order(np.array(sizes), 0, "", True, window), [], np.cumsum([0, *sizes])
    corpus = toy.corpus([[[5] * size] for size in sizes], len(sizes))  # a block for each, and a row for each token
    loader = ml.Loader(corpus, 3, sum(sizes), rows=ml.Chunks(), shuffle_window=window)
    served = [firsts[source.document] + source.start for (source,) in loader.sources(epoch * sum(sizes))]
    while len(rows) < sum(sizes):
        turn = order.window_at(epoch * sum(sizes) + len(rows))
        assert len(turn.blocks) <= window
        own = np.concatenate([np.arange(firsts[block], firsts[block + 1]) for block in turn.blocks])
        assert sorted(served[len(rows) : len(rows) + len(own)]) == own.tolist()
        rows += own.tolist()
    assert sorted(rows) == list(range(sum(sizes)))


def test_epochs_and_seeds_have_orders_and_windows_of_their_own():
    corpus = toy.corpus([[[5 + row]] for row in range(120)], shards=12)
    loaders = [make(120, corpus, seed=seed, shuffle_window=3) for seed in (0, 1)]
    orders = [numbers(batch) for loader in loaders for _ in range(2) for batch in loader]
    assert all(sorted(order) == list(range(120)) for order in orders)
    assert len({frozenset(order[:30]) for order in orders}) == 4
    assert numbers(make(120, corpus, shuffle=False).batch_at(120)) == list(range(120))


@pytest.mark.parametrize("rows", [ml.Sentences(short_prob=0.2), ml.Pairs()], ids=repr)
@pytest.mark.parametrize(("batch_size", "ranks", "threads"), [(1, 1, 0), (3, 1, 1), (7, 2, 2), (2, 5, 3), (50, 3, 1)])
def test_the_stream_is_the_same_for_any_batch_size_ranks_and_threads(rows, batch_size, ranks, threads, monkeypatch):
    monkeypatch.setattr("maskloom.loader.batching.JOB_TOKENS", 200)
    monkeypatch.setattr("maskloom.loader.batching.SELECTION_ROWS", 20)
    options = {"rows": rows, "last": "wrap", "world_size": ranks, "threads": threads}
    loaders = [make(batch_size, rank=rank, **options) for rank in range(ranks)]
    assert fingerprints(in_step(loaders, 300))[:300] == stream(300, rows=rows)


@pytest.mark.parametrize(
    ("last", "expected"),
    [("drop", [[0, 1], [2, 3]]), ("pad", [[0, 1], [2, 3], [4], []])],
)
def test_five_rows_on_two_ranks_take_equal_steps_and_repeat_nothing(last, expected):
    loaders = [make(2, numbered(5), shuffle=False, last=last, rank=rank, world_size=2) for rank in range(2)]
    for epoch in (1, 2):
        batches = in_step(loaders)
        assert [numbers(batch) for batch in batches] == expected
        assert [(len(loader), loader.position) for loader in loaders] == [(len(expected) // 2, 5 * epoch)] * 2
    assert all(batch["input_ids"].shape == (2, 32) for batch in batches)
    assert all((batch["labels"] != -100).sum() == len(numbers(batch)) for batch in batches)


def test_short_yields_a_smaller_batch_and_wrap_never_ends():
    assert [numbers(batch) for batch in make(2, numbered(5), shuffle=False, last="short")] == [[0, 1], [2, 3], [4]]
    assert make(2, numbered(5), last="short").batch_at(4)["labels"].shape == (1, 32)
    endless = make(2, numbered(5), shuffle=False, last="wrap")
    assert [numbers(batch) for batch in islice(endless, 4)] == [[0, 1], [2, 3], [4, 0], [1, 2]]
    assert (endless.position, endless.epoch) == (8, 1)
    with pytest.raises(TypeError, match="never ends"):
        len(endless)


@pytest.mark.parametrize("last", ["drop", "pad", "short"])
def test_a_state_from_any_step_continues_as_the_unbroken_run(last):
    def run(loader):
        while loader.epoch < 3:
            for batch in loader:
                yield fingerprints([batch]), json.dumps(loader.state_dict())

    unbroken = [(None, json.dumps(make(16, last=last).state_dict())), *run(make(16, last=last))]
    for step, (_, state) in enumerate(unbroken):
        resumed = make(16, last=last)
        resumed.load_state_dict(json.loads(state))
        resumed.set_epoch(resumed.epoch)
        assert list(run(resumed)) == unbroken[step + 1 :]


@pytest.mark.parametrize("last", ["drop", "pad"])
def test_a_state_from_four_ranks_resumes_on_three(last):
    before = [make(2, rank=rank, world_size=4, last=last) for rank in range(4)]
    seen = fingerprints(in_step(before, 3))
    assert all(loader.state_dict() == before[0].state_dict() for loader in before)
    after = [make(5, rank=rank, world_size=3, last=last) for rank in range(3)]
    for loader in after:
        loader.load_state_dict(before[0].state_dict())
    seen += fingerprints(in_step(after))
    rows = after[0].num_rows
    assert (rows - 24) % 15
    assert seen == stream(rows if last == "pad" else rows - (rows - 24) % 15)


def test_resuming_far_on_selects_no_earlier_row(monkeypatch):
    loader, asked = make(last="wrap"), []
    select = loader.row_maker.stream.select
    monkeypatch.setattr(
        loader.row_maker.stream, "select", lambda positions: asked.append(positions) or select(positions)
    )
    loader.load_state_dict({**loader.state_dict(), "position": 10**9})
    assert fingerprints(islice(loader, 1)) == fingerprints([make().batch_at(10**9)])
    assert min(positions.min() for positions in asked) == 10**9


def test_the_last_batch_advances_the_epoch_though_the_loop_is_not_exhausted():
    loader = make()
    batches = iter(loader)
    for _ in range(len(loader)):
        next(batches)
    assert (loader.epoch, loader.position) == (1, loader.num_rows)


def test_a_broken_loop_carries_on_and_seek_takes_effect_within_a_loop():
    loader = make(1, numbered(9), shuffle=False)
    assert [numbers(next(iter(loader))) for _ in range(2)] == [[0], [1]]
    seen = []
    for batch in loader:
        seen += numbers(batch)
        if seen[-1] == 3:
            loader.seek(7)
    assert seen == [2, 3, 7, 8]
    loader.set_epoch(5)
    assert loader.position == 45


def test_a_fixed_epoch_is_replayed_on_every_loop():
    loader, reference = make(epoch=2, last="pad"), make(last="pad")
    reference.set_epoch(2)
    next(iter(loader))
    loader.set_epoch(7)
    assert fingerprints(loader) == fingerprints(loader) == fingerprints(reference)


def test_a_state_loads_under_another_objective_and_layout():
    saver = make()
    next(iter(saver))
    loader = make(3, objective=ml.Causal(), layout="segments", threads=2, last="pad")
    loader.load_state_dict(saver.state_dict())
    assert loader.position == 4


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"seed": 1}, "seed was 0 and is now 1"),
        ({"shuffle": False}, "shuffle was True"),
        ({"shuffle_window": 3}, "shuffle_window was 2"),
        ({"rows": ml.Chunks()}, "rows.kind was 'sentences' and is now 'chunks'"),
        ({"rows": ml.Sentences(min_tokens=2)}, "rows.min_tokens was 1"),
        ({"corpus": "other"}, "other data"),
        ({"corpus": "side"}, "other data"),
    ],
)
def test_a_state_of_another_stream_is_refused_with_what_differs(options, message):
    corpora = {"other": toy.sample(30, 5, seed=1), "side": toy.sample(30, 5).split(0.1)[0]}
    loader = make(**{name: corpora[value] if name == "corpus" else value for name, value in options.items()})
    with pytest.raises(ml.StateError, match=message):
        loader.load_state_dict({**make().state_dict(), "position": 8})
    assert loader.position == 0


@pytest.mark.parametrize("change", [{"position": -1}, {"position": "3"}, {"stream_version": 99}, {"settings": None}])
def test_a_damaged_state_is_refused(change):
    with pytest.raises(ml.StateError):
        make().load_state_dict({**make().state_dict(), **change})


def test_ranks_are_found_when_iterating(monkeypatch):
    loader = make(1, numbered(6), shuffle=False)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "3")
    assert [numbers(batch) for batch in loader] == [[1], [4]]
    monkeypatch.delenv("RANK")
    with pytest.raises(ml.Error, match="WORLD_SIZE=3"):
        list(loader)


@pytest.mark.parametrize(
    ("options", "message"),
    [
        ({"batch_size": 0}, "batch_size=0"),
        ({"batch_size": 1000}, 'would drop them all.*last="pad"'),
        ({"rank": 2, "world_size": 2}, "rank=2"),
        ({"rank": 1}, "give both"),
        ({"last": "short", "rank": 0, "world_size": 2}, 'Use last="pad"'),
        ({"last": "wrap", "epoch": 0}, "never ends"),
        ({"layout": "hugging"}, "Choose from: hf"),
        ({"rows": "pairs"}, "ml.Pairs"),
        ({"objective": ml.MLM}, r"ml.MLM\(...\)"),
        ({"corpus": "wiki.corpus"}, "ml.open"),
    ],
)
def test_wrong_arguments_are_refused(options, message):
    with pytest.raises(ml.OptionError, match=message):
        list(make(**options))


@pytest.mark.parametrize("inner", [lambda loader: next(iter(loader)), list])
def test_a_replay_is_whole_whatever_other_loops_do_meanwhile(inner):
    loader, batches = make(16, epoch=0, last="pad"), []
    for batch in islice(loader, 2 * len(loader)):
        batches.append(batch)
        inner(loader)
    assert fingerprints(batches) == fingerprints(loader)
