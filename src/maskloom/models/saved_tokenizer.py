"""Writes a loader's tokenizer beside a model, for `AutoTokenizer` and `pipeline`."""

import json
from contextlib import suppress
from pathlib import Path

from maskloom.errors import Error
from maskloom.models.kinds import Model, max_tokens
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary


def save_tokenizer(folder: Path, tokenizer: Tokenizer, model: Model, seq_len: int) -> None:
    """Does nothing if the folder has a tokenizer with this vocabulary, since the user may have added to it."""
    if (folder / "tokenizer_config.json").exists():
        with suppress(Error):
            if same_vocabulary(tokenizer, Tokenizer(folder), may_add=True):
                return
    settings = {"model_max_length": seq_len, **tokenizer_settings(tokenizer, model)}
    folder.mkdir(parents=True, exist_ok=True)
    (folder / "tokenizer.json").write_text(tokenizer.json, encoding="utf-8")
    (folder / "tokenizer_config.json").write_text(json.dumps(settings, indent=2) + "\n", encoding="utf-8")


def tokenizer_settings(tokenizer: Tokenizer, model: Model) -> dict[str, object]:
    """The tokenizer_config.json for this model. It has a length limit if the model has one."""
    config = getattr(model, "config", None)
    config = config.get_text_config() if config is not None and hasattr(config, "get_text_config") else config
    settings = tokenizer.config()
    if config and max_tokens(model):
        settings["model_max_length"] = max_tokens(model)
    if not getattr(config, "type_vocab_size", 0):  # GPT-2 would take token types for words, and add their embeddings
        settings["model_input_names"] = ["input_ids", "attention_mask"]
    return settings
