"""The engine for byte-level BPE (GPT-2, RoBERTa, ModernBERT): gigatoken, used only where it is exact."""

import unicodedata
from itertools import pairwise
from typing import Any

import msgspec
import numpy as np
from tokenizers.normalizers import NFC
from tokenizers.pre_tokenizers import ByteLevel

from maskloom.inputs.joined_texts import JoinedTexts
from maskloom.tokenizer.definition import BYTE_OF_LETTER, Definition, added_token, steps
from maskloom.tokenizer.engines.engine import EngineOutput, offsets_of
from maskloom.tokenizer.engines.reference import Reference

TOKENS_PER_LOAD = 16_000_000
"""gigatoken's cache of words only grows, so it is loaded afresh after this many tokens."""

_SPLIT = (
    r"(?i:'s|'t|'re|'ve|'m|'ll|'d)|[^\r\n\p{L}\p{N}]?\p{L}+|DIGITS| ?[^\s\p{L}\p{N}]+[\r\n]*|\s*[\r\n]+|\s+(?!\S)|\s+"
)
SPLIT_PATTERNS = tuple(_SPLIT.replace("DIGITS", digits) for digits in (r"\p{N}{1,3}", r"\p{N}"))
"""The patterns with which Llama 3 and Qwen 2 split text."""

_DIGITS = {"type": "Digits", "individual_digits": True}
_PLAIN = {"single_word": False, "lstrip": False, "rstrip": False}
_UNSEEN, _SAFE, _UNSAFE = range(3)


def works_by_byte(definition: Definition) -> bool:
    model, splitters = definition["model"], steps(definition["pre_tokenizer"])
    if model["type"] != "BPE" or not splitters or splitters[-1]["type"] != "ByteLevel":
        return False
    *first, last = splitters
    splits = [
        [{"type": "Split", "pattern": {"Regex": pattern}, "behavior": "Isolated", "invert": False}]
        for pattern in SPLIT_PATTERNS
    ]
    normalizers = [step["type"] for step in steps(definition["normalizer"])]
    ordinary = [token for token in definition["added_tokens"] if not token["special"]]
    specials = "\0".join(token["content"] for token in definition["added_tokens"] if token["special"])
    return (
        first in ([[], [_DIGITS]] if last["use_regex"] else splits)
        and not last["add_prefix_space"]
        and normalizers in ([], ["NFC"])
        and not (model["continuing_subword_prefix"] or model["end_of_word_suffix"] or model["byte_fallback"])
        and len({token["normalized"] for token in ordinary}) <= 1
        and all(token.items() >= _PLAIN.items() and token["content"] not in specials for token in ordinary)
        and all(token["content"].isascii() for token in ordinary if normalizers)
    )


