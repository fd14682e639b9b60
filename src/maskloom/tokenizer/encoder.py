"""Documents to tokens and sentence offsets, with the fastest engine that is exact for the tokenizer."""

import threading
from collections.abc import Iterator, Sequence
from contextlib import suppress

import msgspec
import numpy as np

from maskloom.errors import InputError, OptionError, check_choice
from maskloom.text.sentences import SPLITS, find_starts
from maskloom.text.sentences_bytes import JoinedTexts
from maskloom.tokenizer import long_texts
from maskloom.tokenizer.byte_engine import ByteEngine, works_by_byte
from maskloom.tokenizer.encoded import Encoded, Tokens, offsets_of
from maskloom.tokenizer.reference import Reference
from maskloom.tokenizer.word_engine import WordEngine, works_by_word

BATCH_BYTES = 1 << 19
"""Enough to hide the cost of calling NumPy, and little enough for the arrays to stay in the processor's cache."""


class Encoder:
    def __init__(self, json: str, vocab_size: int) -> None:
        self._dtype: type[np.unsignedinteger] = np.uint16 if vocab_size <= 65536 else np.uint32
        self._lock = threading.Lock()
        self._reference = Reference(json)
        self.engine: Reference | WordEngine | ByteEngine = self._reference
        definition = msgspec.json.decode(json)
        if works_by_word(definition):
            self.engine = WordEngine(definition, self._reference, self._dtype)
        elif works_by_byte(definition):
            with suppress(Exception):
                self.engine = ByteEngine(definition, self._reference, vocab_size)

    def encode(self, texts: Sequence[str], split: str) -> Encoded:
        check_choice("split", split, SPLITS)
        ids, sizes, marks, total = [np.empty(0, self._dtype)], [np.empty(0, np.int64)], [], 0
        # The engines keep caches.
        with self._lock:
            for batch in _batches(texts):
                if len(batch[0]) > long_texts.PIECE_BYTES:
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

    def _encode_long(self, data: bytes, split: str) -> Tokens:
        ids, marks, total, done = [], [], 0, 0
        for begin, end in long_texts.pieces(data, self._reference.ids, isinstance(self.engine, WordEngine)):
            low, high = long_texts.surroundings(data, begin, end)
            # Stands for all that came before, lest whitespace here be taken for the start of the text.
            earlier = b"-" if low else b""
            around, piece = JoinedTexts([earlier + data[low:high]]), JoinedTexts([data[begin:end]])
            places = _find_marks(around, split) - around.ends[0] + high
            places = places[(places >= done) & (places < end)]
            tokens = self.engine.encode(piece, np.maximum(places - begin, 0) + piece.begins[0])
            ids.append(tokens.ids.astype(self._dtype, copy=False))
            marks.append(tokens.marks + total)
            total, done = total + len(tokens.ids), end
        return Tokens(np.concatenate(ids), offsets_of([total]), np.concatenate(marks))


def _find_marks(texts: JoinedTexts, split: str) -> np.ndarray:
    """Where sentences start, counting the one space before them that most tokenizers make part of a word."""
    starts = find_starts(texts, split)
    return starts - (texts.array[starts - 1] == ord(" "))


def _batches(texts: Sequence[str]) -> Iterator[list[bytes]]:
    """The texts as UTF-8. One that is larger than a batch comes alone."""
    if isinstance(texts, str):
        raise OptionError("texts must be a list of strings. For one string, call encode.")
    batch: list[bytes] = []
    size, most = 0, min(BATCH_BYTES, long_texts.PIECE_BYTES)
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
