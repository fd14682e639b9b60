"""How inputs are read: the options, and what can be wrong with one record."""

import codecs
import os
import shlex
from collections.abc import Mapping, Sequence
from dataclasses import dataclass
from datetime import date
from decimal import Decimal
from typing import Any, NamedTuple

from maskloom.declared import no_option, option
from maskloom.errors import InputError, OptionError, check_choice, check_flag, check_int
from maskloom.inputs.readers import FORMATS

COMPRESSED_SUFFIXES = (".gz", ".gzip", ".zst", ".zstd", ".bz2", ".xz")
ID_DTYPES = ("uint16", "uint32", "int16", "int32", "int64", "uint64")
DOCUMENT_PER = ("file", "line", "paragraph", "auto")
DEEPEST_JSON = 700
"""The parsers recurse, and Python allows them about a thousand levels."""
CONTAINER = "container"
"""The `reason` of a fault that may affect any number of records, such as a damaged file. It is never skipped."""
_CONVERT = "Repair this line, or convert this file into UTF-8."
ONE_FORMAT = "A --format holds for all inputs, so add files of another kind afterwards, with --append."

Value = str | bytes | int | float | Decimal | date | Sequence["Value"] | Mapping[str, "Value"] | None
"""A record, or what one of its fields holds."""


class KnownIds(NamedTuple):
    """What reading ready-made ids needs of their tokenizer."""

    vocab_size: int
    separators: tuple[int, ...]
    """These mark where documents meet."""
    padding: tuple[int, ...]


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The arguments of `ml.build` that bear on turning bytes into documents."""

    text_field: str = option(
        None, "FIELD", "The field with a record's text, as in meta.body, or a column's number.  [default: text]"
    )
    """None becomes "text", without implying that the files hold records."""
    id_field: str | None = option(None, "FIELD", "Keep this field as each document's id.")
    keep: tuple[str, ...] = option((), "FIELD", "Keep this field, to select or mix by. May be repeated.", list[str])
    skip_title: bool = option(False, None, "Drop each document's first paragraph.")
    format: str | None = option(None, "NAME", f"{', '.join(FORMATS)}.  [default: detected]")
    document_per: str | None = option(
        None, "UNIT", "A document in plain text: file, line, paragraph or auto.  [default: file; in training, auto]"
    )
    encoding: str | None = option(None, "NAME", "The encoding of files with no byte-order mark.  [default: utf-8]")
    on_error: str = option("fail", "fail|skip", "Stop at a bad record, or count and list it.")
    max_document_bytes: int = option(1 << 27, "N", "Refuse a longer document.")
    max_line_bytes: int = option(1 << 28, "N", "Refuse a longer line of JSON or CSV.")
    max_json_depth: int = option(100, "N", "Refuse JSON nested deeper.")
    tokens_field: str | None = option(None, "FIELD", "The field that holds a record's ids, if it is tokenized.")
    """If it is set, `text_field` is set to the same name."""
    dtype: str | None = option(None, "NAME", "The type of ids in a file with no header, such as uint16.")
    known_ids: KnownIds | None = no_option()
    """A build fills it in, unless it has yet to train its tokenizer."""
    field_given: bool | None = no_option()
    """Whether `text_field` was given."""

    def __post_init__(self) -> None:
        if self.field_given is None:
            object.__setattr__(self, "field_given", self.text_field is not None)
        if self.text_field is None:
            object.__setattr__(self, "text_field", "text")
        if self.tokens_field is not None:
            if self.text_field not in ("text", self.tokens_field):
                raise OptionError("--text-field names text, and --tokens-field names ids. Choose one.")
            object.__setattr__(self, "text_field", self.tokens_field)
        if self.dtype is not None:
            object.__setattr__(self, "dtype", getattr(self.dtype, "__name__", str(self.dtype)))
            check_choice("dtype", self.dtype, ID_DTYPES)
        for name in ("text_field", "id_field"):
            value = getattr(self, name)
            if type(value) is int:  # a column's number
                object.__setattr__(self, name, str(value))
            elif not (isinstance(value, str) and value) and (name, value) != ("id_field", None):
                raise OptionError(f"{name}={value!r} must be the name of a field, such as 'text' or 'meta.body'.")
        given = [self.keep] if isinstance(self.keep, str) else self.keep or ()
        if not isinstance(given, list | tuple | set) or not all(isinstance(name, str) and name for name in given):
            raise OptionError(f"keep={self.keep!r} must be a list of fields, such as ['lang', 'meta.quality'].")
        if reserved := {"tokens", "file"}.intersection(given):
            raise OptionError(f"every corpus has a column {min(reserved)!r} of its own, so no such field can be kept.")
        object.__setattr__(self, "keep", tuple(sorted(set(given))))
        check_flag("skip_title", self.skip_title)
        check_choice("on_error", self.on_error, ("fail", "skip"))
        if self.format is not None:
            check_choice("format", self.format, FORMATS)
        if self.document_per is not None:
            check_choice("document_per", self.document_per, DOCUMENT_PER)
        for name, most in (
            ("max_document_bytes", 2**31 - 2),
            ("max_line_bytes", 2**40),
            ("max_json_depth", DEEPEST_JSON),
        ):
            object.__setattr__(self, name, check_int(name, getattr(self, name), 1, most))
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, TypeError, ValueError):
                raise OptionError(
                    f"encoding={self.encoding!r} is not known. Give a name such as 'cp1252', 'utf-16' or 'shift_jis'."
                ) from None
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)

    def settings(self) -> dict[str, Any]:
        """As a manifest stores them."""
        settings = vars(self) | {"keep": list(self.keep)}
        return {name: value for name, value in settings.items() if name not in ("known_ids", "field_given")}

    @property
    def named_field(self) -> str | None:
        """A field that the user asked for, which implies records."""
        return self.id_field or self.tokens_field or (self.text_field if self.field_given else None)

    @property
    def says_text(self) -> bool:
        """Whether the user has said how plain text is cut, which implies that the files are plain text."""
        return self.document_per not in (None, "auto")


class BadRecord(Exception):
    """A faulty record, raised by code that doesn't know its file and line. Skips are counted by `reason`."""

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
    if file is None:
        return f"record {line}"
    return f"{file}, record {line}" if numbered else f"{file}:{line}"


