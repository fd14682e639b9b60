import json

import pytest
from transformers import AutoTokenizer

import maskloom as ml
from maskloom.tokenizer.training import train_tokenizer
from tests.support import PROSE

TEXTS = PROSE[:25]
KINDS = ("wordpiece", "bpe")


@pytest.mark.parametrize("kind", KINDS)
def test_a_trained_tokenizer_loads_with_transformers(kind, tmp_path):
    tokenizer = train_tokenizer(iter(TEXTS), kind, 1000)
    (tmp_path / "tokenizer.json").write_text(tokenizer.json, "utf-8")
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(tokenizer.config()))
    auto = AutoTokenizer.from_pretrained(tmp_path)
    assert len(auto) == tokenizer.vocab_size == 1000
    for role in ("mask", "pad", "cls", "sep", "unk"):
        assert getattr(auto, f"{role}_token_id") == tokenizer.require(role, "this test")
    ids = tokenizer.encode(TEXTS[0]).tolist()
    assert auto(TEXTS[0]).input_ids == [tokenizer.cls_id, *ids, tokenizer.sep_id]
    assert tokenizer.unk_id not in ids
    assert len(ids) < len(TEXTS[0]) / 2.5
    assert ml.Tokenizer(tmp_path) == tokenizer


@pytest.mark.parametrize("kind", KINDS)
def test_the_same_texts_give_the_same_tokenizer(kind):
    assert len({train_tokenizer(TEXTS, kind, 1500).json for _ in range(3)}) == 1


def test_wordpiece_keeps_the_commonest_of_too_many_characters():
    rare = "".join(map(chr, range(0x4E00, 0x5600)))
    tokenizer = train_tokenizer([rare, *TEXTS, "龍" * 999], "wordpiece", 400)
    assert tokenizer.vocab_size == 400
    assert tokenizer.pieces(tokenizer.encode("龍" + rare[-1] + "the")) == ["龍", "[UNK]", "t", "##h", "##e"]


def test_wordpiece_takes_every_character_that_fits_before_any_longer_token():
    rare = "".join(map(chr, range(0x4E00, 0x4F00)))
    tokenizer = train_tokenizer([rare, *TEXTS], "wordpiece", 500)
    assert tokenizer.vocab_size == 500
    assert tokenizer.unk_id not in tokenizer.encode(rare + " ".join(TEXTS))


@pytest.mark.parametrize("kind", KINDS)
def test_a_long_run_without_a_space_can_be_trained_on(kind):
    assert train_tokenizer(["ab" * 500_000, *TEXTS], kind, 400).vocab_size == 400


@pytest.mark.parametrize("kind", KINDS)
def test_too_little_text_is_reported(kind):
    with pytest.warns(ml.DataWarning, match="of the 5,000 tokens"):
        train_tokenizer(["a few words"], kind, 5000)
    with pytest.raises(ml.InputError, match="no text"):
        train_tokenizer(["", " "], kind, 5000)


def test_an_error_in_reading_reaches_the_caller():
    def texts():
        yield from TEXTS
        raise ml.InputError("a.jsonl:26: broken")

    with pytest.raises(ml.InputError, match="26: broken"):
        train_tokenizer(texts(), "bpe", 500)


def test_a_build_refuses_to_learn_an_unknown_kind(tmp_path):
    with pytest.raises(ml.OptionError, match="Choose from: wordpiece, bpe"):
        ml.build(TEXTS, tmp_path / "out", train_tokenizer="unigram")


def test_a_vocabulary_too_small_for_the_bytes_is_refused():
    with pytest.raises(ml.OptionError, match="from 261"):
        train_tokenizer(TEXTS, "bpe", 260)
