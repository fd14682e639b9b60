"""A stream made seekable by copying it to disk, only as far as it is read."""

import io
import os
from bisect import bisect_right
from typing import IO

_STEP = 1 << 20


class Spool(io.RawIOBase):
    """`copy` is an empty temporary file. Parts of the stream that nobody will read can be dropped."""

    def __init__(self, stream: io.RawIOBase, copy: IO[bytes]) -> None:
        self._stream, self._copy = stream, copy
        self._position = self._taken = 0
        self._starts, self._dropped = [0], [0]
        """Where each kept part starts in the stream, and how many bytes were dropped before it."""

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (self._position if whence == os.SEEK_CUR else 0)
        return self._position

    def read(self, size: int = -1) -> bytes:
        while self._taken < self._position + size and (data := self._stream.read(_STEP)):
            self._copy.write(data)
            self._copy.flush()
            self._taken += len(data)
        part = bisect_right(self._starts, self._position) - 1
        if part + 1 < len(self._starts):
            end = self._starts[part + 1] - self._dropped[part + 1] + self._dropped[part]
            if self._position + size > end:
                raise EOFError("this part of a member that is too long was not kept")
        data = os.pread(self._copy.fileno(), size, self._position - self._dropped[part])
        self._position += len(data)
        return data

    def drop_until(self, end: int) -> None:
        """Pass over the bytes before `end` that have not been copied yet."""
        first = self._taken
        while self._taken < end and (data := self._stream.read(min(_STEP, end - self._taken))):
            self._taken += len(data)
        if self._taken > first:
            self._starts.append(self._taken)
            self._dropped.append(self._dropped[-1] + self._taken - first)
