"""Joining pieces into shards, in the order of the input."""

from collections.abc import Iterable, Iterator, Sequence
from contextlib import suppress
from pathlib import Path

import msgspec
import numpy as np

from maskloom.corpus.building.account import DUPLICATE, Account
from maskloom.corpus.building.folder import remove
from maskloom.corpus.building.pieces import Workshop
from maskloom.corpus.manifest import SHARDS, checksum
from maskloom.corpus.parts import Part, token_dtype
from maskloom.corpus.shard import Shard
from maskloom.corpus.writer import Entry, ShardWriter
from maskloom.text.faults import BadRecord, skip_or_fail


class Join:
    """Writes the shards that follow `earlier`, and meanwhile adds up the account."""

    def __init__(self, workshop: Workshop, names: list[str], earlier: Sequence[Shard], dedupe: bool) -> None:
        self.workshop, self.names, self.earlier, self.dedupe = workshop, names, earlier, dedupe
        self.account = Account()
        self.skipped = bytearray()
        """A line of JSON for each bad record."""

    def write(self, folder: Path, shard_tokens: int) -> list[Entry]:
        recipe = self.names, [Path(shard.name).name for shard in self.earlier], self.dedupe, shard_tokens
        journal = self.workshop.folder / f"{checksum(msgspec.json.encode(recipe))}.journal"
        for left_by_a_kill in filter(Path.is_dir, self.workshop.folder.glob("*.tmp")):
            remove(left_by_a_kill)
        entries = _finished_shards(journal, folder)
        journal.write_bytes(b"".join(msgspec.json.encode(entry) + b"\n" for entry in entries))
        parts = _after(self._parts(), sum(entry["documents"] for entry in entries))
        dtype = token_dtype(self.workshop.description["vocab_size"])
        part = next(parts, None)
        while part is not None:
            with ShardWriter(folder, self.workshop.folder, dtype) as writer:
                while part is not None and (room := shard_tokens - writer.counts["tokens"]) > 0:
                    count = len(part.hashes)
                    end = count if len(part.tokens) <= room else int(np.searchsorted(part.starts, room))
                    writer.add(part.cut(0, end))
                    part = part.cut(end, count) if end < count else next(parts, None)
                entries.append(writer.finish(len(self.earlier) + len(entries)))
            with open(journal, "ab") as file:
                file.write(msgspec.json.encode(entries[-1]) + b"\n")
        return entries

    def _parts(self) -> Iterator[Part]:
        firsts = self._first_occurrences() if self.dedupe else None
        seen = 0
        for name in self.names:
            part, piece = self.workshop.read(name)
            self.account.add(piece.account)
            for skip in piece.skips:
                # The piece may be from an earlier run that was told to skip.
                skip_or_fail(BadRecord(skip.reason, skip.message), skip.file, skip.line, self.workshop.reading)
                self.skipped += msgspec.json.encode(skip._asdict()) + b"\n"
            if firsts is not None:
                keep = firsts[seen : seen + len(part.hashes)]
                seen += len(keep)
                part, dropped = part.select(keep), int((~keep).sum())
                self.account.add(Account(kept=-dropped, skipped={DUPLICATE: dropped}))
            yield part

    def _first_occurrences(self) -> np.ndarray:
        """bool, for each new document: no earlier one has its hash and its length."""
        hashes, lengths = [], []
        for shard in self.earlier:
            documents, sentences = shard.offsets(0, shard.num_documents)
            hashes.append(shard.hashes)
            lengths.append(np.diff(sentences[documents]).astype(np.uint32))
        for name in self.names:
            part, _ = self.workshop.read(name)
            hashes.append(part.hashes.copy())
            lengths.append(np.diff(part.starts).astype(np.uint32))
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


def _after(parts: Iterable[Part], documents: int) -> Iterator[Part]:
    """What is left after so many documents, without empty parts."""
    for part in parts:
        count = len(part.hashes)
        if documents < count:
            yield part.cut(documents, count)
        documents = max(0, documents - count)
