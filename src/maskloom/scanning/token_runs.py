"""Runs of tokens: how long they are, their hashes, and finding some text's runs in other text."""

import math
from collections.abc import Iterable
from typing import NamedTuple

import numpy as np
from numba import int64, uint64

from maskloom.corpus.shard import counting_from
from maskloom.kernels.jit import array_at, inline, kernel
from maskloom.kernels.randomness import draw, wrapping
from maskloom.tokenizer import Tokenizer

BASE = 0x1E3779B97F4A7C15
_LETTERS_IN_A_WORD = 4


class RunSizes(NamedTuple):
    """Lengths in tokens."""

    copy: int
    """Of the runs by which two documents are compared."""
    long: int
    """Of a run that does not recur by chance."""
    short: int
    """The least that counts where a whole item recurs."""
    unknown: int
    """The id of the token that matches nothing, or -1."""


def run_sizes(tokenizer: Tokenizer, documents: Iterable[np.ndarray]) -> RunSizes:
    """5, 13 and 8 where tokens are like words. Where they are letters, or very few, such runs would recur by chance.

    `documents` is a sample of the text.
    """
    sample, scale = joined(ids[:1024] for ids in documents)[0].view(np.uint32), 1
    ids = np.flatnonzero(np.bincount(sample[sample < tokenizer.vocab_size]))
    if len(ids) > 64 or len(sample) < 4096:  # otherwise a large vocabulary is spelling out something like DNA
        ids = np.arange(tokenizer.vocab_size)
    if len(ids) < 4096:
        letters = [len(tokenizer.spellings[id]) for id in ids.tolist() if tokenizer.spellings[id]] or [1]
        scale = max(1, round(_LETTERS_IN_A_WORD / np.mean(letters)), math.ceil(4 / math.log2(max(2, len(letters)))))
    has_unknown = tokenizer.count_unknown(np.array([tokenizer.unk_id]))
    return RunSizes(5 * scale, 13 * scale, 8 * scale, int(tokenizer.unk_id or 0) if has_unknown else -1)


@kernel
def hash_prefixes(address: int, width: int, unknown: int, salt: int, prefixes: np.ndarray) -> None:
    """`prefixes[n]` becomes a hash of the first n tokens at this address, which have `width` bytes each.

    An unknown token gets a value of its own, by its place and `salt`. So a run that holds one equals no other.
    """
    count = len(prefixes) - 1
    narrow, wide = array_at(address, count, np.uint16), array_at(address, count, np.uint32)
    prefixes[0] = value = 0
    for place in range(count):
        token = int64(narrow[place]) if width == 2 else int64(wide[place])
        if token == unknown:
            token = draw(draw(0, salt), place)
        value = wrapping(value, BASE, wrapping(token, BASE, BASE))
        prefixes[place + 1] = value


def prefixes_of(tokens: np.ndarray, unknown: int, salt: int) -> np.ndarray:
    """int64 [T + 1], for contiguous ids of two or four bytes."""
    prefixes = np.empty(len(tokens) + 1, np.int64)
    hash_prefixes(tokens.ctypes.data, tokens.itemsize, unknown, salt, prefixes)
    return prefixes


def factors_up_to(size: int) -> np.ndarray:
    """int64: a run of n tokens from p has the hash `prefixes[p] * factors[n] + prefixes[p + n]`, modulo 2^64."""
    return np.array([-pow(BASE, count, 2**64) % 2**64 for count in range(size + 1)], np.uint64).view(np.int64)


@inline
def run_hash(prefixes: np.ndarray, place: int, size: int, factor: int) -> int:
    """Its high bits are the good ones."""
    return wrapping(prefixes[uint64(place)], factor, prefixes[uint64(place + size)])


@kernel
def _pass_filter(prefixes: np.ndarray, size: int, factor: int, bits: np.ndarray, places: np.ndarray) -> int:
    count = 0
    for place in range(len(prefixes) - size):
        bit = (run_hash(prefixes, place, size, factor) >> 30) & (8 * len(bits) - 1)
        places[uint64(count)] = place
        count += (bits[uint64(bit >> 3)] >> (bit & 7)) & 1
    return count


