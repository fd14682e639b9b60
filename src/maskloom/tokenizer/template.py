"""The special tokens that frame a sequence."""

import json
from dataclasses import dataclass
from typing import Any

from maskloom.errors import InputError


@dataclass(frozen=True)
class Template:
    """A sequence is `prefix A suffix`; a pair is `pair_prefix A pair_middle B pair_suffix`."""

    prefix: tuple[int, ...] = ()
    suffix: tuple[int, ...] = ()
    pair_prefix: tuple[int, ...] = ()
    pair_middle: tuple[int, ...] = ()
    pair_suffix: tuple[int, ...] = ()
    second_type: int = 0
    """The token type of B."""

    @property
    def ids(self) -> set[int]:
        return {*self.prefix, *self.suffix, *self.pair_prefix, *self.pair_middle, *self.pair_suffix}


def probe_template(post_processor: dict[str, Any] | None, name: str) -> Template:
    """Watch a post-processor frame two tokens. They get ids that no vocabulary has, so they can be found again."""
    import tokenizers

    first, second = 2**31 - 2, 2**31 - 1
    probe = {
        "post_processor": post_processor,
        "model": {"type": "WordLevel", "vocab": {"a": first, "b": second}, "unk_token": "a"},
    }
    framer = tokenizers.Tokenizer.from_str(json.dumps(probe))
    single, encoding = tuple(framer.encode("a").ids), framer.encode("a", "b")
    pair = tuple(encoding.ids)
    if single.count(first) != 1 or [id for id in pair if id >= first] != [first, second]:
        raise InputError(f"{name}: its post-processor drops, repeats or swaps the text. Remove it from the tokenizer.")
    at, a, b = single.index(first), pair.index(first), pair.index(second)
    return Template(single[:at], single[at + 1 :], pair[:a], pair[a + 1 : b], pair[b + 1 :], encoding.type_ids[b])


def bert_post_processor(cls: tuple[str, int], sep: tuple[str, int]) -> dict[str, Any]:
    """`cls A sep` and `cls A sep B sep`, from each token's text and id."""

    def special(token: tuple[str, int], type_id: int) -> dict[str, Any]:
        return {"SpecialToken": {"id": token[0], "type_id": type_id}}

    single = [special(cls, 0), {"Sequence": {"id": "A", "type_id": 0}}, special(sep, 0)]
    return {
        "type": "TemplateProcessing",
        "single": single,
        "pair": [*single, {"Sequence": {"id": "B", "type_id": 1}}, special(sep, 1)],
        "special_tokens": {text: {"id": text, "ids": [id], "tokens": [text]} for text, id in (cls, sep)},
    }
