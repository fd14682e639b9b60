"""What all engines share: their output, and a guard for characters on which they may disagree."""

import unicodedata
from collections.abc import Callable, Sequence
from typing import NamedTuple

import numpy as np

from maskloom.inputs.joined_texts import JoinedTexts


class Encoded(NamedTuple):
    """D documents of S sentences in all. A document with no tokens has no sentences."""

    tokens: np.ndarray
    """The ids, back to back: uint16 where the vocabulary fits, else uint32."""
    sentences: np.ndarray
    """int64 [S + 1], strictly increasing from 0 to `len(tokens)`."""
    documents: np.ndarray
    """int64 [D + 1], indices into `sentences`."""


class EngineOutput(NamedTuple):
    """An engine's result for joined texts and marks. Marks are ascending byte offsets, such as sentence starts."""

    ids: np.ndarray
    bounds: np.ndarray
    """int64 [texts + 1]: each text's range of `ids`."""
    marks: np.ndarray
    """int64: how many of `ids` end at or before each mark."""


def offsets_of(sizes: Sequence[int] | np.ndarray) -> np.ndarray:
    """int64 [len(sizes) + 1]: where each item starts when they lie back to back, and where the last one ends."""
    offsets = np.zeros(len(sizes) + 1, np.int64)
    np.cumsum(sizes, dtype=np.int64, out=offsets[1:])
    return offsets


_UNSEEN, _SAFE, _UNSAFE = range(3)


def is_settled(character: str) -> bool:
    """Whether every version of Unicode since 3.2 can be expected to treat `character` alike."""
    category = unicodedata.category(character)
    return category != "Cn" and category == unicodedata.ucd_3_2_0.category(character)


class CharacterGuard:
    """Finds the characters that an engine must not be given: engines are built on different versions of Unicode.

    Asks `is_safe` once about each character outside ASCII.
    """

    def __init__(self, is_safe: Callable[[str], bool]) -> None:
        self._is_safe = is_safe
        self._verdicts = np.full(0x110000, _UNSEEN, np.uint8)

    def unsafe_places(self, texts: JoinedTexts) -> np.ndarray:
        places, codes = texts.wide_characters
        for code in set(codes[self._verdicts.take(codes) == _UNSEEN].tolist()):
            self._verdicts[code] = _SAFE if self._is_safe(chr(code)) else _UNSAFE
        return places[self._verdicts.take(codes) == _UNSAFE]
