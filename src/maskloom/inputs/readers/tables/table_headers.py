"""Whether a file is a table, and which of its lines is the header."""

import csv
import io
import re
from itertools import islice
from typing import Any, NamedTuple

from maskloom.errors import InputError
from maskloom.inputs.fields import matching, missing_field
from maskloom.inputs.readers.tables.table_shapes import DELIMITERS, Shape, likeliest_shape
from maskloom.inputs.reading import Reading, two_ways

BETWEEN_CELLS = {mark: re.compile(rf'[{mark}](?!"?\s)') for mark in ",;|"} | {"\t": re.compile("\t")}
"""In prose, a space follows a comma."""
_ROWS_SEARCHED = 20
_FEW_ROWS = 5
_NOT_CODE = ("", ".txt", ".text", ".tab", ".dat", ".data", ".train")
_COLUMN_NUMBER = re.compile(r"[1-9][0-9]{0,5}")
_SENTENCE = re.compile(r"[^\W\d]\S* \S+ \S|[^\0-\x7f]{15}")
_EXCEL_HINT = re.compile(r'"?sep=.?"?\W*\n')


class Header(NamedTuple):
    delimiter: str
    lines_above: int
    names: list[str]
    regular: bool
    """Whether there are rows below, and the first few are all as wide."""
    is_data: bool = False
    """Whether the table has no header, so that `names` are numbers and this line is its first row."""

    @property
    def width(self) -> int:
        """Without the unnamed columns at the end."""
        return max(place for place, name in enumerate(self.names, 1) if name.strip())


def is_table(head: str, suffix: str, reading: Reading) -> bool:
    """Whether a file is a table, though its name does not say so. One that could as well be prose is refused."""
    if _COLUMN_NUMBER.fullmatch(reading.text_field) and likeliest_shape(head, "csv").width > 1:
        return not reading.says_text or not likeliest_shape(head, "csv").like_prose
    header = _find_header(head, "csv", reading) if reading.text_field.casefold() in head[:4096].casefold() else None
    if header and reading.named_field and (not reading.says_text or len(header.names) == 1):
        return True
    if header is None or len(header.names) == 1:
        return _lacks_the_field(head, suffix, reading)
    shape = Shape(head.split("\n", header.lines_above)[-1], header.delimiter)
    if reading.named_field and not shape.like_prose:
        return True
    if not header.regular or header.delimiter == "|" or reading.document_per == "file":  # Markdown has tables in it
        return False
    if shape.like_prose:
        in_doubt = shape.regular and bool(reading.named_field or not (header.lines_above or reading.says_text))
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
    wants_records = reading.named_field and not reading.says_text
    top = "\n".join(head[:2048].split("\n", _FEW_ROWS)[:_FEW_ROWS])
    if reading.document_per == "file" or not (wants_records or suffix in _NOT_CODE):
        return False
    for delimiter, between_cells in BETWEEN_CELLS.items():
        found = between_cells.search(top)
        if delimiter == "|" or not found:
            continue
        shape = Shape(head[top.rfind("\n", 0, found.start()) + 1 :], delimiter)
        if not shape.regular or shape.like_prose or len(shape.rows) < 3:
            continue
        if wants_records:
            return True
        names, number = shape.rows[0], shape.text_column
        has_sentences = sum(bool(_SENTENCE.search(row[number - 1][:200])) for row in shape.rows) * 2 > len(shape.rows)
        over_sentences = has_sentences and shape.starts_with_names and any(names[:-1]) and " " not in "".join(names)
        if over_sentences or shape.has_header(number):
            raise two_ways(f"a table with the columns {names[:20]}", "choose one with --text-field")
        has_cells = shape.numeric or '","' in top or (delimiter == "\t" and all(row[0] for row in shape.rows))
        if has_sentences and has_cells and len(shape.rows) >= _FEW_ROWS and not reading.says_text:
            raise two_ways("a table with no header", f"give the column's number, as in --text-field {number}")
    return False


def _find_header(head: str, kind: str, reading: Reading) -> Header | None:
    lines = io.StringIO(head, newline=None).readlines()
    found = []
    for delimiter in DELIMITERS[kind]:
        widest_above = widest_unspaced = 0
        for above, line in enumerate(lines[:_ROWS_SEARCHED]):
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            width = sum(1 for name in names if name.strip())
            # A title is narrower than the header. A row as wide is data, and must not be dropped.
            # Unless the table's own commas have spaces after them, such commas are a title's.
            dialect = dialect_of(delimiter, line, kind)
            spaced = dialect["skipinitialspace"]
            widest = widest_above if spaced else widest_unspaced
            if matching(names, reading.text_field) and (widest < width or _is_header(lines, above, delimiter, reading)):
                rows = list(islice(filter(None, csv.reader(lines[above + 1 :], **dialect)), 6))
                widths = {len(row) for row in rows[:-1] or rows}  # the head may end inside a row
                found.append(Header(delimiter, above, names, widths == {len(names)}))
            if not _EXCEL_HINT.fullmatch(line) and not line.startswith("#"):
                widest_above = max(widest_above, width)
                widest_unspaced = max(widest_unspaced, 1 if spaced else width)
    return min(found, key=lambda header: (not header.regular, header.lines_above), default=None)


