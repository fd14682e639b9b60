import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.rows.packing import pack
from tests import naive, toy
from tests.support import BERT, GPT2, PROSE, real_data
from tests.toy import CLS, SEP

ids = st.sampled_from([*toy.WORDS[:5], *toy.PIECES[:5], toy.UNK])
sentences = st.lists(ids, min_size=1, max_size=30)
corpora = st.lists(st.lists(sentences, min_size=1, max_size=5), min_size=1, max_size=6)
limits = st.integers(1, 16)
EVERY_KIND = [
    ml.Chunks(),
    ml.Chunks(pack=True),
    ml.Chunks(across_documents=True),
    ml.Sentences(),
    ml.Sentences(short_prob=0.5, pack=True, max_per_row=3),
    ml.Pairs(task="sop"),
    ml.Pairs(task="sop", pack=True),
]


def cut(documents, seq_len, rows):
    loader = ml.Loader(toy.corpus(documents), seq_len, rows=rows, shuffle=False, layout="segments")
    return [sequence for row in toy.sequences(toy.rows(loader)) for sequence in row], loader.account


def framed(cuts):
    return [[CLS, *tokens, SEP] for tokens in cuts]


@given(corpora, limits, st.booleans())
def test_chunks_match_the_naive_cut(documents, limit, drop):
    documents = [*documents, [[5] * limit]]
    expected = [tokens for document in documents for tokens in naive.chunks(naive.flat(document), limit, drop)]
    found, account = cut(documents, limit + 2, ml.Chunks(tail="drop" if drop else "pad"))
    assert found == framed(expected)
    assert account.dropped == sum(len(naive.flat(document)) for document in documents) - sum(map(len, expected))


@given(corpora, limits, st.booleans())
def test_chunks_across_documents_match_the_naive_cut(documents, limit, drop):
    documents = [[], *documents, [[]], [[5] * limit]]
    rows = ml.Chunks(tail="drop" if drop else "pad", across_documents=True, frame=False)
    found, account = cut(documents, limit, rows)
    assert found == naive.chunks(naive.joined(documents, SEP), limit, drop)
    assert account.used == sum(token != SEP for tokens in found for token in tokens)


@given(corpora, limits)
def test_sentences_match_the_naive_cut(documents, limit):
    documents = [[[], *document, []] for document in documents]  # other tools' files may hold empty sentences
    expected = [tokens for document in documents for tokens in naive.whole_sentences(document, limit)]
    assert cut(documents, limit + 2, ml.Sentences())[0] == framed(expected)


@given(st.lists(st.integers(1, 200), min_size=1, max_size=60), st.integers(200, 300), st.integers(1, 6))
def test_packing_matches_naive_best_fit_decreasing(sizes, width, max_per_row):
    order, firsts = pack(np.array(sizes), width, max_per_row)
    assert sorted(order) == list(range(len(sizes)))
    rows = [row.tolist() for row in np.split(np.array(sizes)[order], firsts[1:-1])]
    assert sorted(rows) == naive.best_fit(sizes, width, max_per_row)


@pytest.mark.parametrize("rows", EVERY_KIND, ids=repr)
@pytest.mark.parametrize("epoch", [0, 3])
def test_every_token_is_in_exactly_one_row_and_sources_say_where(rows, epoch):
    corpus = toy.corpus([*toy.documents(40), [[7, 205] * 500], [[9] * 5]], shards=3)
    loader = ml.Loader(corpus, 32, rows=rows, shuffle_window=2, layout="segments")
    positions = epoch * loader.num_rows + np.arange(loader.num_rows)
    examples, uses = loader.row_maker.at(positions), [np.zeros(len(tokens), int) for tokens in corpus]
    for tokens, sources in zip(examples.tokens, loader.row_maker.sources(positions), strict=True):
        expected = [id for source in sources for id in corpus[source.document][source.start : source.end]]
        assert tokens[tokens > toy.MASK].tolist() == expected
        for source in sources:
            uses[source.document][source.start : source.end] += 1
    uses, account = np.concatenate(uses), loader.account
    assert (uses.max(), (uses == 0).sum()) == (1, account.dropped)
    assert account.dropped == 0 or isinstance(rows, ml.Pairs)
    assert account.framing == np.isin(examples.tokens, (CLS, SEP)).sum()
    assert account.padding == (examples.tokens == toy.PAD).sum()
    assert all(sequence[0] == CLS and sequence[-1] == SEP for row in toy.sequences(examples) for sequence in row)


