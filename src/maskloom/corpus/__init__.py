"""Tokenized documents: their format on disk, and how it is built."""

from importlib import import_module
from typing import TYPE_CHECKING, Any

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import Origin

if TYPE_CHECKING:
    from maskloom.corpus.building.build import build
    from maskloom.corpus.building.merge import merge

__all__ = ["Corpus", "Origin", "build", "merge"]


def __getattr__(name: str) -> Any:
    # Reading a corpus should not pay for the builder's imports.
    if name in ("build", "merge"):
        return getattr(import_module(f"maskloom.corpus.building.{name}"), name)
    raise AttributeError(f"module {__name__!r} has no attribute {name!r}")
