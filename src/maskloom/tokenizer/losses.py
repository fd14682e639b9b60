"""How much of a text a tokenizer turns into its unknown token, and how much it drops without a trace.

Both are counted in characters, since one unknown token may stand for a whole phrase. Long texts are sampled.
"""

from collections import Counter
from collections.abc import Iterator, Sequence
from itertools import pairwise
from typing import TYPE_CHECKING

import numpy as np

from maskloom.tokenizer.vocabulary import Vocabulary

if TYPE_CHECKING:
    from maskloom.tokenizer.engines.encoder import Encoder

_REACH = 128
"""Characters sampled on either side of a place."""
_GOLDEN = (5**0.5 - 1) / 2


def unknown_share(texts: Sequence[str], encoder: "Encoder", unk_id: int) -> float:
    """Of the characters other than whitespace."""
    unknown = total = 0.0
    for text, weight in _sample(texts, 64):
        found = encoder.reference.library.encode(text, add_special_tokens=False)
        spans = [text[start:end] for id, (start, end) in zip(found.ids, found.offsets, strict=True) if id == unk_id]
        unknown += weight * len(_unspaced("".join(spans)))
        total += weight * len(_unspaced(text))
    return unknown / total if total else 0.0


def dropped_share(texts: Sequence[str], encoder: "Encoder", vocabulary: Vocabulary) -> tuple[float, str]:
    """Of the characters that the normalizer leaves; and the commonest of those dropped."""

    def counted(text: str) -> str:
        text = text.replace(vocabulary.space or " ", " ")
        return text.strip() if encoder.keeps_spaces else _unspaced(text)

    sample, normalizer, surfaces = list(_sample(texts, 256)), encoder.reference.library.normalizer, vocabulary.surfaces
    tokens, sentences, documents = encoder.encode([text for text, _ in sample], "none")
    dropped, total, missing = 0.0, 0.0, Counter[str]()
    for (text, weight), (start, end) in zip(sample, pairwise(sentences[documents]), strict=True):
        ids = tokens[start:end].tolist()
        left = normalizer.normalize_str(text) if normalizer else text
        total += weight * len(left)
        given, kept = counted(left), counted(b"".join([surfaces[id] for id in ids]).decode(errors="ignore"))
        if len(kept) < len(given) and vocabulary.unk not in ids:
            dropped += weight * (len(given) - len(kept))
            missing += Counter(given) - Counter(kept)
    return dropped / total if total else 0.0, "".join(character for character, _ in missing.most_common(5))


def _unspaced(text: str) -> str:
    return "".join(text.split())


def _sample(texts: Sequence[str], places: int) -> Iterator[tuple[str, float]]:
    """Passages, each with the weight of one of its characters. Texts that are short enough are taken whole."""
    ends = np.cumsum([0, *map(len, texts)])
    if ends[-1] <= 4 * _REACH * places:
        yield from ((text, 1.0) for text in texts)
        return
    # Not at even steps, which could keep time with records that alternate.
    for place in (np.arange(places) * _GOLDEN % 1 * ends[-1]).astype(np.int64).tolist():
        number = int(np.searchsorted(ends, place, "right")) - 1
        text, at = texts[number], place - int(ends[number])
        start, end = max(at - _REACH, 0), at + _REACH
        # On to the nearest spaces, since half a word may be unknown where the whole is not.
        start = text.rfind(" ", max(start - _REACH, 0), start) + 1 or (start if start > _REACH else 0)
        space = text.find(" ", end, end + _REACH)
        passage = text[start : end + _REACH if space < 0 else space]
        yield passage, 1 / len(passage)
