"""Telling how many rows a batch has."""

import dataclasses
from collections.abc import Iterator, Mapping
from typing import Any

import numpy as np

from maskloom.errors import OptionError, check_flag, check_int, warn
from maskloom.frameworks.convert import Array, framework_of, to_numpy

_STATIC_DIMENSIONS = [2, 2, 4, 1, 1, 1, 2, 2]
_STATIC_SLOTS = (3, 4)
_STATIC_SLOT_NAMES = ("masked_lm_positions", "masked_lm_labels")
_CUMULATIVE_LENGTHS = ("cu_seq_lens_q", "cu_seq_lens_k")
_LINE = " (one varlen line)"

_Children = Mapping[str | int, Any]


def infer_batch_size(batch: Any, expected: int | None = None, strict: bool = True) -> int:
    """The rows in a batch: the first axis of its arrays, in nested dicts, lists, tuples and dataclasses.

    Scalars are ignored. Sizes that differ from each other or from `expected` are an error; with `strict=False` they are
    a warning, and the first array decides. A `varlen` batch does not state its number of rows, so it needs `expected`,
    which is checked. With `strict=False` it is taken to be the highest number of equal parts that no sequence crosses.
    """
    check_flag("strict", strict)
    expected = None if expected is None else check_int("expected", expected)
    sizes = list(_sizes(batch, "batch", expected, ()))
    if not sizes:
        raise OptionError(
            f"this batch, a {type(batch).__name__}, holds no array with a first axis, so it has no size. "
            "Pass NumPy, torch, JAX or Paddle arrays."
        )
    first, size = sizes[0]
    faults = [f"{first} has {size} rows, but {name} has {other}" for name, other in sizes if other != size]
    if expected not in (None, size):
        faults.append(f"{first} has {size} rows, but {expected} were expected")
    if expected is None and size > 1 and first.endswith(_LINE):
        faults.append(f"{first} may hold {size} rows or fewer. Give their number as expected=")
    if faults and strict:
        raise OptionError(f"{faults[0]}. Pass strict=False to go on with {size}.")
    if faults:
        warn(f"{faults[0]}. Going on with {size}.")
    return size


def _sizes(value: Any, path: str, expected: int | None, parents: tuple[int, ...]) -> Iterator[tuple[str, int]]:
    if framework_of(value):
        if len(value.shape):
            yield path, int(value.shape[0])
        return
    if id(value) in parents:
        return
    children = _children(value)
    rows = _varlen_rows(children, expected)
    if rows:
        yield path + _LINE, rows
        return
    slots = _static_slots(children)
    for key, child in children.items():
        if key not in slots:
            name = f"{path}.{key}" if dataclasses.is_dataclass(value) else f"{path}[{key!r}]"
            yield from _sizes(child, name, expected, (*parents, id(value)))


def _children(value: Any) -> _Children:
    if isinstance(value, Mapping):
        return value
    if isinstance(value, list | tuple):
        return dict(enumerate(value))
    if dataclasses.is_dataclass(value) and not isinstance(value, type):
        return {field.name: getattr(value, field.name, None) for field in dataclasses.fields(value)}
    return {}


def _dimensions(value: Array) -> int | None:
    return len(value.shape) if framework_of(value) else None


def _static_slots(children: _Children) -> tuple[str | int, ...]:
    """The keys of the two [B·P] arrays in a Static batch or its feed list. Their first axis is not the rows."""
    if "masked_lm_scale" in children:
        slots: tuple[str | int, ...] = _STATIC_SLOT_NAMES
        rows = children["masked_lm_scale"]
    elif list(children) == list(range(8)) and list(map(_dimensions, children.values())) == _STATIC_DIMENSIONS:
        slots, rows = _STATIC_SLOTS, children[0]
    else:
        return ()
    count = rows.shape[0] if _dimensions(rows) else 0
    return tuple(
        key for key in slots if count and _dimensions(children.get(key)) == 1 and children[key].shape[0] % count == 0
    )


def _varlen_rows(children: _Children, expected: int | None) -> int | None:
    if any(_dimensions(children.get(name)) != 1 for name in _CUMULATIVE_LENGTHS):
        return None
    edges = to_numpy(children[_CUMULATIVE_LENGTHS[0]])
    if len(edges) < 2:
        return None
    total = int(edges[-1])
    for rows in (expected, *range(len(edges) - 1, 0, -1)):
        if rows and total % rows == 0 and np.isin(np.arange(rows) * (total // rows), edges).all():
            return rows
    return None
