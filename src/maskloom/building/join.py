"""Joining fragments into shards, in the order of the input."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from maskloom.building.account import DUPLICATE, BuildAccount
from maskloom.building.fragments import BuildFolder
from maskloom.building.kept_fields import Kinds, settle_kinds
from maskloom.building.shard_writer import DocumentRun, Entry, ShardWriter
from maskloom.corpus.manifest import SHARDS
from maskloom.corpus.shard import Shard, token_dtype
from maskloom.storage.files import checksum, remove
from maskloom.text.reading import BadRecord, skip_or_fail


class Join:
    """Writes the shards that follow `earlier`, and meanwhile adds up the account."""

    def __init__(self, work: BuildFolder, names: list[str], earlier: Sequence[Shard], dedupe: bool) -> None:
        self.work, self.names, self.earlier, self.dedupe = work, names, earlier, dedupe
        self.account = BuildAccount()
        self.skipped = bytearray()
        """A line of JSON for each bad record."""

    def write(self, folder: Path, shard_tokens: int, kinds: Kinds) -> list[Entry]:
        """`kinds` are those of the kept fields so far."""
        if kinds:
            kinds = settle_kinds(kinds, (self.work.read(name)[1].first_seen for name in self.names))
        recipe = self.names, [Path(shard.name).name for shard in self.earlier], self.dedupe, shard_tokens
        journal = self.work.folder / f"{checksum(msgspec.json.encode(recipe))}.journal"
        for left_by_a_kill in filter(Path.is_dir, self.work.folder.glob("*.tmp")):
            remove(left_by_a_kill)
        entries = _finished_shards(journal, folder)
        journal.write_bytes(b"".join(msgspec.json.encode(entry) + b"\n" for entry in entries))
        runs = _after(self._runs(), sum(entry["documents"] for entry in entries))
        dtype = token_dtype(self.work.description["vocab_size"])
        run = next(runs, None)
        while run is not None:
            with ShardWriter(folder, self.work.folder, dtype, kinds, bool(self.work.words)) as writer:
                while run is not None and (room := shard_tokens - writer.counts["tokens"]) > 0:
                    count = len(run.hashes)
                    end = count if len(run.tokens) <= room else int(np.searchsorted(run.starts, room))
                    writer.add(run.cut(0, end))
                    run = run.cut(end, count) if end < count else next(runs, None)
                entries.append(writer.finish(len(self.earlier) + len(entries)))
            with open(journal, "ab") as file:
                file.write(msgspec.json.encode(entries[-1]) + b"\n")
        return entries

    def _runs(self) -> Iterator[DocumentRun]:
        firsts = self._first_occurrences() if self.dedupe else None
        seen = 0
        for name in self.names:
            run, fragment = self.work.read(name)
            self.account.add(fragment.account)
            for skip in fragment.skips:
                # The fragment may be from an earlier run that was told to skip.
                skip_or_fail(BadRecord(skip.reason, skip.message), skip.file, skip.line, self.work.reading)
                self.skipped += msgspec.json.encode(skip._asdict()) + b"\n"
            if firsts is not None:
                keep = firsts[seen : seen + len(run.hashes)]
                seen += len(keep)
                run, dropped = run.select(keep), int((~keep).sum())
                self.account.add(BuildAccount(kept=-dropped, skipped={DUPLICATE: dropped}))
            yield run

    def _first_occurrences(self) -> np.ndarray:
        """bool, for each new document: no earlier one has its hash and its length."""
        hashes, lengths = [], []
        for shard in self.earlier:
            hashes.append(shard.read("hashes", 0, shard.num_documents))
            lengths.append(shard.lengths(0, shard.num_documents).astype(np.uint32))
        for name in self.names:
            run, _ = self.work.read(name)
            hashes.append(run.hashes.copy())
            lengths.append(np.diff(run.starts).astype(np.uint32))
        if not hashes:
            return np.zeros(0, bool)
        keys = np.concatenate(lengths), np.concatenate(hashes)
        del hashes, lengths
        order = np.lexsort(keys)  # stable, so the first of equals is the earliest
        firsts = np.zeros(len(order), bool)
        firsts[order[:1]] = True
        for key in keys:
            ordered = key[order]
            firsts[order[1:][ordered[1:] != ordered[:-1]]] = True
        return firsts[sum(shard.num_documents for shard in self.earlier) :]


def _finished_shards(journal: Path, folder: Path) -> list[Entry]:
    entries = []
    with suppress(OSError, msgspec.DecodeError):  # a kill can tear the last line
        for line in journal.read_bytes().splitlines():
            entry = msgspec.json.decode(line)
            if not all((folder / SHARDS / entry["name"] / name).exists() for name in entry["files"]):
                break
            entries.append(entry)
    return entries


def _after(runs: Iterable[DocumentRun], documents: int) -> Iterator[DocumentRun]:
    """What is left after so many documents, without empty runs."""
    for run in runs:
        count = len(run.hashes)
        if documents < count:
            yield run.cut(documents, count)
        documents = max(0, documents - count)