def _is_header(lines: list[str], above: int, delimiter: str, reading: Reading) -> bool:
    """For a line with the text field in it that is no wider than those above."""
    if any(line.lstrip('"')[:1].isdecimal() for line in lines[:above]):
        return False
    if not any(mark in lines[above] for mark in DELIMITERS["csv"]):
        return bool(reading.field_given) and not any(delimiter in line for line in lines[:above])
    return Shape("".join(lines[above:]), delimiter).names_numbers


def header_of(head: str, file: str, kind: str, reading: Reading) -> Header:
    """A number means a column's place, unless a header has it as a name. A row's cell may hold that number too."""
    named = _find_header(head, kind, reading)
    numbered = _COLUMN_NUMBER.fullmatch(reading.text_field)
    if named and not numbered and (reading.format or not any(map(str.isdecimal, named.names))):
        return named
    shape = likeliest_shape(head, kind)
    is_name = int(reading.text_field) > shape.width if numbered else not shape.starts_with_data(reading.text_field)
    if named and is_name:
        return named
    has_names = shape.starts_with_names and not any(" " in cell.strip() for cell in shape.rows[0])
    is_plain_table = shape.numeric or has_names or head.lstrip().startswith('"')
    if shape.like_prose and not is_plain_table and reading.format is None:  # one column, whose commas are its own
        raise two_ways("a table with no header", "give --format csv, and the column's number as --text-field")
    if not numbered:
        header = _first_row(head)
        missing = missing_field(reading.text_field, header.names, "--text-field", "the header").message
        by_number = f"If the table has no header, give the column's number, as in --text-field {shape.text_column}."
        if not shape.starts_with_names:  # naming one of its cells would lose the first row
            missing = f"no field {reading.text_field!r}; the first row is {[cell[:40] for cell in header.names[:20]]}."
        raise InputError(f"{file}:{header.lines_above + 1}: {missing} {by_number}")
    above = 0
    for line in io.StringIO(head, newline=None):
        is_title = shape.width > 1 and reading.text_field != "1" and shape.delimiter not in line and '"' not in line
        if line.replace(shape.delimiter, "").strip() and not is_title and not _EXCEL_HINT.fullmatch(line):
            break
        above += 1
    shape = Shape(head.split("\n", above)[-1].replace('"', "'" if kind == "tsv-unquoted" else '"'), shape.delimiter)
    if shape.has_header(int(reading.text_field)):
        return Header(shape.delimiter, above, shape.rows[0], True)
    return Header(shape.delimiter, above, [str(number + 1) for number in range(shape.width)], True, is_data=True)


def dialect_of(delimiter: str, header_line: str, kind: str) -> dict[str, Any]:
    return {
        "delimiter": delimiter,
        "skipinitialspace": header_line.count(f"{delimiter} ") == header_line.count(delimiter) > 0,
        "quoting": csv.QUOTE_NONE if kind == "tsv-unquoted" else csv.QUOTE_MINIMAL,
    }


def column_of(names: list[str], field: str, option: str, where: str) -> int:
    found = matching(names, field)
    if not found:
        if _COLUMN_NUMBER.fullmatch(field) and int(field) <= len(names):
            return int(field) - 1
        raise InputError(f"{where}: {missing_field(field, names, option, 'this table').message}")
    if len(found) > 1:
        raise InputError(f"{where}: {len(found)} columns are called {field!r}. Rename all but one.")
    return names.index(found[0])


def _first_row(head: str) -> Header:
    """The likeliest header of a table that lacks the text field, to show in the error."""
    lines = io.StringIO(head.lstrip(), newline=None).readlines()[:5]
    rows = [
        (above, mark, next(csv.reader([line], delimiter=mark)))
        for above, line in enumerate(lines)
        for mark in DELIMITERS["csv"]
    ]
    above, delimiter, names = next((row for row in rows if len(row[2]) > 1), rows[0])
    return Header(delimiter, above + head[: -len(head.lstrip())].count("\n"), names, False)
