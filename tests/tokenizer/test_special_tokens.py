"""Text that spells a special token: counted where it stays text, and the library's ids where it is kept."""

import json
from functools import cache

import numpy as np
import pytest
import tokenizers
from hypothesis import given, settings
from hypothesis import strategies as st
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from maskloom.corpus.manifest import MANIFEST, seal
from maskloom.inputs.sentences import SPLITS
from maskloom.tokenizer.engines import encoder
from tests import toy
from tests.support import BERT, GPT2, MODERNBERT, ROBERTA, SMOLLM, XLMR
from tests.tokenizer.support import THOROUGH, definition, documents, load
from tests.tokenizer.test_encoder import AWKWARD, assert_same

pytestmark = pytest.mark.filterwarnings("error::maskloom.DataWarning")

FAST = [BERT, ROBERTA, XLMR, MODERNBERT, GPT2, SMOLLM, "added words", "stripping", "llama 2", "gemma", "mmbert"]
SLOW = ["mistral", "qwen 2", "normalized", "overlapping"]
LARGE = [XLMR, GPT2, MODERNBERT, SMOLLM, "qwen 2", "added words"]
ADDED = {
    "stripping": [tokenizers.AddedToken("<x>", lstrip=True, rstrip=True), tokenizers.AddedToken("[y]", rstrip=True)],
    "normalized": [tokenizers.AddedToken("[Y]", normalized=True), tokenizers.AddedToken("<x>", single_word=True)],
    "overlapping": ["<x>", "x>the", "<x><x>"],
}
MARKERS = ["[MASK]", "[SEP]", "[PAD]", "[y]", "<x>", "<s>", "</s>", "<mask>", "<|endoftext|>", "<|im_end|>"]
NEAR = ["[mask]", "[MAS\u212a]", "\uff1cs\uff1e", "<", ">", "[", " ", ". ", "\n\n", "\x1c", "\u2003"]
PIECES = st.sampled_from(MARKERS) | st.sampled_from(NEAR) | st.sampled_from(AWKWARD)
STORIES = [f"w5 w6 w{number + 7} [SEP] w7 [MASK] w8 w9 [PAD] w10" for number in range(40)]


@cache
def pair(name):
    """Our tokenizer, and the library's as it comes."""
    if name not in ADDED:
        return load(name), tokenizers.Tokenizer.from_str(definition(name))
    live = tokenizers.Tokenizer.from_str(definition("llama 3") if name == "stripping" else toy.tokenizer().json)
    live.add_special_tokens(ADDED[name])
    return ml.Tokenizer(live), live


def build(texts, folder, **options):
    return ml.build(texts, folder, tokenizer=toy.tokenizer(), workers=1, progress=False, **options)


@pytest.mark.parametrize(
    "name", [pytest.param(name, marks=[pytest.mark.interop] * (name in LARGE)) for name in FAST + SLOW]
)
@settings(max_examples=1500 if THOROUGH else 25)
@given(texts=st.lists(st.lists(PIECES, max_size=20).map("".join), max_size=6), split=st.sampled_from(SPLITS))
def test_kept_tokens_give_the_librarys_ids_and_the_references_sentences(name, texts, split):
    tokenizer, library = pair(name)
    encoded = tokenizer.encode_documents(texts, split, special_tokens="keep")
    assert documents(encoded) == [library.encode(text, add_special_tokens=False).ids for text in texts]
    keeping = tokenizer._encoder("keep")
    assert (keeping.engine is keeping.reference) == (name in SLOW)
    engine, keeping.engine = keeping.engine, keeping.reference
    try:
        assert_same(encoded, tokenizer.encode_documents(texts, split, special_tokens="keep"))
    finally:
        keeping.engine = engine


@pytest.mark.parametrize("name", [BERT, ROBERTA, "stripping", "llama 2"])
def test_a_long_document_is_never_cut_inside_a_kept_token_or_the_space_that_it_takes(name, monkeypatch):
    monkeypatch.setattr(encoder, "SECTION_BYTES", 97)
    tokenizer, library = pair(name)
    for text in ("".join(f"A word {marker} and.  {marker}" for marker in MARKERS * 3), "a".join(MARKERS * 9)):
        found = tokenizer.encode_documents([text], "sentence", special_tokens="keep").tokens
        assert found.tolist() == library.encode(text, add_special_tokens=False).ids


def test_spelled_tokens_are_counted_wherever_they_stand():
    texts = ["[SEP]", "好 [1] [SEP][MASK] [mask] 😀 [SEP", "", "none", "[[MASK]"]
    assert load(BERT).count_spelled_specials(texts) == {"[SEP]": 2, "[MASK]": 2}
    assert load(MODERNBERT).count_spelled_specials(["<|endoftext|>[CLS] [unused1]"]) == {"<|endoftext|>": 1, "[CLS]": 1}


