"""Words as a model sees them: normalized, and divided into pieces.

The library is asked once about each character, and a kernel applies its answers. A word whose characters may affect
each other goes to the library whole.
"""

import unicodedata
from collections.abc import Callable
from typing import NamedTuple

import msgspec
import numpy as np
import tokenizers
from numba import int64

from maskloom.inputs.joined_texts import SEPARATOR, JoinedTexts
from maskloom.kernels.jit import inline, kernel
from maskloom.tokenizer.definition import Definition, steps

DIVIDER = SEPARATOR[0]
"""The byte between a word's pieces, and after its last piece."""

NEVER, EACH_PIECE, TEXT_START, TEXT_START_ALWAYS = range(4)
"""Where the space mark (such as "▁") is prepended. Only TEXT_START_ALWAYS adds it where there is one already."""

_STICKY, _ODD, _RESHAPES = 1, 2, 4
"""Flags of a character.

_STICKY: it may form a cluster with a neighbour. _ODD: its word must go to the library. _RESHAPES: the tokens' offsets
may differ from the library's.
"""
_CLUSTER_BYTES = 5
"""SentencePiece's rules take a cluster as a whole only up to this size."""
_CHARACTER = np.dtype([("start", "i4"), ("size", "i2"), ("flags", "i2")])
"""Where a character's replacement is stored, and its flags. Start 0 means that it has not been seen yet."""


class Prepared(NamedTuple):
    """Word w is `data[offsets[w]:offsets[w + 1]]`."""

    data: np.ndarray
    offsets: np.ndarray
    sources: np.ndarray
    """int32, for each byte: where in its word the character that it came from ends."""
    doubtful: np.ndarray
    """bool, for each word: whether `sources` may differ from the library's offsets."""


Rule = Callable[[str], tuple[bytes, int]]
"""A character's replacement and flags."""


class Preparer:
    def __init__(
        self, rule: Rule, whole: Callable[[str], list[str]] | None, mark: str = "", prefix: int = NEVER
    ) -> None:
        self._rule, self._whole, self._prefix = rule, whole, prefix
        self._mark = np.frombuffer(mark.encode(), np.uint8)
        self._characters = np.zeros(0x110000, _CHARACTER)
        self._replacements = bytearray(1)

    def is_space(self, character: str) -> bool:
        assert self._whole is not None
        return self._whole(f"a{character}a") == self._whole("a a")

    def prepare(self, texts: JoinedTexts, begins: np.ndarray, ends: np.ndarray) -> Prepared:
        unknown, flags = np.empty(1 << 12, np.int64), np.empty(len(begins), np.uint8)
        while True:
            size, count = _survey(texts.array, begins, ends, self._characters, unknown, flags)
            if not count:
                break
            for code in np.unique(unknown[:count]).tolist():
                replacement, own_flags = self._rule(chr(code))
                self._characters[code] = len(self._replacements), len(replacement), own_flags
                self._replacements += replacement
        odd, whole = np.flatnonzero(flags & _ODD), []
        for begin, end in zip(begins[odd].tolist(), ends[odd].tolist(), strict=True):
            assert self._whole is not None
            whole.append(SEPARATOR.join(map(str.encode, self._whole(texts.data[begin:end].lstrip(SEPARATOR).decode()))))
        given = np.frombuffer(b"\xfe".join([*whole, b""]), np.uint8)  # UTF-8 never holds this byte either
        size = (size + len(begins)) * (1 + len(self._mark)) + len(given)
        out = Prepared(
            np.empty(size, np.uint8), np.zeros(len(begins) + 1, np.int64), np.empty(size, np.int32), flags > 1
        )
        rules = self._characters, np.frombuffer(bytes(self._replacements), np.uint8), self._mark, self._prefix
        _prepare(texts.array, begins, ends, flags, given, *rules, out)
        return out


@inline
def _character_at(data: np.ndarray, place: int) -> tuple[int, int]:
    """The code point of the UTF-8 character at `place`, and its size in bytes."""
    lead = int64(data[place])
    if lead < 0x80:
        return lead, 1
    size = 2 + (lead >= 0xE0) + (lead >= 0xF0)
    code = lead & (0x7F >> size)
    for more in range(1, size):
        code = code << 6 | data[place + more] & 0x3F
    return code, size


@kernel
def _survey(
    data: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    characters: np.ndarray,
    unknown: np.ndarray,
    flags: np.ndarray,
) -> tuple[int, int]:
    """Each word's flags. Returns the size of all replacements, and how many codes it listed as `unknown`."""
    total = count = 0
    for word in range(len(begins)):
        place, found = begins[word] + (data[begins[word]] == DIVIDER), 0
        before, size_before = 0, _CLUSTER_BYTES
        while place < ends[word]:
            code, size = _character_at(data, place)
            character = characters[code]
            if character["start"] == 0 and count < len(unknown):
                unknown[count], count = code, count + 1
            if (before | character["flags"]) & _STICKY and size_before + size <= _CLUSTER_BYTES:
                found |= _ODD
            before, size_before = int64(character["flags"]), size
            found, total, place = found | before, total + character["size"], place + size
        flags[word] = found
    return total, count


