"""Words, found from token ids alone, and hashes of their spellings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from maskloom.kernel import inline, kernel
from maskloom.tokenizer.words import ORDINARY

MAX_WORD_TOKENS = 16
"""Longer words are cut: in scripts without spaces, a whole paragraph can be one word."""

HASH_BASE = 0x2545F4914F6CDD1D


class Spellings(NamedTuple):
    """Polynomial hashes of byte strings. A word's hash follows from its tokens', however it was cut into them."""

    hashes: np.ndarray
    scales: np.ndarray


@inline
def continues(flags: np.ndarray, before: int, token: int) -> bool:
    """Whether `token` belongs to the same word as the token before it."""
    return (flags[before] >> 4) & flags[token] & 7 != 0


@inline
def find_ordinary(tokens: np.ndarray, start: int, end: int, flags: np.ndarray, places: np.ndarray, count: int) -> int:
    """Append the places of the ordinary tokens in `tokens[start:end]` to `places[:count]`; returns the new count."""
    found = uint64(count)  # unsigned indices spare Numba its test for negative ones
    for place in range(uint64(start), uint64(end)):
        places[found] = place
        found += uint64(flags[uint32(tokens[place])] & ORDINARY != 0)
    return int64(found)


@inline
def find_words(tokens: np.ndarray, places: np.ndarray, flags: np.ndarray, words: np.ndarray) -> int:
    """Group `places` so that word w is `places[words[w]:words[w + 1]]`; returns the number of words."""
    count, length, tail, expected = uint64(0), 0, 0, 0
    for index in range(len(places)):
        place = int64(uint32(places[index]))
        token_flags = int64(flags[uint32(tokens[place])])
        joined = (tail & token_flags & 7 != 0) & (place == expected) & (length < MAX_WORD_TOKENS)
        words[count] = index
        count += uint64(not joined)
        length = length * joined + 1
        tail, expected = token_flags >> 4, place + 1
    words[count] = len(places)
    return int64(count)


@inline
def _extend(value: int, scale: int, addend: int) -> int:
    return int64(uint64(value) * uint64(scale) + uint64(addend))  # signed sums must not overflow


@inline
def word_hash(tokens: np.ndarray, place: int, length: int, spellings: Spellings) -> int:
    value = spellings.hashes[uint32(tokens[place])]
    for following in range(place + 1, place + length):
        token = uint32(tokens[following])
        value = _extend(value, spellings.scales[token], spellings.hashes[token])
    return value


@inline
def find_slot(keys: np.ndarray, key: int) -> int:
    """Where `key` is or belongs in a hash table whose size is a power of two and whose empty slots hold 0."""
    mask = len(keys) - 1
    slot = ((key ^ (key >> 29)) * HASH_BASE >> 32) & mask
    while keys[slot] != key and keys[slot] != 0:
        slot = (slot + 1) & mask
    return slot


def table_size(entries: int) -> int:
    """A size for `find_slot` that leaves at least half the slots empty."""
    return 1 << (2 * entries).bit_length()


@kernel
def _hash_each(data: np.ndarray, offsets: np.ndarray, out: Spellings) -> None:
    for index in range(len(offsets) - 1):
        value, scale = 0, 1
        for place in range(offsets[index], offsets[index + 1]):
            value = _extend(value, HASH_BASE, int64(data[place]) + 1)
            scale *= HASH_BASE
        out.hashes[index], out.scales[index] = value, scale


def hash_spellings(spellings: Sequence[bytes]) -> Spellings:
    """The empty string hashes to 0."""
    out = Spellings(np.empty(len(spellings), np.int64), np.empty(len(spellings), np.int64))
    offsets = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
    _hash_each(np.frombuffer(b"".join(spellings), np.uint8), offsets, out)
    return out
