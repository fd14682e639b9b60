"""What every masking kernel shares: each sequence's budget, and corrupting its targets."""

from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from maskloom.kernels.jit import address_of, inline
from maskloom.kernels.randomness import below, draw
from maskloom.kernels.words import MAX_WORD_TOKENS, OrdinaryIds

KEEP, MASK = 0, 1
VECTOR = 16


class MaskRows(NamedTuple):
    """Rows to mask in place, with a key and a rate for each."""

    inputs: np.ndarray
    labels: np.ndarray
    token_mask: np.ndarray
    """Only prefetched. Where the rows have none, `labels` again."""
    bounds: np.ndarray
    keys: np.ndarray
    rates: np.ndarray


class MaskRule(NamedTuple):
    ids: OrdinaryIds
    stand_ins: np.ndarray
    """0 at KEEP, the mask at MASK, and then every random replacement."""
    mask_below: int
    random_below: int
    """A target whose 32 random bits are below `mask_below` is masked; else, below `random_below`, replaced."""
    max_predictions: int
    bernoulli: bool


class Scratch(NamedTuple):
    """int32 work space for one row at a time."""

    budgets: np.ndarray
    edges: np.ndarray
    order: np.ndarray
    targets: np.ndarray
    """The places chosen so far in a sequence."""
    leaders: np.ndarray

    @classmethod
    def of(cls, seq_len: int, max_per_row: int) -> "Scratch":
        return cls(*np.zeros((len(cls._fields), max(seq_len, max_per_row) + VECTOR), np.int32))


class RowSequence(NamedTuple):
    """One sequence of a row."""

    tokens: np.ndarray
    labels: np.ndarray
    key: int
    budget: int
    next_row: tuple[int, int, int]
    """The addresses of the same place in the next row of each array."""


@inline
def set_budgets(rows: MaskRows, row: int, rule: MaskRule, counts: np.ndarray, budgets: np.ndarray) -> tuple[int, int]:
    """Set each sequence's budget from its count of ordinary tokens.

    Returns the number of sequences, and how much of `max_predictions` their budgets leave unused.
    """
    bounds, rate = rows.bounds[row], rows.rates[row]
    count, total = 0, 0
    while bounds[count] < bounds[-1]:
        ordinary = int64(counts[count])
        if rule.bernoulli:
            key = draw(rows.keys[row], 2 * count + 1)
            threshold, heads = int(rate * 2.0**32), 0
            for coin in range(ordinary):
                heads += draw(key, coin) & 0xFFFFFFFF < threshold
            budgets[count] = heads
        else:
            budgets[count] = min(ordinary, max(1, int(np.rint(rate * ordinary))))
        count, total = count + 1, total + budgets[count]
    if total <= rule.max_predictions:
        return count, rule.max_predictions - total
    wanted, given = 0, 0
    for number in range(count):
        wanted += budgets[number]
        budgets[number] = wanted * rule.max_predictions // total - given
        given += budgets[number]
    return count, 0


@inline
def sequence_of(rows: MaskRows, row: int, number: int, start: int, budgets: np.ndarray) -> RowSequence:
    end, key = rows.bounds[row, number + 1], draw(rows.keys[row], 2 * number)
    offset = ((row + 1) * rows.inputs.shape[1] + start) * rows.inputs.itemsize
    next_row = (
        address_of(rows.inputs) + offset,
        address_of(rows.labels) + offset,
        address_of(rows.token_mask) + offset,
    )
    return RowSequence(rows.inputs[row, start:end], rows.labels[row, start:end], key, int64(budgets[number]), next_row)


@inline
def add_word(targets: np.ndarray, count: int, start: int, end: int) -> int:
    """Append a word's places to `targets[:count]`; returns the new count."""
    for step in range(4):  # whatever the length, which the processor would guess wrong
        targets[uint64(count + step)] = start + step
    for step in range(4, end - start):
        targets[uint64(count + step)] = start + step
    return count + end - start


@inline
def longest_allowed(sequence: RowSequence, spare: int) -> int:
    """For `add_shortest`. A long stored word is taken whole or not at all."""
    return max(MAX_WORD_TOKENS, sequence.budget + spare)


@inline
def add_shortest(sequence: RowSequence, scratch: Scratch, word: int, spare: int) -> int:
    """For a sequence in which no word fits the budget: take its shortest, as far as `max_predictions` allows."""
    start = scratch.edges[word]
    return add_word(scratch.targets, 0, start, min(scratch.edges[word + 1], start + sequence.budget + spare))


@inline
def corrupt(sequence: RowSequence, count: int, rule: MaskRule, scratch: Scratch, leaders: np.ndarray | None) -> None:
    """Mask, replace or keep each token at `scratch.targets[:count]`, and write its label.

    With `leaders`, targets that have the same leader (the first place of their span) get the same treatment.
    """
    key, targets, choices = draw(sequence.key, -1), scratch.targets, scratch.order
    # Rounded up to whole SIMD vectors, to avoid a slow remainder loop. Scratch arrays have room for it.
    for index in range((count + VECTOR - 1) & -VECTOR):
        bits = draw(key, targets[index])
        fate = uint32(bits if leaders is None else draw(key, leaders[index]))
        choice = 2 + below(bits, len(rule.stand_ins) - 2) if fate < rule.random_below else KEEP
        choices[index] = MASK if fate < rule.mask_below else choice
    for index in range(count):
        place, choice = uint32(targets[index]), uint32(choices[index])
        token, stand_in = sequence.tokens[place], rule.stand_ins[choice]
        sequence.labels[place] = token
        sequence.tokens[place] = stand_in + token * (choice == KEEP)
