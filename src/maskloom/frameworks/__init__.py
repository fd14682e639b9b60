"""NumPy ↔ torch, JAX and Paddle."""

from maskloom.errors import OptionError, check_choice, import_extra
from maskloom.frameworks.batch_size import infer_batch_size
from maskloom.frameworks.convert import FRAMEWORKS, Device, from_numpy, to_numpy
from maskloom.frameworks.delivery import Delivery, PaddleDelivery

__all__ = ["from_numpy", "infer_batch_size", "to_numpy"]


def delivery_for(framework: str, device: Device) -> Delivery:
    check_choice("framework", framework, FRAMEWORKS)
    if framework == "numpy":
        if device is not None:
            raise OptionError(f'device={device!r} needs a framework. Add framework="torch", "jax" or "paddle".')
        return Delivery()
    import_extra(framework, framework)
    if framework == "torch":
        from maskloom.frameworks.torch_delivery import torch_delivery

        return torch_delivery(device)
    if framework == "jax":
        from maskloom.frameworks.jax_delivery import jax_delivery

        return jax_delivery(device)
    return PaddleDelivery(device)
