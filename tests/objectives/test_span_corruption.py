"""T5's objective, against its definition in plain Python."""

import random
from collections import Counter
from functools import cache
from itertools import pairwise
from math import comb

import numpy as np
import pytest
import torch
import transformers
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from tests import toy
from tests.support import PROSE, T5
from tests.tokenizer.support import load

EOS, SENTINELS = 1, range(32_099, 31_999, -1)


@cache
def prose():
    return ml.build(PROSE, toy.new_folder() / "c", tokenizer=load(T5), workers=1, progress=False)


def of_ids(documents):
    return toy.corpus([[document] for document in documents], with_tokenizer=load(T5))


@cache
def of_every_length():
    return of_ids([[*range(200 * length, 201 * length)] for length in range(1, 151)])


def counts(text, rate, mean_span):
    noise = min(max(round(text * rate), 1), text - 1)
    return noise, min(max(round(noise / mean_span), 1), noise, text - noise)


def naive(tokens, rng, rate=0.15, mean_span=3):
    noise, spans = counts(len(tokens), rate, mean_span)
    sizes = [
        np.diff([0, *sorted(rng.sample(range(1, total), spans - 1)), total]) for total in (len(tokens) - noise, noise)
    ]
    inputs, labels, rest = [], [], list(tokens)
    for sentinel, kept, cut in zip(SENTINELS, *sizes, strict=False):
        inputs, labels = [*inputs, *rest[:kept], sentinel], [*labels, sentinel, *rest[kept : kept + cut]]
        rest = rest[kept + cut :]
    return [*inputs, EOS], [*labels, EOS]


def taken_apart(batch):
    """For each row, its kept parts and its spans."""
    for inputs, mask, labels in zip(batch["input_ids"], batch["attention_mask"], batch["labels"], strict=True):
        assert not inputs[mask == 0].any()
        if mask.any():
            (*shown, end), (*hidden, other_end) = inputs[mask == 1].tolist(), labels[labels != -100].tolist()
            places = [[at for at, id in enumerate(ids) if id in SENTINELS] for ids in (shown, hidden)]
            assert [shown[at] for at in places[0]] == [hidden[at] for at in places[1]] == [*SENTINELS[: len(places[0])]]
            assert (end, other_end, places[0][-1], places[1][0]) == (EOS, EOS, len(shown) - 1, 0)
            kept = [shown[before + 1 : at] for before, at in pairwise([-1, *places[0]])]
            yield kept, [hidden[at + 1 : after] for at, after in pairwise([*places[1], len(hidden)])]
        else:
            assert (labels == -100).all()


def restored(kept, spans):
    return [id for pair in zip(kept, spans, strict=True) for part in pair for id in part]


def test_568_tokens_give_512_inputs_and_114_targets():
    loader = ml.Loader(of_ids([list(range(5, 5 + 2 * 568))]), 512, 2, objective=ml.SpanCorruption(), shuffle=False)
    (batch,) = loader
    assert {name: array.shape for name, array in batch.items()} == {
        "input_ids": (2, 512),
        "attention_mask": (2, 512),
        "labels": (2, 114),
    }
    assert batch["attention_mask"].all() and (batch["labels"] > 0).all() and loader.seq_len == 512
    assert [restored(*row) for row in taken_apart(batch)] == [[*range(5, 573)], [*range(573, 1141)]]


@given(
    st.sets(st.integers(1, 150), min_size=2, max_size=4),
    st.integers(3, 70),
    st.sampled_from([0.01, 0.15, 0.25, 0.5, 0.9]),
    st.sampled_from([1, 2, 3.0, 20]),
    st.sampled_from([None, ml.Chunks(), ml.Sentences()]),
)
def test_inputs_and_targets_restore_the_text_in_the_defined_amounts(lengths, seq_len, rate, mean_span, rows):
    corpus = of_every_length().select([length - 1 for length in sorted(lengths)])
    objective = ml.SpanCorruption(rate=rate, mean_span=mean_span)
    loader = ml.Loader(corpus, seq_len, 5, rows=rows, objective=objective, last="pad", check=True, threads=0)
    most = max(text for text in range(2, 900) if text - (n := counts(text, rate, mean_span))[0] + n[1] < seq_len)
    assert loader.shape.target_len == sum(counts(most, rate, mean_span)) + 1
    seen = []
    for position in range(0, loader.num_rows, 5):
        for (kept, spans), sources in zip(
            taken_apart(loader.batch_at(position)), loader.sources(position), strict=False
        ):
            text = restored(kept, spans)
            assert all(kept + spans) and len(text) <= most
            assert (sum(map(len, spans)), len(spans)) == counts(len(text), rate, mean_span)
            assert [id for id in text if id != EOS] == [
                id for s in sources for id in corpus[s.document][s.start : s.end]
            ]
            seen += [id for id in text if id != EOS]
    assert len(set(seen)) == len(seen) == loader.account.used == sum(lengths) - loader.account.dropped
    assert rows == ml.Sentences() or loader.account.dropped <= (1 if rows is None else len(lengths))


