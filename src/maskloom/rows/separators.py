"""Warning of rows that would hold two separators between documents, or none."""

import warnings

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.errors import DataWarning

SAMPLED_DOCUMENTS = 128
SAMPLED_BLOCKS = 32
_COMMON = 0.1

_END_ALL = 'ml.export(corpus, folder, "megatron", append_eos=True) writes a copy in which all end in eos.'


def check_separators(corpus: Corpus, blocks: np.ndarray, separator: np.ndarray | None) -> None:
    """`blocks` are records of a Block's fields. The cost does not grow with the corpus."""
    ends = _sample_ends(corpus, blocks)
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


def _sample_ends(corpus: Corpus, blocks: np.ndarray) -> np.ndarray:
    """int64 [N, 2]: the first and last id of documents from all over the corpus."""
    ends = []
    sampled = _spread(blocks, SAMPLED_BLOCKS).tolist()
    for number, first, end in sampled:
        shard = corpus.shards[number]
        for document in _spread(corpus.kept(shard, first, end), SAMPLED_DOCUMENTS // len(sampled)).tolist():
            _, offsets = shard.offsets(document, document + 1)
            if offsets[-1] > offsets[0]:  # unchecked, as two ids are not worth summing their ranges
                ends.append((shard.tokens[offsets[0]], shard.tokens[offsets[-1] - 1]))
    return np.array(ends, np.int64).reshape(-1, 2)


def _spread(values: np.ndarray, most: int) -> np.ndarray:
    return values[np.linspace(0, len(values) - 1, min(most, len(values))).round().astype(np.int64)]