@inline
def _starts_with(replacements: np.ndarray, start: int, end: int, mark: np.ndarray) -> bool:
    same = end - start >= len(mark)
    for place in range(len(mark) if same else 0):
        same &= replacements[start + place] == mark[place]
    return same


@kernel
def _prepare(
    data: np.ndarray,
    begins: np.ndarray,
    ends: np.ndarray,
    flags: np.ndarray,
    given: np.ndarray,
    characters: np.ndarray,
    replacements: np.ndarray,
    mark: np.ndarray,
    prefix: int,
    out: Prepared,
) -> None:
    size = taken = 0
    for word in range(len(begins)):
        opens_text = data[begins[word]] == DIVIDER
        place, wants_mark = begins[word] + opens_text, prefix == EACH_PIECE or (opens_text and prefix != NEVER)
        if flags[word] & _ODD:
            while given[taken] != 0xFE:
                out.data[size], size, taken = given[taken], size + 1, taken + 1
            taken, place = taken + 1, ends[word]
        while place < ends[word]:
            code, length = _character_at(data, place)
            place, start = place + length, characters[code]["start"]
            end = start + characters[code]["size"]
            for index in range(start, end):
                if replacements[index] == DIVIDER:
                    wants_mark |= prefix == EACH_PIECE
                elif wants_mark:
                    wants_mark = False
                    if prefix == TEXT_START_ALWAYS or not _starts_with(replacements, index, end, mark):
                        for byte in mark:
                            out.data[size], out.sources[size], size = byte, place - begins[word], size + 1
                out.data[size], out.sources[size], size = replacements[index], place - begins[word], size + 1
        out.data[size], size = DIVIDER, size + 1
        out.offsets[word + 1] = size


def by_library(definition: Definition) -> Preparer:
    """For a tokenizer that parts words at whitespace."""
    bare: Definition = {
        "added_tokens": [],
        "post_processor": None,
        "model": {"type": "WordLevel", "vocab": {}, "unk_token": ""},
    }
    library = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition | bare).decode())
    normalize: Callable[[str], str] = library.normalizer.normalize_str if library.normalizer else str
    split = library.pre_tokenizer.pre_tokenize_str

    def whole(word: str) -> list[str]:
        return [piece for piece, _ in split(normalize(word))]

    normalizers, splitters = steps(definition["normalizer"]), steps(definition["pre_tokenizer"])
    kinds = [step["type"] for step in (*normalizers, *splitters)]
    if kinds == ["BertNormalizer", "BertPreTokenizer"]:
        (options,) = normalizers
        strips = options["lowercase"] if options["strip_accents"] is None else options["strip_accents"]

        def bert(character: str) -> tuple[bytes, int]:
            text = normalize(character)
            # Stripping accents decomposes, and so puts any marks that remain in order.
            reorders = strips and any(
                unicodedata.combining(each) or unicodedata.category(each) == "Cn" for each in text
            )
            return SEPARATOR.join(piece.encode() for piece, _ in split(f"a{text}a"))[1:-1], _RESHAPES | _ODD * reorders

        return Preparer(bert, whole)
    if kinds == ["Precompiled", "WhitespaceSplit", "Metaspace"] and splitters[1]["prepend_scheme"] == "always":
        mark = splitters[1]["replacement"]

        def sentencepiece(character: str) -> tuple[bytes, int]:
            text, category = normalize(character), unicodedata.category(character)
            sticky = category[0] == "M" or category in ("Cf", "Cn", "Sk", "Lm") or character in "\u0d4e\u0e33\u0eb3"
            flags = _STICKY * (sticky or character > "\uffff") | _ODD * (mark in text) | _RESHAPES * (not text)
            pieces = SEPARATOR.join(piece.removeprefix(mark).encode() for piece, _ in split(f"a{text}a"))
            return pieces[1:-1], flags

        return Preparer(sentencepiece, whole, mark, EACH_PIECE)
    return Preparer(lambda character: (b"", _ODD), whole)


def with_marked_spaces(mark: str, prefix: int, divides: bool) -> Preparer:
    """For a tokenizer whose only preparation is to replace each space with `mark`."""
    space = SEPARATOR * divides + mark.encode()
    return Preparer(
        lambda character: (space if character in (" ", mark) else character.encode(), 0), None, mark, prefix
    )
