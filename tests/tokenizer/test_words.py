from itertools import pairwise

import numpy as np
import pytest

import maskloom as ml
from maskloom.kernels import ORDINARY
from tests.support import BERT, GPT2, MBERT, MODERNBERT, PROSE, ROBERTA, SMOLLM, XLMR
from tests.tokenizer.support import SEVEN, library, load


def continues(tokenizer, ids):
    flags = tokenizer.token_flags[ids]
    return (flags[:-1] >> 4) & flags[1:] & 7 != 0


def words(tokenizer, text):
    ids = tokenizer.encode(text)
    cuts = [0, *np.flatnonzero(~continues(tokenizer, ids)) + 1, len(ids)]
    return [b"".join(tokenizer.spellings[id] for id in ids[a:b]).decode() for a, b in pairwise(cuts)]


@pytest.mark.parametrize("name", [*SEVEN, "llama 2", "end of word"])
def test_the_pieces_of_a_word_are_one_word_and_spell_it(name):
    text = "an unbelievably # antidisestablishmentarian word"
    assert len(load(name).encode(text)) > 7
    assert words(load(name), text) == text.split()


@pytest.mark.parametrize("name", [ROBERTA, MODERNBERT, GPT2])
def test_byte_level_words_end_where_the_kind_of_character_changes(name):
    assert words(load(name), "(naïve), 12345kg\nпривет") == ["(", "naïve", "),", "12345", "kg", "\n", "привет"]


@pytest.mark.parametrize("name", [ROBERTA, MODERNBERT, SMOLLM, "llama 2"])
def test_the_bytes_of_a_character_stay_together(name):
    text = "𓀀😀 a鬱1\n한글“x” ꧋ \u3000\u2009."
    assert "".join(words(load(name), text)).replace(" ", "") == text.replace(" ", "")


@pytest.mark.parametrize(("name", "share"), [(BERT, 1), (MBERT, 1), (XLMR, 1), (ROBERTA, 0.99), (MODERNBERT, 0.99)])
def test_boundaries_agree_with_the_librarys_word_ids(name, share):
    encoding = library(name).encode(" ".join(" ".join(PROSE[:30]).split()), add_special_tokens=False)
    assert np.mean(continues(load(name), encoding.ids) == (np.diff(encoding.word_ids) == 0)) >= share


@pytest.mark.parametrize("name", SEVEN)
def test_special_tokens_are_no_words_and_no_replacements(name):
    tokenizer = load(name)
    flags, replacements = tokenizer.token_flags, tokenizer.replacement_ids
    assert (flags.dtype, flags.shape, replacements.dtype) == (np.uint8, (tokenizer.vocab_size,), np.int32)
    assert {*np.flatnonzero(flags & ORDINARY == 0)} == {*np.flatnonzero(flags == 0)} == tokenizer.special_ids
    assert {tokenizer.spellings[id] for id in tokenizer.special_ids} == {b""}
    left_out = tokenizer.pieces(
        sorted({*range(tokenizer.vocab_size)} - {*replacements.tolist()} - tokenizer.special_ids)
    )
    assert left_out == [
        p for p in tokenizer.pieces(range(tokenizer.vocab_size)) if p.startswith(("[unused", "madeupword"))
    ]
    assert (np.diff(replacements) > 0).all()


def test_tables_are_kept_on_disk_and_made_again_if_damaged(tmp_path, monkeypatch):
    monkeypatch.setenv("MASKLOOM_CACHE", str(tmp_path))
    expected = ml.Tokenizer(library(BERT)).token_flags.tolist()
    again = ml.Tokenizer(library(BERT))
    assert again.token_flags.tolist() == expected
    assert "_vocabulary" not in vars(again)
    (kept,) = (tmp_path / "tokens").iterdir()
    damaged = bytearray(kept.read_bytes())
    damaged[len(damaged) // 2] ^= 1
    kept.write_bytes(damaged)
    assert ml.Tokenizer(library(BERT)).token_flags.tolist() == expected
