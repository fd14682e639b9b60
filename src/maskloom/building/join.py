"""Joining fragments into shards, in the order of the input.

Where each shard starts follows from the fragments' counts, so a shard is a task that any worker can do.
"""

from collections.abc import Iterator, Sequence
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import NamedTuple

import msgspec
import numpy as np

from maskloom.building.account import DUPLICATE, BuildAccount
from maskloom.building.corpus_folder import writing
from maskloom.building.fragments import BuildFolder
from maskloom.building.kept_fields import Kinds, settle_kinds
from maskloom.building.shard_writer import DocumentArrays, Entry, ShardWriter
from maskloom.building.tasks import TaskRunner
from maskloom.corpus.manifest import SHARDS
from maskloom.corpus.shard import Shard, token_dtype
from maskloom.inputs.reading import BadRecord, skip_or_fail
from maskloom.storage.files import checksum, remove, write_file


class Share(NamedTuple):
    """One fragment's part of a shard: documents `first` up to `end`, counted after `dropped` are removed."""

    name: str
    dropped: list[int]
    first: int
    end: int

    def read(self, work: BuildFolder) -> DocumentArrays:
        arrays = work.read(self.name)
        keep = np.zeros(len(arrays.hashes), bool)
        keep[np.delete(np.arange(len(keep)), self.dropped)[self.first : self.end]] = True
        return arrays.select(keep)


class Join:
    """Writes the shards that follow `earlier`, and meanwhile adds up the account."""

    def __init__(self, work: BuildFolder, names: list[str], earlier: Sequence[Shard], dedupe: bool) -> None:
        self.work, self.names, self.earlier, self.dedupe = work, names, earlier, dedupe
        self.summaries = list(map(work.summary, names))
        self.account = BuildAccount()
        self.account.add(*(summary.account for summary in self.summaries))
        self.skipped = bytearray()
        """A line of JSON for each bad record."""

    def write(self, folder: Path, shard_tokens: int, kinds: Kinds, runner: TaskRunner) -> list[Entry]:
        """Write the shards, and return their manifest entries. `kinds` is what is known so far of the kept fields."""
        kinds = kinds and settle_kinds(kinds, (summary.first_seen for summary in self.summaries))
        for skip in (skip for summary in self.summaries for skip in summary.skips):
            # The fragment may be from an earlier attempt that was told to skip.
            skip_or_fail(BadRecord(skip.reason, skip.message), skip.file, skip.line, self.work.reading)
            self.skipped += msgspec.json.encode(skip._asdict()) + b"\n"
        for left_by_a_kill in filter(Path.is_dir, self.work.folder.glob("*.tmp")):
            remove(left_by_a_kill)
        recipe = self.names, [Path(shard.name).name for shard in self.earlier], self.dedupe, shard_tokens
        key, notes, tasks = checksum(msgspec.json.encode(recipe)), [], []
        sizes = [(summary.account.kept, summary.account.tokens) for summary in self.summaries]
        for number, shares in enumerate(self._shards(sizes, shard_tokens), len(self.earlier)):
            note = self.work.folder / f"{key}-{number}.shard"
            notes.append(note)
            if not _is_written(note, folder):
                tasks.append(partial(_write_shard, self.work, shares, folder, number, kinds, note))
        runner.do_all(tasks)
        return [msgspec.json.decode(note.read_bytes()) for note in notes]

    def _shards(self, sizes: list[tuple[int, int]], shard_tokens: int) -> Iterator[list[Share]]:
        """A shard ends with the document that fills it. `sizes` are each fragment's documents and tokens."""
        shares: list[Share] = []
        room = shard_tokens
        for name, (count, tokens), (dropped, lost) in zip(self.names, sizes, self._duplicates(sizes), strict=True):
            whole, tokens = Share(name, dropped, 0, count - len(dropped)), tokens - lost
            first, starts = 0, whole.read(self.work).starts if tokens >= room else np.empty(0)
            while tokens >= room:
                end = int(np.searchsorted(starts, starts[first] + room))
                yield [*shares, whole._replace(first=first, end=end)]
                shares, room, first, tokens = [], shard_tokens, end, int(starts[-1] - starts[end])
            if first < whole.end:
                shares.append(whole._replace(first=first))
                room -= tokens
        if shares:
            yield shares

    def _duplicates(self, sizes: list[tuple[int, int]]) -> Iterator[tuple[list[int], int]]:
        """For each fragment, the documents to drop, and their tokens."""
        if not self.dedupe or not sizes:
            yield from (([], 0) for _ in sizes)
            return
        firsts, lengths = self._first_occurrences()
        self.account.add(BuildAccount(kept=-int((~firsts).sum()), skipped={DUPLICATE: int((~firsts).sum())}))
        start = 0
        for count, _ in sizes:
            dropped = np.flatnonzero(~firsts[start : start + count])
            yield dropped.tolist(), int(lengths[start + dropped].sum())
            start += count

    def _first_occurrences(self) -> tuple[np.ndarray, np.ndarray]:
        """For each new document: whether no earlier one has its hash and its length, and that length."""
        hashes, lengths = [], []
        for shard in self.earlier:
            hashes.append(shard.read("hashes", 0, shard.num_documents))
            lengths.append(shard.lengths(0, shard.num_documents).astype(np.uint32))
        for name in self.names:
            arrays = self.work.read(name)
            hashes.append(arrays.hashes.copy())
            lengths.append(np.diff(arrays.starts).astype(np.uint32))
        keys = np.concatenate(lengths), np.concatenate(hashes)
        del hashes, lengths
        order = np.lexsort(keys)  # stable, so the first of equals is the earliest
        firsts = np.zeros(len(order), bool)
        firsts[order[:1]] = True
        for key in keys:
            ordered = key[order]
            firsts[order[1:][ordered[1:] != ordered[:-1]]] = True
        old = sum(shard.num_documents for shard in self.earlier)
        return firsts[old:], keys[0][old:]


def _write_shard(work: BuildFolder, shares: list[Share], folder: Path, number: int, kinds: Kinds, note: Path) -> None:
    """Write one shard, and its manifest entry to the file `note`, which tells a rerun that the shard is done."""
    dtype = token_dtype(work.description["vocab_size"])
    with writing(folder), ShardWriter(folder, work.folder, dtype, kinds, bool(work.words)) as writer:
        for share in shares:
            writer.add(share.read(work))
        write_file(note, msgspec.json.encode(writer.finish(number)))


def _is_written(note: Path, folder: Path) -> bool:
    with suppress(OSError, msgspec.DecodeError):
        entry = msgspec.json.decode(note.read_bytes())
        return all((folder / SHARDS / entry["name"] / name).exists() for name in entry["files"])
    return False
