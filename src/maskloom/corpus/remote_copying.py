"""Copying bytes out of remote files, by their addresses below 0. What the cache lacks is downloaded first.

Kernels never read the cache in place, since any process may reuse a slot at any time.
"""

from collections.abc import Callable

import numpy as np

from maskloom.corpus.shard import counting_from
from maskloom.kernels import jit
from maskloom.kernels.buffers import aligned_empty
from maskloom.kernels.jit import CACHE_LINE, array_at, inline, kernel
from maskloom.storage.parallel import call_all
from maskloom.storage.remote.range_cache import RANGE_BYTES, RANGE_SHIFT, SLOT, SLOT_MASK, now
from maskloom.storage.remote.remote_file import FILES, KNOWN_ADDRESSES, KNOWN_HEAD, OFFSET_BITS

_OFFSET = (1 << OFFSET_BITS) - 1
_AHEAD = 12


def gathered(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """uint8: so many bytes from each address, back to back."""
    copy = np.empty(sizes.sum(), np.uint8)
    copy_to(copy, np.cumsum(sizes) - sizes, addresses, sizes.copy())
    return copy


def copy_to(copy: np.ndarray, places: np.ndarray, addresses: np.ndarray, sizes: np.ndarray) -> None:
    """The last three are int64, and `sizes` is used up."""
    if not _copy_cached(copy.ctypes.data, places, addresses, sizes, KNOWN_ADDRESSES, now()):
        return
    call_all(downloads_of(ranges_at(addresses, sizes)))
    _copy_cached(copy.ctypes.data, places, addresses, sizes, KNOWN_ADDRESSES, now())
    for index in np.flatnonzero(sizes).tolist():  # a busy cache has dropped these again
        file, start = divmod(addresses.item(index), 1 << OFFSET_BITS)
        copy[places[index] :][: sizes[index]] = FILES[-file].read(start, start + sizes.item(index))


def ranges_at(addresses: np.ndarray, sizes: np.ndarray) -> np.ndarray:
    """The ranges that hold these bytes, ascending. Each is its address, shifted by RANGE_SHIFT."""
    firsts = addresses >> RANGE_SHIFT
    counts = (((addresses + sizes - 1) >> RANGE_SHIFT) - firsts + 1) * (sizes > 0)
    ranges = counting_from(firsts, counts)
    ranges.sort()
    return ranges[np.diff(ranges, prepend=0) != 0]


def downloads_of(ranges: np.ndarray) -> list[Callable[[], None]]:
    """Functions that bring into the cache whichever of these it lacks."""
    files, numbers = np.divmod(ranges, 1 << (OFFSET_BITS - RANGE_SHIFT))
    firsts = np.flatnonzero(np.diff(files, prepend=0))
    by_file = zip(files[firsts].tolist(), np.split(numbers, firsts[1:]), strict=False)
    return [download for file, own in by_file for download in FILES[-file].downloads(own.tolist(), {})]


def rows_in_memory(extents: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
    """These rows' own extents and spans, and the copy of their remote tokens that those point into."""
    count, size = _measure_rows(extents, spans)
    copy = aligned_empty(((size | RANGE_BYTES - 1) + 1,), np.uint8)  # in few sizes, so that its memory is used again
    own_extents, own, wanted = np.empty_like(extents), np.empty(count, spans.dtype), np.empty((3, count), np.int64)
    _take_rows(extents, spans, copy.ctypes.data, own_extents, own, wanted)
    copy_to(copy, *wanted)
    return own_extents, own, copy


@kernel
def _measure_rows(extents: np.ndarray, spans: np.ndarray) -> tuple[int, int]:
    count, size = 0, 0
    for row in range(len(extents)):
        for number in range(extents[row, 0], extents[row, 1]):
            span = spans[number]
            count, size = count + 1, size + span["length"] * span["width"] * (span["address"] < 0)
    return count, size


@kernel
def _take_rows(
    extents: np.ndarray, spans: np.ndarray, copy: int, own_extents: np.ndarray, own: np.ndarray, wanted: np.ndarray
) -> None:
    """`wanted` gets the arguments of `copy_to`."""
    count, place = 0, 0
    for row in range(len(extents)):
        own_extents[row, 0] = count
        for number in range(extents[row, 0], extents[row, 1]):
            own[count], address = spans[number], spans[number]["address"]
            size = spans[number]["length"] * spans[number]["width"] * (address < 0)
            wanted[0, count], wanted[1, count], wanted[2, count] = place, address, size
            if address < 0:
                own[count]["address"] = copy + place
            count, place = count + 1, place + size
        own_extents[row, 1] = count


@inline
def _stamp_of(known: int, offset: int) -> int:
    return array_at(known + 8 * (KNOWN_HEAD + (offset >> RANGE_SHIFT)), 1, np.int64)[0]


@inline
def _cached_at(known: int, stamp: int, offset: int) -> int:
    return array_at(known, 1, np.int64)[0] + ((stamp & SLOT_MASK) << RANGE_SHIFT) + (offset & (RANGE_BYTES - 1))


@inline
def _prefetch(addresses: np.ndarray, sizes: np.ndarray, index: int, lines: int, known_addresses: np.ndarray) -> None:
    if index < len(sizes) and sizes[index]:
        known, offset = known_addresses[-(addresses[index] >> OFFSET_BITS)], addresses[index] & _OFFSET
        source = _cached_at(known, _stamp_of(known, offset), offset)
        for line in range(0, min(sizes[index], lines * CACHE_LINE), CACHE_LINE):
            jit.prefetch(source + line)


@kernel
def _copy_cached(
    copy: int, places: np.ndarray, addresses: np.ndarray, sizes: np.ndarray, known_addresses: np.ndarray, time: int
) -> int:
    """Sets the size of what it copies to 0. Returns how many are left: their range is unchecked, or its slot reused."""
    missed = 0
    for index in range(len(sizes)):
        _prefetch(addresses, sizes, index + _AHEAD, 1, known_addresses)  # finding its page takes longest
        _prefetch(addresses, sizes, index + 2, 17, known_addresses)
        if not sizes[index]:
            continue
        known, offset = known_addresses[-(addresses[index] >> OFFSET_BITS)], addresses[index] & _OFFSET
        end, target = offset + sizes[index], copy + places[index]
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
            sizes[index] = 0
    return missed
