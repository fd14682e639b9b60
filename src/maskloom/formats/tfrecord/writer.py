"""BERT's pretraining records, each file with a `.index` beside it."""

from collections.abc import Iterator
from pathlib import Path

import numpy as np
from numba import int64

from maskloom.batch import Examples, RowShape
from maskloom.formats import bert_features
from maskloom.formats.records import Writer
from maskloom.formats.tfrecord.crc import masked_crc
from maskloom.formats.tfrecord.example import FLOATS, INTEGERS, SIZED
from maskloom.formats.tfrecord.offsets import FOOTER, HEADER
from maskloom.formats.tfrecord.parsing import FIRST, SECOND, Schema
from maskloom.kernels.jit import inline, kernel

_WEIGHTS = list(bert_features.widths(RowShape(seq_len=0))).index("masked_lm_weights")
_MOST_AROUND_A_FEATURE = 64
"""The most bytes that a feature takes besides its values: its name, and five tags with their sizes."""


class TFRecordWriter(Writer[tuple[np.ndarray, np.ndarray]]):
    format = "tfrecord"
    file_name = "part-{:05}.tfrecord"

    def encode(self, examples: Examples) -> tuple[np.ndarray, np.ndarray]:
        arrays = bert_features.from_examples(examples)
        arrays["masked_lm_weights"] = arrays["masked_lm_weights"].view(np.int32)
        widths = bert_features.widths(self.shape)
        values = np.concatenate([arrays[name] for name in widths], axis=1, dtype=np.int32)
        most = 5 * values.shape[1] + (len(widths) + 1) * _MOST_AROUND_A_FEATURE
        data, sizes = np.empty(len(values) * most, np.uint8), np.empty(len(values), np.int64)
        start = _encode(values.view(np.uint32), Schema.of(widths), data, sizes)
        return data[start:], sizes

    def write(self, path: Path, rows: int, batches: Iterator[tuple[np.ndarray, np.ndarray]]) -> None:
        with open(path, "wb") as file, open(path.with_suffix(".index"), "wb") as index:
            for data, sizes in batches:
                lines = np.stack([file.tell() + np.cumsum(sizes) - sizes, sizes], axis=1)
                index.write(b"%d %d\n" * len(sizes) % tuple(lines.ravel().tolist()))
                file.write(data.data)


# A size comes before what it measures, so everything is written backwards: each helper returns the new start.


@inline
def _put_varint(data: np.ndarray, at: int, value: int) -> int:
    size = 1 + (value >= 1 << 7) + (value >= 1 << 14) + (value >= 1 << 21) + (value >= 1 << 28)
    for byte in range(size - 1):
        data[at - size + byte] = value >> 7 * byte & 127 | 128
    data[at - 1] = value >> 7 * (size - 1)
    return at - size


@inline
def _put_fixed(data: np.ndarray, at: int, value: int, size: int) -> int:
    for byte in range(size):
        data[at - size + byte] = value >> 8 * byte & 255
    return at - size


@inline
def _wrap(data: np.ndarray, at: int, end: int, tag: int) -> int:
    """Make `data[at:end]` the content of a field."""
    return _put_fixed(data, _put_varint(data, at, end - at), tag, 1)


@kernel
def _encode(values: np.ndarray, schema: Schema, data: np.ndarray, sizes: np.ndarray) -> int:
    at = len(data)
    for row in range(len(values) - 1, -1, -1):
        at = body_end = at - FOOTER
        for feature in range(len(schema.starts) - 2, -1, -1):
            end, floats = at, feature == _WEIGHTS
            for column in range(schema.starts[feature + 1] - 1, schema.starts[feature] - 1, -1):
                value = int64(values[row, column])
                at = _put_fixed(data, at, value, 4) if floats else _put_varint(data, at, value)
            for tag in (FIRST, (FLOATS if floats else INTEGERS) << 3 | SIZED, SECOND):
                at = _wrap(data, at, end, tag)
            name_end = at
            for letter in range(schema.name_starts[feature + 1] - 1, schema.name_starts[feature] - 1, -1):
                at = _put_fixed(data, at, int64(schema.names[letter]), 1)
            at = _wrap(data, _wrap(data, at, name_end, FIRST), end, FIRST)
        at = _wrap(data, at, body_end, FIRST)
        _put_fixed(data, body_end + FOOTER, masked_crc(data, at, body_end), 4)
        _put_fixed(data, at - 4, body_end - at, 8)
        _put_fixed(data, at, masked_crc(data, at - HEADER, at - 4), 4)
        at -= HEADER
        sizes[row] = body_end + FOOTER - at
    return at
