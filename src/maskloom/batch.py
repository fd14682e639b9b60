"""Examples, the form that rows have inside the package. Every reader makes it; every layout and writer takes it."""

from dataclasses import dataclass, fields, replace
from typing import Any

import numpy as np

IGNORE = -100
"""The label of a place where nothing is scored."""

Batch = dict[str, Any]
"""Named arrays, as a layout makes them from Examples."""


@dataclass(frozen=True, kw_only=True)
class RowShape:
    """What all the rows of one loader have in common."""

    seq_len: int
    """L, the tokens in a row, padding included."""
    max_per_row: int = 1
    """K, the most sequences in a row."""
    packed: bool = False
    max_predictions: int = 0
    """P, the most targets in a row."""
    pair_task: str | None = None
    """"nsp" or "sop" where sequences are pairs."""
    second_type: int = 1
    """The token type of a pair's B. RoBERTa's template has 0."""
    causal: bool = False
    """Labels are the inputs, unshifted."""
    pad_id: int = 0
    next_token: bool = False
    """A target is scored from the output before it, and attention goes both ways."""
    weighted: bool = False
    """Each target has a weight in the loss."""
    target_len: int = 0
    """If not 0, the labels are a separate text of this length, which a decoder learns to write (as in T5)."""

    @property
    def extras(self) -> list[str]:
        """Which of `EXTRAS` these rows have."""
        return [name for name in EXTRAS if getattr(self, name)]


EXTRAS = {
    "next_token": "targets that are scored one place early",
    "weighted": "weights for the loss",
    "target_len": "targets that are a text of their own",
}
"""RowShape fields that need extra support. A layout or file format refuses such rows unless it declares that."""


@dataclass(kw_only=True, slots=True)
class Examples:
    """B rows of width L. Arrays are C-contiguous and belong to this object alone."""

    shape: RowShape
    inputs: np.ndarray
    """int32 [B, L]: what the model sees, framed; sequences back to back from 0, then `pad_id`."""
    labels: np.ndarray
    """int32 [B, L]: the original token at each target, IGNORE elsewhere. [B, target_len] where that is set."""
    bounds: np.ndarray
    """int32 [B, K + 1]: sequence k is `bounds[k]:bounds[k + 1]`. Unused ones are empty; a filler row is all 0."""
    second_starts: np.ndarray
    """int32 [B, K]: where in the row each pair's B starts; the sequence's end where it has none."""
    pair_labels: np.ndarray
    """int32 [B, K]: 1 for a random or swapped B, 0 for the true one, IGNORE where there is no pair."""
    origins: np.ndarray
    """int64 [B, 2]: the first sequence's document and its number within that document; -1 on filler."""
    token_mask: np.ndarray | None = None
    """int64 [B, L]: 1 on tokens, 0 on padding. Only in "wide" rows, whose ids are int64 to save the layout a copy."""
    word_starts: np.ndarray | None = None
    """uint8 [B, L], where a corpus stores its words: see `kernels/words.py`."""
    loss_weights: np.ndarray | None = None
    """float32 [B, L], where the shape is `weighted`."""
    loss_counts: np.ndarray | None = None
    """int32 [B], where the shape is `weighted`: what each row adds to the number that the loss is divided by."""

    @classmethod
    def filler(cls, shape: RowShape, rows: int) -> "Examples":
        """Rows of padding alone."""
        return cls(
            shape=shape,
            inputs=np.full((rows, shape.seq_len), shape.pad_id, np.int32),
            labels=np.full((rows, shape.seq_len), IGNORE, np.int32),
            bounds=np.zeros((rows, shape.max_per_row + 1), np.int32),
            second_starts=np.zeros((rows, shape.max_per_row), np.int32),
            pair_labels=np.full((rows, shape.max_per_row), IGNORE, np.int32),
            origins=np.full((rows, 2), -1, np.int64),
        )

    def __len__(self) -> int:
        return len(self.inputs)

    def __getitem__(self, rows: slice | np.ndarray) -> "Examples":
        return replace(self, token_mask=None, **{name: array[rows] for name, array in self._arrays().items()})

    def __setitem__(self, rows: slice | np.ndarray, other: "Examples") -> None:
        for name, array in self._arrays().items():
            array[rows] = getattr(other, name)

    def _arrays(self) -> dict[str, Any]:
        return {name: getattr(self, name) for name in _ARRAYS if getattr(self, name) is not None}

    @property
    def lengths(self) -> np.ndarray:
        """int32 [B]: tokens in each row, framing included. Find padding by this, never by looking for `pad_id`."""
        return self.bounds[:, -1]

    @property
    def tokens(self) -> np.ndarray:
        """int32 [B, L]: the rows as they were before masking. Where targets are a text of their own, the inputs."""
        return self.inputs if self.shape.target_len else np.where(self.labels == IGNORE, self.inputs, self.labels)


_ARRAYS = [field.name for field in fields(Examples) if field.name not in ("shape", "token_mask")]
