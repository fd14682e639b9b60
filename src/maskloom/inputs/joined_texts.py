"""Many texts in one buffer of UTF-8, so that NumPy can scan them all at once."""

from collections.abc import Sequence
from functools import cached_property

import numpy as np

SEPARATOR = b"\xff"
"""UTF-8 never holds this byte, so no match can reach from the end of one text into the next."""

_MARGIN = SEPARATOR * 16


class JoinedTexts:
    """`parts[i]` lies at `begins[i]:ends[i]`. Reading 16 bytes beyond either end of any of them is safe."""

    def __init__(self, parts: Sequence[bytes]) -> None:
        self.parts = parts
        self.data = SEPARATOR.join([_MARGIN, *parts, _MARGIN])
        self.array = np.frombuffer(self.data, np.uint8)
        sizes = np.fromiter(map(len, parts), np.int64, len(parts))
        self.ends = np.cumsum(sizes + 1) + len(_MARGIN)
        self.begins = self.ends - sizes

    def part_of(self, places: np.ndarray) -> np.ndarray:
        """The index of the text that holds each place."""
        return np.searchsorted(self.begins, places, "right") - 1

    @cached_property
    def wide_characters(self) -> tuple[np.ndarray, np.ndarray]:
        """Where each character outside ASCII starts, and its code point."""
        places = np.flatnonzero(self.array >= 0xC0)
        places = places[self.array[places] != SEPARATOR[0]]
        four = windows(self.data, ">u4")[places].astype(np.uint32)
        extra = (four >= 0xE0000000).astype(np.uint32) + (four >= 0xF0000000)
        bits = (four >> 24 & 0x1F >> extra) << 18 | four >> 4 & 0x3F000 | four >> 2 & 0xFC0 | four & 0x3F
        return places, bits >> 12 - 6 * extra


def windows(data: bytes | memoryview, dtype: str) -> np.ndarray:
    """A view whose item i is the `dtype` that starts at byte i."""
    return np.ndarray((len(data) - np.dtype(dtype).itemsize + 1,), dtype, data, strides=(1,))
