"""Dividing the inputs into batches, in a way that depends on nothing but the inputs."""

from collections.abc import Iterable, Iterator
from contextlib import suppress
from functools import cached_property
from itertools import chain
from pathlib import Path
from typing import NamedTuple

from maskloom.corpus.manifest import checksum
from maskloom.errors import InputError
from maskloom.files import atomic_path, cache_folder
from maskloom.text.blocks import Block
from maskloom.text.paths import local_source
from maskloom.text.reading import Reading
from maskloom.text.sources import Source

BATCH_BYTES = 1 << 21
_LARGE_INPUT = 1 << 34
"""Beyond this, batches are four times as large, since each leaves a file."""
_FILE_COST = 1 << 10


class Batch(NamedTuple):
    """One call to the tokenizer, and one piece on disk."""

    name: str
    """A hash of the content, a dash, and a hash of where it came from."""
    blocks: list[Block]

    @property
    def size(self) -> int:
        return sum(len(block.data) for block in self.blocks)

    @property
    def progress(self) -> int:
        return sum(block.progress for block in self.blocks)


def _batch(blocks: list[Block]) -> Batch:
    content = [(block.layout, checksum(block.data), [skip.line for skip in block.skips]) for block in blocks]
    places = [(block.file, block.first_line, block.notes) for block in blocks]
    return Batch(f"{checksum(ascii(content).encode())}-{checksum(ascii(places).encode())[:16]}", blocks)


class Group:
    """One large source, or a run of small ones."""

    def __init__(self, sources: list[Source], reading: Reading, batch_bytes: int) -> None:
        self.sources, self.reading, self.batch_bytes = sources, reading, batch_bytes
        self.size = sum(source.size or 0 for source in sources)
        facts = [(source.name, source.location, source.stamp) for source in sources]
        stamped = all(source.stamp for source in sources)
        self.stamp = checksum(ascii((facts, batch_bytes)).encode()) if stamped else None
        """Without one, only this process can read the group, and perhaps only once."""
        self._begun: Iterator[Batch] | None = None

    def batches(self) -> Iterator[Batch]:
        begun, self._begun = self._begun, None
        return begun or self._cut()

    def preview(self, size: int) -> list[Batch]:
        """The first batches, of about `size` bytes in all. `batches` will give them again."""
        batches, held = self.batches(), []
        for batch in batches:
            held.append(batch)
            if (size := size - batch.size) <= 0:
                break
        self._begun = None if self.stamp else chain(held, batches)
        return held

    def _cut(self) -> Iterator[Batch]:
        held: list[Block] = []
        size = 0
        for source in self.sources:
            for block in source.blocks(self.reading, self.batch_bytes):
                held.append(block)
                size += len(block.data) + _FILE_COST + 200 * len(block.skips)
                if size >= self.batch_bytes // 2 and (len(self.sources) == 1 or size >= self.batch_bytes):
                    yield _batch(held)
                    held, size = [], 0
        if held:
            yield _batch(held)


class Plan:
    def __init__(self, sources: list[Source], reading: Reading) -> None:
        self.sources, self.reading = sources, reading
        sizes = [source.size for source in sources if source.size is not None]
        self.size = sum(sizes) if len(sizes) == len(sources) else None
        self.batch_bytes = BATCH_BYTES * (4 if sum(sizes) > _LARGE_INPUT else 1)
        self.groups = [Group(run, reading, self.batch_bytes) for run in _runs(sources, self.batch_bytes)]
        stamps = [group.stamp for group in self.groups]
        self.stamp = checksum(ascii((stamps, reading)).encode()) if all(stamps) else None
        self.repeatable = all(source.size is not None or isinstance(source.records, list | tuple) for source in sources)
        """Whether the inputs can be read twice."""

    @cached_property
    def digest(self) -> str:
        """Identifies the content. Costs a reading of the inputs, unless these very files were read before."""
        if memo := self._memo():
            with suppress(OSError, ValueError):
                if len(known := memo.read_text("ascii")) == 32:
                    return known
        return self.remember(batch.name for group in self.groups for batch in group.batches())

    def remember(self, batch_names: Iterable[str]) -> str:
        """The digest, from the names of all batches."""
        digest = checksum("".join(name.partition("-")[0] for name in batch_names).encode())
        self._check_unchanged()
        if memo := self._memo():
            with suppress(OSError), atomic_path(memo) as temporary:
                temporary.write_text(digest)
        return digest

    def _memo(self) -> Path | None:
        # Outside the corpus, whose bytes must not depend on when files were touched.
        folder = cache_folder("inputs") if self.stamp else None
        return folder and folder / str(self.stamp)

    def _check_unchanged(self) -> None:
        for source in self.sources:
            is_local = source.stamp and "://" not in str(source.location)
            if is_local and local_source(str(source.location)).stamp != source.stamp:
                raise InputError(f"{source.name}: changed while it was being read. Rerun the build once it is whole.")


def _runs(sources: list[Source], batch_bytes: int) -> Iterator[list[Source]]:
    run: list[Source] = []
    total = 0
    for source in sources:
        size = batch_bytes if source.size is None else source.size + _FILE_COST
        if run and total + size > batch_bytes:
            yield run
            run, total = [], 0
        run.append(source)
        total += size
    yield run
