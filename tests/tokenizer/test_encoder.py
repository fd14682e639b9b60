import json
import subprocess
import sys
import time

import numpy as np
import pytest
import tokenizers
from hypothesis import assume, given, settings
from hypothesis import strategies as st

import maskloom as ml
from maskloom.inputs.sentences import CHARACTERS, SPLITS
from maskloom.tokenizer.engines import byte_engine, encoder, word_cache
from tests.support import BERT, GPT2, MBERT, MODERNBERT, PROSE, ROBERTA, SMOLLM, T5, XLMR
from tests.tokenizer.support import (
    FALLBACK_BPE,
    SEVEN,
    THOROUGH,
    VARIATIONS,
    definition,
    documents,
    expected_ids,
    library,
    load,
    real_records,
    sentences,
)

AWKWARD = [
    *(" ", " ", "  ", " " * 30, "\n", "\n\n", "\r\n", "\t", "\xa0", "\u2028", "\u3000", "\x85", "\x0b", "\x1c", "\0"),
    *(". ", ". The", "! ", ".\n", '." ', "。", "।", ",", "^", "#", "##", "'s", "'LL", "[1]", "=", "▁", "Ġ"),
    *("the", "Word", "unbelievably", "a" * 15, "x" * 101, "1", "2024", "²", "٣", "İ", "ΟΔΟΣ", "ß", "ﬁ", "한", "中文"),
    *("\u0301", "\u0338", "\u0340", "\u1100\u1161", "\u212b", "\u200d", "\u200b", "\u0600", "\xa8", "\ufeff", "\ufffd"),
    *("\x04", "\u07fd", "\u0890", "\u2e45", "\u088f", "😀", "\U00050000", "\U00011de0", "covid-19", "foo.bar"),
    *(
        "[MASK]",
        "[UNK]",
        "<|endoftext|>",
        "<|im_end|>",
        "[unused1]",
        "<mask>",
        "<table>",
        "> </",
        "<s>",
        "|||IP_ADDRESS|||",
    ),
]
TEXTS = st.lists(st.lists(st.sampled_from(AWKWARD) | st.text(max_size=3), max_size=30).map("".join), max_size=8)


def by_reference(tokenizer, texts, split):
    fast = tokenizer._encoder("text")
    engine, fast.engine = fast.engine, fast.reference
    try:
        return tokenizer.encode_documents(texts, split)
    finally:
        fast.engine = engine


def assert_same(found, expected):
    for ours, theirs in zip(found, expected, strict=True):
        assert ours.dtype == theirs.dtype
        assert ours.tolist() == theirs.tolist()


def assert_exact(name, texts, split="sentence"):
    for at in range(0, len(texts), 2000):
        some = texts[at : at + 2000]
        found = documents(load(name).encode_documents(some, split))
        for text, ours, theirs in zip(some, found, expected_ids(name, some), strict=True):
            assert ours == theirs, ascii(text[:300])


@pytest.mark.parametrize("name", [*SEVEN, T5, "llama 3", "qwen 2", *FALLBACK_BPE])
def test_a_fast_engine_is_in_use(name, monkeypatch):
    assert load(name).has_fast_engine()
    for slow in ("encode", "encode_words"):
        monkeypatch.delattr(type(load(name)._encoder("text").reference), slow)
    assert len(load(name).encode("Words that were never seen: quagga, zyzzyva."))


@pytest.mark.filterwarnings("ignore:.*unknown token")
def test_a_build_without_a_fast_engine_says_so_once(tmp_path, caplog):
    live = tokenizers.Tokenizer.from_str(definition(BERT))
    splitters = [tokenizers.pre_tokenizers.Split("e", "isolated"), live.pre_tokenizer]
    live.pre_tokenizer = tokenizers.pre_tokenizers.Sequence(splitters)
    for tokenizer, count in ((BERT, 0), (live, 1)):
        for number, text in enumerate(PROSE[:3]):
            (tmp_path / f"{number}.txt").write_text(text)
        ml.build(tmp_path / "*.txt", tmp_path / f"corpus{count}", tokenizer=tokenizer, workers=1)
        assert caplog.text.count("no fast engine") == count


@pytest.mark.parametrize("name", [*SEVEN, T5, *VARIATIONS])
@settings(max_examples=1500 if THOROUGH else 50)
@given(texts=TEXTS, split=st.sampled_from(SPLITS))
def test_any_text_gets_the_references_ids_and_sentences_whatever_the_batch(name, texts, split):
    tokenizer = load(name)
    encoded, expected = tokenizer.encode_documents(texts, split), expected_ids(name, texts)
    # Where the library makes a special token of text, we differ on purpose.
    assume((tokenizer.special_ids - {tokenizer.unk_id}).isdisjoint(id for ids in expected for id in ids))
    assert documents(encoded) == expected
    assert encoded.tokens.dtype == (np.uint16 if tokenizer.vocab_size <= 65536 else np.uint32)
    assert encoded.sentences[[0, -1]].tolist() == [0, len(encoded.tokens)]
    assert (np.diff(encoded.sentences) > 0).all()
    # The library's offsets are shifted when SentencePiece's normalizer deletes a text's first character.
    if name not in (XLMR, T5) or all(text[:1].isprintable() for text in texts):
        assert_same(encoded, by_reference(tokenizer, texts, split))
    alone = [size for text in texts for size in np.diff(tokenizer.encode_documents([text], split).sentences)]
    assert np.diff(encoded.sentences).tolist() == alone


