"""From what the user gave (paths, globs, folders, URLs or texts) to a list of inputs, in order."""

import io
import os
import posixpath
import sys
import warnings
from collections.abc import Iterable, Iterator, Mapping
from collections.abc import Set as AbstractSet
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from maskloom.errors import DataWarning, InputError, OptionError
from maskloom.storage.files import natural_key
from maskloom.storage.remote import public_name
from maskloom.storage.walking import FolderTest, FoundFile, find_files
from maskloom.text import mds
from maskloom.text.data_files import data_files
from maskloom.text.inputs import Input, read_if_there
from maskloom.text.sniff import DATA_SUFFIXES, suffix_of

_SAY_WHICH = "Give files as pathlib.Path objects, or texts as {'text': ...} records."


def find_inputs(given: Any, exclude: FolderTest = lambda folder: False) -> list[Input]:
    """Paths, globs, folders, URLs and "-"; or a binary file object; or an iterable of texts or records."""
    if isinstance(given, str | os.PathLike):
        return _path_inputs([given], exclude)
    if isinstance(given, io.RawIOBase | io.BufferedIOBase):
        return [Input("<stream>", stream=given)]  # type: ignore[arg-type]
    _refuse_mistakes(given)
    if (rows := _table_rows(given)) is not None:
        return [Input(None, records=rows)]
    if isinstance(given, list | tuple):
        return _path_inputs(given, exclude) if _are_paths(given) else [Input(None, records=given)]
    items = iter(given)
    first = list(islice(items, 1))
    if first and isinstance(first[0], os.PathLike):
        return _path_inputs(sorted([*first, *items], key=natural_key), exclude)  # as from Path.glob, in no order
    if first and isinstance(first[0], str) and _names_files(first[0]):
        raise OptionError(
            f"the first of these texts, {first[0]!r}, names a file. Give file names in a list. {_SAY_WHICH}"
        )
    return [Input(None, records=chain(first, items))]


def _refuse_mistakes(given: Any) -> None:
    if isinstance(given, Mapping):
        problem = f"a mapping with the keys {list(given)[:10]}. Give one split or column of it, or a list of records"
    elif isinstance(given, AbstractSet):
        problem = "a set, whose order changes from run to run. Give sorted(inputs)"
    elif isinstance(given, io.TextIOBase):
        problem = "an open text file. Give its path, or open it with 'rb'"
    elif isinstance(given, bytes) or not (isinstance(given, Iterable) or hasattr(given, "__getitem__")):
        problem = f"of type {type(given).__name__}. Give paths, or an iterable of texts or records"
    else:
        return
    raise OptionError(f"the input is {problem}.")


def _table_rows(table: Any) -> Iterator[Any] | None:
    """The rows of a datasets, pyarrow or pandas table, else None. Their own iteration is slow, or goes by column."""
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
    # The first 2,000 are enough to decide.
    sample = items[:2000]
    paths = [item for item in sample if isinstance(item, os.PathLike) or (isinstance(item, str) and _like_path(item))]
    if len(paths) == len(sample):
        return True
    if 2 * len(paths) >= len(sample) or any(_names_files(os.fspath(path)) for path in paths):
        other = next(item for item in sample if item not in paths)
        raise OptionError(
            f"can't tell whether this list holds files or texts: {public_name(os.fspath(paths[0]))!r} looks like a "
            f"file, and {public_name(str(other))[:60]!r} is none. {_SAY_WHICH}"
        )
    return False


def _like_path(text: str) -> bool:
    return _spelled_like_path(text) or (len(text) <= 4096 and os.path.lexists(text))


def _names_files(text: str) -> bool:
    if len(text) > 4096 or "\0" in text:
        return False
    return os.path.isfile(text) or (_spelled_like_path(text) and os.path.exists(text))


def _spelled_like_path(text: str) -> bool:
    if len(text) > 4096 or "\n" in text or "\0" in text:
        return False
    return suffix_of(text) in (*DATA_SUFFIXES, ".txt", ".bin") or (os.sep in text and " " not in text and len(text) > 1)


def _path_inputs(paths: Iterable[Any], exclude: FolderTest) -> list[Input]:
    found, repeated = [], []
    asked: dict[str | None, tuple[str, ...]] = {}
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"the inputs mix paths with {type(path).__name__} values. Give one kind.")
        inputs = _inputs_at(os.fspath(path), exclude)
        if not inputs:
            raise InputError(f"{public_name(os.fspath(path))}: holds no files to read. Check the path.")
        for each in inputs:
            earlier = asked.get(each.location, ())
            if "" in earlier or each.members in earlier:
                repeated.append(each.name)
            else:
                found.append(replace(each, read_before=earlier) if earlier else each)
                asked[each.location] = (*earlier, each.members)
    if repeated:
        more = f" and {len(repeated) - 1:,} more" * (len(repeated) > 1)
        warnings.warn(f"{repeated[0]}{more}: named more than once, and read once.", DataWarning, stacklevel=4)
    return found


def _inputs_at(path: str, exclude: FolderTest) -> list[Input]:
    if path == "-":
        return [Input("<stdin>", stream=sys.stdin.buffer)]
    if posixpath.basename(path) == mds.INDEX and mds.listed_shards([path], partial(_read_index, None)):
        path = posixpath.dirname(path) or "."
    if (matches := find_files(path, exclude)) is None:
        hint = "Check the path." if _spelled_like_path(path) or " " not in path else "To give a text, put it in a list."
        raise InputError(f"{public_name(path)[:200]}: no such file or folder. {hint}")
    # `**` matches a folder and also the files in it.
    files = {file.name: file for match in matches for file in match.files}
    folders = [[file.name for file in match.files] for match in matches if match.is_folder]
    by_name = [file.name for match in matches if not match.is_folder for file in match.files]
    read = cache(lambda name: _read_index(files.get(name), name))
    kept = data_files(folders, by_name, read) if folders or len(files) > 1 else set(files)
    listed = {name: shard.raw_data for name, shard in mds.listed_shards(kept, read).items()}
    inputs = (Input(*file, listed=listed.get(mds.raw_name(name))) for name, file in files.items() if name in kept)
    return list({each.location: each for each in inputs}.values())


def _read_index(file: FoundFile | None, name: str) -> bytes | None:
    """Read an index file, even one that is not among the inputs: a glob such as `*.arrow` does not match it."""
    if file is None and ("://" in name or not os.path.isfile(name)):
        return None
    return read_if_there(file.location if file else name)
