"""Word boundaries from ids alone.

Each id has one byte of flags. Bits 0-2 are the classes that the token can continue, bits 4-6 the classes that can
continue it: token b continues the word of token a exactly when `(flags[a] >> 4) & flags[b] & 7` is not zero.
Bit 3 is ORDINARY, and bit 7 UNSPACED.
"""

import re
import unicodedata
from functools import lru_cache

import numpy as np

from maskloom.kernels import ORDINARY
from maskloom.tokenizer.vocabulary import Vocabulary

LETTER, DIGIT, SYMBOL = 1, 2, 4
ANY = LETTER | DIGIT | SYMBOL
UNSPACED = 128
"""The token is in a script that puts no spaces between words."""

# By their first bytes in UTF-8, since a token may hold no more: Thai and Lao; Myanmar and Khmer; kana and Han.
_UNSPACED = re.compile(rb"\xe0[\xb8-\xbb]|\xe1[\x80-\x82\x9e\x9f]|\xe3[\x81-\x83]|[\xe4-\xe9]")
_SYMBOL_BLOCKS = (b"\xc2", b"\xe2", b"\xe3\x80", b"\xef\xbc", b"\xf0\x9f")
_RESERVED = re.compile(r"\[unused\d+\]|<unused\d+>|madeupword\d+|<\|reserved_\w+\|>|<extra_id_\d+>")


def token_flags(vocabulary: Vocabulary, special_ids: frozenset[int]) -> np.ndarray:
    """uint8 [vocab_size]."""
    if vocabulary.suffix:
        pairs = [(ANY, 0 if surface.endswith(b" ") else ANY) for surface in vocabulary.surfaces]
    elif vocabulary.byte_level and not vocabulary.prefix:
        pairs = list(map(_byte_classes, vocabulary.surfaces))
    else:
        pairs = [(ANY * (not text[:1].isspace()), ANY * (text[-1:] != b"\n")) for text in vocabulary.surfaces]
    flags = np.array([ORDINARY | head | tail << 4 for head, tail in pairs], np.uint8)
    flags[[id for id, surface in enumerate(vocabulary.surfaces) if _UNSPACED.search(surface)]] |= UNSPACED
    flags[list(vocabulary.added)] = ORDINARY
    flags[list(special_ids)] = 0
    return flags


def _byte_classes(surface: bytes) -> tuple[int, int]:
    """A token may hold part of a character. Such an end fits anything, which keeps a character's bytes together."""
    text = surface.decode(errors="surrogateescape")
    if not text:
        return 0, 0
    head = _class(text[0])
    if head == ANY and surface[0] >= 0xC0:
        head = SYMBOL if surface.startswith(_SYMBOL_BLOCKS) else LETTER
    # A space that no token has together with the next letter still belongs to that letter's word.
    return head, ANY if text == " " else _class(text[-1])


@lru_cache(None)
def _class(character: str) -> int:
    category = unicodedata.category(character)
    if category == "Cs":
        return ANY
    return 0 if character.isspace() else {"L": LETTER, "M": LETTER, "N": DIGIT}.get(category[0], SYMBOL)


def replaceable(vocabulary: Vocabulary, special_ids: frozenset[int]) -> np.ndarray:
    """bool [vocab_size]: the ids fit to be random replacements.

    Special, reserved and unused ids are left out: text never has them, so a model would spot them as replacements.
    """
    usable = np.array([piece != "" and not _RESERVED.fullmatch(piece) for piece in vocabulary.pieces])
    usable[list(special_ids)] = False
    return usable
