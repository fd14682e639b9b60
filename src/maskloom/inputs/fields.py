"""Finding a record's text and id, and the records that lie under a key."""

import numbers
from collections.abc import Iterable, Iterator, Mapping
from datetime import date
from decimal import Decimal
from itertools import islice
from typing import Any

import numpy as np

from maskloom.inputs.reading import CONTAINER, BadRecord, Reading, too_deep
from maskloom.inputs.ready_ids import ids_of_field

Id = str | int | None
Kept = str | float | bool | bytes | None
"""A kept field's value. Bytes are a table's cell, which may spell a number or a boolean."""
_CONTAINERS = frozenset((dict, list))


def matching(names: Iterable[Any], wanted: str) -> list[str]:
    """The names equal to `wanted` or, if there are none, those that differ only in case and surrounding space."""
    spelled = [name for name in names if isinstance(name, str)]
    folded = wanted.strip().casefold()
    return [name for name in spelled if name == wanted] or [
        name for name in spelled if name.strip().casefold() == folded
    ]


def missing_field(field: str, names: Iterable[Any], option: str, holder: str = "this record") -> BadRecord:
    shown = [str(name)[:40] for name in names]
    listed = f"{shown[:20]}{' and more' * (len(shown) > 20)}"
    ids = " For ids, give --tokens-field input_ids." * (option == "--text-field" and "input_ids" in shown)
    return BadRecord("missing field", f"no field {field!r}; {holder} has {listed}. Choose one with {option}.{ids}")


def look_up(record: Mapping[Any, Any], field: str, option: str) -> Any:
    """The value of `field`. For "a.b", a key spelled "a.b" wins over the field "b" inside "a"."""
    if field in record:
        return record[field]
    if len(found := matching(record, field)) == 1:
        return record[found[0]]
    outer, dot, inner = field.partition(".")
    if dot and len(found := matching(record, outer)) == 1 and isinstance(record[found[0]], Mapping):
        try:
            return look_up(record[found[0]], inner, option)
        except BadRecord:
            pass
    raise missing_field(field, _paths(record), option)


def _paths(record: Mapping[Any, Any], levels: int = 3) -> list[Any]:
    """A record's field names for an error message, outer ones first. A list shows the fields of its first record."""
    paths = list(record)
    for key, value in islice(record.items(), 100 if levels else 0):
        inner = value[0] if isinstance(value, list) and value else value
        if isinstance(inner, Mapping):
            paths += [f"{key}.{path}" for path in _paths(inner, levels - 1)]
    return paths


def records_in(value: Any, field: str) -> Iterable[Any]:
    """`value`, or one copy of it for each item of the lists on the way to `field`, with the item in its list's place.

    So an id is looked up in the same item as its text. A `*` in `field` is each item of a list or of an object.
    """
    if ("." not in field and field != "*") or _is_plain(value, field):
        return (value,)
    outer, dot, inner = field.partition(".")
    if outer == "*" and isinstance(value, Mapping | list):
        items = value.values() if isinstance(value, Mapping) else value
        return ({"*": record} for item in items for record in records_in(item, inner))
    if not (dot and isinstance(value, Mapping) and len(keys := matching(value, outer)) == 1) or matching(value, field):
        return (value,)
    held = value[keys[0]]
    items = held if isinstance(held, list) and inner.partition(".")[0] != "*" else [held]
    return ({**value, keys[0]: record} for item in items for record in records_in(item, inner))


def _is_plain(value: Any, field: str) -> bool:
    """Whether `field` is there as it is spelled, with no list on the way: the usual case, which needs no copies."""
    while type(value) is dict or isinstance(value, Mapping):
        if field in value:
            return True
        outer, _, field = field.partition(".")
        value = value.get(outer)
    return False


def refuse_container(value: Any, bad: BadRecord, reading: Reading) -> BadRecord:
    """The error for a file whose only JSON value has no text: `bad`, or one that says the records are inside it."""
    if bad.reason not in ("missing field", "not text") or not isinstance(value, Mapping):
        return bad
    leaf = reading.text_field.rpartition(".")[2]
    if (field := next(_ways_to_records(value, leaf), reading.text_field)) != reading.text_field:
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


