"""The engine for tokenizers that never look across whitespace, such as BERT's, XLM-R's and T5's."""

from typing import Any

import numpy as np

from maskloom.text.sentences_bytes import SEPARATOR, JoinedTexts
from maskloom.tokenizer.encoded import Tokens
from maskloom.tokenizer.reference import Reference
from maskloom.tokenizer.vocabulary import steps
from maskloom.tokenizer.word_cache import WordCache
from maskloom.tokenizer.wordpiece import load_tokie

_LOCAL_NORMALIZERS = {"BertNormalizer", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "Precompiled"}
_WHITESPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}


def works_by_word(definition: dict[str, Any]) -> bool:
    splitters = steps(definition["pre_tokenizer"])
    ordinary = [token for token in definition["added_tokens"] if not token["special"]]
    return (
        bool(splitters)
        and splitters[0]["type"] in _WHITESPACE_SPLITTERS
        and all(step.get("prepend_scheme") != "first" for step in splitters)
        and all(step["type"] in _LOCAL_NORMALIZERS for step in steps(definition["normalizer"]))
        and all(token["content"].isascii() and token["content"].split() == [token["content"]] for token in ordinary)
    )


class WordEngine:
    """Cuts text before whitespace, and has each distinct word encoded only once."""

    def __init__(self, definition: dict[str, Any], reference: Reference, dtype: type[np.unsignedinteger]) -> None:
        self._reference = reference
        self._is_bert = (
            definition["pre_tokenizer"]["type"] == "BertPreTokenizer"
            and [step["type"] for step in steps(definition["normalizer"])] == ["BertNormalizer"]
            and all(token["special"] for token in definition["added_tokens"])
        )
        self.tokie = load_tokie(definition, reference) if self._is_bert else None
        self._cache = WordCache((self.tokie or reference).encode_words, dtype)
        self._spaces = b" \n\t\r"
        if any(step["type"] == "Precompiled" for step in steps(definition["normalizer"])):
            # Its rules are the tokenizer's own, and may delete a control character, joining what it parted.
            normalize = reference.library.normalizer.normalize_str
            self._spaces = bytes(space for space in self._spaces if normalize(chr(space)).isspace())

    def encode(self, texts: JoinedTexts, marks: np.ndarray) -> Tokens:
        is_cut = texts.array == SEPARATOR[0]
        for space in self._spaces:
            is_cut |= texts.array == space
        marks = marks - (is_cut[marks - 1] & ~is_cut[marks])
        if self._is_bert:
            # A mark follows whitespace or punctuation, and BERT parts words at both.
            is_cut[marks] = True
            is_cut |= texts.array >> 4 == 2  # The punctuation from ! to /, so that "word," and "word)" share one entry.
        is_cut[texts.ends[-1] + 1 :] = False
        cuts = np.flatnonzero(is_cut)
        ids, offsets = self._cache.encode(texts, cuts)

        words = np.searchsorted(cuts, marks, "right") - 1
        token_marks = offsets[words]
        for word in set(words[cuts[words] != marks].tolist()):
            part = texts.data[cuts[word] : cuts[word + 1]].lstrip(SEPARATOR)
            inside = slice(*np.searchsorted(marks, [cuts[word] + 1, cuts[word + 1]]))
            token_marks[inside] += self._reference.locate(part, marks[inside] - cuts[word + 1] + len(part))[1]
        return Tokens(ids, np.append(0, offsets[np.searchsorted(cuts, texts.ends)]), token_marks)
