"""A JSON array, objects that span lines, or an array under a key, read one record at a time.

The standard library decodes each record. ijson would do the walking too, but it refuses the NaN that Python writes, and
turns half a surrogate pair into "?".
"""

import io
import json
import re
from collections.abc import Iterator

from maskloom.errors import InputError
from maskloom.inputs.fields import Row, check_depth, matching, records_in, refuse_container, row_of
from maskloom.inputs.input_chunks import Gatherer, InputChunk
from maskloom.inputs.readers.input_format import FileStart, InputFormat, OpenFile
from maskloom.inputs.readers.json_lines import OBJECT, first_lines, is_json, is_object, may_be_json
from maskloom.inputs.reading import BadRecord, Reading, Value, line_too_long, too_deep, undecodable

_ARRAY = re.compile(r'\[\s*(?=\{\s*"|")')
_BETWEEN = re.compile(r"[ \t\r\n,]*")
_decode = json.JSONDecoder(strict=False).raw_decode


def _is_sure(start: FileStart) -> bool:
    is_array = start.head.startswith("[") and (is_json(start) or _starts_array(start.head, start.is_whole))
    return is_array or (is_json(start) and _is_not_by_line(start))


def _is_likely(start: FileStart) -> bool:
    return start.reading.says_text and may_be_json(start) and _is_not_by_line(start)


def _is_not_by_line(start: FileStart) -> bool:
    lines = first_lines(start.head)
    if start.head.startswith("{") and len(lines) > 1 and not any(map(is_object, lines)):
        return not lines[1].startswith("{")
    # One line that holds all the records is read a record at a time.
    key, dot, _ = start.reading.text_field.partition(".")
    under_key = dot and re.search(rf'"{re.escape(key)}"\s*:\s*\[', start.head)
    return bool(under_key) and len(lines) == 1 and start.named != "jsonl"


def _starts_array(head: str, whole: bool) -> bool:
    start = _ARRAY.match(head)
    if not start:
        return False
    if OBJECT.match(head, start.end()):
        return True
    try:
        json.loads(head)
    except json.JSONDecodeError as error:
        return not whole and (error.msg.startswith("Unterminated") or error.pos > len(head) - 8)
    except (ValueError, RecursionError):
        return False
    return True


class _Scanner:
    """A window on the text. Broken syntax is never skipped, because nothing marks where the next record starts."""

    def __init__(self, file: OpenFile) -> None:
        self._text = io.TextIOWrapper(io.BufferedReader(file.stream), "utf-8", "surrogateescape")
        self._file, self._reading = file.name, file.reading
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

    def value(self) -> Value:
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


def _chunks(file: OpenFile) -> Iterator[InputChunk]:
    """Records get numbers instead of line numbers in a file of one line, and where they are nested under a key."""
    gatherer = Gatherer(file.name, file.reading, numbered=b"\n" not in file.stream.head.strip())
    return gatherer.chunks(_records(file, gatherer), _row, file.chunk_bytes)


def _records(file: OpenFile, gatherer: Gatherer) -> Iterator[tuple[int, tuple[Value, Value] | BadRecord]]:
    """The first record of a file's only value comes with that value, which may hold many."""
    number = 0
    for line, value, alone in _values(_Scanner(file), file.reading):
        try:
            check_depth(value, file.reading)
        except BadRecord as bad:
            number += 1
            yield number if gatherer.numbered else line, bad
            continue
        for record in records_in(value, file.reading.text_field):
            number += 1
            gatherer.numbered |= record is not value and record != value
            only_value = value if alone and number == 1 else None
            yield number if gatherer.numbered else line, (record, only_value)


def _row(found: tuple[Value, Value], reading: Reading) -> Row:
    record, only_value = found
    try:
        return row_of(record, reading)
    except BadRecord as bad:
        raise refuse_container(only_value, bad, reading) from None
    except UnicodeEncodeError as error:
        is_stray_byte = "\udc80" <= error.object[error.start] <= "\udcff"
        raise (undecodable(reading) if is_stray_byte else error) from None


def _values(scanner: _Scanner, reading: Reading) -> Iterator[tuple[int, Value, bool]]:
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


def _items(scanner: _Scanner) -> Iterator[tuple[int, Value]]:
    scanner.advance(1)
    while (start := scanner.next_character()) != "]":
        if not start:
            raise scanner.refusal("the array is never closed, so the file was cut short. Copy or write it again.")
        yield scanner.line, scanner.value()
    scanner.advance(1)


def _object_by_item(scanner: _Scanner, key: str, reading: Reading) -> Iterator[tuple[Value, bool]]:
    """Yield the object or, if it has an array under `key`, one object per item, so the array may be of any size."""
    scanner.advance(1)
    others: dict[str, Value] = {}
    has_array = False
    while (start := scanner.next_character()) != "}":
        name = scanner.value() if start == '"' else None
        if not isinstance(name, str) or scanner.next_character() != ":":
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


JSON_ARRAYS = InputFormat(
    title="JSON", chunks=_chunks, has_tokens_field=True, is_sure=_is_sure, suffixes=(".json",), is_likely=_is_likely
)