def _ways_to_records(value: Mapping[str, Any], leaf: str, in_list: bool = False) -> Iterator[str]:
    if sum(isinstance(item, Mapping) and bool(matching(item, leaf)) for item in value.values()) > 1:
        yield f"*.{leaf}"
    for key, held in value.items():
        items = held if isinstance(held, list) else list(held.values()) if isinstance(held, Mapping) else []
        if matching([key], leaf) and isinstance(held, str) and in_list:
            yield key
        elif matching([key], leaf) and len(items) > 1 and all(isinstance(item, str | None) for item in items):
            yield f"{key}.*"
        for item in held[:100] if isinstance(held, list) else [held]:
            if isinstance(item, Mapping):
                yield from (f"{key}.{way}" for way in _ways_to_records(item, leaf, in_list or item is not held))


def text_and_id(record: Any, reading: Reading) -> tuple[str, Id]:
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
    text = look_up(record, reading.text_field, "--text-field")
    if not isinstance(text, str):
        raise not_text(text, reading)
    return text, None if reading.id_field is None else plain_id(look_up(record, reading.id_field, "--id-field"))


def content_and_id(record: Any, reading: Reading) -> tuple[bytes, Id]:
    """A record's text in UTF-8, or with `tokens_field` its ids in uint32."""
    if reading.tokens_field is None:
        text, identity = text_and_id(record, reading)
        return text.encode(), identity
    if not isinstance(record, Mapping):
        raise BadRecord("not ids", f"this is {_describe(record)}, not a record with {reading.tokens_field!r}.")
    ids = ids_of_field(look_up(record, reading.tokens_field, "--tokens-field"), record, reading)
    return ids, None if reading.id_field is None else plain_id(look_up(record, reading.id_field, "--id-field"))


def not_text(value: Any, reading: Reading) -> BadRecord:
    return BadRecord(
        "null text" if value is None else "not text",
        f"the field {reading.text_field!r} is {_describe(value)}, not text. Choose another with --text-field."
        + " For ids, use --tokens-field." * isinstance(value, list | np.ndarray),
    )


def plain_id(value: Any) -> Id:
    if isinstance(value, float):
        # A column of integers with a gap in it comes back from pandas as floats.
        value = None if value != value else int(value) if value.is_integer() else value
    if value is None:
        return None
    if type(value) is int or (isinstance(value, numbers.Integral) and not isinstance(value, bool)):
        return int(value) if -(1 << 63) <= int(value) < 1 << 63 else str(value)
    if not isinstance(value, str) and isinstance(value, Mapping | list | tuple | bool):
        raise BadRecord("bad id", f"its id is {_describe(value)}. Choose a text or a number with --id-field.")
    spelled = value.hex() if isinstance(value, bytes) else str(value)
    return spelled if spelled.isascii() else spelled.encode(errors="backslashreplace").decode()


def kept_values(record: Any, reading: Reading) -> list[Kept]:
    return [plain_value(field, _optional(record, field)) for field in reading.keep]


def _optional(record: Any, field: str) -> Any:
    if type(record) is dict and field in record:
        return record[field]
    if not isinstance(record, Mapping):
        return None
    outer, dot, inner = field.partition(".")
    if len(found := matching(record, field)) == 1:
        return record[found[0]]
    return _optional(record[found[0]], inner) if dot and len(found := matching(record, outer)) == 1 else None


def plain_value(field: str, value: Any) -> Kept:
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


def _describe(value: Any) -> str:
    if isinstance(value, Mapping):
        return f"a record with the fields {[str(key)[:40] for key in value][:20]}"
    return "null" if value is None else f"of type {type(value).__name__}"


def check_depth(record: Any, reading: Reading) -> None:
    if type(record) is not dict or _CONTAINERS.isdisjoint(map(type, record.values())):
        return
    level = [record]
    for _ in range(reading.max_json_depth):
        held = [outer.values() if type(outer) is dict else outer for outer in level]
        level = [inner for values in held for inner in values if type(inner) in _CONTAINERS]
        if not level:
            return
    raise too_deep(reading)
