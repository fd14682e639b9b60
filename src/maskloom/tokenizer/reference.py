"""The `tokenizers` library as the engine that defines the right ids."""

from typing import Any

import msgspec
import tokenizers


def load_reference(json: str) -> Any:
    """A `tokenizers.Tokenizer` for which text that spells a special token is text."""
    definition = msgspec.json.decode(json)
    model = definition["model"]
    specials = [token for token in definition["added_tokens"] if token["special"]]
    # These models look any stretch of text up in their vocabulary, so special tokens need names that no text has.
    if model["type"] != "BPE":
        names = {token["content"]: f"\0 special \U0010ffff {token['id']}" for token in specials}
        for token in specials:
            token["content"] = names[token["content"]]
        if model["type"] == "Unigram":
            model["vocab"] = [(names.get(piece, piece), score) for piece, score in model["vocab"]]
        else:
            model["vocab"] = {names.get(piece, piece): id for piece, id in model["vocab"].items()}
            model["unk_token"] = names.get(model["unk_token"], model["unk_token"])
    definition["post_processor"] = None
    reference = tokenizers.Tokenizer.from_str(msgspec.json.encode(definition).decode())
    reference.encode_special_tokens = True
    return reference
