"""Tells Accelerate where an evaluation ends. This file imports Accelerate, so only `hf` may import it.

`gather_for_metrics` and Trainer's `batch_eval_metrics` ask Accelerate's GradientState about the running DataLoader.
Its only public way in is `prepare`, which would divide the loader's batches between the ranks a second time.
"""

from collections.abc import Iterable, Iterator

from accelerate.data_loader import DataLoaderStateMixin
from accelerate.state import GradientState

from maskloom.batch import Batch


def announce_end(batches: Iterable[Batch], count: int, batch_size: int, last_rows: int) -> Iterator[Batch]:
    """Yields the `count` batches. Accelerate keeps `last_rows` of the last (all, if 0), which drops the filler."""
    loop = DataLoaderStateMixin()
    loop.gradient_state = GradientState()
    loop.begin()
    try:
        for number, batch in enumerate(batches, 1):
            loop.end_of_dataloader = number == count
            if len(batch["labels"]) == batch_size:  # rows laid end to end can't be cut
                loop.remainder = last_rows
            yield batch
    finally:
        loop.end()
