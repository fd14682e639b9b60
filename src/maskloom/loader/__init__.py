"""The Loader, and what is built on it: batching, opening a recipe's data, step plans and export."""

from maskloom.loader.exporting import export as export
from maskloom.loader.loader import Loader as Loader
from maskloom.loader.steps import plan_steps as plan_steps
