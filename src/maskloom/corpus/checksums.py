"""Checksums over ranges of a shard's files, so that a reader can check just what it reads.

`checksums.npy` covers every file in ranges of 64 KiB. That is too coarse for shuffled rows, which are about 1 KiB and
lie far apart. So `token_sums.npy` covers the tokens again in ranges of 512 bytes, with a sum that a kernel can take
while it copies them. docs/reference/corpus-format.md defines both.
"""

import hashlib

import numpy as np

TABLES = ("checksums", "token_sums")

SUM_SHIFT = 9
SUM_BYTES = 1 << SUM_SHIFT
SUM_START = 0x1E3779B97F4A7C15
"""Not 0, or a file of zeros would match a table of zeros."""
SUM_FACTORS = np.frombuffer(hashlib.shake_128(b"maskloom token sums").digest(SUM_BYTES), "<u4") | np.uint32(1)


def token_sums(part: bytes) -> np.ndarray:
    """uint32: for every 512 bytes of a file. The last range is filled up with zeros, as the file's map is."""
    data = np.frombuffer(part, np.uint8)
    whole = len(data) // SUM_BYTES * SUM_BYTES
    last = np.pad(data[whole:], (0, -len(data) % SUM_BYTES))
    words = (some.view("<u4").reshape(-1, len(SUM_FACTORS)) for some in (data[:whole], last))
    sums = np.concatenate([np.einsum("ij,j->i", some, SUM_FACTORS, dtype=np.uint64) for some in words])
    sums += np.uint64(SUM_START)
    return (sums ^ sums >> np.uint64(32)).astype("<u4")


def address_of_sums(sums: np.ndarray, data: np.ndarray) -> int:
    """For kernels: the sum of the range that holds address a lies at this + 4 × (a >> SUM_SHIFT).

    `data` starts in the first range of a map. That starts on a page, so a file's ranges are aligned in memory too.
    """
    return int(sums.ctypes.data - 4 * (data.ctypes.data >> SUM_SHIFT))
