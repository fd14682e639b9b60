"""From what the user gave (paths, globs, folders, URLs or texts) to a list of inputs, in order."""

import io
import os
import posixpath
import sys
from collections.abc import Iterable, Iterator, Mapping, Sequence
from collections.abc import Set as AbstractSet
from dataclasses import replace
from functools import cache, partial
from itertools import chain, islice
from typing import Any

from maskloom.errors import InputError, OptionError, warn
from maskloom.inputs.choosing import HIDDEN, Chosen, Listing, Rules, Splits
from maskloom.inputs.one_input import Input, can_look_ahead, open_file, read_if_there
from maskloom.inputs.readers import mds
from maskloom.inputs.reading import Reading, Value
from maskloom.inputs.sniff import DATA_SUFFIXES, suffix_of
from maskloom.storage.archives import Opener
from maskloom.storage.files import natural_key
from maskloom.storage.remote.urls import public_name
from maskloom.storage.walking import LITTER, FolderTest, FoundFile, find_files

_SAY_WHICH = "Give files as pathlib.Path objects, or texts as {'text': ...} records."


Sources = list[str | os.PathLike[str]] | Input
"""Paths that have yet to be searched, or the one input that is no file."""


def find_inputs(given: Any, reading: Reading | None = None, *, splits: Splits = "train") -> list[Input]:
    """Paths, globs, folders, URLs and "-"; or a binary file object; or an iterable of texts or records."""
    return inputs_of(sources_of(given), reading or Reading(), Rules(splits))


def sources_of(given: Any) -> Sources:
    if isinstance(given, str | os.PathLike):
        return [given]
    if isinstance(given, io.RawIOBase | io.BufferedIOBase):
        return Input("<stream>", stream=given)  # type: ignore[arg-type]
    _refuse_mistakes(given)
    rows = _table_rows(given)
    if rows is not None:
        return Input(None, records=rows)
    if isinstance(given, list | tuple):
        return list(given) if _are_paths(given) else Input(None, records=given)
    items = iter(given)
    first = list(islice(items, 1))
    if first and isinstance(first[0], os.PathLike):
        return sorted([*first, *items], key=natural_key)  # as from Path.glob, in no order
    if first and isinstance(first[0], str) and _names_files(first[0]):
        raise OptionError(
            f"the first of these texts, {first[0]!r}, names a file. Give file names in a list. {_SAY_WHICH}"
        )
    return Input(None, records=chain(first, items))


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


def _table_rows(table: Any) -> Iterator[Value] | None:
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


def _rows(batch: Any) -> Iterator[Value]:
    columns = batch.to_pydict() if hasattr(batch, "to_pydict") else dict(batch)
    return (dict(zip(columns, row, strict=True)) for row in zip(*columns.values(), strict=True))


def _are_paths(items: Sequence[Value | os.PathLike[str]]) -> bool:
    """Strings are paths if all look like paths, and texts if few do and none is a file. Between, it is an error."""
    if any(isinstance(item, os.PathLike) for item in (*items[:1], *items[-1:])):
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


def inputs_of(sources: Sources, reading: Reading, rules: Rules, exclude: FolderTest = lambda _: False) -> list[Input]:
    """The first input also tells what was left out. `exclude` says which local folders are corpora."""
    if isinstance(sources, Input):
        return [replace(sources, rules=rules)]
    found, repeated, selection = [], [], Chosen()
    asked: dict[str | None, tuple[str, ...]] = {}
    for path in sources:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"the inputs mix paths with {type(path).__name__} values. Give one kind.")
        before = len(selection.left_out)
        inputs = _inputs_at(os.fspath(path), reading, rules, exclude, selection)
        if not inputs:
            rules.check(None, reading, selection)
            out = [f"{name} ({reason})" for name, reason in islice(selection.left_out.items(), before, before + 5)]
            advice = f"Left out: {', '.join(out)}. To read such a file, name it." if out else "Check the path."
            raise InputError(f"{public_name(os.fspath(path))}: holds no files to read. {advice}")
        for each in inputs:
            earlier = asked.get(each.location, ())
            if "" in earlier or each.members in earlier:
                repeated.append(each.name)
            else:
                found.append(replace(each, read_before=earlier) if earlier else each)
                asked[each.location] = (*earlier, each.members)
    named = {each.name: each for each in found if each.name and each.name not in selection.sizes}
    rules.check(_listing("", named, [], list(named)), reading, selection)
    if repeated:
        more = f" and {len(repeated) - 1:,} more" if len(repeated) > 1 else ""
        warn(f"{repeated[0]}{more}: named more than once, and read once.")
    return [replace(found[0], left_out=selection.not_among({each.name for each in found})), *found[1:]]


def _inputs_at(path: str, reading: Reading, rules: Rules, exclude: FolderTest, selection: Chosen) -> list[Input]:
    if path == "-":
        return [Input("<stdin>", stream=sys.stdin.buffer, rules=rules)]
    if posixpath.basename(path) == mds.INDEX and mds.listed_shards([path], partial(_read_index, None)):
        path = posixpath.dirname(path) or "."
    matches = find_files(path, exclude)
    if matches is None:
        hint = "Check the path." if _spelled_like_path(path) or " " not in path else "To give a text, put it in a list."
        raise InputError(f"{public_name(path)[:200]}: no such file or folder. {hint}")
    # `**` matches a folder and also the files in it.
    files = {file.name: file for match in matches for file in match.files}
    folders = [[file.name for file in match.files] for match in matches if match.is_folder]
    by_name = [file.name for match in matches if not match.is_folder for file in match.files]
    for name in (name for match in matches for name in match.passed_over):
        selection.left_out[name] = HIDDEN if LITTER.fullmatch(posixpath.basename(name.rstrip("/"))) else "corpus"
    listing = _listing(public_name(path), files, folders, by_name)
    kept = rules.choose(listing, reading, selection) if folders or len(files) > 1 else set(files)
    listed = mds.listed_shards(kept, listing.read)
    chosen = (file for name, file in files.items() if name in kept)
    inputs = (Input(**file._asdict(), listed=listed.get(mds.raw_name(file.name)), rules=rules) for file in chosen)
    return list({each.location: each for each in inputs}.values())


def _listing(path: str, files: Mapping[str, FoundFile | Input], folders: list[list[str]], named: list[str]) -> Listing:
    def opener(name: str) -> Opener | None:
        location = files[name].location
        return partial(open_file, location) if location and can_look_ahead(location, files[name].size) else None

    sizes = {name: file.size or 0 for name, file in files.items()}
    return Listing(path, sizes, folders, named, opener, cache(lambda name: _read_index(files.get(name), name)))


def _read_index(file: FoundFile | Input | None, name: str) -> bytes | None:
    """Read an index file, even one that is not among the inputs: a glob such as `*.arrow` does not match it."""
    if file is None and ("://" in name or not os.path.isfile(name)):
        return None
    return read_if_there(str(file.location) if file else name)
