"""Where a passage's target starts."""

from collections.abc import Iterable, Iterator

import numpy as np

from maskloom.evaluation.inputs import Document, encode, in_batches
from maskloom.tokenizer import Tokenizer


def split_passages(
    passages: Iterable[Document], tokenizer: Tokenizer, target: str
) -> Iterator[tuple[np.ndarray, np.ndarray]]:
    """Each passage's context and target, as ids. White space at the end of a text is no part of either.

    The last word is what follows the last space, as in the published LAMBADA figures.
    """
    for batch in in_batches(passage.rstrip() if isinstance(passage, str) else passage for passage in passages):
        wholes = encode(batch, tokenizer)
        if target == "token":
            starts = [max(0, len(ids) - 1) for ids in wholes]
        elif isinstance(batch[0], str):
            contexts = encode([str(text).rpartition(" ")[0] for text in batch], tokenizer)
            starts = [_shared(ids, context) for ids, context in zip(wholes, contexts, strict=True)]
        else:
            starts = [_last_space(ids, tokenizer) for ids in wholes]
        yield from ((ids[:start], ids[start:]) for ids, start in zip(wholes, starts, strict=True))


def without_trailing_space(ids: np.ndarray, tokenizer: Tokenizer) -> np.ndarray:
    while len(ids) and tokenizer.display(ids[-1:])[0].isspace():
        ids = ids[:-1]
    return ids


def _shared(ids: np.ndarray, context: np.ndarray) -> int:
    """How many ids the two start with. A token that straddles the space goes to the target."""
    length = min(len(ids), len(context))
    different = np.flatnonzero(ids[:length] != context[:length])
    return int(different[0]) if len(different) else length


def _last_space(ids: np.ndarray, tokenizer: Tokenizer) -> int:
    return next((place for place in range(len(ids) - 1, 0, -1) if " " in tokenizer.display(ids[place:][:1])[0]), 0)
