"""Tokenized documents: their format on disk, reading them and selecting them."""

from maskloom.corpus.corpus import Corpus as Corpus
from maskloom.corpus.shard import Origin as Origin
