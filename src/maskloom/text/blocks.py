"""Stretches of an input that can be parsed on their own, in any process."""

from collections.abc import Iterable, Iterator
from dataclasses import dataclass, field
from typing import Any

import msgspec

from maskloom.text.faults import BadRecord, Skip, document_too_long, lone_surrogate, skip_or_fail
from maskloom.text.fields import Id, text_and_id
from maskloom.text.reading import Reading

RECORD_BYTES = 32
"""What a record counts for beside its text, so that a block of empty texts ends too."""


@dataclass
class Block:
    file: str | None
    layout: str
    """How `data` is parsed: "jsonl", "wikiextractor", "file", "line", "paragraph", or "records" for `Packed`."""
    first_line: int
    data: bytes
    skips: list[Skip] = field(default_factory=list)
    """Bad records met while cutting."""
    notes: list[str] = field(default_factory=list)
    """What was assumed about the file, for the account."""
    progress: int = 0
    """The bytes of input, as stored, that this block stands for."""


Packed = tuple[list[int], list[bytes], list[Id]]
"""Lines, texts in UTF-8 and ids."""


class Packer:
    """Gathers the records of formats that can't be cut without parsing them."""

    def __init__(self, file: str | None, reading: Reading, size: int, *, numbered: bool = False) -> None:
        self.file, self.reading, self.size, self.numbered = file, reading, size, numbered
        self._start()

    def _start(self) -> None:
        self._packed: Packed = [], [], []
        self._skips: list[Skip] = []
        self._room = self.size

    @property
    def full(self) -> bool:
        return self._room <= 0

    def add(self, line: int, text: bytes, identity: Id) -> None:
        if len(text) > self.reading.max_document_bytes:
            raise document_too_long(self.reading)
        lines, texts, ids = self._packed
        lines.append(line)
        texts.append(text)
        ids.append(identity)
        self._room -= len(text) + RECORD_BYTES

    def reject(self, line: int, bad: BadRecord) -> None:
        self._skips.append(skip_or_fail(bad, self.file, line, self.reading, self.numbered))
        self._room -= len(bad.message)

    def take(self) -> Block:
        block = Block(self.file, "records", 0, msgspec.msgpack.encode(self._packed), self._skips)
        self._start()
        return block


def record_blocks(records: Iterable[Any], file: str | None, reading: Reading, size: int) -> Iterator[Block]:
    """Blocks from strings and mappings."""
    packer = Packer(file, reading, size, numbered=True)
    for number, record in enumerate(records, 1):
        try:
            text, identity = text_and_id(record, reading)
            packer.add(number, text.encode(), identity)
        except BadRecord as bad:
            packer.reject(number, bad)
        except UnicodeEncodeError:
            packer.reject(number, lone_surrogate())
        if packer.full:
            yield packer.take()
    yield packer.take()
