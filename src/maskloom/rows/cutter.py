"""A recipe's way of cutting text into rows."""

import math
from dataclasses import replace
from typing import NamedTuple

import numpy as np

from maskloom.batch import RowShape
from maskloom.errors import OptionError
from maskloom.kernels.randomness import root_key
from maskloom.rows.cutting import SEPARATOR, CutRule, cut_across, cut_chunks, cut_sentences
from maskloom.rows.framing import Frame
from maskloom.rows.packing import pack
from maskloom.rows.row_kinds import MOST_PER_ROW, Chunks, Pairs, Rows, Sentences
from maskloom.tokenizer import Tokenizer

_LEAST_PER_ROW = 32


class BlockRows(NamedTuple):
    """Row r of a block is `cuts[row_firsts[r]:row_firsts[r + 1]]`."""

    cuts: np.ndarray
    row_firsts: np.ndarray
    stored_ends: int = 0
    """How many of the end tokens that the rows add stand for one that the document had itself."""


class RowText(NamedTuple):
    """Limits on a row's text, for an objective such as SpanCorruption whose inputs are shorter than that text."""

    limit: int
    min_tokens: int
    end: int
    """The one special token, which follows the text."""


class Cutter:
    """Cuts blocks into rows, the same way in every epoch. With `text`, its shape is not that of the model's inputs."""

    def __init__(self, rows: Rows, tokenizer: Tokenizer, seq_len: int, seed: int, text: RowText | None = None) -> None:
        self.rows, self.tokenizer = rows, tokenizer
        self.length: int | str = f"{text.limit} tokens of text" if text else seq_len
        """The length, as cached counts and saved states record it."""
        short_prob = float(rows.short_prob) if isinstance(rows, Sentences | Pairs) else 0.0
        self.seed = seed if short_prob else 0
        self.frame = _frame(rows, tokenizer)
        min_sentences = 2 if isinstance(rows, Pairs) else 1
        min_tokens = int(rows.min_tokens) if isinstance(rows, Sentences) else min_sentences
        if text:
            self.frame = Frame(*(np.array(part, np.int32) for part in ((), (), (text.end,))))
            seq_len, min_tokens = text.limit + 1, max(min_tokens, text.min_tokens)
        self.across = isinstance(rows, Chunks) and rows.across_documents
        self.separator = _separator(rows, tokenizer)
        self._ends_documents = rows.ends == "document" and self.separator is not None
        specials = self.frame.size + self._ends_documents
        if seq_len < specials + min_tokens:
            raise OptionError(
                f"seq_len={seq_len} is too short: a sequence needs {specials} special tokens and at least "
                f"{min_tokens} of text. Raise seq_len to {specials + min_tokens} or more."
            )
        self.limit = seq_len - (self.frame.size if isinstance(rows, Chunks) else specials)
        """The most text in a sequence. Chunks make room for an end token only where a document ends."""
        drops_tails = isinstance(rows, Chunks) and rows.tail == "drop"
        ends_are_targets = self._ends_documents and not drops_tails  # or else every row is to be full
        shortest = self.limit if drops_tails else min_tokens
        self._rule = CutRule(self.limit, shortest, ends_are_targets, min_sentences, short_prob)
        self._openings, self._closings = self._added_at_edges()
        self.may_repeat_edges = bool(self._openings or self._closings)
        self.shape = RowShape(
            seq_len=seq_len,
            max_per_row=int(rows.max_per_row or 1) if rows.pack else 1,
            packed=rows.pack,
            pair_task=rows.task if isinstance(rows, Pairs) else None,
            second_type=tokenizer.template.second_type,
            pad_id=_role_or_eos(tokenizer, "pad", "padding rows"),
        )

    def _added_at_edges(self) -> tuple[list[int], list[int]]:
        """The tokens that a document would repeat if it started with them, and if it ended in them."""
        separator = [] if self.separator is None else self.separator.tolist()
        if self.rows.ends == "fixed":
            return [], []
        if self.across:
            return separator, separator
        return [*separator, *self.frame.prefix[-1:].tolist()], separator or self.frame.suffix[:1].tolist()

    def key(self, with_edges: bool) -> Rows:
        """The rows, as saved counts name them. `ends` is left out where it changes no cut."""
        return self.rows if with_edges or self.rows.ends == "document" else replace(self.rows, ends=None)

    def cut(self, groups: np.ndarray, slices: np.ndarray, shard: int, edges: np.ndarray | None) -> BlockRows:
        """`edges` has each slice's first and last token, if documents may hold special tokens there."""
        closes = slices["end"] == slices["document_end"]
        is_ended = np.zeros(len(slices), bool)
        if edges is not None:
            # Such tokens are taken off, so that all documents get theirs in one way.
            is_ended, slices = closes & np.isin(edges[:, 1], self._closings), slices.copy()
            slices["end"] -= is_ended
            slices["start"] += np.isin(edges[:, 0], self._openings) & (slices["start"] < slices["end"])
        ended = slices["document"][is_ended]
        if self.across:  # these rows are full, so there is nothing to pack
            cuts, row_firsts = self._cut_across(slices, closes, is_ended)
        elif isinstance(self.rows, Chunks):
            cuts, row_firsts = self._into_rows(cut_chunks(slices, self._rule, closes), ended)
        else:
            rule = self._rule._replace(key=root_key(self.seed, f"short/{shard}"))
            cuts, row_firsts = self._into_rows(cut_sentences(groups, slices, rule, self.tokenizer.token_flags), ended)
        stored_ends = np.count_nonzero(_is_last(cuts, ended) & (cuts["room"] > cuts["length"])) if len(ended) else 0
        return BlockRows(cuts, row_firsts, int(stored_ends))

    def _cut_across(
        self, slices: np.ndarray, closes: np.ndarray, is_ended: np.ndarray
    ) -> tuple[np.ndarray, np.ndarray]:
        separated = (slices["start"] < slices["end"]) & (self.separator is not None)
        if self._rule.ends_are_targets:
            separated &= closes
        elif not self._ends_documents:
            last = np.flatnonzero(separated)[-1:]
            separated[last] = is_ended[last]
        return cut_across(slices, self._rule, separated)

    def _into_rows(self, cuts: np.ndarray, ended: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """Give each sequence a row, or pack them, and put a separator after the cuts that end a document."""
        gets_end = _is_last(cuts, ended) if self._rule.ends_are_targets else np.zeros(len(cuts), bool)
        row_firsts = np.arange(len(cuts) + 1)
        if self.rows.pack:
            sizes = cuts["length"] + self.frame.size + gets_end
            order, row_firsts = pack(sizes, self.shape.seq_len, self.shape.max_per_row)
            cuts, gets_end = cuts.take(order), gets_end[order]
        if not gets_end.any():
            return cuts, row_firsts
        separators, places = cuts[gets_end], np.flatnonzero(gets_end) + 1
        separators[["document", "start", "length", "room"]] = SEPARATOR, 0, 1, 0
        return np.insert(cuts, places, separators), row_firsts + np.searchsorted(places, row_firsts, "right")


def fitted_rows(rows: Rows, tokenizer: Tokenizer, seq_len: int, document_tokens: float) -> Rows:
    """`rows` with a `max_per_row` that lets documents of this mean length fill a row, unless they have one.

    A row that the limit closes wastes less than seq_len / limit places for each sequence. So 20 times the documents
    that fit in a row keeps that under 5% of the text, however their lengths vary. A higher limit only costs time.
    """
    if rows.max_per_row is not None:
        return rows
    enough = 2 ** math.ceil(math.log2(20 * seq_len / document_tokens))
    most = seq_len // (_frame(rows, tokenizer).size + 1)
    return replace(rows, max_per_row=max(_LEAST_PER_ROW, min(enough, most, MOST_PER_ROW) if rows.pack else 0))


def _is_last(cuts: np.ndarray, ended: np.ndarray) -> np.ndarray:
    """Which cuts hold the end of their document's text. The `ended` documents have one more token after that."""
    return cuts["room"] - cuts["length"] == np.isin(cuts["document"], ended)


def end_of_text(tokenizer: Tokenizer) -> int | None:
    return tokenizer.sep_id if tokenizer.eos_id is None else tokenizer.eos_id


def _separator(rows: Rows, tokenizer: Tokenizer) -> np.ndarray | None:
    """uint32 [1]: the token that rows put after a document, if they put one."""
    if isinstance(rows, Chunks) and not rows.add_separator:
        return None
    if rows.ends == "document":
        end = end_of_text(tokenizer)
        return np.array([tokenizer.require("eos", 'ends="document"') if end is None else end], np.uint32)
    if isinstance(rows, Chunks) and rows.across_documents:
        return np.array([_role_or_eos(tokenizer, "sep", "across_documents=True")], np.uint32)
    return None


def _frame(rows: Rows, tokenizer: Tokenizer) -> Frame:
    template = tokenizer.template
    parts: tuple[tuple[int, ...], ...] = (template.prefix, (), () if rows.ends == "document" else template.suffix)
    if isinstance(rows, Chunks) and not rows.frame:
        parts = ((), (), ())
    elif isinstance(rows, Pairs):
        parts = (template.pair_prefix, template.pair_middle, template.pair_suffix)
        if not template.pair_middle:
            raise OptionError(
                "Pairs needs a special token between A and B, and this tokenizer's template has none. "
                "Give one with ml.Tokenizer(source, cls=..., sep=...)."
            )
    return Frame(*(np.array(part, np.int32) for part in parts))


def _role_or_eos(tokenizer: Tokenizer, role: str, purpose: str) -> int:
    if getattr(tokenizer, f"{role}_id") is None and tokenizer.eos_id is not None:
        return tokenizer.eos_id
    return tokenizer.require(role, purpose)
