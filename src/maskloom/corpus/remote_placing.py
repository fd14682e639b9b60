"""Rows from a remote corpus. Kernels never read its cache in place, since any process may reuse a slot at any time.

Offsets are copied for the block that is being cut, and tokens for the rows that are being made.
"""

from collections.abc import Callable
from itertools import pairwise
from typing import NamedTuple, cast

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.placing import GROUP, STRETCH, Placed, table_of
from maskloom.corpus.remote_shard import RemoteShard
from maskloom.corpus.shard import MAX_BLOCK_TOKENS, too_long_for_a_block
from maskloom.corpus.stored_shard import HEADER_BYTES
from maskloom.kernels.jit import (
    CACHE_LINE,
    address_of,
    array_at,
    copy_memory,
    finish_reading,
    inline,
    kernel,
    prefetch,
    writable_array_at,
)
from maskloom.kernels.words import continues
from maskloom.rows.cutting import SEPARATOR
from maskloom.rows.spans import AHEAD, RowSpans
from maskloom.storage.parallel import call_all
from maskloom.storage.remote.range_cache import RANGE_BYTES, RANGE_SHIFT, SLOT, SLOT_BITS, now
from maskloom.storage.remote.remote_file import FILES, KNOWN_HEAD, OFFSET_BITS

_OFFSET = (1 << OFFSET_BITS) - 1
_SLOT_NUMBER = (1 << SLOT_BITS) - 1
_READ_APART = 8
"""A group with more long sentences than this is read whole."""


class FetchedGroup(NamedTuple):
    shard: RemoteShard
    offsets: np.ndarray
    bits: np.ndarray
    """Which tokens start a word: as stored, or as `mark_word_starts` finds."""


