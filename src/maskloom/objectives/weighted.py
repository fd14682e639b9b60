"""The masking kernel that draws a sequence's distinct words by weight, without replacement.

Each occurrence gets an equal part of its word's weight, so one draw picks both the word and where to mask it. A draw
that hits a word drawn before is thrown away, and once that happens often the weights are summed again without those.
"""

import threading
from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from maskloom.kernel import inline, kernel, prefetch
from maskloom.objectives.targets import (
    MaskRows,
    MaskRule,
    Scratch,
    Sequence,
    corrupt_shortest,
    corrupt_word,
    sequence_of,
    set_budgets,
)
from maskloom.objectives.weights import WeightTable
from maskloom.randomness import draw, take_next, uniform
from maskloom.words import MAX_WORD_TOKENS, find_slot, find_words, first_slot, word_hash

NONE = -1
DRAWS = 16
"""Made at a time, so that their searches overlap in the processor."""

_per_thread = threading.local()


class Urn(NamedTuple):
    occurrences: np.ndarray
    """By word number, how often it is in this sequence; 0 once drawn, and between sequences."""
    numbers: np.ndarray
    """Of each word of the sequence."""
    hashes: np.ndarray
    sums: np.ndarray
    """Running sums of the occurrences' weights."""
    points: np.ndarray
    hits: np.ndarray


def new_urn(table: WeightTable, seq_len: int) -> Urn:
    if len(getattr(_per_thread, "occurrences", ())) < len(table.weights):  # too large to clear for every batch
        _per_thread.occurrences = np.zeros(len(table.weights), np.int32)
    words = (np.empty(seq_len, dtype) for dtype in (np.uint32, np.int64, np.float64))
    return Urn(_per_thread.occurrences, *words, np.empty(DRAWS), np.empty(DRAWS, np.uint64))


@kernel
def mask_weighted(
    rows: MaskRows, rule: MaskRule, scratch: Scratch, table: WeightTable, urn: Urn, everywhere: bool
) -> None:
    for row in range(len(rows.inputs)):
        count, spare = set_budgets(rows, row, rule, scratch.budgets)
        for number in range(count):
            sequence = sequence_of(rows, row, number, scratch.budgets)
            numbers = urn.numbers[: find_words(sequence.tokens, rule.flags, scratch.edges)]
            _number_words(sequence.tokens, scratch, table, urn.hashes, numbers)
            for word in range(len(numbers)):
                urn.occurrences[numbers[word]] += 1
            spare += _take_words(sequence, numbers, table, urn, everywhere, spare, rule, scratch)
            for word in range(len(numbers)):
                urn.occurrences[numbers[word]] = 0


@inline
def _number_words(
    tokens: np.ndarray, scratch: Scratch, table: WeightTable, hashes: np.ndarray, numbers: np.ndarray
) -> None:
    edges, longer, count = scratch.edges, scratch.order, uint64(0)
    for word in range(len(numbers)):
        numbers[word] = table.token_numbers[uint32(tokens[uint32(edges[word])])]
        longer[count] = word
        count += uint64(edges[word + 1] - edges[word] > 1)
    for index in range(count):
        hashes[index] = word_hash(tokens, edges[longer[index]], edges[longer[index] + 1], table.spellings)
        slot = first_slot(table.keys, hashes[index])
        prefetch(int64(table.keys.ctypes.data) + 8 * slot)
        prefetch(int64(table.numbers.ctypes.data) + 4 * slot)
    for index in range(count):
        numbers[longer[index]] = table.numbers[find_slot(table.keys, hashes[index])]


@inline
def _sum_weights(numbers: np.ndarray, table: WeightTable, urn: Urn) -> float:
    total = 0.0
    for word in range(len(numbers)):
        occurrences = urn.occurrences[numbers[word]]
        total += table.weights[numbers[word]] * (occurrences > 0) / max(occurrences, 1)
        urn.sums[word] = total
    return total


@inline
def _search(urn: Urn, size: int, total: float, key: int) -> None:
    """Fill `hits` with the words under `DRAWS` random points, by binary searches in step."""
    for index in range(DRAWS):
        urn.points[index], urn.hits[index] = uniform(draw(key, index)) * total, 0
    while size > 1:
        half = uint64(size >> 1)
        for index in range(DRAWS):
            urn.hits[index] += half * uint64(urn.sums[urn.hits[index] + half - uint64(1)] <= urn.points[index])
        size -= size >> 1


@inline
def _list_occurrences(numbers: np.ndarray, number: int, out: np.ndarray) -> int:
    count = uint64(0)
    for word in range(len(numbers)):
        out[count] = word
        count += uint64(numbers[word] == number)
    return int64(count)


@inline
def _take_words(
    sequence: Sequence,
    numbers: np.ndarray,
    table: WeightTable,
    urn: Urn,
    everywhere: bool,
    spare: int,
    rule: MaskRule,
    scratch: Scratch,
) -> int:
    """Returns what is left of the budget."""
    left, turn, fresh, total = sequence.budget, 0, 0, 0.0
    shortest, least = NONE, MAX_WORD_TOKENS + 1
    while left > 0:
        if fresh < DRAWS // 3:
            total = _sum_weights(numbers, table, urn)
            if total == 0:
                break
        key, turn, fresh = draw(sequence.key, turn), turn + 1, 0
        _search(urn, len(numbers), total, key)
        for index in range(DRAWS):
            number, count = numbers[urn.hits[index]], 1
            if urn.occurrences[number] == 0 or number == 0:
                continue
            scratch.order[0] = urn.hits[index]
            if everywhere and urn.occurrences[number] > 1:
                count = _list_occurrences(numbers, number, scratch.order)
            urn.occurrences[number], fresh = 0, fresh + 1
            for place in range(count):
                bits = draw(key, DRAWS * (place + 1) + index)
                word = take_next(scratch.order, place, count, bits)
                start, end = scratch.edges[word], scratch.edges[word + 1]
                if end - start <= left:
                    corrupt_word(sequence, start, end, rule, bits)
                    left -= end - start
                elif end - start < least:
                    shortest, least = word, end - start
    if left == sequence.budget and shortest != NONE:
        left -= corrupt_shortest(sequence, scratch.edges, shortest, spare, rule)
    return left
