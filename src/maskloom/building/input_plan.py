"""Dividing the inputs into batches, in a way that depends on nothing but the inputs."""

from collections.abc import Callable, Iterable, Iterator
from functools import cached_property
from itertools import chain
from typing import NamedTuple, TypeVar

from maskloom.errors import InputError
from maskloom.inputs.input_chunks import InputChunk
from maskloom.inputs.one_input import Input
from maskloom.inputs.reading import Reading
from maskloom.storage import cache
from maskloom.storage.files import checksum
from maskloom.storage.walking import local_file

BATCH_BYTES = 1 << 21
_LARGE_INPUT = 1 << 34
"""Beyond this, batches are four times as large, since each leaves a file."""
_FILE_COST = 1 << 10
T = TypeVar("T")


class TextBatch(NamedTuple):
    """One call to the tokenizer, and one fragment on disk."""

    name: str
    """A hash of the content, a dash, and a hash of where it came from."""
    chunks: list[InputChunk]

    @property
    def size(self) -> int:
        return sum(len(chunk.data) for chunk in self.chunks)

    @property
    def progress(self) -> int:
        return sum(chunk.progress for chunk in self.chunks)


def _batch(chunks: list[InputChunk]) -> TextBatch:
    content = [(chunk.layout, checksum(chunk.data), [skip.line for skip in chunk.skips]) for chunk in chunks]
    places = [(chunk.file, chunk.first_line, chunk.notes, *chunk.doubts, *chunk.left_out) for chunk in chunks]
    return TextBatch(f"{checksum(ascii(content).encode())}-{checksum(ascii(places).encode())[:16]}", chunks)


class InputGroup:
    """One large input, or several small ones."""

    def __init__(self, inputs: list[Input], reading: Reading, batch_bytes: int) -> None:
        self.inputs, self.reading, self.batch_bytes = inputs, reading, batch_bytes
        self.size = sum(each.size or 0 for each in inputs)
        facts = [(each.name, each.location, each.stamp, each.rules, each.members, each.read_before) for each in inputs]
        stamped = all(each.stamp for each in inputs)
        self.stamp = checksum(ascii((facts, batch_bytes)).encode()) if stamped else None
        """Identifies the files and their versions. If None, only this process can read the group, perhaps only once."""
        self._begun: Iterator[TextBatch] | None = None

    def batches(self) -> Iterator[TextBatch]:
        begun, self._begun = self._begun, None
        return begun or self._cut()

    def preview(self, size: int) -> list[TextBatch]:
        """The first batches, of about `size` bytes in all. `batches` will give them again."""
        batches = self.batches()
        held = take(batches, size, lambda batch: batch.size)
        self._begun = None if self.stamp else chain(held, batches)
        return held

    def _cut(self) -> Iterator[TextBatch]:
        held: list[InputChunk] = []
        size = 0
        for each in self.inputs:
            for chunk in each.chunks(self.reading, self.batch_bytes):
                held.append(chunk)
                size += len(chunk.data) + _FILE_COST + 200 * len(chunk.skips)
                if size >= self.batch_bytes // 2 and (len(self.inputs) == 1 or size >= self.batch_bytes):
                    yield _batch(held)
                    held, size = [], 0
        if held:
            yield _batch(held)


class InputPlan:
    def __init__(self, inputs: list[Input], reading: Reading) -> None:
        self.inputs, self.reading = inputs, reading
        sizes = [each.size for each in inputs if each.size is not None]
        self.size = sum(sizes) if len(sizes) == len(inputs) else None
        self.batch_bytes = BATCH_BYTES * (4 if sum(sizes) > _LARGE_INPUT else 1)
        self.groups = [InputGroup(group, reading, self.batch_bytes) for group in _grouped(inputs, self.batch_bytes)]
        stamps = [group.stamp for group in self.groups]
        self.stamp = checksum(ascii((stamps, reading)).encode()) if all(stamps) else None
        self.repeatable = all(each.size is not None or isinstance(each.records, list | tuple) for each in inputs)
        """Whether the inputs can be read twice."""

    @cached_property
    def digest(self) -> str:
        """Identifies the content. Costs a reading of the inputs, unless these very files were read before."""
        known = self.stamp and cache.load("inputs", self.stamp)
        if known:
            return known.decode()
        return self.remember(batch.name for group in self.groups for batch in group.batches())

    def remember(self, batch_names: Iterable[str]) -> str:
        """The digest, from the names of all batches. A file that has changed since it was found is an error."""
        digest = checksum("".join(name.partition("-")[0] for name in batch_names).encode())
        for each in self.inputs:
            is_local = each.stamp and "://" not in str(each.location)
            if is_local and local_file(str(each.location)).stamp != each.stamp:
                raise InputError(f"{each.name}: changed while it was being read. Rerun the build once it is whole.")
        if self.stamp:  # kept outside the corpus, whose bytes must not depend on when files were touched
            cache.store("inputs", self.stamp, digest.encode())
        return digest


def take(items: Iterator[T], size: int, size_of: Callable[[T], int]) -> list[T]:
    """The next items, up to the one that fills `size`."""
    taken = []
    for item in items:
        taken.append(item)
        size -= size_of(item)
        if size <= 0:
            break
    return taken


def _grouped(inputs: list[Input], batch_bytes: int) -> Iterator[list[Input]]:
    group: list[Input] = []
    total = 0
    for each in inputs:
        size = batch_bytes if each.size is None else each.size + _FILE_COST
        if group and total + size > batch_bytes:
            yield group
            group, total = [], 0
        group.append(each)
        total += size
    yield group
