import json
import pickle
import subprocess
import sys

import pytest
import tokenizers
from transformers import AutoTokenizer

import maskloom as ml
from maskloom.tokenizer import Template
from tests.support import BERT, GPT2, MBERT, MODERNBERT, ROBERTA, SMOLLM, XLMR
from tests.tokenizer.support import SEVEN, definition, library, load

ROLES = {
    BERT: (103, 0, 101, 102, None, 100),
    MBERT: (103, 0, 101, 102, None, 100),
    ROBERTA: (50264, 1, 0, 2, 2, 3),
    XLMR: (250001, 1, 0, 2, 2, 3),
    MODERNBERT: (50284, 50283, 50281, 50282, 50282, 50280),
    GPT2: (None, None, None, None, 50256, None),
    SMOLLM: (None, 2, None, None, 2, 0),
}


def saved(tokenizer, folder):
    (folder / "tokenizer.json").write_bytes(tokenizer.json.encode())
    return folder / "tokenizer.json", json.loads(json.dumps(tokenizer.describe(), sort_keys=True))


@pytest.mark.parametrize("name", SEVEN)
def test_roles_and_framing_are_found(name):
    found = load(name)
    assert (found.mask_id, found.pad_id, found.cls_id, found.sep_id, found.eos_id, found.unk_id) == ROLES[name]
    assert found.vocab_size == library(name).get_vocab_size()
    a, b, template = found.encode("one"), found.encode("two"), found.template
    assert library(name).encode("one").ids == [*template.prefix, *a, *template.suffix]
    pair = library(name).encode("one", "two")
    assert pair.ids == [*template.pair_prefix, *a, *template.pair_middle, *b, *template.pair_suffix]
    assert template.second_type == pair.type_ids[-1]


def test_roles_can_be_given_by_text_or_id():
    given = ml.Tokenizer(load(GPT2), mask="<|endoftext|>", pad=0)
    assert (given.mask_id, given.pad_id, given.eos_id) == (50256, 0, 50256)
    assert given.special_ids == {50256}, "the token that pads is still ordinary in text"
    assert given != load(GPT2)
    assert load(GPT2).mask_id is None


def test_an_added_token_that_gets_a_role_becomes_special():
    given = ml.Tokenizer(load(MODERNBERT), mask="[unused0]")
    assert given.mask_id in load(MODERNBERT).encode("a [unused0]")
    assert given.mask_id not in given.encode("a [unused0]")


def test_cls_and_sep_frame_a_tokenizer_that_has_no_template():
    assert ml.Tokenizer(load(SMOLLM), cls=1, sep=2).template == Template((1,), (2,), (1,), (2,), (2,), 1)


@pytest.mark.parametrize("token", ["<nothing>", -1, 10**9, True, 1.0])
def test_a_role_must_name_a_token(token):
    with pytest.raises(ml.OptionError, match=f"mask={token!r}"):
        ml.Tokenizer(load("llama 2"), mask=token)


def test_a_missing_role_says_how_to_give_it():
    assert load(BERT).require("mask", "masking") == 103
    with pytest.raises(ml.OptionError, match=r"masking needs a mask token.*mask=\.\.\."):
        load(GPT2).require("mask", "masking")


def test_a_live_tokenizer_is_left_unchanged_and_its_limits_are_ignored():
    live = tokenizers.Tokenizer.from_str(definition(BERT))
    live.enable_truncation(4)
    live.enable_padding(length=50)
    before = live.to_str()
    assert ml.Tokenizer(live) == load(BERT)
    assert len(ml.Tokenizer(live).encode("one " * 20)) == 20
    assert live.to_str() == before


def test_a_transformers_tokenizer_brings_its_roles_and_added_tokens():
    live = AutoTokenizer.from_pretrained(GPT2)
    live.add_special_tokens({"mask_token": "<hidden>"})
    found = ml.Tokenizer(live)
    assert (found.mask_id, found.vocab_size) == (50257, 50258)
    assert found.encode("a <hidden>").tolist() == load(GPT2).encode("a <hidden>").tolist()


def test_a_pickled_or_restored_tokenizer_is_the_same(tmp_path):
    original = load(ROBERTA)
    ids = original.encode("Some text").tolist()
    assert len(pickle.dumps(original)) < len(original.json.encode()) + 1000
    for copy in (original, ml.Tokenizer.restore(*saved(original, tmp_path))):
        copy = pickle.loads(pickle.dumps(copy))
        assert (copy, copy.template, copy.describe()) == (original, original.template, original.describe())
        assert copy.encode("Some text").tolist() == ids


def test_masking_with_a_restored_tokenizer_loads_no_tokenizer_library(tmp_path):
    path, description = saved(load(BERT), tmp_path)
    script = f"""
import sys, maskloom as ml
restored = ml.Tokenizer.restore({str(path)!r}, {description!r})
print(len(restored.token_flags), len(restored.replacement_ids), {{"tokenizers", "huggingface_hub"}} & set(sys.modules))
"""
    assert subprocess.check_output([sys.executable, "-c", script], text=True) == "30522 29523 set()\n"


def test_a_saved_tokenizer_that_changed_is_refused_when_needed(tmp_path):
    path, description = saved(load(BERT), tmp_path)
    path.write_bytes(path.read_bytes().replace(b'"hello"', b'"hellp"'))
    restored = ml.Tokenizer.restore(path, description)
    with pytest.raises(ml.DataError, match="is not the tokenizer that was saved"):
        _ = restored.token_flags
    path.unlink()
    with pytest.raises(ml.DataError, match="can't be read"):
        restored.decode([1])
    with pytest.raises(ml.DataError, match="damaged"):
        ml.Tokenizer.restore(path, {})


@pytest.mark.parametrize("name", [MBERT, ROBERTA, XLMR, "llama 2"])
def test_tokens_can_be_shown_and_named(name):
    tokenizer, text = load(name), "Unbelievably naïve 好"
    ids = tokenizer.encode(text)
    assert "".join(tokenizer.display(ids)).strip() == text
    assert tokenizer.pieces(ids) == library(name).encode(text, add_special_tokens=False).tokens
    assert tokenizer.piece_ids(tokenizer.pieces(ids)) == ids.tolist()


def test_decoding_keeps_special_tokens_and_refuses_strangers():
    assert load(BERT).decode([101, *load(BERT).encode("Hello there"), 102]) == "[CLS] hello there [SEP]"
    with pytest.raises(ml.OptionError, match="-100 is not an id"):
        load(BERT).decode([5, -100])
    with pytest.raises(ml.InputError, match="'Ġthe' is not a token"):
        load(BERT).piece_ids(["the", "Ġthe"])
