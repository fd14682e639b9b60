"""From paths, globs, folders and URLs to the files that they name, in order."""

import glob
import logging
import os
import re
import stat
import sys
import warnings
from collections.abc import Callable, Iterable, Iterator
from typing import Any

from maskloom.errors import DataWarning, InputError, OptionError
from maskloom.files import natural_key
from maskloom.text.sniff import RECORD_SUFFIXES, suffix_of
from maskloom.text.sources import Source

log = logging.getLogger("maskloom")

_URL = re.compile(r"[a-zA-Z][\w+.:-]*://")
_WILDCARD = re.compile(r"[*?[]")
_SIDECAR = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE
)
_LITTER = re.compile(r"\..*|_SUCCESS|_(common_)?metadata|__MACOSX|__pycache__|Thumbs\.db|lost\+found")

Exclude = Callable[[str], bool]
"""Says which folders are left out of a search."""


def spelled_like_path(text: str) -> bool:
    if len(text) > 4096 or "\n" in text or "\0" in text:
        return False
    return suffix_of(text) in (*RECORD_SUFFIXES, ".txt") or (os.sep in text and " " not in text and len(text) > 1)


def path_sources(paths: Iterable[Any], exclude: Exclude) -> list[Source]:
    sources: dict[str | None, Source] = {}
    repeated = []
    for path in paths:
        if not isinstance(path, str | os.PathLike):
            raise OptionError(f"the inputs mix paths with {type(path).__name__} values. Give one kind.")
        found = _expand(os.fspath(path), exclude)
        if not found:
            raise InputError(f"{os.fspath(path)}: holds no files to read. Check the path.")
        repeated += [source.name for source in found if sources.setdefault(source.location, source) is not source]
    if repeated:
        more = f" and {len(repeated) - 1:,} more" * (len(repeated) > 1)
        warnings.warn(f"{repeated[0]}{more}: named more than once, and read once.", DataWarning, stacklevel=4)
    return list(sources.values())


def _expand(path: str, exclude: Exclude) -> list[Source]:
    if path == "-":
        return [Source("<stdin>", stream=sys.stdin.buffer)]
    if _URL.match(path) and not path.startswith("file://"):
        from maskloom.text.remote import url_sources

        sources, folder = url_sources(path)
        if folder is None:
            return sources
        inner = {source: str(source.name).removeprefix(folder).split("/") for source in sources}
        return _without_sidecars([source for source in sources if not any(map(_LITTER.fullmatch, inner[source]))])
    path = path.removeprefix("file://")
    if "\0" not in path and not os.path.lexists(path):
        path = os.path.expanduser(path)
    if os.path.isdir(path):
        return _without_sidecars([local_source(name) for name in sorted(_walk(path, exclude, set()), key=natural_key)])
    if os.path.lexists(path):
        return [local_source(path)]
    could_be_glob = _WILDCARD.search(path) and len(path) <= 4096 and "\0" not in path
    if not (could_be_glob and (matches := sorted(glob.glob(path, recursive=True), key=natural_key))):
        hint = "Check the path." if spelled_like_path(path) or " " not in path else "To give a text, put it in a list."
        raise InputError(f"{path[:200]}: no such file or folder. {hint}")
    matches = [match for match in matches if not _inside_excluded(match, exclude)]
    return list({source.location: source for match in matches for source in _expand(match, exclude)}.values())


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


def _without_sidecars(sources: list[Source]) -> list[Source]:
    """Beside record files, a README describes the data. Among texts it is one of them."""
    data = [source for source in sources if not _SIDECAR.fullmatch(os.path.basename(str(source.name)))]
    if len(data) == len(sources) or not any(suffix_of(str(source.name)) in RECORD_SUFFIXES for source in data):
        return sources
    left_out = sorted({str(source.name) for source in sources} - {source.name for source in data})
    log.info("left out, as they describe the data: %s", ", ".join(left_out[:10]) + " and more" * (len(left_out) > 10))
    return data


def local_source(path: str) -> Source:
    try:
        status = os.stat(path)
    except OSError as error:
        raise InputError(f"{path}: can't be read ({error.strerror}). Check the path and its permissions.") from error
    name = os.fsencode(os.path.normpath(path)).decode(errors="backslashreplace")
    if not stat.S_ISREG(status.st_mode):
        return Source(name, os.path.abspath(path))  # a pipe, as from <(command)
    stamp = f"{status.st_size} {status.st_mtime_ns} {status.st_ctime_ns}"
    return Source(name, os.path.abspath(path), status.st_size, stamp)
