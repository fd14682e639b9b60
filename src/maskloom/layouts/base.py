"""What every layout does."""

from abc import ABC, abstractmethod
from typing import Any, ClassVar

import numpy as np

from maskloom.examples import Examples, RowShape

Batch = dict[str, Any]


class Layout(ABC):
    wants_user_ids: ClassVar[bool] = False
    """Origins should hold the user's document ids, which cost a look-up, rather than the documents' numbers."""
    wants_wide_rows: ClassVar[bool] = False
    """See `Examples.token_mask`. It is a wish: a layout must also take rows that are not wide."""

    def check(self, shape: RowShape, batch_size: int, framework: str) -> None:  # noqa: B027
        """Refuse rows that this layout would misrepresent."""

    @abstractmethod
    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        """Several batches at once: each array's first axis divides evenly between them."""

    def batches(self, examples: Examples, batch_size: int) -> list[Batch]:
        """The rows, a multiple of `batch_size`, as batches of NumPy arrays that don't overlap."""
        arrays, count = self.arrays(examples, batch_size), len(examples) // batch_size
        if count == 1:
            return [arrays]
        parts = [array.reshape(count, len(array) // count, *array.shape[1:]) for array in arrays.values()]
        names = tuple(arrays)
        return [dict(zip(names, batch)) for batch in zip(*parts)]  # noqa: B905 (strict= doubles the cost of a small batch)

    def finishes(self, shape: RowShape) -> bool:
        """Whether batches need `finish`."""
        return False

    def finish(self, batch: Batch, shape: RowShape) -> Batch:
        """Add arrays too large to make ahead of time. The batch is on its device by now."""
        return batch
