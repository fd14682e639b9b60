"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice
from typing import IO, Any, NamedTuple

from maskloom.errors import InputError
from maskloom.text.excerpts import Excerpt, Packer
from maskloom.text.fields import Kept, matching, missing_field, plain_id
from maskloom.text.reading import BadRecord, Reading, document_too_long, line_too_long, undecodable

_DELIMITERS = ",\t;|"
_ROWS_SEARCHED = 20
_COLUMN_NAME = re.compile(r"(\w[\w .-]{0,40})?")
_EXCEL_HINT = re.compile(r'"?sep=.?"?\W*\n')


class Header(NamedTuple):
    delimiter: str
    lines_above: int
    names: list[str]
    regular: bool
    """Whether there are rows below, and the first few are all as wide."""


def looks_like_table(head: str, reading: Reading) -> bool:
    """Whether a file is a table, though its name does not say so. Strict, so that prose does not pass for one."""
    if reading.text_field.casefold() not in head[:4096].casefold():
        return False
    header = _find_header(head, "csv", reading)
    if header and reading.named_field and not reading.says_text:
        return True
    if header is None or header.lines_above or header.delimiter == "|":  # Markdown has tables in it
        return False
    return header.regular and len(header.names) > 1


def other_columns(head: str) -> list[str]:
    """The header of what could be a table that lacks the text field: short names over rows that are all as wide."""
    first, _, rest = head.partition("\n")
    for delimiter in ",\t;":
        names = [name.strip('"\r') for name in first.split(delimiter)] if delimiter in first else []
        if names and all(map(_COLUMN_NAME.fullmatch, names)):
            lines = io.StringIO(rest.replace("\0", ""), newline=None)  # Python 3.10's csv refuses NUL
            rows = list(islice(filter(None, csv.reader(lines, delimiter=delimiter)), 12))
            if {len(row) for row in rows[:-1]} == {len(names)}:  # the head may end inside a row
                return names
    return []


def _find_header(head: str, kind: str, reading: Reading) -> Header | None:
    lines = io.StringIO(head, newline=None).readlines()
    found = []
    for delimiter in _DELIMITERS if kind == "csv" else "\t" if kind == "tsv-unquoted" else "\t,;|":
        widest_above = 0
        for above, line in enumerate(lines[:_ROWS_SEARCHED]):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            width = sum(1 for name in names if name.strip())
            # A title is narrower than the header. A row as wide is data, and must not be dropped.
            if matching(names, reading.text_field) and (widest_above < width or not widest_above):
                rows = list(islice(filter(None, csv.reader(lines[above + 1 :], **_dialect(delimiter, line, kind))), 6))
                widths = {len(row) for row in rows[:-1] or rows}  # the head may end inside a row
                found.append(Header(delimiter, above, names, widths == {len(names)}))
            if not _EXCEL_HINT.fullmatch(line) and not line.startswith("#"):
                widest_above = max(widest_above, width)
    return min(found, key=lambda header: (not header.regular, header.lines_above), default=None)


def _dialect(delimiter: str, header_line: str, kind: str) -> dict[str, Any]:
    return {
        "delimiter": delimiter,
        "skipinitialspace": header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0,
        "quoting": csv.QUOTE_NONE if kind == "tsv-unquoted" else csv.QUOTE_MINIMAL,
    }


def _column(names: list[str], field: str, option: str, where: str) -> int:
    found = matching(names, field)
    if not found:
        message = missing_field(field, names, option, "the header").message
        raise InputError(f"{where}: {message} A table needs a header row, with at most a title above it.")
    if len(found) > 1:
        raise InputError(f"{where}: {len(found)} columns are called {field!r}. Rename all but one.")
    return names.index(found[0])


def _bounded_lines(stream: IO[bytes], file: str, reading: Reading, given: list[str]) -> Iterator[str]:
    """Each line is also added to `given`."""
    text, number = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline=None), 0
    while line := text.readline(reading.max_line_bytes + 1):
        number += 1
        if len(line) > reading.max_line_bytes and not line.endswith("\n"):
            raise InputError(f"{file}:{number}: {line_too_long(reading).message}")
        given.append(line)
        yield line


