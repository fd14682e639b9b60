"""A JSON array, or objects that span lines, read one record at a time."""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from maskloom.errors import InputError
from maskloom.text.excerpts import Excerpt, Packer
from maskloom.text.fields import check_depth, text_and_id
from maskloom.text.reading import BadRecord, Reading, line_too_long, lone_surrogate, too_deep, undecodable

_BETWEEN = re.compile(r"[ \t\r\n,]*")
_decode = json.JSONDecoder(strict=False).raw_decode


class _Scanner:
    """A window on the text. Broken syntax is never skipped, because nothing marks where the next record starts."""

    def __init__(self, stream: IO[bytes], file: str, reading: Reading) -> None:
        self._text = io.TextIOWrapper(stream, "utf-8", "surrogateescape")
        self._file, self._reading = file, reading
        self._window, self._at = "", 0
        self.line = 1

    def next_character(self) -> str:
        """The first that is not between records, unconsumed; none at the end."""
        while True:
            self.advance(_BETWEEN.match(self._window, self._at).end() - self._at)  # type: ignore[union-attr]
            if self._at < len(self._window) or not self._extend():
                return self._window[self._at : self._at + 1]

    def advance(self, count: int) -> None:
        self.line += self._window.count("\n", self._at, self._at + count)
        self._at += count

    def value(self) -> Any:
        while True:
            try:
                value, end = _decode(self._window, self._at)
            except RecursionError:
                raise self.refusal(too_deep(self._reading).message) from None
            except json.JSONDecodeError as error:
                cut_off = error.msg.startswith("Unterminated") or error.pos > len(self._window) - 16
                self._check_length(len(self._window) if cut_off else error.pos)
                if cut_off and self._extend():
                    continue
                self.advance(error.pos - self._at)
                raise self.refusal(f"this is not JSON ({error.msg}). Repair it, or name its real --format.") from None
            except ValueError as error:
                raise self.refusal(f"this is not JSON that can be read ({error}). Repair it.") from None
            self._check_length(end)
            self.advance(end - self._at)
            return value

    def refusal(self, message: str) -> InputError:
        return InputError(f"{self._file}:{self.line}: {message}")

    def _check_length(self, end: int) -> None:
        if end - self._at > self._reading.max_line_bytes:
            raise self.refusal(line_too_long(self._reading).message)

    def _extend(self) -> bool:
        more = self._text.read(max(1 << 20, len(self._window) - self._at))
        if more:
            self._window, self._at = self._window[self._at :] + more, 0
        return bool(more)


def json_excerpts(stream: IO[bytes], file: str, reading: Reading, size: int, one_line: bool) -> Iterator[Excerpt]:
    """Where the file is `one_line`, records are numbered instead."""
    scanner, packer = _Scanner(stream, file, reading), Packer(file, reading, size, numbered=one_line)
    in_array = scanner.next_character() == "["
    scanner.advance(in_array)
    number = 0
    while scanner.next_character() not in ("", "]"):
        number += 1
        line = number if one_line else scanner.line
        try:
            check_depth(record := scanner.value(), reading)
            text, identity = text_and_id(record, reading)
            packer.add(line, text.encode(), identity)
        except BadRecord as bad:
            packer.reject(line, bad)
        except UnicodeEncodeError as error:
            stray_byte = "\udc80" <= error.object[error.start] <= "\udcff"
            packer.reject(line, undecodable(reading) if stray_byte else lone_surrogate())
        if packer.full:
            yield packer.take()
    if in_array and not scanner.next_character():
        raise scanner.refusal("the array is never closed, so the file was cut short. Copy or write it again.")
    scanner.advance(in_array)
    if scanner.next_character():
        raise scanner.refusal("more follows the last record. A file holds one array, or one object a line.")
    yield packer.take()
