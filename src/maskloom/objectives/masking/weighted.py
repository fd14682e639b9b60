"""Choosing targets by drawing a sequence's distinct words by weight, without replacement.

Each occurrence gets an equal part of its word's weight, so one draw picks both the word and where to mask it. A draw
that hits a word drawn before is thrown away, and once that happens often the weights are summed again without those.
"""

import threading
from typing import NamedTuple

import numpy as np
from numba import int64, uint32, uint64

from maskloom.kernels.jit import address_of, fill, inline, prefetch
from maskloom.kernels.randomness import draw, take_next, uniform
from maskloom.kernels.words import find_slot, first_slot, word_hash
from maskloom.objectives.masking.targets import RowSequence, Scratch, add_shortest, add_word, longest_allowed
from maskloom.objectives.masking.weight_table import WeightTable

NONE = -1
DRAWS = 16
"""How many draws are made at once, so that their searches overlap in the processor."""

LISTED_WORD = np.dtype([("weight", "f4"), ("occurrences", "i4")])  # side by side, to share a cache line

_per_thread = threading.local()


class WeightedSampler(NamedTuple):
    table: WeightTable
    all_occurrences: bool
    words: np.ndarray
    """LISTED_WORD by number: this thread's copy. `occurrences` is 0 once a word is drawn, and between sequences."""
    numbers: np.ndarray
    """For each word of the sequence, its number in the table."""
    hashes: np.ndarray
    chains: np.ndarray
    """int32 [words, 2]: the first occurrence of the same word, and the next one."""
    sums: np.ndarray
    """Running sums of the occurrences' weights, up to a power of two of them."""
    points: np.ndarray
    hits: np.ndarray


def new_sampler(table: WeightTable, all_occurrences: bool, seq_len: int) -> WeightedSampler:
    if getattr(_per_thread, "weights", None) is not table.weights:  # too large to copy for every batch
        _per_thread.weights, _per_thread.words = table.weights, np.zeros(len(table.weights), LISTED_WORD)
        _per_thread.words["weight"] = table.weights
    chains = np.empty((seq_len * all_occurrences, 2), np.int32)
    per_word = np.empty(seq_len, np.uint32), np.empty(seq_len, np.int64), chains, np.empty(2 * seq_len)
    return WeightedSampler(
        table, all_occurrences, _per_thread.words, *per_word, np.empty(DRAWS), np.empty(DRAWS, np.uint64)
    )


@inline
def choose_weighted(sequence: RowSequence, words: int, spare: int, scratch: Scratch, sampler: WeightedSampler) -> int:
    numbers = sampler.numbers[:words]
    _number_words(sequence.tokens, scratch, sampler, numbers)
    if sampler.all_occurrences:
        _chain_occurrences(numbers, sampler)
    for word in range(len(numbers)):
        sampler.words[numbers[word]]["occurrences"] += 1
    count = _add_words(sequence, numbers, sampler, spare, scratch)
    for word in range(len(numbers)):
        sampler.words[numbers[word]]["occurrences"] = 0
    return count


@inline
def _number_words(tokens: np.ndarray, scratch: Scratch, sampler: WeightedSampler, numbers: np.ndarray) -> None:
    """Look up each word's number in the table. Several short loops let the processor overlap their cache misses."""
    table, edges, longer, count = sampler.table, scratch.edges, scratch.order, uint64(0)
    for word in range(len(numbers)):
        longer[count] = word
        count += uint64(edges[word + 1] - edges[word] > 1)
    for index in range(count):
        word = uint32(longer[index])
        sampler.hashes[index] = word_hash(tokens, edges[word], edges[word + 1], table.spellings)
        slot = first_slot(table.keys, sampler.hashes[index])
        prefetch(address_of(table.keys) + 8 * slot)
        prefetch(address_of(table.numbers) + 4 * slot)
    for word in range(len(numbers)):
        numbers[word] = table.token_numbers[uint32(tokens[uint32(edges[word])])]
        prefetch(address_of(sampler.words) + 8 * int64(numbers[word]))
    for index in range(count):
        number = numbers[uint32(longer[index])] = table.numbers[find_slot(table.keys, sampler.hashes[index])]
        prefetch(address_of(sampler.words) + 8 * int64(number))


