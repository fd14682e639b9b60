"""Word boundaries in a text, for scripts in which the tokens don't show them."""

import re

import numpy as np

from maskloom.errors import import_extra

WORDS = ("icu", "spaces")
_PARTS = re.compile(r"\s+|\S+")


def word_boundaries(text: str, words: str) -> np.ndarray:
    """int64, ascending, in characters, with 0. A space belongs to the word after it, as it does in tokens."""
    parts = import_extra("icu4py.breakers", "icu").WordBreaker(text, "und") if words == "icu" else _PARTS.findall(text)
    sizes = np.array([(len(part), part[-1] != " ") for part in parts], np.int64).reshape(-1, 2)
    return np.append(0, np.cumsum(sizes[:, 0])[sizes[:, 1] == 1])
