"""Order, mixing, prefetch, state, step planning and export."""

from maskloom.loader.loader import Loader
from maskloom.loader.mix import Mix

__all__ = ["Loader", "Mix"]