def test_common_markers_are_refused_with_advice_that_works(tmp_path):
    (tmp_path / "a.jsonl").write_text('{"text": "The end.<|endoftext|>"}\n' * 50)
    with pytest.raises(ml.InputError, match=r"<\|endoftext\|> stands between texts 50 times.*--special-tokens keep"):
        ml.build(tmp_path / "a.jsonl", tmp_path / "c", tokenizer=load(GPT2), progress=False)
    corpus = ml.build(tmp_path / "a.jsonl", tmp_path / "c", tokenizer=load(GPT2), special_tokens="text", progress=False)
    assert corpus.manifest["builds"][0]["account"]["spelled_specials"] == {"<|endoftext|>": 50}
    command = ["build", str(tmp_path / "a.jsonl"), "-o", str(tmp_path / "c"), "--tokenizer", GPT2, "--overwrite", "-q"]
    assert CliRunner().invoke(app, [*command, "--special-tokens", "keep"]).exit_code == 0
    assert load(GPT2).pieces(ml.open(tmp_path / "c")[0]) == ["The", "Ġend", ".", "<|endoftext|>"]


def test_a_rare_mention_is_counted_without_a_warning(tmp_path):
    corpus = ml.build(["BERT hides a word with [MASK]."], tmp_path / "c", tokenizer=load(BERT), progress=False)
    assert corpus.manifest["builds"][0]["account"]["spelled_specials"] == {"[MASK]": 1}


def test_the_option_is_part_of_a_builds_identity(tmp_path):
    texts = ["w5 w6"]
    assert build(texts, tmp_path / "text").manifest["builds"][0]["settings"]["special_tokens"] == "text"
    with pytest.raises(ml.DataError, match="special_tokens='text', not 'keep'"):
        build(texts, tmp_path / "text", special_tokens="keep")
    build(texts, tmp_path / "keep", special_tokens="keep")
    with pytest.raises(ml.DataError, match="special_tokens='keep', not 'text'"):
        build(texts, tmp_path / "keep")
    with pytest.raises(ml.OptionError, match="Did you mean 'keep'"):
        build(texts, tmp_path / "other", special_tokens="kept")


def test_a_corpus_whose_account_lacks_the_count_is_rerun_appended_to_and_merged(tmp_path):
    manifest = json.loads(json.dumps(build(["w5 w6"], tmp_path / "old").manifest))
    del manifest["builds"][0]["account"]["spelled_specials"]
    (tmp_path / "old" / MANIFEST).write_bytes(seal(manifest))
    assert build(["w5 w6"], tmp_path / "old").manifest["builds"] == manifest["builds"]
    assert len(build(["w7 [SEP]"], tmp_path / "old", append=True, special_tokens="keep")) == 2
    result = CliRunner().invoke(app, ["merge", str(tmp_path / "old"), "-o", str(tmp_path / "merged")])
    assert "2 documents read" in result.output


@pytest.mark.parametrize(
    "options", [{}, {"unit": "word"}, {"unit": "span"}, {"word_weights": dict.fromkeys(toy.VOCABULARY[5:205], 1)}]
)
def test_kept_tokens_are_attended_to_but_are_never_targets_or_replacements(options, tmp_path):
    corpus = build([*STORIES, "[SEP] [SEP]"], tmp_path / "c", special_tokens="keep")
    objective = ml.MLM(rate=0.9, mask_share=0, random_share=1, **options)
    rows = ml.Sentences(ends="fixed")  # the same tokens under both objectives
    batch = ml.Loader(corpus, 16, 41, rows=rows, objective=objective, shuffle=False, check=True).batch_at(0)
    plain = ml.Loader(corpus, 16, 41, rows=rows, objective=ml.Causal(), shuffle=False).batch_at(0)
    special = plain["input_ids"] <= toy.MASK
    assert np.array_equal(batch["input_ids"] <= toy.MASK, special)
    assert np.array_equal(batch["input_ids"][special], plain["input_ids"][special])
    assert (batch["labels"][special] == -100).all()
    assert (batch["labels"] != -100).sum(axis=1).tolist() == [6] * 40 + [0]
    assert batch["attention_mask"].sum(axis=1).tolist() == [12] * 40 + [4]
    assert plain["labels"][0, :13].tolist() == [
        toy.CLS,
        5,
        6,
        7,
        toy.SEP,
        7,
        toy.MASK,
        8,
        9,
        toy.PAD,
        10,
        toy.SEP,
        -100,
    ]
