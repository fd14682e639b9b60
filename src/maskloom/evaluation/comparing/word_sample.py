"""Cuts documents into passages and words, and draws a sample of them. All of it depends on the text alone."""

import heapq
import re
from collections.abc import Iterable, Iterator
from typing import NamedTuple

import numpy as np
import xxhash
from tokenizers.pre_tokenizers import BertPreTokenizer

from maskloom.inputs.word_breaks import word_boundaries

# Thai and Lao, Myanmar, Khmer, kana, and Han.
_UNSPACED = re.compile("[\u0e00-\u0eff\u1000-\u109f\u1780-\u17ff\u3040-\u30ff\u3400-\u9fff]")
_WORD = re.compile(r"\S{1,32}")
"""A longer run, such as a URL or a protein, counts as several words."""
_CUTS = re.compile(r".*(?:[.!?](?=\s)|[。！？]|\S(?=\s*\n))", re.DOTALL), re.compile(r".*\S(?=\s)", re.DOTALL)


class Excerpt(NamedTuple):
    """A passage. Its words cover it: each takes the space before it."""

    document: int
    """A hash of the document's text, so that copies count as one."""
    text: str
    ends: np.ndarray
    is_drawn: np.ndarray
    """For each word, its end and whether it is scored."""

    def halves(self) -> list["Excerpt"]:
        half = len(self.ends) // 2
        cut = self.ends[half - 1]
        return [
            Excerpt(self.document, self.text[:cut], self.ends[:half], self.is_drawn[:half]),
            Excerpt(self.document, self.text[cut:], self.ends[half:] - cut, self.is_drawn[half:]),
        ]


def word_ends(text: str, *, bare: bool = False) -> np.ndarray:
    """Words end at spaces, and with `bare` at punctuation too. In scripts that have no spaces, ICU finds them."""
    if not text.isascii() and 3 * len(_UNSPACED.findall(text)) > len(text):
        ends = [end for end in word_boundaries(text, "icu")[1:].tolist() if not text[end - 1].isspace()]
    elif bare:
        ends = [end for _, (_, end) in BertPreTokenizer().pre_tokenize_str(text)]
    else:
        ends = [match.end() for match in _WORD.finditer(text)]
    return np.array([*ends[:-1], len(text)], np.int64)


def _passages(document: str, size: int) -> Iterator[str]:
    """At most `size` characters each. They end at a sentence if that leaves half as many, or else at a word."""
    start = 0
    while len(document) - start > size:
        cuts = (pattern.match(document, start + size // 2, start + size + 1) for pattern in _CUTS)
        end = min(next((cut.end() for cut in cuts if cut), len(document)), start + size)
        yield document[start:end]
        start = end
    yield document[start:]


def draw(documents: Iterable[str], count: int, size: int, seed: int, *, whole: bool) -> list[Excerpt]:
    """`count` words, each as likely as any other, or `whole` passages with that many. Only the sample is in memory."""
    random = np.random.default_rng(seed)
    kept: list[tuple[float, int, int, int, Excerpt]] = []  # a heap of: key, passage, first word, words, the passage
    total = number = 0
    for document in documents:
        digest = xxhash.xxh3_64_intdigest(document.encode())
        for text in filter(str.strip, _passages(document, size)):
            number += 1
            # A word has the key of its last character, so most passages are passed over before their words are found.
            keys = random.random(1 if whole else len(text))
            least = kept[0][0] if total >= count else 0
            if keys.max() <= least:
                continue
            ends = word_ends(text)
            excerpt = Excerpt(digest, text, ends, np.zeros(len(ends), bool))
            keys, words = (keys, len(ends)) if whole else (keys[ends - 1], 1)
            for first in np.flatnonzero(keys > least).tolist():
                heapq.heappush(kept, (keys[first], number, first, words, excerpt))
                total += words
            while kept and total - kept[0][3] >= count:
                total -= heapq.heappop(kept)[3]
    drawn = {}
    for _, number, first, words, excerpt in kept:
        excerpt.is_drawn[first : first + words] = True
        drawn[number] = excerpt
    return [drawn[number] for number in sorted(drawn)]
