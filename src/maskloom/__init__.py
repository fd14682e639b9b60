"""Text in, training batches out, for masked and causal language models."""

from importlib import import_module
from typing import Any

from maskloom.errors import DataError, DataWarning, Error, InputError, MissingExtraError, OptionError, StateError

__version__ = "0.1.0"

# Loaded on first use, so that importing the package costs neither NumPy nor Numba.
_HOMES = {
    "Tokenizer": "tokenizer",
    "Corpus": "corpus",
    "build": "corpus",
    "merge": "corpus",
    "Chunks": "rows",
    "Pairs": "rows",
    "Sentences": "rows",
    "MLM": "objectives",
    "Causal": "objectives",
    "Custom": "objectives",
    "Ramp": "objectives",
    "Records": "formats",
    "open": "formats",
    "Loader": "loader",
    "Mix": "loader",
    "export": "loader",
    "plan_steps": "loader",
}
_SUBMODULES = ("evaluation", "frameworks", "hf", "layouts")

__all__ = ["DataError", "DataWarning", "Error", "InputError", "MissingExtraError", "OptionError", "StateError"]


def __getattr__(name: str) -> Any:
    if name in _SUBMODULES:
        return import_module(f"maskloom.{name}")
    if name in _HOMES:
        return getattr(import_module(f"maskloom.{_HOMES[name]}"), name)
    raise AttributeError(f"module 'maskloom' has no attribute {name!r}")


def __dir__() -> list[str]:
    return sorted({*__all__, *_HOMES, *_SUBMODULES})
