import json
from collections import Counter
from itertools import islice

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.stream.interleave import Apportionment
from tests import toy
from tests.toy import fingerprints

WORDS = {"a": range(5, 12), "b": range(50, 80), "c": range(100, 103)}


def mixed(weights, batch_size=10, **options):
    parts = {name: (toy.corpus([[[id] * 4] for id in WORDS[name]]), weight) for name, weight in weights.items()}
    return ml.Loader(ml.Mix(parts), 8, batch_size, **options)


def by_part(batches):
    """Each part's rows in order, as (word, masks)."""
    rows = {name: [] for name in WORDS}
    for batch in batches:
        for labels in batch["labels"]:
            rows[next(name for name, ids in WORDS.items() if labels.max() in ids)].append(
                (labels.max(), labels.argmax())
            )
    return rows


@pytest.mark.parametrize("shuffle", [True, False])
def test_shares_are_exact_in_every_period_and_close_within_it(shuffle):
    loader = mixed({"a": 7, "b": 2, "c": 1}, shuffle=shuffle)
    for period in (0, 10**6):
        parts = loader.row_maker.stream.select(period * 65_536 + np.arange(65_536)).parts
        assert np.bincount(parts).tolist() == [45_875, 13_107, 6_554]
        assert np.bincount(parts[:4000]) / 4000 == pytest.approx([0.7, 0.2, 0.1], abs=0.025)


def test_each_part_runs_its_own_epochs_and_sources_name_it():
    loader = mixed({"a": 1, "b": 1})
    for name, rows in by_part(islice(loader, 30)).items():
        size = len(WORDS[name])
        epochs = [[word for word, _ in rows[start : start + size]] for start in range(0, len(rows) - size, size)]
        assert all(sorted(epoch) == list(WORDS[name]) for epoch in epochs)
        assert name == "c" or epochs[0] != epochs[1]
    words = [WORDS[source.part][source.document] for (source,) in loader.sources(40)]
    assert words == loader.batch_at(40)["labels"].max(axis=1).tolist()
    with pytest.raises(TypeError):
        len(loader)


def test_a_mix_is_the_same_for_any_ranks_and_any_order_of_its_parts():
    ranks = [mixed({"b": 1, "a": 3}, 3, rank=rank, world_size=2, threads=2) for rank in range(2)]
    batches = [batch for step in islice(zip(*ranks, strict=True), 10) for batch in step]
    assert fingerprints(batches) == fingerprints([mixed({"a": 0.75, "b": 0.25}, 60).batch_at(0)])


def test_weights_and_parts_may_change_on_resume_and_no_part_repeats_or_skips():
    batches, state = [], None
    for weights in ({"a": 1, "b": 1}, {"a": 1, "b": 9}, {"a": 1, "c": 1}, {"a": 0, "b": 1, "c": 1}, {"a": 1, "b": 1}):
        loader = mixed(weights)
        if state:
            loader.load_state_dict(json.loads(state))
        batches += islice(loader, 7)
        state = json.dumps(loader.state_dict())
    for name, rows in by_part(batches).items():
        assert rows == by_part([mixed({name: 1}, len(rows)).batch_at(0)])[name]
        assert [name, len(rows)] in [part[:2] for part in json.loads(state)["parts"]]


@pytest.mark.parametrize("rows", [ml.Pairs(pack=True), ml.Chunks(across_documents=True)], ids=repr)
def test_every_kind_of_row_mixes(rows):
    corpora = {"x": toy.sample(40, 2), "y": toy.sample(30, 1, seed=1)}
    loader = ml.Loader(
        ml.Mix({name: (corpus, 1) for name, corpus in corpora.items()}), 48, 50, rows=rows, layout="triple"
    )
    batch, parts = loader.batch_at(3), Counter()
    for tokens, meta, sources in zip(batch["target"], batch["meta"], loader.sources(3), strict=True):
        expected = [id for source in sources for id in corpora[source.part][source.document][source.start : source.end]]
        assert (tokens[tokens > toy.MASK].tolist(), meta[0]) == (expected, sources[0].document)
        parts.update({source.part for source in sources})
    assert (set(parts), parts.total()) == ({"x", "y"}, 50)


def test_a_state_of_other_parts_is_refused():
    state = mixed({"a": 1}).state_dict()
    with pytest.raises(ml.StateError, match=r"parts \['a'\]"):
        mixed({"b": 1}).load_state_dict(state)
    with pytest.raises(ml.StateError, match=r"part 'a'.*other data"):
        ml.Loader(ml.Mix({"a": (toy.sample(), 1)}), 8).load_state_dict(state)
    with pytest.raises(ml.StateError, match="Mix"):
        ml.Loader(toy.sample(), 8).load_state_dict(state)


@pytest.mark.parametrize(
    ("weights", "message"),
    [({}, "mapping"), ({"a": -1}, "a's weight"), ({"a": 0}, "every weight")],
)
def test_wrong_weights_are_refused(weights, message):
    with pytest.raises(ml.Error, match=message):
        mixed(weights)


def test_parts_must_share_a_tokenizer(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(toy.VOCABULARY[:5] + toy.VOCABULARY[:4:-1]))
    other = toy.corpus([[[5]]], with_tokenizer=ml.Tokenizer(tmp_path / "vocab.txt"))
    with pytest.raises(ml.Error, match="different tokenizers"):
        ml.Mix({"a": (toy.sample(), 1), "b": (other, 1)})


