"""The engine for tokenizers that never look across whitespace, such as BERT's, XLM-R's and T5's.

A cache holds the tokens of recent words. New words go to tokie where that is exact, and else to the reference.
"""

import tempfile
from collections.abc import Callable
from itertools import pairwise
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from maskloom.text.joined_texts import SEPARATOR, JoinedTexts, windows
from maskloom.tokenizer.engines.engine import CharacterGuard, EngineOutput, is_settled, offsets_of
from maskloom.tokenizer.engines.reference import Reference
from maskloom.tokenizer.vocabulary import steps

_LOCAL_NORMALIZERS = {"BertNormalizer", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "Precompiled"}
_WHITESPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}


def works_by_word(definition: dict[str, Any]) -> bool:
    splitters = steps(definition["pre_tokenizer"])
    ordinary = [token for token in definition["added_tokens"] if not token["special"]]
    return (
        bool(splitters)
        and splitters[0]["type"] in _WHITESPACE_SPLITTERS
        and all(step.get("prepend_scheme") != "first" for step in splitters)
        and all(step["type"] in _LOCAL_NORMALIZERS for step in steps(definition["normalizer"]))
        and all(token["content"].isascii() and token["content"].split() == [token["content"]] for token in ordinary)
    )


class WordEngine:
    """Cuts text before whitespace, and has each distinct word encoded only once."""

    def __init__(self, definition: dict[str, Any], reference: Reference, dtype: type[np.unsignedinteger]) -> None:
        self._reference = reference
        self._is_bert = (
            definition["pre_tokenizer"]["type"] == "BertPreTokenizer"
            and [step["type"] for step in steps(definition["normalizer"])] == ["BertNormalizer"]
            and all(token["special"] for token in definition["added_tokens"])
        )
        self.tokie = load_tokie(definition, reference) if self._is_bert else None
        self._cache = WordCache((self.tokie or reference).encode_words, dtype)
        self._spaces = b" \n\t\r"
        if any(step["type"] == "Precompiled" for step in steps(definition["normalizer"])):
            # Its rules are the tokenizer's own, and may delete a control character, joining what it parted.
            normalize = reference.library.normalizer.normalize_str
            self._spaces = bytes(space for space in self._spaces if normalize(chr(space)).isspace())

    def encode(self, texts: JoinedTexts, marks: np.ndarray) -> EngineOutput:
        is_cut = texts.array == SEPARATOR[0]
        for space in self._spaces:
            is_cut |= texts.array == space
        marks = marks - (is_cut[marks - 1] & ~is_cut[marks])
        if self._is_bert:
            # A mark follows whitespace or punctuation, and BERT parts words at both.
            is_cut[marks] = True
            is_cut |= texts.array >> 4 == 2  # The punctuation from ! to /, so that "word," and "word)" share one entry.
        is_cut[texts.ends[-1] + 1 :] = False
        cuts = np.flatnonzero(is_cut)
        ids, offsets = self._cache.encode(texts, cuts)

        words = np.searchsorted(cuts, marks, "right") - 1
        token_marks = offsets[words]
        for word in set(words[cuts[words] != marks].tolist()):
            part = texts.data[cuts[word] : cuts[word + 1]].lstrip(SEPARATOR)
            inside = slice(*np.searchsorted(marks, [cuts[word] + 1, cuts[word + 1]]))
            token_marks[inside] += self._reference.locate(part, marks[inside] - cuts[word + 1] + len(part))[1]
        return EngineOutput(ids, np.append(0, offsets[np.searchsorted(cuts, texts.ends)]), token_marks)


