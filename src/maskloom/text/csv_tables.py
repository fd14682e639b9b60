"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
import re
from collections.abc import Iterator
from itertools import islice, pairwise
from typing import IO, Any, NamedTuple, NoReturn

from maskloom.errors import InputError
from maskloom.text.excerpts import Excerpt, Packer
from maskloom.text.fields import Kept, matching, missing_field, plain_id
from maskloom.text.reading import (
    ONE_FORMAT,
    BadRecord,
    Reading,
    document_too_long,
    line_too_long,
    two_ways,
    undecodable,
)
from maskloom.text.table_shapes import Shape, likeliest_shape

_DELIMITERS = ",\t;|"
_ROWS_SEARCHED = 20
_FEW_ROWS = 5
_NOT_CODE = ("", ".txt", ".text", ".tab", ".dat", ".data", ".train")
_COLUMN_NUMBER = re.compile(r"[1-9][0-9]{0,5}")
_ROW_NUMBER = re.compile(r"[0-9]{1,20}")
_THOUSANDS = re.compile(r"[0-9]+,[0-9]{3} ")
_EXCEL_HINT = re.compile(r'"?sep=.?"?\W*\n')


class Header(NamedTuple):
    delimiter: str
    lines_above: int
    names: list[str]
    regular: bool
    """Whether there are rows below, and the first few are all as wide."""
    is_data: bool = False
    """Whether the table has no header, so that `names` are numbers and this line is its first row."""


def is_table(head: str, suffix: str, reading: Reading) -> bool:
    """Whether a file is a table, though its name does not say so. One that could as well be prose is refused."""
    if _COLUMN_NUMBER.fullmatch(reading.text_field) and likeliest_shape(head, "csv").width > 1:
        return not reading.says_text or not likeliest_shape(head, "csv").like_prose
    header = _find_header(head, "csv", reading) if reading.text_field.casefold() in head[:4096].casefold() else None
    if header and reading.named_field and not reading.says_text:
        return True
    if header is None or len(header.names) == 1:
        return _lacks_the_field(head, suffix, reading)
    shape = Shape(head.split("\n", header.lines_above)[-1], header.delimiter)
    if reading.named_field:
        return not shape.like_prose
    if not header.regular or header.delimiter == "|" or reading.document_per == "file":  # Markdown has tables in it
        return False
    if shape.like_prose:
        in_doubt = shape.regular and not header.lines_above and not reading.says_text
    elif header.lines_above:  # prose may quote a table
        in_doubt = shape.regular and len(shape.rows) > 2
    elif reading.says_text:
        in_doubt = True
    else:
        return True
    if in_doubt:
        raise two_ways(f"a table with the columns {header.names[:20]}", "give --format csv")
    return False


def _lacks_the_field(head: str, suffix: str, reading: Reading) -> bool:
    """Whether this is a table, whose reader can say that the field is missing. Its other columns are not prose."""
    first = head.partition("\n")[0]
    for delimiter in "\t,;":
        if delimiter not in first or reading.document_per == "file":
            continue
        shape = Shape(head, delimiter)
        if not shape.regular or shape.like_prose or len(shape.rows) < 3:
            continue
        if reading.named_field and not reading.says_text:
            return True
        if suffix not in _NOT_CODE:
            return False
        names, number = shape.rows[0], shape.text_column
        has_sentences = sum(row[number - 1].strip().count(" ") > 1 for row in shape.rows) * 2 > len(shape.rows)
        over_sentences = has_sentences and shape.starts_with_names and any(names[:-1]) and " " not in "".join(names)
        if over_sentences or shape.has_header(number):
            raise two_ways(f"a table with the columns {names[:20]}", "choose one with --text-field")
        has_cells = (
            shape.numeric or f'{delimiter}"' in first or (delimiter == "\t" and all(row[0] for row in shape.rows))
        )
        if has_sentences and has_cells and len(shape.rows) >= _FEW_ROWS and not reading.says_text:
            raise two_ways("a table with no header", f"give the column's number, as in --text-field {number}")
    return False


