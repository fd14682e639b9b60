"""Batches as JAX arrays, on a device or spread over many."""

from collections import defaultdict
from typing import Any

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from maskloom.batch import Batch
from maskloom.errors import OptionError
from maskloom.frameworks.convert import narrow_for_jax
from maskloom.frameworks.delivery import Delivery


class _JaxDelivery(Delivery):
    on_host = False

    def _put(self, array: np.ndarray, name: str) -> Any:
        return jax.device_put(array)

    def _convert(self, batch: Batch) -> Batch:
        return {
            name: self._put(narrow_for_jax(value, f"the batch's {name!r}"), name)
            if isinstance(value, np.ndarray)
            else value
            for name, value in batch.items()
        }


class _DefaultDelivery(_JaxDelivery):
    """Converts on the loop's thread, because `jax.default_device` is set per thread."""

    def receive(self, staged: Batch) -> Batch:
        return self._convert(staged)


class _DeviceDelivery(_JaxDelivery):
    def __init__(self, device: Any) -> None:
        self._device = device

    def stage(self, batches: list[Batch]) -> list[Any]:
        return [self._convert(batch) for batch in batches]

    def _put(self, array: np.ndarray, name: str) -> Any:
        return jax.device_put(array, self._device)


class _NamedDelivery(_DeviceDelivery):
    """Keeps the name, which unlike the device can be pickled."""

    def _put(self, array: np.ndarray, name: str) -> Any:
        return jax.device_put(array, _find_device(self._device))


class _ShardedDelivery(_DeviceDelivery):
    """Each process gives its rank's rows, and gets arrays with the shape of the global batch."""

    def __init__(self, sharding: Sharding) -> None:
        super().__init__(sharding)
        self._ranks = None if sharding.is_fully_addressable else _data_parallel_ranks(sharding)

    def ranks(self) -> tuple[int, int] | None:
        return self._ranks

    def _put(self, array: np.ndarray, name: str) -> Any:
        sharding = _for_dimensions(self._device, array.ndim)
        try:
            if self._ranks is None:
                return jax.device_put(array, sharding)
            whole = (len(array) * self._ranks[1], *array.shape[1:])
            return jax.make_array_from_process_local_data(sharding, array, whole)
        except ValueError as error:
            raise OptionError(
                f"the batch's {name!r}, of shape {array.shape}, can't be spread as {sharding}. Choose a batch_size and "
                f'seq_len that its devices divide, and neither last="short" nor the varlen layout. JAX says: {error}'
            ) from error


def _for_dimensions(sharding: Any, dimensions: int) -> Any:
    """A sharding written for [B, L] also serves the arrays that are [B]."""
    if isinstance(sharding, NamedSharding) and len(sharding.spec) > dimensions:
        spec = PartitionSpec(*tuple(sharding.spec)[:dimensions])
        return NamedSharding(sharding.mesh, spec, memory_kind=sharding.memory_kind)
    return sharding


def _data_parallel_ranks(sharding: Sharding) -> tuple[int, int]:
    """Processes whose devices hold the same rows are one rank, and ranks are in the order of their rows."""
    rows = defaultdict(set)
    for device, index in _for_dimensions(sharding, 1).devices_indices_map((len(sharding.device_set),)).items():
        rows[device.process_index].add(index[0].start or 0)
    shares = sorted({tuple(sorted(share)) for share in rows.values()})
    disjoint = sum(map(len, shares)) == len(set().union(*shares))
    if jax.process_index() not in rows or not disjoint or len(set(map(len, shares))) > 1:
        raise OptionError(
            f"device={sharding} does not divide the rows evenly between processes. Use a mesh in which every process "
            "has devices, and any two hold either the same rows or none in common."
        )
    return shares.index(tuple(sorted(rows[jax.process_index()]))), len(shares)


def jax_delivery(device: Any) -> Delivery:
    if device is None:
        return _DefaultDelivery()
    if isinstance(device, Sharding):
        return _ShardedDelivery(device)
    if isinstance(device, jax.Device):
        return _DeviceDelivery(device)
    _find_device(device)
    return _NamedDelivery(device)


def _find_device(device: Any) -> Any:
    wrong = f'device={device!r} must be a JAX device of this process, its name (as "cpu" or "gpu:1"), or a Sharding.'
    platform, _, number = device.partition(":") if isinstance(device, str) else ("", "", "")
    if not platform or not (number or "0").isdecimal():
        raise OptionError(wrong)
    try:
        return jax.local_devices(backend=platform)[int(number or 0)]
    except (RuntimeError, IndexError) as error:
        raise OptionError(wrong) from error