@pytest.mark.parametrize("name", [*SEVEN, T5, *FALLBACK_BPE])
def test_wikipedia_gets_the_references_ids(name):
    assert_exact(name, [record["text"] for record in real_records("wikipedia", None if THOROUGH else 300)])


@pytest.mark.parametrize("name", [*SEVEN, T5, "llama 2", "mmbert"])
def test_every_script_gets_the_references_ids_and_sentences(name):
    records = real_records("udhr")
    one_a_script = {record["script"]: record for record in records}
    assert len(one_a_script) == 41
    texts = [record["text"] for record in records] if THOROUGH else [r["text"][:2000] for r in one_a_script.values()]
    assert_exact(name, texts)
    assert_same(load(name).encode_documents(texts, "sentence"), by_reference(load(name), texts, "sentence"))


@pytest.mark.parametrize("name", [BERT, MBERT, XLMR, T5, MODERNBERT, GPT2, SMOLLM, "llama 3", "qwen 2", "gemma"])
def test_characters_from_all_over_unicode_get_the_references_ids(name):
    codes = [*range(0x300), *range(0x300, 0x33500, 1 if THOROUGH else 211), *range(0xE0000, 0xE0200, 7), 0x10FFFF]
    characters = [chr(code) for code in codes if not 0xD800 <= code < 0xE000]
    assert_exact(name, [f"a{c}b {c}1{c}  {c}'s{c}" for c in characters])


@pytest.mark.parametrize("name", [BERT, MBERT, GPT2, SMOLLM])
def test_text_that_is_all_ascii_gets_the_references_ids(name):
    for character in map(chr, range(128)):
        assert_exact(name, [character, f"alone{character}here {character * 2}"])


@pytest.mark.parametrize("name", [BERT, MBERT])
def test_bert_parts_words_wherever_a_sentence_can_end(name):
    marks = "".join(CHARACTERS[kind] for kind in ("stop", "sure stop", "closer", "quote", "space"))
    assert_exact(name, [f"one{stop}{mark}Two" for mark in ["", *marks] for stop in "。." + CHARACTERS["sure stop"]])


@pytest.mark.parametrize("name", SEVEN)
def test_text_that_spells_a_special_token_stays_text(name):
    tokenizer = load(name)
    for piece in tokenizer.pieces(sorted(tokenizer.special_ids)):
        for text in (piece, f"type {piece} here", f"a{piece}b"):
            assert not tokenizer.special_ids & set(tokenizer.encode(text).tolist())


def test_it_stays_text_even_where_the_library_finds_it_in_a_unigram_vocabulary():
    tokenizer = load(XLMR)
    assert tokenizer.cls_id in expected_ids(XLMR, ["<s>"])[0]
    assert tokenizer.pieces(tokenizer.encode("<s>")) == ["▁<", "s", ">"]


@pytest.mark.parametrize("name", [*SEVEN, "llama 3", "llama 2", "added words"])
def test_a_sentence_starts_with_its_first_word(name):
    text = "Mr. Smith went home. Zxqv followed him.  Then\r\nit rained.\r\n\r\nthe end\n"

    def cut(split):
        return ["".join(sentence.lower().split()) for sentence in sentences(load(name), text, split)]

    assert cut("sentence") == ["mr.smithwenthome.", "zxqvfollowedhim.", "thenitrained.", "theend"]
    assert [len(cut(split)) for split in SPLITS] == [4, 2, 3, 1]


@pytest.mark.parametrize("name", [MBERT, XLMR, GPT2, MODERNBERT])
def test_chinese_is_split_without_spaces(name):
    found = sentences(load(name), "人人生而自由。他说「好。」你呢？")
    assert [sentence.replace(" ", "").replace("？", "?") for sentence in found] == [
        "人人生而自由。",
        "他说「好。」",
        "你呢?",
    ]


def test_a_text_without_tokens_has_no_sentences():
    encoded = load(BERT).encode_documents(["", "One. Two.", " \n\n\0\n\n", "Three"], "sentence")
    assert encoded.documents.tolist() == [0, 0, 2, 2, 3]
    assert [array.tolist() for array in load(BERT).encode_documents([], "line")] == [[], [0], [0]]


