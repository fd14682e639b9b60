"""Masks that favour no word: by token, by whole word and by span."""

import numpy as np
from numba import uint64

from maskloom.examples import IGNORE
from maskloom.kernel import inline
from maskloom.objectives.targets import (
    MaskRule,
    Scratch,
    Sequence,
    corrupt,
    corrupt_shortest,
    corrupt_word,
    warm_next_row,
)
from maskloom.randomness import count_up, draw, take_next, uniform
from maskloom.words import MAX_WORD_TOKENS, find_words, is_ordinary

NONE = -1


@inline
def mask_tokens(sequence: Sequence, rule: MaskRule, scratch: Scratch) -> None:
    order, left, turn = scratch.order[: len(sequence.tokens)], sequence.budget, 0
    count_up(order)
    while left:
        warm_next_row(sequence, turn)
        bits = draw(sequence.key, turn)
        place = take_next(order, turn, len(order), bits)
        if is_ordinary(rule.flags, sequence.tokens[place]):
            corrupt(sequence, place, rule, bits)
            left -= 1
        turn += 1


@inline
def mask_words(sequence: Sequence, spare: int, rule: MaskRule, scratch: Scratch, span_shares: np.ndarray) -> int:
    """Returns what is left of the budget.

    `span_shares[n]` is the share of spans with at most n + 1 words. It is empty for single words.
    """
    order, left = scratch.order[: find_words(sequence.tokens, rule.flags, scratch.edges)], sequence.budget
    count_up(order)
    if len(span_shares):
        left = _take_spans(sequence, scratch.edges, order, span_shares, rule)
    # After spans, single words fill what a crowded sequence has left.
    return _take_words(sequence, scratch.edges, order, left, spare, rule)


@inline
def _is_free(sequence: Sequence, place: int, rule: MaskRule) -> bool:
    return is_ordinary(rule.flags, sequence.tokens[uint64(place)]) & (sequence.labels[uint64(place)] == IGNORE)


@inline
def _take_words(sequence: Sequence, edges: np.ndarray, order: np.ndarray, left: int, spare: int, rule: MaskRule) -> int:
    """Returns what is left of the budget."""
    shortest, least = NONE, MAX_WORD_TOKENS + 1
    for turn in range(len(order)):
        if left == 0:
            return 0
        warm_next_row(sequence, turn)
        bits = draw(sequence.key, turn)
        word = take_next(order, turn, len(order), bits)
        start, end = edges[word], edges[word + 1]
        if _is_free(sequence, start, rule):
            if end - start <= left:
                corrupt_word(sequence, start, end, rule, bits)
                left -= end - start
            elif end - start < least:
                shortest, least = word, end - start
    if left == sequence.budget and shortest != NONE:
        left -= corrupt_shortest(sequence, edges, shortest, spare, rule)
    return left


@inline
def _span_length(span_shares: np.ndarray, bits: int) -> int:
    point, length = uniform(bits), 1
    for shorter in range(len(span_shares) - 1):
        length += point >= span_shares[shorter]
    return length


@inline
def _is_clear(sequence: Sequence, start: int, end: int, rule: MaskRule) -> bool:
    """Whether these places hold no special token, and touch no earlier span."""
    clear = (sequence.labels[max(start - 1, 0)] == IGNORE) & (
        sequence.labels[min(end, len(sequence.labels) - 1)] == IGNORE
    )
    for place in range(start, end):
        clear &= _is_free(sequence, place, rule)
    return clear


@inline
def _take_spans(
    sequence: Sequence, edges: np.ndarray, order: np.ndarray, span_shares: np.ndarray, rule: MaskRule
) -> int:
    """Returns what is left of the budget. A length is kept until it finds a place, so that lengths stay geometric."""
    key, left, length = draw(sequence.key, -2), sequence.budget, 0
    for turn in range(len(order)):
        if left == 0:
            break
        bits = draw(key, turn)
        if length == 0:
            length = _span_length(span_shares, draw(bits, 0))
        first = take_next(order, turn, len(order), bits)
        after = first + min(length, left)
        if after > len(order):
            continue
        while edges[after] - edges[first] > left:
            after -= 1
        if after > first and _is_clear(sequence, edges[first], edges[after], rule):
            for place in range(edges[first], edges[after]):
                warm_next_row(sequence, sequence.budget - left + place - edges[first])
                corrupt(sequence, place, rule, bits)  # one fate for the whole span, as in SpanBERT
            left, length = left - (edges[after] - edges[first]), 0
    return left
