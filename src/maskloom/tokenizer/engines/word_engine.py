"""The engines that cut text into words, and encode each distinct word only once.

`WordEngine` is for tokenizers that never look across whitespace, such as BERT's, XLM-R's and T5's. `MarkedEngine` is
for SentencePiece's BPE, as in Llama 2 and Gemma, which does, but whose vocabulary tells where it never can.
"""

import numpy as np

from maskloom.inputs.joined_texts import SEPARATOR, JoinedTexts
from maskloom.tokenizer.definition import WHITESPACE_SPLITTERS, Definition, steps
from maskloom.tokenizer.engines import preparing
from maskloom.tokenizer.engines.engine import EngineOutput
from maskloom.tokenizer.engines.reference import Reference
from maskloom.tokenizer.engines.subwords import FallbackBPE, SubwordModel, Unigram, WordPiece
from maskloom.tokenizer.engines.word_cache import WordCache, cut_words

_LOCAL_NORMALIZERS = {"BertNormalizer", "NFC", "NFD", "NFKC", "NFKD", "Lowercase", "StripAccents", "Nmt", "Precompiled"}


def works_by_word(definition: Definition) -> bool:
    splitters = steps(definition["pre_tokenizer"])
    ordinary = [token for token in definition["added_tokens"] if not token["special"]]
    return (
        bool(splitters)
        and splitters[0]["type"] in WHITESPACE_SPLITTERS
        and all(step.get("prepend_scheme") != "first" for step in splitters)
        and all(step["type"] in _LOCAL_NORMALIZERS for step in steps(definition["normalizer"]))
        and all(token["content"].isascii() and token["content"].split() == [token["content"]] for token in ordinary)
    )


