"""Cutting document slices into cuts: tokens of one document that stay together in a row."""

from typing import NamedTuple

import numpy as np
from numba import int64

from maskloom.corpus.placing import is_sound, token_at
from maskloom.kernels.jit import Record, array_at, inline, kernel
from maskloom.kernels.randomness import below, draw, uniform
from maskloom.kernels.words import bit_at, continues

CUT = np.dtype(
    [
        ("document", "i8"),  # or SEPARATOR
        ("group", "i4"),
        ("start", "i4"),  # among the group's tokens
        ("length", "i4"),
        ("ordinal", "i4"),  # how many cuts of the slice come before it
        ("sentence", "i4"),  # the group's sentence that it starts in; 0 for chunks
        ("room", "i4"),  # tokens from its start to the document's end
    ]
)
SEPARATOR = -1


class DamagedTokens(Exception):
    """Tokens that decide a cut in the group `args[0]` fail their checksums. A caller that knows the corpus says so."""


class CutRule(NamedTuple):
    limit: int
    min_tokens: int
    ends_are_targets: bool
    """Then the token that ends a document must be in the row that has its last text."""
    min_sentences: int
    """A short sequence still takes this many, where they fit the limit."""
    short_prob: float
    key: int = 0


def count_tokens(slices: np.ndarray) -> int:
    return int((slices["end"] - slices["start"]).sum())


