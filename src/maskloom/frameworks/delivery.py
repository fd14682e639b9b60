"""Handing a loader's NumPy batches to a framework."""

from typing import Any

import numpy as np

from maskloom.batch import Batch
from maskloom.errors import OptionError, import_extra
from maskloom.frameworks.convert import to_paddle


class Delivery:
    """Leaves batches as NumPy. Subclasses pass values that are not arrays through."""

    on_host = True
    """Batches are ordinary memory, which a DataLoader's worker may make and send."""

    def ranks(self) -> tuple[int, int] | None:
        """This process's data-parallel rank and world size, where the device decides them."""
        return None

    def begin(self) -> None:
        """Called on the training loop's thread before a loop's first `stage`."""

    def stage(self, batches: list[Batch]) -> list[Any]:
        """The work that can be done ahead, on a prefetch thread. Returns one item for each batch."""
        return batches

    def receive(self, staged: Any) -> Batch:
        """The batch for one staged item, on the training loop's thread."""
        return staged


class PaddleDelivery(Delivery):
    """Paddle's mode and current device belong to the loop's thread, so nothing is staged."""

    on_host = False

    def __init__(self, device: Any) -> None:
        paddle = import_extra("paddle", "paddle")
        self._place = "cpu" if isinstance(device, paddle.CPUPlace) else device
        try:
            to_paddle(np.zeros(1, np.int32), self._place)
        except OptionError:
            raise
        except (ValueError, TypeError, AssertionError) as error:
            raise OptionError(f'device={device!r} is not a Paddle device here, as "cpu" is: {error}') from error

    def receive(self, staged: Batch) -> Batch:
        return {
            name: to_paddle(value, self._place) if isinstance(value, np.ndarray) else value
            for name, value in staged.items()
        }
