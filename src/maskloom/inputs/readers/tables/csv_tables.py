"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
from collections.abc import Iterator
from functools import partial
from itertools import islice

from maskloom.errors import InputError
from maskloom.inputs.fields import Kept, Row, matching, plain_id
from maskloom.inputs.input_chunks import Gatherer, InputChunk
from maskloom.inputs.readers.input_format import FileStart, InputFormat, OpenFile
from maskloom.inputs.readers.json_lines import has_objects
from maskloom.inputs.readers.tables.stray_quotes import StrayQuotes
from maskloom.inputs.readers.tables.table_headers import Header, column_of, dialect_of, header_of, is_table
from maskloom.inputs.reading import ONE_FORMAT, BadRecord, Reading, document_too_long, line_too_long, undecodable


def _is_likely(start: FileStart) -> bool:
    return not has_objects(start) and is_table(start.head, start.suffix, start.reading)  # JSON has commas too


def _chunks(kind: str, file: OpenFile) -> Iterator[InputChunk]:
    head, reading = file.stream.head.decode(errors="replace"), file.reading
    if not head.strip():
        return
    # This limit is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), reading.max_document_bytes + 1))
    header = header_of(head, file.name, kind, reading)
    column = partial(column_of, header.names, where=f"{file.name}:{header.lines_above + 1}")
    text_column = column(reading.text_field, "--text-field")
    id_column = None if reading.id_field is None else column(reading.id_field, "--id-field")
    kept_columns = [column(field, "--keep") if matching(header.names, field) else None for field in reading.keep]
    width = header.width

    def to_row(cells: list[str], reading: Reading) -> Row:
        if len(cells) < width or (len(cells) > len(header.names) and any(cells[len(header.names) :])):
            raise BadRecord(
                "bad row",
                f"this row has {len(cells)} cells and the header {len(header.names)}. "
                f"Put quotes around a cell that holds {header.delimiter!r} or a line break.",
            )
        identity = None if id_column is None else plain_id(cells[id_column] or None)
        try:
            kept: list[Kept] = [None if place is None else cells[place].encode() or None for place in kept_columns]
            return cells[text_column].encode(), identity, kept
        except UnicodeEncodeError:
            raise undecodable(reading) from None

    gatherer = Gatherer(file.name, reading)
    yield from gatherer.chunks(_rows(file, head, header, kind, gatherer.notes), to_row, file.chunk_bytes)


def _rows(file: OpenFile, head: str, header: Header, kind: str, notes: list[str]) -> Iterator[tuple[int, list[str]]]:
    """Each row of data with its first line. At the end, `notes` is told what else there was."""
    row_lines: list[str] = []
    lines, quotes = _bounded_lines(file, row_lines), StrayQuotes(file.name, header)
    titles = list(islice(lines, header.lines_above))
    header_line = head.split("\n", header.lines_above)[-1].partition("\n")[0] if header.is_data else next(lines)
    rows = csv.reader(lines, strict=True, **dialect_of(header.delimiter, header_line, kind))
    left_out = {"with lines above the header, which were left out"} if "".join(titles).strip() else set()
    if not header.is_data and not matching(header.names, file.reading.text_field):
        left_out.add("with a header, which was left out")
    line = first_line = header.lines_above + (1 if header.is_data else 2)
    row_lines.clear()
    try:
        for row in rows:
            if file.reading.format is None:
                quotes.see(line, row_lines, row)
            if any(map(str.strip, row)):
                if (
                    [row[0].removeprefix("\ufeff"), *row[1:]] == header.names
                    and header.width > 1
                    and not header.is_data
                ):
                    left_out.add("with the header repeated, which was left out")
                else:
                    yield line, row
            line = first_line + rows.line_num
            row_lines.clear()
    except csv.Error as error:  # it can't be skipped: after a stray quote, there is no telling where rows start
        if "field limit" in str(error):
            problem = f"{document_too_long(file.reading).message} A stray quote has this effect too."
        else:
            remedy = 'Inside a quoted cell, a quote is written "".'
            if header.delimiter == "\t":
                remedy = f"If quotes in this file are just text, use --format tsv-unquoted. {ONE_FORMAT}"
            problem = f"the quotes of this row do not pair up ({error}). {remedy}"
        raise InputError(f"{file.name}:{line}: {problem}") from None
    notes += sorted(left_out)


def _bounded_lines(file: OpenFile, given: list[str]) -> Iterator[str]:
    """Each line is also added to `given`."""
    text = io.TextIOWrapper(io.BufferedReader(file.stream), "utf-8", "surrogateescape", newline=None)
    limit = file.reading.max_line_bytes
    for number, line in enumerate(iter(partial(text.readline, limit + 1), ""), 1):
        if len(line) > limit and not line.endswith("\n"):
            raise InputError(f"{file.name}:{number}: {line_too_long(file.reading).message}")
        given.append(line)
        yield line


CSV = InputFormat(title="a table", chunks=partial(_chunks, "csv"), suffixes=(".csv",), is_likely=_is_likely)
TSV = InputFormat(title="a table", chunks=partial(_chunks, "tsv"), suffixes=(".tsv",))
TSV_UNQUOTED = InputFormat(title="a table", chunks=partial(_chunks, "tsv-unquoted"))
