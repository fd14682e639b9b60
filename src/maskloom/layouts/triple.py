"""The layout of cramming-style JAX pipelines."""

from dataclasses import dataclass
from typing import ClassVar

import numpy as np

from maskloom.batch import IGNORE, Examples
from maskloom.layouts.layout import Layout


@dataclass(frozen=True)
class Triple(Layout):
    """int32 `input` (corrupted) and `target` (original) and bool `mask` [B, L]; int64 `meta` [B, 2].

    `meta` is about the row's first sequence: its document's id (the user's if that is an integer, else the document's
    number in the whole corpus), and its number within that document.
    """

    wants_user_ids: ClassVar[bool] = True

    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        return {
            "input": examples.inputs,
            "target": examples.tokens,
            "mask": examples.labels != IGNORE,
            "meta": examples.origins,
        }
