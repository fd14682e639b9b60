"""NumPy ↔ torch, JAX and Paddle."""

from maskloom.frameworks.batch_size import infer_batch_size
from maskloom.frameworks.convert import from_numpy, to_numpy

__all__ = ["from_numpy", "infer_batch_size", "to_numpy"]
