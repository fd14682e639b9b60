"""What all engines share: their output."""

from collections.abc import Sequence
from typing import NamedTuple

import numpy as np


class Encoded(NamedTuple):
    """D documents of S sentences in all. A document with no tokens has no sentences."""

    tokens: np.ndarray
    """The ids, back to back: uint16 where the vocabulary fits, else uint32."""
    sentences: np.ndarray
    """int64 [S + 1], strictly increasing from 0 to `len(tokens)`."""
    documents: np.ndarray
    """int64 [D + 1], indices into `sentences`."""


class EngineOutput(NamedTuple):
    """An engine's result for joined texts and marks. Marks are ascending byte offsets, such as sentence starts."""

    ids: np.ndarray
    bounds: np.ndarray
    """int64 [texts + 1]: each text's range of `ids`."""
    marks: np.ndarray
    """int64: how many of `ids` end at or before each mark."""


def offsets_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """int64 [len(sizes) + 1]: where each item starts when they lie back to back, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    return offsets
