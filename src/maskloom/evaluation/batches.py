"""What the two loaders share: padding, delivery, and views of their batches."""

from collections.abc import Callable, Iterator, Sequence
from typing import Generic, TypeVar

import numpy as np

from maskloom.batch import Batch
from maskloom.errors import check_int
from maskloom.frameworks import delivery_for
from maskloom.frameworks.convert import Device
from maskloom.tokenizer import Tokenizer

Item = TypeVar("Item")


def padded(rows: Sequence[np.ndarray], shape: tuple[int, int], fill: int) -> np.ndarray:
    """int64 `shape`: `rows` at the top left."""
    out = np.full(shape, fill, np.int64)
    for line, row in zip(out, rows, strict=False):
        line[: len(row)] = row
    return out


class Batches:
    """Rows that are held in memory. Every loop starts again, and gets fresh arrays."""

    num_rows: int

    def __init__(
        self, tokenizer: Tokenizer, batch_size: int, pad_id: int | None, framework: str, device: Device
    ) -> None:
        self.tokenizer = tokenizer
        self.batch_size = check_int("batch_size", batch_size, 1)
        # The attention mask tells padding, so any id serves where the tokenizer names none.
        candidates = (pad_id, tokenizer.pad_id, tokenizer.eos_id, 0)
        self.pad_id = check_int("pad_id", next(id for id in candidates if id is not None))
        self._delivery = delivery_for(framework, device)

    def __len__(self) -> int:
        return -(-self.num_rows // self.batch_size)

    def __iter__(self) -> Iterator[Batch]:
        return (self._deliver(self._batch(number)) for number in range(len(self)))

    def _batch(self, number: int) -> Batch:
        raise NotImplementedError

    def _deliver(self, batch: Batch) -> Batch:
        return self._delivery.receive(self._delivery.prepare([batch])[0])

    def _inputs(self, rows: Sequence[np.ndarray], shape: tuple[int, int]) -> Batch:
        lengths = np.array([len(row) for row in rows])
        return {
            "input_ids": padded(rows, shape, self.pad_id),
            "attention_mask": (np.arange(shape[1]) < lengths[:, None]).astype(np.int64),
        }


class View(Generic[Item]):
    """A loader's batches in another form, with its `len` and `batch_size`."""

    def __init__(self, loader: Batches, item: Callable[[int], Item]) -> None:
        self.batch_size = loader.batch_size
        self._length = len(loader)
        self._item = item

    def __len__(self) -> int:
        return self._length

    def __iter__(self) -> Iterator[Item]:
        return map(self._item, range(self._length))
