"""Near-copies, in three steps: keys for each document, links between equal keys, and an exact check along the links.

The keys are MinHash with one permutation, in bands. They only choose which documents are compared.
"""

import hashlib
import math
from collections.abc import Sequence

import numpy as np
from numba import uint32, uint64

from maskloom.corpus.shard import Shard
from maskloom.kernels.jit import fill, inline, kernel
from maskloom.kernels.randomness import below, draw, wrapping
from maskloom.progress import Progress
from maskloom.scanning.token_runs import BASE, RunSizes, factors_up_to, hash_prefixes, run_hash

BANDS = 16
MEASURES = ("scan.repetition", "scan.unknown", "scan.tokens_per_char")
_TRIES = 4
"""How many documents with the same key one is compared with. It bounds the cost of shared boilerplate."""
_LENGTHS_APART = 4
"""A loop has the same runs as one round of it, but is no copy of that."""
_EMPTY = np.uint32(0xFFFFFFFF)
_ORDERS = np.frombuffer(hashlib.shake_128(b"maskloom bins").digest(1024), "<u4") | 1
_AT_ONCE = 1 << 16


@inline
def _empty(room: np.ndarray, count: int) -> int:
    """Make the start of `room` an empty set for so many hashes, and return its size. Sparse ones are quicker."""
    size = 16
    while size < max(2 * count, min(8 * count, _AT_ONCE)):
        size *= 2
    fill(room[:size], 0)
    return size


def _room_for(count: int) -> np.ndarray:
    return np.empty(4 * count + 2 * _AT_ONCE, np.int64)


@inline
def _slot(table: np.ndarray, value: int) -> int:
    """Where the set has this value, or would put it. Unsigned places spare Numba's test for negative ones."""
    mask = len(table) - 1
    slot = (value >> 30) & mask
    while table[uint64(slot)] != 0 and table[uint64(slot)] != value:
        slot = (slot + 1) & mask
    return uint64(slot)


@inline
def _add(table: np.ndarray, value: int) -> bool:
    """Whether it was new."""
    slot = _slot(table, value)
    is_new = table[slot] == 0
    table[slot] = value
    return is_new


@kernel
def _count_repeats(
    prefixes: np.ndarray, starts: np.ndarray, size: int, factor: int, room: np.ndarray, shares: np.ndarray
) -> None:
    for document in range(len(shares)):
        runs, repeats = starts[document + 1] - starts[document] - size + 1, 0
        table = room[: _empty(room, runs)]
        for place in range(starts[document], starts[document] + runs):
            repeats += not _add(table, run_hash(prefixes, place, size, factor))
        shares[document] = repeats / max(1, runs)


@kernel
def _measure_fit(tokens: np.ndarray, starts: np.ndarray, unknown: int, chars: np.ndarray, values: np.ndarray) -> None:
    for document in range(len(starts) - 1):
        length, unknowns, spelled = starts[document + 1] - starts[document], 0, 0
        for place in range(starts[document], starts[document + 1]):
            unknowns += tokens[uint64(place)] == unknown
            spelled += chars[tokens[uint64(place)]]
        values[0, document], values[1, document] = unknowns / length, length / max(1, spelled)


@kernel
def _make_keys(
    prefixes: np.ndarray, starts: np.ndarray, factors: np.ndarray, bins: np.ndarray, keys: np.ndarray
) -> None:
    """Each run falls into a bin, which keeps its lowest. A document that is too short for a run counts as one run.

    An empty bin takes the lowest of the others, in an order of its own. `bins[0]` gives those orders.
    """
    orders, lowest, borrowed = bins[0], bins[1], bins[2]
    for document in range(len(starts) - 1):
        size = min(len(factors) - 1, starts[document + 1] - starts[document])
        factor = factors[size]
        fill(lowest, _EMPTY)
        for place in range(starts[document], starts[document + 1] - size + 1):
            value = draw(run_hash(prefixes, place, size, factor), 0)
            slot = uint64(below(value, len(lowest)))
            lowest[slot] = min(lowest[slot], uint32(value))
        for other in range(len(lowest)):
            if lowest[other] == _EMPTY:
                least, order = _EMPTY, orders[other]
                for own in range(len(lowest)):
                    least = min(least, _EMPTY if lowest[own] == _EMPTY else uint32(lowest[own] * order))
                borrowed[other] = least
        for band in range(BANDS):
            key = 0
            for own in range(band, len(lowest), BANDS):
                key = wrapping(key, BASE, borrowed[own] if lowest[own] == _EMPTY else lowest[own])
            keys[band, document] = draw(key, 0)


