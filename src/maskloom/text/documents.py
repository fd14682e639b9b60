"""Parsing an excerpt into documents."""

import io
import json
import re
from collections.abc import Callable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from maskloom.text.excerpts import Excerpt, Packed
from maskloom.text.fields import Id, check_depth, text_and_id
from maskloom.text.reading import (
    BadRecord,
    Reading,
    Skip,
    document_too_long,
    line_too_long,
    lone_surrogate,
    skip_or_fail,
    too_deep,
    undecodable,
)

_LONG_TITLE = 300
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n\s*")
_DOC_TAG = re.compile(r'<doc id="(?P<id>[^"]*)"(?: url="(?P<url>[^"]*)")?(?: title="(?P<title>.*)")?.*>')
_decode_json = msgspec.json.Decoder().decode

Unit = tuple[int, bytes]
"""A document's first line, and its bytes."""


@dataclass
class Documents:
    """Texts that a tokenizer can take, each with its line and id."""

    texts: list[str] = field(default_factory=list)
    lines: list[int] = field(default_factory=list)
    ids: list[Id] = field(default_factory=list)
    skips: list[Skip] = field(default_factory=list)
    long_titles: int = 0
    """How many of the titles dropped were too long to look like one."""


def parse(excerpt: Excerpt, reading: Reading) -> Documents:
    found = Documents(skips=list(excerpt.skips))
    if excerpt.layout == "records":
        found.lines, texts, found.ids = msgspec.msgpack.decode(excerpt.data, type=Packed)
        found.texts = [text.decode() for text in texts]
    else:
        cut, read = _LAYOUTS[excerpt.layout]
        for line, data in cut(excerpt):
            try:
                text, identity = read(data, reading)
                if len(data) > reading.max_document_bytes and len(text.encode()) > reading.max_document_bytes:
                    raise document_too_long(reading)
            except BadRecord as bad:
                found.skips.append(skip_or_fail(bad, excerpt.file, line, reading))
            except UnicodeDecodeError as error:
                line += data.count(b"\n", 0, error.start)
                found.skips.append(skip_or_fail(undecodable(reading), excerpt.file, line, reading))
            else:
                found.texts.append(text)
                found.lines.append(line)
                found.ids.append(identity)
        found.skips.sort(key=lambda skip: skip.line)
    if reading.skip_title:
        bodies = [_without_title(text) for text in found.texts]
        found.long_titles = sum(len(a) - len(b) > _LONG_TITLE for a, b in zip(found.texts, bodies, strict=True))
        found.texts = bodies
    return found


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


def _wiki_pages(excerpt: Excerpt) -> Iterator[Unit]:
    """Whatever lies between pages is a unit too, so that it is refused and not lost."""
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


def _read_file(data: bytes, reading: Reading) -> tuple[str, Id]:
    return data.decode().replace("\r\n", "\n"), None


def _read_lines(data: bytes, reading: Reading) -> tuple[str, Id]:
    return data.decode().replace("\r\n", "\n").removesuffix("\n"), None


def _read_wiki_page(data: bytes, reading: Reading) -> tuple[str, Id]:
    opening, _, rest = data.decode().replace("\r\n", "\n").rstrip().partition("\n")
    tag = _DOC_TAG.match(opening)
    if not tag or not f"\n{rest}".endswith("\n</doc>"):
        raise BadRecord("bad markup", "this is not a whole <doc …> … </doc> page. Was the file cut short?")
    return text_and_id({**tag.groupdict(), "text": rest.removesuffix("</doc>").strip("\n")}, reading)


def _read_json(data: bytes, reading: Reading) -> tuple[str, Id]:
    if len(data) > reading.max_line_bytes and len(data.rstrip(b"\r\n")) > reading.max_line_bytes:
        raise line_too_long(reading)
    try:
        record, strict = _decode_json(data), True
    except (ValueError, RecursionError, msgspec.DecodeError):
        record, strict = _decode_leniently(data, reading), False
    check_depth(record, reading)
    text, identity = text_and_id(record, reading)
    if not strict:
        try:
            text.encode()
        except UnicodeEncodeError:
            raise lone_surrogate() from None
    return text, identity


def _decode_leniently(data: bytes, reading: Reading) -> Any:
    """Takes what Python writes and JSON forbids (NaN, a lone surrogate), and the marks left by joining files."""
    text = data.decode()
    try:
        return json.loads(text.removeprefix("\ufeff").rstrip("\r\n"), strict=False)
    except RecursionError:
        raise too_deep(reading) from None
    except ValueError as error:
        cause = f"{error.msg}: column {error.colno}" if isinstance(error, json.JSONDecodeError) else error
        raise BadRecord(
            "bad JSON", f"this line is not JSON ({cause}). Repair it, or name the file's real --format."
        ) from None


_LAYOUTS: dict[str, tuple[Callable[[Excerpt], Iterator[Unit]], Callable[[bytes, Reading], tuple[str, Id]]]] = {
    "jsonl": (_lines, _read_json),
    "line": (_lines, _read_lines),
    "paragraph": (_paragraphs, _read_lines),
    "file": (lambda excerpt: iter([(1, excerpt.data)]), _read_file),
    "wikiextractor": (_wiki_pages, _read_wiki_page),
}
