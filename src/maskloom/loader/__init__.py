"""The Loader, and what is built on it: batching, opening a recipe's data, step plans and export."""

from maskloom.loader.exporting import export
from maskloom.loader.loader import Loader
from maskloom.loader.steps import plan_steps

__all__ = ["Loader", "export", "plan_steps"]
