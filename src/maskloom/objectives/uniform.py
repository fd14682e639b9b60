"""Masking kernels that favour no word: by token, by whole word and by span."""

import numpy as np
from numba import int64

from maskloom.kernel import inline, kernel
from maskloom.objectives.targets import (
    MaskRows,
    MaskRule,
    Scratch,
    corrupt,
    corrupt_shortest,
    corrupt_word,
    sequence_key,
    set_budgets,
)
from maskloom.randomness import draw, take_next, uniform
from maskloom.words import find_words


@kernel
def mask_tokens(rows: MaskRows, rule: MaskRule, scratch: Scratch) -> None:
    for row in range(len(rows.inputs)):
        sequences, _ = set_budgets(rows, row, rule, scratch)
        for sequence in range(sequences):
            key, first, end = sequence_key(rows, row, sequence), scratch.firsts[sequence], scratch.firsts[sequence + 1]
            for taken in range(first, first + scratch.budgets[sequence]):
                bits = draw(key, taken)
                corrupt(rows, row, take_next(scratch.places, taken, end, bits), rule, bits)


@kernel
def mask_words(rows: MaskRows, rule: MaskRule, scratch: Scratch, span_shares: np.ndarray) -> None:
    """`span_shares[n]` is the share of spans with at most n + 1 words. It is empty for single words."""
    words, order = scratch.words, scratch.order
    for row in range(len(rows.inputs)):
        sequences, spare = set_budgets(rows, row, rule, scratch)
        for sequence in range(sequences):
            key, budget = sequence_key(rows, row, sequence), scratch.budgets[sequence]
            places = scratch.places[scratch.firsts[sequence] : scratch.firsts[sequence + 1]]
            count = find_words(rows.inputs[row], places, rule.flags, words)
            for word in range(count):
                order[word], scratch.taken[word] = word, 0
            scratch.taken[count] = 0
            left = int64(budget)
            if len(span_shares):
                left = _take_spans(rows, row, places, count, left, rule, scratch, span_shares, draw(key, 1 << 40))
            # After spans, single words fill what a crowded sequence has left.
            for turn in range(count):
                if left == 0:
                    break
                word = take_next(order, turn, count, draw(key, turn))
                length = words[word + 1] - words[word]
                if length <= left and not scratch.taken[word]:
                    corrupt_word(rows, row, places[words[word]], length, rule, key)
                    left -= length
            if left == budget and budget > 0:
                left -= corrupt_shortest(rows, row, places, words, order[:count], budget + spare, rule, key)
            spare += left


@inline
def _span_length(span_shares: np.ndarray, bits: int) -> int:
    point, length = uniform(bits), 1
    while length < len(span_shares) and point >= span_shares[length - 1]:
        length += 1
    return length


@inline
def _is_free(places: np.ndarray, first: int, end: int, scratch: Scratch) -> bool:
    """Whether words `first` up to `end` have no special token among them, and touch no earlier span."""
    for word in range(max(first - 1, 0), end + 1):
        if scratch.taken[word]:
            return False
    start, last = scratch.words[first], scratch.words[end] - 1
    return places[last] - places[start] == last - start


@inline
def _take_spans(
    rows: MaskRows,
    row: int,
    places: np.ndarray,
    count: int,
    left: int,
    rule: MaskRule,
    scratch: Scratch,
    span_shares: np.ndarray,
    key: int,
) -> int:
    """Returns what is left of the budget. A length is kept until it finds a place, so that lengths stay geometric."""
    words, length = scratch.words, 0
    for turn in range(count):
        if left == 0:
            break
        bits = draw(key, turn)
        if length == 0:
            length = min(_span_length(span_shares, draw(bits, 0)), count)
        first = take_next(scratch.order, turn, count, bits)
        end = first + length
        if end > count:
            continue
        while words[end] - words[first] > left:
            end -= 1
        if end > first and _is_free(places, first, end, scratch):
            for word in range(first, end):
                scratch.taken[word] = 1
            for index in range(words[first], words[end]):
                corrupt(rows, row, places[index], rule, bits)  # one fate for the whole span, as in SpanBERT
            left, length = left - (words[end] - words[first]), 0
    return left
