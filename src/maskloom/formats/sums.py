"""Checking an export's files as they are read, with the sums that `corpus/checksums.py` describes."""

from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import xxhash

from maskloom.corpus.checksums import SUM_BYTES, SUM_SHIFT
from maskloom.errors import DataError
from maskloom.formats.derived import derived
from maskloom.formats.exported import SUMS, read_sums
from maskloom.storage.files import file_checksum, map_file

AGAIN = "Copy the export again, or export again."


@dataclass(frozen=True)
class ExportedFile:
    """A file, and what its export's manifest says of it."""

    path: Path
    bytes: int
    checksum: str
    first_sum: int | None = None
    """Where its sums start in `SUMS`, if they are there."""

    def check_size(self, size: int) -> None:
        if size != self.bytes:
            raise DataError(f"{self.path}: has {size:,} bytes, but was exported with {self.bytes:,}. {AGAIN}")

    def check_whole(self, found: str | None = None) -> None:
        if (found or file_checksum(self.path)) != self.checksum:
            raise DataError(f"{self.path}: does not match the checksum from its export, so it is damaged. {AGAIN}")

    def sums(self, data: np.ndarray) -> np.ndarray:
        """The sums of `data`, which is this file's map.

        Where the export has none, the file is checked whole, once on each machine, and its sums go in the cache.
        """
        self.check_size(len(data))
        if self.first_sum is not None:
            size = 4 * -(-self.bytes // SUM_BYTES)
            with suppress(DataError):
                stored = map_file(self.path.with_name(SUMS))[4 * self.first_sum :][:size]
                if len(stored) == size:
                    return stored
        return derived(self.path, "sums", self._checked_sums, depends=self.checksum)

    def _checked_sums(self) -> Iterator[np.ndarray]:
        whole = xxhash.xxh3_128()
        yield from read_sums(self.path, whole)
        self.check_whole(whole.hexdigest())


def address_of(sums: np.ndarray, data: np.ndarray) -> int:
    """As `Shard.sums_address`. A map starts on a page, so a range of the file is also an aligned range of memory."""
    return int(sums.ctypes.data - 4 * (data.ctypes.data >> SUM_SHIFT))