def fetch_stretches(corpus: Corpus, stored: np.ndarray, documents: np.ndarray) -> Placed:
    """As `DocumentTable.stretches`, but with new groups, each covering only its first to last wanted document."""
    edges = [*np.flatnonzero(np.diff(table_of(corpus).groups_of(stored), prepend=-1)).tolist(), len(stored)]
    runs = []
    for start, stop in pairwise(edges):
        number = int(np.searchsorted(corpus.stored.firsts, stored[start], "right")) - 1
        own = stored[start:stop] - corpus.stored.firsts[number]
        runs.append((cast(RemoteShard, corpus.shards[number]), int(own.min()), int(own.max()) + 1, own))
    if len(runs) > 1:  # so that their requests go out together
        call_all([each for shard, first, end, _ in runs for each in shard.downloads("documents", first, end + 1)])
        ends = [(shard, shard.read("documents", first, end + 1)) for shard, first, end, _ in runs]
        call_all([each for shard, at in ends for each in shard.downloads("sentences", at[0], at[-1] + 1)])
    stretches, groups, fetched = np.empty(len(stored), STRETCH), np.zeros(len(runs), GROUP), []
    stretches["document"] = documents
    for number, (shard, first, end, own) in enumerate(runs):
        starts, offsets = shard.offsets(first, end)
        base, count = int(offsets[0]), int(offsets[-1] - offsets[0])
        if max(count, len(offsets)) > MAX_BLOCK_TOKENS:
            raise too_long_for_a_block(shard, first)
        bits = shard.word_bits(base, base + count) if shard.has_words else np.zeros(count // 8 + 2, np.uint8)
        tokens, width, bit = shard.file("tokens"), np.dtype(shard.token_dtype).itemsize, 8 * bits.ctypes.data + base % 8
        text = tokens.address + HEADER_BYTES + base * width, count, width, offsets.ctypes.data, len(offsets)
        groups[number] = (*text, 0, 0, tokens.known.ctypes.data, bit * shard.has_words, bit)
        fetched.append(FetchedGroup(shard, offsets, bits))
        some = stretches[edges[number] : edges[number + 1]]
        opening, closing = starts[own - first] - starts[0], starts[own - first + 1] - starts[0]
        some["group"], some["sentence"], some["sentences"] = number, opening, closing - opening
        some["start"], some["end"] = offsets[opening] - base, offsets[closing] - base
    stretches["document_end"] = stretches["end"]
    return Placed(stretches, groups, fetched)


def fetch_edges(fetched: list[FetchedGroup], stretches: np.ndarray) -> np.ndarray:
    """As `edge_tokens`. It downloads the stretches' groups whole."""
    extents = [(group.shard, group.offsets.item(0), group.offsets.item(-1)) for group in fetched]
    call_all([errand for shard, start, end in extents for errand in shard.downloads("tokens", start, end)])
    edges, has_text = np.full((len(stretches), 2), -1, np.int64), stretches["start"] < stretches["end"]
    places = np.stack([stretches["start"], stretches["end"] - 1], axis=1)
    for number, (shard, start, end) in enumerate(extents):
        own = has_text & (stretches["group"] == number)
        edges[own] = shard.read("tokens", start, end)[places[own]]
    return edges


def mark_word_starts(fetched: list[FetchedGroup], flags: np.ndarray, longer_than: int) -> None:
    """Download the sentences of more than `longer_than` tokens, and set their word starts in each group's `bits`."""
    parts = []
    for group in fetched:
        if not group.shard.has_words:
            long = np.flatnonzero(np.diff(group.offsets) > longer_than)
            ends = np.stack([long, long + 1], axis=1) if len(long) <= _READ_APART else np.array([[0, -1]])
            parts += [(group, start, end) for start, end in group.offsets[ends].tolist()]
    call_all([errand for group, start, end in parts for errand in group.shard.downloads("tokens", start, end)])
    for group, start, end in parts:
        _mark_starts(group.shard.read("tokens", start, end), flags, start - group.offsets.item(0) // 8 * 8, group.bits)


@kernel
def _mark_starts(tokens: np.ndarray, flags: np.ndarray, first: int, bits: np.ndarray) -> None:
    """Set the bit of each token that starts a word, by the same rule as `starts_word`."""
    for place in range(len(tokens)):
        before, token = tokens[max(0, place - 1)], tokens[place]
        if max(before, token) >= len(flags) or not continues(flags, before, token):
            bits[(first + place) >> 3] |= 1 << ((first + place) & 7)


def errands_for(addresses: np.ndarray, sizes: np.ndarray) -> list[Callable[[], None]]:
    """The downloads needed for the cache to hold the bytes at these remote addresses."""
    firsts = addresses >> RANGE_SHIFT
    counts = ((addresses + sizes - 1) >> RANGE_SHIFT) - firsts + 1
    files, numbers = np.divmod(np.unique(_counting_from(firsts, counts)), 1 << (OFFSET_BITS - RANGE_SHIFT))
    return [
        errand
        for file in np.unique(files).tolist()
        for errand in FILES[-file].downloads(numbers[files == file].tolist(), {})
    ]


def fetch_cuts(groups: np.ndarray, cuts: np.ndarray) -> None:
    is_text = cuts["document"] != SEPARATOR
    own, starts, lengths = (cuts[name][is_text] for name in ("group", "start", "length"))
    widths = groups["width"][own]
    call_all(errands_for(groups["tokens"][own] + starts * widths, lengths * widths))


def _counting_from(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


def gathered(rows: RowSpans) -> tuple[RowSpans, np.ndarray]:
    """The same rows with no remote address in their spans, and the copies that those now point into."""
    counts = rows.extents[:, 1] - rows.extents[:, 0]
    spans, ends = rows.spans.take(_counting_from(rows.extents[:, 0], counts)), np.cumsum(counts)
    addresses = spans["address"]
    sizes = spans["length"].astype(np.int64) * spans["width"] * (addresses < 0)
    places, copies = np.cumsum(sizes) - sizes, np.empty(sizes.sum(), np.uint8)
    if _copy_cached(spans, places, copies, now()):
        call_all(errands_for(addresses[addresses < 0], sizes[addresses < 0]))
        _copy_cached(spans, places, copies, now())
        for index in np.flatnonzero(addresses < 0).tolist():  # a busy cache has dropped these again
            file, start = divmod(addresses.item(index), 1 << OFFSET_BITS)
            copies[places[index] :][: sizes[index]] = FILES[-file].read(start, start + sizes.item(index))
            addresses[index] = copies.ctypes.data + places[index]
    return RowSpans(np.stack([ends - counts, ends], axis=1), spans), copies


@inline
def _stamp_of(known: int, offset: int) -> int:
    return array_at(known + 8 * (KNOWN_HEAD + (offset >> RANGE_SHIFT)), 1, np.int64)[0]


@inline
def _cached_at(known: int, stamp: int, offset: int) -> int:
    return array_at(known, 1, np.int64)[0] + ((stamp & _SLOT_NUMBER) << RANGE_SHIFT) + (offset & (RANGE_BYTES - 1))


@kernel
def _copy_cached(spans: np.ndarray, places: np.ndarray, copies: np.ndarray, time: int) -> int:
    """Returns how many spans stay remote: those in a range that is not checked, or whose slot has been reused."""
    missed = 0
    for index in range(len(spans)):
        coming = spans[min(index + AHEAD, len(spans) - 1)]
        if coming["address"] < 0:
            offset = coming["address"] & _OFFSET
            source = _cached_at(coming["marks"], _stamp_of(coming["marks"], offset), offset)
            for line in range(0, min(coming["length"] * coming["width"], 16 * CACHE_LINE), CACHE_LINE):
                prefetch(source + line)
        span = spans[index]
        if span["address"] >= 0:
            continue
        known, offset, target = span["marks"], span["address"] & _OFFSET, address_of(copies) + places[index]
        end = offset + span["length"] * span["width"]
        slots = writable_array_at(array_at(known, KNOWN_HEAD, np.int64)[1], _SLOT_NUMBER, SLOT)
        while offset < end:
            stamp = _stamp_of(known, offset)
            size = min(end, (offset | (RANGE_BYTES - 1)) + 1) - offset
            copy_memory(target, _cached_at(known, stamp, offset), size)
            finish_reading()
            slot = slots[stamp & _SLOT_NUMBER]
            if not stamp or slot["stamp"] != stamp:
                break
            if slot["used"] < time - 16:  # other processes read this line
                slot["used"] = time
            offset, target = offset + size, target + size
        if offset < end:
            missed += 1
        else:
            span["address"] = address_of(copies) + places[index]
    return missed
