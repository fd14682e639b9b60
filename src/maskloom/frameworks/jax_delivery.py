"""Batches as JAX arrays, on a device or spread over many."""

from collections import defaultdict

import jax
import numpy as np
from jax.sharding import NamedSharding, PartitionSpec, Sharding

from maskloom.batch import Batch
from maskloom.errors import OptionError
from maskloom.frameworks.convert import Device, narrow_for_jax
from maskloom.frameworks.delivery import Delivery, converted


class _DefaultDelivery(Delivery):
    """Converts on the loop's thread, because `jax.default_device` is set per thread."""

    on_host = False

    def receive(self, prepared: Batch) -> Batch:
        return converted(prepared, lambda array, name: jax.device_put(narrow_for_jax(array, name)))


class _DeviceDelivery(Delivery):
    """A device's name stays a name, which unlike the device can be pickled."""

    on_host = False

    def __init__(self, device: Device) -> None:
        self._device = device

    def prepare(self, batches: list[Batch]) -> list[Batch]:
        return [converted(batch, self._put) for batch in batches]

    def _put(self, array: np.ndarray, name: str) -> jax.Array:
        return jax.device_put(narrow_for_jax(array, name), _find_device(self._device))


class _ShardedDelivery(_DeviceDelivery):
    """Each process gives its rank's rows, and gets arrays with the shape of the global batch."""

    def __init__(self, sharding: Sharding) -> None:
        super().__init__(sharding)
        self.ranks = None if sharding.is_fully_addressable else _data_parallel_ranks(sharding)

    def _put(self, array: np.ndarray, name: str) -> jax.Array:
        array, sharding = narrow_for_jax(array, name), _for_dimensions(self._device, array.ndim)
        try:
            if self.ranks is None:
                return jax.device_put(array, sharding)
            whole = (len(array) * self.ranks[1], *array.shape[1:])
            return jax.make_array_from_process_local_data(sharding, array, whole)
        except ValueError as error:
            raise OptionError(
                f"the batch's {name!r}, of shape {array.shape}, can't be spread as {sharding}. Choose a batch_size and "
                f'seq_len that its devices divide, and neither last="short" nor the varlen layout. JAX says: {error}'
            ) from error


def _for_dimensions(sharding: Sharding, dimensions: int) -> Sharding:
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


def jax_delivery(device: Device) -> Delivery:
    if device is None:
        return _DefaultDelivery()
    if isinstance(device, Sharding):
        return _ShardedDelivery(device)
    _find_device(device)
    return _DeviceDelivery(device)


def _find_device(device: Device) -> jax.Device:
    if isinstance(device, jax.Device):
        return device
    wrong = f'device={device!r} must be a JAX device of this process, its name (as "cpu" or "gpu:1"), or a Sharding.'
    platform, _, number = device.partition(":") if isinstance(device, str) else ("", "", "")
    if not platform or not (number or "0").isdecimal():
        raise OptionError(wrong)
    try:
        return jax.local_devices(backend=platform)[int(number or 0)]
    except (RuntimeError, IndexError) as error:
        raise OptionError(wrong) from error