EncodeWords = Callable[[JoinedTexts, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From texts, and where words begin and end in them, to the words' ids and how many each has."""

POOL_TOKENS = 1 << 24
"""The cache starts afresh when it holds this many tokens."""

SLOT_BITS = 19
_KEY_BYTES = 16
# A key is a word filled up with a byte that only its first could be. So no key is zero, as empty slots are.
_FILLINGS = np.frombuffer(b"".join(bytes(size).ljust(_KEY_BYTES, SEPARATOR) for size in range(_KEY_BYTES + 1)), "V16")


class WordCache:
    """A hash table with one word to a slot, the latest. A word that fills a key is never kept."""

    def __init__(self, encode_words: EncodeWords, dtype: type[np.unsignedinteger]) -> None:
        self._encode_words = encode_words
        self._table = np.zeros((1 << SLOT_BITS, 4), np.int64)
        """Two halves of a key, then where the word's tokens start in the pool, and how many there are."""
        self._claims = np.empty(1 << SLOT_BITS, np.int32)
        self._pool = np.empty(POOL_TOKENS, dtype)
        self._used = 0

    def encode(self, texts: JoinedTexts, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of the words `data[cuts[i]:cuts[i + 1]]`, back to back, and each word's offset into them."""
        if self._used > POOL_TOKENS:
            self._table[:] = self._used = 0
        sizes = np.diff(cuts)
        keys = windows(texts.data, "V16")[cuts[:-1]].view(np.int64)
        keys |= _FILLINGS.take(sizes, mode="clip").view(np.int64)
        low, high = keys[::2], keys[1::2]
        hashes = (low * 0x2545F4914F6CDD1D + high) * 0x5851F42D4C957F2D
        slots = (hashes.view(np.uint64) >> np.uint64(64 - SLOT_BITS)).view(np.int64)
        rows = self._table.take(slots, axis=0)
        starts, counts = rows[:, 2], rows[:, 3]

        missed = np.flatnonzero((rows[:, 0] != low) | (rows[:, 1] != high))
        low, high, slots, short = low[missed], high[missed], slots[missed], sizes[missed] < _KEY_BYTES
        # Of the words that want one slot, one gets it, and its repeats take their tokens from it.
        own = np.arange(len(missed), dtype=np.int32)
        self._claims[slots] = own
        winners = self._claims.take(slots)
        sources = np.where(short & (low == low[winners]) & (high == high[winners]), winners, own)
        if len(new := missed[sources == own]):
            ids, counts[new] = self._encode_words(texts, cuts[new], cuts[new + 1])
            starts[new] = self._used + offsets_of(counts[new])[:-1]
            self._keep(ids)
            starts[missed], counts[missed] = starts[missed[sources]], counts[missed[sources]]
            kept = np.flatnonzero(short & (winners == own))
            entries = rows.take(missed[kept], axis=0)
            entries[:, 0], entries[:, 1] = low[kept], high[kept]
            self._table.view("V32").put(slots[kept], entries.view("V32"))
        return gather(self._pool, starts, counts)

    def _keep(self, ids: np.ndarray) -> None:
        end = self._used + len(ids)
        if end > len(self._pool):
            self._pool = np.resize(self._pool, end)
        self._pool[self._used : end] = ids
        self._used = end


def gather(array: np.ndarray, starts: np.ndarray, sizes: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Ranges of `array` back to back, and their offsets."""
    offsets = offsets_of(sizes)
    places = np.repeat(starts - offsets[:-1], sizes)
    places += np.arange(len(places))
    return array.take(places), offsets


_DIVIDER = "^"
"""Rare punctuation. Put between words, it lets one string hold many, and shows where the ids of each end."""

_CALL_BYTES = 8000
"""A call gets at most twice this, and normalizing can triple it. From 64 KiB on, tokie's ids depend on the cores."""


class Tokie:
    def __init__(self, library: Any, divider_id: int, reference: Reference) -> None:
        self._library = library
        self._divider_id = divider_id
        self._reference = reference
        self._guard = CharacterGuard(is_settled)

    def encode_words(self, texts: JoinedTexts, begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of ascending ranges of `texts.data`, and how many each has."""
        # In text that is all ASCII, tokie fails to remove DEL.
        awkward = np.flatnonzero((texts.array == ord(_DIVIDER)) | (texts.array == 0x7F))
        places = np.sort(np.append(self._guard.unsafe_places(texts), awkward))
        unsafe = (np.searchsorted(places, begins) < np.searchsorted(places, ends)) | (ends - begins > _CALL_BYTES)
        letters, offsets = gather(texts.array, begins, np.where(unsafe, 0, ends - begins) + 1)
        letters[offsets[1:] - 1] = ord(_DIVIDER)
        data = letters.tobytes().replace(SEPARATOR, b" ")

        calls = [*offsets[np.searchsorted(offsets, range(0, len(data), _CALL_BYTES))].tolist(), len(data)]
        # One text a call: given more, it starts a thread for each core.
        encode = self._library.encode_batch_flat
        ids = np.concatenate([encode([data[begin:end].decode()], False)[0] for begin, end in pairwise(calls)])
        divides = ids == self._divider_id
        ids, counts = ids[~divides], np.diff(np.flatnonzero(divides), prepend=-1) - 1

        if unsafe.any():
            more_ids, more_counts = self._reference.encode_words(texts, begins[unsafe], ends[unsafe])
            ids = np.insert(ids, np.repeat(offsets_of(counts)[:-1][unsafe], more_counts), more_ids)
            counts[unsafe] = more_counts
        return ids, counts


def load_tokie(definition: dict[str, Any], reference: Reference) -> Tokie | None:
    """tokie, if it is installed and these are settings for which it is known to be exact."""
    model, normalizer = definition["model"], steps(definition["normalizer"])[0]
    specials = [token["content"] for token in definition["added_tokens"]]
    if not (
        model["type"] == "WordPiece"
        and (model["continuing_subword_prefix"], model["max_input_chars_per_word"]) == ("##", 100)
        and model["unk_token"] in model["vocab"]
        and sorted(model["vocab"].values()) == list(range(len(model["vocab"])))
        and normalizer["clean_text"]
        and normalizer["handle_chinese_chars"]
        and normalizer["strip_accents"] in (None, normalizer["lowercase"])
        # With punctuation in it, a special token is no word that tokie could find in the vocabulary.
        and all(len(special) > 1 and special[0] in "[<" for special in specials)
    ):
        return None
    vocab = {_DIVIDER: len(model["vocab"])} | model["vocab"]
    plain = {"added_tokens": [], "post_processor": None, "normalizer": normalizer, "model": model | {"vocab": vocab}}
    try:
        import tokie

        with tempfile.TemporaryDirectory() as folder:
            path = Path(folder, "tokenizer.json")
            path.write_bytes(msgspec.json.encode(definition | plain))
            return Tokie(tokie.Tokenizer.from_json(str(path)), vocab[_DIVIDER], reference)
    except Exception:
        return None
