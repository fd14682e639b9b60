"""From positions to labelled rows: select them, read them, label them and, with `check=True`, test them."""

import numpy as np

from maskloom.batch import IGNORE, Examples
from maskloom.errors import DataError, OptionError
from maskloom.objectives.masking.mlm import MLM, warn_if_unframed
from maskloom.recipe import Recipe
from maskloom.rows.misfits import misfits
from maskloom.stream.readers import DocumentReader, Selection, Source
from maskloom.stream.stream import Stream

COVERAGE_TOKENS = 1 << 18


class RowMaker:
    """Labelled rows at any positions. Safe on any thread."""

    def __init__(self, stream: Stream, recipe: Recipe) -> None:
        self.stream, self.reader = stream, stream.reader
        tokenizer = self.reader.tokenizer
        if recipe.check and tokenizer is None:
            raise OptionError("check=True tests ids against the vocabulary. Give it with ml.open(path, tokenizer=...).")
        self._check, self.shape, self.is_slow = recipe.check, self.reader.shape, False
        self.word_coverage: float | None = None
        self._labeller = None if recipe.objective is None else recipe.objective.labeller(tokenizer, self.reader.shape)
        if isinstance(recipe.objective, MLM) and tokenizer and recipe.rows and getattr(recipe.rows, "frame", True):
            warn_if_unframed(tokenizer)
        self.misfits: list[tuple[str, str]] = []
        """For the Loader to refuse. Rows can still be looked at."""
        if isinstance(self.reader, DocumentReader):
            parts = dict(zip(self.reader.names, self.reader.corpora, strict=True))
            used = {name: parts[name] for name, account in stream.accounts.items() if account.used}
            self.misfits += misfits(used, bool(self._labeller and self._labeller.uses_words))
        if self._labeller is not None:
            self.shape, self.is_slow = self._labeller.shape, self._labeller.is_slow
            if tokenizer is not None and (recipe.rows is None or recipe.rows.ends != "fixed"):
                self._labeller.learn_ends(tokenizer)
            sample = self.first_positions(COVERAGE_TOKENS)
            self.word_coverage = self._labeller.word_coverage(lambda: self.reader.read(stream.select(sample)))

    def first_positions(self, places: int) -> np.ndarray:
        """The first positions of an epoch or stage, for about `places` tokens. A fair sample if it is shuffled."""
        count = max(8, places // self.shape.seq_len)
        return self.stream.start + np.arange(min(count, self.stream.num_rows or count))

    def at(self, positions: np.ndarray) -> Examples:
        """The labelled rows at `positions`, which must ascend."""
        return self.make(self.stream.select(positions))

    def sources(self, positions: np.ndarray) -> list[list[Source]]:
        return self.reader.sources(self.stream.select(positions))

    def make(self, selection: Selection, user_ids: bool = False, wide: bool = False) -> Examples:
        if self._labeller is None:
            examples = self.reader.read(selection)
        else:
            selection = self.reader.fetched(selection)
            examples, framing = self.reader.start_reading(selection, wide and not self.shape.target_len)
            examples.shape = self.shape
            if not self._labeller.label(examples, framing, selection.keys, selection.positions - self.stream.start):
                self.reader.read(selection)  # raises, naming the row
        if self._check:
            found = find_fault(examples, self.reader.tokenizer.vocab_size if self.reader.tokenizer else None)
            if found:
                raise DataError(
                    f"{self.reader.name_row(selection, found[0])}: {found[1]}. "
                    "Check that the tokenizer is the data's own, and run `maskloom verify` on the data."
                )
        if user_ids:
            self.reader.use_user_ids(examples, selection)
        return examples


def find_fault(examples: Examples, vocab_size: int | None) -> tuple[int, str] | None:
    """A row that would make a model fail later, and what is wrong with it. None if all rows are valid."""
    shape, rows = examples.shape, len(examples)
    if examples.inputs.shape != (rows, shape.seq_len) or examples.labels.shape != (
        rows,
        shape.target_len or shape.seq_len,
    ):
        return 0, f"rows are {examples.inputs.shape[1]} wide, not {shape.seq_len}"
    targets, limit = examples.labels != IGNORE, vocab_size or 2**31 - 1
    vocabulary = f"outside the vocabulary of {vocab_size:,}" if vocab_size else "out of range"
    for kind, ids, counted in (("token", examples.inputs, True), ("target", examples.labels, targets)):
        wrong = counted & ((ids < 0) | (ids >= limit))
        if wrong.any():
            row, place = np.argwhere(wrong)[0]
            return int(row), f"the {kind} id {ids[row, place]} at place {place} is {vocabulary}"
    padding = False if shape.target_len else np.arange(shape.seq_len) >= examples.lengths[:, None]
    faults = {
        "its sequences don't lie within it": (np.diff(examples.bounds) < 0) | (examples.bounds[:, 1:] > shape.seq_len),
        "it has a target on padding": targets & padding,
        f"it has more than {shape.max_predictions} targets": targets.sum(axis=1, keepdims=True) > shape.max_predictions,
        "its pair label is neither 0 nor 1": ~np.isin(examples.pair_labels, (0, 1, IGNORE)),
    }
    return next(((int(np.argwhere(wrong)[0, 0]), fault) for fault, wrong in faults.items() if wrong.any()), None)
