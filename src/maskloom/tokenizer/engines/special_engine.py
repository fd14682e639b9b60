"""The engine that finds special or other added tokens in the text. A fast engine encodes what lies between."""

import re
from collections.abc import Iterator
from itertools import groupby

import numpy as np

from maskloom.inputs.joined_texts import JoinedTexts
from maskloom.tokenizer.definition import AddedToken, Definition, steps
from maskloom.tokenizer.engines.byte_engine import ByteEngine
from maskloom.tokenizer.engines.engine import EngineOutput, offsets_of
from maskloom.tokenizer.engines.word_engine import CachingEngine

_BRACKETED = re.compile(r"<[^\s<>\[\]]+>|\[[^\s<>\[\]]+\]")
"""No two tokens of this form can overlap in a text."""
_WHITESPACE = "\t\n\v\f\r \x85\xa0\u1680\u2028\u2029\u202f\u205f\u3000" + "".join(map(chr, range(0x2000, 0x200B)))
"""Unicode's whitespace, which the library strips. Python's `strip` takes four more control characters."""


def works_between_specials(definition: Definition) -> bool:
    """Whether the library finds a special token just where the text spells one, whatever else was added."""
    specials = [token for token in definition["added_tokens"] if token["special"]]
    ordinary = [token for token in definition["added_tokens"] if not token["special"]]
    spelled = "\0".join(token["content"] for token in specials)
    # The library takes the other added tokens out of the text first, and then those that are `normalized`.
    are_first = not any(token["normalized"] for token in specials)

    def is_apart(token: AddedToken) -> bool:
        text = token["content"]
        return (are_first and token["normalized"]) or bool(
            _BRACKETED.fullmatch(text) or not (re.search(r"[\s<>\[\]]", text) or text in spelled)
        )

    return (
        bool(specials)
        and all(_BRACKETED.fullmatch(token["content"]) for token in specials)
        and not any(token["single_word"] for token in definition["added_tokens"])
        and (are_first or not steps(definition["normalizer"]))
        and all(map(is_apart, ordinary))
    )


def works_between_added(definition: Definition) -> bool:
    """Whether the library finds all added tokens in one pass over raw text, and encodes each gap as its own text."""
    added, splitters = definition["added_tokens"], steps(definition["pre_tokenizer"])
    return not any(token["single_word"] or token["normalized"] or token["rstrip"] for token in added) and all(
        step.get("prepend_scheme") != "first" for step in splitters
    )


class SpecialEngine:
    def __init__(self, added: list[AddedToken], between: CachingEngine | ByteEngine, keeps_specials: bool) -> None:
        """A special token that is not kept stays text, and hides any other token that it overlaps."""
        self._between = between
        spelled = {token["content"].encode(): token for token in added}
        self._specials = {text: token for text, token in spelled.items() if keeps_specials or not token["special"]}
        # The longest token matches. Branching on the first byte spares trying each at every place.
        groups = groupby(sorted(spelled, key=lambda text: (text[0], -len(text))), lambda text: text[:1])
        endings = {first: b"|".join(re.escape(text[1:]) for text in group) for first, group in groups}
        self._pattern = re.compile(b"|".join(re.escape(first) + b"(?:%s)" % rest for first, rest in endings.items()))
        self._is_first = bytes(np.isin(np.arange(256), [text[0] for text in spelled]))

    def _matches(self, data: bytes) -> Iterator[re.Match[bytes]]:
        """Like `finditer`, but ten times as fast over text with no matches."""
        end = 0
        for start in np.flatnonzero(np.frombuffer(data.translate(self._is_first), bool)).tolist():
            if start >= end and (match := self._pattern.match(data, start)):
                end = match.end()
                yield match

    def encode(self, texts: JoinedTexts, marks: np.ndarray) -> EngineOutput:
        matches = [match for match in self._matches(texts.data) if match[0] in self._specials]
        if not matches:
            return self._between.encode(texts, marks)
        tokens = [self._specials[match[0]] for match in matches]
        starts, stops = np.array([match.span() for match in matches]).T
        # A gap runs from the start of a text or the end of a special token to the next of either.
        begins, ends = np.sort(np.append(texts.begins, stops)), np.sort(np.append(texts.ends, starts))
        before: np.ndarray = ends.searchsorted(np.asarray(starts))
        for token, left in zip(tokens, before.tolist(), strict=True):
            if token["lstrip"]:
                kept = texts.data[begins[left] : ends[left]].decode().rstrip(_WHITESPACE)
                ends[left] = begins[left] + len(kept.encode())
            if token["rstrip"]:
                kept = texts.data[begins[left + 1] : ends[left + 1]].decode().lstrip(_WHITESPACE)
                begins[left + 1] = ends[left + 1] - len(kept.encode())
        gaps = JoinedTexts([texts.data[a:b] for a, b in zip(begins.tolist(), ends.tolist(), strict=True)])

        owners = np.searchsorted(begins, marks, "right") - 1
        inside = (marks > begins[owners]) & (marks < ends[owners])
        ids, bounds, within = self._between.encode(gaps, (marks - begins[owners] + gaps.begins[owners])[inside])
        token_marks = bounds[owners + (marks > begins[owners])]
        token_marks[inside] = within
        earlier = offsets_of(np.bincount(before, minlength=len(begins)))  # the special tokens before each gap
        ids = np.insert(ids, bounds[before + 1], [token["id"] for token in tokens])
        firsts = np.append(np.searchsorted(begins, texts.begins), len(begins))
        return EngineOutput(ids, (bounds + earlier)[firsts], token_marks + earlier[owners])
