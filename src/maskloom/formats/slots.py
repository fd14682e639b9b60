"""BERT's seven features → Examples. TFRecord, HDF5 and JSON Lines all list their targets this way."""

from typing import NamedTuple

import numpy as np

from maskloom.examples import IGNORE, Examples, RowShape
from maskloom.formats.records import RowFault
from maskloom.kernel import inline, kernel


class Slots(NamedTuple):
    """Contiguous int32: [B, L] three times, [B, P] three times, and [B, 1]."""

    input_ids: np.ndarray
    input_mask: np.ndarray
    segment_ids: np.ndarray
    masked_lm_positions: np.ndarray
    masked_lm_ids: np.ndarray
    masked_lm_weights: np.ndarray
    next_sentence_labels: np.ndarray


class _Out(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    bounds: np.ndarray
    second_starts: np.ndarray
    pair_labels: np.ndarray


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
    return dict(zip(Slots._fields, [shape.seq_len] * 3 + [shape.max_predictions] * 3 + [1], strict=True))


def to_examples(slots: Slots, shape: RowShape) -> Examples:
    """What lies on padding, or in a slot of weight 0, is ignored."""
    rows = len(slots.input_ids)
    out = _Out(*(np.empty((rows, width), np.int32) for width in (shape.seq_len, shape.seq_len, 2, 1, 1)))
    row, fault = _convert(slots, shape.pad_id, shape.pair_task is not None, out)
    if fault:
        raise RowFault(row, _PROBLEMS[fault])
    return Examples(shape=shape, origins=np.full((rows, 2), -1, np.int64), **out._asdict())


@inline
def _sum(values: np.ndarray) -> int:
    total = 0
    for place in range(len(values)):
        total += values[place] & 1
    return total


@inline
def _steps_at(values: np.ndarray, edge: int, before: int) -> bool:
    """Whether `values` is `before` up to `edge`, and the other of 0 and 1 from there."""
    wrong = np.int32(0)
    for place in range(len(values)):
        wrong |= values[place] ^ np.int32(before ^ (place >= edge))
    return wrong == 0


@inline
def _convert_row(slots: Slots, row: int, pad_id: int, pairs: bool, out: _Out) -> int:
    length = _sum(slots.input_mask[row])
    second_start = length - _sum(slots.segment_ids[row, :length])
    if not _steps_at(slots.input_mask[row], length, 1):
        return _MASK
    if not _steps_at(slots.segment_ids[row, :length], second_start, 0):
        return _SEGMENTS
    ids, inputs, labels, signs = slots.input_ids[row], out.inputs[row], out.labels[row], np.int32(0)
    for place in range(len(ids)):
        token = ids[place]
        token = token if place < length else np.int32(pad_id)
        inputs[place], labels[place] = token, IGNORE
        signs |= token
    for slot in range(slots.masked_lm_ids.shape[1]):
        weight, place = slots.masked_lm_weights[row, slot], slots.masked_lm_positions[row, slot]
        if weight == 0:
            continue
        target = slots.masked_lm_ids[row, slot]
        if weight != 1 or not 0 <= place < length:
            return _WEIGHT if weight != 1 else _OUTSIDE
        if labels[place] != IGNORE and labels[place] != target:
            return _TWICE
        labels[place] = target
        signs |= target
    label = slots.next_sentence_labels[row, 0]
    out.bounds[row, 0], out.bounds[row, 1], out.second_starts[row, 0] = 0, length, second_start
    out.pair_labels[row, 0] = label if pairs and length and label >= 0 else IGNORE
    return _NEGATIVE if signs < 0 else _PAIR if label > 1 else _FINE


@kernel
def _convert(slots: Slots, pad_id: int, pairs: bool, out: _Out) -> tuple[int, int]:
    for row in range(len(out.inputs)):
        fault = _convert_row(slots, row, pad_id, pairs, out)
        if fault != _FINE:
            return row, fault
    return 0, _FINE