def test_min_tokens_drops_short_sequences_and_counts_them():
    found, account = cut([[[5, 6]], [[7, 8, 9]], [[10]]], 8, ml.Sentences(min_tokens=3))
    assert (found, account.used, account.dropped) == ([[CLS, 7, 8, 9, SEP]], 3, 3)


def test_short_prob_shortens_that_share_of_sequences_the_same_way_in_every_epoch():
    corpus = toy.corpus([[[id] for id in list(toy.WORDS) * 300]])
    loader = ml.Loader(corpus, 34, rows=ml.Sentences(short_prob=0.25))
    first, second = toy.rows(loader), toy.rows(loader, start=loader.num_rows)
    assert (first.lengths < 34).mean() == pytest.approx(0.25 * 31 / 32, abs=0.03)
    assert sorted(toy.sequences(first)) == sorted(toy.sequences(second))
    other_seed = ml.Loader(corpus, 34, rows=ml.Sentences(short_prob=0.25), seed=1)
    assert sorted(toy.sequences(toy.rows(other_seed))) != sorted(toy.sequences(first))


def test_a_tokenizer_without_a_template_separates_and_pads_with_eos(tmp_path):
    corpus = ml.build([{"text": "one two"}, {"text": "three"}], tmp_path / "c", tokenizer=GPT2)
    rows, eos = ml.Chunks(across_documents=True), corpus.tokenizer.eos_id
    batch = ml.Loader(corpus, 6, 1, rows=rows, objective=ml.Causal()).batch_at(0)
    assert batch["input_ids"].tolist() == [[*corpus[0], eos, *corpus[1], eos, eos]]
    assert batch["labels"].tolist() == [[*corpus[0], eos, *corpus[1], eos, -100]]
    with pytest.raises(ml.Error, match=r"needs a mask token.*mask="):
        ml.Loader(corpus)
    with pytest.raises(ml.Error, match="between A and B"):
        ml.Loader(corpus, rows=ml.Pairs(), objective=ml.Causal())


def test_ids_past_65535_come_through_whole(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*toy.VOCABULARY, *(f"x{id}" for id in range(70_000))]))
    corpus = toy.corpus([[[70_000, 5], [65_536]]] * 2, with_tokenizer=ml.Tokenizer(tmp_path / "vocab.txt"))
    assert toy.sequences(toy.rows(ml.Loader(corpus, 8)))[0] == [[CLS, 70_000, 5, 65_536, SEP]]


@pytest.mark.parametrize(
    ("seq_len", "rows", "message"),
    [
        (2, ml.Sentences(), "Raise seq_len to 3"),
        (4, ml.Pairs(), "Raise seq_len to 5"),
        (4096, ml.Chunks(tail="drop"), "drops all"),
    ],
)
def test_a_recipe_that_makes_no_rows_is_refused_at_once(seq_len, rows, message):
    with pytest.raises(ml.Error, match=message):
        ml.Loader(toy.sample(), seq_len, rows=rows)


def test_real_prose_is_cut_between_sentences(tmp_path):
    corpus = ml.build([{"text": text} for text in PROSE[:20]], tmp_path / "c", tokenizer=BERT)
    loader = ml.Loader(corpus, 512, shuffle=False)
    for (source,) in loader.row_maker.sources(np.arange(loader.num_rows)):
        edges = np.cumsum([0, *map(len, corpus.sentences(source.document))])
        inside = np.searchsorted(edges, source.end)
        assert source.end in edges or edges[inside] - edges[inside - 1] > 510


def test_packed_wikipedia_rows_are_nearly_all_real_tokens(tmp_path):
    corpus = ml.build(real_data("text/wikipedia.jsonl.gz"), tmp_path / "c", tokenizer=BERT)
    for seq_len, rows, least in [
        (128, ml.Chunks(pack=True), 0.999),
        (512, ml.Chunks(pack=True), 0.999),
        (8192, ml.Chunks(pack=True, max_per_row=1024), 0.997),
        (512, ml.Sentences(pack=True), 0.992),
    ]:
        account = ml.Loader(corpus, seq_len, rows=rows, layout="segments").account
        real = 1 - account.padding / (account.rows * seq_len)
        print(f"{rows} at {seq_len}: {real:.3%} real")
        assert real >= least