def skip_or_fail(bad: BadRecord, file: str | None, line: int, reading: Reading, numbered: bool = False) -> Skip:
    where = place(file, line, numbered)
    if bad.reason == CONTAINER:
        raise InputError(f"{where}: {bad.message}") from None
    if reading.on_error == "fail":
        how = f" {_conversion(file)}" if file and bad.message.endswith(_CONVERT) else ""
        raise InputError(f"{where}: {bad.message}{how} To leave out such records, use --on-error skip.") from None
    return Skip(file, line, bad.reason, bad.message)


def two_ways(kind: str, remedy: str) -> BadRecord:
    return BadRecord(CONTAINER, f"this could be {kind} ({remedy}) or plain text (give --format text). {ONE_FORMAT}")


def undecodable(reading: Reading) -> BadRecord:
    # The length of a skipped record's message bears on where chunks end, and so on the digests of stored builds.
    remedy = _CONVERT
    if reading.encoding not in (None, "utf-8"):  # which would garble the converted file
        remedy = "Repair this line, or check the name in --encoding."
    encoding = reading.encoding or "Unicode text (UTF-8, unless the file is marked otherwise)"
    return BadRecord("bad encoding", f"this is not valid {encoding}. {remedy}")


def _conversion(file: str) -> str:
    """How to convert one file. --encoding would garble the UTF-8 files beside it."""
    first = ""
    if not os.path.isfile(file) or file.lower().endswith(COMPRESSED_SUFFIXES):
        first, file = "save it as a plain, unpacked file. Then ", "FILE"
    copy = file
    while copy == file or os.path.lexists(copy):
        copy = ".utf8".join(os.path.splitext(copy))
    return (
        f"If all of the file is in cp1252, say, {first}`iconv -f cp1252 -t utf-8 < {shlex.quote(file)} > "
        f"{shlex.quote(copy)}` writes a copy: check it, and move the original out of the inputs. "
        "Give --encoding only if no input is UTF-8."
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
