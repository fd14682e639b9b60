"""Decoding one line of JSON. Of a long line, only the fields that are asked for become objects."""

import codecs
import json
from typing import Any

import msgspec
import numpy as np

from maskloom.inputs.fields import check_depth, matching
from maskloom.inputs.reading import BadRecord, Reading, line_too_long, too_deep
from maskloom.inputs.ready_ids import MASK_FIELD

LONG_LINE = 1 << 18
"""Bytes. Shorter lines are decoded whole, though Python objects can take 30 times the memory of their JSON."""

_STEP = 1 << 15
_NAMES_KEPT = 21
"""How many names of unused fields are kept, so that an error can list them."""
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_decode = msgspec.json.Decoder().decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode


class _Name(str):
    """msgspec gives the keys of this type to a hook."""


def decode_line(data: bytes, reading: Reading) -> tuple[Any, bool]:
    """The value, and whether it is strict JSON, whose text is valid Unicode."""
    if len(data) > reading.max_line_bytes and len(data.rstrip(b"\r\n")) > reading.max_line_bytes:
        raise line_too_long(reading)
    if len(data) <= LONG_LINE:
        value, strict = decode_whole(data, reading)
        check_depth(value, reading)
        return value, strict
    data = data.removeprefix(codecs.BOM_UTF8)
    # msgspec checks neither the encoding nor the depth of what it passes over.
    for _ in codecs.iterdecode((data[first : first + _STEP] for first in range(0, len(data), _STEP)), "utf-8"):
        pass
    if _is_deeper(data, reading.max_json_depth):
        raise too_deep(reading)
    try:
        strict_data, value = data, _decode_raw(data)
    except msgspec.DecodeError:
        try:
            value = _decode_raw(strict_data := _made_strict(data))
        except msgspec.DecodeError as error:
            raise _not_json(error) from None
    fields = [field for field in (reading.text_field, reading.id_field, *reading.keep) if field]
    fields += [MASK_FIELD] * bool(reading.tokens_field)
    return _LongLine(data, strict_data, reading).select(value, fields), strict_data is data


def decode_whole(data: bytes, reading: Reading) -> tuple[Any, bool]:
    """Like `decode_line`, but decodes every field, and checks neither length nor depth against the options.

    Also accepts what Python writes and JSON forbids (NaN, a lone surrogate), and a byte-order mark left by joining
    files.
    """
    try:
        return _decode(data), True
    except (ValueError, RecursionError, msgspec.DecodeError):
        text = data.decode()
    try:
        return json.loads(text.removeprefix("\ufeff").rstrip("\r\n"), strict=False), False
    except RecursionError:
        raise too_deep(reading) from None
    except ValueError as error:
        raise _not_json(
            f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        ) from None


def _not_json(cause: object) -> BadRecord:
    return BadRecord("bad JSON", f"this line is not JSON ({cause}). Repair it, or name the file's real --format.")


def _made_strict(data: bytes) -> bytes:
    """Overwrite what only `decode_whole` accepts with strict JSON of the same length, so that no value moves."""
    for lenient, strict in ((b"NaN", b"0  "), (b"Infinity", b"0       "), (b"\\ud", b"\\u0"), (b"\\uD", b"\\u0")):
        data = data.replace(lenient, strict)
    return data.translate(_CONTROLS_TO_SPACES)


def _is_deeper(data: bytes, most: int) -> bool:
    if data.count(b"[") + data.count(b"{") <= most:
        return False
    marks = np.frombuffer(data.replace(b"\\\\", b"").replace(b'\\"', b"").translate(None, _NOT_STRUCTURE), np.uint8)
    quotes = depth = 0
    for first in range(0, len(marks), _STEP):
        part = marks[first : first + _STEP]
        seen = quotes + np.cumsum(part == ord('"'))
        steps = np.isin(part, list(b"[{")).astype(np.int8) - np.isin(part, list(b"]}"))
        depths = depth + np.cumsum(steps * (seen % 2 == 0))
        if depths.max() > most:
            return True
        quotes, depth = int(seen[-1]), int(depths[-1])
    return False


class _LongLine:
    """Values are found in `strict_data`, as views of it, and decoded from the same place in `data`."""

    def __init__(self, data: bytes, strict_data: bytes, reading: Reading) -> None:
        self.data, self.start, self.reading = data, _address(strict_data), reading

    def select(self, raw: Any, fields: list[str]) -> Any:
        """The value, with None for all that is not on the way to `fields`. An empty field is the value itself."""
        if not fields:
            return None
        first = _address(raw) - self.start
        if "" in fields or self.data[first] not in b"[{":
            return decode_whole(self.data[first : first + len(raw)], self.reading)[0]
        if self.data[first] == ord("["):
            inner = [field.partition(".")[2] if field.partition(".")[0] == "*" else field for field in fields]
            return [self.select(item, inner) for item in _decode_items(raw)]
        unused: list[_Name] = []

        def name_of(kind: type, name: str) -> _Name:
            if _inside(name, fields):
                return _Name(name)
            if len(unused) < _NAMES_KEPT:
                unused.append(_Name(name))
            return unused[-1]  # further unused keys share one entry, to bound memory

        values = msgspec.json.decode(raw, type=dict[_Name, msgspec.Raw], dec_hook=name_of)
        return {str(name): self.select(value, _inside(name, fields)) for name, value in values.items()}


def _inside(name: str, fields: list[str]) -> list[str]:
    """What is left of each field that leads through the key `name`."""
    rests = []
    for field in fields:
        outer, _, inner = field.partition(".")
        if matching([name], field):
            rests.append("")
        elif outer == "*" or (inner and matching([name], outer)):
            rests.append(inner)
    return rests


def _address(buffer: Any) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)
