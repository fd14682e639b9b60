"""Warning of a recipe that does not suit its text, from a sample of the documents."""

import warnings

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import Shard
from maskloom.errors import DataWarning

SAMPLED_DOCUMENTS = 128
_NEIGHBOURS = 4
"""Documents sampled at one place, which share their pages and checksums."""
_COMMON = 0.1

_END_ALL = 'ml.export(corpus, folder, "megatron", append_eos=True) writes a copy in which all end in eos.'


def check_separators(corpus: Corpus, separator: np.ndarray | None) -> None:
    """Warn of rows that would hold two separators between documents, or none."""
    ends = np.array([(ids[0], ids[-1]) for ids in sample_documents(corpus, SAMPLED_DOCUMENTS)], np.int64).reshape(-1, 2)
    name = f"{corpus.location}: " if corpus.location else ""
    if separator is None:
        bare = int((~np.isin(ends, list(corpus.tokenizer.special_ids))).all(axis=1).sum())
        if bare > _COMMON * len(ends):
            message = (
                f"{name}{bare} of {len(ends)} sampled documents have no special token at either end, so with "
                f"add_separator=False nothing marks where they meet. Leave that option out if none has one. "
                f"Otherwise, {_END_ALL}"
            )
            warnings.warn(message, DataWarning, stacklevel=2)
    elif (doubled := int((ends[:, 1] == separator[0]).sum())) > _COMMON * len(ends):
        message = (
            f"{name}{doubled} of {len(ends)} sampled documents already end in "
            f"{corpus.tokenizer.pieces(separator.tolist())[0]!r}, and across_documents=True adds a second one. "
            "Give ml.Chunks add_separator=False (rows.add_separator=false) to add none."
        )
        warnings.warn(message + f" For the others, {_END_ALL}" * (doubled < len(ends)), DataWarning, stacklevel=2)


def sample_documents(corpus: Corpus, wanted: int) -> list[np.ndarray]:
    """Documents from all over the corpus. Checksums are skipped, since only a warning depends on them.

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
