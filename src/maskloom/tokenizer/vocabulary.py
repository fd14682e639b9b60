"""What a tokenizer.json says about each id, read without the `tokenizers` library."""

import re
from functools import cached_property

from maskloom.errors import InputError
from maskloom.tokenizer.definition import BYTE_OF_LETTER, WHITESPACE_SPLITTERS, Definition, steps

MARKER = re.compile(r"\[\S+\]|<\S+>")
"""How special tokens are spelled."""

_FALLBACK_BYTE = re.compile(r"<0x[0-9A-F]{2}>")


class Vocabulary:
    def __init__(self, definition: Definition) -> None:
        model = definition["model"]
        vocab = model["vocab"]
        entries = list(vocab.items()) if isinstance(vocab, dict) else [(row[0], id) for id, row in enumerate(vocab)]
        entries += [(token["content"], token["id"]) for token in definition["added_tokens"]]
        self.ids: dict[str, int] = dict(entries)
        size = max(self.ids.values(), default=-1) + 1
        if size > 2 * len(entries) + 1_000_000:
            raise InputError(f"the tokenizer has {len(entries)} tokens, but ids up to {size - 1}. Correct those ids.")
        self.pieces = [""] * size
        """Each id's token; empty for an id that has none."""
        for piece, id in entries:
            self.pieces[id] = piece
        self.added: set[int] = {token["id"] for token in definition["added_tokens"]}
        self.marked_special: set[int] = {token["id"] for token in definition["added_tokens"] if token["special"]}
        self.unk = model.get("unk_id", self.ids.get(model["unk_token"]) if "unk_token" in model else None)

        splitters = steps(definition.get("pre_tokenizer"))
        parts = [*steps(definition.get("normalizer")), *splitters, *steps(definition.get("decoder"))]
        self.byte_level = any(step["type"] == "ByteLevel" for step in parts)
        self.byte_fallback = bool(model.get("byte_fallback"))
        self.prefix: str = model.get("continuing_subword_prefix") or ""
        """Marks a token that continues a word."""
        self.suffix: str = model.get("end_of_word_suffix") or ""
        """Marks a token that ends a word."""
        spaces = [step["replacement"] for step in parts if step["type"] == "Metaspace"]
        spaces += [step["content"] for step in parts if step["type"] == "Replace" and step["content"] == "▁"]
        self.space: str = spaces[0] if spaces else ""
        """Stands for a space, and so marks a token that starts a word."""
        splits_at_spaces = any(step["type"] in WHITESPACE_SPLITTERS for step in splitters)
        self.drops_spaces = splits_at_spaces and not (self.byte_level or self.space)
        spaced = self.prefix or model["type"] == "WordLevel" or self.drops_spaces
        self._before_word = b" " if spaced and not self.suffix else b""

    def has(self, id: int) -> bool:
        return 0 <= id < len(self.pieces) and self.pieces[id] != ""

    @cached_property
    def surfaces(self) -> list[bytes]:
        """Each token as the bytes that it adds to running text, with the spaces that its markers stand for."""
        surfaces = list(map(self._surface, self.pieces))
        for id in self.added:
            surfaces[id] = self._before_word + self.pieces[id].encode()
        return surfaces

    def _surface(self, piece: str) -> bytes:
        before = after = b""
        if self.suffix and piece.endswith(self.suffix):
            piece, after = piece[: -len(self.suffix)], b" "
        if self.prefix and piece.startswith(self.prefix) and piece != self.prefix:
            piece = piece[len(self.prefix) :]
        elif piece:
            before = self._before_word
        if self.byte_level:
            return before + piece.translate(BYTE_OF_LETTER).encode("latin-1", "replace") + after
        if self.byte_fallback and _FALLBACK_BYTE.fullmatch(piece):
            return bytes([int(piece[3:5], 16)])
        return before + (piece.replace(self.space, " ") if self.space else piece).encode() + after
