"""Which token is the mask, the padding and so on. A tokenizer.json does not say."""

import hashlib
import json
import numbers
from typing import Any

from maskloom.errors import OptionError
from maskloom.tokenizer.vocabulary import Vocabulary

CONVENTIONAL = {
    "mask": ("[MASK]", "<mask>", "<|mask|>"),
    "pad": ("[PAD]", "<pad>", "<|pad|>", "<|padding|>"),
    "cls": ("[CLS]", "<cls>"),
    "sep": ("[SEP]", "<sep>"),
    "eos": ("</s>", "<eos>", "[EOS]", "<|end_of_text|>", "<|endoftext|>"),
    "unk": ("[UNK]", "<unk>"),
}
ROLES = tuple(CONVENTIONAL)


def digest_of(definition: bytes, roles: dict[str, int | None]) -> str:
    """A tokenizer's identity: its canonical tokenizer.json and its roles."""
    digest = hashlib.sha256(definition)
    digest.update(json.dumps({role: roles[role] for role in ROLES}).encode())
    return digest.hexdigest()


def given_id(role: str, value: object, vocabulary: Vocabulary, name: str) -> int:
    """The id of the token that a user named for `role`."""
    if isinstance(value, str):
        if value in vocabulary.ids:
            return vocabulary.ids[value]
        raise OptionError(
            f"{role}={value!r} is not a token of {name}. Name one that is, or add it first: call add_special_tokens on "
            "the transformers tokenizer, pass that object, and resize the model's embeddings."
        )
    if isinstance(value, numbers.Integral) and not isinstance(value, bool) and vocabulary.has(int(value)):
        return int(value)
    raise OptionError(f"{role}={value!r} must be a token of {name} or its id, from 0 to {len(vocabulary.pieces) - 1}.")


def declared_id(role: str, configs: list[dict[str, Any]], vocabulary: Vocabulary) -> int | None:
    """The id that the files beside the tokenizer give `role`, or else that its tokens' names suggest."""
    for config in configs:
        token = config.get(f"{role}_token")
        token = token.get("content") if isinstance(token, dict) else token
        if isinstance(token, str) and token in vocabulary.ids:
            return vocabulary.ids[token]
    if role == "unk" and vocabulary.unk is not None:
        return vocabulary.unk
    for config in configs:
        id = config.get(f"{role}_token_id")
        id = id[0] if isinstance(id, list) and id else id
        # Models' configs often carry defaults that were never fitted to the tokenizer and name an ordinary token.
        if type(id) is int and id in vocabulary.marked_special:
            return id
    ids = [vocabulary.ids[token] for token in CONVENTIONAL[role] if token in vocabulary.ids]
    # A learned vocabulary may hold "</s>" as plain HTML, so a name alone counts only where nothing is marked.
    return next((id for id in ids if id in vocabulary.added or not vocabulary.marked_special), None)
