"""Cutting text into words, and giving each word the tokens that it got the first time."""

from collections.abc import Callable
from typing import NamedTuple

import numpy as np
from numba import int64, uint64
from numba.cpython.unsafe.numbers import trailing_zeros

from maskloom.inputs.joined_texts import JoinedTexts
from maskloom.kernels.jit import Record, address_of, array_at, inline, kernel, prefetch
from maskloom.tokenizer.engines.engine import offsets_of

EncodeWords = Callable[[JoinedTexts, np.ndarray, np.ndarray], tuple[np.ndarray, np.ndarray]]
"""From texts, and where words begin and end in them, to the words' ids and how many each has."""

SLOT_BITS = 20
POOL_TOKENS = 1 << 24
TAIL_BYTES = 1 << 24
"""The cache starts afresh when it holds this many tokens, or has no room for words or for their tails."""

_ENTRY = np.dtype([("low", "u8"), ("high", "u8"), ("size", "i4"), ("tail", "i4"), ("start", "i4"), ("count", "i4")])
"""A word's first 16 bytes, its size, where the rest of it is kept, and where its tokens are. Size 0 is a free slot."""
_HEAD = 16
_AHEAD = 16
_AT_ONCE = 4
"""This many tokens are always copied, however few a word has, which avoids a branch."""
_NEW, _UNKEPT = -1, -1


class _Store(NamedTuple):
    table: np.ndarray
    tails: np.ndarray
    room: np.ndarray
    """int64 [2]: how many more words fit, and how many more bytes of tails."""


class _Words(NamedTuple):
    """For each word of a text."""

    hashes: np.ndarray
    starts: np.ndarray
    counts: np.ndarray
    """int32: how many tokens it has in the pool. If _NEW, `starts` holds its index among the new words."""


