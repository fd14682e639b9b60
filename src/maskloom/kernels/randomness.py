"""Random numbers with no state: each is a function of a key and a counter, so any row can be made alone."""

import hashlib

import numpy as np
from numba import int64, uint32, uint64

from maskloom.kernels.jit import inline, kernel

FEISTEL_ROUNDS = 6


def root_key(seed: int, purpose: str) -> int:
    """The key from which every draw for one purpose descends."""
    digest = hashlib.blake2b(f"{seed}/{purpose}".encode(), digest_size=8).digest()
    return int.from_bytes(digest, "little", signed=True)


@inline
def draw(key: int, counter: int) -> int:
    """64 random bits, by SplitMix64. They can serve as a key in turn."""
    bits = uint64(key) + uint64(counter + 1) * uint64(0x9E3779B97F4A7C15)
    bits = (bits ^ (bits >> uint64(30))) * uint64(0xBF58476D1CE4E5B9)
    bits = (bits ^ (bits >> uint64(27))) * uint64(0x94D049BB133111EB)
    return int64(bits ^ (bits >> uint64(31)))


@inline
def wrapping(value: int, scale: int, addend: int) -> int:
    """`value × scale + addend` modulo 2^64. Signed overflow is undefined in Numba, and LLVM does exploit it."""
    return int64(uint64(value) * uint64(scale) + uint64(addend))


@inline
def below(bits: int, limit: int) -> int:
    """A number from 0 up to `limit` (under 2^31), from the high half of `bits`."""
    return (((bits >> 32) & 0xFFFFFFFF) * limit) >> 32


@inline
def uniform(bits: int) -> float:
    """A number in [0, 1)."""
    return ((bits >> 11) & 0x1FFFFFFFFFFFFF) * 2.0**-53


@inline
def take_next(items: np.ndarray, taken: int, end: int, bits: int) -> int:
    """One step of a shuffle: move a random one of `items[taken:end]` to `items[taken]` and return it."""
    other = uint64(taken + below(bits, end - taken))
    item = items[other]
    items[other] = items[uint64(taken)]
    items[uint64(taken)] = item
    return int64(uint32(item))


@inline
def count_up(items: np.ndarray) -> None:
    for index in range(len(items)):
        items[index] = index


@kernel
def _draw_each(keys: np.ndarray, counters: np.ndarray, out: np.ndarray) -> None:
    for index in range(len(out)):
        out[index] = draw(keys[index], counters[index])


def draws(keys: np.ndarray | int, counters: np.ndarray) -> np.ndarray:
    """int64: `draw` for each counter, under one key or a key each."""
    out = np.empty(len(counters), np.int64)
    _draw_each(np.full(len(out), keys, np.int64), counters, out)
    return out


@inline
def permuted(key: int, value: int, size: int) -> int:
    """A Feistel network, applied again until the value is below `size`."""
    bits = 6  # a network on very few bits reaches only some permutations, and those unevenly
    while (size - 1) >> bits:
        bits += 1
    low_bits = bits // 2
    low_mask, high_mask = (1 << low_bits) - 1, (1 << (bits - low_bits)) - 1
    while True:
        low, high = value & low_mask, value >> low_bits
        for turn in range(0, FEISTEL_ROUNDS, 2):
            low ^= draw(key, high * FEISTEL_ROUNDS + turn) & low_mask
            high ^= draw(key, low * FEISTEL_ROUNDS + turn + 1) & high_mask
        value = high << low_bits | low
        if value < size:
            return value


@kernel
def _permute_each(keys: np.ndarray, values: np.ndarray, size: int) -> None:
    for index in range(len(values)):
        values[index] = permuted(keys[index], values[index], size)


def permute(keys: np.ndarray | int, places: np.ndarray, size: int) -> np.ndarray:
    """int64: where the permutation of `range(size)` named by each key sends each place. Costs the same for any size."""
    values = places.astype(np.int64)
    _permute_each(np.full(len(values), keys, np.int64), values, size)
    return values
