"""How documents end in rows, and how full packed rows are."""

import numpy as np
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from tests import naive, toy
from tests.formats.naive import write_megatron
from tests.support import BERT, GPT2, PROSE, ROBERTA, SMOLLM, T5
from tests.toy import CLS, SEP

pytestmark = pytest.mark.filterwarnings("error::maskloom.DataWarning")

ROWS = [
    ml.Sentences(),
    ml.Sentences(pack=True, short_prob=0.3),
    ml.Chunks(),
    ml.Chunks(frame=False),
    ml.Chunks(pack=True),
    ml.Chunks(across_documents=True),
    ml.Chunks(across_documents=True, frame=False),
]


def sequences(loader):
    return [sequence for row in toy.sequences(toy.rows(loader)) for sequence in row]


def scored_ends(loader, end):
    """A decoder scores each label from the place before it, so never a row's first."""
    return sum(int((batch["labels"][:, 1:] == end).sum()) for batch in loader)


def causal(data, seq_len, rows, **options):
    return ml.Loader(data, seq_len, 8, rows=rows, objective=ml.Causal(), layout="segments", last="pad", **options)


@given(
    st.lists(st.tuples(st.integers(1, 30), st.booleans(), st.booleans()), min_size=1, max_size=6),
    st.integers(3, 12),
    st.sampled_from(ROWS),
)
def test_each_document_ends_in_one_target_whatever_it_stored(kinds, seq_len, rows):
    texts = [list(toy.WORDS[30 * number :][:size]) for number, (size, _, _) in enumerate(kinds)]
    stored = [[[SEP] * opens + text, [SEP] * ends] for text, (_, opens, ends) in zip(texts, kinds, strict=True)]
    loader = causal(toy.corpus([[part for part in document if part] for document in stored]), seq_len, rows)
    made, account = sequences(loader), loader.account
    assert sorted(id for id in naive.flat(made) if id not in (CLS, SEP)) == naive.flat(texts)
    before_ends = [
        sequence[place - 1] for sequence in made for place in range(1, len(sequence)) if sequence[place] == SEP
    ]
    assert sorted(before_ends) == [text[-1] for text in texts]
    assert scored_ends(loader, SEP) == naive.flat(made).count(SEP) == len(texts)
    assert account.used + account.framing == len(naive.flat(made)) == account.rows * seq_len - account.padding
    assert account.dropped == sum(opens for _, opens, _ in kinds)


@pytest.mark.parametrize("name", [GPT2, SMOLLM, ROBERTA, T5, BERT])
def test_real_tokenizers_end_each_document_once(tmp_path, name):
    corpus = ml.build([text[:700] for text in PROSE[:30]], tmp_path / "corpus", tokenizer=name, workers=1)
    end = corpus.tokenizer.sep_id if name == BERT else corpus.tokenizer.eos_id
    assert [scored_ends(causal(corpus, 32, rows), end) for rows in ROWS] == [30] * len(ROWS)


@pytest.mark.parametrize("rows", ROWS[::2])
def test_a_stage_that_stops_inside_a_document_gives_it_no_end(rows):
    corpus = toy.corpus([[list(toy.WORDS)]] * 3)
    loader = causal(corpus, 16, rows, stages=[ml.Stage(tokens=300), ml.Stage(tokens=300, seq_len=24)])
    assert scored_ends(loader, SEP) == 3


@pytest.mark.parametrize("rows", [ml.Chunks(tail="drop"), ml.Chunks(tail="drop", across_documents=True)])
def test_rows_that_drop_their_tails_have_no_padding(rows):
    assert causal(toy.sample(60), 8, rows).account.padding == 0


@pytest.mark.parametrize("megatron", [False, True])
def test_masked_rows_repeat_no_token_that_a_document_has_at_its_edge(tmp_path, megatron):
    plain = toy.documents(40)
    framed = [[[CLS], *document, [SEP]] for document in plain[:20]] + plain[20:]
    write_megatron(tmp_path / "a", framed)
    corpus = ml.open(tmp_path, toy.tokenizer()) if megatron else toy.corpus(framed)
    assert sequences(ml.Loader(corpus, 32)) == sequences(ml.Loader(toy.corpus(plain), 32))


def test_a_large_corpus_is_looked_at_only_if_a_sample_has_special_tokens(monkeypatch):
    monkeypatch.setattr("maskloom.rows.text_checks._READ_WHOLE", 0)
    ended = toy.corpus([[*document, [SEP]] for document in toy.documents(40)])
    assert scored_ends(causal(ended, 32, ml.Sentences()), SEP) == 40
    monkeypatch.setattr("maskloom.corpus.placing.Placement.edge_tokens", None)
    assert scored_ends(causal(toy.sample(40), 32, ml.Sentences()), SEP) == 40


def test_fixed_ends_are_the_templates():
    made = sequences(causal(toy.sample(20), 16, ml.Sentences(ends="fixed")))
    assert len(made) > 20 and all((sequence[0], sequence[-1]) == (CLS, SEP) for sequence in made)


@pytest.mark.parametrize("rows", [ml.Sentences(), ml.Chunks(across_documents=True)])
def test_diffusion_hides_ends_as_often_as_text_and_counts_them(rows):
    loader = ml.Loader(toy.sample(), 32, 400, rows=rows, objective=ml.Diffusion(), last="wrap")
    batch, tokens = loader.batch_at(0), toy.rows(loader, 400).tokens
    assert (batch["labels"] == SEP).sum() / (tokens == SEP).sum() == pytest.approx(0.5, abs=0.08)
    assert batch["loss_denominator"] == np.count_nonzero(~np.isin(tokens, (CLS, toy.PAD)))


def test_diffusion_gets_an_end_from_a_tokenizer_that_frames_nothing(tmp_path):
    corpus = ml.build(PROSE[:5], tmp_path / "corpus", tokenizer=ml.Tokenizer(GPT2, mask="_"), workers=1)
    loader = ml.Loader(corpus, 64, objective=ml.Diffusion())
    assert naive.flat(sequences(loader)).count(corpus.tokenizer.eos_id) == 5


@pytest.mark.parametrize("seq_len", [128, 512, 8192])
@pytest.mark.parametrize("books", [0, 2])
def test_packed_rows_are_full_of_documents_of_any_length(seq_len, books):
    documents = [[[5] * (1 + number % 3)] for number in range(30_000)] + [[[6] * 10] * 5000] * books
    account = ml.Loader(toy.corpus(documents), seq_len, rows=ml.Sentences(pack=True), layout="segments").account
    assert account.padding < 0.05 * account.rows * seq_len
