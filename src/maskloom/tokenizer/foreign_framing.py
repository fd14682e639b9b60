"""Telling that ready ids were made by another tokenizer, from the special tokens that it put around them.

Text may well start or end with the same word in every record. So only ids that are special in widely used
vocabularies count, or two neighbouring ids, and only where they do not occur inside the text too.
"""

import re

import numpy as np

from maskloom.tokenizer.tokenizer import Tokenizer

# BERT; RoBERTa, XLM-R and ESM; Llama 2 and DeBERTa; Gemma; ALBERT; ModernBERT; Llama 3.
_FRAMES = ((101, 102), (0, 2), (1, 2), (2, 1), (2, 3), (50281, 50282), (128000, 128001))
# GPT-2, ModernBERT, GPT-4, Llama 3 and Qwen.
_ENDS_OF_TEXT = (50256, 50282, 100257, 128001, 151643)
# No 2 as a start and no 0 as an end: byte-level vocabularies have "#" and "!" there.
_STARTS, _ENDS = (0, 1, 101, 50281, 128000, *_ENDS_OF_TEXT), (1, 2, 102, *_ENDS_OF_TEXT)
_FEW, _NEARLY_ALL, _SCANNED = 8, 0.9, 1 << 16


def foreign_framing(ids: np.ndarray, ends: np.ndarray, tokenizer: Tokenizer, flat: bool = False) -> str | None:
    """What shows that these records are another tokenizer's, and the remedy. None if nothing does.

    `ids` has the records back to back, without padding. With `flat`, they were cut at this tokenizer's separators.
    """
    own = tokenizer.special_ids - ({tokenizer.unk_id} - {tokenizer.eos_id})
    starts = np.append(0, ends[:-1])[: len(ends)]
    starts, ends = starts[ends - starts > 2], ends[ends - starts > 2]
    found = _at_edges(ids, starts, ends, own, tokenizer) or _inside(ids[:_SCANNED], own, flat)
    if not found or ids.max() >= tokenizer.vocab_size:  # such an id has an error of its own
        return None
    records = {ids[start:end].tobytes() for start, end in zip(starts[:256], ends[:256], strict=True)}
    if len(records) < _FEW <= len(starts):  # copies of a few records are no pattern
        return None
    if b'"' in (tokenizer.spellings[id] for id in found.values()):
        paired = [tokenizer.decode(np.frombuffer(record, ids.dtype)).count('"') % 2 == 0 for record in records]
        if np.mean(paired) >= _NEARLY_ALL:  # quotations
            return None
    named = " and ".join(f"{id} ({tokenizer.pieces([id])[0]!r})" for id in found.values())
    roles = ", ".join(f"{role}={id}" for role, id in found.items())
    return (
        f"its texts are framed by {named}, which {tokenizer.name} does not use for that, so another tokenizer made "
        f"these ids. Give that one. If this one is right and they are your own markers, give ml.Tokenizer(source, "
        f"{roles})."
    )


def _at_edges(
    ids: np.ndarray, starts: np.ndarray, ends: np.ndarray, own: frozenset[int], tokenizer: Tokenizer
) -> dict[str, int]:
    def marker(edges: np.ndarray) -> int:
        id = int(np.median(edges))
        count = np.count_nonzero(edges == id)
        if id in own or not 0 <= id < tokenizer.vocab_size or count < _NEARLY_ALL * len(edges):
            return -1
        at_edges = np.count_nonzero(ids[starts] == id) + np.count_nonzero(ids[ends - 1] == id)
        return id if at_edges >= _NEARLY_ALL * np.count_nonzero(ids == id) else -1

    if len(starts) < _FEW:
        return {}
    first, last = marker(ids[starts]), marker(ids[ends - 1])
    are_neighbours = min(first, last) >= 0 and 0 < abs(first - last) <= 2
    if (first, last) in _FRAMES or (are_neighbours and not _is_punctuation(tokenizer.spellings[first])):
        return {"cls": first, "sep": last}
    if first in _STARTS:
        return {"cls": first}
    return {"eos": last} if last in _ENDS else {}


def _is_punctuation(spelling: bytes) -> bool:
    """Brackets and quotation marks are neighbours in most vocabularies, and may enclose every text."""
    return bool(re.fullmatch(r"\W+", spelling.decode(errors="ignore")))


def _inside(ids: np.ndarray, own: frozenset[int], flat: bool) -> dict[str, int]:
    """Where many texts share a record, one's end is followed by the next one's start."""
    for first, last in _FRAMES:
        before = ids[:-1][ids[1:] == first]
        if len(before) >= _FEW and np.mean(before == last) >= _NEARLY_ALL and not {first, last} <= own:
            return {"cls": first, "sep": last}
    if flat and not np.isin(ids, list(own)).any():
        return next(({"eos": id} for id in _ENDS_OF_TEXT if np.count_nonzero(ids == id) >= _FEW), {})
    return {}
