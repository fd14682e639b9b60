"""Finding a record's text and id, and the records that lie under a key."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from maskloom.inputs.reading import CONTAINER, BadRecord, Reading, Value, document_too_long, too_deep
from maskloom.inputs.ready_ids import MASK_FIELD, ids_of_field

Id = str | int | None
Kept = str | float | bool | bytes | None
"""A kept field's value. Bytes are a table's cell, which may spell a number or a boolean."""
Record = Mapping[str, Value]
Row = tuple[str | bytes, Id, list[Kept]]
"""What is stored of a record: its content, its id and its kept fields. Bytes are UTF-8, or ids in uint32."""
_CONTAINERS = frozenset((dict, list))


def matching(names: Iterable[str], wanted: str) -> list[str]:
    """The names equal to `wanted` or, if there are none, those that differ only in case and surrounding space."""
    spelled = [name for name in names if isinstance(name, str)]
    folded = wanted.strip().casefold()
    return [name for name in spelled if name == wanted] or [
        name for name in spelled if name.strip().casefold() == folded
    ]


def wanted_fields(reading: Reading) -> list[str]:
    mask = MASK_FIELD if reading.tokens_field else None
    return [field for field in (reading.text_field, reading.id_field, *reading.keep, mask) if field]


def missing_field(field: str, names: Iterable[str], option: str, holder: str = "this record") -> BadRecord:
    shown = [str(name)[:40] for name in names]
    listed = f"{shown[:20]} and more" if len(shown) > 20 else shown
    ids = " For ids, give --tokens-field input_ids." if option == "--text-field" and "input_ids" in shown else ""
    return BadRecord("missing field", f"no field {field!r}; {holder} has {listed}. Choose one with {option}.{ids}")


def _found(record: Value, field: str) -> list[Value]:
    """The value of `field`, or nothing. For "a.b", a key spelled "a.b" wins over the field "b" inside "a"."""
    if type(record) is not dict and not isinstance(record, Mapping):
        return []
    keys = [field] if field in record else matching(record, field)
    if len(keys) == 1:
        return [record[keys[0]]]
    outer, dot, inner = field.partition(".")
    keys = matching(record, outer) if dot else []
    return _found(record[keys[0]], inner) if len(keys) == 1 else []


def look_up(record: Record, field: str, option: str) -> Value:
    if field in record:
        return record[field]
    for value in _found(record, field):
        return value
    raise missing_field(field, _paths(record), option)


def _paths(record: Record, levels: int = 3) -> list[str]:
    """A record's field names for an error message, outer ones first. A list shows the fields of its first record."""
    paths = list(record)
    for key, value in islice(record.items(), 100 if levels else 0):
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, Mapping):
            paths += [f"{key}.{path}" for path in _paths(inner, levels - 1)]
    return paths


def records_in(value: Value, field: str) -> Iterable[Value]:
    """`value`, or one copy of it for each item of the lists on the way to `field`, with the item in its list's place.

    So an id is looked up in the same item as its text. A `*` in `field` is each item of a list or of an object.
    """
    if ("." not in field and field != "*") or _is_plain(value, field):
        return (value,)
    outer, dot, inner = field.partition(".")
    if outer == "*" and isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return ({"*": record} for item in items for record in records_in(item, inner))
    if not (dot and isinstance(value, Mapping)) or matching(value, field):
        return (value,)
    keys = matching(value, outer)
    if len(keys) != 1:
        return (value,)
    held = value[keys[0]]
    items = held if isinstance(held, list) and inner.partition(".")[0] != "*" else [held]
    return ({**value, keys[0]: record} for item in items for record in records_in(item, inner))


def _is_plain(value: Value, field: str) -> bool:
    """Whether `field` is there as it is spelled, with no list on the way: the usual case, which needs no copies."""
    while type(value) is dict or isinstance(value, Mapping):
        if field in value:
            return True
        outer, _, field = field.partition(".")
        value = value.get(outer)
    return False


def refuse_container(value: Value, bad: BadRecord, reading: Reading) -> BadRecord:
    """The error for a file whose only JSON value has no text: `bad`, or one that says the records are inside it."""
    if bad.reason not in ("missing field", "not text") or not isinstance(value, Mapping):
        return bad
    leaf = reading.text_field.rpartition(".")[2]
    field = next(_ways_to_records(value, leaf), reading.text_field)
    if field != reading.text_field:
        return BadRecord(CONTAINER, f"this object holds many records. Read them with --text-field {field!r}.")
    half = len(str(value)) / 2
    for key, held in value.items():
        if isinstance(held, list | Mapping) and len(held) > 1 and len(str(held)) > half:
            item = held[0] if isinstance(held, list) else next(iter(held.values()))
            if isinstance(item, str) and isinstance(held, list):
                return BadRecord(CONTAINER, f"this object holds many texts. Read them with --text-field '{key}.*'.")
            if isinstance(item, Mapping | list):
                message = missing_field(reading.text_field, _paths(value), "--text-field", "this object").message
                return BadRecord(CONTAINER, f"many records lie under {key!r}, with {message}")
    return bad


