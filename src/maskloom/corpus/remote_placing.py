"""Rows from a remote corpus. Kernels never read its cache in place, since any process may reuse a slot at any time.

Offsets are copied for the block that is being cut, and tokens for the rows that are being made.
"""

from collections.abc import Iterable, Sequence
from itertools import pairwise

import numpy as np

from maskloom.corpus.placing import GROUP, SLICE, GroupCopy, Placed, Placement, WindowReads, start_group
from maskloom.corpus.remote_shard import RemoteShard
from maskloom.corpus.stored_shard import HEADER_BYTES
from maskloom.errors import OptionError
from maskloom.kernels import jit
from maskloom.kernels.jit import CACHE_LINE, array_at, inline, kernel
from maskloom.kernels.words import continues
from maskloom.storage.parallel import call_all
from maskloom.storage.remote.range_cache import RANGE_BYTES, RANGE_SHIFT, SLOT, SLOT_MASK, limit_for, now
from maskloom.storage.remote.remote_file import FILES, KNOWN_ADDRESSES, KNOWN_HEAD, OFFSET_BITS

_OFFSET = (1 << OFFSET_BITS) - 1
_AHEAD = 4
_READ_APART = 8
"""A group with more long sentences than this is read whole."""


class RemotePlacement(Placement):
    """Its tokens have addresses below 0. It also serves rows that mix those with others."""

    is_slow = True
    _shards: Sequence[RemoteShard]

    def place(self, stored: np.ndarray, documents: np.ndarray) -> Placed:
        """The groups are new, and each covers only its first to last wanted document."""
        shards = np.searchsorted(self._firsts, stored, "right") - 1
        numbers = stored - self._firsts[shards]
        changes = np.diff(self._first_groups[shards] + numbers // self._sizes[shards], prepend=-1)
        wanted = [slice(*ends) for ends in pairwise([*np.flatnonzero(changes).tolist(), len(stored)])]
        blocks = [(int(shards[some.start]), int(numbers[some].min()), int(numbers[some].max()) + 1) for some in wanted]
        if len(blocks) > 1:  # so that their requests go out together
            self._download("documents", [(shard, first, end + 1) for shard, first, end in blocks])
            starts = [(shard, self._shards[shard].read("documents", first, end + 1)) for shard, first, end in blocks]
            self._download("sentences", [(shard, at[0], at[-1] + 1) for shard, at in starts])
        slices, groups, copies = np.empty(len(stored), SLICE), np.zeros(len(blocks), GROUP), []
        for index, (number, first, end) in enumerate(blocks):
            shard, group = self._shards[number], groups[index]
            sentences, offsets = start_group(group, shard, first, end)
            base, count = int(offsets[0]), int(group["num_tokens"])
            bits = shard.word_bits(base, base + count) if shard.has_words else np.zeros(count // 8 + 2, np.uint8)
            copies.append(GroupCopy(number, offsets, bits))
            group["width"] = np.dtype(shard.token_dtype).itemsize
            group["tokens"] = shard.file("tokens").address + HEADER_BYTES + base * group["width"]
            group["starts"] = 8 * bits.ctypes.data + base % 8
            group["words"] = group["starts"] if shard.has_words else 0
            some, own = slices[wanted[index]], numbers[wanted[index]] - first
            opening, closing = sentences[own] - sentences[0], sentences[own + 1] - sentences[0]
            some["group"], some["sentence"], some["sentences"] = index, opening, closing - opening
            some["start"], some["end"] = offsets[opening] - base, offsets[closing] - base
        slices["document"], slices["document_end"] = documents, slices["end"]
        return Placed(slices, groups, copies)

    def _download(self, name: str, extents: list[tuple[int, int, int]]) -> None:
        """Bring parts of an array into the cache. Each is a shard's number, a first index and an end."""
        call_all([each for shard, first, end in extents for each in self._shards[shard].downloads(name, first, end)])

    def window_groups(self, count: int) -> np.ndarray:
        return np.zeros(count, GROUP)

    def edge_tokens(self, placed: Placed) -> np.ndarray:
        """It downloads the slices' groups whole."""
        slices, extents = placed.slices, [(shard, at.item(0), at.item(-1)) for shard, at, _ in placed.copies]
        self._download("tokens", extents)
        edges, has_text = np.full((len(slices), 2), -1, np.int64), slices["start"] < slices["end"]
        places = np.stack([slices["start"], slices["end"] - 1], axis=1)
        for group, (shard, start, end) in enumerate(extents):
            own = has_text & (slices["group"] == group)
            edges[own] = self._shards[shard].read("tokens", start, end)[places[own]]
        return edges

    def find_word_starts(self, placed: Placed, flags: np.ndarray, longer_than: int) -> None:
        parts = []
        for copy in placed.copies:
            if not self._shards[copy.shard].has_words:
                long = np.flatnonzero(np.diff(copy.offsets) > longer_than)
                ends = np.stack([long, long + 1], axis=1) if len(long) <= _READ_APART else np.array([[0, -1]])
                parts += [(copy, start, end) for start, end in copy.offsets[ends].tolist()]
        self._download("tokens", [(copy.shard, start, end) for copy, start, end in parts])
        for (shard, offsets, bits), start, end in parts:
            _mark_starts(self._shards[shard].read("tokens", start, end), flags, start - offsets.item(0) // 8 * 8, bits)

    def prepare(self, groups: np.ndarray, cuts: np.ndarray) -> None:
        cuts = cuts[cuts["document"] >= 0]  # the others are separators
        widths = groups["width"][cuts["group"]]
        _download_at(groups["tokens"][cuts["group"]] + cuts["start"] * widths, cuts["length"] * widths)

    def in_memory(self, extents: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        counts = extents[:, 1] - extents[:, 0]
        spans, ends = spans.take(_counting_from(extents[:, 0], counts)), np.cumsum(counts)
        addresses = spans["address"]
        sizes = spans["length"].astype(np.int64) * spans["width"] * (addresses < 0)
        copy = np.empty(sizes.sum(), np.uint8)
        places = np.cumsum(sizes) - sizes
        if _copy_cached(spans, copy.ctypes.data + places, KNOWN_ADDRESSES, now()):
            _download_at(addresses[addresses < 0], sizes[addresses < 0])
            _copy_cached(spans, copy.ctypes.data + places, KNOWN_ADDRESSES, now())
            for index in np.flatnonzero(addresses < 0).tolist():  # a busy cache has dropped these again
                file, start = divmod(addresses.item(index), 1 << OFFSET_BITS)
                copy[places[index] :][: sizes[index]] = FILES[-file].read(start, start + sizes.item(index))
                addresses[index] = copy.ctypes.data + places[index]
        return np.stack([ends - counts, ends], axis=1), spans, copy

    def check_room(self, plans: Iterable[WindowReads]) -> None:
        """Shuffled rows reread each range, so with a cache too small for two windows it would download endlessly."""
        needed: dict[str, int] = {}
        folders = []
        for placement, tokens, groups, blocks in plans:
            if isinstance(placement, RemotePlacement):
                most = sum(shard.bytes_for_rows for shard in placement._shards)
                sizes = tokens * (most / sum(shard.num_tokens for shard in placement._shards)) + groups * RANGE_BYTES
                windows = int(min(sizes.sum(), 2 * blocks * sizes.mean()))
                needed[placement.digest] = min(most, needed.get(placement.digest, 0) + windows)
                folders.append(placement._shards[0].folder)
        folder, least = min(folders, key=lambda folder: folder.limit), limit_for(sum(needed.values()))
        if least > folder.limit:
            raise OptionError(
                f"{folder.name}: this recipe needs a cache_limit of {-(-least // 10**6):,} MB, and it is "
                f'{folder.limit / 1e6:,.0f} MB. Give cache_limit="{-(-least // 10**6)}MB" to ml.open, or lower '
                "shuffle_window: the cache holds two windows, of that many million tokens each."
            )


def _download_at(addresses: np.ndarray, sizes: np.ndarray) -> None:
    """Bring the bytes at these remote addresses into the cache."""
    firsts = addresses >> RANGE_SHIFT
    counts = ((addresses + sizes - 1) >> RANGE_SHIFT) - firsts + 1
    files, numbers = np.divmod(np.unique(_counting_from(firsts, counts)), 1 << (OFFSET_BITS - RANGE_SHIFT))
    downloads = []
    for file in np.unique(files).tolist():
        downloads += FILES[-file].downloads(numbers[files == file].tolist(), {})
    call_all(downloads)


def _counting_from(firsts: np.ndarray, counts: np.ndarray) -> np.ndarray:
    """The ranges of these starts and lengths, end to end."""
    return np.repeat(firsts - (np.cumsum(counts) - counts), counts) + np.arange(counts.sum())


@kernel
def _mark_starts(tokens: np.ndarray, flags: np.ndarray, first: int, bits: np.ndarray) -> None:
    """Set the bit of each token that starts a word, by the same rule as `starts_word`."""
    for place in range(len(tokens)):
        before, token = tokens[max(0, place - 1)], tokens[place]
        if max(before, token) >= len(flags) or not continues(flags, before, token):
            bits[(first + place) >> 3] |= 1 << ((first + place) & 7)


@inline
def _stamp_of(known: int, offset: int) -> int:
    return array_at(known + 8 * (KNOWN_HEAD + (offset >> RANGE_SHIFT)), 1, np.int64)[0]


@inline
def _cached_at(known: int, stamp: int, offset: int) -> int:
    return array_at(known, 1, np.int64)[0] + ((stamp & SLOT_MASK) << RANGE_SHIFT) + (offset & (RANGE_BYTES - 1))


@kernel
def _copy_cached(spans: np.ndarray, targets: np.ndarray, known_addresses: np.ndarray, time: int) -> int:
    """Returns how many spans stay remote: those in a range that is not checked, or whose slot has been reused."""
    missed = 0
    for index in range(len(spans)):
        coming = spans[min(index + _AHEAD, len(spans) - 1)]
        if coming["address"] < 0:
            known, offset = known_addresses[-(coming["address"] >> OFFSET_BITS)], coming["address"] & _OFFSET
            source = _cached_at(known, _stamp_of(known, offset), offset)
            for line in range(0, min(coming["length"] * coming["width"], 16 * CACHE_LINE), CACHE_LINE):
                jit.prefetch(source + line)
        span = spans[index]
        if span["address"] >= 0:
            continue
        known, offset = known_addresses[-(span["address"] >> OFFSET_BITS)], span["address"] & _OFFSET
        end, target = offset + span["length"] * span["width"], targets[index]
        slots = jit.writable_array_at(array_at(known, KNOWN_HEAD, np.int64)[1], SLOT_MASK, SLOT)
        while offset < end:
            stamp = _stamp_of(known, offset)
            size = min(end, (offset | (RANGE_BYTES - 1)) + 1) - offset
            jit.copy_memory(target, _cached_at(known, stamp, offset), size)
            jit.finish_reading()
            slot = slots[stamp & SLOT_MASK]
            if not stamp or slot["stamp"] != stamp:
                break
            if slot["used"] < time - 16:  # other processes read this line
                slot["used"] = time
            offset, target = offset + size, target + size
        if offset < end:
            missed += 1
        else:
            span["address"] = targets[index]
    return missed
