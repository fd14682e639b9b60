"""Choosing targets with no word favoured: by token, by whole word and by span."""

import numpy as np
from numba import uint32, uint64

from maskloom.batch import IGNORE
from maskloom.kernels.jit import inline, prefetch_line
from maskloom.kernels.randomness import count_up, draw, take_next, uniform
from maskloom.kernels.words import is_ordinary
from maskloom.objectives.masking.targets import MaskRule, RowSequence, Scratch, add_shortest, add_word, longest_allowed

NONE = -1


@inline
def choose_tokens(sequence: RowSequence, rule: MaskRule, scratch: Scratch) -> int:
    """Like the other choosers, it fills `scratch.targets` and returns their number."""
    order, count, turn = scratch.order[: len(sequence.tokens)], 0, 0
    count_up(order)
    while count < sequence.budget:
        prefetch_line(sequence.next_row, turn)
        place = take_next(order, turn, len(order), draw(sequence.key, turn))
        token = sequence.tokens[place]
        # The id range is tested first, because writing rows pushes the flags out of the CPU cache.
        if uint64(token - rule.ids.first) < uint64(rule.ids.length) or is_ordinary(rule.ids.flags, token):
            scratch.targets[uint64(count)] = place
            count += 1
        turn += 1
    return count


@inline
def choose_words(sequence: RowSequence, words: int, spare: int, rule: MaskRule, scratch: Scratch) -> int:
    """Choose whole words. `words` is how many there are in `scratch.edges`."""
    order = scratch.order[:words]
    count_up(order)
    return _add_words(sequence, order, 0, spare, rule, scratch)


@inline
def choose_spans(
    sequence: RowSequence, words: int, spare: int, rule: MaskRule, scratch: Scratch, shares: np.ndarray
) -> int:
    """`shares[n]` is the share of spans with at most n + 1 words. A target's leader is its span's first."""
    order = scratch.order[:words]
    count_up(order)
    in_spans = _add_spans(sequence, order, shares, rule, scratch)
    count = _add_words(sequence, order, in_spans, spare, rule, scratch)  # what a crowded sequence has left
    for index in range(in_spans, count):
        scratch.leaders[index] = scratch.targets[index]
    return count


@inline
def _is_free(sequence: RowSequence, place: int, rule: MaskRule) -> bool:
    return is_ordinary(rule.ids.flags, sequence.tokens[uint64(place)]) & (sequence.labels[uint64(place)] == IGNORE)


@inline
def _add_words(
    sequence: RowSequence, order: np.ndarray, count: int, spare: int, rule: MaskRule, scratch: Scratch
) -> int:
    shortest, least = NONE, longest_allowed(sequence, spare) + 1
    for turn in range(len(order)):
        if count == sequence.budget:
            return count
        word = take_next(order, turn, len(order), draw(sequence.key, turn))
        start, end = scratch.edges[word], scratch.edges[word + 1]
        if _is_free(sequence, start, rule):
            if count + end - start <= sequence.budget:
                count = add_word(scratch.targets, count, start, end)
            elif end - start < least:
                shortest, least = word, end - start
    return add_shortest(sequence, scratch, shortest, spare) if count == 0 and shortest != NONE else count


@inline
def _is_clear(sequence: RowSequence, start: int, end: int, rule: MaskRule) -> bool:
    """Whether these places hold no special token, and touch no earlier span."""
    clear = (sequence.labels[max(start - 1, 0)] == IGNORE) & (
        sequence.labels[min(end, len(sequence.labels) - 1)] == IGNORE
    )
    for place in range(start, end):
        clear &= _is_free(sequence, place, rule)
    return clear


@inline
def _add_spans(sequence: RowSequence, order: np.ndarray, shares: np.ndarray, rule: MaskRule, scratch: Scratch) -> int:
    """Place spans at random. A drawn length is retried until it fits somewhere, so that lengths stay geometric."""
    key, edges, count, length = draw(sequence.key, -2), scratch.edges, 0, 0
    for turn in range(len(order)):
        left = sequence.budget - count
        if left == 0:
            break
        bits = draw(key, turn)
        if length == 0:
            point, length = uniform(draw(bits, 0)), 1
            for shorter in range(len(shares) - 1):
                length += point >= shares[shorter]
        first = take_next(order, turn, len(order), bits)
        after = first + min(length, left)
        if after > len(order):
            continue
        while edges[after] - edges[first] > left:
            after -= 1
        if after > first and _is_clear(sequence, edges[first], edges[after], rule):
            for place in range(uint32(edges[first]), uint32(edges[after])):
                sequence.labels[place] = 0  # taken; `corrupt` writes the real label
                scratch.targets[count], scratch.leaders[count] = place, edges[first]
                count += 1
            length = 0
    return count
