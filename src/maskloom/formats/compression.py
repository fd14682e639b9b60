"""Files that are compressed as a whole. Records are read in any order, so these are decoded once, into the cache."""

import codecs
import io
import zlib
from collections.abc import Iterator
from pathlib import Path

import numpy as np

from maskloom.errors import DataError
from maskloom.formats.derived import derived
from maskloom.formats.records import REMEDY
from maskloom.storage.files import map_file
from maskloom.storage.streams import Peeked, as_utf8, decompressed

_READ_BYTES = 1 << 20


class _Zlib(io.RawIOBase):
    def __init__(self, stream: Peeked) -> None:
        self._stream, self._state = stream, zlib.decompressobj()

    def read(self, size: int = -1) -> bytes:
        while True:
            pending = self._state.unused_data if self._state.eof else self._state.unconsumed_tail
            pending = pending or self._stream.read(_READ_BYTES)
            if self._state.eof:
                if not pending:
                    return b""
                self._state = zlib.decompressobj()  # streams were joined
            if data := self._state.decompress(pending, size):
                return data
            if not pending and not self._state.eof:
                raise EOFError("it ends too early")


def _decoded_bytes(path: Path, text: bool) -> Iterator[bytes]:
    done = 0
    try:
        with open(path, "rb") as file:
            stored = Peeked(file)
            head = stored.head
            is_zlib = len(head) > 2 and head[0] == 0x78 and not head[1] & 0x20 and (head[0] << 8 | head[1]) % 31 == 0
            stream = Peeked(_Zlib(stored)) if is_zlib else decompressed(stored)
            stream = as_utf8(stream, None) if text else stream
            while data := stream.read(_READ_BYTES):
                done += len(data)
                yield data
    except Exception as error:  # each decompressor has errors of its own
        raise DataError(
            f"{path}: can't be decompressed beyond byte {done:,} of its content ({error}). {REMEDY}"
        ) from error


def decoded_head(path: Path, text: bool = False) -> bytes:
    """The first 64 KiB of the content."""
    return next(_decoded_bytes(path, text), b"")


def content(path: Path, text: bool = False) -> np.ndarray:
    """uint8: the file's own map or, if it must be decoded, one from the cache. Text becomes UTF-8."""
    data = map_file(path)
    if data[:4099].tobytes().removeprefix(codecs.BOM_UTF8)[:4096] == decoded_head(path, text)[:4096]:
        return data
    return derived(path, "content", lambda: _decoded_bytes(path, text), large=True, depends="text" if text else "")
