"""Engines are built on different versions of Unicode, and so disagree about recent characters."""

import unicodedata
from collections.abc import Callable

import numpy as np

from maskloom.text.sentences_bytes import JoinedTexts

_UNSEEN, _SAFE, _UNSAFE = range(3)


def is_settled(character: str) -> bool:
    """Whether every version of Unicode since 3.2 can be expected to treat `character` alike."""
    category = unicodedata.category(character)
    return category != "Cn" and category == unicodedata.ucd_3_2_0.category(character)


class CharacterGuard:
    """Finds the characters that an engine must not be given. Asks `is_safe` once about each outside ASCII."""

    def __init__(self, is_safe: Callable[[str], bool]) -> None:
        self._is_safe = is_safe
        self._verdicts = np.full(0x110000, _UNSEEN, np.uint8)

    def unsafe_places(self, texts: JoinedTexts) -> np.ndarray:
        places, codes = texts.wide_characters
        for code in set(codes[self._verdicts.take(codes) == _UNSEEN].tolist()):
            self._verdicts[code] = _SAFE if self._is_safe(chr(code)) else _UNSAFE
        return places[self._verdicts.take(codes) == _UNSAFE]
