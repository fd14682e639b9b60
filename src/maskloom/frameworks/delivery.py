"""Handing a loader's NumPy batches to a framework."""

from collections.abc import Callable
from typing import Any

import numpy as np

from maskloom.batch import Batch
from maskloom.errors import OptionError, import_extra
from maskloom.frameworks.convert import Array, Device, to_paddle


def converted(batch: Batch, convert: Callable[[np.ndarray, str], Array]) -> Batch:
    """`convert` gets each array with its name. Other values pass through."""
    return {name: convert(value, name) if isinstance(value, np.ndarray) else value for name, value in batch.items()}


class Delivery:
    """Leaves batches as NumPy."""

    on_host = True
    """Batches are ordinary memory, which a DataLoader's worker may make and send."""
    ranks: tuple[int, int] | None = None
    """This process's data-parallel rank and world size, where the device decides them."""

    def begin(self) -> None:
        """Called on the training loop's thread before a loop's first `prepare`."""

    def prepare(self, batches: list[Batch]) -> list[Any]:
        """The work that can be done ahead, on a prefetch thread. Returns one item for each batch."""
        return batches

    def receive(self, prepared: Any) -> Batch:
        """The batch for one prepared item, on the training loop's thread."""
        return prepared


class PaddleDelivery(Delivery):
    """Paddle's mode and current device belong to the loop's thread, so nothing is prepared."""

    on_host = False

    def __init__(self, device: Device) -> None:
        paddle = import_extra("paddle", "paddle")
        self._place = "cpu" if isinstance(device, paddle.CPUPlace) else device
        try:
            to_paddle(np.zeros(1, np.int32), self._place)
        except OptionError:
            raise
        except (ValueError, TypeError, AssertionError) as error:
            raise OptionError(f'device={device!r} is not a Paddle device here, as "cpu" is: {error}') from error

    def receive(self, prepared: Batch) -> Batch:
        return converted(prepared, lambda array, _: to_paddle(array, self._place))
