"""Cutting a file at lines that end a document, without parsing it."""

import io
import re
from collections.abc import Iterator
from typing import IO, NamedTuple

import numpy as np

from maskloom.inputs.input_chunks import InputChunk, Parser
from maskloom.inputs.readers.input_format import OpenFile
from maskloom.inputs.reading import CONTAINER, BadRecord, document_too_long, line_too_long, skip_or_fail

_MARKUP_BYTES = 1 << 12
"""Extra bytes allowed for the markup around a document. The exact limit is applied when it is parsed."""

RawDocument = tuple[int, bytes]
"""A document's first line, and its bytes."""


class LineLayout(NamedTuple):
    name: str
    parse: Parser
    last_line: re.Pattern[bytes] = re.compile(rb"^.*\n", re.MULTILINE)
    """The line that ends a document."""
    slack: int | None = 0
    """If no such line comes within so many bytes, any line will do."""
    has_line_limit: bool = False
    """Whether a line may hold more than its document, so that `max_line_bytes` is its limit."""

    def chunks(self, file: OpenFile) -> Iterator[InputChunk]:
        """Chunks of a little over `chunk_bytes` that end where a document does."""
        stream, reading, line = io.BufferedReader(file.stream), file.reading, 1
        limit = (reading.max_line_bytes if self.has_line_limit else reading.max_document_bytes) + _MARKUP_BYTES
        while data := stream.read(file.chunk_bytes):
            chunk = InputChunk(file=file.name, first_line=line, layout=self.name, parse=self.parse)
            parts = [data]
            if self._read_rest(stream, parts, limit):
                chunk.data, chunk.whole_file = b"".join(parts), line == 1 and not stream.peek(1)
                line += _count_lines(chunk.data)
            else:
                chunk.data = data[: max((found.end() for found in self.last_line.finditer(data)), default=0)]
                bad = line_too_long(reading) if self.has_line_limit else document_too_long(reading)
                chunk.skips.append(skip_or_fail(bad, file.name, line + _count_lines(chunk.data), reading))
                line += sum(map(_count_lines, parts)) + self._discard(stream, parts[-1].endswith(b"\n"))
                if chunk.skips[0].line == 1 and not stream.peek(1):  # all of the file, so most likely many records
                    raise BadRecord(CONTAINER, bad.message)
            del parts, data
            yield chunk

    def _read_rest(self, stream: IO[bytes], parts: list[bytes], limit: int) -> bool:
        """Add the rest of the current document to `parts`. False if there are more than `limit` bytes of it."""
        begun, size = parts[0][parts[0].rfind(b"\n") + 1 :], 0
        while more := stream.readline(limit - size):
            parts.append(more)
            size += len(more)
            any_line = self.slack is not None and size > self.slack
            if more.endswith(b"\n") and (any_line or self.last_line.match(begun + more)):
                return True
            begun = b""
        return size < limit

    def _discard(self, stream: IO[bytes], at_line_start: bool) -> int:
        """Read to the end of the current document, and return how many lines ended."""
        count = 0
        while more := stream.readline(1 << 20):
            ended = more.endswith(b"\n")
            count += ended
            if ended and (self.slack is not None or (at_line_start and self.last_line.match(more))):
                break
            at_line_start = ended
        return count


def _count_lines(data: bytes) -> int:
    return int(np.count_nonzero(np.frombuffer(data, np.uint8) == ord("\n")))  # several times as fast as bytes.count


def lines_of(chunk: InputChunk) -> Iterator[RawDocument]:
    # Only b"\n" ends a line: U+2028 and U+0085 are text.
    return (line for line in enumerate(io.BytesIO(chunk.data), chunk.first_line) if not line[1].isspace())
