"""One input, and the blocks that it is cut into."""

import io
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, nullcontext
from dataclasses import dataclass
from typing import IO, Any

from maskloom.errors import Error, InputError
from maskloom.text import sniff
from maskloom.text.blocks import Block, record_blocks
from maskloom.text.columns import column_blocks
from maskloom.text.faults import BadRecord, skip_or_fail
from maskloom.text.json_values import json_blocks
from maskloom.text.lines import file_blocks, line_blocks
from maskloom.text.reading import Reading
from maskloom.text.streams import Peeked, as_utf8, decompressed
from maskloom.text.tables import table_blocks

DEFAULT_TEXT = "as plain text, a document per file (the default; --document-per line or paragraph cuts it up)"
_NOTES = {
    "jsonl": "as JSON Lines",
    "json": "as JSON",
    "parquet": "as Parquet",
    "arrow": "as Arrow",
    "wikiextractor": "as WikiExtractor pages",
}


@dataclass(frozen=True)
class Source:
    """A file, a stream of bytes, or records in memory."""

    name: str | None
    """As origins and errors give it."""
    location: str | None = None
    """An absolute path or a URL."""
    size: int | None = None
    stamp: str | None = None
    """Changes whenever the content may have. Only a file that any process can open has one."""
    stream: IO[bytes] | None = None
    records: Iterable[Any] | None = None

    def blocks(self, reading: Reading, size: int) -> Iterator[Block]:
        """Blocks of about `size` bytes: the same ones every time."""
        if self.records is not None:
            for block in record_blocks(self.records, None, reading, size):
                block.progress = len(block.data)
                yield block
            return
        name, done = str(self.name), 0
        try:
            with self._open() as file:
                stored = Peeked(file)
                for block in _cut(stored, file if self.stamp else None, name, reading, size):
                    position = file.tell() if self.stamp else stored.position
                    block.progress = max(0, position - done)
                    done += block.progress
                    yield block
        except BadRecord as bad:
            yield Block(name, "line", 1, b"", [skip_or_fail(bad, name, 1, reading)])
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
        if "://" not in self.location:
            return open(self.location, "rb")
        from maskloom.text.remote import open_url

        return open_url(self.location, self.name or "")


def _cut(stored: Peeked, seekable: IO[bytes] | None, name: str, reading: Reading, size: int) -> Iterator[Block]:
    stream = decompressed(stored)
    kind = reading.format or sniff.binary_format(stream.head)
    if kind not in ("parquet", "arrow"):
        stream = as_utf8(stream, reading.encoding)
        kind = kind or sniff.text_format(stream, name, reading)
    note = _NOTES.get(kind, "as a table")
    if kind in ("parquet", "arrow"):
        blocks = column_blocks(stream, seekable if stream is stored else None, name, kind, reading, size)
    elif kind == "text":
        blocks = _text_blocks(io.BufferedReader(stream), name, reading, size)
        note = f"as plain text, a document per {reading.document_per}" if reading.document_per else DEFAULT_TEXT
    elif kind == "json":
        blocks = json_blocks(io.BufferedReader(stream), name, reading, size, b"\n" not in stream.head.strip())
    elif kind in ("jsonl", "wikiextractor"):
        blocks = line_blocks(io.BufferedReader(stream), name, kind, reading, size)
    else:
        head = stream.head.decode(errors="replace")
        blocks = table_blocks(io.BufferedReader(stream), head, name, kind, reading, size)
    for number, block in enumerate(blocks):
        block.notes += [note] * (number == 0)
        yield block


def _text_blocks(stream: IO[bytes], name: str, reading: Reading, size: int) -> Iterator[Block]:
    field = reading.id_field or (reading.text_field if reading.text_field != "text" else None)
    if field and not (reading.format or reading.document_per):
        raise BadRecord(
            "missing field",
            f"this looks like plain text, which has no field {field!r}. Name its real --format, "
            "or confirm that it is text with --document-per file, line or paragraph.",
        )
    if reading.document_per in (None, "file"):
        return file_blocks(stream, name, reading)
    return line_blocks(stream, name, str(reading.document_per), reading, size)
