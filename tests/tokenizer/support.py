"""Real tokenizers, variations on them, and the plain `tokenizers` library to compare with."""

import gzip
import json
import os
from functools import cache
from itertools import islice, pairwise

import tokenizers

from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.engines.byte_engine import SPLIT_PATTERNS
from maskloom.tokenizer.loading import read_tokenizer
from tests.support import BERT, GPT2, MBERT, MODERNBERT, PROSE, ROBERTA, SMOLLM, XLMR, real_data

SEVEN = [BERT, MBERT, ROBERTA, XLMR, MODERNBERT, GPT2, SMOLLM]
VARIATIONS = ["llama 3", "qwen 2", "llama 2", "end of word", "added words"]
THOROUGH = bool(os.environ.get("MASKLOOM_THOROUGH"))
"""All of Wikipedia and every code point, which takes a quarter of an hour."""


@cache
def definition(name):
    """A hub tokenizer's own JSON, or that of a small one built like a family that the seven leave out."""
    if name in ("llama 2", "end of word"):
        return _trained_like(name).to_str()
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


def _trained_like(name):
    specials = ["<unk>", "<s>", "</s>"]
    if name == "end of word":
        live = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", end_of_word_suffix="</w>"))
        live.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
        options = {"end_of_word_suffix": "</w>"}
    else:
        live = tokenizers.Tokenizer(tokenizers.models.BPE(unk_token="<unk>", byte_fallback=True))
        live.pre_tokenizer = tokenizers.pre_tokenizers.Metaspace()
        options = {}
    trainer = tokenizers.trainers.BpeTrainer(vocab_size=600, special_tokens=specials, show_progress=False, **options)
    live.train_from_iterator(PROSE[:20], trainer)
    if name == "end of word":
        return live
    found = json.loads(live.to_str())
    found["model"]["vocab"] |= {f"<0x{byte:02X}>": 600 + byte for byte in range(256)}
    marks = [{"type": "Prepend", "prepend": "▁"}, {"type": "Replace", "pattern": {"String": " "}, "content": "▁"}]
    found |= {"pre_tokenizer": None, "normalizer": {"type": "Sequence", "normalizers": marks}}
    return tokenizers.Tokenizer.from_str(json.dumps(found))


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
