"""A WordPiece tokenizer from BERT's vocab.txt."""

import re
from pathlib import Path
from typing import Any

from maskloom.errors import InputError
from maskloom.tokenizer.vocabulary import added_token

SPECIALS = ("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]")

_LIKE_BERT = re.compile(r"\w*(Bert|Electra|Encoder|Reader|LayoutLM|Lxmert)Tokenizer(Fast)?")


def wordpiece_definition(path: Path, text: str, configs: list[dict[str, Any]], added: dict[str, Any]) -> dict[str, Any]:
    """The tokenizer.json of a file with a token on each line. `added` holds what added_tokens.json does."""
    # Not `splitlines`: U+2028 and U+0085 are tokens in some vocabularies.
    lines = text.split("\n" if "\n" in text else "\r")
    pieces = [line.rstrip("\r\t ") for line in lines]
    # Of a repeated line the last counts, as in Google's code.
    ids = {piece: id for id, piece in enumerate(pieces) if piece}
    vocab = {piece: ids[piece] for piece in sorted(ids, key=ids.__getitem__)}
    settings = {key: value for config in reversed(configs) for key, value in config.items() if value is not None}
    unk = settings.get("unk_token", "[UNK]")
    unk = unk.get("content") if isinstance(unk, dict) else unk
    unk = next((name for name in (unk, "[UNK]", "<unk>") if isinstance(name, str) and name in vocab), None)
    if unk is None:
        raise InputError(
            f"{path}: no line reads [UNK], so this is not a WordPiece vocabulary, which has one token on each line. "
            "Give a vocab.txt or a tokenizer.json."
        )
    kind = str(settings.get("tokenizer_class", "BertTokenizer"))
    if not _LIKE_BERT.fullmatch(kind) or settings.get("do_basic_tokenize") is False:
        raise InputError(
            f"{path}: the config beside it asks for a {kind} that splits words otherwise than BERT does. "
            "Give a tokenizer.json, or the fast tokenizer that transformers loads."
        )
    found = definition(
        vocab,
        unk,
        lowercase=settings.get("do_lower_case", not _is_cased(vocab)),
        strip_accents=settings.get("strip_accents"),
        split_chinese=settings.get("tokenize_chinese_chars", True),
    )
    listed = settings.get("added_tokens_decoder", {})
    try:
        more = {int(id): added_token(token, int(id), special=False) for token, id in added.items()}
        more |= {int(id): added_token(t["content"], int(id), t.get("special", False)) for id, t in listed.items()}
    except (AttributeError, KeyError, TypeError, ValueError):
        raise InputError(
            f"{path}: the added tokens listed beside it are malformed. Save the tokenizer again."
        ) from None
    more |= {token["id"]: token for token in found["added_tokens"]}
    return found | {"added_tokens": [more[id] for id in sorted(more)]}


def _is_cased(vocab: dict[str, int]) -> bool:
    """Uncased vocabularies have capitals too, in markers such as [CLS] and <S> and in a few stray symbols."""
    words = [piece for piece in vocab if not re.fullmatch(r"\[.+\]|<.+>", piece)]
    return sum(word != word.lower() for word in words) > len(words) // 200


def definition(
    vocab: dict[str, int], unk: str, *, lowercase: bool, strip_accents: bool | None, split_chinese: bool = True
) -> dict[str, Any]:
    specials = sorted({*SPECIALS, unk} & vocab.keys(), key=vocab.__getitem__)
    return {
        "version": "1.0",
        "truncation": None,
        "padding": None,
        "added_tokens": [added_token(token, vocab[token]) for token in specials],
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