def _find_header(head: str, kind: str, reading: Reading) -> Header | None:
    lines = io.StringIO(head, newline=None).readlines()
    found = []
    for delimiter in _DELIMITERS if kind == "csv" else "\t" if kind == "tsv-unquoted" else "\t,;|":
        widest_above = widest_unspaced = 0
        for above, line in enumerate(lines[:_ROWS_SEARCHED]):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            width = sum(1 for name in names if name.strip())
            # A title is narrower than the header. A row as wide is data, and must not be dropped.
            # Unless the table's own commas have spaces after them, such commas are a title's.
            spaced = _dialect(delimiter, line, kind)["skipinitialspace"]
            widest = widest_above if spaced else widest_unspaced
            if matching(names, reading.text_field) and (widest < width or not widest):
                rows = list(islice(filter(None, csv.reader(lines[above + 1 :], **_dialect(delimiter, line, kind))), 6))
                widths = {len(row) for row in rows[:-1] or rows}  # the head may end inside a row
                found.append(Header(delimiter, above, names, widths == {len(names)}))
            if not _EXCEL_HINT.fullmatch(line) and not line.startswith("#"):
                widest_above = max(widest_above, width)
                widest_unspaced = max(widest_unspaced, 1 if spaced else width)
    return min(found, key=lambda header: (not header.regular, header.lines_above), default=None)


def _header(head: str, file: str, kind: str, reading: Reading) -> Header:
    """A number means a column's place, unless a header has it as a name. A row's cell may hold that number too."""
    named = _find_header(head, kind, reading)
    numbered = _COLUMN_NUMBER.fullmatch(reading.text_field)
    if named and not numbered:
        return named
    shape = likeliest_shape(head, kind)
    if named and int(reading.text_field) > shape.width:
        return named
    if not numbered:
        header = _first_row(head)
        missing = missing_field(reading.text_field, header.names, "--text-field", "the header").message
        by_number = f"If the table has no header, give the column's number, as in --text-field {shape.text_column}."
        if not shape.starts_with_names:  # naming one of its cells would lose the first row
            missing = f"no field {reading.text_field!r}; the first row is {[cell[:40] for cell in header.names[:20]]}."
        raise InputError(f"{file}:{header.lines_above + 1}: {missing} {by_number}")
    above = 0
    for line in io.StringIO(head, newline=None):
        is_title = shape.width > 1 and shape.delimiter not in line and '"' not in line
        if line.replace(shape.delimiter, "").strip() and not is_title and not _EXCEL_HINT.fullmatch(line):
            break
        above += 1
    shape = Shape(head.split("\n", above)[-1].replace('"', "'" if kind == "tsv-unquoted" else '"'), shape.delimiter)
    if shape.has_header(int(reading.text_field)):
        return Header(shape.delimiter, above, shape.rows[0], True)
    return Header(shape.delimiter, above, [str(number + 1) for number in range(shape.width)], True, is_data=True)


def _dialect(delimiter: str, header_line: str, kind: str) -> dict[str, Any]:
    return {
        "delimiter": delimiter,
        "skipinitialspace": header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0,
        "quoting": csv.QUOTE_NONE if kind == "tsv-unquoted" else csv.QUOTE_MINIMAL,
    }


def _column(names: list[str], field: str, option: str, where: str) -> int:
    found = matching(names, field)
    if not found:
        if _COLUMN_NUMBER.fullmatch(field) and int(field) <= len(names):
            return int(field) - 1
        raise InputError(f"{where}: {missing_field(field, names, option, 'this table').message}")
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


