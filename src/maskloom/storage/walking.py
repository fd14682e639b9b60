"""Finding the files that a path, a glob or a URL names, in an order that is the same everywhere.

URLs are listed by fsspec. Local folders are not: its walk doesn't follow links, and its globs match hidden files.
"""

import glob
import os
import re
import stat
from collections.abc import Callable, Iterator
from typing import NamedTuple

from maskloom.errors import Error, InputError
from maskloom.storage.archives import INTO_ARCHIVE
from maskloom.storage.files import natural_key
from maskloom.storage.remote.file_systems import Details, UrlListing
from maskloom.storage.remote.urls import is_web, public_name

FolderTest = Callable[[str], bool]

LITTER = re.compile(r"\..*|_SUCCESS|_(common_)?metadata|__MACOSX|__pycache__|Thumbs\.db|lost\+found")
"""What systems and tools leave in folders of data."""

_URL = re.compile(r"[a-zA-Z][\w+.:-]*://")
_WILDCARD = re.compile(r"[*?[]")
_VERSION_KEYS = ("etag", "generation", "blob_id", "digest", "content-md5", "lastmodified", "last_modified", "mtime")


class FoundFile(NamedTuple):
    name: str
    """As a corpus stores it and errors give it."""
    location: str
    """An absolute path or a URL."""
    size: int | None = None
    stamp: str | None = None
    """Changes whenever the content may have. Only a file that any process can open has one."""
    members: str = ""
    """Where the file is an archive, a path or glob inside it. Empty for all of it."""


class Match(NamedTuple):
    """Files that were asked for by name or pattern, or all files under one folder."""

    files: list[FoundFile]
    is_folder: bool = False
    passed_over: tuple[str, ...] = ()
    """What else the folder holds: `LITTER`, and folders that were excluded or hidden, each with a final slash."""


def find_files(name: str, exclude: FolderTest) -> list[Match] | None:
    """What a path, glob or URL names, or None if there is no such path. `exclude` leaves local folders out.

    A local path may lead into an archive, as `all.zip/train/*.txt` does.
    """
    if _URL.match(name) and not name.startswith("file://"):
        return [_url_match(name)]
    name = expand_home(name.removeprefix("file://"))
    if os.path.lexists(name):
        return [_local_match(name, exclude)]
    if paths := glob_paths(name):
        return [_local_match(path, exclude) for path in paths if not any(map(exclude, (path, *parents(path))))]
    for found in INTO_ARCHIVE.finditer(name):
        archive, members = name[: found.end() - 1], name[found.end() :]
        paths = list(filter(os.path.isfile, [archive] if os.path.lexists(archive) else glob_paths(archive)))
        if paths:
            return [Match([local_file(path)._replace(members=members)]) for path in paths]
    return None


def expand_home(path: str) -> str:
    """Expand a leading `~`, unless a file really has that name."""
    return path if "\0" in path or os.path.lexists(path) else os.path.expanduser(path)


def glob_paths(pattern: str) -> list[str]:
    could_match = _WILDCARD.search(pattern) and len(pattern) <= 4096 and "\0" not in pattern
    return sorted(glob.glob(pattern, recursive=True), key=natural_key) if could_match else []


def list_folder(folder: str | os.PathLike[str], error_type: type[Error], raw: bool = False) -> list[os.DirEntry[str]]:
    """A folder's entries in natural order, without those that match `LITTER`. If `raw`, all of them, in no order."""
    try:
        with os.scandir(folder) as listing:
            entries = [entry for entry in listing if raw or not LITTER.fullmatch(entry.name)]
    except OSError as error:
        raise error_type(f"{folder}: can't be listed ({error.strerror}). Check its permissions.") from error
    return entries if raw else sorted(entries, key=lambda entry: natural_key(entry.name))


def walk(
    folder: str, stop: FolderTest, error_type: type[Error], raw: bool = False, above: frozenset[str] = frozenset()
) -> Iterator[os.DirEntry[str]]:
    """Every file under a folder, depth first, following links. A folder that passes `stop` is yielded, not entered."""
    real = os.path.realpath(folder)
    if real in above:
        return
    for entry in list_folder(folder, error_type, raw):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            yield from [entry] if stop(entry.path) else walk(entry.path, stop, error_type, raw, above | {real})
        else:
            yield entry


def local_file(path: str) -> FoundFile:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror}). Check the path and its permissions.") from error
    name = _printable(path)
    if not stat.S_ISREG(status.st_mode):
        return FoundFile(name, os.path.abspath(path))  # a pipe, as from <(command)
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return FoundFile(name, os.path.abspath(path), status.st_size, stamp)


def _local_match(path: str, exclude: FolderTest) -> Match:
    if not os.path.isdir(path):
        return Match([local_file(path)])

    def stop(folder: str) -> bool:
        return bool(LITTER.fullmatch(os.path.basename(folder))) or exclude(folder)

    paths, passed_over = [], []
    for entry in () if exclude(path) else walk(path, stop, InputError, raw=True):
        if os.path.isdir(entry) if entry.is_symlink() else entry.is_dir():
            passed_over.append(f"{_printable(entry.path)}/")
        elif LITTER.fullmatch(entry.name):
            passed_over.append(_printable(entry.path))
        elif entry.is_symlink() or entry.is_file():  # a broken link stays in, to be reported
            paths.append(entry.path)
    return Match([local_file(path) for path in sorted(paths, key=natural_key)], True, tuple(passed_over))


def _printable(path: str) -> str:
    return os.fsencode(os.path.normpath(path)).decode(errors="backslashreplace")


def litter_in(path: str) -> str | None:
    """The start of a relative path, up to its first part that is `LITTER`, if it has one."""
    parts = path.split("/")
    for count, part in enumerate(parts, 1):
        if LITTER.fullmatch(part):
            return path if count == len(parts) else "/".join([*parts[:count], ""])
    return None


def parents(name: str) -> Iterator[str]:
    """The folders above `name`, the nearest first."""
    while name := name.rpartition("/")[0]:
        yield name


def _url_match(url: str) -> Match:
    listing = UrlListing(url)
    system, path = listing.system, listing.path
    is_glob = not is_web(url) and _WILDCARD.search(path)
    if not is_glob:
        details = listing.patiently(lambda: system.info(path))
        if details["type"] != "directory":
            return Match([_url_file(url, details)])
    found = listing.glob(path) if is_glob else listing.patiently(lambda: system.find(path, detail=True))

    def url_of(inner: str) -> str:
        # Keeps the host, and any outer layers of a chained URL.
        return url.replace(path, inner, 1) if path and path in url else str(system.unstrip_protocol(inner))

    names = sorted((name for name, details in found.items() if details["type"] == "file"), key=natural_key)
    files = [_url_file(url_of(name), found[name]) for name in names]
    if is_glob:
        return Match(files)
    root = public_name(url)
    litter = {file.name: litter_in(file.name.removeprefix(root)) for file in files}
    passed_over = {(root if name.startswith(root) else "") + start for name, start in litter.items() if start}
    return Match([file for file in files if not litter[file.name]], True, tuple(sorted(passed_over)))


def _url_file(url: str, details: Details) -> FoundFile:
    versions = [f"{value}" for key, value in sorted(details.items()) if key.lower() in _VERSION_KEYS and value]
    shared = versions and details.get("size") is not None and "memory://" not in url and not is_web(url)
    return FoundFile(public_name(url), url, details.get("size"), f"{details['size']} {versions}" if shared else None)
