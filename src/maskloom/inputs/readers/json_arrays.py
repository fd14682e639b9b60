"""A JSON array, objects that span lines, or an array under a key, read one record at a time.

The standard library decodes each record. ijson would do the walking too, but it refuses the NaN that Python writes, and
turns half a surrogate pair into "?".
"""

import io
import json
import re
from collections.abc import Iterator
from typing import IO, Any

from maskloom.errors import InputError
from maskloom.inputs.fields import check_depth, content_and_id, kept_values, matching, records_in, refuse_container
from maskloom.inputs.input_chunks import Excerpt, Packer
from maskloom.inputs.reading import BadRecord, Reading, line_too_long, lone_surrogate, too_deep, undecodable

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
        """Skip whitespace and commas, and return the next character without consuming it. Empty at the end."""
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
            if isinstance(value, int | float) and end > len(self._window) - 3 and self._extend():
                continue  # the window may have ended inside this number, even just after its "e+"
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
    """Records get numbers instead of line numbers in a file of `one_line`, and where they are nested under a key."""
    scanner, packer = _Scanner(stream, file, reading), Packer(file, reading, size, numbered=one_line)
    number = 0
    for line, value, alone in _values(scanner, reading):
        try:
            check_depth(value, reading)
        except BadRecord as bad:
            number += 1
            packer.reject(number if packer.numbered else line, bad)
            if packer.full:
                yield packer.take()
            continue
        for record in records_in(value, reading.text_field):
            number += 1
            packer.numbered |= record is not value and record != value
            place = number if packer.numbered else line
            try:
                packer.add(place, *content_and_id(record, reading), kept_values(record, reading))
            except BadRecord as bad:
                packer.reject(place, refuse_container(value, bad, reading) if alone and number == 1 else bad)
            except UnicodeEncodeError as error:
                stray_byte = "\udc80" <= error.object[error.start] <= "\udcff"
                packer.reject(place, undecodable(reading) if stray_byte else lone_surrogate())
            if packer.full:
                yield packer.take()
    yield packer.take()


def _values(scanner: _Scanner, reading: Reading) -> Iterator[tuple[int, Any, bool]]:
    """Each value with its line, and whether it is the file's only one."""
    if scanner.next_character() == "[":
        yield from ((line, value, False) for line, value in _items(scanner))
    else:
        key, dot, _ = reading.text_field.partition(".")
        # A field from outside the array may come after it.
        fields = (reading.id_field or reading.text_field, *reading.keep)
        by_item = dot and key != "*" and all(field.startswith(f"{key}.") for field in fields)
        first = True
        while (start := scanner.next_character()) not in ("", "]"):
            line = scanner.line
            if start == "{" and by_item and first:
                yield from ((line, value, alone) for value, alone in _object_by_item(scanner, key, reading))
            else:
                yield line, scanner.value(), first and not scanner.next_character()
            first = False
    if scanner.next_character():
        raise scanner.refusal("more follows the last record. A file holds one array, or one object a line.")


def _items(scanner: _Scanner) -> Iterator[tuple[int, Any]]:
    scanner.advance(1)
    while (start := scanner.next_character()) != "]":
        if not start:
            raise scanner.refusal("the array is never closed, so the file was cut short. Copy or write it again.")
        yield scanner.line, scanner.value()
    scanner.advance(1)


def _object_by_item(scanner: _Scanner, key: str, reading: Reading) -> Iterator[tuple[Any, bool]]:
    """Yield the object or, if it has an array under `key`, one object per item, so the array may be of any size."""
    scanner.advance(1)
    others: dict[str, Any] = {}
    has_array = False
    while (start := scanner.next_character()) != "}":
        name = scanner.value() if start == '"' else None
        if name is None or scanner.next_character() != ":":
            raise scanner.refusal("this is not JSON (the object is broken or cut short). Repair it.")
        scanner.advance(1)
        if scanner.next_character() == "[" and matching([name], key) and reading.text_field not in others:
            has_array = True
            yield from (({name: [item]}, False) for _, item in _items(scanner))
        else:
            others[name] = scanner.value()
    scanner.advance(1)
    if not has_array:
        yield others, not scanner.next_character()
