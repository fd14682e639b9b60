"""BERT's seven features ↔ Examples. TFRecord, HDF5 and JSON Lines all list their targets this way."""

from typing import Any, NamedTuple

import numpy as np

from maskloom.batch import IGNORE, Examples, RowShape
from maskloom.formats.records import RowFault, refuse
from maskloom.kernels.buffers import aligned_empty
from maskloom.kernels.jit import inline, kernel
from maskloom.layouts import Bert


class Out(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    bounds: np.ndarray
    second_starts: np.ndarray
    pair_labels: np.ndarray
    pad_id: int
    pairs: bool

    @classmethod
    def of(cls, shape: RowShape, rows: int) -> "Out":
        inputs, labels, bounds, second_starts, pair_labels = (
            aligned_empty((rows, width), np.int32) for width in (shape.seq_len, shape.seq_len, 2, 1, 1)
        )
        return cls(inputs, labels, bounds, second_starts, pair_labels, shape.pad_id, shape.pair_task is not None)

    def examples(self, shape: RowShape, row: int, fault: int) -> Examples:
        """The Examples, or a RowFault. `fault` is what `convert_row` returned for `row`, the last that it converted."""
        if fault:
            raise RowFault(row, _PROBLEMS[fault])
        arrays: dict[str, Any] = dict(zip(self._fields[:5], self, strict=False))
        return Examples(shape=shape, origins=np.full((len(self.inputs), 2), -1, np.int64), **arrays)


_FINE, _MASK, _SEGMENTS, _NEGATIVE, _WEIGHT, _OUTSIDE, _TWICE, _PAIR = range(8)
_PROBLEMS = {
    _MASK: "its input mask is not 1s and then 0s",
    _SEGMENTS: "its segment ids are not 0s and then 1s",
    _NEGATIVE: "it has a negative id",
    _WEIGHT: "it has a target whose weight is neither 0 nor 1",
    _OUTSIDE: "it has a target whose position is outside its tokens",
    _TWICE: "it has two targets at one position",
    _PAIR: "its next-sentence label is neither 0 nor 1",
}


def widths(shape: RowShape) -> dict[str, int]:
    """The features are the columns of one int32 matrix, in this order."""
    tokens = dict.fromkeys(("input_ids", "input_mask", "segment_ids"), shape.seq_len)
    targets = dict.fromkeys(("masked_lm_positions", "masked_lm_ids", "masked_lm_weights"), shape.max_predictions)
    return tokens | targets | {"next_sentence_labels": 1}


def from_examples(examples: Examples) -> dict[str, np.ndarray]:
    if examples.shape.pair_task:
        problem = "it is a pair with no label, and this format would give it one. Use jsonl."
        refuse(examples.pair_labels == IGNORE, problem)
    return Bert().arrays(examples, len(examples))


def split(values: np.ndarray, widths: dict[str, int]) -> dict[str, np.ndarray]:
    """Views of a matrix's columns, by name."""
    return dict(zip(widths, np.split(values, np.cumsum(list(widths.values()))[:-1], axis=1), strict=True))


def zeros(shape: RowShape, rows: int) -> tuple[np.ndarray, dict[str, np.ndarray]]:
    """A matrix for `to_examples`, and views of its columns."""
    values = np.zeros((rows, sum(widths(shape).values())), np.int32)
    return values, split(values, widths(shape))


def to_examples(values: np.ndarray, shape: RowShape) -> Examples:
    out = Out.of(shape, len(values))
    return out.examples(shape, *_convert(values, out))


@inline
def _step(values: np.ndarray, before: int) -> int:
    """Where `values` turns from `before` to the other of 0 and 1, or -1 if it does anything else."""
    ones = bits = turns = np.int32(0)
    for place in range(len(values)):
        ones, bits = np.int32(ones + values[place]), np.int32(bits | values[place])
    edge = int(ones) if before else len(values) - int(ones)
    if bits >> 1:
        return -1
    for place in range(edge):
        turns = np.int32(turns | values[place] ^ np.int32(before))
    return -1 if turns else edge


@inline
def convert_row(values: np.ndarray, out: Out, row: int) -> int:
    """One row of the matrix; returns its fault, or 0. What lies on padding, or in a slot of weight 0, is ignored."""
    inputs, labels, seq_len = out.inputs[row], out.labels[row], out.inputs.shape[1]
    length = _step(values[seq_len : 2 * seq_len], 1)
    second_start = _step(values[2 * seq_len : 2 * seq_len + length], 0)
    if length < 0 or second_start < 0:
        return _MASK if length < 0 else _SEGMENTS
    signs = np.int32(0)
    for place in range(seq_len):
        token = values[place]
        token = token if np.int32(place) < np.int32(length) else np.int32(out.pad_id)
        inputs[place], labels[place] = token, IGNORE
        signs = np.int32(signs | token)
    places, slots = values[3 * seq_len :], (len(values) - 3 * seq_len) // 3
    targets, weights = places[slots:], places[2 * slots :]
    for slot in range(slots):
        weight, place, target = weights[slot], places[slot], targets[slot]
        if weight == 0:
            continue
        if weight != 1 or not 0 <= place < length:
            return _WEIGHT if weight != 1 else _OUTSIDE
        if labels[place] != IGNORE and labels[place] != target:
            return _TWICE
        labels[place] = target
        signs = np.int32(signs | target)
    label = values[-1]
    out.bounds[row, 0], out.bounds[row, 1], out.second_starts[row, 0] = 0, length, second_start
    out.pair_labels[row, 0] = label if out.pairs and length and label >= 0 else IGNORE
    if signs < 0:
        return _NEGATIVE
    return _PAIR if label > 1 else _FINE


@kernel
def _convert(values: np.ndarray, out: Out) -> tuple[int, int]:
    for row in range(len(values)):
        fault = convert_row(values[row], out, row)
        if fault != _FINE:
            return row, fault
    return 0, _FINE
