"""WikiExtractor's pages: <doc id=…>, the text, and </doc>."""

import html
import io
import re
from collections.abc import Iterator

from maskloom.inputs.documents import Documents
from maskloom.inputs.fields import Record, Row, check_text, kept_values, text_and_id
from maskloom.inputs.input_chunks import Gatherer, InputChunk
from maskloom.inputs.readers.input_format import InputFormat
from maskloom.inputs.readers.line_chunks import LineLayout, RawDocument
from maskloom.inputs.reading import BadRecord, Reading

_START = re.compile(r'<doc id="[^\n]*>[ \t\r]*\n')
_DOC_TAG = re.compile(r'<doc id="(?P<id>[^"]*)"(?: url="(?P<url>[^"]*)")?(?: title="(?P<title>.*)")?.*>')
_ENTITY = re.compile(r"&(amp|lt|gt|quot|#[0-9]{1,7});")
JSON_FIELDS = {"id", "revid", "url", "title", "text"}
"""As WikiExtractor 3 writes them, which escapes the text of its JSON too."""


def _parse(chunk: InputChunk, reading: Reading) -> Documents:
    return Gatherer(chunk.file, reading).documents(_pages(chunk), _row)


def _pages(chunk: InputChunk) -> Iterator[RawDocument]:
    """Text between pages is yielded too, so that it is reported as a bad record and not silently lost."""
    held: list[bytes] = []
    first = 0
    for number, line in enumerate(io.BytesIO(chunk.data), chunk.first_line):
        if held and line.startswith(b'<doc id="'):
            yield first, b"".join(held)
            held = []
        if held or not line.isspace():
            first = first if held else number
            held.append(line)
        if line.startswith(b"</doc>") and not line[6:].strip():
            yield first, b"".join(held)
            held = []
    if held:
        yield first, b"".join(held)


def _row(data: bytes, reading: Reading) -> Row:
    opening, _, rest = data.decode().replace("\r\n", "\n").rstrip().partition("\n")
    tag = _DOC_TAG.match(opening)
    if not tag or not f"\n{rest}".endswith("\n</doc>"):
        raise BadRecord("bad markup", "this is not a whole <doc …> … </doc> page. Was the file cut short?")
    page = unescaped({**tag.groupdict(), "text": rest.removesuffix("</doc>").strip("\n")})
    text, identity = text_and_id(page, reading)
    if len(data) > reading.max_document_bytes:
        check_text(text, reading)
    return text, identity, kept_values(page, reading)


def unescaped(page: Record) -> Record:
    """Unescape only entities that end in ";".

    Older versions of WikiExtractor escape nothing, and `html.unescape` alone would change "?a=1&copy=2".
    """
    return {
        name: _ENTITY.sub(lambda entity: html.unescape(entity[0]), value) if isinstance(value, str) else value
        for name, value in page.items()
    }


_LAYOUT = LineLayout("wikiextractor", _parse, re.compile(rb"^</doc>[ \t\r]*\n", re.MULTILINE), slack=None)
WIKIEXTRACTOR = InputFormat(
    title="WikiExtractor pages", chunks=_LAYOUT.chunks, is_sure=lambda start: bool(_START.match(start.head))
)