@pytest.mark.parametrize("name", [BERT, XLMR, MODERNBERT, SMOLLM, "llama 3", "llama 2"])
def test_a_long_text_is_encoded_in_pieces_to_the_same_result(name, monkeypatch):
    texts = [
        "short",
        "".join(PROSE)[:30_000],
        "人人生而自由，在尊严和权利上一律平等。" * 300,
        "e\u0301 x.\n" * 1500,
        "ab" * 3000,
        "a" + "\n" * 7001 + "b",
    ]
    whole = load(name).encode_documents(texts, "sentence")
    assert documents(whole) == expected_ids(name, texts)
    monkeypatch.setattr(encoder, "SECTION_BYTES", 2000)
    assert_same(load(name).encode_documents(texts, "sentence"), whole)
    assert len(list(encoder.sections(texts[1].encode(), load(name)._encoder("text").reference.ids))) >= 14


@pytest.mark.parametrize("name", [BERT, ROBERTA])
def test_long_runs_without_a_space_get_the_references_ids(name):
    assert_exact(name, ["ab" * 40_000, "a-b" * 25_000, "한국어" * 880 + " 한국" * 3000, "中文" * 12_000], "none")


@pytest.mark.parametrize("name", [BERT, GPT2])
def test_caches_that_overflow_change_nothing(name, monkeypatch):
    monkeypatch.setattr(word_cache, "SLOT_BITS", 4)
    monkeypatch.setattr(word_cache, "POOL_TOKENS", 100)
    monkeypatch.setattr(word_cache, "TAIL_BYTES", 10)
    monkeypatch.setattr(byte_engine, "TOKENS_PER_LOAD", 8000)
    monkeypatch.setattr(encoder, "BATCH_BYTES", 5000)
    texts = [text[:2000] for text in PROSE[:50]]
    assert documents(ml.Tokenizer(library(name)).encode_documents(texts, "sentence")) == expected_ids(name, texts)


def test_results_are_the_same_without_gigatoken(monkeypatch, name=GPT2):
    texts = [*PROSE[:8], "".join(AWKWARD)]
    expected = load(name).encode_documents(texts, "sentence")
    monkeypatch.setitem(sys.modules, "gigatoken", None)
    assert_same(ml.Tokenizer(library(name)).encode_documents(texts, "sentence"), expected)


@pytest.mark.parametrize(
    ("part", "changes"),
    [
        ("normalizer", {"lowercase": True, "strip_accents": True}),
        ("normalizer", {"lowercase": True, "strip_accents": False}),
        ("normalizer", {"lowercase": False, "strip_accents": True}),
        ("normalizer", {"lowercase": False, "strip_accents": False}),
        ("normalizer", {"handle_chinese_chars": False}),
        ("normalizer", {"clean_text": False}),
        ("model", {"max_input_chars_per_word": 5}),
        ("model", {"unk_token": "[unused5]"}),
    ],
)
def test_berts_other_settings_get_the_references_ids(part, changes):
    changed = json.loads(definition(BERT))
    changed[part] |= changes | ({"type": "WordPiece"} if part == "model" else {})
    live = tokenizers.Tokenizer.from_str(json.dumps(changed))
    live.encode_special_tokens = True
    text = "Élan vital. Café " + " ".join(AWKWARD) + "".join(AWKWARD)
    found = ml.Tokenizer(live).encode_documents([text], "sentence")
    assert found.tokens.tolist() == live.encode(text, add_special_tokens=False).ids


def test_encoding_stays_on_the_calling_thread():
    tokenizer = ml.Tokenizer(library(BERT))
    process, thread = time.process_time(), time.thread_time()
    tokenizer.encode_documents([f"word{number}" for number in range(200_000)], "sentence")
    assert time.thread_time() - thread > 0.9 * (time.process_time() - process)


@pytest.mark.skipif(sys.platform != "linux", reason="reads /proc")
@pytest.mark.parametrize("name", [BERT, GPT2])
def test_a_50_mb_text_takes_less_than_1_gb(name):
    script = f"""
import maskloom as ml
encoded = ml.Tokenizer({name!r}).encode_documents(["Some words here. " * 3_000_000, "ab" * 500_000], "sentence")
print(len(encoded.sentences), open("/proc/self/status").read().split("VmHWM:")[1].split()[0])
"""
    count, kilobytes = subprocess.run([sys.executable, "-c", script], capture_output=True, check=True).stdout.split()
    assert int(count) == 3_000_002
    assert int(kilobytes) < 1_000_000


@pytest.mark.parametrize(
    ("texts", "split", "message"),
    [
        (["a"], "sentences", "Did you mean 'sentence'"),
        (["a", None], "none", "text 1 is of type NoneType"),
        (["a\ud800"], "none", "text 0 has a lone surrogate at character 1"),
        ("a string", "none", "list of strings"),
    ],
)
def test_bad_arguments_are_explained(texts, split, message):
    with pytest.raises(ml.Error, match=message):
        load(BERT).encode_documents(texts, split)
