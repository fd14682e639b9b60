"""Real tokenizers, variations on them, and the plain `tokenizers` library to compare with."""

import gzip
import json
import os
from functools import cache
from itertools import islice, pairwise

import tokenizers

from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.engines.byte_engine import SPLIT_PATTERNS
from maskloom.tokenizer.tokenizer_files import read_tokenizer
from tests.support import BERT, GPT2, MBERT, MODERNBERT, PROSE, ROBERTA, SMOLLM, XLMR, real_data

SEVEN = [BERT, MBERT, ROBERTA, XLMR, MODERNBERT, GPT2, SMOLLM]
FALLBACK_BPE = ["llama 2", "mistral", "gemma", "mmbert"]
VARIATIONS = ["llama 3", "qwen 2", *FALLBACK_BPE, "end of word", "added words"]
THOROUGH = bool(os.environ.get("MASKLOOM_THOROUGH"))
"""All of Wikipedia and every code point, which takes a quarter of an hour."""


@cache
def definition(name):
    """A hub tokenizer's own JSON, or that of a small one built like a family that the seven leave out."""
    if name in FALLBACK_BPE:
        return sentencepiece_bpe(name, PROSE[:20], 1200)
    if name == "end of word":
        live = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))
        live.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        live.train_from_iterator(PROSE[:20], _trainer(600, end_of_word_suffix="</w>"))
        return live.to_str()
    if name == "added words":
        live = tokenizers.Tokenizer.from_str(definition(BERT))
        live.add_tokens(["covid-19", "foo.bar"])
        return live.to_str()
    if name in ("llama 3", "qwen 2"):
        found = json.loads(definition(GPT2))
        pattern = {"Regex": SPLIT_PATTERNS[name == "qwen 2"]}
        split = {"type": "Split", "pattern": pattern, "behavior": "Isolated", "invert": False}
        by_byte = found["pre_tokenizer"] | {"use_regex": False}
        found["pre_tokenizer"] = {"type": "Sequence", "pretokenizers": [split, by_byte]}
        found["normalizer"] = {"type": "NFC"} if name == "qwen 2" else None
        # Without some merges, there are tokens that only `ignore_merges` can reach.
        found["model"] |= {"type": "BPE", "ignore_merges": name == "llama 3", "merges": found["model"]["merges"][:9000]}
        return json.dumps(found)
    return read_tokenizer(name).json


def _trainer(size, **options):
    specials = ["<unk>", "<s>", "</s>"]
    return tokenizers.trainers.BpeTrainer(vocab_size=size, special_tokens=specials, show_progress=False, **options)


def sentencepiece_bpe(family, texts, size):
    """The JSON of a tokenizer with the family's steps, and a vocabulary trained on `texts`."""
    live = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True, fuse_unk=True))
    # Like the real ones, it has tokens for runs of spaces, and one with a space inside.
    live.pre_tokenizer = tokenizers.pre_tokenizers.Split(tokenizers.Regex(">▁</|▁*[^▁\\n]+|▁+"), "isolated")
    extra = ["▁" * 9, "the▁" * 3 + "▁▁x", ">▁</"] * 300
    live.train_from_iterator(
        [*(text.replace(" ", "▁") for text in texts), *extra], _trainer(size, limit_alphabet=size // 10)
    )
    found = json.loads(live.to_str())
    found["model"]["vocab"] |= {f"<0x{byte:02X}>": live.get_vocab_size() + byte for byte in range(256)}
    replace = {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}
    marks = {"type": "Metaspace", "replacement": "▁"}
    found["normalizer"], found["pre_tokenizer"] = {
        "llama 2": ({"type": "Sequence", "normalizers": [{"type": "Prepend", "prepend": "▁"}, replace]}, None),
        "mistral": (None, marks | {"prepend_scheme": "first", "split": False}),
        "gemma": (
            replace,
            {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False},
        ),
        "mmbert": (replace, marks | {"prepend_scheme": "always", "split": True}),
    }[family]
    live = tokenizers.Tokenizer.from_str(json.dumps(found))
    if family in ("gemma", "mmbert"):
        words = ["\n", "\n\n", "\t", "▁▁", "▁▁▁", "<table>", "[unused1]"]
        live.add_tokens([tokenizers.AddedToken(word, normalized=False) for word in words])
    if family == "mmbert":
        live.add_special_tokens([tokenizers.AddedToken("<mask>", normalized=False, lstrip=True)])
    return live.to_str()


@cache
def library(name):
    live = tokenizers.Tokenizer.from_str(definition(name))
    live.encode_special_tokens = True
    return live


@cache
def load(name):
    return Tokenizer(library(name) if name in VARIATIONS else name)


def expected_ids(name, texts):
    return [library(name).encode(text, add_special_tokens=False).ids for text in texts]


def documents(encoded):
    return [encoded.tokens[a:b].tolist() for a, b in pairwise(encoded.sentences[encoded.documents])]


def sentences(tokenizer, text, split="sentence"):
    encoded = tokenizer.encode_documents([text], split)
    return ["".join(tokenizer.display(encoded.tokens[a:b])) for a, b in pairwise(encoded.sentences)]


def real_records(name, limit=None):
    with gzip.open(real_data(f"text/{name}.jsonl.gz")) as lines:
        return [json.loads(line) for line in islice(lines, limit)]
