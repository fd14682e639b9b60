"""What can be wrong with one record."""

from typing import NamedTuple

from maskloom.errors import InputError
from maskloom.text.reading import Reading


class BadRecord(Exception):
    """Raised where the place is not known. `reason` is one of a few phrases, by which skips are counted."""

    def __init__(self, reason: str, message: str) -> None:
        super().__init__(reason, message)
        self.reason = reason
        self.message = message


class Skip(NamedTuple):
    """A bad record that was left out."""

    file: str | None
    line: int
    reason: str
    message: str


def place(file: str | None, line: int, numbered: bool = False) -> str:
    """`numbered` inputs have records instead of lines."""
    return f"record {line}" if file is None else f"{file}, record {line}" if numbered else f"{file}:{line}"


def skip_or_fail(bad: BadRecord, file: str | None, line: int, reading: Reading, numbered: bool = False) -> Skip:
    if reading.on_error == "fail":
        where = place(file, line, numbered)
        raise InputError(f"{where}: {bad.message} To leave out such records, use --on-error skip.") from None
    return Skip(file, line, bad.reason, bad.message)


def undecodable(reading: Reading) -> BadRecord:
    return BadRecord(
        "bad encoding",
        f"this is not valid {reading.encoding or 'Unicode text (UTF-8, unless the file is marked otherwise)'}. "
        "Name the file's encoding, as in --encoding cp1252.",
    )


def document_too_long(reading: Reading) -> BadRecord:
    return BadRecord(
        "too long",
        f"this document is longer than {reading.max_document_bytes:,} bytes. Raise --max-document-bytes or, "
        "if it is plain text that holds many documents, set --document-per line or paragraph.",
    )


def line_too_long(reading: Reading) -> BadRecord:
    return BadRecord(
        "too long", f"this line or record is longer than {reading.max_line_bytes:,} bytes. Raise --max-line-bytes."
    )


def too_deep(reading: Reading) -> BadRecord:
    return BadRecord(
        "too deep", f"this JSON is nested more than {reading.max_json_depth} levels deep. Raise --max-json-depth."
    )


def lone_surrogate() -> BadRecord:
    return BadRecord(
        "lone surrogate", "the text holds a lone surrogate, which is half of a character. Repair the text."
    )
