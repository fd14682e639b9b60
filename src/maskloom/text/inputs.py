"""From what the user gave to a list of sources."""

import io
import os
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from itertools import chain, islice
from typing import Any

from maskloom.errors import OptionError
from maskloom.files import natural_key
from maskloom.text.paths import Exclude, path_sources, spelled_like_path
from maskloom.text.sources import Source

_SAY_WHICH = "Give files as pathlib.Path objects, or texts as {'text': ...} records."


def find_sources(inputs: Any, exclude: Exclude = lambda folder: False) -> list[Source]:
    """Paths, globs, folders, URLs and "-"; or a binary file object; or an iterable of texts or records."""
    if isinstance(inputs, str | os.PathLike):
        return path_sources([inputs], exclude)
    if isinstance(inputs, io.RawIOBase | io.BufferedIOBase):
        return [Source("<stream>", stream=inputs)]  # type: ignore[arg-type]
    _refuse_mistakes(inputs)
    if (rows := _table_rows(inputs)) is not None:
        return [Source(None, records=rows)]
    if isinstance(inputs, list | tuple):
        return path_sources(inputs, exclude) if _are_paths(inputs) else [Source(None, records=inputs)]
    items = iter(inputs)
    first = list(islice(items, 1))
    if first and isinstance(first[0], os.PathLike):
        return path_sources(sorted([*first, *items], key=natural_key), exclude)  # as from Path.glob, in no order
    if first and isinstance(first[0], str) and _names_files(first[0]):
        raise OptionError(
            f"the first of these texts, {first[0]!r}, names a file. Give file names in a list. {_SAY_WHICH}"
        )
    return [Source(None, records=chain(first, items))]


def _refuse_mistakes(inputs: Any) -> None:
    if isinstance(inputs, Mapping):
        problem = f"a mapping with the keys {list(inputs)[:10]}. Give one split or column of it, or a list of records"
    elif isinstance(inputs, AbstractSet):
        problem = "a set, whose order changes from run to run. Give sorted(inputs)"
    elif isinstance(inputs, io.TextIOBase):
        problem = "an open text file. Give its path, or open it with 'rb'"
    elif isinstance(inputs, bytes) or not (isinstance(inputs, Iterable) or hasattr(inputs, "__getitem__")):
        problem = f"of type {type(inputs).__name__}. Give paths, or an iterable of texts or records"
    else:
        return
    raise OptionError(f"the input is {problem}.")


def _table_rows(table: Any) -> Iterator[Any] | None:
    """The rows of tables that iterate slowly, or by column."""
    library = type(table).__module__.partition(".")[0]
    if library == "datasets" and hasattr(table, "iter") and hasattr(table, "with_format"):
        batches = table.iter(batch_size=256)
    elif library == "pyarrow" and hasattr(table, "column_names"):
        batches = (table.slice(first, 256).to_pydict() for first in range(0, len(table), 256))
    elif library == "pandas" and hasattr(table, "columns"):
        batches = (table.iloc[first : first + 256].to_dict("list") for first in range(0, len(table), 256))
    else:
        return None
    return chain.from_iterable(map(_rows, batches))


def _rows(batch: Any) -> Iterator[Any]:
    columns = batch.to_pydict() if hasattr(batch, "to_pydict") else dict(batch)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _are_paths(items: list[Any] | tuple[Any, ...]) -> bool:
    """Strings are paths if all look like paths, and texts if few do and none is a file. Between, it is an error."""
    if any(isinstance(item, os.PathLike) for item in items[:1] + items[-1:]):  # type: ignore[operator]
        return True
    if not items or not isinstance(items[0], str):
        return False
    # Thousands of strings that are plainly texts settle it.
    sample = items[:2000]
    paths = [item for item in sample if isinstance(item, os.PathLike) or (isinstance(item, str) and _like_path(item))]
    if len(paths) == len(sample):
        return True
    if 2 * len(paths) >= len(sample) or any(_names_files(os.fspath(path)) for path in paths):
        other = next(item for item in sample if item not in paths)
        raise OptionError(
            f"can't tell whether this list holds files or texts: {paths[0]!r} looks like a file, "
            f"and {str(other)[:60]!r} is none. {_SAY_WHICH}"
        )
    return False


def _like_path(text: str) -> bool:
    return spelled_like_path(text) or (len(text) <= 4096 and os.path.lexists(text))


def _names_files(text: str) -> bool:
    if len(text) > 4096 or "\0" in text:
        return False
    return os.path.isfile(text) or (spelled_like_path(text) and os.path.exists(text))
