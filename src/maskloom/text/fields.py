"""Finding a record's text and id."""

import numbers
from collections.abc import Iterable, Mapping
from typing import Any

from maskloom.text.reading import BadRecord, Reading, too_deep

Id = str | int | None
_CONTAINERS = frozenset((dict, list))


def matching(names: Iterable[Any], wanted: str) -> list[str]:
    """The names that are `wanted`: exactly if any is, else but for case and surrounding space."""
    spelled = [name for name in names if isinstance(name, str)]
    folded = wanted.strip().casefold()
    return [name for name in spelled if name == wanted] or [
        name for name in spelled if name.strip().casefold() == folded
    ]


def missing_field(field: str, names: Iterable[Any], option: str, holder: str = "this record") -> BadRecord:
    shown = [str(name)[:40] for name in names]
    listed = f"{shown[:20]}{' and more' * (len(shown) > 20)}"
    return BadRecord("missing field", f"no field {field!r}; {holder} has {listed}. Choose one with {option}.")


def look_up(record: Mapping[Any, Any], field: str, option: str) -> Any:
    """A key with dots in it comes before the nested field of that name."""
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


def _paths(record: Mapping[Any, Any]) -> list[Any]:
    nested = [f"{key}.{inner}" for key, value in record.items() if isinstance(value, Mapping) for inner in value]
    return [*record, *nested]


def text_and_id(record: Any, reading: Reading) -> tuple[str, Id]:
    """A record is a mapping, or the text itself."""
    if isinstance(record, str):
        if reading.id_field is not None:
            raise BadRecord("missing field", f"this is a bare text, with no field {reading.id_field!r}.")
        return record, None
    if type(record) is not dict and not isinstance(record, Mapping):
        raise BadRecord("not text", f"this is {_describe(record)}, where a text or a record with fields belongs.")
    text = look_up(record, reading.text_field, "--text-field")
    if not isinstance(text, str):
        raise not_text(text, reading)
    return text, None if reading.id_field is None else plain_id(look_up(record, reading.id_field, "--id-field"))


def not_text(value: Any, reading: Reading) -> BadRecord:
    return BadRecord(
        "null text" if value is None else "not text",
        f"the field {reading.text_field!r} is {_describe(value)}, not text. Choose another with --text-field.",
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
