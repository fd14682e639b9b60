"""What every masking kernel shares: each sequence's budget, and corrupting its targets."""

from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from maskloom.kernel import CACHE_LINE, address_of, inline, prefetch
from maskloom.randomness import below, draw
from maskloom.tokenizer.words import ORDINARY
from maskloom.words import is_ordinary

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
    flags: np.ndarray
    special_ranges: np.ndarray
    ordinary_run: tuple[int, int]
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


class Sequence(NamedTuple):
    """One sequence of a row."""

    tokens: np.ndarray
    labels: np.ndarray
    key: int
    budget: int
    next_row: tuple[int, int, int]
    """The addresses of the same place in the next row of each array."""


def new_scratch(seq_len: int, max_per_row: int) -> Scratch:
    return Scratch(*np.zeros((len(Scratch._fields), max(seq_len, max_per_row) + VECTOR), np.int32))


@inline
def whole_vectors(count: int) -> int:
    """A loop that runs on to this count has no slow scalar remainder. Scratch arrays have room for it."""
    return (count + VECTOR - 1) & -VECTOR


def special_ranges(flags: np.ndarray) -> np.ndarray:
    """uint32 [n, 2]: the first id and the length of each run of special ids. Vocabularies have two or three."""
    return _runs(flags & ORDINARY == 0)


def longest_ordinary_run(flags: np.ndarray) -> tuple[int, int]:
    """Its first id and its length."""
    first, length = max(_runs(flags & ORDINARY != 0).tolist(), key=lambda run: run[1])
    return first, length


def _runs(chosen: np.ndarray) -> np.ndarray:
    edges = np.flatnonzero(np.diff(chosen, prepend=False, append=False)).reshape(-1, 2)
    return np.stack([edges[:, 0], edges[:, 1] - edges[:, 0]], axis=1).astype(np.uint32)


@inline
def can_be_target(rule: MaskRule, token: int) -> bool:
    """Nearly every id is in one run. That spares a look at the flags, which writing rows pushes out of the cache."""
    first, length = rule.ordinary_run
    return uint64(token - first) < uint64(length) or is_ordinary(rule.flags, token)


@inline
def _count_ordinary(tokens: np.ndarray, ranges: np.ndarray) -> int:
    """By comparing with ranges, which vectorises; looking each token up would not."""
    special = uint32(0)
    for number in range(len(ranges)):
        first, length = ranges[number, 0], ranges[number, 1]
        for place in range(len(tokens)):
            special = uint32(special + uint32(uint32(uint32(tokens[place]) - first) < length))
    return len(tokens) - int64(special)


@inline
def _heads(key: int, coins: int, rate: float) -> int:
    threshold, heads = int(rate * 2.0**32), 0
    for coin in range(coins):
        heads += draw(key, coin) & 0xFFFFFFFF < threshold
    return heads


@inline
def set_budgets(rows: MaskRows, row: int, rule: MaskRule, budgets: np.ndarray) -> tuple[int, int]:
    """Returns the number of the row's sequences, and what their budgets leave of the cap."""
    bounds, rate = rows.bounds[row], rows.rates[row]
    count, total = 0, 0
    while bounds[count] < bounds[-1]:
        ordinary = _count_ordinary(rows.inputs[row, bounds[count] : bounds[count + 1]], rule.special_ranges)
        if rule.bernoulli:
            budgets[count] = _heads(draw(rows.keys[row], 2 * count + 1), ordinary, rate)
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
def sequence_of(rows: MaskRows, row: int, number: int, budgets: np.ndarray) -> Sequence:
    start, end = rows.bounds[row, number], rows.bounds[row, number + 1]
    key = draw(rows.keys[row], 2 * number)
    offset = ((row + 1) * rows.inputs.shape[1] + start) * rows.inputs.itemsize
    next_row = (
        address_of(rows.inputs) + offset,
        address_of(rows.labels) + offset,
        address_of(rows.token_mask) + offset,
    )
    return Sequence(rows.inputs[row, start:end], rows.labels[row, start:end], key, int64(budgets[number]), next_row)


@inline
def warm_next_row(sequence: Sequence, turn: int) -> None:
    """Fetch a line of each of the next row's arrays on each turn, so that memory works while the processor does."""
    for address in sequence.next_row:
        prefetch(address + turn * CACHE_LINE)


@inline
def add_word(targets: np.ndarray, count: int, start: int, end: int) -> int:
    """Append a word's places to `targets[:count]`; returns the new count."""
    for step in range(4):  # whatever the length, which the processor would guess wrong
        targets[uint64(count + step)] = start + step
    for step in range(4, end - start):
        targets[uint64(count + step)] = start + step
    return count + end - start


@inline
def add_shortest(sequence: Sequence, scratch: Scratch, word: int, spare: int) -> int:
    """For a sequence in which no word fits: take its shortest, as far as the row's cap allows."""
    start = scratch.edges[word]
    return add_word(scratch.targets, 0, start, min(scratch.edges[word + 1], start + sequence.budget + spare))


@inline
def corrupt(sequence: Sequence, count: int, rule: MaskRule, scratch: Scratch, leaders: np.ndarray | None) -> None:
    """Make targets of `scratch.targets[:count]`. Each is masked, replaced or kept as its leader is, if it has one."""
    key, targets, choices = draw(sequence.key, -1), scratch.targets, scratch.order
    for index in range(whole_vectors(count)):
        bits = draw(key, targets[index])
        fate = uint32(bits if leaders is None else draw(key, leaders[index]))
        choice = 2 + below(bits, len(rule.stand_ins) - 2) if fate < rule.random_below else KEEP
        choices[index] = MASK if fate < rule.mask_below else choice
    for index in range(count):
        place = uint32(targets[index])
        token, stand_in = sequence.tokens[place], rule.stand_ins[uint32(choices[index])]
        sequence.labels[place] = token
        sequence.tokens[place] = stand_in + token * (choices[index] == KEEP)