def test_positions_from_before_a_change_of_weights_are_refused_and_not_misremembered():
    before, same, changed = mixed({"a": 7, "b": 3}), mixed({"a": 7, "b": 3}), mixed({"a": 1, "b": 1})
    before.seek(10_000)
    for loader in (same, changed):
        loader.load_state_dict(before.state_dict())
    assert fingerprints([same.batch_at(8000)]) == fingerprints([before.batch_at(8000)])
    changed.seek(8000)
    for use in (lambda: changed.batch_at(8000), changed.state_dict, lambda: next(iter(changed))):
        with pytest.raises(ml.OptionError, match="changed at or before position 10,000"):
            use()


@given(
    st.lists(st.floats(1e-7, 1) | st.integers(1, 40).map(lambda n: 0.618**n), min_size=1, max_size=60),
    st.integers(0, 10**9),
)
def test_any_number_of_rows_is_divided_within_two_of_each_due_and_never_taken_back(weights, rows):
    shares = Apportionment(weights)
    counts = shares.of(rows)
    assert counts.sum() == rows and (shares.of(rows + 1) >= counts).all()
    assert counts == pytest.approx(np.array(weights) / sum(weights) * rows, abs=1.7)


def test_tiny_shares_are_met_from_where_the_weights_took_effect_and_no_part_repeats_or_skips():
    first = mixed({"a": 1, "b": 1})
    batches, weights = list(islice(first, 7)), {"a": 1, "b": 0.3, "c": 1e-6}
    loader, resumed = mixed(weights), mixed(weights)
    loader.load_state_dict(first.state_dict())
    before = loader.row_maker.stream.drawn(70)
    for rows in (65_536, 10**6 * 65_536):
        due = np.array(list(weights.values())) / sum(weights.values()) * rows
        assert loader.row_maker.stream.drawn(70 + rows) - before == pytest.approx(due, abs=2)
    parts = loader.row_maker.stream.select(70 + np.arange(2 * 65_536)).parts
    assert (
        np.bincount(parts, minlength=3).tolist() == (loader.row_maker.stream.drawn(70 + len(parts)) - before).tolist()
    )
    assert np.mean(parts[:4000] == 0) == pytest.approx(1 / 1.3, abs=0.03)
    batches += islice(loader, 5)
    resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    more = list(islice(loader, 5))
    assert fingerprints(islice(resumed, 5)) == fingerprints(more)
    first.load_state_dict(resumed.state_dict())
    for name, rows in by_part([*batches, *more, *islice(first, 5)]).items():
        assert not rows or rows == by_part([mixed({name: 1}, len(rows)).batch_at(0)])[name]


def test_a_part_keeps_its_window_when_others_come_and_go():
    corpora = {name: toy.corpus([[[id]] for id in range(5, 125)], shards=12) for name in "abc"}
    state, seen = None, []
    for names, by in (("ab", "tokens"), ("abc", "tokens"), ("a", "rows"), ("ac", "tokens")):
        loader = ml.Loader(ml.Mix({name: (corpora[name], 1) for name in names}, by=by), 8, 35, shuffle_window=6)
        if state:
            loader.load_state_dict(state)
        seen += [source.document for (source,) in loader.sources(loader.position) if source.part == "a"]
        next(iter(loader))
        state = json.loads(json.dumps(loader.state_dict()))
    assert len(set(seen)) == len(seen) > 60
    assert len({document // 10 for document in seen[:30]}) == 3


@pytest.mark.parametrize("pack", [False, True])
def test_token_shares_hold_for_novels_beside_single_lines(pack):
    novels, lines = toy.corpus(toy.documents(4, sentences=900)), toy.corpus(toy.documents(900, sentences=1, words=5))
    mix = ml.Mix({"novels": (novels, 0.3), "lines": (lines, 0.7)}, by="tokens")
    loader = ml.Loader(mix, 128, rows=ml.Sentences(pack=pack), layout="segments")
    selection = loader.row_maker.stream.select(np.arange(65_536))
    tokens = np.bincount(selection.parts, (loader.row_maker.make(selection).tokens > toy.MASK).sum(axis=1))
    assert tokens / tokens.sum() == pytest.approx([0.7, 0.3], rel=0.01)
    assert loader.account.parts["novels"].used == novels.num_tokens == loader.account.used - lines.num_tokens


def test_a_column_gives_parts_by_an_exponent_and_each_is_split_by_at_most_a_tenth(tmp_path):
    sizes = {"en": 400, "de": 100, "eo": 4, None: 25}
    languages = [lang for lang in sizes for _ in range(sizes[lang])]
    records = [{"text": f"w{5 + n % 200} w{5 + n // 200}", "lang": lang} for n, lang in enumerate(languages)]
    corpus = ml.build(records, tmp_path, tokenizer=toy.tokenizer(), keep=["lang"], workers=1)
    mix = ml.Mix.from_column(corpus, "lang", exponent=0.5)
    assert mix.shares == pytest.approx({"de": 10 / 37, "en": 20 / 37, "eo": 2 / 37, "none": 5 / 37})
    for rest, held_out in (mix.split(tokens=30), mix.split(0.5)):
        assert rest.shares == mix.shares
        assert {name: len(part) + len(held_out.get(name, ())) for name, part in rest.corpora.items()} == {
            "de": 100,
            "en": 400,
            "eo": 4,
            "none": 25,
        }
        assert {name: len(part) for name, part in held_out.items()} in (
            {"de": 10, "en": en, "none": 2} for en in (15, 40)
        )
