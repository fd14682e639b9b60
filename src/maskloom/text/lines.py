"""Cutting line-based formats into blocks, without parsing them."""

import re
from collections.abc import Iterator
from typing import IO

import numpy as np

from maskloom.text.blocks import Block
from maskloom.text.faults import document_too_long, line_too_long, skip_or_fail
from maskloom.text.reading import Reading

_ANY_LINE = re.compile(rb"^.*\n", re.MULTILINE)
_LAST_LINE = {
    "jsonl": _ANY_LINE,
    "line": _ANY_LINE,
    "paragraph": re.compile(rb"^[ \t\r]*\n", re.MULTILINE),
    "wikiextractor": re.compile(rb"^</doc>[ \t\r]*\n", re.MULTILINE),
}
"""The line that ends a document."""
_MARKUP_BYTES = 1 << 12
"""Allowed for what surrounds a document. The exact limit is applied when it is parsed."""


def file_blocks(stream: IO[bytes], file: str, reading: Reading) -> Iterator[Block]:
    data = _read(stream, reading.max_document_bytes + 1)
    if len(data) > reading.max_document_bytes:
        raise document_too_long(reading)
    yield Block(file, "file", 1, data)


def _read(stream: IO[bytes], size: int) -> bytes:
    """In steps, because `read` allocates all that it is asked for."""
    parts = []
    while size > 0 and (part := stream.read(min(size, 1 << 17))):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def line_blocks(stream: IO[bytes], file: str, layout: str, reading: Reading, size: int) -> Iterator[Block]:
    """Blocks of a little over `size` bytes that end where a document does."""
    last_line = _LAST_LINE[layout]
    limit = (reading.max_line_bytes if layout == "jsonl" else reading.max_document_bytes) + _MARKUP_BYTES
    line = 1
    while data := stream.read(size):
        parts, current, room = [data], data[data.rfind(b"\n") + 1 :], limit
        while room > 0 and (more := stream.readline(room)):
            parts.append(more)
            room -= len(more)
            if more.endswith(b"\n") and (last_line is _ANY_LINE or last_line.match(current + more)):
                room = limit
                break
            current = b""
        if room > 0:
            data = b"".join(parts)
            del parts, more, current
            yield Block(file, layout, line, data)
            line += _count_lines(data)
            continue
        whole = data[: max((found.end() for found in last_line.finditer(data)), default=0)]
        bad = line_too_long(reading) if layout == "jsonl" else document_too_long(reading)
        yield Block(file, layout, line, whole, [skip_or_fail(bad, file, line + _count_lines(whole), reading)])
        line += sum(map(_count_lines, parts)) + _discard(stream, last_line, parts[-1].endswith(b"\n"))


def _count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # several times as fast as bytes.count


def _discard(stream: IO[bytes], last_line: re.Pattern[bytes], at_line_start: bool) -> int:
    """Read to the end of the current document, and return how many lines ended."""
    count = 0
    while more := stream.readline(1 << 20):
        ended = more.endswith(b"\n")
        count += ended
        if ended and (last_line is _ANY_LINE or (at_line_start and last_line.match(more))):
            break
        at_line_start = ended
    return count
