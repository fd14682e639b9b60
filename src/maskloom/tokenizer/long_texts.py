"""Cutting a long text into pieces whose ids, one after another, are those of the whole."""

import re
from collections.abc import Callable, Iterable, Iterator
from itertools import islice

PIECE_BYTES = 1 << 20

_CONTEXT_BYTES = 512
_TRIES = 8
_PLACES = (
    re.compile(rb"[^\s] [^\s]"),
    re.compile(rb"[^\s]\s{1,8}[^\s]"),
    # Before punctuation, in ASCII or from the blocks of Chinese and Japanese.
    re.compile(rb"[0-9A-Za-z\x80-\xbf](?:[!-/:-@\[-`{-~]|\xe3\x80|\xef\xbc)"),
)
_IN_WHITESPACE = re.compile(rb"\s\s")


def pieces(data: bytes, ids: Callable[[bytes], list[int]], drops_spaces: bool = False) -> Iterator[tuple[int, int]]:
    """Ranges of about `PIECE_BYTES`, or longer where there is no place to cut.

    Cuts lie between words, and each is tried out with `ids` on the text around it. Only a tokenizer that
    `drops_spaces` can be cut within a run of whitespace: another's tokens may depend on the whole run.
    """
    places = (*_PLACES, _IN_WHITESPACE) if drops_spaces else _PLACES
    begin = 0
    for target in range(PIECE_BYTES, len(data), PIECE_BYTES):
        if cut := _find_cut(data, places, target, ids):
            yield begin, cut[0]
            begin = cut[1]
    yield begin, len(data)


def surroundings(data: bytes, begin: int, end: int) -> tuple[int, int]:
    """The range widened by some context, in whole characters."""
    begin, end = max(begin - _CONTEXT_BYTES, 0), min(end + _CONTEXT_BYTES, len(data))
    while data[begin] & 0xC0 == 0x80:
        begin -= 1
    while end < len(data) and data[end] & 0xC0 == 0x80:
        end += 1
    return begin, end


def _find_cut(
    data: bytes, places: Iterable[re.Pattern[bytes]], target: int, ids: Callable[[bytes], list[int]]
) -> tuple[int, int] | None:
    for pattern in places:
        for match in islice(pattern.finditer(data, target, target + PIECE_BYTES // 2), _TRIES):
            cut = match.start() + 1
            begin, end = surroundings(data, cut, cut)
            whole, left = ids(data[begin:end]), ids(data[begin:cut])
            # Some tokenizers put a space before every text, and so bring the dropped one back.
            for resume in (cut, cut + 1) if data[cut] == ord(" ") else (cut,):
                if left + ids(data[resume:end]) == whole:
                    return cut, resume
    return None
