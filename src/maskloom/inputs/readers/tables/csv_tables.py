"""CSV and TSV, as programs and spreadsheets write them."""

import csv
import io
from collections.abc import Iterator
from itertools import islice
from typing import IO

from maskloom.errors import InputError
from maskloom.inputs.fields import Kept, matching, plain_id
from maskloom.inputs.input_chunks import Excerpt, Packer
from maskloom.inputs.readers.tables.stray_quotes import StrayQuotes
from maskloom.inputs.readers.tables.table_headers import Header, column_of, dialect_of, header_of
from maskloom.inputs.reading import (
    ONE_FORMAT,
    BadRecord,
    Reading,
    document_too_long,
    line_too_long,
    undecodable,
)


def _bounded_lines(stream: IO[bytes], file: str, reading: Reading, given: list[str]) -> Iterator[str]:
    """Each line is also added to `given`."""
    text, number = io.TextIOWrapper(stream, "utf-8", "surrogateescape", newline=None), 0
    while line := text.readline(reading.max_line_bytes + 1):
        number += 1
        if len(line) > reading.max_line_bytes and not line.endswith("\n"):
            raise InputError(f"{file}:{number}: {line_too_long(reading).message}")
        given.append(line)
        yield line


def table_excerpts(
    stream: IO[bytes], head: str, file: str, kind: str, reading: Reading, size: int
) -> Iterator[Excerpt]:
    if not head.strip():
        return
    # This limit is global to the process, so never lower it.
    csv.field_size_limit(max(csv.field_size_limit(), reading.max_document_bytes + 1))
    header = header_of(head, file, kind, reading)
    where = f"{file}:{header.lines_above + 1}"
    text_column = column_of(header.names, reading.text_field, "--text-field", where)
    id_column = None if reading.id_field is None else column_of(header.names, reading.id_field, "--id-field", where)
    kept_columns = [
        column_of(header.names, field, "--keep", where) if matching(header.names, field) else None
        for field in reading.keep
    ]
    width = max(place for place, name in enumerate(header.names, 1) if name.strip())

    row_lines: list[str] = []
    lines = _bounded_lines(stream, file, reading, row_lines)
    quotes = StrayQuotes(file, header)
    titles = list(islice(lines, header.lines_above))
    header_line = head.split("\n", header.lines_above)[-1].partition("\n")[0] if header.is_data else next(lines)
    rows = csv.reader(lines, strict=True, **dialect_of(header.delimiter, header_line, kind))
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


def _broken(error: csv.Error, where: str, header: Header, reading: Reading) -> InputError:
    """The error for bad quoting. It can't be skipped: after a stray quote, there is no telling where rows start."""
    if "field limit" in str(error):
        return InputError(f"{where}: {document_too_long(reading).message} A stray quote has this effect too.")
    remedy = f"If quotes in this file are just text, use --format tsv-unquoted. {ONE_FORMAT}"
    return InputError(
        f"{where}: the quotes of this row do not pair up ({error}). "
        + (remedy if header.delimiter == "\t" else 'Inside a quoted cell, a quote is written "".')
    )
