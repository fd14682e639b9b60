"""A WordPiece tokenizer from BERT's vocab.txt."""

import re
from pathlib import Path
from typing import Any

from maskloom.errors import InputError

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")


def wordpiece_definition(path: Path, text: str, configs: list[dict[str, Any]]) -> dict[str, Any]:
    """The tokenizer.json of a file with a token on each line."""
    # Not `splitlines`: U+2028 and U+0085 are tokens in some vocabularies.
    lines = text.split("\n" if "\n" in text else "\r")
    pieces = [line.rstrip("\r\t ") for line in lines]
    vocab = {piece: id for id, piece in enumerate(pieces) if piece}
    settings = {key: value for config in reversed(configs) for key, value in config.items() if value is not None}
    unk = settings.get("unk_token", "[UNK]")
    unk = unk.get("content") if isinstance(unk, dict) else unk
    unk = next((name for name in (unk, "[UNK]", "<unk>") if isinstance(name, str) and name in vocab), None)
    if unk is None:
        raise InputError(
            f"{path}: no line reads [UNK], so this is not a WordPiece vocabulary, which has one token on each line. "
            "Give a vocab.txt or a tokenizer.json."
        )
    return definition(
        vocab,
        unk,
        lowercase=settings.get("do_lower_case", not _is_cased(vocab)),
        strip_accents=settings.get("strip_accents"),
        split_chinese=settings.get("tokenize_chinese_chars", True),
    )


def _is_cased(vocab: dict[str, int]) -> bool:
    """Uncased vocabularies have capitals too, in markers such as [CLS] and <S> and in a few stray symbols."""
    words = [piece for piece in vocab if not re.fullmatch(r"\[.+\]|<.+>", piece)]
    return sum(word != word.lower() for word in words) > len(words) // 200


def definition(
    vocab: dict[str, int], unk: str, *, lowercase: bool, strip_accents: bool | None, split_chinese: bool = True
) -> dict[str, Any]:
    options = {"single_word": False, "lstrip": False, "rstrip": False, "normalized": False, "special": True}
    specials = sorted({*SPECIALS, unk} & vocab.keys(), key=vocab.__getitem__)
    return {
        "version": "1.0",
        "added_tokens": [{"id": vocab[token], "content": token, **options} for token in specials],
        "normalizer": {
            "type": "BertNormalizer",
            "clean_text": True,
            "handle_chinese_chars": split_chinese,
            "strip_accents": strip_accents,
            "lowercase": lowercase,
        },
        "pre_tokenizer": {"type": "BertPreTokenizer"},
        "post_processor": None,
        "decoder": {"type": "WordPiece", "prefix": "##", "cleanup": True},
        "model": {
            "type": "WordPiece",
            "unk_token": unk,
            "continuing_subword_prefix": "##",
            "max_input_chars_per_word": 100,
            "vocab": vocab,
        },
    }
