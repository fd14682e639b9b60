"""Order, mixing, prefetch, state, step planning and export."""

from maskloom.loader.exporting import export
from maskloom.loader.loader import Loader
from maskloom.loader.mix import Mix
from maskloom.loader.steps import plan_steps

__all__ = ["Loader", "Mix", "export", "plan_steps"]
