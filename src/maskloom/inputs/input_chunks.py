"""Input chunks: parts of an input that any process can parse on their own. And the loop that takes their records."""

import sys
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any, TypeVar

import msgspec
import numpy as np

from maskloom.errors import InputError
from maskloom.inputs.documents import Documents
from maskloom.inputs.fields import Row, records_in, row_of
from maskloom.inputs.reading import (
    CONTAINER,
    BadRecord,
    Reading,
    Skip,
    Value,
    document_too_long,
    place,
    skip_or_fail,
    undecodable,
)
from maskloom.inputs.ready_ids import MASKED_OUT

RECORD_BYTES = 32
"""Added to each record's size, so that a chunk fills up even if all its texts are empty."""
_LONE_SURROGATE = "the text holds a lone surrogate, which is half of a character. Repair the text."

T = TypeVar("T")
Numbered = Iterable[tuple[int, T | BadRecord]]
"""Each record with its line or number. A reader gives a `BadRecord` in place of one that it knows to be bad."""
ToRow = Callable[[T, Reading], Row]
Parser = Callable[["InputChunk", Reading], Documents]


def _unpacked(chunk: "InputChunk", reading: Reading) -> Documents:
    found, contents = Documents(), []
    if chunk.data:
        found.lines, contents, found.ids, *kept = msgspec.msgpack.decode(chunk.data)
        found.kept = kept[0] if kept else []
    if reading.tokens_field:
        return Gatherer(chunk.file, reading, numbered=True).with_ids(found, contents)
    found.texts = [text.decode() for text in contents]
    return found


@dataclass(kw_only=True)
class InputChunk:
    file: str | None
    data: bytes = b""
    first_line: int = 1
    layout: str = "line"
    """A name for how `data` is laid out. Stored builds hold a digest of it, and of where each chunk ends."""
    parse: Parser = _unpacked
    skips: list[Skip] = field(default_factory=list)
    """Bad records met while cutting."""
    notes: list[str] = field(default_factory=list)
    """What was assumed about the file, for the account."""
    progress: int = 0
    """How many bytes of the stored input this chunk covers, for the progress bar."""
    doubts: list[str] = field(default_factory=list)
    """Warnings about the tokenizer that made the file's ids."""
    whole_file: bool = False
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """Members of its archive that are not read, each with the reason."""

    def documents(self, reading: Reading) -> Documents:
        found = self.parse(self, reading)
        found.skips = sorted(self.skips + found.skips, key=lambda skip: skip.line)
        if reading.skip_title:
            found.drop_titles()
        return found


@dataclass
class Gatherer:
    """Adds or rejects each record of one file."""

    file: str | None
    reading: Reading
    numbered: bool = False
    """Whether records have numbers instead of lines."""
    notes: list[str] = field(default_factory=list)

    def chunks(self, records: Numbered[T], to_row: ToRow[T], size: int) -> Iterator[InputChunk]:
        """For a format that can't be cut without parsing it. The content of its rows is bytes."""
        for found, contents in self._gather(records, to_row, size, self.reading.max_document_bytes):
            columns = found.lines, contents, found.ids, found.kept
            data = msgspec.msgpack.encode(columns if self.reading.keep else columns[:3])
            yield InputChunk(
                file=self.file, data=data, first_line=0, layout="records", skips=found.skips, notes=list(self.notes)
            )

    def documents(self, records: Numbered[T], to_row: ToRow[T]) -> Documents:
        """For a format that is parsed after it is cut. The content of its rows is text, unless it is ids."""
        found, contents = next(self._gather(records, to_row, sys.maxsize, sys.maxsize))
        if self.reading.tokens_field:
            return self.with_ids(found, contents)
        found.texts = contents
        return found

    def with_ids(self, found: Documents, contents: list[bytes]) -> Documents:
        tokens = np.frombuffer(b"".join(contents), "<u4")
        ends = np.cumsum([len(ids) // 4 for ids in contents], dtype=np.int64)
        found.take_ids(tokens, ends, self.file, self.reading, numbered=self.numbered, padding=MASKED_OUT)
        return found

    def _gather(
        self, records: Numbered[T], to_row: ToRow[T], size: int, longest: int
    ) -> Iterator[tuple[Documents, list[Any]]]:
        reading, found, contents, room = self.reading, Documents(), [], size
        line = 0
        try:
            for line, record in records:
                try:
                    if isinstance(record, BadRecord):
                        raise record
                    content, identity, kept = to_row(record, reading)
                    length = len(content)
                    if length > longest:
                        raise document_too_long(reading)
                except (BadRecord, UnicodeError) as error:
                    if isinstance(error, BadRecord):
                        bad = error
                    elif isinstance(error, UnicodeDecodeError):
                        line += error.object.count(b"\n", 0, error.start)
                        bad = undecodable(reading)
                    else:
                        bad = BadRecord("lone surrogate", _LONE_SURROGATE)
                    found.skips.append(skip_or_fail(bad, self.file, line, reading, self.numbered))
                    room -= len(bad.message)
                else:
                    contents.append(content)
                    found.lines.append(line)
                    found.ids.append(identity)
                    if kept:
                        found.kept.append(kept)
                    room -= length + RECORD_BYTES
                if room <= 0:
                    yield found, contents
                    found, contents, room = Documents(), [], size
        except BadRecord as bad:  # from the reader itself, which gives no more: a skip would lose the rest of the file
            if not line or bad.reason == CONTAINER:
                raise
            raise InputError(f"after {place(self.file, line, self.numbered)}: {bad.message}") from None
        yield found, contents


def record_chunks(values: Iterable[Value], file: str | None, reading: Reading, size: int) -> Iterator[InputChunk]:
    """Chunks from strings and mappings."""
    field = reading.text_field
    records = ((number, record) for number, value in enumerate(values, 1) for record in records_in(value, field))
    return Gatherer(file, reading, numbered=True).chunks(records, row_of, size)


def noted(chunks: Iterator[InputChunk], title: str) -> Iterator[InputChunk]:
    """The first chunk tells the account what the file is read as."""
    for number, chunk in enumerate(chunks):
        if number == 0:
            chunk.notes.append(f"as {title}")
        yield chunk