def _ways_to_records(value: Record, leaf: str, in_list: bool = False) -> Iterator[str]:
    if sum(isinstance(item, Mapping) and bool(matching(item, leaf)) for item in value.values()) > 1:
        yield f"*.{leaf}"
    for key, held in value.items():
        inside = list(held.values()) if isinstance(held, Mapping) else held
        items = inside if isinstance(inside, list) else []
        if matching([key], leaf) and isinstance(held, str) and in_list:
            yield key
        elif matching([key], leaf) and len(items) > 1 and all(isinstance(item, str | None) for item in items):
            yield f"{key}.*"
        for item in held[:100] if isinstance(held, list) else [held]:
            if isinstance(item, Mapping):
                yield from (f"{key}.{way}" for way in _ways_to_records(item, leaf, in_list or item is not held))


def text_and_id(record: Value, reading: Reading) -> tuple[str, Id]:
    """A record is a mapping, or the text itself."""
    if isinstance(record, str):
        if reading.id_field is not None:
            raise BadRecord("missing field", f"this is a bare text, with no field {reading.id_field!r}.")
        return record, None
    if type(record) is not dict and not isinstance(record, Mapping):
        if isinstance(record, list | tuple) and any(isinstance(item, Mapping) for item in record):
            remedy = f"Read them with --text-field '*.{reading.text_field}'."
            raise BadRecord(CONTAINER, f"this is a list of records, where one record belongs. {remedy}")
        raise BadRecord("not text", f"this is {_describe(record)}, where a text or a record with fields belongs.")
    field = reading.text_field
    text = record[field] if field in record else look_up(record, field, "--text-field")  # spares most records a call
    if not isinstance(text, str):
        raise not_text(text, reading)
    return text, None if reading.id_field is None else plain_id(look_up(record, reading.id_field, "--id-field"))


def row_of(record: Value, reading: Reading) -> Row:
    """Its content is the record's text in UTF-8, or with `tokens_field` its ids in uint32."""
    if reading.tokens_field is None:
        text, identity = text_and_id(record, reading)
        return text.encode(), identity, kept_values(record, reading)
    if not isinstance(record, Mapping):
        raise BadRecord("not ids", f"this is {_describe(record)}, not a record with {reading.tokens_field!r}.")
    ids = ids_of_field(look_up(record, reading.tokens_field, "--tokens-field"), record.get(MASK_FIELD), reading)
    identity = None if reading.id_field is None else plain_id(look_up(record, reading.id_field, "--id-field"))
    return ids, identity, kept_values(record, reading)


def check_text(text: str, reading: Reading) -> None:
    """Encoding also finds a lone surrogate."""
    if len(text.encode()) > reading.max_document_bytes:
        raise document_too_long(reading)


def not_text(value: Value, reading: Reading) -> BadRecord:
    hint = " For ids, use --tokens-field." if isinstance(value, list | np.ndarray) else ""
    return BadRecord(
        "null text" if value is None else "not text",
        f"the field {reading.text_field!r} is {_describe(value)}, not text. If the text is in another, name that with "
        f"--text-field.{hint}",
    )


def plain_id(value: Value) -> Id:
    if isinstance(value, float) and value.is_integer():
        value = int(value)  # a column of integers with a gap in it comes back from pandas as floats
    if value is None or (isinstance(value, float) and value != value):
        return None
    if type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool)):
        return int(value) if -(1 << 63) <= int(value) < 1 << 63 else str(value)
    if not isinstance(value, str) and isinstance(value, Mapping | list | tuple | bool):
        raise BadRecord("bad id", f"its id is {_describe(value)}. Choose a text or a number with --id-field.")
    spelled = value.hex() if isinstance(value, bytes) else str(value)
    return spelled if spelled.isascii() else spelled.encode(errors="backslashreplace").decode()


def kept_values(record: Value, reading: Reading) -> list[Kept]:
    if not reading.keep:
        return []
    return [plain_value(field, *_found(record, field)) for field in reading.keep]


def plain_value(field: str, value: Value = None) -> Kept:
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, str):
        return str(value) if value.isascii() else value.encode(errors="backslashreplace").decode()
    if value is None or isinstance(value, bool):
        return value
    if isinstance(value, date):
        return value.isoformat() if value == value else None  # pandas' NaT is a date
    if isinstance(value, int) and abs(value) > 1 << 53:
        raise BadRecord("bad field", f"its {field!r} is past 2^53, so it can't be kept exactly. Write it as a string.")
    if isinstance(value, int | float | Decimal):
        return float(value) if value == value else None
    raise BadRecord(
        "bad field",
        f"its {field!r} is {_describe(value)}. --keep takes strings, numbers and booleans, as in meta.lang.",
    )


def _describe(value: Value) -> str:
    if isinstance(value, Mapping):
        return f"a record with the fields {[str(key)[:40] for key in value][:20]}"
    return "null" if value is None else f"of type {type(value).__name__}"


def check_depth(record: Value, reading: Reading) -> None:
    if type(record) is not dict or _CONTAINERS.isdisjoint(map(type, record.values())):
        return
    level: list[Any] = [record]
    for _ in range(reading.max_json_depth):
        held = [outer.values() if type(outer) is dict else outer for outer in level]
        level = [inner for values in held for inner in values if type(inner) in _CONTAINERS]
        if not level:
            return
    raise too_deep(reading)
