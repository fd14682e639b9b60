"""Documents to tokens and sentence offsets, with the fastest engine that is exact for the tokenizer."""

import re
import threading
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import suppress
from itertools import islice

import msgspec
import numpy as np

from maskloom.errors import InputError, OptionError, check_choice
from maskloom.inputs.joined_texts import JoinedTexts
from maskloom.inputs.sentences import SPLITS, find_starts
from maskloom.inputs.word_breaks import word_boundaries
from maskloom.tokenizer.definition import Definition, keeps_spaces, may_drop
from maskloom.tokenizer.engines.byte_engine import ByteEngine, works_by_byte
from maskloom.tokenizer.engines.engine import Encoded, EngineOutput, offsets_of
from maskloom.tokenizer.engines.reference import Reference
from maskloom.tokenizer.engines.special_engine import SpecialEngine, works_between_added, works_between_specials
from maskloom.tokenizer.engines.word_engine import CachingEngine, MarkedEngine, WordEngine, marking_of, works_by_word

BATCH_BYTES = 1 << 19
"""Enough to hide the cost of calling NumPy, and little enough for the arrays to stay in the processor's cache."""


class Encoder:
    def __init__(self, json: str, vocab_size: int, keeps_specials: bool) -> None:
        self._dtype: type[np.unsignedinteger] = np.uint16 if vocab_size <= 65536 else np.uint32
        self._lock = threading.Lock()
        self.reference = Reference(json, matches=keeps_specials, looks_up=keeps_specials)
        definition = msgspec.json.decode(json)
        self.engine = self._fast_engine(definition, vocab_size, keeps_specials) or self.reference
        self.is_fast = self.engine is not self.reference
        self._drops_spaces = works_by_word(definition)
        self.may_drop, self.keeps_spaces = may_drop(definition), keeps_spaces(definition)

    def _fast_engine(
        self, definition: Definition, vocab_size: int, keeps_specials: bool
    ) -> CachingEngine | ByteEngine | SpecialEngine | None:
        added = definition["added_tokens"]
        plain = Reference(self.reference.json, looks_up=True) if keeps_specials else self.reference
        engine: CachingEngine | ByteEngine | None = None
        if preparer := marking_of(definition):
            engine = MarkedEngine(definition, preparer, plain)
            if not added or (not keeps_specials and all(token["special"] for token in added)):
                return engine
            return SpecialEngine(added, engine, keeps_specials) if works_between_added(definition) else None
        if keeps_specials and not works_between_specials(definition):
            return None
        if works_by_word(definition):
            engine = WordEngine(definition, plain)
        elif works_by_byte(definition):
            with suppress(Exception):
                engine = ByteEngine(definition, plain, vocab_size)
        if engine and keeps_specials:
            return SpecialEngine([token for token in added if token["special"]], engine, keeps_specials)
        return engine

    def encode(self, texts: Sequence[str], split: str) -> Encoded:
        check_choice("split", split, SPLITS)
        ids, sizes, marks, total = [np.empty(0, self._dtype)], [np.empty(0, np.int64)], [], 0
        # The engines keep caches.
        with self._lock:
            for batch in _batches(texts):
                if len(batch[0]) > SECTION_BYTES:
                    tokens = self._encode_long(batch[0], split)
                else:
                    joined = JoinedTexts(batch)
                    tokens = self.engine.encode(joined, _find_marks(joined, split))
                ids.append(tokens.ids.astype(self._dtype, copy=False))
                sizes.append(np.diff(tokens.bounds))
                marks.append(tokens.marks + total)
                total += len(tokens.ids)
        bounds = offsets_of(np.concatenate(sizes))
        sentences = np.sort(np.concatenate([bounds, *marks]), kind="stable")
        sentences = sentences[np.diff(sentences, prepend=-1) > 0]
        return Encoded(np.concatenate(ids), sentences, np.searchsorted(sentences, bounds))

    def word_starts(self, texts: Sequence[str], words: str) -> np.ndarray:
        """bool: whether each token starts a word. Uses the reference, the only engine that gives tokens' offsets."""
        found = [np.empty(0, bool)]
        with self._lock:
            for data in map(str.encode, texts):
                for begin, end in sections(data, self.reference.ids, self._drops_spaces):
                    part = data[begin:end]
                    found.append(self.reference.word_starts(part, word_boundaries(part.decode(), words)))
        return np.concatenate(found)

    def _encode_long(self, data: bytes, split: str) -> EngineOutput:
        ids, marks, total, done = [], [], 0, 0
        for begin, end in sections(data, self.reference.ids, self._drops_spaces):
            low, high = surroundings(data, begin, end)
            # A placeholder for the earlier text, so that whitespace here is not taken for the start of the text.
            earlier = b"-" if low else b""
            around, section = JoinedTexts([earlier + data[low:high]]), JoinedTexts([data[begin:end]])
            places = _find_marks(around, split) - around.ends[0] + high
            places = places[(places >= done) & (places < end)]
            tokens = self.engine.encode(section, np.maximum(places - begin, 0) + section.begins[0])
            ids.append(tokens.ids.astype(self._dtype, copy=False))
            marks.append(tokens.marks + total)
            total, done = total + len(tokens.ids), end
        return EngineOutput(np.concatenate(ids), offsets_of([total]), np.concatenate(marks))


