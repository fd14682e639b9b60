"""`tf.train.Example`, one at a time and in Python: for finding widths, showing a record and explaining a fault.

An Example's field 1 holds entries (1) of a name (1) and a feature (2). A feature holds a list of bytes (1), floats (2)
or integers (3), whose values (1) come one to a field, or packed together in one.
"""

from collections.abc import Iterator

import numpy as np

VARINT, FIXED64, SIZED, FIXED32 = 0, 1, 2, 5
"""Protocol Buffers' wire types."""
BYTES, FLOATS, INTEGERS = 1, 2, 3

Features = dict[str, np.ndarray | list[bytes]]


def parse_example(data: bytes) -> Features:
    """Name → an int64 array, a float32 array or a list of bytes. Anything but an Example is a ValueError."""
    features = {}
    for entry in (entry for part in _messages(data, 1) for entry in _messages(part, 1)):
        name = [b"", *_messages(entry, 1)][-1].decode(errors="replace")
        features[name] = _values([b"", *_messages(entry, 2)][-1])
    return features


def _values(feature: bytes) -> np.ndarray | list[bytes]:
    kind = INTEGERS
    parts: list[bytes] = []
    for number, wire, body in _fields(feature):
        if wire == SIZED and number in (BYTES, FLOATS, INTEGERS):
            if number != kind:
                kind, parts = number, []
            wires = (SIZED, {BYTES: SIZED, FLOATS: FIXED32, INTEGERS: VARINT}[kind])
            parts += [part for number, wire, part in _fields(body) if number == 1 and wire in wires]
    if kind == BYTES:
        return parts
    if kind == FLOATS:
        return np.frombuffer(b"".join(parts), "<f4").copy()
    values = []
    for part in parts:
        at = 0
        while at < len(part):
            value, at = _varint(part, at)
            values.append(value)
    return np.array(values, np.uint64).view(np.int64)


def _messages(data: bytes, wanted: int) -> list[bytes]:
    return [body for number, wire, body in _fields(data) if (number, wire) == (wanted, SIZED)]


def _fields(data: bytes) -> Iterator[tuple[int, int, bytes]]:
    end = 0
    while end < len(data):
        tag, start = _varint(data, end)
        wire = tag & 7
        if wire == VARINT:
            end = _varint(data, start)[1]
        elif wire == SIZED:
            size, start = _varint(data, start)
            end = start + size
        else:
            end = start + {FIXED64: 8, FIXED32: 4}.get(wire, len(data) + 1)
        if end > len(data) or tag < 8:
            raise ValueError("a field is malformed")
        yield tag >> 3, wire, data[start:end]


def _varint(data: bytes, at: int) -> tuple[int, int]:
    value = 0
    for count, byte in enumerate(data[at : at + 10]):
        value |= (byte & 127) << 7 * count
        if byte < 128:
            return value % 2**64, at + count + 1
    raise ValueError("a number does not end")
