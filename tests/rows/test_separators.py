import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.corpus.shard import Shard
from tests import naive, toy
from tests.formats.naive import write_megatron
from tests.toy import CLS, SEP

pytestmark = pytest.mark.filterwarnings("error::maskloom.DataWarning")

ADDING = ml.Chunks(across_documents=True, frame=False)
ADDING_NONE = ml.Chunks(across_documents=True, frame=False, add_separator=False)
PLAIN = toy.documents(40)
ENDED = [[*document, [SEP]] for document in PLAIN]


def loader(data, rows, seq_len=16):
    return ml.Loader(data, seq_len, rows=rows, shuffle=False, layout="segments")


def sequences(loader):
    return [sequence for row in toy.sequences(toy.rows(loader)) for sequence in row]


def tokens(documents):
    return naive.flat(map(naive.flat, documents))


@given(st.lists(st.integers(0, 30), max_size=8), st.integers(1, 16), st.booleans(), st.booleans(), st.booleans())
def test_rows_without_added_separators_are_the_stored_tokens_and_all_are_counted(sizes, limit, drop, frame, pack):
    documents = [[[*toy.WORDS[:size], SEP]] if size else [] for size in (*sizes, limit)]
    rows = ml.Chunks(across_documents=True, add_separator=False, tail="drop" if drop else "pad", frame=frame, pack=pack)
    made = loader(toy.corpus(documents), rows, limit + 2 * frame)
    cuts = naive.chunks(tokens(documents), limit, drop)
    assert sequences(made) == [[CLS, *cut, SEP] if frame else cut for cut in cuts]
    account, used = made.account, sum(map(len, cuts))
    assert (account.rows, account.sequences, account.used) == (len(cuts), len(cuts), used)
    assert account.dropped == len(tokens(documents)) - used
    assert (account.framing, account.padding) == (2 * frame * len(cuts), limit * len(cuts) - used)


@pytest.mark.parametrize("megatron", [False, True])
def test_documents_that_end_in_the_separator_get_no_second_one(tmp_path, megatron):
    write_megatron(tmp_path / "a", ENDED)
    corpus = ml.open(tmp_path, toy.tokenizer()) if megatron else toy.corpus(ENDED)
    for rows in (ADDING, ADDING_NONE):
        assert naive.flat(sequences(loader(corpus, rows))) == tokens(ENDED)
        assert loader(corpus, rows).account.used == len(tokens(ENDED))


def test_where_only_some_end_in_it_the_others_get_one():
    corpus = toy.corpus(PLAIN[:20] + ENDED[20:])
    assert naive.flat(sequences(loader(corpus, ADDING))) == tokens(ENDED)
    with pytest.warns(ml.DataWarning, match="20 of 40 .*Leave that option out"):
        loader(corpus, ADDING_NONE)


@pytest.mark.parametrize(
    ("documents", "rows"),
    [(PLAIN + ENDED[:1], ADDING), (ENDED, ml.Chunks()), ([[[CLS], *document] for document in PLAIN], ADDING_NONE)],
)
def test_sound_recipes_draw_no_warning(documents, rows):
    assert loader(toy.corpus(documents), rows).account.used == len(tokens(documents))


def test_the_warning_reads_few_documents_and_from_all_over(monkeypatch):
    corpus, read, offsets = toy.corpus(PLAIN * 30 + ENDED * 10, shards=40), [], Shard.offsets
    monkeypatch.setattr(
        Shard, "offsets", lambda self, first, end: read.append(end - first) or offsets(self, first, end)
    )
    with pytest.warns(ml.DataWarning, match="96 of 128"):
        loader(corpus, ADDING_NONE)
    assert read.count(1) == 128


def test_the_option_is_in_states_and_in_the_keys_of_counts_only_where_it_is_set():
    old = "Chunks(pack=False, max_per_row=32, tail='pad', across_documents=True, frame=False"
    adding, adding_none = (loader(toy.corpus(ENDED), rows) for rows in (ADDING, ADDING_NONE))
    keys = [repr(each.row_maker.reader.cutter.key(with_edges=False)) for each in (adding, adding_none)]
    assert keys == [f"{old})", f"{old}, add_separator=False)"]
    assert "add_separator" not in str(adding.state_dict())
    with pytest.raises(ml.StateError, match="add_separator was True and is now False"):
        adding_none.load_state_dict(adding.state_dict())
