"""Handing a loader's NumPy batches to a framework."""

from typing import Any

import numpy as np

from maskloom.errors import OptionError, check_choice, import_extra

Batch = dict[str, Any]


class Delivery:
    """Leaves batches as NumPy. Subclasses are picklable, and pass values that are not arrays through."""

    def __init__(self, device: Any) -> None:
        self.device = device

    def stage(self, batches: list[Batch]) -> list[Any]:
        """The work that can be done ahead, on a prefetch thread. Returns one item for each batch."""
        return batches

    def receive(self, staged: Any) -> Batch:
        """The batch for one staged item, on the training loop's thread."""
        return staged


class _TorchDelivery(Delivery):
    def __init__(self, device: Any) -> None:
        import_extra("torch", "torch")
        super().__init__(device)

    def receive(self, staged: Batch) -> Batch:
        import torch

        batch = {
            name: torch.from_numpy(value) if isinstance(value, np.ndarray) else value for name, value in staged.items()
        }
        if self.device is not None:
            batch = {name: value.to(self.device) if torch.is_tensor(value) else value for name, value in batch.items()}
        return batch


def delivery_for(framework: str, device: Any) -> Delivery:
    check_choice("framework", framework, ("numpy", "torch"))
    if framework == "numpy" and device is not None:
        raise OptionError(f'device={device!r} needs a framework. Add framework="torch", "jax" or "paddle".')
    return Delivery(None) if framework == "numpy" else _TorchDelivery(device)
