"""Quotes in a table that are part of its text."""

import re
from itertools import pairwise
from typing import NoReturn

from maskloom.errors import InputError
from maskloom.inputs.readers.tables.table_headers import BETWEEN_CELLS, Header
from maskloom.inputs.reading import ONE_FORMAT

_ROW_NUMBER = re.compile(r"[0-9]{1,20}")
_THOUSANDS = re.compile(r"[0-9]+,[0-9]{3} ")
_LABEL = re.compile(r"^[\w.-]+[,;|]|[,;|][\w.-]+$", re.ASCII)


class StrayQuotes:
    """Refuses a table whose quotes seem to be part of the text, and would join its rows or be removed."""

    def __init__(self, file: str, header: Header) -> None:
        self.file, self.header = file, header
        self.quoted = self.bare = 0
        """The first line where a cell lost its quotes, and the first where one kept them."""
        self.escapes = False
        """Whether a quote was doubled, as only a program that quotes cells does."""

    def see(self, line: int, lines: list[str], row: list[str]) -> None:
        if len(lines) > 1:
            self.escapes = self.escapes or '"' in "".join(row)
            if self.escapes and not self.bare and not self._may_be_a_row(lines[1]):  # spares nearly every long cell
                return
            joined = [each for each in lines if each.strip()]
            by_chance = len(joined) <= 2 and self.escapes and not self.bare
            if len(joined) > 1 and not by_chance and self._are_rows(joined):
                self._refuse(line, f"quotes join {len(lines):,} lines into one cell, though they look like rows.")
        elif self.header.delimiter == "\t" and not self.escapes and '"' in lines[0]:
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

    def _may_be_a_row(self, line: str) -> bool:
        return "\t" in line if self.header.delimiter == "\t" else line[0].isdecimal()

    def _are_rows(self, lines: list[str]) -> bool:
        delimiter, width = self.header.delimiter, len(self.header.names)
        if width == 1:
            return bool(self.bare)
        if len(BETWEEN_CELLS[delimiter].findall(lines[0])) < width - 1:
            return False
        rows = [line for line in lines[1:] if len(BETWEEN_CELLS[delimiter].findall(line)) == width - 1]
        if delimiter == "\t":
            return len(rows) * 2 >= len(lines) and not all(row.startswith("\t") for row in rows)  # as in code
        # Any line of prose may have a comma. So the lines' numbers must count up, or many must have a label.
        firsts = [line.partition(delimiter)[0] for line in lines]
        numbered = all(map(_ROW_NUMBER.fullmatch, firsts)) and not _THOUSANDS.match(lines[-1])
        if numbered and all(int(a) + 1 == int(b) for a, b in pairwise(firsts)):
            return True
        labelled = sum(bool(_LABEL.search(row)) for row in rows)
        return labelled > max(2, 0.8 * (len(lines) - 1)) and not self.escapes

    def _refuse(self, line: int, cause: str) -> NoReturn:
        remedy = "use --format tsv-unquoted; if not, --format tsv"
        if self.header.delimiter != "\t":
            remedy = 'put quotes around each such cell and write "" inside it; if not, use --format csv'
        raise InputError(f"{self.file}:{line}: {cause} If quotes in this file are just text, {remedy}. {ONE_FORMAT}")
