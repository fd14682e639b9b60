"""Warning of rows that would hold two separators between documents, or none."""

import warnings

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.errors import DataWarning

SAMPLED_DOCUMENTS = 128
SAMPLED_PLACES = 32
_COMMON = 0.1

_END_ALL = 'ml.export(corpus, folder, "megatron", append_eos=True) writes a copy in which all end in eos.'


def check_separators(corpus: Corpus, separator: np.ndarray | None) -> None:
    """The cost does not grow with the corpus."""
    ends = _sample_ends(corpus)
    name = f"{corpus.path}: " if corpus.path else ""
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


def _sample_ends(corpus: Corpus) -> np.ndarray:
    """int64 [N, 2]: the first and last id of documents from all over the corpus. A split is as its whole corpus."""
    count = len(corpus.stored if corpus.selected is None else corpus.selected)
    # A few neighbours at each place, which share their pages and checksums.
    places, each = np.linspace(0, count, SAMPLED_PLACES, endpoint=False), SAMPLED_DOCUMENTS // SAMPLED_PLACES
    sample = np.unique((places.astype(np.int64)[:, None] + np.arange(each)) % count)
    ends = []
    for shard, _, documents in corpus.stored.by_shard(sample if corpus.selected is None else corpus.selected[sample]):
        for document in documents.tolist():
            _, offsets = shard.offsets(document, document + 1)
            if offsets[-1] > offsets[0]:  # unchecked, as two ids are not worth summing their ranges
                ends.append((shard.tokens[offsets[0]], shard.tokens[offsets[-1] - 1]))
    return np.array(ends, np.int64).reshape(-1, 2)
