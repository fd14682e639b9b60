"""The work of a scan that any process can do. Each task leaves one file, whole or not at all, so a rerun resumes."""

from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass
from itertools import pairwise
from pathlib import Path
from zipfile import BadZipFile

import numpy as np

from maskloom.corpus.shard import Shard, check_ids
from maskloom.errors import DataError
from maskloom.scanning.copies import BANDS, link, measure
from maskloom.scanning.token_runs import RunIndex, RunSizes, prefixes_of
from maskloom.storage.files import atomic_path, remove, sync

_TOKENS_AT_ONCE = 1 << 17
"""Their hashes fit in the processor's cache."""


def cut(shard: Shard, first: int, end: int, tokens: int) -> Iterator[tuple[int, int]]:
    """These documents in parts of about so many tokens."""
    sizes = np.cumsum(shard.lengths(first, end))
    edges = first + np.flatnonzero(np.diff(sizes // tokens)) + 1
    return pairwise([first, *edges.tolist(), end])


@dataclass(frozen=True)
class ScanFolder:
    folder: Path
    run: RunSizes
    vocab_size: int
    similarity: float | None
    """None if the corpus has its copies marked already."""
    tests: int

    def has(self, name: str) -> bool:
        return (self.folder / name).exists()

    def write(self, name: str, arrays: Mapping[str, np.ndarray]) -> None:
        with atomic_path(self.folder / name) as temporary:
            with open(temporary, "wb") as file:
                np.savez(file, allow_pickle=False, **arrays)
            sync(temporary)

    def read(self, name: str, *arrays: str) -> list[np.ndarray]:
        try:
            with np.load(self.folder / name) as file:
                return [file[array] for array in arrays]
        except FileNotFoundError as error:
            raise DataError(f"{error.filename}: is not there. All workers must share the file system.") from error
        except (BadZipFile, EOFError, KeyError, ValueError) as error:
            remove(self.folder / name)
            raise DataError(f"{self.folder / name}: was damaged. Rerun the scan to make it again.") from error

    def scan_part(self, name: str, shard: Shard, first: int, end: int) -> None:
        """Its documents' values and keys, and how many of them each test item is in."""
        tests = [self.read(f"test-{number}", *RunIndex._fields, "owners") for number in range(self.tests)]
        chars = self.read("chars", "chars")[0] if self.similarity else None
        parts = []
        for low, high in cut(shard, first, end, _TOKENS_AT_ONCE):
            documents, sentences = shard.offsets(low, high)
            tokens = shard.read("tokens", int(sentences[0]), int(sentences[-1]))
            check_ids(shard.name, tokens, self.vocab_size)
            starts = sentences[documents - documents[0]] - sentences[0]
            hashes = shard.read("hashes", low, high).view(np.int64)
            prefixes, part = prefixes_of(tokens, self.run.unknown, low), {}
            if self.similarity and chars is not None:
                part["values"], keys = measure(tokens, starts, prefixes, self.run, self.similarity, chars)
                # Equal documents come first, so that they always end in the same cluster.
                part |= {f"keys-{band}": own for band, own in enumerate([hashes, *keys])}
            for number, (*index, owners) in enumerate(tests):
                found = RunIndex(*index).find(prefixes)
                ends = np.searchsorted(starts, found.places, "right")
                is_within = found.places + found.sizes <= starts[ends]
                part[f"shares-{number}"] = found.take(is_within).shares(starts)
                pairs = np.unique((ends << 32 | owners[found.keys])[is_within])
                part[f"items-{number}"] = (pairs & 0xFFFFFFFF).astype(np.uint32)
            parts.append(part)
        arrays = {array: np.concatenate([part[array] for part in parts], axis=-1) for array in parts[0]}
        for number in range(self.tests):
            arrays[f"items-{number}"] = np.stack(np.unique(arrays[f"items-{number}"], return_counts=True))
        self.write(name, arrays)

    def gathered(self, parts: Sequence[str], array: str, out: np.ndarray) -> np.ndarray:
        """Fill `out` with the parts' arrays of this name."""
        end = 0
        for part in parts:
            (values,) = self.read(part, array)
            out[..., end : end + values.shape[-1]] = values
            end += values.shape[-1]
        return out

    def link_band(self, band: int, parts: Sequence[str], count: int) -> None:
        self.write(f"band-{band}", {"gaps": link(self.gathered(parts, f"keys-{band}", np.empty(count, np.int64)))})

    def links(self, count: int) -> np.ndarray:
        """uint32 [1 + BANDS, D]."""
        gaps = np.empty((1 + BANDS, count), np.uint32)
        for band in range(len(gaps)):
            (gaps[band],) = self.read(f"band-{band}", "gaps")
        return gaps
