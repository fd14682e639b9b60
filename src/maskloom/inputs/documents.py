"""Parsing an excerpt into documents."""

import html
import io
import re
from collections.abc import Callable, Iterable, Iterator
from dataclasses import dataclass, field
from itertools import compress, islice
from typing import Any

import msgspec
import numpy as np

from maskloom.inputs.fields import Id, Kept, content_and_id, kept_values, records_in, refuse_container, text_and_id
from maskloom.inputs.input_chunks import SECTION_BYTES, SECTION_SLACK, Excerpt
from maskloom.inputs.readers.flat_ids import FlatIds
from maskloom.inputs.readers.json_lines import decode_line, decode_whole
from maskloom.inputs.reading import (
    CONTAINER,
    BadRecord,
    Reading,
    Skip,
    document_too_long,
    lone_surrogate,
    skip_or_fail,
    undecodable,
)
from maskloom.inputs.ready_ids import MASKED_OUT, known_ids, outside_vocabulary

_PARAGRAPH_END = re.compile(rb"\n(?:[ \t\r]*\n)+")
_LONG_TITLE = 300
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n\s*")
_DOC_TAG = re.compile(r'<doc id="(?P<id>[^"]*)"(?: url="(?P<url>[^"]*)")?(?: title="(?P<title>.*)")?.*>')
_ARRAY_OF_RECORDS = re.compile(rb'\[\s*\{\s*"')
_ENTITY = re.compile(r"&(amp|lt|gt|quot|#[0-9]{1,7});")
_WIKI_JSON_FIELDS = {"id", "revid", "url", "title", "text"}
"""As WikiExtractor 3 writes them, which escapes the text of its JSON too."""

Unit = tuple[int, bytes]
"""A document's first line, and its bytes."""
Held = tuple[Iterable[Any], bool]
"""The records in a unit, and whether their text is sure to be valid Unicode."""


@dataclass
class Documents:
    """Texts that a tokenizer can take, or records of ready ids. Each has its line and id."""

    texts: list[str] = field(default_factory=list)
    tokens: np.ndarray | None = None
    ends: np.ndarray | None = None
    """For ready ids, instead of `texts`: all records' ids, each within the vocabulary, and where each record ends."""
    lines: list[int] = field(default_factory=list)
    ids: list[Id] = field(default_factory=list)
    kept: list[list[Kept]] = field(default_factory=list)
    """Each document's kept fields. Empty if no field is kept."""
    skips: list[Skip] = field(default_factory=list)
    long_titles: int = 0
    """How many of the titles dropped were too long to look like one."""


