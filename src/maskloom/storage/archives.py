"""Tar and ZIP archives as a mapping from path to member. Members are read in place, not unpacked to disk."""

import os
import posixpath
import re
import stat
import tarfile
import zipfile
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, contextmanager, suppress
from functools import partial
from typing import IO, NamedTuple

from maskloom.storage.spool import Spool
from maskloom.storage.streams import Peeked, decompressed

ARCHIVE_SUFFIXES = (".tar", ".tgz", ".tbz2", ".txz", ".tzst", ".zip")
INTO_ARCHIVE = re.compile(r"\.(tar(\.\w+)?|tgz|tbz2|txz|tzst|zip)/", re.IGNORECASE)
"""Where a path leaves the file system and goes on inside an archive."""

_TAR_BLOCK = 512
_MOST_LINKS = 40

Opener = Callable[[], AbstractContextManager[IO[bytes]]]


class Member(NamedTuple):
    size: int
    open: Opener


MemberTest = Callable[[str, Member], bool]
Entries = dict[str, Member | str]
"""Path → member or, for a link, the path it points to. If a path occurs twice the later entry wins, as in unpacking."""


def archive_kind(head: bytes, suffix: str) -> str | None:
    """ "tar" or "zip", from decompressed first bytes. The oldest tar format has no mark, so its name must tell."""
    if head.startswith((b"PK\x03\x04", b"PK\x05\x06")):
        return "zip"
    is_tar = head[257:263] in (b"ustar\0", b"ustar ") or (suffix in ARCHIVE_SUFFIXES and suffix != ".zip")
    return "tar" if is_tar and b"\0" in head[:_TAR_BLOCK] else None


@contextmanager
def open_archive(file: IO[bytes], kind: str, stops_early: MemberTest) -> Iterator[dict[str, Member]]:
    """The files in it, by path. `file` is seekable and decompressed, so they can be read in any order at no cost.

    If it is a `Spool`, then of a member that `stops_early`, only what that test read is kept.
    """
    if kind == "zip":
        with zipfile.ZipFile(file) as zipped:
            yield _followed(_zip_entries(zipped))
    else:
        with tarfile.open(fileobj=file, mode="r:", encoding="utf-8") as tar:
            entries = _tar_entries(tar, file, stops_early)
            _check_end(file, tar.offset)
            yield _followed(entries)


def member_sizes(path: str) -> dict[str, int]:
    """The files in a local archive, without storing any. Empty if it can't be read."""
    with suppress(Exception), open(path, "rb") as file:  # each decompressor has errors of its own
        if path.lower().endswith(".zip"):
            listed = zipfile.ZipFile(file).infolist()
            return {_plain(entry.filename): entry.file_size for entry in listed if not entry.is_dir()}
        with tarfile.open(fileobj=decompressed(Peeked(file)), mode="r|") as tar:
            return {_plain(entry.name): entry.size for entry in tar if entry.isfile()}
    return {}


def _zip_entries(archive: zipfile.ZipFile) -> Entries:
    entries: Entries = {}
    for entry in archive.infolist():
        path = _plain(entry.filename.replace("\\", "/"))  # as some Windows programs write it
        if stat.S_ISLNK(entry.external_attr >> 16):
            with archive.open(entry) as link:
                entries[path] = _target(path, os.fsdecode(link.read(4096)))
        elif not entry.filename.endswith(("/", "\\")):
            entries[path] = Member(entry.file_size, partial(archive.open, entry))
    return entries


def _tar_entries(archive: tarfile.TarFile, file: IO[bytes], stops_early: MemberTest) -> Entries:
    entries: Entries = {}
    for entry in archive:
        path = _plain(entry.name)
        if entry.issym():
            entries[path] = _target(path, entry.linkname)
        elif entry.islnk():  # tarfile would search all members for each link
            entries[path] = entries.get(_plain(entry.linkname), _plain(entry.linkname))
        elif entry.isfile():
            entries[path] = member = Member(entry.size, partial(archive.extractfile, entry))  # type: ignore[arg-type]
            if isinstance(file, Spool) and stops_early(path, member):
                file.drop_until(archive.offset - 1)  # tarfile checks that a member's last byte is there
    return entries


def _check_end(file: IO[bytes], offset: int) -> None:
    """Check that only zeros follow the last member. tarfile silently stops at a damaged or missing header."""
    file.seek(offset)
    rest = file.read(1 << 20)
    if len(rest) < _TAR_BLOCK:
        raise EOFError("the archive is cut short")
    while rest:
        if rest.count(0) < len(rest):
            raise ValueError(f"the archive is damaged after byte {offset:,}, or another was joined to it")
        rest = file.read(1 << 20)


def _plain(path: str) -> str:
    """Without a leading `/`, `./` or `../`, and printable."""
    return posixpath.normpath(f"/{path}").lstrip("/").encode(errors="surrogateescape").decode(errors="backslashreplace")


def _target(path: str, link: str) -> str:
    return posixpath.normpath(posixpath.join(posixpath.dirname(path), link))


def _followed(entries: Entries) -> dict[str, Member]:
    """Resolve links. A broken link fails when it is read.

    A link to a folder is left out, since the folder's files are listed under their own paths.
    """
    folders = {"."} | {path[: slash.start()] for path in entries for slash in re.finditer("/", path)}
    members = {}
    for path, entry in entries.items():
        for _ in range(_MOST_LINKS):
            if isinstance(entry, Member) or entry not in entries:
                break
            entry = entries[entry]
        if isinstance(entry, Member):
            members[path] = entry
        elif entry not in folders:
            members[path] = Member(0, partial(_broken_link, entry))
    return members


def _broken_link(target: str) -> IO[bytes]:
    raise FileNotFoundError(f"it is a link to {target!r}, which is no file in the archive")