def measure(
    tokens: np.ndarray, starts: np.ndarray, prefixes: np.ndarray, run: RunSizes, similarity: float, chars: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """For the documents between these starts: float64 [3, D] of `MEASURES`, and int64 [BANDS, D] of keys."""
    lengths, factors = np.diff(starts), factors_up_to(run.long)
    values, keys = np.empty((len(MEASURES), len(lengths))), np.empty((BANDS, len(lengths)), np.int64)
    _count_repeats(prefixes, starts, run.long, factors[-1], _room_for(lengths.max()), values[0])
    _measure_fit(tokens, starts, run.unknown, chars, values[1:])
    # A pair at the threshold agrees on a quarter of the bands, and so on at least one 99 times in 100.
    bins = np.empty((3, BANDS * round(math.log(0.26) / math.log(min(similarity, 0.9)))), np.uint32)
    bins[0] = _ORDERS[: bins.shape[1]]
    _make_keys(prefixes, starts, factors[: run.copy + 1], bins, keys)
    return values, keys


def link(keys: np.ndarray) -> np.ndarray:
    """uint32 [D]: how far back the last document with the same key is, or 0. Sorts `keys` in place.

    Each document's number takes the place of its key's low bits. What that confuses costs only a comparison.
    """
    low, gaps = (1 << len(keys).bit_length()) - 1, np.zeros(len(keys), np.uint32)
    for first in range(0, len(keys), _AT_ONCE):
        some = keys[first : first + _AT_ONCE]
        some[:] = some & ~low | np.arange(first, first + len(some))
    keys.sort()
    for first in range(0, len(keys), _AT_ONCE):
        some = keys[first : first + _AT_ONCE + 1]
        is_same = (some[1:] ^ some[:-1]) & ~low == 0
        gaps[some[1:][is_same] & low] = np.diff(some)[is_same]
    return gaps


@kernel
def _is_copy(
    own: np.ndarray, count: int, prefixes: np.ndarray, factors: np.ndarray, least: float, room: np.ndarray
) -> bool:
    """Whether the Jaccard similarity of a document's runs and the `count` in the set `own` is at least `least`."""
    size = min(len(factors) - 1, len(prefixes) - 1)
    table, shared, union = room[: _empty(room, len(prefixes) - size)], 0, count
    for place in range(len(prefixes) - size):
        value = run_hash(prefixes, place, size, factors[size])
        if _add(table, value):
            is_shared = own[_slot(own, value)] != 0
            shared, union = shared + is_shared, union + (not is_shared)
            if count / union < least:
                return False
    return shared / union >= least


@kernel
def _choose_firsts(
    first: int,
    end: int,
    gaps: np.ndarray,
    places: np.ndarray,
    width: int,
    unknown: int,
    factors: np.ndarray,
    least: float,
    scratch: tuple[np.ndarray, ...],
    clusters: np.ndarray,
    tried_by: np.ndarray,
) -> None:
    """`places` is each document's address and length. Links are moved past copies, so they lead to firsts."""
    all_prefixes, own_room, room = scratch
    for document in range(first, end):
        length, count, own = places[document, 1], 0, own_room[:0]
        for band in range(len(gaps)):
            other = document
            for _ in range(_TRIES):
                if clusters[document] != document or not gaps[band, other]:
                    break
                other -= gaps[band, other]
                candidate = clusters[other]
                shorter, longer = min(length, places[candidate, 1]), max(length, places[candidate, 1])
                if tried_by[candidate] == document or longer > _LENGTHS_APART * shorter:
                    continue
                tried_by[candidate] = document
                if not count:
                    hash_prefixes(places[document, 0], width, unknown, document, all_prefixes[: length + 1])
                    size = min(len(factors) - 1, length)
                    own = own_room[: _empty(own_room, length - size + 1)]
                    for place in range(length - size + 1):
                        count += _add(own, run_hash(all_prefixes, place, size, factors[size]))
                prefixes = all_prefixes[: places[candidate, 1] + 1]
                hash_prefixes(places[candidate, 0], width, unknown, candidate, prefixes)
                if _is_copy(own, count, prefixes, factors, least, room):
                    clusters[document] = candidate
            other = document - gaps[band, document]
            if other != document and clusters[other] != other:
                gaps[band, document] = gaps[band, document] + gaps[band, other] if gaps[band, other] else 0


def find_clusters(
    shards: Sequence[Shard], gaps: np.ndarray, run: RunSizes, similarity: float, progress: Progress
) -> np.ndarray:
    """int64 [D]: for each document, an earlier one that it is a copy of and that is no copy itself, or else its own."""
    count, width, parts = gaps.shape[1], shards[0].tokens.itemsize, []
    for shard in shards:
        documents, sentences = shard.offsets(0, shard.num_documents)
        starts = sentences[documents]
        parts.append(np.stack([shard.tokens.ctypes.data + width * starts[:-1], np.diff(starts)], axis=1))
    places, clusters, tried_by = np.concatenate(parts), np.arange(count), np.full(count, -1)
    del parts
    longest, factors = int(places[:, 1].max()), factors_up_to(run.copy)
    scratch = np.empty(longest + 1, np.int64), _room_for(longest), _room_for(longest)
    for first in range(0, count, _AT_ONCE):
        end = min(first + _AT_ONCE, count)
        _choose_firsts(first, end, gaps, places, width, run.unknown, factors, similarity, scratch, clusters, tried_by)
        progress(end, count)
    return clusters
