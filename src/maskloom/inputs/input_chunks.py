"""Excerpts: stretches of an input that can be parsed on their own, in any process."""

import io
import re
from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import IO, Any

import msgspec
import numpy as np

from maskloom.inputs.fields import Id, Kept, content_and_id, kept_values, records_in
from maskloom.inputs.reading import (
    CONTAINER,
    BadRecord,
    Reading,
    Skip,
    document_too_long,
    line_too_long,
    lone_surrogate,
    skip_or_fail,
)

RECORD_BYTES = 32
"""Added to each record's size, so that an excerpt fills up even if all its texts are empty."""
SECTION_BYTES, SECTION_SLACK = 1 << 13, 1 << 16
"""A section ends at the first blank line after so many bytes or, if none comes within the slack, at a line's end."""


@dataclass
class Excerpt:
    file: str | None
    layout: str
    """How `data` is parsed: "file", a key of `_LAST_LINE`, "records" for `Packed`, or "ids" for `FlatIds`."""
    first_line: int
    data: bytes
    skips: list[Skip] = field(default_factory=list)
    """Bad records met while cutting."""
    notes: list[str] = field(default_factory=list)
    """What was assumed about the file, for the account."""
    progress: int = 0
    """How many bytes of the stored input this excerpt covers, for the progress bar."""
    doubts: list[str] = field(default_factory=list)
    """Warnings about the tokenizer that made the file's ids."""
    whole_file: bool = False
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """Members of its archive that are not read, each with the reason."""


Packed = tuple[list[int], list[bytes], list[Id], list[list[Kept]]]
"""Lines, contents as `content_and_id` gives them, ids, and the kept fields if any are kept."""


class Packer:
    """Gathers the records of formats that can't be cut without parsing them."""

    def __init__(self, file: str | None, reading: Reading, size: int, *, numbered: bool = False) -> None:
        self.file, self.reading, self.size, self.numbered = file, reading, size, numbered
        self._start()

    def _start(self) -> None:
        self._packed: Packed = [], [], [], []
        self._skips: list[Skip] = []
        self._room = self.size

    @property
    def full(self) -> bool:
        return self._room <= 0

    def add(self, line: int, text: bytes, identity: Id, kept: list[Kept]) -> None:
        if len(text) > self.reading.max_document_bytes:
            raise document_too_long(self.reading)
        lines, texts, ids, values = self._packed
        lines.append(line)
        texts.append(text)
        ids.append(identity)
        values.append(kept)
        self._room -= len(text) + RECORD_BYTES

    def reject(self, line: int, bad: BadRecord) -> None:
        self._skips.append(skip_or_fail(bad, self.file, line, self.reading, self.numbered))
        self._room -= len(bad.message)

    def take(self) -> Excerpt:
        data = msgspec.msgpack.encode(self._packed if self.reading.keep else self._packed[:3])
        excerpt = Excerpt(self.file, "records", 0, data, self._skips)
        self._start()
        return excerpt


def record_excerpts(records: Iterable[Any], file: str | None, reading: Reading, size: int) -> Iterator[Excerpt]:
    """Excerpts from strings and mappings."""
    packer = Packer(file, reading, size, numbered=True)
    for number, value in enumerate(records, 1):
        for record in records_in(value, reading.text_field):
            try:
                packer.add(number, *content_and_id(record, reading), kept_values(record, reading))
            except BadRecord as bad:
                packer.reject(number, bad)
            except UnicodeEncodeError:
                packer.reject(number, lone_surrogate())
            if packer.full:
                yield packer.take()
    yield packer.take()


_ANY_LINE = re.compile(rb"^.*\n", re.MULTILINE)
_LAST_LINE = {
    "jsonl": _ANY_LINE,
    "line": _ANY_LINE,
    "paragraph": re.compile(rb"^[ \t\r]*\n", re.MULTILINE),
    "section": re.compile(rb"^[ \t\r]*\n", re.MULTILINE),
    "wikiextractor": re.compile(rb"^</doc>[ \t\r]*\n", re.MULTILINE),
}
"""The line that ends a document."""
_MARKUP_BYTES = 1 << 12
"""Extra bytes allowed for the markup around a document. The exact limit is applied when it is parsed."""


def file_excerpts(stream: IO[bytes], file: str, reading: Reading) -> Iterator[Excerpt]:
    data = _read(stream, reading.max_document_bytes + 1)
    if len(data) > reading.max_document_bytes:
        bad = document_too_long(reading)
        # Only the user can say that so large a file is one document.
        raise bad if reading.document_per else BadRecord(CONTAINER, bad.message)
    yield Excerpt(file, "file", 1, data)


def _read(stream: IO[bytes], size: int) -> bytes:
    """In steps, because `read` allocates all that it is asked for."""
    parts = []
    while size > 0 and (part := stream.read(min(size, 1 << 17))):
        parts.append(part)
        size -= len(part)
    return b"".join(parts)


def line_excerpts(stream: io.BufferedReader, file: str, layout: str, reading: Reading, size: int) -> Iterator[Excerpt]:
    """Excerpts of a little over `size` bytes that end where a document does."""
    last_line = _LAST_LINE[layout]
    limit = (reading.max_line_bytes if layout == "jsonl" else reading.max_document_bytes) + _MARKUP_BYTES
    line = 1
    while data := stream.read(size):
        parts, current, room = [data], data[data.rfind(b"\n") + 1 :], limit
        while room > 0 and (more := stream.readline(room)):
            parts.append(more)
            room -= len(more)
            any_line = last_line is _ANY_LINE or (layout == "section" and limit - room > SECTION_SLACK)
            if more.endswith(b"\n") and (any_line or last_line.match(current + more)):
                room = limit
                break
            current = b""
        if room > 0:
            data = b"".join(parts)
            del parts, more, current
            yield Excerpt(file, layout, line, data, whole_file=line == 1 and not stream.peek(1))
            line += _count_lines(data)
            continue
        whole = data[: max((found.end() for found in last_line.finditer(data)), default=0)]
        bad = line_too_long(reading) if layout == "jsonl" else document_too_long(reading)
        skip = skip_or_fail(bad, file, line + _count_lines(whole), reading)
        ending = _ANY_LINE if layout == "section" else last_line
        ended = sum(map(_count_lines, parts)) + _discard(stream, ending, parts[-1].endswith(b"\n"))
        if skip.line == 1 and not stream.peek(1):  # all of the file, so most likely many records
            raise BadRecord(CONTAINER, bad.message)
        yield Excerpt(file, layout, line, whole, [skip])
        line += ended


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