class CachingEngine:
    """Without a `model`, new words go to the reference."""

    model: SubwordModel | None
    _preparer: preparing.Preparer

    def __init__(self, reference: Reference, parts: np.ndarray) -> None:
        """`parts[a, b]`: whether a word may start at the byte b after an a."""
        self._reference, self._parts = reference, parts
        parts[SEPARATOR[0], :], parts[:, SEPARATOR[0]] = 0, 1  # a text's first word starts with the separator
        self._cache = WordCache(self._encode_words)

    def _encode_words(self, texts: JoinedTexts, begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        if self.model is None:
            return self._reference.encode_words(texts, begins, ends)
        ids, _, offsets = self.model.encode(self._preparer.prepare(texts, begins, ends))
        return ids, np.diff(offsets)

    def encode(self, texts: JoinedTexts, marks: np.ndarray, cuts_at_marks: bool = False) -> EngineOutput:
        cuts = cut_words(texts, self._parts, marks if cuts_at_marks else marks[:0])
        ids, offsets = self._cache.encode(texts, cuts)
        words = np.searchsorted(cuts, marks, "right") - 1
        token_marks = offsets[words]
        inside = np.flatnonzero(cuts[words] != marks)
        if len(inside):
            token_marks[inside] += self._tokens_before(texts, cuts, words[inside], marks[inside])
        return EngineOutput(ids, np.append(0, offsets[np.searchsorted(cuts, texts.ends)]), token_marks)

    def _tokens_before(self, texts: JoinedTexts, cuts: np.ndarray, words: np.ndarray, marks: np.ndarray) -> np.ndarray:
        """How many of the tokens of each mark's word end at or before it."""
        words, owners = np.unique(words, return_inverse=True)
        begins, ends, counts = cuts[words], cuts[words + 1], np.empty(len(marks), np.int64)
        doubtful = np.ones(len(words), bool)
        if self.model is not None:
            prepared = self._preparer.prepare(texts, begins, ends)
            _, token_ends, offsets = self.model.encode(prepared)
            doubtful, of_token = prepared.doubtful, np.repeat(np.arange(len(words)), np.diff(offsets))
            places = begins[of_token] + np.where(doubtful[of_token], 1, prepared.sources[token_ends - 1])
            counts = np.searchsorted(places, marks, "right") - offsets[owners]
        for index in np.flatnonzero(doubtful).tolist():
            part = texts.data[begins[index] : ends[index]].lstrip(SEPARATOR)
            own = slice(*np.searchsorted(owners, [index, index + 1]))
            counts[own] = self._reference.locate(part, marks[own] - ends[index] + len(part))[1]
        return counts


class WordEngine(CachingEngine):
    def __init__(self, definition: Definition, reference: Reference) -> None:
        kinds = [step["type"] for step in (*steps(definition["normalizer"]), definition["pre_tokenizer"]) if step]
        adds_words = not all(token["special"] for token in definition["added_tokens"])
        self._is_bert = kinds == ["BertNormalizer", "BertPreTokenizer"] and not adds_words
        self._preparer = preparing.by_library(definition)
        self.model = None if adds_words else _subword_model(definition, reference)
        # SentencePiece's rules are the tokenizer's own, and may delete a control character, joining what it parted.
        spaces = [byte for byte in b" \n\t\r" if "Precompiled" not in kinds or self._preparer.is_space(chr(byte))]
        self._is_space, parts = np.isin(np.arange(256), [*spaces, SEPARATOR[0]]), np.zeros((256, 256), np.uint8)
        parts[:, spaces] = 1
        if self._is_bert:
            parts[:, ord("!") : ord("/") + 1] = 1  # so that "word," and "word)" share one entry
        super().__init__(reference, parts)

    def encode(self, texts: JoinedTexts, marks: np.ndarray, cuts_at_marks: bool = False) -> EngineOutput:
        marks = marks - (self._is_space[texts.array[marks - 1]] & ~self._is_space[texts.array[marks]])
        # A mark follows whitespace or punctuation, and BERT parts words at both.
        return super().encode(texts, marks, cuts_at_marks or self._is_bert)


def _subword_model(definition: Definition, reference: Reference) -> SubwordModel | None:
    model = definition["model"]
    hidden = set() if reference.looks_up else {token["content"] for token in definition["added_tokens"]}
    if model["type"] == "WordPiece" and model["unk_token"] in model["vocab"]:
        return WordPiece(model, hidden)
    if model["type"] == "Unigram" and model["unk_id"] is not None and not model["byte_fallback"]:
        return Unigram(model, hidden, reference)
    return None


_MARK = "▁"
_REPLACE = {"type": "Replace", "pattern": {"String": " "}, "content": _MARK}
_PREPEND = {"type": "Prepend", "prepend": _MARK}
_SPLIT = {"type": "Split", "pattern": {"String": " "}, "behavior": "MergedWithPrevious", "invert": False}
"""Gemma's pre-tokenizer. It does nothing, since the normalizer has replaced every space."""


def marking_of(definition: Definition) -> preparing.Preparer | None:
    """The Preparer of a SentencePiece BPE. None for other tokenizers."""
    model, normalizers = definition["model"], steps(definition["normalizer"])
    splitters = [step for step in steps(definition["pre_tokenizer"]) if step != _SPLIT or not normalizers]
    if model["type"] != "BPE" or not model["byte_fallback"]:
        return None
    if any(model[name] for name in ("continuing_subword_prefix", "end_of_word_suffix", "dropout", "ignore_merges")):
        return None
    vocab = model["vocab"]
    if not all(f"<0x{byte:02X}>" in vocab or (byte < 128 and chr(byte) in vocab) for byte in range(256)):
        return None
    if _MARK not in vocab or any("<0x" in piece and len(piece) > 6 for piece in vocab):  # bytes might be merged
        return None
    if not splitters and normalizers in ([_REPLACE], [_PREPEND, _REPLACE]):
        prefix = preparing.TEXT_START_ALWAYS if len(normalizers) > 1 else preparing.NEVER
        return preparing.with_marked_spaces(_MARK, prefix, divides=False)
    if [(step["type"], step.get("replacement")) for step in splitters] == [("Metaspace", _MARK)] and (
        normalizers in ([], [_REPLACE])
    ):
        prefix = preparing.NEVER if splitters[0]["prepend_scheme"] == "never" else preparing.TEXT_START
        return preparing.with_marked_spaces(_MARK, prefix, divides=splitters[0]["split"])
    return None


class MarkedEngine(CachingEngine):
    """The engine for SentencePiece's BPE. It does not look for added tokens: `SpecialEngine` does that."""

    def __init__(self, definition: Definition, preparer: preparing.Preparer, reference: Reference) -> None:
        self._preparer, self.model = preparer, FallbackBPE(definition["model"])
        parts = np.zeros((256, 256), np.uint8)
        parts[:, list(b" \n,.)")] = parts[ord("\n"), :] = 1
        # No merge joins two bytes that no token has side by side. A mark in the text counts as a space does.
        tokens, mark = SEPARATOR.join(map(str.encode, definition["model"]["vocab"])), _MARK.encode()
        for spelling in (tokens, tokens.replace(mark, b" ")):
            spelled = np.frombuffer(spelling, np.uint8)
            parts[spelled[:-1], spelled[1:]] = 0
        parts[mark[-1]] &= parts[ord(" ")]
        super().__init__(reference, parts)