@inline
def _sum_weights(numbers: np.ndarray, sampler: WeightedSampler, levels: int) -> float:
    total = 0.0
    for word in range(len(numbers)):
        listed = sampler.words[numbers[word]]
        # In effect weight ÷ occurrences, or 0 for none, but with no branch to guess wrong.
        total += listed["weight"] * listed["occurrences"] / (float(listed["occurrences"]) ** 2 + 1e-30)
        sampler.sums[word] = total
    fill(sampler.sums[len(numbers) : 1 << levels], np.inf)
    return total


@inline
def _search(sampler: WeightedSampler, levels: int, total: float, key: int) -> None:
    """Fill `hits` with the words under `DRAWS` random points, by binary searches in step."""
    for index in range(DRAWS):
        sampler.points[index], sampler.hits[index] = uniform(draw(key, index)) * total, 0
    for level in range(levels - 1, -1, -1):
        step = uint64(level)
        for index in range(DRAWS):
            # A shift, because LLVM turns a product with a condition into a branch: six times slower.
            sampler.hits[index] += (
                uint64(sampler.sums[sampler.hits[index] + uint64((1 << level) - 1)] <= sampler.points[index]) << step
            )


@inline
def _chain_occurrences(numbers: np.ndarray, sampler: WeightedSampler) -> None:
    """Fill `sampler.chains`. While this runs, `occurrences` holds the earliest occurrence seen so far, plus 1."""
    for word in range(len(numbers) - 1, -1, -1):
        listed = sampler.words[numbers[word]]
        sampler.chains[word, 1], listed["occurrences"] = listed["occurrences"] - 1, word + 1
    for word in range(len(numbers)):
        sampler.chains[word, 0] = sampler.words[numbers[word]]["occurrences"] - 1
    for word in range(len(numbers)):
        sampler.words[numbers[word]]["occurrences"] = 0


@inline
def _list_occurrences(chains: np.ndarray, word: int, out: np.ndarray) -> int:
    count, word = 0, int64(chains[word, 0])
    while word != NONE:
        out[count], count, word = word, count + 1, int64(chains[word, 1])
    return count


@inline
def _draw_words(numbers: np.ndarray, sampler: WeightedSampler, out: np.ndarray) -> int:
    """List those of `sampler.hits` that are not of a word drawn before, and mark them drawn."""
    count = uint64(0)
    for index in range(DRAWS):
        listed = sampler.words[numbers[sampler.hits[index]]]
        out[count] = sampler.hits[index]
        count += uint64((listed["occurrences"] > 0) & (listed["weight"] > 0))
        listed["occurrences"] = 0
    return int64(count)


@inline
def _add_words(
    sequence: RowSequence, numbers: np.ndarray, sampler: WeightedSampler, spare: int, scratch: Scratch
) -> int:
    count, turn, fresh, total, levels = 0, 0, 0, 0.0, 0
    shortest, least, drawn = NONE, longest_allowed(sequence, spare) + 1, scratch.leaders
    while 1 << levels < len(numbers):
        levels += 1
    while count < sequence.budget:
        if fresh < DRAWS // 4:
            total = _sum_weights(numbers, sampler, levels)
            if total == 0:
                break
        key, turn = draw(sequence.key, turn), turn + 1
        _search(sampler, levels, total, key)
        fresh = _draw_words(numbers, sampler, drawn)
        for index in range(fresh):
            word, occurrences = int64(drawn[index]), 1
            if sampler.all_occurrences:
                occurrences = _list_occurrences(sampler.chains, word, scratch.order)
            for place in range(occurrences):
                if sampler.all_occurrences:
                    word = take_next(scratch.order, place, occurrences, draw(key, DRAWS * (place + 1) + index))
                start, end = scratch.edges[uint64(word)], scratch.edges[uint64(word + 1)]
                if count + end - start <= sequence.budget:
                    count = add_word(scratch.targets, count, start, end)
                elif end - start < least:
                    shortest, least = word, end - start
    return add_shortest(sequence, scratch, shortest, spare) if count == 0 and shortest != NONE else count
