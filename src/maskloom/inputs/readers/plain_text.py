"""Plain text, with a document for each file, line, paragraph or section."""

import io
import re
from collections.abc import Callable, Iterator
from functools import partial

from maskloom.inputs.documents import Documents
from maskloom.inputs.fields import Row, check_text
from maskloom.inputs.input_chunks import Gatherer, InputChunk, noted
from maskloom.inputs.readers.input_format import InputFormat, OpenFile
from maskloom.inputs.readers.line_chunks import LineLayout, RawDocument, lines_of
from maskloom.inputs.reading import CONTAINER, BadRecord, Reading, document_too_long

_BY_DEFAULT = "plain text, a document per file (the default; --document-per line or paragraph cuts it up)"
DEFAULT_TEXT = f"as {_BY_DEFAULT}"
_TITLES = {None: _BY_DEFAULT, "auto": "plain text, with long files cut into documents at paragraph ends"}
SECTION_BYTES, SECTION_SLACK = 1 << 13, 1 << 16
"""A section ends at the first blank line after so many bytes or, if none comes within the slack, at a line's end."""
_BLANK_LINE = re.compile(rb"^[ \t\r]*\n", re.MULTILINE)
_PARAGRAPH_END = re.compile(rb"\n(?:[ \t\r]*\n)+")


def _chunks(file: OpenFile) -> Iterator[InputChunk]:
    reading, unit = file.reading, file.reading.document_per
    if reading.named_field and not (reading.format or reading.says_text):
        raise BadRecord(
            "missing field",
            f"this looks like plain text, which has no field {reading.named_field!r}. Name its real --format, "
            "leave out the field's option, or confirm that it is text with --document-per file, line or paragraph.",
        )
    chunks = _LAYOUTS[unit].chunks(file) if unit in _LAYOUTS else _whole_file(file)
    return noted(chunks, _TITLES.get(unit, f"plain text, a document per {unit}"))


def _whole_file(file: OpenFile) -> Iterator[InputChunk]:
    parts, room = [], file.reading.max_document_bytes + 1
    while part := file.stream.read(min(room, 1 << 17)):  # in steps, because `read` allocates all that it is asked for
        parts.append(part)
        room -= len(part)
    if not room:
        bad = document_too_long(file.reading)
        # Only the user can say that so large a file is one document.
        raise bad if file.reading.document_per else BadRecord(CONTAINER, bad.message)
    data = b"".join(parts)
    del parts
    yield InputChunk(file=file.name, data=data, layout="file", parse=_parse_file)


def _parse_file(chunk: InputChunk, reading: Reading) -> Documents:
    return Gatherer(chunk.file, reading).documents([(1, chunk.data)], partial(_row, ending=""))


def _parse(cut: Callable[[InputChunk], Iterator[RawDocument]], chunk: InputChunk, reading: Reading) -> Documents:
    return Gatherer(chunk.file, reading).documents(cut(chunk), _row)


def _row(data: bytes, reading: Reading, ending: str = "\n") -> Row:
    text = data.decode().replace("\r\n", "\n").removesuffix(ending)
    if len(data) > reading.max_document_bytes:
        check_text(text, reading)
    return text, None, [None for _ in reading.keep] if reading.keep else []


def _paragraphs(chunk: InputChunk) -> Iterator[RawDocument]:
    held: list[bytes] = []
    first = 0
    for number, line in enumerate(io.BytesIO(chunk.data + b"\n\n"), chunk.first_line):
        if line.strip(b" \t\r\n"):
            first = first if held else number
            held.append(line)
        elif held:
            yield first, b"".join(held)
            held = []


def _sections(chunk: InputChunk) -> Iterator[RawDocument]:
    data, start, line = chunk.data, 0, chunk.first_line
    while start < len(data):
        blank = _PARAGRAPH_END.search(data, start + SECTION_BYTES, start + SECTION_BYTES + SECTION_SLACK)
        end = blank.end() if blank else data.find(b"\n", start + SECTION_BYTES) + 1
        if not end or len(data) - end < SECTION_BYTES // 2:  # a short rest stays with this section
            end = len(data)
        if not data[start:end].isspace():
            yield line, data[start:end]
        start, line = end, line + data.count(b"\n", start, end)


_LAYOUTS = {
    "line": LineLayout("line", partial(_parse, lines_of)),
    "paragraph": LineLayout("paragraph", partial(_parse, _paragraphs), _BLANK_LINE, slack=None),
    "auto": LineLayout("section", partial(_parse, _sections), _BLANK_LINE, slack=SECTION_SLACK),
}
PLAIN_TEXT = InputFormat(chunks=_chunks)
