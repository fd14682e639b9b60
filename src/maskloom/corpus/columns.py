"""Columns: a value for each document, and the conditions that `Corpus.where` puts on them."""

import difflib
import numbers
import re
from collections.abc import Iterable, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskloom.errors import OptionError, suggest, warn

Value = str | float | bool | None
_CONDITIONS = ("min", "max", "not")


class Column(NamedTuple):
    kind: str | None
    """"string", "number" or "boolean"; None if every value is missing."""
    values: np.ndarray
    """Numbers, 0 and 1 for booleans, or indices into `strings`. NaN where a value is missing."""
    strings: list[str]

    def take(self, documents: np.ndarray | slice) -> "Column":
        return self._replace(values=self.values[documents])

    def as_array(self) -> np.ndarray:
        """The values as an array. Strings, and booleans with missing values, give objects, with None for missing."""
        if self.kind == "number":
            return self.values.copy()
        if self.kind == "boolean" and not np.isnan(self.values).any():
            return self.values == 1
        return np.array([*self._meanings, None], object)[self.codes()]

    @property
    def _meanings(self) -> Sequence[Value]:
        return (False, True) if self.kind == "boolean" else self.strings

    def codes(self) -> np.ndarray:
        """int64: each document's index into `strings`, or 0 and 1 for booleans. -1 for a missing value."""
        return np.fmax(self.values, -1).astype(np.int64)

    def distinct(self) -> tuple[list[Value], np.ndarray]:
        """The values that may occur, with None last, and each document's index into them."""
        if self.kind != "number":
            return [*self._meanings, None], self.codes() % (len(self._meanings) + 1)
        found, indices = np.unique(self.values, return_inverse=True)
        plain = [int(value) if value % 1 == 0 else value for value in found.tolist() if value == value]
        return [*plain, None], indices

    def commonest(self, count: int = 5) -> list[tuple[Value, int]]:
        """Values, with how many documents have each."""
        values, indices = self.distinct()
        counts = np.bincount(indices, minlength=len(values))
        commonest = np.argsort(-counts, kind="stable")[:count]
        return [(values[index], int(counts[index])) for index in commonest if counts[index]]

    def summary(self) -> str:
        shown = ", ".join(f"{value!r:.60} ({count:,})" for value, count in self.commonest())
        if self.kind != "number" or np.isnan(self.values).all():
            return f"most often {shown}"
        spread = f"from {np.nanmin(self.values):g} to {np.nanmax(self.values):g}"
        has_fractions = (self.values > np.floor(self.values)).any()
        if has_fractions and len(self.commonest(13)) > 12:  # a score, whose commonest values tell little
            return f"{spread}, median {np.nanmedian(self.values):.3g}, mean {np.nanmean(self.values):.3g}"
        return f"{spread}, most often {shown}"

    def matches(self, name: str, condition: Any) -> np.ndarray:
        """bool for each document. `condition` is a value, a list of them, or a mapping of `min`, `max` and `not`."""
        if not isinstance(condition, Mapping):
            return self._is_among(name, _listed(condition))
        for key in condition or [None]:
            if key not in _CONDITIONS:
                raise OptionError(f"where: {name!r} has the unknown condition {key!r}. {suggest(key, _CONDITIONS)}")
        found = np.ones(len(self.values), bool)
        for key, holds in (("min", np.greater_equal), ("max", np.less_equal)):
            if key in condition:
                bound = condition[key]
                self._check_kind(name, bound)
                if self.kind == "string":
                    found &= np.append(holds(np.array(self.strings, object), bound), False)[self.codes()]
                elif self.kind:
                    found &= holds(self.values, bound)
                else:
                    found[:] = False
        if "not" in condition:
            unwanted = _listed(condition["not"])
            given = [value for value in unwanted if value is not None]
            found &= ~self._is_among(name, given)
            if len(given) < len(unwanted):
                found &= ~np.isnan(self.values)
        return found

    def _is_among(self, name: str, wanted: list[Any]) -> np.ndarray:
        for value in wanted:
            self._check_kind(name, value)
        if self.kind in ("number", "boolean"):
            return np.isin(self.values, wanted)
        asked = set(wanted)
        table = np.array([*(string in asked for string in self.strings), False])
        if unknown := sorted(map(str, asked.difference(self.strings))):
            _refuse_misspelt(name, unknown, set(self.strings) - asked)
            hint = suggest(unknown[0], self.strings) if 0 < len(self.strings) < 10_000 else ""
            warn(f"where: no document's {name} is {unknown[0]!r}. {hint:.300}")
        return table[self.codes()]

    def _check_kind(self, name: str, value: Value) -> None:
        kind = kind_of(value)
        if kind is None or self.kind not in (None, kind):
            hint = " In YAML, put quotes around a text such as no or 007." if self.kind == "string" else ""
            if value is None:
                hint = " A missing value matches only `not`."
            held = f"{self.kind or 'missing value'}s ({self.summary()})"
            raise OptionError(f"where: {name!r} holds {held}, and {value!r:.60} is not one.{hint}")


def _refuse_misspelt(name: str, absent: list[str], others: set[str]) -> None:
    """One list may serve many corpora, so a value may be absent. Values that differ in their digits are no slips."""
    folded = {other.casefold().strip(): other for other in sorted(others)} if len(others) < 10_000 else {}
    for value in absent[:100]:
        for near in difflib.get_close_matches(value.casefold().strip(), folded, 1, 0.8):
            if re.findall(r"\d+", near) == re.findall(r"\d+", value):
                raise OptionError(
                    f"where: no document's {name} is {value!r}. Did you mean {folded[near]!r}? If not, leave "
                    f"{value!r} out, which selects the same documents."
                )


def kind_of(value: Value) -> str | None:
    if isinstance(value, bool | np.bool_):
        return "boolean"
    if isinstance(value, str):
        return "string"
    return "number" if isinstance(value, numbers.Real) else None


def _listed(condition: Any) -> list[Any]:
    return list(condition) if isinstance(condition, Iterable) and not isinstance(condition, str) else [condition]


def join_columns(name: str, parts: Sequence[Column]) -> Column:
    """Concatenate the shards' columns. Strings are renumbered, since each shard numbers its own."""
    if len(parts) == 1:
        return parts[0]
    kinds = sorted({part.kind for part in parts if part.kind})
    if len(kinds) > 1:
        raise OptionError(
            f"{name!r} holds {kinds[0]}s in one of these corpora and {kinds[1]}s in another. Open them apart."
        )
    numbering: dict[str, int] = {}
    values = []
    for part in parts:
        table = [numbering.setdefault(string, len(numbering)) for string in part.strings]
        values.append(np.array([*table, np.nan])[part.codes()] if table else part.values)
    return Column(kinds[0] if kinds else None, np.concatenate(values), list(numbering))
