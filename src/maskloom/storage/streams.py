"""From stored bytes to UTF-8: decompressing and transcoding, told by content."""

import codecs
import io
import re
import sys
from typing import IO, Any

HEAD_BYTES = 1 << 16

_BZIP2 = re.compile(rb"BZh[1-9](1AY&SY|\x17rE8P\x90)")
_ZSTD = re.compile(rb"\x28\xb5\x2f\xfd|[\x50-\x5f]\x2a\x4d\x18")  # a frame, or a skippable one as pzstd writes
_MARKS = {
    codecs.BOM_UTF8: "utf-8",
    codecs.BOM_UTF32_LE: "utf-32-le",
    codecs.BOM_UTF32_BE: "utf-32-be",
    codecs.BOM_UTF16_LE: "utf-16-le",
    codecs.BOM_UTF16_BE: "utf-16-be",
}

# What can't be decoded becomes a byte that UTF-8 never has, so that the fault is found later, at its line.
codecs.register_error("maskloom.spoil", lambda error: ("\udcff", error.end))


class Peeked(io.RawIOBase):
    """A stream whose `head` can be looked at before it is read. It need not be seekable."""

    def __init__(self, stream: Any) -> None:
        self.head = b""
        while len(self.head) < HEAD_BYTES and (more := stream.read(HEAD_BYTES - len(self.head))):
            self.head += more
        self.whole = len(self.head) < HEAD_BYTES
        """Whether `head` is all there is."""
        self.position = 0
        self._stream = stream

    def readable(self) -> bool:
        return True

    def read(self, size: int = -1) -> bytes:
        if size < 0:
            return self.readall()
        data = self.head[self.position : self.position + size] or (b"" if self.whole else self._stream.read(size))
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
    # Two layers, because a download of a compressed file is sometimes compressed again.
    for _ in range(2):
        if (opened := _decompressor(stream)) is None:
            break
        stream = Peeked(opened)
    return stream


def _decompressor(stream: Any) -> IO[bytes] | io.IOBase | None:
    if stream.head.startswith(b"\x1f\x8b\x08"):
        try:
            from isal.igzip import GzipFile  # three times as fast
        except ImportError:
            from gzip import GzipFile  # type: ignore[assignment]
        return GzipFile(fileobj=io.BufferedReader(stream), mode="rb")
    if stream.head.startswith(b"\xfd7zXZ\x00"):
        import lzma

        return lzma.LZMAFile(stream)
    if _BZIP2.match(stream.head):
        import bz2

        return bz2.BZ2File(stream)
    if _ZSTD.match(stream.head):
        if sys.version_info >= (3, 14):
            from compression import zstd
        else:
            from backports import zstd
        # Some public dumps are written with --long=31.
        return zstd.ZstdFile(stream, options={zstd.DecompressionParameter.window_log_max: 31})
    return None


def as_utf8(stream: Peeked, encoding: str | None) -> Peeked:
    """Without a byte-order mark, which overrules `encoding`."""
    mark = next((mark for mark in _MARKS if stream.head.startswith(mark)), b"")
    if mark:
        encoding = _MARKS[mark]
        stream.read(len(mark))
    elif encoding in (None, "utf-16"):
        encoding = _unmarked_utf16(stream.head) or (encoding and "utf-16-le")
    carriage_returns_only = b"\r" in stream.head[:-1] and b"\n" not in stream.head
    if encoding in (None, "utf-8") and not carriage_returns_only:
        return Peeked(stream) if mark else stream
    return Peeked(_Transcoded(stream, encoding or "utf-8"))


def _unmarked_utf16(head: bytes) -> str | None:
    """Mostly Latin text has a zero in every other byte."""
    if b"\0" not in head:
        return None
    even, odd = head[0::2].count(0), head[1::2].count(0)
    if max(even, odd) > len(head) / 4 and min(even, odd) < len(head) / 100:
        return "utf-16-le" if odd > even else "utf-16-be"
    return None
