"""What a sample of a corpus's documents shows of the tokens at their edges."""

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.sampling import sample_documents
from maskloom.corpus.saved_counts import counted_once
from maskloom.errors import warn

_COMMON = 0.1
_READ_WHOLE = 1 << 26
"""Up to so many tokens, looking at every document's edges costs little."""


def has_special_edges(corpus: Corpus) -> bool:
    """Whether documents may start or end in a special token of their own, as Megatron's do.

    A build stores none unless it was told to keep them. Otherwise a large corpus is judged by a sample.
    """
    manifest = corpus.manifest
    kept = any(build["settings"].get("special_tokens") == "keep" for build in manifest.get("builds", ()))
    if manifest and not kept and not any(shard.get("special_tokens") for shard in manifest["shards"]):
        return False
    tokens = corpus.stored.num_tokens if corpus.selected is None else corpus.num_tokens
    if tokens <= _READ_WHOLE:
        return True
    key = "special edges", corpus.digest, corpus.tokenizer.digest  # from a bucket, the sample is a hundred requests
    return counted_once(corpus, key, lambda: _marked_in_sample(corpus).any().tobytes()) != b"\0"


def check_separators(corpus: Corpus) -> None:
    """For `add_separator=False`: say so if nothing will mark where documents meet."""
    bare = ~_marked_in_sample(corpus)
    if bare.sum() > _COMMON * len(bare):
        name = f"{corpus.location}: " if corpus.location else ""
        warn(
            f"{name}{bare.sum()} of {len(bare)} sampled documents have no special token at either end, so with "
            "add_separator=False nothing marks where they meet. Leave that option out, and each gets one separator."
        )


def _marked_in_sample(corpus: Corpus) -> np.ndarray:
    """bool: for each document of a sample, whether its first or last token is special."""
    edges = np.array([(ids[0], ids[-1]) for ids in sample_documents(corpus)], np.int64)
    return np.asarray(np.isin(edges.reshape(-1, 2), list(corpus.tokenizer.special_ids)).any(axis=1))