class WordCache:
    def __init__(self, encode_words: EncodeWords) -> None:
        self._encode_words = encode_words
        self._clear()

    def _clear(self) -> None:
        room = np.array([(3 << SLOT_BITS) // 4, TAIL_BYTES])
        self._store = _Store(np.zeros(1 << SLOT_BITS, _ENTRY), np.empty(TAIL_BYTES, np.uint8), room)
        self._pool, self._used, self._is_sound = np.empty(POOL_TOKENS, np.uint32), 0, True

    def encode(self, texts: JoinedTexts, cuts: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The tokens of the words `data[cuts[i]:cuts[i + 1]]`, back to back, and each word's offset into them."""
        if self._used > POOL_TOKENS or self._store.room.min() <= 0 or not self._is_sound:
            self._clear()
        count, self._is_sound = len(cuts) - 1, False  # until the new words have their tokens
        words = _Words(np.empty(count + _AHEAD, np.uint64), np.empty(count, np.int32), np.empty(count, np.int32))
        new = np.empty((count, 2), np.int64)
        new = new[: _look_up(texts.array, cuts, self._store, words, new)]
        ids, counts = np.empty(0, np.uint32), np.empty(0, np.int64)
        if len(new):
            ids, counts = self._encode_words(texts, cuts[new[:, 0]], cuts[new[:, 0] + 1])
        starts = self._used + offsets_of(counts)
        if starts[-1] + _AT_ONCE > len(self._pool):
            self._pool = np.resize(self._pool, starts[-1] + _AT_ONCE)
        self._pool[self._used : starts[-1]], self._used = ids, int(starts[-1])
        offsets = np.empty(count + 1, np.int64)
        _settle(self._store.table, new, starts, words, offsets)
        self._is_sound = True
        out = np.empty(offsets[-1] + _AT_ONCE, np.uint32)
        _copy_tokens(self._pool, words, offsets, out)
        return out[:-_AT_ONCE], offsets


def cut_words(texts: JoinedTexts, parts: np.ndarray, forced: np.ndarray) -> np.ndarray:
    """Where words start, and the last one ends. `parts[a, b]` says whether one starts at a byte b that follows an a."""
    cuts = np.empty(len(texts.data), np.int64)
    return cuts[: _cut_words(texts.array, texts.begins[0] - 1, texts.ends[-1], parts.reshape(-1), forced, cuts)]


@kernel
def _cut_words(data: np.ndarray, first: int, last: int, parts: np.ndarray, forced: np.ndarray, cuts: np.ndarray) -> int:
    count, start = uint64(0), first
    for number in range(len(forced) + 1):
        stop = forced[number] if number < len(forced) else last
        if stop >= start:
            for base in range(start, stop, 64):  # a bit for each byte, so that only the cuts are written
                pairs, found = data[base - 1 : min(base + 64, stop)], uint64(0)
                for place in range(len(pairs) - 1):
                    pair = uint64(pairs[place]) << uint64(8) | uint64(pairs[place + 1])
                    found |= uint64(parts[pair]) << uint64(place)
                while found:
                    cuts[count] = base + int64(trailing_zeros(found))
                    count, found = count + uint64(1), found & (found - uint64(1))
            cuts[count] = stop
            count, start = count + uint64(1), stop + 1
    return int64(count)


@inline
def _bytes_at(address: int, size: int) -> int:
    """The `size` bytes at `address`, at most eight, as a uint64."""
    half = uint64(4 * min(max(size, 0), 8))  # two shifts, since one of 64 bits is undefined
    return array_at(address, 1, np.uint64)[0] & ~(~uint64(0) << half << half)


@inline
def _mixed(state: int, more: int) -> int:
    state = (uint64(state) ^ uint64(more)) * uint64(0x9E3779B97F4A7C15)
    return state ^ state >> uint64(32)


@inline
def _is_word(entry: Record, address: int, size: int, tails: np.ndarray) -> bool:
    head = (entry["low"] ^ _bytes_at(address, size)) | (entry["high"] ^ _bytes_at(address + 8, size - 8))
    if head | uint64(entry["size"] ^ size):
        return False
    for place in range(_HEAD, size):
        if tails[entry["tail"] + place - _HEAD] != array_at(address, size, np.uint8)[place]:
            return False
    return True


@kernel
def _look_up(data: np.ndarray, cuts: np.ndarray, store: _Store, words: _Words, new: np.ndarray) -> int:
    """Enters the new words, lists each one's first occurrence and its slot, and returns how many there are."""
    table, tails, room = store
    base, mask, found = address_of(data), uint64(len(table) - 1), 0
    for word in range(len(cuts) - 1):
        address, size = base + cuts[word], cuts[word + 1] - cuts[word]
        state = _mixed(_mixed(size, _bytes_at(address, size)), _bytes_at(address + 8, size - 8))
        for place in range(_HEAD, size, 8):
            state = _mixed(state, _bytes_at(address + place, size - place))
        words.hashes[word] = state & mask
    for word in range(len(cuts) - 1):
        prefetch(address_of(table) + int64(words.hashes[word + _AHEAD] & mask) * table.itemsize)
        address, size, slot = base + cuts[word], cuts[word + 1] - cuts[word], words.hashes[word]
        while not _is_word(table[slot], address, size, tails) and table[slot]["size"]:
            slot = (slot + uint64(1)) & mask
        entry = table[slot]
        if entry["size"]:
            words.starts[word], words.counts[word] = entry["start"], entry["count"]
            continue
        words.starts[word], words.counts[word] = found, _NEW
        new[found, 0], new[found, 1] = word, _UNKEPT
        room[0], room[1] = room[0] - 1, room[1] - max(0, size - _HEAD)
        if min(room[0], room[1]) >= 0:
            new[found, 1] = slot
            entry["low"], entry["high"] = _bytes_at(address, size), _bytes_at(address + 8, size - 8)
            entry["size"], entry["tail"], entry["start"], entry["count"] = size, room[1], found, _NEW
            for place in range(_HEAD, size):
                tails[room[1] + place - _HEAD] = data[cuts[word] + place]
        found += 1
    return found


@kernel
def _settle(table: np.ndarray, new: np.ndarray, starts: np.ndarray, words: _Words, offsets: np.ndarray) -> None:
    """Notes where the new words' tokens are, and where each word's will go."""
    for number in range(len(new)):
        if new[number, 1] != _UNKEPT:
            entry = table[new[number, 1]]
            entry["start"], entry["count"] = starts[number], starts[number + 1] - starts[number]
    total = 0
    for word in range(len(words.counts)):
        if words.counts[word] == _NEW:
            number = words.starts[word]
            words.starts[word], words.counts[word] = starts[number], starts[number + 1] - starts[number]
        offsets[word] = total
        total += words.counts[word]
    offsets[len(words.counts)] = total


@kernel
def _copy_tokens(pool: np.ndarray, words: _Words, offsets: np.ndarray, out: np.ndarray) -> None:
    for word in range(len(words.counts)):
        prefetch(address_of(pool) + 4 * int64(words.starts[min(word + _AHEAD, len(words.counts) - 1)]))
        source, target = uint64(words.starts[word]), uint64(offsets[word])
        for place in range(uint64(_AT_ONCE)):
            out[target + place] = pool[source + place]
        for place in range(uint64(_AT_ONCE), uint64(words.counts[word])):
            out[target + place] = pool[source + place]