class _TabQuotes:
    """Looks for signs that the quotes in a tab-separated file are part of the text, and were wrongly removed."""

    def __init__(self, width: int) -> None:
        self.width = width
        self.swallowing = self.quoted = self.bare = 0
        """The first line where quotes joined whole rows, where a cell lost its quotes, and where one kept them."""

    def see(self, line: int, lines: list[str], row: list[str]) -> None:
        if len(lines) > 1:
            if all(each.count("\t") == self.width - 1 for each in lines if each.strip()):
                self.swallowing = self.swallowing or line
        elif '"' in lines[0]:
            # A program that quotes cells leaves no quote bare.
            cells = lines[0].rstrip("\n").split("\t")
            if len(cells) == len(row):
                for cell, read in zip(cells, row, strict=True):
                    if cell.lstrip() != read.lstrip():
                        self.quoted = self.quoted or line
                    elif '"' in cell:
                        self.bare = self.bare or line

    def doubts(self, file: str) -> list[str]:
        remedy = "If quotes in this file are just text, use --format tsv-unquoted; if not, --format tsv."
        if self.swallowing:
            return [
                f"{file}:{self.swallowing}: quotes joined lines into one cell, though each is a whole row. {remedy}"
            ]
        if self.quoted and self.bare:
            return [f"{file}:{self.quoted}: a cell lost its quotes, though line {self.bare} has bare ones. {remedy}"]
        return []


def table_excerpts(
    stream: IO[bytes], head: str, file: str, kind: str, reading: Reading, size: int
) -> Iterator[Excerpt]:
    if not head.strip():
        return
    # This limit is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), reading.max_document_bytes + 1))
    header = _find_header(head, kind, reading) or _first_row(head)
    where = f"{file}:{header.lines_above + 1}"
    text_column = _column(header.names, reading.text_field, "--text-field", where)
    id_column = None if reading.id_field is None else _column(header.names, reading.id_field, "--id-field", where)
    kept_columns = [
        _column(header.names, field, "--keep", where) if matching(header.names, field) else None
        for field in reading.keep
    ]
    width = max(place for place, name in enumerate(header.names, 1) if name.strip())

    row_lines: list[str] = []
    lines = _bounded_lines(stream, file, reading, row_lines)
    quotes = _TabQuotes(len(header.names))
    in_doubt = header.delimiter == "\t" and reading.format is None
    *titles, header_line = islice(lines, header.lines_above + 1)
    rows = csv.reader(lines, strict=True, **_dialect(header.delimiter, header_line, kind))
    packer = Packer(file, reading, size)
    notes = {"with lines above the header, which were left out"} if "".join(titles).strip() else set()
    while True:
        line = header.lines_above + rows.line_num + 2
        row_lines.clear()
        try:
            row = next(rows)
            if in_doubt:
                quotes.see(line, row_lines, row)
            if not any(map(str.strip, row)):
                continue
            if [row[0].removeprefix("\ufeff"), *row[1:]] == header.names and width > 1:
                notes.add("with the header repeated, which was left out")
                continue
            if len(row) < width or (len(row) > len(header.names) and any(row[len(header.names) :])):
                raise BadRecord(
                    "bad row",
                    f"this row has {len(row)} cells and the header {len(header.names)}. "
                    f"Put quotes around a cell that holds {header.delimiter!r} or a line break.",
                )
            identity = None if id_column is None else plain_id(row[id_column] or None)
            kept: list[Kept] = [None if column is None else row[column].encode() or None for column in kept_columns]
            packer.add(line, row[text_column].encode(), identity, kept)
        except StopIteration:
            break
        except BadRecord as bad:
            packer.reject(line, bad)
        except UnicodeEncodeError:
            packer.reject(line, undecodable(reading))
        except csv.Error as error:
            raise _broken(error, f"{file}:{line}", header, reading) from None
        if packer.full:
            yield packer.take()
    excerpt = packer.take()
    excerpt.notes += sorted(notes)
    excerpt.doubts += quotes.doubts(file)
    yield excerpt


def _first_row(head: str) -> Header:
    """The likeliest header of a table that lacks the text field, to show in the error."""
    lines = io.StringIO(head.lstrip(), newline=None).readlines()[:5]
    rows = [
        (above, mark, next(csv.reader([line], delimiter=mark)))
        for above, line in enumerate(lines)
        for mark in _DELIMITERS
    ]
    above, delimiter, names = next((row for row in rows if len(row[2]) > 1), rows[0])
    return Header(delimiter, above + head[: -len(head.lstrip())].count("\n"), names, False)


def _broken(error: csv.Error, where: str, header: Header, reading: Reading) -> InputError:
    """The error for bad quoting. It can't be skipped: after a stray quote, there is no telling where rows start."""
    if "field limit" in str(error):
        return InputError(f"{where}: {document_too_long(reading).message} A stray quote has this effect too.")
    remedy = "If quotes in this file are just text, use --format tsv-unquoted."
    return InputError(
        f"{where}: the quotes of this row do not pair up ({error}). "
        + (remedy if header.delimiter == "\t" else 'Inside a quoted cell, a quote is written "".')
    )
