"""From stored bytes to UTF-8. Compression and encoding are detected from the content."""

import codecs
import io
import json
import re
import shutil
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any

HEAD_BYTES = 1 << 16

# xopen 2.1 takes all that starts with "BZh" for bzip2, and doesn't know the skippable frame that pzstd starts with.
_NOT_BZIP2 = re.compile(rb"BZh(?![1-9](1AY&SY|\x17rE8P\x90))")
_SKIPPABLE_ZSTD = re.compile(rb"[\x50-\x5f]\x2a\x4d\x18")

# What can't be decoded becomes a byte that UTF-8 never has, so that the fault is found later, at its line.
codecs.register_error("maskloom.spoil", lambda error: ("\udcff", error.end))


class Peeked(io.RawIOBase):
    """A stream whose `head` can be looked at before it is read. It need not be seekable."""

    def __init__(self, stream: IO[bytes] | io.RawIOBase | io.BufferedIOBase) -> None:
        self.head = b""
        while len(self.head) < HEAD_BYTES and (more := stream.read(HEAD_BYTES - len(self.head))):
            self.head += more
        self.whole = len(self.head) < HEAD_BYTES
        """Whether `head` is all there is."""
        self.position = 0
        self._stream = stream

    def readable(self) -> bool:
        return True

    def peek(self, size: int) -> bytes:
        return self.head[self.position : self.position + size]

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        data = self.peek(size)
        if len(data) < size and not self.whole:
            data += self._stream.read(size - len(data))
        self.position += len(data)
        return data

    def readinto(self, buffer: Any) -> int:
        data = self.read(len(buffer))
        buffer[: len(data)] = data
        return len(data)


class _Transcoded(io.RawIOBase):
    def __init__(self, stream: Peeked, encoding: str) -> None:
        self._text = io.TextIOWrapper(io.BufferedReader(stream), encoding, "maskloom.spoil", newline=None)
        self._ready = io.BytesIO()

    def read(self, size: int = -1) -> bytes:
        if data := self._ready.read(size):
            return data
        self._ready = io.BytesIO(self._text.read(size).encode(errors="surrogateescape"))
        return self._ready.read(size)


def decompressed(stream: Peeked) -> Peeked:
    """The decompressed stream, or `stream` itself if it is not compressed."""
    from xopen import xopen

    # Two layers, because a download of a compressed file is sometimes compressed again.
    for _ in range(2):
        if _NOT_BZIP2.match(stream.head):
            break
        file: Any = stream
        opened = xopen(file, "rb", threads=0, format="zst" if _SKIPPABLE_ZSTD.match(stream.head) else None)
        if opened is file:
            break
        stream = Peeked(opened)
    return stream


def as_utf8(stream: Peeked, encoding: str | None) -> Peeked:
    """The stream as UTF-8 with no byte-order mark. A byte-order mark in the input overrules `encoding`."""
    head, told = stream.head, json.detect_encoding(stream.head)
    if told in ("utf-8-sig", "utf-16", "utf-32"):
        encoding = told
    elif encoding in (None, "utf-16") and head.count(0) > len(head) / 4:  # with fewer, it may be any binary file
        first_latin = head.index(0) & ~1
        encoding = json.detect_encoding(head[first_latin : first_latin + 2])
    elif encoding == "utf-16":
        encoding = "utf-16-le"
    carriage_returns_only = b"\r" in head[:-1] and b"\n" not in head
    if carriage_returns_only or (encoding not in (None, "utf-8") and told != "utf-8-sig"):
        return Peeked(_Transcoded(stream, encoding or "utf-8"))
    if told != "utf-8-sig":
        return stream
    stream.read(len(codecs.BOM_UTF8))
    return Peeked(stream)


@contextmanager
def random_access(stream: Peeked, seekable: IO[bytes] | None) -> Iterator[IO[bytes]]:
    """A seekable file with the bytes of `stream`: `seekable` if the caller has one, or else a temporary copy."""
    if seekable is not None:
        seekable.seek(0)
        yield seekable
        return
    with tempfile.TemporaryFile() as copy:
        shutil.copyfileobj(stream, copy)
        copy.seek(0)
        yield copy
