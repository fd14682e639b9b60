"""What the first rows of a file say about its columns, whatever they are called."""

import csv
import io
import re
from collections import Counter
from itertools import islice

DELIMITERS = {"csv": ",\t;|", "tsv": "\t,;|", "tsv-unquoted": "\t"}
_ROWS_SEEN = 200
_NAME = re.compile(r"(\w[\w .-]{0,40})?(?<!\.)")
_NUMBER = re.compile(r"\s*[-+]?\d+([.,]\d+)?\s*")
_USUAL_NAMES = ("text", "body", "content", "sentence", "title", "description", "review", "abstract", "message")


class Shape:
    """The start of a file, cut at one delimiter."""

    def __init__(self, head: str, delimiter: str) -> None:
        lines = io.StringIO(head.replace("\0", "").strip("\r\n"), newline=None)  # Python 3.10's csv refuses NUL
        rows = list(islice(csv.reader(lines, delimiter=delimiter), _ROWS_SEEN))
        widths = Counter(len(row) for row in rows[:-1] or rows if row)  # the head may end inside a row
        self.delimiter = delimiter
        self.width = max(widths, key=lambda width: (widths[width], width), default=0)
        self.rows = [row for row in rows if len(row) == self.width]
        """Those of the commonest width."""
        self.regular = self.width > 1 and widths[self.width] >= 0.95 * (len(rows) - 1)
        columns = enumerate(zip(*self.rows[1:], strict=True))
        self.numeric = [column for column, cells in columns if all(map(_NUMBER.fullmatch, cells))]
        """The columns that hold only numbers below the first row."""
        spaced = sum({cell[0] for cell in row[1:] if cell} == {" "} for row in self.rows)
        self.like_prose = delimiter != "\t" and spaced * 2 > len(self.rows) and 0 not in self.numeric
        """Writers put a space after a comma, and programs don't."""

    @property
    def text_column(self) -> int:
        """The number, from 1, of the column that holds the most."""
        return 1 + max(range(self.width), key=lambda column: sum(len(row[column]) for row in self.rows), default=0)

    @property
    def starts_with_names(self) -> bool:
        """Whether the first row could be a header."""
        return self._is_short() and not any(_NUMBER.fullmatch(self.rows[0][column]) for column in self.numeric)

    def _is_short(self) -> bool:
        return bool(self.rows) and all(_NAME.fullmatch(cell.strip()) for cell in self.rows[0])

    def has_header(self, number: int) -> bool:
        """Whether the first row is plainly a header, if the text is in the column of this `number`."""
        if not self._is_short():
            return False
        names = [cell.strip().casefold() for cell in self.rows[0]]
        if list(filter(None, names)) in ([str(n) for n in range(self.width - index)] for index in (0, 1)):
            return self.width > 1  # as pandas names columns, with or without its index
        name = names[min(number, self.width) - 1]
        return (name in _USUAL_NAMES and not names[0].isdecimal()) or (self.names_numbers and " " not in name)

    @property
    def names_numbers(self) -> bool:
        """Whether a word stands above a column of numbers."""
        return any(self.rows[0][column].strip().isidentifier() for column in self.numeric)

    def starts_with_data(self, word: str) -> bool:
        """Whether the first row, though it holds `word`, is like those below: numbers over numbers, `word` again."""
        again = any(word in row for row in self.rows[1:])
        return again and bool(self.numeric) and all(_NUMBER.fullmatch(self.rows[0][at]) for at in self.numeric)


def likeliest_shape(head: str, kind: str) -> Shape:
    """By the delimiter that gives rows of one width, or else by the one that `kind` names."""
    shapes = [Shape(head.replace('"', "'") if kind == "tsv-unquoted" else head, mark) for mark in DELIMITERS[kind]]
    tables = [shape for shape in shapes if shape.width > 1 and not shape.like_prose]
    return max(tables, key=lambda shape: (shape.regular, shape.delimiter == "\t", shape.width), default=shapes[0])