def parse(excerpt: Excerpt, reading: Reading) -> Documents:
    found, contents = Documents(skips=list(excerpt.skips)), []
    if excerpt.layout == "ids":
        flat = msgspec.msgpack.decode(excerpt.data, type=FlatIds)
        found.tokens, found.ends = np.frombuffer(flat.ids, flat.dtype), np.frombuffer(flat.ends, np.int64)
        found.lines = list(range(excerpt.first_line, excerpt.first_line + len(found.ends)))
        found.ids = [None for _ in found.lines]
        found.kept = [[None for _ in reading.keep] for _ in found.lines] if reading.keep else []
    elif excerpt.layout == "records":
        found.lines, contents, found.ids, *kept = msgspec.msgpack.decode(excerpt.data)
        found.texts, found.kept = (
            [] if reading.tokens_field else [text.decode() for text in contents],
            kept[0] if kept else [],
        )
    else:
        cut, read = _LAYOUTS[excerpt.layout]
        has_fields = excerpt.layout in ("jsonl", "wikiextractor")
        for line, data in cut(excerpt):
            try:
                records, strict = read(data, reading)
            except (BadRecord, UnicodeDecodeError) as error:
                fault = error if isinstance(error, BadRecord) else undecodable(reading)
                if isinstance(error, UnicodeDecodeError):
                    line += data.count(b"\n", 0, error.start)
                if _is_one_value(excerpt) and (fault.reason == "too long" or _ARRAY_OF_RECORDS.search(data)):
                    fault = BadRecord(CONTAINER, fault.message)
                found.skips.append(skip_or_fail(fault, excerpt.file, line, reading))
                continue
            for record in records:
                text: Any
                try:
                    if reading.tokens_field:
                        text, identity = content_and_id(record, reading)
                    else:
                        text, identity = text_and_id(record, reading) if has_fields else (record, None)
                        if len(data) > reading.max_document_bytes or not strict:
                            _check_text(text, reading)
                    if reading.keep:
                        found.kept.append(kept_values(record, reading))
                except BadRecord as bad:
                    if not found.lines and not found.skips and _is_one_value(excerpt):
                        bad = refuse_container(decode_whole(data, reading)[0], bad, reading)
                    found.skips.append(skip_or_fail(bad, excerpt.file, line, reading))
                else:
                    (contents if reading.tokens_field else found.texts).append(text)
                    found.lines.append(line)
                    found.ids.append(identity)
    if reading.tokens_field and found.tokens is None:
        found.tokens = np.frombuffer(b"".join(contents), "<u4")
        found.ends = np.cumsum([len(ids) // 4 for ids in contents], dtype=np.int64)
    if found.tokens is not None:
        _leave_out_strange_ids(found, excerpt, reading)
    found.skips.sort(key=lambda skip: skip.line)
    if reading.skip_title:
        bodies = [_without_title(text) for text in found.texts]
        found.long_titles = sum(len(a) - len(b) > _LONG_TITLE for a, b in zip(found.texts, bodies, strict=True))
        found.texts = bodies
    return found


def _leave_out_strange_ids(found: Documents, excerpt: Excerpt, reading: Reading) -> None:
    tokens, ends = found.tokens, found.ends
    assert tokens is not None and ends is not None
    if not len(tokens) or 0 <= tokens.min() <= tokens.max() < known_ids(reading).vocab_size:
        return
    vocab_size, padding = known_ids(reading).vocab_size, MASKED_OUT if excerpt.layout != "ids" else 0
    places = np.flatnonzero((tokens < 0) | (tokens >= vocab_size) & (tokens != padding))
    records, firsts = np.unique(np.searchsorted(ends, places, "right"), return_index=True)
    for record, id in zip(records.tolist(), tokens[places[firsts]].tolist(), strict=True):
        bad, numbered = outside_vocabulary(id, reading), excerpt.layout != "jsonl"
        found.skips.append(skip_or_fail(bad, excerpt.file, found.lines[record], reading, numbered))
    sound, lengths = ~np.isin(np.arange(len(ends)), records), np.diff(ends, prepend=0)
    found.tokens, found.ends = tokens[np.repeat(sound, lengths)], np.cumsum(lengths[sound])
    found.lines, found.ids = list(compress(found.lines, sound)), list(compress(found.ids, sound))
    found.kept = list(compress(found.kept, sound))


def _check_text(text: str, reading: Reading) -> None:
    try:
        size = len(text.encode())
    except UnicodeEncodeError:
        raise lone_surrogate() from None
    if size > reading.max_document_bytes:
        raise document_too_long(reading)


def _is_one_value(excerpt: Excerpt) -> bool:
    """Whether the file is a single line of JSON, which may hold all its records."""
    return excerpt.layout == "jsonl" and excerpt.whole_file and len(list(islice(_lines(excerpt), 2))) == 1


def _without_title(text: str) -> str:
    """The title is the first paragraph, or the first line of a text that has no blank line."""
    text = text.lstrip()
    blank = _BLANK_LINE.search(text)
    return text[blank.end() :] if blank and blank.end() < len(text) else text.partition("\n")[2].lstrip()


def _lines(excerpt: Excerpt) -> Iterator[Unit]:
    # Only b"\n" ends a line: U+2028 and U+0085 are text.
    return (unit for unit in enumerate(io.BytesIO(excerpt.data), excerpt.first_line) if not unit[1].isspace())


def _paragraphs(excerpt: Excerpt) -> Iterator[Unit]:
    held: list[bytes] = []
    first = 0
    for number, line in enumerate(io.BytesIO(excerpt.data + b"\n\n"), excerpt.first_line):
        if line.strip(b" \t\r\n"):
            first = first if held else number
            held.append(line)
        elif held:
            yield first, b"".join(held)
            held = []


def _sections(excerpt: Excerpt) -> Iterator[Unit]:
    data, start, line = excerpt.data, 0, excerpt.first_line
    while start < len(data):
        blank = _PARAGRAPH_END.search(data, start + SECTION_BYTES, start + SECTION_BYTES + SECTION_SLACK)
        end = blank.end() if blank else data.find(b"\n", start + SECTION_BYTES) + 1
        if not end or len(data) - end < SECTION_BYTES // 2:  # a short rest stays with this section
            end = len(data)
        if not data[start:end].isspace():
            yield line, data[start:end]
        start, line = end, line + data.count(b"\n", start, end)


def _wiki_pages(excerpt: Excerpt) -> Iterator[Unit]:
    """Text between pages is yielded too, so that it is reported as a bad record and not silently lost."""
    held: list[bytes] = []
    first = 0
    for number, line in enumerate(io.BytesIO(excerpt.data), excerpt.first_line):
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


def _read_file(data: bytes, reading: Reading) -> Held:
    return [data.decode().replace("\r\n", "\n")], True


def _read_lines(data: bytes, reading: Reading) -> Held:
    return [data.decode().replace("\r\n", "\n").removesuffix("\n")], True


def _read_wiki_page(data: bytes, reading: Reading) -> Held:
    opening, _, rest = data.decode().replace("\r\n", "\n").rstrip().partition("\n")
    tag = _DOC_TAG.match(opening)
    if not tag or not f"\n{rest}".endswith("\n</doc>"):
        raise BadRecord("bad markup", "this is not a whole <doc …> … </doc> page. Was the file cut short?")
    return [_unescaped({**tag.groupdict(), "text": rest.removesuffix("</doc>").strip("\n")})], True


def _unescaped(page: dict[str, Any]) -> dict[str, Any]:
    """Unescape only entities that end in ";".

    Older versions of WikiExtractor escape nothing, and `html.unescape` alone would change "?a=1&copy=2".
    """
    return {
        name: _ENTITY.sub(lambda entity: html.unescape(entity[0]), value) if isinstance(value, str) else value
        for name, value in page.items()
    }


def _read_json(data: bytes, reading: Reading) -> Held:
    value, strict = decode_line(data, reading)
    if type(value) is dict and "revid" in value and value.keys() == _WIKI_JSON_FIELDS:
        value = _unescaped(value)
    if type(value) is dict and reading.text_field in value:  # spares nearly every line a call
        return (value,), strict
    return records_in(value, reading.text_field), strict


_LAYOUTS: dict[str, tuple[Callable[[Excerpt], Iterator[Unit]], Callable[[bytes, Reading], Held]]] = {
    "jsonl": (_lines, _read_json),
    "line": (_lines, _read_lines),
    "paragraph": (_paragraphs, _read_lines),
    "section": (_sections, _read_lines),
    "file": (lambda excerpt: iter([(1, excerpt.data)]), _read_file),
    "wikiextractor": (_wiki_pages, _read_wiki_page),
}
