"""One remote file, read by ranges: retried after a failure, and checked against its announced size."""

import io
from collections.abc import Callable, Iterator
from functools import partial
from typing import Any

import xxhash

from maskloom.errors import InputError
from maskloom.storage.files import Checksummed
from maskloom.storage.remote.retries import SHORT_PATIENCE, Interruption, T, with_retries

_PIECE_BYTES = 1 << 22


class NoSuchFile(InputError):
    """The source answered, and has no such file."""


class Download(io.RawIOBase):
    """`read_range` gives any part of the file, and the methods of a file read it in order. For one thread.

    A subclass makes single attempts, in `fetch`.
    """

    def __init__(self, name: str) -> None:
        self.name = name
        self.size: int | None = None
        """As the source announced it."""
        self.versioned = False
        """Whether `fetch` notices any change of the content. Otherwise a resumed download is read again to compare."""
        self.first = False
        """Whether the address has yet to answer, and so may be wrong."""
        self._position = self._hashed = 0
        self._hash = xxhash.xxh3_128()
        self._resumed = False
        self._unconfirmed: tuple[int, str] | None = None

    def fetch(self, start: int, count: int, end: int | None) -> bytes:
        """At most `count` bytes from `start`, and none at the file's end. The caller will go on up to `end`."""
        raise NotImplementedError

    def disconnect(self) -> None:
        """The next `fetch` starts afresh."""
        raise NotImplementedError

    def read_range(self, start: int, end: int) -> bytes:
        """The bytes from `start` up to `end`, or to the file's end if that comes first."""
        return b"".join(self._pieces(start, end))

    def with_retries(self, attempt: Callable[[], T], first: bool = False) -> T:
        return with_retries(attempt, self.name, self._start_afresh, first=first)

    def _start_afresh(self) -> None:
        self.disconnect()
        self._resumed = True

    def expect_size(self, size: int | None) -> None:
        if size is not None:
            if self.size not in (None, size):
                raise self.changed()
            self.size = size

    def changed(self) -> InputError:
        return InputError(f"{self.name}: changed while it was being downloaded. Try again once it stays the same.")

    def _pieces(self, start: int, end: int) -> Iterator[bytes]:
        while start < end and (piece := self._piece(start, min(end - start, _PIECE_BYTES), end)):
            start += len(piece)
            yield piece

    def _piece(self, start: int, count: int, end: int | None) -> bytes:
        piece = self.with_retries(partial(self._checked_fetch, start, count, end), self.first)
        self.first = False
        return piece

    def _checked_fetch(self, start: int, count: int, end: int | None) -> bytes:
        piece = self.fetch(start, count, end)
        if self.size is not None:
            if not piece and start < self.size:
                raise Interruption(f"it ended after {start:,} of {self.size:,} bytes", patience=SHORT_PATIENCE)
            if piece and start + len(piece) > self.size:
                raise InputError(
                    f"{self.name}: is longer than the {self.size:,} bytes that were announced. "
                    "Download it with another tool, check it, and give its path."
                )
        return piece

    def readinto(self, buffer: Any) -> int:
        start = self._position
        piece = self._piece(start, len(buffer), None)
        if start == self._hashed:
            self._follow(piece)
        buffer[: len(piece)] = piece
        self._position += len(piece)
        return len(piece)

    def _follow(self, piece: bytes) -> None:
        """Hash each piece that is read in order, to notice a file that changed during an interruption.

        Unless the source is `versioned`, all that came before the last interruption is downloaded again and compared,
        before the last piece is returned.
        """
        if self._resumed and not self.versioned:
            self._unconfirmed = self._hashed, self._hash.hexdigest()
        self._hash.update(piece)
        self._hashed += len(piece)
        if not piece:
            self.size = self._hashed
        if self._hashed == self.size and self._unconfirmed:
            end, expected = self._unconfirmed
            if Checksummed(self._pieces(0, end)).checksum() != expected:
                raise self.changed()
            self._unconfirmed = None
        self._resumed = False

    def seek(self, offset: int, whence: int = io.SEEK_SET) -> int:
        if whence == io.SEEK_END and self.size is None:
            raise InputError(
                f"{self.name}: its size is not announced, so it can't be read in parts. Download it first."
            )
        position = offset + (0, self._position, self.size or 0)[whence]
        if position < 0:
            raise OSError("can't seek before a file's start")
        self._position = position
        return position

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def close(self) -> None:
        if not self.closed:
            self.disconnect()
        super().close()
