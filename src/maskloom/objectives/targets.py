"""What every masking kernel shares: a row's candidates, each sequence's budget, and corrupting a target."""

from typing import NamedTuple

import numpy as np

from maskloom.kernel import inline
from maskloom.randomness import below, draw
from maskloom.words import find_ordinary


class MaskRows(NamedTuple):
    """Rows to mask in place, with a key and a rate for each."""

    inputs: np.ndarray
    labels: np.ndarray
    bounds: np.ndarray
    keys: np.ndarray
    rates: np.ndarray


class MaskRule(NamedTuple):
    flags: np.ndarray
    replacements: np.ndarray
    mask_id: int
    mask_below: int
    random_below: int
    """A target whose 32 random bits are below `mask_below` is masked; else, below `random_below`, replaced."""
    max_predictions: int
    bernoulli: bool


class Scratch(NamedTuple):
    """int32 work space for one row at a time."""

    places: np.ndarray
    """Where the ordinary tokens are; sequence s has `places[firsts[s]:firsts[s + 1]]`."""
    firsts: np.ndarray
    budgets: np.ndarray
    words: np.ndarray
    order: np.ndarray
    taken: np.ndarray


def new_scratch(seq_len: int, max_per_row: int) -> Scratch:
    return Scratch(*np.empty((len(Scratch._fields), max(seq_len, max_per_row) + 2), np.int32))


@inline
def _heads(key: int, coins: int, rate: float) -> int:
    threshold, heads = int(rate * 2.0**32), 0
    for coin in range(coins):
        heads += draw(key, coin) & 0xFFFFFFFF < threshold
    return heads


@inline
def set_budgets(rows: MaskRows, row: int, rule: MaskRule, scratch: Scratch) -> tuple[int, int]:
    """Fill `places`, `firsts` and `budgets`. Returns the row's sequences, and what its budgets leave of the cap."""
    bounds, rate = rows.bounds[row], rows.rates[row]
    sequences, found, total = 0, 0, 0
    scratch.firsts[0] = 0
    while bounds[sequences] < bounds[-1]:
        before = found
        found = find_ordinary(
            rows.inputs[row], bounds[sequences], bounds[sequences + 1], rule.flags, scratch.places, found
        )
        if rule.bernoulli:
            budget = _heads(draw(rows.keys[row], 2 * sequences + 1), found - before, rate)
        else:
            budget = min(found - before, max(1, int(np.rint(rate * (found - before)))))
        scratch.budgets[sequences], scratch.firsts[sequences + 1] = budget, found
        sequences, total = sequences + 1, total + budget
    if total <= rule.max_predictions:
        return sequences, rule.max_predictions - total
    wanted, given = 0, 0
    for sequence in range(sequences):
        wanted += scratch.budgets[sequence]
        scratch.budgets[sequence] = wanted * rule.max_predictions // total - given
        given += scratch.budgets[sequence]
    return sequences, 0


@inline
def sequence_key(rows: MaskRows, row: int, sequence: int) -> int:
    return draw(rows.keys[row], 2 * sequence)


@inline
def corrupt(rows: MaskRows, row: int, place: int, rule: MaskRule, bits: int) -> None:
    """Make one token a target. The low half of `bits` decides what takes its place."""
    token, fate = rows.inputs[row, place], bits & 0xFFFFFFFF
    rows.labels[row, place] = token
    # Chosen without a branch, which the processor would guess wrong for one target in five.
    replacement = rule.replacements[below((fate + place * 0x632BE5AB) * 0x2545F4914F6CDD1D, len(rule.replacements))]
    unmasked = replacement if fate < rule.random_below else token
    rows.inputs[row, place] = rule.mask_id if fate < rule.mask_below else unmasked


@inline
def corrupt_word(rows: MaskRows, row: int, place: int, length: int, rule: MaskRule, key: int) -> None:
    """Each token of a word meets its own fate, as in BERT."""
    for token in range(place, place + length):
        corrupt(rows, row, token, rule, draw(key, -1 - token))


@inline
def corrupt_shortest(
    rows: MaskRows,
    row: int,
    places: np.ndarray,
    words: np.ndarray,
    candidates: np.ndarray,
    room: int,
    rule: MaskRule,
    key: int,
) -> int:
    """For a sequence in which no word fits: take the shortest, as far as the row's cap has `room`."""
    shortest = candidates[0]
    for word in candidates:
        if words[word + 1] - words[word] < words[shortest + 1] - words[shortest]:
            shortest = word
    length = min(words[shortest + 1] - words[shortest], room)
    corrupt_word(rows, row, places[words[shortest]], length, rule, key)
    return length
