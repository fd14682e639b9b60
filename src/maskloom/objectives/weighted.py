"""The masking kernel that draws a sequence's distinct words by weight, without replacement."""

from typing import NamedTuple

import numpy as np
from numba import int64

from maskloom.kernel import inline, kernel
from maskloom.objectives.targets import (
    MaskRows,
    MaskRule,
    Scratch,
    corrupt_shortest,
    corrupt_word,
    sequence_key,
    set_budgets,
)
from maskloom.objectives.weights import WeightTable, weight_of
from maskloom.randomness import draw, take_next, uniform
from maskloom.words import find_slot, find_words, table_size, word_hash

NONE = -1


class Urn(NamedTuple):
    """One sequence's distinct words."""

    keys: np.ndarray
    entries: np.ndarray
    """For each slot of `keys`, the distinct word's number."""
    latest: np.ndarray
    earlier: np.ndarray
    """A distinct word's occurrences form a chain: `latest[entry]`, then `earlier[word]`."""
    weights: np.ndarray
    sums: np.ndarray
    """A binary tree of weights with its root at 1. Sums are redone, never subtracted from, so tiny weights survive."""


def new_urn(seq_len: int) -> Urn:
    slots = 2 * table_size(seq_len)
    entries, latest, earlier = np.empty((3, slots), np.int32)
    return Urn(np.empty(slots, np.int64), entries, latest, earlier, *np.empty((2, slots)))


@inline
def _fill(tokens: np.ndarray, places: np.ndarray, words: np.ndarray, table: WeightTable, urn: Urn) -> tuple[int, int]:
    """Returns the number of distinct words, and the tree's first leaf."""
    slots = 4
    while slots < 3 * len(words):
        slots *= 2
    keys, distinct = urn.keys[:slots], 0
    for slot in range(slots):
        keys[slot] = 0
    for word in range(len(words) - 1):
        key = word_hash(tokens, places[words[word]], words[word + 1] - words[word], table.spellings)
        slot = find_slot(keys, key)
        if keys[slot] == 0:
            keys[slot], urn.entries[slot], urn.latest[distinct] = key, distinct, NONE
            urn.weights[distinct] = weight_of(table, key)
            distinct += 1
        entry = urn.entries[slot]
        urn.earlier[word], urn.latest[entry] = urn.latest[entry], word
    leaves = 1
    while leaves < distinct:
        leaves *= 2
    for entry in range(leaves):
        urn.sums[leaves + entry] = urn.weights[entry] if entry < distinct else 0.0
    for node in range(leaves - 1, 0, -1):
        urn.sums[node] = urn.sums[2 * node] + urn.sums[2 * node + 1]
    return distinct, leaves


@inline
def _draw_entry(sums: np.ndarray, leaves: int, bits: int) -> int:
    point, node = uniform(bits) * sums[1], 1
    while node < leaves:
        left = sums[2 * node]
        go_right = (point >= left) & (sums[2 * node + 1] > 0)
        point -= left * go_right
        node = 2 * node + go_right
    entry, total = node - leaves, 0.0
    while node > 0:
        sums[node] = total
        total += sums[node ^ 1] if node > 1 else 0.0
        node >>= 1
    return entry


@inline
def _list_occurrences(urn: Urn, entry: int, out: np.ndarray, count: int) -> int:
    word = urn.latest[entry]
    while word != NONE:
        out[count], word = word, urn.earlier[word]
        count += 1
    return count


@kernel
def mask_weighted(
    rows: MaskRows, rule: MaskRule, scratch: Scratch, table: WeightTable, urn: Urn, everywhere: bool
) -> None:
    words, order = scratch.words, scratch.order
    for row in range(len(rows.inputs)):
        sequences, spare = set_budgets(rows, row, rule, scratch)
        for sequence in range(sequences):
            key, budget = sequence_key(rows, row, sequence), scratch.budgets[sequence]
            places = scratch.places[scratch.firsts[sequence] : scratch.firsts[sequence + 1]]
            count = find_words(rows.inputs[row], places, rule.flags, words)
            _, leaves = _fill(rows.inputs[row], places, words[: count + 1], table, urn)
            left, listed = int64(budget), 0
            while left > 0 and urn.sums[1] > 0:
                first = listed
                listed = _list_occurrences(urn, _draw_entry(urn.sums, leaves, draw(key, 2 * first)), order, first)
                for turn in range(first, listed if everywhere else first + 1):
                    word = take_next(order, turn, listed, draw(key, 2 * turn + 1))
                    length = words[word + 1] - words[word]
                    if length <= left:
                        corrupt_word(rows, row, places[words[word]], length, rule, key)
                        left -= length
            if left == budget and listed > 0:
                left -= corrupt_shortest(rows, row, places, words, order[:listed], budget + spare, rule, key)
            spare += left
