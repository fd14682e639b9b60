"""From what the user gave (paths, globs, folders, URLs or texts) to a list of inputs, in order."""

import glob
import io
import logging
import os
import re
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from itertools import chain, islice
from typing import Any

from maskloom.errors import DataWarning, InputError, OptionError
from maskloom.storage.files import natural_key
from maskloom.text.inputs import Input
from maskloom.text.sniff import RECORD_SUFFIXES, suffix_of

Exclude = Callable[[str], bool]
"""Says which folders are left out of a search."""


_URL = re.compile(r"[a-zA-Z][\w+.:-]*://")


_WILDCARD = re.compile(r"[*?[]")


_SIDECAR = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE
)


_LITTER = re.compile(r"\..*|_SUCCESS|_(common_)?metadata|__MACOSX|__pycache__|Thumbs\.db|lost\+found")


log = logging.getLogger("maskloom")

_SAY_WHICH = "Give files as pathlib.Path objects, or texts as {'text': ...} records."


def find_inputs(inputs: Any, exclude: Exclude = lambda folder: False) -> list[Input]:
    """Paths, globs, folders, URLs and "-"; or a binary file object; or an iterable of texts or records."""
    if isinstance(inputs, str | os.PathLike):
        return path_inputs([inputs], exclude)
    if isinstance(inputs, io.RawIOBase | io.BufferedIOBase):
        return [Input("<stream>", stream=inputs)]  # type: ignore[arg-type]
    _refuse_mistakes(inputs)
    if (rows := _table_rows(inputs)) is not None:
        return [Input(None, records=rows)]
    if isinstance(inputs, list | tuple):
        return path_inputs(inputs, exclude) if _are_paths(inputs) else [Input(None, records=inputs)]
    items = iter(inputs)
    first = list(islice(items, 1))
    if first and isinstance(first[0], os.PathLike):
        return path_inputs(sorted([*first, *items], key=natural_key), exclude)  # as from Path.glob, in no order
    if first and isinstance(first[0], str) and _names_files(first[0]):
        raise OptionError(
            f"the first of these texts, {first[0]!r}, names a file. Give file names in a list. {_SAY_WHICH}"
        )
    return [Input(None, records=chain(first, items))]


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


def spelled_like_path(text: str) -> bool:
    if len(text) > 4096 or "\n" in text or "\0" in text:
        return False
    return suffix_of(text) in (*RECORD_SUFFIXES, ".txt") or (os.sep in text and " " not in text and len(text) > 1)


def path_inputs(paths: Iterable[Any], exclude: Exclude) -> list[Input]:
    inputs: dict[str | None, Input] = {}
    repeated = []
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"the inputs mix paths with {type(path).__name__} values. Give one kind.")
        found = _expand(os.fspath(path), exclude)
        if not found:
            raise InputError(f"{os.fspath(path)}: holds no files to read. Check the path.")
        repeated += [input.name for input in found if inputs.setdefault(input.location, input) is not input]
    if repeated:
        more = f" and {len(repeated) - 1:,} more" * (len(repeated) > 1)
        warnings.warn(f"{repeated[0]}{more}: named more than once, and read once.", DataWarning, stacklevel=4)
    return list(inputs.values())


def _expand(path: str, exclude: Exclude) -> list[Input]:
    if path == "-":
        return [Input("<stdin>", stream=sys.stdin.buffer)]
    if _URL.match(path) and not path.startswith("file://"):
        from maskloom.text.remote import url_inputs

        inputs, folder = url_inputs(path)
        if folder is None:
            return inputs
        inner = {input: str(input.name).removeprefix(folder).split("/") for input in inputs}
        return _without_sidecars([input for input in inputs if not any(map(_LITTER.fullmatch, inner[input]))])
    path = path.removeprefix("file://")
    if "\0" not in path and not os.path.lexists(path):
        path = os.path.expanduser(path)
    if os.path.isdir(path):
        return _without_sidecars([local_input(name) for name in sorted(_walk(path, exclude, set()), key=natural_key)])
    if os.path.lexists(path):
        return [local_input(path)]
    could_be_glob = _WILDCARD.search(path) and len(path) <= 4096 and "\0" not in path
    if not (could_be_glob and (matches := sorted(glob.glob(path, recursive=True), key=natural_key))):
        hint = "Check the path." if spelled_like_path(path) or " " not in path else "To give a text, put it in a list."
        raise InputError(f"{path[:200]}: no such file or folder. {hint}")
    matches = [match for match in matches if not _inside_excluded(match, exclude)]
    return list({input.location: input for match in matches for input in _expand(match, exclude)}.values())


def _inside_excluded(path: str, exclude: Exclude) -> bool:
    while path and path != os.path.dirname(path):
        if exclude(path):
            return True
        path = os.path.dirname(path)
    return False


def _walk(folder: str, exclude: Exclude, above: set[str]) -> Iterator[str]:
    real = os.path.realpath(folder)
    if real in above or exclude(folder):
        return
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if not _LITTER.fullmatch(entry.name)]
    except OSError as error:
        raise InputError(f"{folder}: can't be listed ({error.strerror}). Check its permissions.") from error
    for entry in entries:
        if entry.is_dir():
            yield from _walk(entry.path, exclude, above | {real})
        elif entry.is_file() or entry.is_symlink():
            yield entry.path


def _without_sidecars(inputs: list[Input]) -> list[Input]:
    """Beside record files, a README describes the data. Among texts it is one of them."""
    data = [input for input in inputs if not _SIDECAR.fullmatch(os.path.basename(str(input.name)))]
    if len(data) == len(inputs) or not any(suffix_of(str(input.name)) in RECORD_SUFFIXES for input in data):
        return inputs
    left_out = sorted({str(input.name) for input in inputs} - {input.name for input in data})
    log.info("left out, as they describe the data: %s", ", ".join(left_out[:10]) + " and more" * (len(left_out) > 10))
    return data


def local_input(path: str) -> Input:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror}). Check the path and its permissions.") from error
    name = os.fsencode(os.path.normpath(path)).decode(errors="backslashreplace")
    if not stat.S_ISREG(status.st_mode):
        return Input(name, os.path.abspath(path))  # a pipe, as from <(command)
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Input(name, os.path.abspath(path), status.st_size, stamp)
