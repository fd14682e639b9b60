"""The documents that an input chunk gives."""

import re
from dataclasses import dataclass, field
from itertools import compress

import numpy as np

from maskloom.inputs.fields import Id, Kept
from maskloom.inputs.reading import Reading, Skip, skip_or_fail
from maskloom.inputs.ready_ids import known_ids, outside_vocabulary

_LONG_TITLE = 300
_BLANK_LINE = re.compile(r"\n[^\S\n]*\n\s*")


@dataclass
class Documents:
    """Texts that a tokenizer can take, or records of ready ids. Each has its line and id."""

    texts: list[str] = field(default_factory=list)
    tokens: np.ndarray | None = None
    ends: np.ndarray | None = None
    """For ready ids, instead of `texts`: all records' ids, each within the vocabulary, and where each record ends."""
    lines: list[int] = field(default_factory=list)
    ids: list[Id] = field(default_factory=list)
    kept: list[list[Kept]] = field(default_factory=list)
    """Each document's kept fields. Empty if no field is kept."""
    skips: list[Skip] = field(default_factory=list)
    long_titles: int = 0
    """How many of the titles dropped were too long to look like one."""

    def take_ids(
        self, tokens: np.ndarray, ends: np.ndarray, file: str | None, reading: Reading, *, numbered: bool, padding: int
    ) -> None:
        """Set `tokens` and `ends`. A record with an id outside the vocabulary, other than `padding`, is a bad one."""
        self.tokens, self.ends = tokens, ends
        if not len(tokens) or 0 <= tokens.min() <= tokens.max() < known_ids(reading).vocab_size:
            return
        places = np.flatnonzero((tokens < 0) | (tokens >= known_ids(reading).vocab_size) & (tokens != padding))
        records, firsts = np.unique(np.searchsorted(ends, places, "right"), return_index=True)
        for record, id in zip(records.tolist(), tokens[places[firsts]].tolist(), strict=True):
            bad = outside_vocabulary(id, reading)
            self.skips.append(skip_or_fail(bad, file, self.lines[record], reading, numbered))
        sound, lengths = ~np.isin(np.arange(len(ends)), records), np.diff(ends, prepend=0)
        self.tokens, self.ends = tokens[np.repeat(sound, lengths)], np.cumsum(lengths[sound])
        self.lines, self.ids = list(compress(self.lines, sound)), list(compress(self.ids, sound))
        self.kept = list(compress(self.kept, sound))

    def drop_titles(self) -> None:
        """The title is the first paragraph, or the first line of a text that has no blank line."""
        for number, whole in enumerate(self.texts):
            text = whole.lstrip()
            blank = _BLANK_LINE.search(text)
            body = text[blank.end() :] if blank and blank.end() < len(text) else text.partition("\n")[2].lstrip()
            self.long_titles += len(whole) - len(body) > _LONG_TITLE
            self.texts[number] = body
