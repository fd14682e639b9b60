"""Runs in stages, against a plain count of every token that they serve."""

import json
import pickle
from collections import Counter
from dataclasses import replace
from functools import cache
from itertools import islice, pairwise

import numpy as np
import pytest
from hypothesis import given, settings
from hypothesis import strategies as st

import maskloom as ml
from maskloom.rows import epoch_text, windows
from tests import toy
from tests.support import move_cache
from tests.toy import fingerprints

ROWS = [
    ml.Sentences(),
    ml.Sentences(pack=True, short_prob=0.3),
    ml.Sentences(min_tokens=6),
    ml.Chunks(pack=True),
    ml.Chunks(tail="drop"),
    ml.Chunks(across_documents=True),
    ml.Chunks(across_documents=True, tail="drop"),
    ml.Pairs(task="sop", pack=True),
]


@pytest.fixture(autouse=True, scope="module")
def small_blocks():
    """So that toy corpora have many blocks and windows, and documents that are divided among sections."""
    with pytest.MonkeyPatch.context() as patch:
        for name, value in {"BLOCK_TOKENS": 400, "LONG_DOCUMENT": 300, "_REACH": 5}.items():
            patch.setattr(epoch_text, name, value)
        yield


@cache
def corpora():
    huge = [sentence for document in toy.documents(60, seed=1) for sentence in document]
    return {
        "shards": toy.sample(60, 3),
        "huge": toy.corpus([huge]),
        "view": toy.sample(90, 2, seed=2).select(np.arange(90) % 3 > 0).split(0.2)[0],
        "unsplit": toy.corpus([[[id for sentence in huge[:90] for id in sentence]], [[5, 6], [7]]]),
    }


def mix(by="tokens"):
    return ml.Mix({name: (corpus, 1) for name, corpus in corpora().items()}, by=by)


def staged(data, stages, **options):
    return ml.Loader(data, **{"stages": stages, "layout": "segments", "batch_size": 4, "shuffle_window": 3, **options})


def served(loader):
    """For each stage, its rows' sources, once they are seen to be the rows' tokens."""
    parts = loader.data.corpora if isinstance(loader.data, ml.Mix) else {None: loader.data}
    for number, edges in enumerate(pairwise(loader.stage_positions)):
        maker, positions = loader.run.stages[number].row_maker, np.arange(*edges)
        sources = maker.sources(positions)
        for tokens, row in zip(maker.at(positions).tokens, sources, strict=True):
            assert tokens[tokens > toy.MASK].tolist() == [
                id for s in row for id in parts[s.part][s.document][s.start : s.end]
            ]
        yield sources


stage = st.builds(
    ml.Stage,
    tokens=st.integers(40, 7000),
    seq_len=st.sampled_from([12, 33, 64]),
    rows=st.sampled_from(ROWS),
    weights=st.none()
    | st.dictionaries(st.sampled_from(["shards", "huge", "view", "unsplit"]), st.integers(1, 9), min_size=1),
)


@settings(max_examples=40)
@given(st.lists(stage, min_size=1, max_size=4), st.sampled_from(["tokens", "rows"]), st.booleans(), st.integers(0, 9))
def test_no_token_comes_again_before_all_have_come_or_been_counted_as_dropped(stages, by, shuffle, seed):
    loader = staged(mix(by), stages, seed=seed, shuffle=shuffle)
    epoch = {name: set() for name in corpora()}
    used, never_came, dropped = Counter(), Counter(), Counter()
    for stage, rows, planned in zip(stages, served(loader), loader.run.stages, strict=True):
        accounts, own = planned.stream.accounts, Counter()
        dropped.update({name: account.dropped for name, account in accounts.items()})
        for source in (source for row in rows for source in row):
            tokens, name = {(source.document, place) for place in range(source.start, source.end)}, source.part
            if tokens & epoch[name]:  # so the epoch must be over
                never_came[name] += corpora()[name].num_tokens - len(epoch[name])
                assert never_came[name] <= dropped[name]
                epoch[name] = set()
            epoch[name] |= tokens
            own[name] += len(tokens)
        assert own == +Counter({name: account.used for name, account in accounts.items()})
        weights = stage.weights or dict.fromkeys(corpora(), 1)
        assert own.keys() <= weights.keys()
        assert abs(own.total() - stage.tokens) <= max(stage.tokens / 100, len(weights) * stage.seq_len)
        counts = Counter(row[0].part for row in rows)
        for name, weight in weights.items():
            share = weight / sum(weights.values())
            if by == "tokens":
                assert abs(own[name] - share * stage.tokens) <= stage.seq_len + 2
            else:
                assert abs(counts[name] - share * len(rows)) <= 2
        used += own
    assert (loader.account.used, loader.account.dropped) == (used.total(), dropped.total())