def test_every_division_is_equally_likely():
    objective = ml.SpanCorruption(rate=0.5, mean_span=2)
    loader = ml.Loader(of_ids([[*range(5, 17)]]), 10, 20_000, objective=objective, last="wrap")
    found = Counter(tuple(map(len, kept + spans)) for kept, spans in taken_apart(loader.batch_at(0)))
    assert len(found) == comb(5, 2) ** 2
    assert sum((count - 200) ** 2 / 200 for count in found.values()) < 150  # χ² with 99 degrees of freedom


@pytest.mark.interop
def test_pretrained_t5_finds_our_rows_as_easy_as_the_twins_and_shuffled_sentinels_hard():
    model, rng = transformers.AutoModelForSeq2SeqLM.from_pretrained(T5).eval(), random.Random(0)
    layout = ml.layouts.HuggingFace(model.config)
    rows = ml.Chunks(across_documents=True, tail="drop")
    ours = ml.Loader(
        prose(), 96, 64, rows=rows, objective=ml.SpanCorruption(), layout=layout, framework="torch"
    ).batch_at(0)
    twin = [naive(restored(*row), rng) for row in taken_apart(ours)]
    twin = dict(zip(("input_ids", "labels"), map(torch.tensor, zip(*twin, strict=True)), strict=True))
    shuffled = ours["input_ids"].clone()
    for row in shuffled:
        row[row >= 32_000] = row[row >= 32_000][rng.sample(range(count := int((row >= 32_000).sum())), count)]
    with torch.no_grad():
        own, twins, wrong = (ml.hf.loss(model, batch).item() for batch in (ours, twin, {**ours, "input_ids": shuffled}))
    print(f"t5-small: {own:.3f} on our rows, {twins:.3f} on the twin's, {wrong:.3f} with shuffled sentinels")
    assert own == pytest.approx(twins, rel=0.06) and wrong > own + 0.5


def test_rows_depend_on_the_position_alone_and_a_state_on_the_cut():
    def make(batch_size, seq_len=64, rate=0.15, **options):
        return ml.Loader(prose(), seq_len, batch_size, objective=ml.SpanCorruption(rate=rate), last="short", **options)

    whole, small = make(10_000).batch_at(0), make(7)
    for name, array in whole.items():
        assert np.array_equal(np.concatenate([batch[name] for batch in make(7)]), array)
    small.seek(21)
    same_cut = make(3, rate=0.151)
    same_cut.load_state_dict(small.state_dict())
    assert same_cut.position == 21
    for other in (make(7, rate=0.3), ml.Loader(prose(), 71, rows=small.rows, objective=ml.Causal())):
        with pytest.raises(ml.StateError, match="seq_len was '70 tokens of text'"):
            other.load_state_dict(small.state_dict())


def test_a_stage_gets_the_objectives_own_rows_and_goes_on_with_the_text():
    corpus = of_ids([[*range(5 + 50 * number, 55 + 50 * number)] for number in range(40)])
    stages = [ml.Stage(tokens=900, objective=ml.SpanCorruption(rate=rate)) for rate in (0.15, 0.5)]
    loader = ml.Loader(corpus, 32, 4, stages=stages, last="pad")
    assert isinstance(loader.rows, ml.Chunks) and loader.rows.across_documents
    seen = [id for batch in loader for row in taken_apart(batch) for id in restored(*row) if id != EOS]
    assert len(seen) == len(set(seen)) == pytest.approx(1800, abs=100)


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"rows": ml.Sentences(pack=True)}, "can't go with packing"),
        ({"rows": ml.Pairs()}, "can't go with packing, pairs"),
        ({"seq_len": 2048}, "114 spans, and the tokenizer only 100"),
        ({"seq_len": 2}, "3 or more"),
        ({"data": toy.sample(), "objective": ml.SpanCorruption()}, "SpanCorruption needs"),
        ({"objective": ml.MLM()}, r"use ml\.SpanCorruption"),
        ({"layout": "segments"}, "SpanCorruption has targets .* the Segments layout"),
    ],
)
def test_what_it_cannot_do_is_refused(options, said):
    with pytest.raises(ml.OptionError, match=said):
        ml.Loader(**{"data": prose(), "objective": ml.SpanCorruption(), **options})
