"""Word boundaries from ids alone.

Each id has one byte of flags. Bits 0-2 are the classes that the token can continue, bits 4-6 the classes that can
continue it: token b continues the word of token a exactly when `(flags[a] >> 4) & flags[b] & 7` is not zero.
"""

import re
import unicodedata
from functools import cache
from typing import TYPE_CHECKING

import numpy as np

if TYPE_CHECKING:
    from maskloom.tokenizer.vocabulary import Vocabulary

ORDINARY = 8
"""Set for every token that is not special."""

LETTER, DIGIT, SYMBOL = 1, 2, 4
ANY = LETTER | DIGIT | SYMBOL

_RESERVED = re.compile(r"\[unused\d+\]|<unused\d+>|madeupword\d+|<\|reserved_\w+\|>|<extra_id_\d+>")


def token_flags(vocabulary: "Vocabulary", special_ids: frozenset[int]) -> np.ndarray:
    """uint8 [vocab_size]."""
    if vocabulary.suffix:
        pairs = [(ANY, 0 if surface.endswith(b" ") else ANY) for surface in vocabulary.surfaces]
    elif vocabulary.byte_level and not vocabulary.prefix:
        pairs = list(map(_byte_classes, vocabulary.surfaces))
    else:
        pairs = [(0 if surface[:1].isspace() else ANY, ANY) for surface in vocabulary.surfaces]
    flags = np.array([ORDINARY | head | tail << 4 for head, tail in pairs], np.uint8)
    flags[list(vocabulary.added)] = ORDINARY
    flags[list(special_ids)] = 0
    return flags


def _byte_classes(surface: bytes) -> tuple[int, int]:
    text = surface.decode(errors="surrogateescape")
    return (_class(text[0]), _class(text[-1])) if text else (0, 0)


@cache
def _class(character: str) -> int:
    category = unicodedata.category(character)
    if category == "Cs":
        return ANY
    return 0 if character.isspace() else LETTER if category[0] in "LM" else DIGIT if category[0] == "N" else SYMBOL


def replacement_ids(vocabulary: "Vocabulary", special_ids: frozenset[int]) -> np.ndarray:
    """int32, ascending: the ids that text can hold."""
    usable = np.array([piece != "" and not _RESERVED.fullmatch(piece) for piece in vocabulary.pieces])
    usable[list(special_ids)] = False
    return np.flatnonzero(usable).astype(np.int32)
