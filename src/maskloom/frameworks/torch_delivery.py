"""Batches as torch tensors."""

import numpy as np
import torch

from maskloom.batch import Batch
from maskloom.errors import OptionError
from maskloom.frameworks.convert import Device
from maskloom.frameworks.delivery import Delivery, converted

_Copied = tuple[Batch, torch.cuda.Event, torch.device]


class _CpuDelivery(Delivery):
    """Tensors share the arrays' memory, which the loader never touches again."""

    def receive(self, prepared: Batch) -> Batch:
        for name, value in prepared.items():
            if isinstance(value, np.ndarray):
                prepared[name] = torch.from_numpy(value)
        return prepared


class _OtherDeviceDelivery(Delivery):
    on_host = False

    def __init__(self, device: torch.device) -> None:
        self._device = device

    def receive(self, prepared: Batch) -> Batch:
        return converted(prepared, lambda array, _: torch.from_numpy(array).to(self._device))


class _CudaDelivery(Delivery):
    """Prefetch threads copy through pinned memory on a side stream; the loop's stream waits for an event."""

    on_host = False

    def __init__(self, device: torch.device) -> None:
        self._index = device.index
        self._stream: torch.cuda.Stream = None

    def __getstate__(self) -> dict[str, int | None]:
        return {"_index": self._index, "_stream": None}

    def begin(self) -> None:
        # The current device is the thread's own, and frameworks choose it after the loader is made.
        index = torch.cuda.current_device() if self._index is None else self._index
        if self._stream is None or self._stream.device.index != index:
            self._stream = torch.cuda.Stream(index)

    def prepare(self, batches: list[Batch]) -> list[_Copied]:
        if self._stream is None:
            self.begin()
        stream = self._stream
        # The device comes first: a new thread is on GPU 0, where pinning or leaving a stream would start a context.
        with torch.cuda.device(stream.device), torch.cuda.stream(stream):
            for batch in batches:
                for name, value in batch.items():
                    if isinstance(value, np.ndarray):
                        # torch keeps a pinned block from reuse until the copies out of it have ended.
                        batch[name] = torch.from_numpy(value).pin_memory().to(stream.device, non_blocking=True)
            copied = stream.record_event()
        return [(batch, copied, stream.device) for batch in batches]

    def receive(self, prepared: _Copied) -> Batch:
        batch, copied, device = prepared
        stream = torch.cuda.current_stream(device)
        stream.wait_event(copied)
        for value in batch.values():
            if isinstance(value, torch.Tensor):
                # Else the side stream could reuse the memory once it is freed, while the step's kernels still read it.
                value.record_stream(stream)
        return batch


def torch_delivery(device: Device) -> Delivery:
    try:
        found = torch.device("cpu" if device is None else device)
    except (RuntimeError, TypeError) as error:
        raise OptionError(f'device={device!r} is not a torch device here, as "cpu" is: {error}') from error
    if found.type != "cuda":
        return _CpuDelivery() if found.type == "cpu" else _OtherDeviceDelivery(found)
    count = torch.cuda.device_count()  # unlike is_available(), this leaves the process free to fork
    if (found.index or 0) >= count:
        raise OptionError(f'device="{found}", but torch sees {count} CUDA devices. Choose another, or leave it out.')
    return _CudaDelivery(found)
