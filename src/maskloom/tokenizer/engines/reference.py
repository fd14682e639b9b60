"""The `tokenizers` library as the engine that defines the right ids."""

from functools import cached_property, lru_cache
from itertools import chain

import msgspec
import numpy as np
import tokenizers

from maskloom.errors import InputError
from maskloom.inputs.joined_texts import SEPARATOR, JoinedTexts
from maskloom.tokenizer.engines.engine import EngineOutput, offsets_of


class Reference:
    """Handles any tokenizer, at about 1 MB a second and with 100 bytes of memory for each byte of a text.

    The library has two ways to a special token. With `matches`, it searches the text for them first. With `looks_up`,
    its model may find one in the vocabulary, as Unigram does. With neither, text that spells one stays text.
    """

    def __init__(self, json: str, *, matches: bool = False, looks_up: bool = False) -> None:
        self.json, self._matches, self.looks_up = json, matches, looks_up
        self._remembered = lru_cache(1 << 18)(self.ids)

    @cached_property
    def library(self) -> tokenizers.Tokenizer:
        """A `tokenizers.Tokenizer` that adds no framing."""
        definition = msgspec.json.decode(self.json)
        definition["post_processor"] = None
        model = definition["model"]
        if model["type"] != "BPE" and not self.looks_up:
            # Models other than BPE look text up in their vocabulary, so special tokens need names that no text has.
            specials = [token for token in definition["added_tokens"] if token["special"]]
            names = {token["content"]: f"\0 special \U0010ffff {token['id']}" for token in specials}
            for token in specials:
                token["content"] = names[token["content"]]
            if model["type"] == "Unigram":
                model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
            else:
                model["vocab"] = {names.get(piece, piece): id for piece, id in model["vocab"].items()}
                model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
        library = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
        library.encode_special_tokens = not self._matches
        return library

    def ids(self, part: bytes) -> list[int]:
        return self._encoding(part.lstrip(SEPARATOR)).ids

    def encode_words(self, texts: JoinedTexts, begins: np.ndarray, ends: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of ranges of `texts.data`, and how many each has."""
        words = [texts.data[begin:end] for begin, end in zip(begins.tolist(), ends.tolist(), strict=True)]
        ids = [self._remembered(word) if len(word) <= 64 else self.ids(word) for word in words]
        return np.fromiter(chain.from_iterable(ids), np.uint32), np.fromiter(map(len, ids), np.int64, len(ids))

    def locate(self, part: bytes, marks: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The ids of `part`, and how many of them end at or before each of the byte offsets in `marks`."""
        encoding = self._encoding(part)
        ids = np.array(encoding.ids, np.uint32)
        if not len(marks):
            return ids, marks
        characters = np.flatnonzero(np.frombuffer(part, np.uint8) & 0xC0 != 0x80)
        ends = np.maximum.accumulate(np.array([end for _, end in encoding.offsets], np.int64))
        return ids, np.searchsorted(ends, np.searchsorted(characters, marks), "right")

    def word_starts(self, part: bytes, boundaries: np.ndarray) -> np.ndarray:
        """bool for each token: whether a boundary lies before it. One that lies inside a token joins its two words."""
        starts, ends = np.array(self._encoding(part).offsets, np.int64).reshape(-1, 2).T
        covered = np.maximum.accumulate(np.append(0, ends))[:-1]
        return np.searchsorted(boundaries, covered) < np.searchsorted(boundaries, starts, "right")

    def encode(self, texts: JoinedTexts, marks: np.ndarray) -> EngineOutput:
        own_marks = np.split(marks, np.searchsorted(marks, texts.begins[1:]))
        found = [
            self.locate(part, own - at) for part, own, at in zip(texts.parts, own_marks, texts.begins, strict=True)
        ]
        bounds = offsets_of([len(ids) for ids, _ in found])
        within = np.concatenate([counts for _, counts in found])
        return EngineOutput(np.concatenate([ids for ids, _ in found]), bounds, bounds[texts.part_of(marks)] + within)

    def _encoding(self, part: bytes) -> tokenizers.Encoding:
        try:
            return self.library.encode(part.decode(), add_special_tokens=False)
        except Exception as error:
            raise InputError(
                f"the tokenizer fails on the text that starts {part[:40].decode(errors='ignore')!r} ({error}). "
                "Check that its vocabulary holds its unknown token."
            ) from None
