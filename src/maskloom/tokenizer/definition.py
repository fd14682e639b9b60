"""The shape of a tokenizer.json, as far as maskloom reads or writes it."""

from typing import Any, TypedDict


class AddedToken(TypedDict):
    id: int
    content: str
    single_word: bool
    lstrip: bool
    rstrip: bool
    normalized: bool
    special: bool


class Model(TypedDict, total=False):
    """Which keys there are depends on `type`: "WordPiece", "WordLevel", "BPE" or "Unigram"."""

    type: str
    vocab: Any
    """Tokens and their ids. Unigram has a list of tokens and their scores."""
    merges: list[str] | list[list[str]]
    unk_token: str
    unk_id: int
    continuing_subword_prefix: str
    end_of_word_suffix: str
    max_input_chars_per_word: int
    byte_fallback: bool
    ignore_merges: bool
    dropout: float | None


Step = dict[str, Any]
"""A normalizer, pre-tokenizer, post-processor or decoder. Each `type` has keys of its own."""


class Definition(TypedDict, total=False):
    """One that the `tokenizers` library has saved has every key."""

    version: str
    truncation: None
    padding: None
    added_tokens: list[AddedToken]
    normalizer: Step | None
    pre_tokenizer: Step | None
    post_processor: Step | None
    decoder: Step | None
    model: Model


def steps(component: Step | None) -> list[Step]:
    """A normalizer, pre-tokenizer or decoder as a flat list."""
    if component is None:
        return []
    if component["type"] != "Sequence":
        return [component]
    return [step for parts in component.values() if isinstance(parts, list) for part in parts for step in steps(part)]


def added_token(content: str, id: int, special: bool = True) -> AddedToken:
    return AddedToken(
        id=id, content=content, single_word=False, lstrip=False, rstrip=False, normalized=not special, special=special
    )
