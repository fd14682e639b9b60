"""Telling a file's format from its first bytes and its name."""

import json
import re

from maskloom.storage.streams import Peeked
from maskloom.text.csv_tables import looks_like_table
from maskloom.text.reading import BadRecord, Reading

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".csv", ".tsv")

_BINARY = {b"PAR1": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
_FOREIGN = {b"PK\x03\x04": "a ZIP archive or an Office file", b"%PDF-": "a PDF", b"7z\xbc\xaf": "a 7z archive"}
_WIKIEXTRACTOR = re.compile(r'<doc id="[^\n]*>[ \t\r]*\n')
_OBJECT = re.compile(r'\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_ARRAY = re.compile(r'\[\s*(?=\{\s*"|")')


def suffix_of(name: str) -> str:
    """Lower case, and from under any compression's suffix."""
    name = name.lower().partition("?")[0] if "://" in name else name.lower()
    while name.endswith(COMPRESSED_SUFFIXES):
        name = name.rpartition(".")[0]
    return name[name.rindex(".") :] if "." in name.rpartition("/")[2] else ""


def binary_format(head: bytes) -> str | None:
    for magic, kind in _BINARY.items():
        if head.startswith(magic) and b"\0" in head:
            return kind
    foreign = "a tar archive" if head[257:263] in (b"ustar\0", b"ustar ") else None
    if foreign := foreign or next((kind for magic, kind in _FOREIGN.items() if head.startswith(magic)), None):
        raise BadRecord("not a text file", f"this is {foreign}. Unpack it, or export its text.")
    return None


def text_format(stream: Peeked, name: str, reading: Reading) -> str:
    """Content that is unmistakable decides; then the name; what is left is plain text."""
    head, suffix = stream.head.decode(errors="replace").lstrip(), suffix_of(name)
    named_json = suffix in (".json", ".jsonl", ".ndjson")
    if _WIKIEXTRACTOR.match(head):
        return "wikiextractor"
    if (named_json and head.startswith("[")) or _starts_array(head, stream.whole):
        return "json"
    if named_json or _OBJECT.match(head):
        lines = _first_lines(head)
        if head.startswith("{") and len(lines) > 1 and not any(_is_object(line) for line in lines):
            return "json" if not lines[1].startswith("{") else "jsonl"
        return "jsonl"
    if "\0" in head and head.count("\0") + head.count("\ufffd") > 1 + len(head) / 100:
        raise BadRecord(
            "not a text file",
            "this file is binary, and in no format that maskloom reads. If it is text, "
            "name its --encoding or its --format.",
        )
    if suffix in (".csv", ".tsv"):
        return suffix[1:]
    if suffix in RECORD_SUFFIXES:
        return "parquet" if suffix == ".parquet" else "arrow"
    lines = _first_lines(head)
    if sum(map(_is_object, lines)) * 2 > len(lines):
        return "jsonl"  # with something else on its first line
    return "csv" if looks_like_table(head, reading) else "text"


def _first_lines(head: str) -> list[str]:
    return [line for line in head.split("\n", 20)[:20] if line.strip()]


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _starts_array(head: str, whole: bool) -> bool:
    start = _ARRAY.match(head)
    if not start:
        return False
    if _OBJECT.match(head, start.end()):
        return True
    try:
        json.loads(head)
    except json.JSONDecodeError as error:
        return not whole and (error.msg.startswith("Unterminated") or error.pos > len(head) - 8)
    except (ValueError, RecursionError):
        return False
    return True