def _find_marks(texts: JoinedTexts, split: str) -> np.ndarray:
    """Where sentences start, counting the one space before them that most tokenizers make part of a word."""
    starts = find_starts(texts, split)
    return starts - (texts.array[starts - 1] == ord(" "))


def _batches(texts: Sequence[str]) -> Iterator[list[bytes]]:
    """The texts as UTF-8. One that is larger than a batch comes alone."""
    if isinstance(texts, str):
        raise OptionError("texts must be a list of strings. For one string, call encode.")
    batch: list[bytes] = []
    size, most = 0, min(BATCH_BYTES, SECTION_BYTES)
    for number, text in enumerate(texts):
        try:
            data = str.encode(text)
        except TypeError:
            raise InputError(f"text {number} is of type {type(text).__name__}. Give a string.") from None
        except UnicodeEncodeError as error:
            raise InputError(
                f"text {number} has a lone surrogate at character {error.start}, which is not Unicode text. Remove it."
            ) from None
        if batch and size + len(data) > most:
            yield batch
            batch, size = [], 0
        batch.append(data)
        size += len(data) + 1
    if batch:
        yield batch


SECTION_BYTES = 1 << 20

_CONTEXT_BYTES = 512
_TRIES = 8
_PLACES = (
    re.compile(rb"[^\s] [^\s]"),
    re.compile(rb"[^\s]\s{1,8}[^\s]"),
    # Before punctuation, in ASCII or from the blocks of Chinese and Japanese.
    re.compile(rb"[0-9A-Za-z\x80-\xbf](?:[!-/:-@\[-`{-~]|\xe3\x80|\xef\xbc)"),
)
_IN_WHITESPACE = re.compile(rb"\s\s")


def sections(data: bytes, ids: Callable[[bytes], list[int]], drops_spaces: bool = False) -> Iterator[tuple[int, int]]:
    """Ranges of about `SECTION_BYTES`, or longer where there is no place to cut.

    Cuts lie between words, and each is tried out with `ids` on the text around it. Only a tokenizer that
    `drops_spaces` can be cut within a run of whitespace: another's tokens may depend on the whole run.
    """
    places = (*_PLACES, _IN_WHITESPACE) if drops_spaces else _PLACES
    begin = 0
    for target in range(SECTION_BYTES, len(data), SECTION_BYTES):
        if cut := _find_cut(data, places, target, ids):
            yield begin, cut[0]
            begin = cut[1]
    yield begin, len(data)


def surroundings(data: bytes, begin: int, end: int) -> tuple[int, int]:
    """The range widened by some context, in whole characters."""
    begin, end = max(begin - _CONTEXT_BYTES, 0), min(end + _CONTEXT_BYTES, len(data))
    while data[begin] & 0xC0 == 0x80:
        begin -= 1
    while end < len(data) and data[end] & 0xC0 == 0x80:
        end += 1
    return begin, end


def _find_cut(
    data: bytes, places: Iterable[re.Pattern[bytes]], target: int, ids: Callable[[bytes], list[int]]
) -> tuple[int, int] | None:
    for pattern in places:
        for match in islice(pattern.finditer(data, target, target + SECTION_BYTES // 2), _TRIES):
            cut = match.start() + 1
            begin, end = surroundings(data, cut, cut)
            whole, left = ids(data[begin:end]), ids(data[begin:cut])
            # Some tokenizers put a space before every text, and so bring the dropped one back.
            for resume in (cut, cut + 1) if data[cut] == ord(" ") else (cut,):
                if left + ids(data[resume:end]) == whole:
                    return cut, resume
    return None