class _StrayQuotes:
    """Refuses a table whose quotes seem to be part of the text, and would join its rows or be removed."""

    def __init__(self, file: str, header: Header) -> None:
        self.file, self.header = file, header
        self.quoted = self.bare = 0
        """The first line where a cell lost its quotes, and the first where one kept them."""
        self.escapes = False
        """Whether a quote was doubled, as only a program that quotes cells does."""

    def see(self, line: int, lines: list[str], row: list[str]) -> None:
        if len(lines) > 1:
            self.escapes |= '"' in "".join(row)
            joined = [each for each in lines if each.strip()]
            by_chance = len(joined) <= 2 and self.escapes and not self.bare
            if not by_chance and self._are_rows(joined):
                self._refuse(line, f"quotes join {len(lines):,} lines into one cell, though they look like rows.")
        elif self.header.delimiter == "\t" and '"' in lines[0]:
            # A program that quotes cells leaves no quote bare.
            cells = lines[0].rstrip("\n").split("\t")
            if len(cells) == len(row):
                for cell, read in zip(cells, row, strict=True):
                    if cell.lstrip() != read.lstrip():
                        self.quoted = self.quoted or line
                        self.escapes |= '"' in read
                    elif '"' in cell:
                        self.bare = self.bare or line
            if self.quoted and self.bare and not self.escapes:
                self._refuse(self.quoted, f"a cell would lose its quotes, though line {self.bare} has bare ones.")

    def _are_rows(self, lines: list[str]) -> bool:
        delimiter, width = self.header.delimiter, len(self.header.names)
        if delimiter != "\t":  # any line of prose may have a comma, so the rows' numbers must count up
            firsts = [line.partition(delimiter)[0] for line in lines]
            if not all(map(_ROW_NUMBER.fullmatch, firsts)):
                return False
            steps = [int(b) - int(a) for a, b in pairwise(firsts)]
            return min(steps) > 0 and (len(steps) > 2 or (max(steps) == 1 and not _THOUSANDS.match(lines[1])))
        if width == 1:
            return bool(self.bare)
        whole = [line.count("\t") == width - 1 for line in lines]
        indented = all(line.startswith("\t") for line in lines[1:])
        return whole[0] and not indented and sum(whole[1:]) * 2 > len(lines) - 1

    def _refuse(self, line: int, cause: str) -> NoReturn:
        remedy = "use --format tsv-unquoted; if not, --format tsv"
        if self.header.delimiter != "\t":
            remedy = 'put quotes around each such cell and write "" inside it; if not, use --format csv'
        raise InputError(f"{self.file}:{line}: {cause} If quotes in this file are just text, {remedy}. {ONE_FORMAT}")


def table_excerpts(
    stream: IO[bytes], head: str, file: str, kind: str, reading: Reading, size: int
) -> Iterator[Excerpt]:
    if not head.strip():
        return
    # This limit is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), reading.max_document_bytes + 1))
    header = _header(head, file, kind, reading)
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
    quotes = _StrayQuotes(file, header)
    titles = list(islice(lines, header.lines_above))
    header_line = head.split("\n", header.lines_above)[-1].partition("\n")[0] if header.is_data else next(lines)
    rows = csv.reader(lines, strict=True, **_dialect(header.delimiter, header_line, kind))
    packer = Packer(file, reading, size)
    notes = {"with lines above the header, which were left out"} if "".join(titles).strip() else set()
    if not header.is_data and not matching(header.names, reading.text_field):
        notes.add("with a header, which was left out")
    while True:
        line = header.lines_above + rows.line_num + (1 if header.is_data else 2)
        row_lines.clear()
        try:
            row = next(rows)
            if reading.format is None:
                quotes.see(line, row_lines, row)
            if not any(map(str.strip, row)):
                continue
            if [row[0].removeprefix("\ufeff"), *row[1:]] == header.names and width > 1 and not header.is_data:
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
    remedy = f"If quotes in this file are just text, use --format tsv-unquoted. {ONE_FORMAT}"
    return InputError(
        f"{where}: the quotes of this row do not pair up ({error}). "
        + (remedy if header.delimiter == "\t" else 'Inside a quoted cell, a quote is written "".')
    )