def cut_chunks(slices: np.ndarray, rule: CutRule, closes: np.ndarray) -> np.ndarray:
    """Each slice in cuts of `limit` tokens. A last cut of under `min_tokens` is dropped.

    With `ends_are_targets`, the last cut of a slice that `closes` its document leaves a place for the end token.
    """
    cuts = np.empty(count_tokens(slices) // rule.limit + len(slices), CUT)
    return cuts[: _cut_chunks(slices, rule, closes, cuts)]


def cut_across(slices: np.ndarray, rule: CutRule, separated: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
    """Cut the slices as one text into rows of `limit` tokens, with a separator after those that are `separated`.

    A row's first token is never predicted. So with `ends_are_targets`, a row ends a place early rather than leave its
    separator to the next, and it also ends where a slice stops with no separator.
    Returns the cuts, and the index of each row's first cut followed by the number of cuts.
    """
    most_rows = (count_tokens(slices) + 2 * len(slices)) // rule.limit + np.count_nonzero(~separated) + 1
    cuts, row_firsts = np.empty(most_rows + 2 * len(slices), CUT), np.zeros(most_rows + 1, np.int32)
    rows = _cut_across(slices, rule, separated, cuts, row_firsts)
    return cuts[: row_firsts[rows]], row_firsts[: rows + 1]


def cut_sentences(groups: np.ndarray, slices: np.ndarray, rule: CutRule, flags: np.ndarray) -> np.ndarray:
    """Each slice in cuts of whole sentences."""
    # Any two successive cuts of one sentence hold more than the limit together.
    sentences = np.minimum(slices["sentences"], slices["end"] - slices["start"])
    cuts = np.empty(int(sentences.sum()) + 2 * count_tokens(slices) // rule.limit + 1, CUT)
    count = _cut_sentences(groups, slices, rule, flags, cuts)
    if count < 0:
        raise DamagedTokens(int(slices["group"][-1 - count]))
    return cuts[:count]


@inline
def _record(cut: Record, part: Record, start: int, end: int, ordinal: int, sentence: int) -> None:
    cut["document"], cut["group"] = part["document"], part["group"]
    cut["start"], cut["length"] = start, end - start
    cut["ordinal"], cut["sentence"], cut["room"] = ordinal, sentence, part["document_end"] - start


@kernel
def _cut_chunks(slices: np.ndarray, rule: CutRule, closes: np.ndarray, cuts: np.ndarray) -> int:
    count = 0
    for number in range(len(slices)):
        part = slices[number]
        start, end, ordinal = int64(part["start"]), int64(part["end"]), 0
        while end - start >= rule.min_tokens:
            stop = min(start + rule.limit, end)
            if end - start == rule.limit and closes[number] and rule.ends_are_targets:
                stop -= 1
            _record(cuts[count], part, start, stop, ordinal, 0)
            start, ordinal, count = stop, ordinal + 1, count + 1
    return count


@kernel
def _cut_across(
    slices: np.ndarray, rule: CutRule, separated: np.ndarray, cuts: np.ndarray, row_firsts: np.ndarray
) -> int:
    count, rows, filled = 0, 0, 0
    for number in range(len(slices)):
        part = slices[number]
        start, end, ordinal = int64(part["start"]), int64(part["end"]), 0
        owes_separator = separated[number]
        while start < end or owes_separator:
            length, ends_row = min(rule.limit - filled, end - start), False
            if rule.ends_are_targets and length and length == end - start:
                ends_row = not owes_separator or filled + length == rule.limit
                if ends_row and owes_separator:
                    length -= 1
            if start == end:
                _record(cuts[count], part, 0, 1, 0, 0)
                cuts[count]["document"], cuts[count]["room"], owes_separator = SEPARATOR, 0, False
                filled, count = filled + 1, count + 1
            elif length:
                _record(cuts[count], part, start, start + length, ordinal, 0)
                start, ordinal, filled, count = start + length, ordinal + 1, filled + length, count + 1
            if filled == rule.limit or ends_row:
                rows, filled = rows + 1, 0
                row_firsts[rows] = count
    if filled >= rule.min_tokens:
        rows += 1
        row_firsts[rows] = count
    return rows


@inline
def starts_word(group: Record, place: int, flags: np.ndarray) -> bool:
    if group["starts"]:
        return bit_at(group["starts"] + place) != 0
    before, token = token_at(group, place - 1), token_at(group, place)
    # Ids outside the vocabulary are reported when their row is made.
    return max(before, token) >= len(flags) or not continues(flags, before, token)


@inline
def _last_word_start(group: Record, flags: np.ndarray, start: int, end: int) -> int:
    for place in range(end, start, -1):
        if starts_word(group, place, flags):
            return place
    return end


@inline
def _sentence_at(offsets: np.ndarray, part: Record, start: int) -> int:
    """The sentence that holds token `start`. A binary search, as a slice may start deep inside a long document."""
    sentence, after = int64(part["sentence"]), int64(part["sentence"]) + part["sentences"]
    while after - sentence > 1 and offsets[sentence] < start:
        middle = (sentence + after) // 2
        sentence, after = (middle, after) if offsets[middle] <= start else (sentence, middle)
    return sentence


@kernel
def _cut_sentences(groups: np.ndarray, slices: np.ndarray, rule: CutRule, flags: np.ndarray, cuts: np.ndarray) -> int:
    """Returns how many cuts there are, or -1 - the number of a slice with damaged tokens."""
    count = 0
    for number in range(len(slices)):
        part = slices[number]
        group = groups[part["group"]]
        offsets = array_at(group["offsets"], group["num_offsets"], np.int64)
        base, ordinal = offsets[0], 0
        start, last = base + part["start"], base + part["end"]
        sentence = _sentence_at(offsets, part, start)
        while start < last:
            while offsets[sentence + 1] <= start:
                sentence += 1
            target = rule.limit
            if rule.short_prob > 0 and uniform(draw(rule.key, 2 * start)) < rule.short_prob:
                target = rule.min_tokens + below(draw(rule.key, 2 * start + 1), rule.limit - rule.min_tokens + 1)
            following = sentence + 1
            if min(offsets[following], last) - start > rule.limit:
                end = base + _last_word_start(group, flags, start - base, start - base + rule.limit)
                if not is_sound(group, end - base - 1, start - base + rule.limit):
                    return -1 - number
            else:
                while offsets[following] < last:
                    too_little = (
                        following - sentence < rule.min_sentences or offsets[following] - start < rule.min_tokens
                    )
                    if min(offsets[following + 1], last) - start > (rule.limit if too_little else target):
                        break
                    following += 1
                end = min(offsets[following], last)
            if end - start >= rule.min_tokens:
                _record(cuts[count], part, start - base, end - base, ordinal, sentence)
                count, ordinal = count + 1, ordinal + 1
            start, sentence = end, following - 1
    return count
