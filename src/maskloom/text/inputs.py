"""One input, and the excerpts that it is cut into."""

import io
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import IO, Any

from maskloom.errors import Error, InputError
from maskloom.storage.remote import open_url
from maskloom.storage.streams import Peeked, as_utf8, decompressed
from maskloom.text import sniff
from maskloom.text.arrow_tables import column_excerpts
from maskloom.text.csv_tables import table_excerpts
from maskloom.text.excerpts import Excerpt, file_excerpts, line_excerpts, record_excerpts
from maskloom.text.json_values import json_excerpts
from maskloom.text.reading import BadRecord, Reading, skip_or_fail

DEFAULT_TEXT = "as plain text, a document per file (the default; --document-per line or paragraph cuts it up)"
_NOTES = {
    "jsonl": "as JSON Lines",
    "json": "as JSON",
    "parquet": "as Parquet",
    "arrow": "as Arrow",
    "wikiextractor": "as WikiExtractor pages",
}


@dataclass(frozen=True)
class Input:
    """A file, a stream of bytes, or records in memory. The first four fields are those of a `FoundFile`."""

    name: str | None
    location: str | None = None
    size: int | None = None
    stamp: str | None = None
    stream: IO[bytes] | None = None
    records: Iterable[Any] | None = None

    def excerpts(self, reading: Reading, size: int) -> Iterator[Excerpt]:
        """Excerpts of about `size` bytes: the same ones every time."""
        if self.records is not None:
            for excerpt in record_excerpts(self.records, None, reading, size):
                excerpt.progress = len(excerpt.data)
                yield excerpt
            return
        name, done = str(self.name), 0
        try:
            with self._open() as file:
                stored = Peeked(file)
                for excerpt in _cut(stored, file if self.stamp else None, name, reading, size):
                    position = file.tell() if self.stamp else stored.position
                    excerpt.progress = max(0, position - done)
                    done += excerpt.progress
                    yield excerpt
        except BadRecord as bad:
            yield Excerpt(name, "line", 1, b"", [skip_or_fail(bad, name, 1, reading)])
        except (Error, MemoryError):
            raise
        except Exception as error:  # each decompressor and each file system has error types of its own
            raise InputError(
                f"{name}: can't be read to its end ({type(error).__name__}: {error}). "
                "Check that it is there, readable and whole."
            ) from error

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        if self.location is None:
            return nullcontext(self.stream)  # type: ignore[arg-type]
        return open_url(self.location) if "://" in self.location else open(self.location, "rb")


def _cut(stored: Peeked, seekable: IO[bytes] | None, name: str, reading: Reading, size: int) -> Iterator[Excerpt]:
    stream = decompressed(stored)
    kind = reading.format or sniff.binary_format(stream.head)
    if kind not in ("parquet", "arrow"):
        stream = as_utf8(stream, reading.encoding)
        kind = kind or sniff.text_format(stream, name, reading)
    note = _NOTES.get(kind, "as a table")
    if kind in ("parquet", "arrow"):
        excerpts = column_excerpts(stream, seekable if stream is stored else None, name, kind, reading, size)
    elif kind == "text":
        excerpts = _text_excerpts(io.BufferedReader(stream), name, reading, size)
        note = f"as plain text, a document per {reading.document_per}" if reading.document_per else DEFAULT_TEXT
    elif kind == "json":
        excerpts = json_excerpts(io.BufferedReader(stream), name, reading, size, b"\n" not in stream.head.strip())
    elif kind in ("jsonl", "wikiextractor"):
        excerpts = line_excerpts(io.BufferedReader(stream), name, kind, reading, size)
    else:
        head = stream.head.decode(errors="replace")
        excerpts = table_excerpts(io.BufferedReader(stream), head, name, kind, reading, size)
    for number, excerpt in enumerate(excerpts):
        excerpt.notes += [note] * (number == 0)
        yield excerpt


def _text_excerpts(stream: IO[bytes], name: str, reading: Reading, size: int) -> Iterator[Excerpt]:
    field = reading.id_field or (reading.text_field if reading.text_field != "text" else None)
    if field and not (reading.format or reading.document_per):
        raise BadRecord(
            "missing field",
            f"this looks like plain text, which has no field {field!r}. Name its real --format, "
            "or confirm that it is text with --document-per file, line or paragraph.",
        )
    if reading.document_per in (None, "file"):
        return file_excerpts(stream, name, reading)
    return line_excerpts(stream, name, str(reading.document_per), reading, size)
