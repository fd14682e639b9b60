"""Expands paths, folders and globs into data files, and detects each one's format from its content."""

import os
import re
import warnings
from collections.abc import Iterable, Iterator
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskloom.corpus.manifest import remote_manifest
from maskloom.corpus.stored import is_corpus
from maskloom.errors import DataError, DataWarning, InputError, OptionError, warn
from maskloom.formats.compression import decoded_head
from maskloom.formats.exported import EXPORT_MANIFEST, EXPORT_WORK, read_export
from maskloom.inputs.readers.flat_ids import is_llm_c
from maskloom.inputs.sniff import DATA_SUFFIXES, suffix_of
from maskloom.storage.files import map_file, natural_key
from maskloom.storage.remote.remote_folder import RemoteFolder
from maskloom.storage.remote.urls import public_name
from maskloom.storage.walking import LITTER, expand_home, glob_paths, list_folder, walk

_COMPANION = re.compile(r".*\.index|.*_metrics\.json|export\.sums")
"""Index, metrics and checksum files. They belong to a record file, and are not data themselves."""
_NAMED_LIKE_DATA = re.compile(r"tf_?record|\.(hdf5|h5|npy)$|^epoch_[0-9]+\.json", re.IGNORECASE)
_EPOCH_ROW = re.compile(rb'(.*\n){0,2}[\s[]*\{\s*[^{\n]*"(tokens_original|tokens_masked|masked_lm_labels)"\s*:')
_TEXT, _EMPTY, _UNKNOWN = "text", "empty", "unknown"
_NOT_DATA = {
    _EMPTY: "is empty. Check the path, and copy the file again or delete it.",
    _TEXT: "is text, not a corpus or records. Tokenize it first, with `maskloom build`.",
    _UNKNOWN: "is not TFRecord, HDF5, Megatron or epoch JSON Lines, or its first record is damaged. If it lies "
    'beside the data, name the data by a glob. For raw shards, give format="raw".',
}


def find_data(path: Any, format: str | None) -> dict[Path, str]:
    """Each corpus folder, Megatron index or record file, in order, with its format."""
    named = list(path) if isinstance(path, Iterable) and not isinstance(path, str) else [path]
    if not named or not all(isinstance(name, str | os.PathLike) and "\0" not in str(name) for name in named):
        raise OptionError(f"path={path!r:.100} must be a path, a glob, or a list of them.")
    if not isinstance(path, list | tuple):  # a set, or the files of Path.glob, come in no order
        named.sort(key=natural_key)
    found: dict[Path, str] = {}
    seen: set[str] = set()
    for name in [os.fspath(name) for name in named]:
        own = dict(_expand(name, format))
        if not own:
            raise DataError(
                f"{name}: holds no {format or 'corpus or record'} files. Tokenize text first, with `maskloom build`."
            )
        for file, kind in own.items():
            real = os.path.realpath(file)
            if real not in seen:
                found[file] = kind
            elif kind != "megatron":  # a shell's glob names both of a pair's files
                warn(f"{file}: named more than once, and read once.")
            seen.add(real)
    return found


def _expand(name: str, format: str | None) -> Iterator[tuple[Path, str]]:
    if "://" in name or not name:
        raise OptionError(f"{public_name(name)!r}: this needs the data on a mounted file system. Give its path.")
    path = Path(expand_home(name)).absolute()
    if os.path.isdir(path):
        yield from _in_folder(path, format)
    elif os.path.lexists(path):
        yield _named_file(path, format)
    elif os.path.lexists(f"{path}.idx") or os.path.lexists(f"{path}.bin"):
        yield Path(f"{path}.idx"), "megatron"
    elif matches := {Path(match).absolute() for match in glob_paths(expand_home(name))}:
        outermost = [path for path in matches if matches.isdisjoint(path.parents) and not LITTER.fullmatch(path.name)]
        yield from _among(sorted(outermost, key=natural_key), format)
    else:
        raise DataError(f"{name[:200]}: no such file or folder. Check the path.")


def _in_folder(folder: Path, format: str | None) -> Iterator[tuple[Path, str]]:
    if is_corpus(folder):
        yield folder, "corpus"
    elif manifest := read_export(folder):
        if manifest["format"] == "mds":
            raise DataError(f"{folder}: is MDS, which only a build reads.")
        suffix, listed = Path(manifest["data"][0]).suffix, {*manifest["files"], EXPORT_MANIFEST}
        others = [Path(entry) for entry in list_folder(folder, DataError) if entry.name not in listed]
        alike = [path for path in others if path.suffix == suffix and path.is_file()]
        yield from ((folder / name, manifest["format"]) for name in manifest["data"])
        if strays := [path for path in alike if _sniff(path) == manifest["format"]]:
            raise DataError(
                f"{min(strays)}: is not part of the export that it lies in. To read it too, open "
                f"{str(folder / f'*{suffix}')!r}. To leave it out, move it away, or name the export's own files."
            )
    elif os.path.lexists(folder / EXPORT_WORK):
        raise DataError(f"{folder}: its export has not finished. Run the export again.")
    else:
        yield from _among(map(Path, walk(str(folder), _ends_walk, DataError)), format)


