"""JSON Lines. Of a long line, only the fields that are asked for become objects."""

import codecs
import io
import json
import re
from collections.abc import Iterator
from itertools import islice

import msgspec
import numpy as np

from maskloom.inputs.documents import Documents
from maskloom.inputs.fields import (
    Row,
    check_depth,
    check_text,
    kept_values,
    matching,
    records_in,
    refuse_container,
    row_of,
    text_and_id,
    wanted_fields,
)
from maskloom.inputs.input_chunks import Gatherer, InputChunk
from maskloom.inputs.readers import wikiextractor
from maskloom.inputs.readers.input_format import FileStart, InputFormat
from maskloom.inputs.readers.line_chunks import LineLayout, lines_of
from maskloom.inputs.reading import CONTAINER, BadRecord, Reading, Value, line_too_long, too_deep, two_ways, undecodable

LONG_LINE = 1 << 18
"""Bytes. Shorter lines are decoded whole, though Python objects can take 30 times the memory of their JSON."""

OBJECT = re.compile(r'\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_ARRAY_OF_RECORDS = re.compile(rb'\[\s*\{\s*"')
_STEP = 1 << 15
_NAMES_KEPT = 21
"""How many names of unused fields are kept, so that an error can list them."""
_NOT_STRUCTURE = bytes(set(range(256)) - set(b'"[]{}'))
_CONTROLS_TO_SPACES = bytes.maketrans(bytes(range(32)), b" " * 32)
_decode = msgspec.json.Decoder().decode
_decode_object = msgspec.json.Decoder(dict).decode
_decode_items = msgspec.json.Decoder(list[msgspec.Raw]).decode
_decode_raw = msgspec.json.Decoder(msgspec.Raw).decode


def is_json(start: FileStart) -> bool:
    may_be_records = start.named is not None or not start.reading.says_text
    return start.named in ("json", "jsonl") or (may_be_records and bool(OBJECT.match(start.head)))


def may_be_json(start: FileStart) -> bool:
    """`--document-per` implies text, unless the objects have the text field."""
    if not has_objects(start):
        return False
    reading, key = start.reading, re.escape(start.reading.text_field.partition(".")[0])
    if not reading.says_text or re.search(rf'"{key}(\.[^"]*)?"\s*:', start.head, re.IGNORECASE):
        return True
    if reading.document_per != "file" and any(map(is_object, first_lines(start.head))):
        raise two_ways(f"JSON Lines with no field {reading.text_field!r}", "give its --text-field")
    return False


def has_objects(start: FileStart) -> bool:
    """Whether most lines are objects, though the first may be something else, or one object spans lines."""
    if "{" not in start.head:  # spares most plain text the rest
        return False
    lines = first_lines(start.head)
    objects = sum(map(is_object, lines))
    return objects * 2 > len(lines) or (not objects and bool(OBJECT.match(start.head)))


def first_lines(head: str) -> list[str]:
    return [line for line in head.split("\n", 20)[:20] if line.strip()]


def is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


_Found = tuple[Value, bool, bytes | None]
"""A record; whether its text is sure to be valid and short enough; and its line, if that may hold all records."""


def _parse(chunk: InputChunk, reading: Reading) -> Documents:
    texts = _plain_texts(chunk, reading)
    if texts is None:
        return Gatherer(chunk.file, reading).documents(_records(chunk, reading), _row)
    return Documents(texts, lines=list(range(chunk.first_line, chunk.first_line + len(texts))), ids=[None] * len(texts))


def _plain_texts(chunk: InputChunk, reading: Reading) -> list[str] | None:
    """The usual case, in a third less time: every line is a sound record, and only its text is wanted. Else None."""
    if reading.tokens_field or reading.id_field is not None or reading.keep:
        return None
    texts, longest = [], min(LONG_LINE, reading.max_line_bytes, reading.max_document_bytes)
    try:
        for data in io.BytesIO(chunk.data):
            record = _decode_object(data) if len(data) <= longest else {}
            text = record.get(reading.text_field)
            if type(text) is not str or "revid" in record:  # WikiExtractor's text needs unescaping
                return None
            check_depth(record, reading)
            texts.append(text)
    except (ValueError, RecursionError, msgspec.DecodeError, BadRecord):
        return None
    return texts


def _records(chunk: InputChunk, reading: Reading) -> Iterator[tuple[int, _Found | BadRecord]]:
    is_one_value = chunk.whole_file and len(list(islice(lines_of(chunk), 2))) == 1
    for line, data in lines_of(chunk):
        try:
            value, strict = decode_line(data, reading)
        except (BadRecord, UnicodeDecodeError) as error:
            bad = error if isinstance(error, BadRecord) else undecodable(reading)
            holds_many = is_one_value and (bad.reason == "too long" or _ARRAY_OF_RECORDS.search(data))
            yield line, BadRecord(CONTAINER, bad.message) if holds_many else bad
            continue
        if type(value) is dict and "revid" in value and value.keys() == wikiextractor.JSON_FIELDS:
            value = wikiextractor.unescaped(value)
        is_sound = strict and len(data) <= reading.max_document_bytes
        only_line = data if is_one_value else None
        if type(value) is dict and reading.text_field in value:  # spares nearly every line a call and a loop
            yield line, (value, is_sound, only_line)
            continue
        for record in records_in(value, reading.text_field):
            yield line, (record, is_sound, only_line)
            only_line = None


def _row(found: _Found, reading: Reading) -> Row:
    record, is_sound, only_line = found
    try:
        if reading.tokens_field:
            return row_of(record, reading)
        text, identity = text_and_id(record, reading)
    except BadRecord as bad:
        if only_line is None:
            raise
        raise refuse_container(decode_whole(only_line, reading)[0], bad, reading) from None
    if not is_sound:
        check_text(text, reading)
    return text, identity, kept_values(record, reading) if reading.keep else []


class _Name(str):
    """msgspec gives the keys of this type to a hook."""


def decode_line(data: bytes, reading: Reading) -> tuple[Value, bool]:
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
        strict_data, raw = data, _decode_raw(data)
    except msgspec.DecodeError:
        # Overwrite what only `decode_whole` accepts with strict JSON of the same length, so that no value moves.
        strict_data = data.translate(_CONTROLS_TO_SPACES)
        for lenient, valid in ((b"NaN", b"0  "), (b"Infinity", b"0       "), (b"\\ud", b"\\u0"), (b"\\uD", b"\\u0")):
            strict_data = strict_data.replace(lenient, valid)
        try:
            raw = _decode_raw(strict_data)
        except msgspec.DecodeError as error:
            raise _not_json(error) from None
    return _LongLine(data, strict_data, reading).select(raw, wanted_fields(reading)), strict_data is data


def decode_whole(data: bytes, reading: Reading) -> tuple[Value, bool]:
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
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise _not_json(cause) from None


def _not_json(cause: object) -> BadRecord:
    remedy = "Repair it, or name the file's real --format: json reads records that span or share lines."
    return BadRecord("bad JSON", f"this line is not JSON ({cause}). {remedy}")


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

    def select(self, raw: msgspec.Raw, fields: list[str]) -> Value:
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


def _address(buffer: bytes | msgspec.Raw) -> int:
    return int(np.frombuffer(buffer, np.uint8).ctypes.data)


JSON_LINES = InputFormat(
    title="JSON Lines",
    chunks=LineLayout("jsonl", _parse, has_line_limit=True).chunks,
    has_tokens_field=True,
    is_sure=is_json,
    suffixes=(".jsonl", ".ndjson"),
    is_likely=may_be_json,
)
