"""Text in, training batches out, for masked and causal language models."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maskloom.__about__ import __version__ as __version__
from maskloom.errors import DataError, DataWarning, Error, InputError, MissingExtraError, OptionError, StateError

if TYPE_CHECKING:
    from maskloom import evaluation as evaluation
    from maskloom import frameworks as frameworks
    from maskloom import hf as hf
    from maskloom import layouts as layouts
    from maskloom.building.build import build
    from maskloom.building.merge import merge
    from maskloom.corpus import Corpus
    from maskloom.formats import Records, open
    from maskloom.loader import Loader, export, plan_steps
    from maskloom.objectives import MLM, Causal, Custom, Diffusion, Ramp, SpanCorruption
    from maskloom.recipe import Stage
    from maskloom.rows import Chunks, Pairs, Sentences
    from maskloom.stream.mix import Mix
    from maskloom.tokenizer import Tokenizer
    from maskloom.training.train import train

# Loaded on first use, so that importing the package costs neither NumPy nor Numba.
_HOMES = {
    "Tokenizer": "tokenizer",
    "Corpus": "corpus",
    "build": "building.build",
    "merge": "building.merge",
    "Chunks": "rows",
    "Pairs": "rows",
    "Sentences": "rows",
    "MLM": "objectives",
    "Causal": "objectives",
    "Custom": "objectives",
    "Diffusion": "objectives",
    "SpanCorruption": "objectives",
    "Ramp": "objectives",
    "Records": "formats",
    "open": "formats",
    "Loader": "loader",
    "Mix": "stream.mix",
    "Stage": "recipe",
    "export": "loader",
    "plan_steps": "loader",
    "train": "training.train",
}
_SUBMODULES = ("evaluation", "frameworks", "hf", "layouts")

__all__ = [
    "MLM",
    "Causal",
    "Chunks",
    "Corpus",
    "Custom",
    "DataError",
    "DataWarning",
    "Diffusion",
    "Error",
    "InputError",
    "Loader",
    "MissingExtraError",
    "Mix",
    "OptionError",
    "Pairs",
    "Ramp",
    "Records",
    "Sentences",
    "SpanCorruption",
    "Stage",
    "StateError",
    "Tokenizer",
    "build",
    "export",
    "merge",
    "open",
    "plan_steps",
    "train",
]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"maskloom.{name}")
    if name in _HOMES:
        return getattr(import_module(f"maskloom.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'maskloom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_SUBMODULES})
