"""Words, found from token ids or from a corpus's stored bits, and hashes of their spellings."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np
from numba import int32, int64, uint32, uint64

from maskloom.kernels import ORDINARY
from maskloom.kernels.jit import array_at, inline, kernel, prefetch_line
from maskloom.kernels.randomness import wrapping

MAX_WORD_TOKENS = 16
"""Longer words are cut: in scripts without spaces, a whole paragraph can be one word."""

CONTINUES_WORD, STARTS_WORD, NOT_STORED = range(3)
"""What an array of word starts says of a token. In a Mix, only some parts may store their words."""

HASH_BASE = 0x2545F4914F6CDD1D


class Spellings(NamedTuple):
    """Polynomial hashes of byte strings. A word's hash follows from its tokens', however it was cut into them."""

    hashes: np.ndarray
    scales: np.ndarray


class OrdinaryIds(NamedTuple):
    """Token flags, and the longest range of ordinary ids. Most tokens are in it, and so need no flag look-up."""

    flags: np.ndarray
    first: int
    length: int

    @classmethod
    def of(cls, flags: np.ndarray) -> "OrdinaryIds":
        ranges = np.flatnonzero(np.diff(flags & ORDINARY != 0, prepend=False, append=False)).reshape(-1, 2)
        first, end = max(ranges.tolist(), key=lambda edges: edges[1] - edges[0], default=(0, 0))
        return cls(flags, first, end - first)


@inline
def continues(flags: np.ndarray, before: int, token: int) -> bool:
    """Whether `token` belongs to the same word as the token before it."""
    return (flags[before] >> 4) & flags[token] & 7 != 0


@inline
def is_ordinary(flags: np.ndarray, token: int) -> bool:
    return flags[uint32(token)] & ORDINARY != 0


@inline
def count_ordinary(flags: np.ndarray, tokens: np.ndarray) -> int:
    count = 0
    for place in range(len(tokens)):
        count += is_ordinary(flags, tokens[place])
    return count


@inline
def _note_edge(
    tokens: np.ndarray, place: int, flags: np.ndarray, edges: np.ndarray, count: int, tail: int
) -> tuple[int, int]:
    token_flags = int64(flags[uint32(tokens[uint64(place)])])
    edges[count] = place
    return count + uint64(tail & token_flags & 7 == 0), token_flags >> 4


@inline
def find_words(tokens: np.ndarray, flags: np.ndarray, edges: np.ndarray, ahead: tuple[int, ...] | None = None) -> int:
    """Word w is `tokens[edges[w]:edges[w + 1]]`, and a special token is one of its own. Returns how many there are.

    This loop leaves memory idle, so it prefetches a line from each address in `ahead` for every eight tokens.
    """
    count, tail = uint64(0), int64(0)  # unsigned indices spare Numba its test for negative ones
    for line in range(len(tokens) >> 3):
        if ahead is not None:
            prefetch_line(ahead, line)
        for step in range(8):
            count, tail = _note_edge(tokens, 8 * line + step, flags, edges, count, tail)
    for place in range(len(tokens) & -8, len(tokens)):
        count, tail = _note_edge(tokens, place, flags, edges, count, tail)
    edges[count] = len(tokens)
    starts, ends, too_long = edges[:count], edges[1:], False
    for word in range(len(starts)):
        too_long |= int32(ends[word] - starts[word]) > int32(MAX_WORD_TOKENS)
    return _cut_long_words(edges, int64(count)) if too_long else int64(count)


@inline
def bit_at(address: int) -> int:
    """A bit's address is 8 × that of its byte, plus its place in that from the lowest."""
    return array_at(address >> 3, 1, np.uint8)[0] >> (address & 7) & 1


@inline
def stored_words(tokens: np.ndarray, starts: np.ndarray, flags: np.ndarray, edges: np.ndarray) -> int:
    """As `find_words`, from a value of `starts` for each token. A stored word is never cut, however long."""
    count, was_ordinary = uint64(0), False
    for place in range(len(tokens)):
        if starts[place] == NOT_STORED:
            return find_words(tokens, flags, edges)
        ordinary, edges[count] = is_ordinary(flags, tokens[place]), place
        count += uint64(not (ordinary & was_ordinary & (starts[place] == CONTINUES_WORD)))
        was_ordinary = ordinary
    edges[count] = len(tokens)
    return int64(count)


@inline
def words_of(tokens: np.ndarray, starts: np.ndarray, flags: np.ndarray, edges: np.ndarray) -> int:
    """`stored_words`, or `find_words` if `starts` is empty."""
    return stored_words(tokens, starts, flags, edges) if len(starts) else find_words(tokens, flags, edges)


@inline
def _cut_long_words(edges: np.ndarray, count: int) -> int:
    total = 0
    for word in range(count):
        total += (edges[word + 1] - edges[word] - 1) // MAX_WORD_TOKENS + 1
    end, slot = edges[count], total
    edges[total] = end
    for word in range(count - 1, -1, -1):  # backwards, so that no edge is overwritten before it is read
        start = edges[word]
        for part in range((end - start - 1) // MAX_WORD_TOKENS, -1, -1):
            slot -= 1
            edges[slot] = start + part * MAX_WORD_TOKENS
        end = start
    return total


@inline
def word_hash(tokens: np.ndarray, start: int, end: int, spellings: Spellings) -> int:
    """0 for a word with no spelling: a special token, or spaces."""
    value = spellings.hashes[uint32(tokens[start])]
    for place in range(start + 1, end):
        token = uint32(tokens[place])
        value = wrapping(value, spellings.scales[token], spellings.hashes[token])
    return value


@inline
def first_slot(keys: np.ndarray, key: int) -> int:
    return (wrapping(key ^ (key >> 29), HASH_BASE, 0) >> 32) & (len(keys) - 1)


@inline
def find_slot(keys: np.ndarray, key: int) -> int:
    """Where `key` is or belongs in a hash table whose size is a power of two and whose empty slots hold 0."""
    slot = first_slot(keys, key)
    while keys[slot] != key and keys[slot] != 0:
        slot = (slot + 1) & (len(keys) - 1)
    return slot


def table_size(entries: int) -> int:
    """A size for `find_slot` that leaves at least half the slots empty."""
    return 1 << (2 * entries).bit_length()


@kernel
def _hash_each(data: np.ndarray, offsets: np.ndarray, out: Spellings) -> None:
    for index in range(len(offsets) - 1):
        value, scale = 0, 1
        for place in range(offsets[index], offsets[index + 1]):
            value = wrapping(value, HASH_BASE, int64(data[place]) + 1)
            scale = wrapping(scale, HASH_BASE, 0)
        out.hashes[index], out.scales[index] = value, scale


def hash_spellings(spellings: Sequence[bytes]) -> Spellings:
    """The empty string hashes to 0."""
    out = Spellings(np.empty(len(spellings), np.int64), np.empty(len(spellings), np.int64))
    offsets = np.cumsum([0, *map(len, spellings)], dtype=np.int64)
    _hash_each(np.frombuffer(b"".join(spellings), np.uint8), offsets, out)
    return out