class ByteEngine:
    """Encodes whole texts, and finds marks by adding up token lengths. Raises if gigatoken can't be loaded."""

    def __init__(self, definition: Definition, reference: Reference, vocab_size: int) -> None:
        self._reference = reference
        self._composes = bool(steps(definition["normalizer"]))
        self._parts_digits = steps(definition["pre_tokenizer"])[0] == _DIGITS
        self._verdicts = np.full(0x110000, _UNSEEN, np.uint8)

        vocab = definition["model"]["vocab"]
        added = [token | {"normalized": False} for token in definition["added_tokens"] if not token["special"]]
        # gigatoken wants a token for every byte. Texts that have a byte with none go to the reference.
        letters = [chr(letter) for letter in BYTE_OF_LETTER if chr(letter) not in vocab]
        vocab = vocab | {letter: vocab_size + place for place, letter in enumerate(letters)}
        self._vocab_size = vocab_size
        self._sizes = np.zeros(vocab_size + len(letters), np.int64)
        self._sizes[list(vocab.values())] = list(map(len, vocab))
        for token in added:
            self._sizes[token["id"]] = len(token["content"].encode())
        plain = {"normalizer": None, "post_processor": None, "model": definition["model"] | {"vocab": vocab}}
        if self._parts_digits:
            # gigatoken has no Digits pre-tokenizer, but making each digit an added token splits text the same way.
            plain["pre_tokenizer"] = steps(definition["pre_tokenizer"])[1]
            added += [added_token(digit, vocab[digit]) | {"special": False} for digit in "0123456789"]
        self._json = msgspec.json.encode(definition | plain | {"added_tokens": added})
        self._load()

    def _load(self) -> None:
        import gigatoken

        self._gigatoken: Any = None
        self._gigatoken = gigatoken.Tokenizer.from_json(self._json).backend
        self._tokens_since_load = 0

    def _unsafe_places(self, texts: JoinedTexts) -> np.ndarray:
        """The characters that gigatoken must not be given: it and the reference know different versions of Unicode."""
        places, codes = texts.wide_characters
        for code in set(codes[self._verdicts.take(codes) == _UNSEEN].tolist()):
            self._verdicts[code] = _SAFE if self._is_safe(chr(code)) else _UNSAFE
        return places[self._verdicts.take(codes) == _UNSAFE]

    def _is_safe(self, character: str) -> bool:
        category = unicodedata.category(character)
        if self._parts_digits and category in ("Nd", "Nl", "No", "Cn"):
            return False
        # Every version of Unicode since 3.2 can be expected to treat a settled character alike.
        is_settled = category != "Cn" and category == unicodedata.ucd_3_2_0.category(character)
        return is_settled or _splits_alike(character)

    def encode(self, texts: JoinedTexts, marks: np.ndarray) -> EngineOutput:
        if self._tokens_since_load > TOKENS_PER_LOAD:
            self._load()
        if self._composes:
            texts, marks = self._composed(texts, marks)
        each = list(map(self._gigatoken.encode, texts.parts))
        ids, bounds = np.concatenate(each), offsets_of(list(map(len, each)))
        self._tokens_since_load += len(ids)
        owners = texts.part_of(marks)
        within = marks
        if len(marks):
            # The joined texts have one more byte between each two.
            places = marks - texts.begins[0] - owners
            within = np.searchsorted(np.cumsum(self._sizes.take(ids)), places, "right") - bounds[owners]

        unsafe = np.zeros(len(each), bool)
        unsafe[texts.part_of(self._unsafe_places(texts))] = True
        if len(self._sizes) > self._vocab_size:
            unsafe[np.searchsorted(bounds, np.flatnonzero(ids >= self._vocab_size), "right") - 1] = True
        if unsafe.any():
            for index in np.flatnonzero(unsafe).tolist():
                own = slice(*np.searchsorted(owners, [index, index + 1]))
                each[index], within[own] = self._reference.locate(texts.parts[index], marks[own] - texts.begins[index])
            ids, bounds = np.concatenate(each), offsets_of(list(map(len, each)))
        return EngineOutput(ids, bounds, bounds[owners] + within)

    def _composed(self, texts: JoinedTexts, marks: np.ndarray) -> tuple[JoinedTexts, np.ndarray]:
        """The texts in the reference's NFC, and the marks moved along. Nothing composes across a mark."""
        places, codes = texts.wide_characters
        # Nothing below U+0300 changes or composes, nor does the common punctuation.
        suspects = set(texts.part_of(places[(codes >= 0x300) & ((codes < 0x2010) | (codes > 0x2030))]).tolist())
        changed = [index for index in suspects if not unicodedata.is_normalized("NFC", texts.parts[index].decode())]
        if not changed:
            return texts, marks
        parts, owners = list(texts.parts), texts.part_of(marks)
        within = marks - texts.begins[owners]
        for index in changed:
            own = slice(*np.searchsorted(owners, [index, index + 1]))
            cuts = [0, *within[own].tolist(), None]
            sections = [_nfc(parts[index][begin:end].decode()).encode() for begin, end in pairwise(cuts)]
            parts[index], within[own] = b"".join(sections), offsets_of(list(map(len, sections)))[1:-1]
        composed = JoinedTexts(parts)
        return composed, composed.begins[owners] + within


def _nfc(text: str) -> str:
    return text if unicodedata.is_normalized("NFC", text) else str(NFC().normalize_str(text))


def _splits_alike(character: str) -> bool:
    """Whether gigatoken and the reference agree on the class of `character`: letter, digit, space or symbol."""
    import gigatoken

    probe = f"a{character}1{character}!{character}\t"
    expected = [len(word) for word, _ in ByteLevel(add_prefix_space=False).pre_tokenize_str(probe)]
    return expected == list(map(len, gigatoken.pretokenizer(probe.encode())))
