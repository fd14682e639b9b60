"""A recipe's way of cutting text into rows."""

from typing import NamedTuple

import numpy as np

from maskloom.errors import OptionError
from maskloom.examples import RowShape
from maskloom.kernels.randomness import root_key
from maskloom.rows.cutting import SentenceRule, cut_across, cut_chunks, cut_sentences
from maskloom.rows.framing import Frame
from maskloom.rows.packing import pack
from maskloom.rows.row_kinds import Chunks, Pairs, Rows, Sentences
from maskloom.tokenizer import Tokenizer


class BlockRows(NamedTuple):
    """Row r of a block is `cuts[row_firsts[r]:row_firsts[r + 1]]`."""

    cuts: np.ndarray
    row_firsts: np.ndarray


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
        self.seed = seed if isinstance(rows, Sentences | Pairs) and rows.short_prob else 0
        self.frame = _frame(rows, tokenizer)
        self.min_tokens = 2 if isinstance(rows, Pairs) else rows.min_tokens if isinstance(rows, Sentences) else 1
        if text:
            self.frame = Frame(*(np.array(part, np.int32) for part in ((), (), (text.end,))))
            seq_len, self.min_tokens = text.limit + 1, max(self.min_tokens, text.min_tokens)
        self.limit = seq_len - self.frame.size
        if self.limit < self.min_tokens:
            raise OptionError(
                f"seq_len={seq_len} is too short: a sequence needs {self.frame.size} special tokens and at least "
                f"{self.min_tokens} of text. Raise seq_len to {self.frame.size + self.min_tokens} or more."
            )
        self.across = isinstance(rows, Chunks) and rows.across_documents
        self.separator = None
        if isinstance(rows, Chunks) and rows.across_documents and rows.add_separator:
            self.separator = np.array([_role_or_eos(tokenizer, "sep", "across_documents=True")], np.uint32)
        self.shape = RowShape(
            seq_len=seq_len,
            max_per_row=int(rows.max_per_row) if rows.pack else 1,
            packed=rows.pack,
            pair_task=rows.task if isinstance(rows, Pairs) else None,
            second_type=tokenizer.template.second_type,
            pad_id=_role_or_eos(tokenizer, "pad", "padding rows"),
        )

    def cut(self, groups: np.ndarray, stretches: np.ndarray, shard: int) -> BlockRows:
        rows = self.rows
        if isinstance(rows, Sentences | Pairs):
            key, min_sentences = root_key(self.seed, f"short/{shard}"), 2 if isinstance(rows, Pairs) else 1
            rule = SentenceRule(self.limit, int(self.min_tokens), min_sentences, float(rows.short_prob), key)
            cuts = cut_sentences(groups, stretches, rule, self.tokenizer.token_flags)
        else:
            shortest = self.limit if isinstance(rows, Chunks) and rows.tail == "drop" else self.min_tokens
            if self.across:  # these rows are full, so there is nothing to pack
                return BlockRows(*cut_across(stretches, self.limit, shortest, self.separator is not None))
            cuts = cut_chunks(stretches, self.limit, shortest)
        if not rows.pack:
            return BlockRows(cuts, np.arange(len(cuts) + 1))
        order, row_firsts = pack(cuts["length"] + self.frame.size, self.shape.seq_len, self.shape.max_per_row)
        return BlockRows(cuts.take(order), row_firsts)


def _frame(rows: Rows, tokenizer: Tokenizer) -> Frame:
    template = tokenizer.template
    parts: tuple[tuple[int, ...], ...] = (template.prefix, (), template.suffix)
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
