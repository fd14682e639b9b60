"""Kept fields on their way into a corpus: settling each one's kind, and writing its values."""

import math
import re
from collections.abc import Iterable, Sequence
from pathlib import Path
from typing import Any

import msgspec
import numpy as np

from maskloom.corpus.stored_shard import column_files, npy_header
from maskloom.errors import InputError, OptionError
from maskloom.inputs.fields import Kept
from maskloom.storage.files import write_file

Kinds = dict[str, str | None]
"""Field → "string", "number" or "boolean"; None while every value is missing."""
FirstSeen = dict[str, str]
"""Of one field: a kind of value → where it first occurs. A table's cell has the kind "number cell", and so on."""

_KINDS = {str: "string", float: "number", bool: "boolean"}
# "007" is a name, and more than 15 digits could not be kept exactly.
_NUMBER = re.compile(rb"[-+]?((0|[1-9][0-9]{0,14})(\.[0-9]*)?|\.[0-9]+)([eE][-+]?[0-9]{1,2})?")
_BOOLEANS = {b"true": 1.0, b"false": 0.0}
_BLANKS = (b"", b"na", b"n/a", b"nan", b"null", b"none")
"""Cells that count as missing in a column of numbers or booleans. Among strings they stay: "nan" is a language code."""


def kind_of_value(value: Kept) -> str | None:
    if not isinstance(value, bytes):
        return _KINDS.get(type(value))
    cell = value.strip().lower()
    if _NUMBER.fullmatch(cell):
        return "number cell"
    if cell in _BOOLEANS:
        return "boolean cell"
    return "blank cell" if cell in _BLANKS else "string cell"


def settle_kinds(earlier: Kinds, fragments: Iterable[Sequence[FirstSeen]]) -> Kinds:
    """`earlier` names every field. Cells are numbers or booleans if all of them are, and else strings."""
    seen = {field: {kind: "the corpus so far"} if kind else {} for field, kind in earlier.items()}
    for fragment in fragments:
        for known, found in zip(seen.values(), fragment, strict=True):
            known.update({kind: where for kind, where in found.items() if kind not in known})
    kinds: Kinds = {}
    for field, known in seen.items():
        cells = {kind.split()[0] for kind in known if " " in kind}
        kind = next((kind for kind in known if " " not in kind), None)
        if kind is None and cells:
            kind = min(cells - {"blank"}) if len(cells - {"blank"}) == 1 else "string"
        for other, where in known.items():
            if other.split()[0] not in (kind, "blank") and not (kind == "string" and " " in other):
                raise InputError(
                    f"{where}: the kept field {field!r} is a {other.split()[0]}, but a {kind} in {known[str(kind)]}. "
                    "A column holds one kind of value. Repair the records, or leave this field out of --keep."
                )
        kinds[field] = kind
    return kinds


def kinds_in(manifest: dict[str, Any]) -> Kinds:
    kinds: Kinds = {}
    for shard in manifest["shards"]:
        kinds.update({field: kinds.get(field) or kind for field, kind in shard.get("columns", {}).items()})
    return kinds


def check_columns(folder: Path, manifest: dict[str, Any], others: Kinds) -> Kinds:
    """Check that this corpus's columns fit columns of the kinds `others`. Returns the kinds of the two combined."""
    own = kinds_in(manifest)
    if own.keys() != others.keys():
        raise OptionError(
            f"{folder}: was built with keep={list(own)}, not {list(others)}. Build all with the same one."
        )
    for field, kind in own.items():
        if kind and others[field] not in (None, kind):
            raise OptionError(f"{folder}: its {field!r} holds {kind}s, and another corpus's holds {others[field]}s.")
    return {field: kind or others[field] for field, kind in own.items()}


class ColumnWriter:
    """One field of one shard. Strings are numbered in the order of their first use."""

    def __init__(self, kind: str | None) -> None:
        self._kind, self._values = kind, [np.empty(0)]
        self._strings: dict[str, int] = {}

    def add(self, values: Iterable[Kept]) -> None:
        self._values.append(np.fromiter(map(self._number, values), np.float64))

    def _number(self, value: Kept) -> float:
        if value is None:
            return math.nan
        if self._kind == "string":
            text = value.decode() if isinstance(value, bytes) else str(value)
            return self._strings.setdefault(text, len(self._strings))
        if isinstance(value, bytes):
            cell = value.strip().lower()
            if cell in _BLANKS:
                return math.nan
            return _BOOLEANS[cell] if self._kind == "boolean" else float(cell)
        return float(value)

    def write(self, folder: Path, number: int) -> tuple[str, str]:
        values, names = np.concatenate(self._values).astype("<f8"), column_files(number)
        write_file(folder / names[0], npy_header(values.dtype, values.shape) + values.tobytes())
        write_file(folder / names[1], msgspec.json.encode(list(self._strings)))
        return names
