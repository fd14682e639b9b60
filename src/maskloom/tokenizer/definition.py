"""The shape of a tokenizer.json, as far as maskloom reads or writes it, and what its steps do to text."""

from typing import Any, TypedDict

_PRINTABLE = [*range(33, 127), *range(161, 173), *range(174, 256)]
_UNPRINTABLE = [byte for byte in range(256) if byte not in _PRINTABLE]
BYTE_OF_LETTER = {byte: byte for byte in _PRINTABLE} | {256 + place: byte for place, byte in enumerate(_UNPRINTABLE)}
"""Byte-level vocabularies spell each byte as one printable letter."""
_BYTES_OF_TEXT = {*b"\t\n\r", *range(0x20, 0xC0), *range(0xC2, 0xF1)}
WHITESPACE_SPLITTERS = {"BertPreTokenizer", "Whitespace", "WhitespaceSplit"}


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


def framing(ends: list[tuple[str, int]], second_type: int) -> Step:
    """The post-processor for `cls A sep` and `cls A sep B sep`, from the text and id of `cls` and of any `sep`."""
    cls, *separators = (text for text, _ in ends)

    def segment(name: str, type_id: int) -> list[Step]:
        ending = [{"SpecialToken": {"id": text, "type_id": type_id}} for text in separators]
        return [{"Sequence": {"id": name, "type_id": type_id}}, *ending]

    single = [{"SpecialToken": {"id": cls, "type_id": 0}}, *segment("A", 0)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": single + segment("B", second_type),
        "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]} for text, id in ends},
    }


def _removes(step: Step) -> bool:
    return step.get("behavior") == "Removed" or step["type"] == "CharDelimiterSplit"


def may_drop(definition: Definition) -> bool:
    """Whether more than whitespace can go missing. BPE with no unknown token skips what its vocabulary lacks."""
    model, splitters = definition["model"], steps(definition["pre_tokenizer"])
    if any(map(_removes, splitters)):
        return True
    if model["type"] != "BPE" or model["unk_token"] is not None:
        return False
    marked = model["continuing_subword_prefix"] or model["end_of_word_suffix"]
    letters = (chr(letter) for letter, byte in BYTE_OF_LETTER.items() if byte in _BYTES_OF_TEXT)
    by_byte = any(step["type"] == "ByteLevel" for step in splitters)
    return bool(marked) or not by_byte or not all(letter in model["vocab"] for letter in letters)


def keeps_spaces(definition: Definition) -> bool:
    """Whether the pre-tokenizer hands whitespace on to the model."""
    dropping = {*WHITESPACE_SPLITTERS, "UnicodeScripts"}
    return not any(_removes(step) or step["type"] in dropping for step in steps(definition["pre_tokenizer"]))
