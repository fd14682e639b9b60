"""Documents as token ids."""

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
