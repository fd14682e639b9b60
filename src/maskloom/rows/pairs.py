"""Splitting a cut into A and B, and finding a B in another document.

A random B has the length of the true one, and starts and ends as that does: at a sentence's edge or inside one. So
packed rows still fit in every epoch, and a model can't guess the label from B's length or edges.
"""

import numpy as np
from numba import uint64

from maskloom.kernels.jit import CACHE_LINE, Record, array_at, inline, prefetch
from maskloom.kernels.randomness import below, draw
from maskloom.rows.cutting import starts_word
from maskloom.rows.spans import AHEAD, SECOND, RowSpans, Window, prefetch_cut, write_span

ATTEMPTS = 48
"""How many cuts are searched for a B of the right shape. If none has one, B starts at the cut with most `room`."""
REACH = 1024
"""How many tokens past a cut its document is searched too."""
NONE = -1


@inline
def _split(group: Record, cut: Record, flags: np.ndarray, bits: int) -> tuple[int, bool, bool]:
    """The length of A, and whether B starts a sentence and ends one."""
    offsets, length = array_at(group["offsets"], group["num_offsets"], np.int64), cut["length"]
    start, first = offsets[0] + cut["start"], cut["sentence"] + 1
    last = first
    while offsets[last] < start + length:
        last += 1
    ends_sentence = offsets[last] == start + length
    if last > first:
        return offsets[first + below(bits, last - first)] - start, True, ends_sentence
    chosen = below(bits, length - 1)
    for step in range(length - 1):
        split = 1 + (chosen + step) % (length - 1)
        if starts_word(group, cut["start"] + split, flags):
            return split, False, ends_sentence
    return 1 + chosen, False, ends_sentence


@inline
def _find_sentences(group: Record, donor: Record, length: int) -> int:
    """How far into `donor` whole sentences of exactly `length` tokens start."""
    offsets = array_at(group["offsets"], group["num_offsets"], np.int64)
    start = offsets[0] + donor["start"]
    latest = start + min(donor["length"] + REACH, donor["room"] - length)
    first = last = uint64(donor["sentence"] + 1)
    while offsets[first] <= latest:
        excess = offsets[last] - offsets[first] - length
        if excess == 0:
            return offsets[first] - start
        first, last = first + uint64(excess > 0), last + uint64(excess < 0)
    return NONE


@inline
def _find_words(group: Record, donor: Record, length: int, ends: bool, flags: np.ndarray, bits: int) -> int:
    """How far into `donor` `length` tokens start, at a word. If `ends`, they end a sentence."""
    offsets = array_at(group["offsets"], group["num_offsets"], np.int64)
    start, sentence = offsets[0] + donor["start"], donor["sentence"]
    while offsets[sentence] < start + min(donor["room"], donor["length"] + length):
        short_by = 0 if ends else below(bits, offsets[sentence + 1] - offsets[sentence])
        skip = offsets[sentence + 1] - short_by - length - start
        if skip > 0 and starts_word(group, donor["start"] + skip, flags):
            return skip
        sentence += 1
    return NONE


@inline
def _displace(window: Window, second: Record, starts: bool, ends: bool, flags: np.ndarray, key: int) -> None:
    """Replace the true B in `second` with a random one."""
    length, number, roomiest, most_room = second["length"], 0, NONE, 0
    for attempt in range(ATTEMPTS + len(window.cuts)):
        if attempt >= ATTEMPTS and roomiest != NONE:
            break
        # Where one document fills nearly the whole window, chance gives way to a scan.
        bits = draw(key, attempt)
        number = below(bits, len(window.cuts)) if attempt < ATTEMPTS else (number + 1) % len(window.cuts)
        donor = window.cuts[number]
        if donor["room"] <= min(most_room, length):
            continue
        if donor["document"] == second["document"]:
            continue
        group = window.groups[donor["group"]]
        if donor["room"] > most_room:
            roomiest, most_room = number, donor["room"]
        if donor["room"] > length:
            if starts:
                skip = _find_sentences(group, donor, length)
            else:
                skip = _find_words(group, donor, length, ends, flags, draw(bits, 0))
            if skip != NONE:
                write_span(second, group, donor, skip, length)
                return
    donor = window.cuts[roomiest]
    write_span(second, window.groups[donor["group"]], donor, 0, min(length, most_room))


@inline
def _prefetch_sentences(window: Window, rows: np.ndarray, index: int) -> None:
    if index < len(rows):
        first, end = window.row_firsts[rows[index]], window.row_firsts[rows[index] + 1]
        for cut in range(first, end):
            offsets = window.groups[window.cuts[cut]["group"]]["offsets"]
            for line in range(3):
                prefetch(offsets + 8 * window.cuts[cut]["sentence"] + CACHE_LINE * line)


@inline
def pair_spans(
    window: Window, rows: np.ndarray, keys: np.ndarray, swap: bool, flags: np.ndarray, out: RowSpans
) -> None:
    """Two spans for each cut. Unless `swap`, the window must hold cuts of two documents."""
    for index in range(len(rows)):
        prefetch_cut(window, rows, index + 2 * AHEAD)
        _prefetch_sentences(window, rows, index + AHEAD)
        first_cut = window.row_firsts[rows[index]]
        for number in range((out.extents[index, 1] - out.extents[index, 0]) // 2):
            cut, place = window.cuts[first_cut + number], out.extents[index, 0] + 2 * number
            group = window.groups[cut["group"]]
            key = draw(keys[index], -1 - number)  # objectives count upwards from the same key
            split, starts, ends = _split(group, cut, flags, draw(key, 0))
            label = draw(key, 1) & 1
            swapped = label if swap else 0
            write_span(out.spans[place + swapped], group, cut, 0, split)
            write_span(out.spans[place + 1 - swapped], group, cut, split, cut["length"] - split)
            second = out.spans[place + 1]
            if label and not swap:
                _displace(window, second, starts, ends, flags, draw(key, 2))
            second["role"], second["label"] = SECOND, label