def _ends_walk(folder: str) -> bool:
    """Whether to stop descending. A corpus or an export lists its own files, and a companion folder holds no data."""
    path = Path(folder)
    return bool(
        _COMPANION.fullmatch(path.name) or is_corpus(path) or os.path.lexists(path / EXPORT_WORK) or read_export(path)
    )


def _among(paths: Iterable[Path], format: str | None) -> Iterator[tuple[Path, str]]:
    """The data among `paths`. Text and index files are skipped; any other unknown file may be damaged, so it fails."""
    for path in paths:
        if _COMPANION.fullmatch(path.name):
            continue
        if path.is_dir():
            yield from _in_folder(path, format)
            continue
        kind = _sniff(path)
        if kind in (_TEXT, _EMPTY) and not _NAMED_LIKE_DATA.search(path.name):
            continue
        if kind == _EMPTY and "record" in path.name.lower():
            from maskloom.formats.tfrecord.offsets import find_offsets

            find_offsets(path, map_file(path))  # refuses it if its index lists records
            warn(f"{path}: is empty.")
        elif kind in _NOT_DATA or format in (None, kind):
            yield _named_file(path, format, kind)


def _named_file(path: Path, format: str | None, kind: str | None = None) -> tuple[Path, str]:
    _refuse_pipe(path)
    kind = format or kind or _sniff(path)
    if kind == _EMPTY and _NAMED_LIKE_DATA.search(path.name) and "record" in path.name.lower():
        kind = "tfrecord"  # a writer with no records leaves such a file
    if kind in _NOT_DATA:
        raise DataError(f"{path}: {_NOT_DATA[kind]}")
    return path.with_suffix(".idx") if kind == "megatron" and path.suffix == ".bin" else path, kind


def _refuse_pipe(path: Path) -> None:
    if os.path.exists(path) and not path.is_file():
        raise DataError(f"{path}: is not a regular file, and data is read in any order. Save it to a file first.")


def _sniff(path: Path) -> str:
    _refuse_pipe(path)
    head = map_file(path)[:4096].tobytes()
    if head.startswith((b"MMIDIDX", b"TNTIDX")) or (path.suffix == ".bin" and path.with_suffix(".idx").exists()):
        return "megatron"
    if is_llm_c(head):
        return _UNKNOWN
    if any(head.startswith(b"\x89HDF\r\n\x1a\n", at) for at in (0, 512, 1024, 2048)):
        return "hdf5"
    if path.suffix == ".npy":
        return "raw"
    if not head:
        return _EMPTY
    from maskloom.formats.tfrecord.offsets import starts_with_record

    # A record's length contains zero bytes and text does not. Testing that first avoids loading a kernel for text.
    if b"\0" in head[:8] and starts_with_record(head):
        return "tfrecord"
    content = decoded_head(path)
    if not content or (b"\0" in content[:8] and starts_with_record(content)):
        return "tfrecord"
    text = decoded_head(path, text=True)
    if _EPOCH_ROW.match(text):
        return "jsonl"
    if b"\0" not in text:
        return _TEXT
    # Let the reader say what is wrong with it.
    if path.suffix == ".bin":
        return "megatron"
    return "tfrecord" if "record" in path.name.lower() else _UNKNOWN


def first_path(data: Any) -> str | None:
    """The path or URL that `data` is, or that its list starts with."""
    first = data[0] if isinstance(data, list | tuple) and data else data
    return os.fspath(first) if isinstance(first, str | os.PathLike) and "\0" not in os.fspath(first) else None


def kind_of_tokens(data: Any) -> str | None:
    """The format of the first corpus or record file that `data` names. None for text, and for anything but paths."""
    name = first_path(data)
    if name is None:
        return None
    if "://" in name:
        return "corpus" if _is_remote_corpus(name) else None
    if os.path.exists(name) and not (os.path.isfile(name) or os.path.isdir(name)):
        return None  # a pipe
    with warnings.catch_warnings(), suppress(DataError, OptionError):
        warnings.simplefilter("ignore", DataWarning)
        return next((kind for _, kind in _expand(name, None)), None)
    return "corpus" if is_corpus(expand_home(name)) else None


def _is_remote_corpus(url: str) -> bool:
    name = public_name(url)
    if any(mark in name for mark in ("*", "::", " ")) or suffix_of(name) in (*DATA_SUFFIXES, ".txt"):
        return False
    try:
        return remote_manifest(RemoteFolder(url)) is not None
    except InputError:  # reading it as text says what is wrong
        return False
