"""Blocks: runs of whole documents, about a million tokens each. They are the unit of cutting, packing and counting."""

from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.errors import DataError

BLOCK_TOKENS = 1 << 20
MAX_BLOCK_TOKENS = (1 << 31) - 1


class Block(NamedTuple):
    shard: int
    first: int
    end: int
    """The shard's documents `first` up to `end`, before any split."""


class BlockText(NamedTuple):
    """A block's arrays, checked, so that kernels may trust them."""

    tokens: np.ndarray
    offsets: np.ndarray
    """int64: sentence s starts at `tokens[offsets[s] - offsets[0]]`."""
    firsts: np.ndarray
    ends: np.ndarray
    """int64: the block's d-th document of this split is sentences `firsts[d]` up to `ends[d]`."""


def block_scale(seq_len: int) -> int:
    """How many times longer blocks are for long rows. A block's last row is half empty, so it needs many rows."""
    return max(1, seq_len // 2048)


def find_blocks(corpus: Corpus, scale: int = 1) -> Iterator[Block]:
    """Equal parts of each shard. The small side of a split gets longer ones, so that they hold as much."""
    size = min(BLOCK_TOKENS * scale / corpus.share, 1 << 28)
    for number, shard in enumerate(corpus.shards):
        count = max(1, round(shard.num_tokens / size))
        edges = {0, shard.num_documents}
        if count > 1:
            marks = [shard.num_tokens * part // count for part in range(1, count)]
            starts = np.searchsorted(shard.documents, np.searchsorted(shard.sentences, marks))
            edges.update(np.minimum(starts, shard.num_documents).tolist())
        yield from (Block(number, first, end) for first, end in pairwise(sorted(edges)))


def read_block(corpus: Corpus, block: Block) -> BlockText:
    shard = corpus.shards[block.shard]
    documents, offsets = shard.offsets(block.first, block.end)
    if offsets[-1] - offsets[0] > MAX_BLOCK_TOKENS:
        raise DataError(f"{shard.name}: a document near number {block.first} has some 2^31 tokens or more. Split it.")
    kept = corpus.kept(shard, block.first, block.end) - block.first
    tokens = shard.tokens[offsets[0] : offsets[-1]]
    return BlockText(tokens, offsets, documents[kept] - documents[0], documents[kept + 1] - documents[0])


def bad_token(where: str, token: int, vocab_size: int) -> DataError:
    return DataError(
        f"{where}: token id {token} is outside the vocabulary of {vocab_size:,}. Either the tokenizer is not the one "
        "that made this data, or a file is damaged: run `maskloom verify` on it."
    )
