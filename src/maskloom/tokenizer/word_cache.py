"""Remembers the tokens of recent words, and looks up a whole batch of words with a few passes of NumPy."""

from collections.abc import Callable

import numpy as np

from maskloom.text.sentences_bytes import SEPARATOR, JoinedTexts, windows
from maskloom.tokenizer.encoded import offsets_of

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
