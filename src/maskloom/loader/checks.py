"""`check=True`: proving of each batch what a model would otherwise fail on far from the cause."""

import numpy as np

from maskloom.errors import DataError, OptionError
from maskloom.examples import IGNORE, Examples
from maskloom.loader.stream import Selection, Stream


def check_can_check(stream: Stream) -> None:
    if stream.tokenizer is None:
        raise OptionError("check=True tests ids against the vocabulary. Give it with ml.open(path, tokenizer=...).")


def find_fault(examples: Examples, vocab_size: int | None) -> tuple[int, str] | None:
    """A row that is wrong, and how."""
    shape, rows = examples.shape, len(examples)
    if examples.inputs.shape != (rows, shape.seq_len) or examples.labels.shape != (rows, shape.seq_len):
        return 0, f"rows are {examples.inputs.shape[1]} wide, not {shape.seq_len}"
    targets, limit = examples.labels != IGNORE, vocab_size or 2**31 - 1
    vocabulary = f"outside the vocabulary of {vocab_size:,}" if vocab_size else "out of range"
    for kind, ids, counted in (("token", examples.inputs, True), ("target", examples.labels, targets)):
        if (wrong := counted & ((ids < 0) | (ids >= limit))).any():
            row, place = np.argwhere(wrong)[0]
            return int(row), f"the {kind} id {ids[row, place]} at place {place} is {vocabulary}"
    faults = {
        "its sequences don't lie within it": (np.diff(examples.bounds) < 0) | (examples.bounds[:, 1:] > shape.seq_len),
        "it has a target on padding": targets & (np.arange(shape.seq_len) >= examples.lengths[:, None]),
        f"it has more than {shape.max_predictions} targets": targets.sum(axis=1, keepdims=True) > shape.max_predictions,
        "its pair label is neither 0 nor 1": ~np.isin(examples.pair_labels, (0, 1, IGNORE)),
    }
    return next(((int(np.argwhere(wrong)[0, 0]), fault) for fault, wrong in faults.items() if wrong.any()), None)


def check_examples(examples: Examples, selection: Selection, stream: Stream) -> None:
    if found := find_fault(examples, stream.tokenizer.vocab_size if stream.tokenizer else None):
        row, fault = found
        sources = stream.sources(selection.take(slice(row, row + 1)))[0]
        where = f" ({sources[0].file}:{sources[0].line})" if sources and sources[0].file else ""
        raise DataError(
            f"the row at position {selection.positions[row]}{where}: {fault}. "
            "Check that the tokenizer is the data's own, and run `maskloom verify` on the data."
        )
