"""Counting every block's rows. This is the only pass over a corpus's offsets, and it is cached."""

import hashlib
import zlib
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path

import numpy as np

from maskloom.corpus.blocks import BLOCK_TOKENS, Block, block_scale, find_blocks, read_block
from maskloom.corpus.corpus import Corpus
from maskloom.files import atomic_path, cache_folder, usable_cores
from maskloom.rows.cutter import Cutter
from maskloom.rows.cutting import SEPARATOR

STREAM_VERSION = 1
"""Names the rules of cutting, packing, ordering and masking. Saved states and cached counts carry it."""

MIN_CACHED_TOKENS = 32 * BLOCK_TOKENS
"""A smaller corpus is counted in milliseconds."""

_FIELDS = (
    *Block._fields,
    "rows",
    "sequences",
    "documents",
    "documents_used",
    "documents_with_sentences",
    "tokens",
    "tokens_used",
    "separators",
)
BLOCK_COUNTS = np.dtype([(name, "<i8") for name in _FIELDS])


@dataclass(frozen=True)
class TokenAccount:
    """Where an epoch's tokens go: `used + dropped` is the corpus, and `used + framing + padding` fills the rows."""

    rows: int
    sequences: int
    used: int
    dropped: int
    framing: int
    padding: int


def count_blocks(corpus: Corpus, cutter: Cutter) -> np.ndarray:
    """BLOCK_COUNTS for each block, in order."""
    path = _cache_path(corpus, cutter)
    if path is not None and (counts := _load(path)) is not None:
        return counts
    blocks = list(find_blocks(corpus, block_scale(cutter.shape.seq_len)))
    with ThreadPoolExecutor(min(8, usable_cores())) as pool:
        runs = [blocks[first : first + 64] for first in range(0, len(blocks), 64)]
        counted = pool.map(lambda run: [_count(corpus, cutter, block) for block in run], runs)
        counts = np.concatenate([np.empty(0, BLOCK_COUNTS), *(np.array(run, BLOCK_COUNTS) for run in counted)])
    if path is not None:
        with suppress(OSError), atomic_path(path) as temporary:
            temporary.write_bytes(counts.tobytes() + zlib.crc32(counts.tobytes()).to_bytes(4, "little"))
    return counts


def account(counts: np.ndarray, cutter: Cutter) -> TokenAccount:
    rows, sequences, used = (int(counts[name].sum()) for name in ("rows", "sequences", "tokens_used"))
    framing = sequences * cutter.frame.size + int(counts["separators"].sum())
    padding = rows * cutter.shape.seq_len - used - framing
    return TokenAccount(rows, sequences, used, int(counts["tokens"].sum()) - used, framing, padding)


def _count(corpus: Corpus, cutter: Cutter, block: Block) -> tuple[int, ...]:
    text = read_block(corpus, block)
    pieces, row_firsts = cutter.cut(text, block.shard)
    rows, is_text = len(row_firsts) - 1, pieces["document"] != SEPARATOR
    return (
        *block,
        rows,
        len(pieces) if cutter.separator is None else rows,
        len(text.firsts),
        int((is_text & (pieces["ordinal"] == 0)).sum()),
        int((text.ends - text.firsts > 1).sum()),
        int((text.offsets[text.ends] - text.offsets[text.firsts]).sum()),
        int(pieces["length"][is_text].sum()),
        int((~is_text).sum()),
    )


def _cache_path(corpus: Corpus, cutter: Cutter) -> Path | None:
    if sum(shard.num_tokens for shard in corpus.shards) < MIN_CACHED_TOKENS:
        return None
    shards = [shard.num_documents for shard in corpus.shards]
    recipe = (cutter.rows, cutter.shape.seq_len, cutter.seed, corpus.tokenizer.digest)
    name = hashlib.blake2b(repr((STREAM_VERSION, _FIELDS, corpus.digest, shards, recipe)).encode(), digest_size=16)
    folder = cache_folder("rows")
    return folder and folder / name.hexdigest()


def _load(path: Path) -> np.ndarray | None:
    with suppress(OSError):
        data = path.read_bytes()
        if len(data) > 4 and zlib.crc32(data[:-4]).to_bytes(4, "little") == data[-4:]:
            return np.frombuffer(data[:-4], BLOCK_COUNTS)
    return None
