"""Telling markers between texts, such as <|endoftext|>, from a text that mentions one."""

import re
from collections import Counter
from collections.abc import Iterable, Mapping, Sequence

from maskloom.errors import InputError
from maskloom.tokenizer import Tokenizer

_USUAL = ("<|endoftext|>", "<|end_of_text|>", "</s>", "<eos>")
"""These are markers whatever the tokenizer."""
_FEW = 3
_SENTENCE_END = re.compile(r"""[.!?…。！？]["'”’)]?\s?\Z""")
_STRUCK_OUT = re.compile(r"[^\s>] ?<s>[^<\n]*\Z")
"""HTML has a </s> too."""


def count_end_markers(texts: Sequence[str], tokenizer: Tokenizer, spelled: Iterable[str], keep: bool) -> Counter[str]:
    """The markers that will become letters. `spelled` are the tokenizer's own special tokens in `texts`."""
    placeholders = tokenizer.pieces([id for id in (tokenizer.unk_id, tokenizer.mask_id) if id is not None])
    tokens = {*spelled, *_USUAL}.difference(placeholders, tokenizer.count_spelled_specials(_USUAL) if keep else ())
    counts = Counter[str]()
    # Searching for one character is some ten times faster, and most text has none.
    holding = {first: [text for text in texts if first in text] for first in {token[0] for token in tokens}}
    for token in tokens:
        for text in [text for text in holding[token[0]] if token in text]:
            places = [found.span() for found in re.finditer(re.escape(token), text)]
            between = sum(_is_between_texts(text, *place) for place in places)
            at_an_end = text.lstrip().startswith(token) or text.rstrip().endswith(token)
            if between * 2 > len(places) and (between > 1 or at_an_end or "\n" not in text.strip()):
                counts[token] += between
    return counts


def _is_between_texts(text: str, start: int, end: int) -> bool:
    before, after = text[max(0, start - 200) : start].rpartition("\n")[2], text[end : end + 20].partition("\n")[0]
    if text[start:end] == "</s>" and _STRUCK_OUT.search(before):
        return False
    if not after.strip():
        return True
    if before[-1:].isalnum() and after[0].isalnum():
        return True
    goes_on = after[0] in ",.:;)" or (after[0] == " " and after[1:2].islower() and not text[0].islower())
    return not goes_on and (not before or bool(_SENTENCE_END.search(before[-3:])))


def ending_at_markers(texts: list[str], tokenizer: Tokenizer) -> list[str]:
    """Without the white space after a closing marker, which would hide from a loader that the text has its end."""
    markers = tuple(tokenizer.pieces([id for id in (tokenizer.eos_id, tokenizer.sep_id) if id is not None]))
    return [text.rstrip() if text.rstrip().endswith(markers) else text for text in texts]


def refuse_end_markers(markers: Mapping[str, int], documents: int, tokenizer: Tokenizer) -> None:
    """A few in a large input are taken for quotations."""
    if sum(markers.values()) < max(_FEW, documents / 100):
        return
    token, count = Counter(markers).most_common(1)[0]
    remedy = "Give --special-tokens keep to make each that one token"
    if not tokenizer.count_spelled_specials([token]):
        remedy = "This tokenizer has no such token. Write the texts without it, each as a line of JSON Lines"
    raise InputError(
        f"{token} stands between texts {count:,} times, and would be learnt as its letters. "
        f"{remedy}, or give --special-tokens text if the letters are meant."
    )