@pytest.mark.parametrize("name", ["shards", "huge", "unsplit"])
def test_stages_that_add_up_to_whole_epochs_serve_every_token_equally_often(name):
    corpus = corpora()[name]
    first = [ml.Stage(tokens=corpus.num_tokens // 3, seq_len=16), ml.Stage(tokens=2 * corpus.num_tokens, seq_len=40)]
    rest = ml.Stage(tokens=4 * corpus.num_tokens - staged(corpus, first).account.used, seq_len=24, rows=ml.Chunks())
    sources = (source for rows in served(staged(corpus, [*first, rest])) for row in rows for source in row)
    times = Counter((source.document, place) for source in sources for place in range(source.start, source.end))
    assert (len(times), set(times.values())) == (corpus.num_tokens, {4})


@pytest.mark.parametrize("as_one_document", [False, True])
def test_a_short_stage_is_a_fair_and_shuffled_sample_of_sorted_data(as_one_document):
    sentences = [[5 + number // 1000] * 20 for number in range(4000)]
    corpus = toy.corpus([sentences] if as_one_document else [[sentence] for sentence in sentences])
    loader = staged(
        corpus, [ml.Stage(tokens=16_000)], seq_len=22, batch_size=800, objective=ml.Causal(), shuffle_window=1024
    )
    quarters = loader.batch_at(0)["input_ids"][:, 1] - 5
    assert np.bincount(quarters) / 800 == pytest.approx([0.25] * 4, abs=0.13)
    assert np.mean(quarters[1:] != quarters[:-1]) > 0.6


def test_a_stage_of_one_document_takes_its_random_bs_from_others():
    corpus = toy.corpus([[[id] * 6] * 30 for id in (5, 6, 7)])
    (rows,) = served(staged(corpus, [ml.Stage(tokens=100, seq_len=16, rows=ml.Pairs())]))
    assert len({row[0].document for row in rows}) == 1 < len({row[1].document for row in rows})
    with pytest.raises(ml.OptionError, match=r"stage 0: .*only one document"):
        staged(corpora()["huge"], [ml.Stage(tokens=100, rows=ml.Pairs())])


RUN = [
    ml.Stage(tokens=1500, seq_len=16, objective=ml.MLM(rate=ml.Ramp(0.5, 0.1, over_rows=100))),
    ml.Stage(tokens=900, seq_len=48, rows=ml.Pairs(task="sop", pack=True), weights={"huge": 1, "view": 2}),
    ml.Stage(tokens=2000, seq_len=32, rows=ml.Chunks(across_documents=True), objective=ml.Causal(), exponent=0.5),
]


def rows_of(batches):
    return [
        a.tobytes() + b.tobytes()
        for batch in batches
        for a, b in zip(batch["input_ids"], batch["labels"], strict=True)
        if a.any()
    ]


def on_ranks(count, stages, state=None, **options):
    loaders = [staged(mix(), stages, rank=rank, world_size=count, threads=0, **options) for rank in range(count)]
    for loader in loaders if state else ():
        loader.load_state_dict(json.loads(json.dumps(state)))
    return loaders


def in_step(loaders):
    return rows_of(batch for step in zip(*loaders, strict=True) for batch in step)


@pytest.mark.parametrize(("last", "ramp"), [("drop", False), ("pad", False), ("pad", True)])
def test_saved_at_any_step_a_run_goes_on_with_the_same_rows_on_any_ranks(last, ramp):
    def sizes(ranks):
        return {"batch_size": ml.Ramp(ranks, 9, over_rows=50) if ramp else 12 // ranks, "last": last}

    writers, readers = on_ranks(2, RUN, **sizes(2)), [on_ranks(count, RUN, **sizes(count)) for count in (1, 3)]
    whole, before, steps = in_step(on_ranks(2, RUN, **sizes(2))), [], 0
    assert len(whole) == (writers[0].num_rows if last == "pad" else 12 * len(writers[0]))
    loops = [iter(loader) for loader in writers]
    while True:
        assert ml.plan_steps(writers[0]).steps == len(writers[0]) - steps
        assert ml.plan_steps(writers[0], num_epochs=3).rows == len(whole) - len(before)
        for loaders in readers:
            for loader in loaders:
                loader.load_state_dict(json.loads(json.dumps(writers[1].state_dict())))
            assert before + in_step(loaders) == whole
        if (step := next(zip(*loops, strict=True), None)) is None:
            break
        before, steps = before + rows_of(step), steps + 1
    assert (steps, writers[0].position, writers[0].epoch, list(writers[0])) == (
        len(writers[0]),
        writers[0].num_rows,
        0,
        [],
    )


def test_a_loader_reads_as_its_next_batch_and_any_batch_can_be_made_again():
    loader = pickle.loads(
        pickle.dumps(staged(mix(), [replace(RUN[0], batch_size=ml.Ramp(1, 40, over_rows=90)), *RUN[1:]], last="short"))
    )
    shapes, batches = [], iter(loader)
    while (position := loader.position) < loader.num_rows:
        stage, size, seq_len, causal = loader.stage, loader.batch_size, loader.seq_len, loader.shape.causal
        start, end = loader.stage_positions[stage : stage + 2]
        batch = next(batches)
        assert start <= position < end and causal == (stage == 2)
        assert (
            batch["input_ids"].shape
            == (min(size, end - position), seq_len)
            == (len(loader.sources(position)), RUN[stage].seq_len)
        )
        assert rows_of([batch]) == rows_of([loader.batch_at(position)])
        shapes += [(position, size)] * (stage == 0)
        loader.set_epoch(1)
    assert shapes[0] == (0, 1) and all((size == 40) == (position >= 90) for position, size in shapes)
    assert sorted(sizes := [size for _, size in shapes]) == sizes and 5 < len(set(sizes)) <= 16
    with pytest.raises(ml.OptionError, match="past this run"):
        loader.batch_at(loader.num_rows)


def test_a_mask_rates_ramp_starts_with_its_stage():
    ramp = ml.Stage(tokens=3000, objective=ml.MLM(rate=ml.Ramp(0.5, 0.1, over_rows=50)))
    loader = staged(
        toy.sample(), [ramp, ramp], seq_len=52, rows=ml.Chunks(across_documents=True, tail="drop"), batch_size=2
    )
    rates = [
        (loader.batch_at(start + rows)["labels"] > 0).mean() for start in loader.stage_positions[:2] for rows in (0, 50)
    ]
    assert rates == pytest.approx([0.47, 0.1] * 2, abs=0.04)


def test_later_stages_may_be_edited_and_a_begun_one_may_not():
    loader = staged(mix(), RUN, last="pad")
    loader.seek(loader.stage_positions[1])
    at_the_start, _ = loader.state_dict(), next(iter(loader))
    inside = loader.state_dict()
    other = ml.Stage(tokens=500, seq_len=20)
    for state, stages in ((at_the_start, [RUN[0], other]), (at_the_start, RUN[:1]), (inside, [*RUN[:2], other, other])):
        edited = staged(mix(), stages, last="pad")
        edited.load_state_dict(state)
        assert edited.position == state["position"]
    assert rows_of(islice(edited, 3)) == rows_of(islice(loader, 3))
    staged(mix(), [RUN[0], replace(RUN[1], batch_size=2, objective=ml.MLM(rate=0.4))]).load_state_dict(inside)
    changes = {"tokens": 901, "seq_len": 40, "rows": ml.Pairs(task="sop"), "weights": {"huge": 1, "view": 3}}
    for name, value in changes.items():
        with pytest.raises(ml.StateError, match=f"stage 1 has begun, but its {name} "):
            staged(mix(), [RUN[0], replace(RUN[1], **{name: value})]).load_state_dict(inside)
    others = {
        "stage 1 has begun, and is now missing": staged(mix(), RUN[:1]),
        "seed was 0": staged(mix(), RUN, seed=1),
        "with stages": ml.Loader(mix()),
        "stage 0 has begun, but its weights": staged(mix("rows"), RUN),
    }
    for said, other in others.items():
        with pytest.raises(ml.StateError, match=said):
            other.load_state_dict(inside)


def test_cached_counts_give_the_same_run(tmp_path, monkeypatch):
    whole = rows_of(staged(mix("rows"), RUN))
    monkeypatch.setattr(windows, "MIN_CACHED_TOKENS", 0)
    move_cache(monkeypatch, "rows", tmp_path)
    assert rows_of(staged(mix("rows"), RUN)) == whole
    monkeypatch.setattr(windows.RowPlan, "count", None)
    assert rows_of(staged(mix("rows"), RUN)) == whole


def test_a_recipe_has_stages_and_overrides_reach_into_them():
    stages = [
        {"tokens": "1K", "seq_len": 16, "batch_size": {"start": 2, "end": 4, "over_rows": 9}},
        {"tokens": 500, "rows": "chunks"},
    ]
    loader = ml.Loader.from_config(
        {"stages": stages, "seq_len": 24}, ["stages.1.rows.tail=drop"], data=toy.sample(), batch_size=3
    )
    same = [
        ml.Stage(tokens=1000, seq_len=16, batch_size=ml.Ramp(2, 4, over_rows=9)),
        ml.Stage(tokens=500, rows=ml.Chunks(tail="drop")),
    ]
    assert fingerprints(loader) == fingerprints(ml.Loader(toy.sample(), 24, 3, stages=same))
    with pytest.raises(ml.OptionError, match=r"'stages\.1\.seqlen'"):
        ml.Loader.from_config({"stages": stages}, ["stages.1.seqlen=3"], data=toy.sample())


@pytest.mark.parametrize(
    ("make", "said"),
    [
        (lambda: staged(mix(), RUN, epoch=0), "one epoch"),
        (lambda: staged(mix(), RUN, last="wrap"), "one epoch"),
        (lambda: staged(mix(), []), "must be a list"),
        (lambda: staged(toy.sample(), RUN), "stage 1: weights and exponent are for a Mix"),
        (lambda: staged(mix(), [ml.Stage(tokens=9, weights={"hug": 1})]), "Did you mean 'huge'"),
        (lambda: staged(mix(), [ml.Stage(tokens=99, rows=ml.Chunks(tail="drop"))]), "stage 0: .*part '.* drops all"),
        (lambda: next(iter(staged(mix(), RUN, batch_size=50))), "stage 1 has .* fewer than one global batch"),
        (lambda: ml.Loader(mix(), batch_size=ml.Ramp(2, 4, over_rows=9)), "only in a run of stages"),
        (lambda: ml.MLM(rate=ml.Ramp(32, 256, over_rows=9)), "from 0 to 1"),
        (lambda: ml.Stage(tokens=9, batch_size=ml.Ramp(0.3, 0.1, over_rows=9)), "batch_size"),
        (lambda: ml.Stage(tokens="lots"), "50M"),
        (lambda: ml.Stage(tokens=9, weights={"a": 1}, exponent=1), "either"),
        (lambda: ml.export(staged(mix(), RUN), toy.new_folder()), "no stages"),
    ],
)
def test_a_wrong_run_is_refused(make, said):
    with pytest.raises(ml.OptionError, match=said):
        make()