class FoundRuns(NamedTuple):
    places: np.ndarray
    sizes: np.ndarray
    keys: np.ndarray
    """int64: each run's number among an index's `keys`."""

    def take(self, chosen: np.ndarray) -> "FoundRuns":
        return FoundRuns(*(values[chosen] for values in self))

    def shares(self, starts: np.ndarray) -> np.ndarray:
        """For each document between these starts, the share of its tokens that lie in the runs."""
        if not len(self.places):
            return np.zeros(len(starts) - 1)
        opened, closed = (np.bincount(at, minlength=starts[-1] + 1) for at in (self.places, self.places + self.sizes))
        covered = np.append(0, np.cumsum(np.cumsum(opened - closed) > 0))
        return np.diff(covered[starts]) / np.maximum(1, np.diff(starts))


class RunIndex(NamedTuple):
    """The long runs of some items, and the shorter items whole."""

    keys: np.ndarray
    """int64: their hashes, ascending."""
    sizes: np.ndarray
    """The sizes that they have, ascending."""
    bits: np.ndarray
    """uint8: a filter that stays in the processor's cache. It has the longest runs, and the starts of the others."""

    def find(self, prefixes: np.ndarray) -> FoundRuns:
        """Wherever they occur, also across the ends of documents."""
        sizes, factors = self.sizes.tolist(), factors_up_to(self.sizes.max(initial=0))
        passed, found = {}, [(np.empty(0, np.int64),) * 3]
        for size in {*sizes[:1], *sizes[-1:]}:
            places = np.empty(len(prefixes), np.int64)
            passed[size] = places[: _pass_filter(prefixes, size, factors[size], self.bits, places)]
        for size in sizes:
            places = passed.get(size, passed[sizes[0]])
            places = places[places + size < len(prefixes)]
            hashes = prefixes[places] * factors[size] + prefixes[places + size]
            keys = np.searchsorted(self.keys, hashes).clip(max=len(self.keys) - 1)
            is_hit = self.keys[keys] == hashes
            found.append((places[is_hit], np.full(is_hit.sum(), size), keys[is_hit]))
        return FoundRuns(*map(np.concatenate, zip(*found, strict=True)))


def index_runs(tokens: np.ndarray, starts: np.ndarray, used: np.ndarray, run: RunSizes) -> tuple[RunIndex, FoundRuns]:
    """An index of the `used` ones among the items between these starts, and where its runs lie in them."""
    lengths, prefixes = np.diff(starts), prefixes_of(tokens, run.unknown, -1)
    item_sizes, factors = np.minimum(lengths, run.long), factors_up_to(run.long)
    counts = np.where(used, lengths - item_sizes + 1, 0)
    sizes = np.repeat(item_sizes, counts)
    places = counting_from(starts[:-1], counts)
    keys, numbers = np.unique(prefixes[places] * factors[sizes] + prefixes[places + sizes], return_inverse=True)
    filtered = np.where(sizes == sizes.max(initial=0), sizes, sizes.min(initial=run.long))
    bits = np.zeros(min(1 << 28, 8 << len(keys).bit_length()), np.uint8)
    bit = (prefixes[places] * factors[filtered] + prefixes[places + filtered]) >> 30 & (8 * len(bits) - 1)
    np.bitwise_or.at(bits, bit >> 3, (1 << (bit & 7)).astype(np.uint8))
    return RunIndex(keys, np.unique(item_sizes[used]), bits), FoundRuns(places, sizes, numbers)


def joined(items: Iterable[np.ndarray]) -> tuple[np.ndarray, np.ndarray]:
    """Their ids back to back, and where each starts, with a closing entry."""
    listed = [np.empty(0, np.int32), *items]
    return np.concatenate(listed, dtype=np.int32, casting="unsafe"), np.cumsum([len(ids) for ids in listed])
