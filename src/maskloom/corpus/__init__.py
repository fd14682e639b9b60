"""Tokenized documents: their format on disk, reading them and selecting them."""

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import Origin

__all__ = ["Corpus", "Origin"]
