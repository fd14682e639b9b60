"""Cutting a block into cuts: runs of one document's tokens that stay together in a row."""

from typing import NamedTuple

import numpy as np

from maskloom.corpus.checksums import SUM_BYTES
from maskloom.corpus.shard import BlockText
from maskloom.kernels.jit import Record, address_of, inline, kernel
from maskloom.kernels.randomness import below, draw, uniform
from maskloom.kernels.words import continues
from maskloom.rows.checking import matches_sum

CUT = np.dtype(
    [
        ("start", "i4"),  # within the block
        ("length", "i4"),
        ("document", "i4"),  # among the block's documents, or SEPARATOR
        ("ordinal", "i4"),  # how many cuts of the document come before it
        ("sentence", "i4"),  # the block's sentence that it starts in; 0 for chunks
        ("room", "i4"),  # tokens from its start to the document's end
    ]
)
SEPARATOR = -1


class DamagedTokens(Exception):
    """Tokens that decide a cut do not match their sums. Whoever knows the shard reports it."""


class SentenceRule(NamedTuple):
    limit: int
    min_tokens: int
    min_sentences: int
    """A short sequence still takes this many, where they fit the limit."""
    short_prob: float
    key: int


def cut_chunks(text: BlockText, limit: int, drop_tail: bool) -> np.ndarray:
    """Each document in cuts of `limit` tokens."""
    cuts = np.empty(len(text.tokens) // limit + len(text.firsts), CUT)
    return cuts[: _cut_chunks(text, limit, limit if drop_tail else 1, cuts)]


def cut_across(text: BlockText, limit: int, drop_tail: bool, separate: bool) -> tuple[np.ndarray, np.ndarray]:
    """The block as one text in rows of `limit` tokens: the cuts, and each row's first cut with a closing entry."""
    most_rows = (len(text.tokens) + len(text.firsts)) // limit + 1
    cuts, row_firsts = np.empty(most_rows + 2 * len(text.firsts), CUT), np.zeros(most_rows + 1, np.int32)
    rows = _cut_across(text, limit, drop_tail, separate, cuts, row_firsts)
    return cuts[: row_firsts[rows]], row_firsts[: rows + 1]


def cut_sentences(text: BlockText, rule: SentenceRule, flags: np.ndarray) -> np.ndarray:
    """Each document in cuts of whole sentences."""
    # Any two successive cuts of one sentence hold more than the limit together.
    cuts = np.empty(len(text.offsets) + 2 * len(text.tokens) // rule.limit, CUT)
    if (count := _cut_sentences(text, rule, flags, cuts)) < 0:
        raise DamagedTokens
    return cuts[:count]


@inline
def _record(cut: Record, start: int, end: int, document: int, ordinal: int, sentence: int, room: int) -> None:
    cut["start"], cut["length"], cut["document"] = start, end - start, document
    cut["ordinal"], cut["sentence"], cut["room"] = ordinal, sentence, room


@kernel
def _cut_chunks(text: BlockText, limit: int, min_tokens: int, cuts: np.ndarray) -> int:
    count = 0
    for document in range(len(text.firsts)):
        first = text.offsets[text.firsts[document]] - text.offsets[0]
        end = text.offsets[text.ends[document]] - text.offsets[0]
        for start in range(first, end - min_tokens + 1, limit):
            _record(cuts[count], start, min(start + limit, end), document, (start - first) // limit, 0, end - start)
            count += 1
    return count


@kernel
def _cut_across(
    text: BlockText, limit: int, drop_tail: bool, separate: bool, cuts: np.ndarray, row_firsts: np.ndarray
) -> int:
    count, rows, filled = 0, 0, 0
    for document in range(len(text.firsts)):
        start = text.offsets[text.firsts[document]] - text.offsets[0]
        end = text.offsets[text.ends[document]] - text.offsets[0]
        ordinal, separated = 0, count == 0 or not separate
        while start < end:
            if separated:
                _record(cuts[count], start, min(start + limit - filled, end), document, ordinal, 0, end - start)
                start += cuts[count]["length"]
                ordinal += 1
            else:
                _record(cuts[count], 0, 1, SEPARATOR, 0, 0, 0)
                separated = True
            filled += cuts[count]["length"]
            count += 1
            if filled == limit:
                rows, filled = rows + 1, 0
                row_firsts[rows] = count
    if filled and not drop_tail:
        rows += 1
        row_firsts[rows] = count
    return rows


@inline
def starts_word(flags: np.ndarray, before: int, token: int) -> bool:
    # Ids outside the vocabulary are reported when their row is made.
    return max(before, token) >= len(flags) or not continues(flags, before, token)


@inline
def _last_word_start(tokens: np.ndarray, flags: np.ndarray, start: int, end: int) -> int:
    for place in range(end, start, -1):
        if starts_word(flags, tokens[place - 1], tokens[place]):
            return place
    return end


@inline
def _is_sound(text: BlockText, first: int, last: int) -> bool:
    """Whether the tokens from `first` to `last`, both included, match their sums."""
    start, end = (
        address_of(text.tokens) + first * text.tokens.itemsize,
        address_of(text.tokens) + last * text.tokens.itemsize,
    )
    sound = True
    for address in range(start & -SUM_BYTES, end + 1, SUM_BYTES):
        sound &= matches_sum(text.sums, address)
    return sound


@kernel
def _cut_sentences(text: BlockText, rule: SentenceRule, flags: np.ndarray, cuts: np.ndarray) -> int:
    offsets, base, count = text.offsets, text.offsets[0], 0
    for document in range(len(text.firsts)):
        sentence, last_sentence = text.firsts[document], text.ends[document]
        start, document_end, ordinal = offsets[sentence], offsets[last_sentence], 0
        while start < document_end:
            while offsets[sentence + 1] <= start:
                sentence += 1
            target = rule.limit
            if rule.short_prob > 0 and uniform(draw(rule.key, 2 * start)) < rule.short_prob:
                target = rule.min_tokens + below(draw(rule.key, 2 * start + 1), rule.limit - rule.min_tokens + 1)
            following = sentence + 1
            if offsets[following] - start > rule.limit:
                end = base + _last_word_start(text.tokens, flags, start - base, start - base + rule.limit)
                if text.sums and not _is_sound(text, end - base - 1, start - base + rule.limit):
                    return -1
            else:
                while following < last_sentence:
                    too_little = (
                        following - sentence < rule.min_sentences or offsets[following] - start < rule.min_tokens
                    )
                    if offsets[following + 1] - start > (rule.limit if too_little else target):
                        break
                    following += 1
                end = offsets[following]
            if end - start >= rule.min_tokens:
                _record(cuts[count], start - base, end - base, document, ordinal, sentence, document_end - start)
                count, ordinal = count + 1, ordinal + 1
            start, sentence = end, following - 1
    return count
