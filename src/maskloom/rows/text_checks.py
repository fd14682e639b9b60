"""What a sample of a corpus's documents shows of the tokens at their edges."""

import warnings

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import Shard
from maskloom.errors import DataWarning

SAMPLED_DOCUMENTS = 128
_NEIGHBOURS = 4
"""Documents sampled at one place, which share their pages and checksums."""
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
    return tokens <= _READ_WHOLE or bool(_marked_in_sample(corpus).any())


def check_separators(corpus: Corpus) -> None:
    """For `add_separator=False`: say so if nothing will mark where documents meet."""
    bare = ~_marked_in_sample(corpus)
    if bare.sum() > _COMMON * len(bare):
        name = f"{corpus.location}: " if corpus.location else ""
        message = (
            f"{name}{bare.sum()} of {len(bare)} sampled documents have no special token at either end, so with "
            "add_separator=False nothing marks where they meet. Leave that option out, and each gets one separator."
        )
        warnings.warn(message, DataWarning, stacklevel=2)


def _marked_in_sample(corpus: Corpus) -> np.ndarray:
    """bool: for each document of a sample, whether its first or last token is special."""
    edges = np.array([(ids[0], ids[-1]) for ids in sample_documents(corpus, SAMPLED_DOCUMENTS)], np.int64)
    return np.asarray(np.isin(edges.reshape(-1, 2), list(corpus.tokenizer.special_ids)).any(axis=1))


def sample_documents(corpus: Corpus, wanted: int) -> list[np.ndarray]:
    """Documents from all over the corpus. Checksums are skipped, since none of them is served.

    A side of a split is sampled as if it were the whole corpus.
    """
    count = len(corpus.stored if corpus.selected is None else corpus.selected)
    places = np.linspace(0, count, wanted // _NEIGHBOURS, endpoint=False)
    sample = np.unique((places.astype(np.int64)[:, None] + np.arange(_NEIGHBOURS)) % max(1, count))[:count]
    by_shard = corpus.stored.by_shard(sample if corpus.selected is None else corpus.selected[sample])
    documents = [(shard, document) for shard, _, numbers in by_shard for document in numbers.tolist()]
    return [ids for ids in corpus.stored.each(_glance, documents) if len(ids)]


def _glance(place: tuple[Shard, int]) -> np.ndarray:
    shard, document = place
    return shard.glance(*shard.offsets(document, document + 1)[1][[0, -1]].tolist())
