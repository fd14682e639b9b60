"""The text that a corpus is scanned against: reading its items, and spelling each as a document might."""

import os
from collections.abc import Iterator, Sequence
from dataclasses import replace
from typing import Any, NamedTuple

import numpy as np

from maskloom.building.unframing import known_ids_of, unframed
from maskloom.corpus import Corpus
from maskloom.corpus.stored import is_corpus, open_corpus
from maskloom.errors import InputError, OptionError
from maskloom.inputs.find_inputs import find_inputs
from maskloom.inputs.reading import Reading, place
from maskloom.scanning.token_runs import RunIndex, RunSizes, index_runs, joined
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

_CHUNK_BYTES = 1 << 20
_LEADS = ("a ", "a\n", 'a "')
"""What may come before an item in a document, and change how its first word is spelled."""
_ENDINGS = ("\n", "\n\n", '"', "”", "'", ")", ",")
"""What may follow an item in a document, and make one token with the item's last punctuation."""


class Item(NamedTuple):
    place: str
    text: str | None
    """None for a bad record that was skipped."""


class Against(NamedTuple):
    items: list[Item]
    too_short: int
    unknown: int
    """Items of which every run holds the unknown token, so that they can match nothing."""
    skipped: int
    runs: RunIndex
    owners: np.ndarray
    """For each of the index's keys, the first item that has that run."""


def read_against(name: str, given: Any, readings: Sequence[Reading], tokenizer: Tokenizer, run: RunSizes) -> Against:
    """There is a Reading for each field that holds text."""
    if isinstance(given, Iterator) and len(readings) > 1:
        given = list(given)
    paths = given if isinstance(given, list) and all(isinstance(each, os.PathLike) for each in given) else [given]
    is_built = [isinstance(path, str | os.PathLike) and is_corpus(path) for path in paths]
    sources = [open_corpus(path) if built else path for path, built in zip(paths, is_built, strict=True)]
    sources = sources if any(is_built) else [given]
    read = [item for source in sources for reading in readings for item in _items(name, source, reading, tokenizer)]
    items = [item for item in read if item.text is not None]
    texts = [str(item.text).strip() for item in items]
    spelled = _encoded(texts, tokenizer)
    owners = [number for number, ids in enumerate(spelled) if len(ids) >= run.short]
    if not owners:
        raise InputError(
            f"against {name!r}: none of its {len(items):,} items has {run.short} tokens, and shorter ones occur by "
            "chance. Check --text-field, or give longer text."
        )
    too_short, unknown = len(items) - len(owners), sum(_is_unknown(spelled[number], run) for number in owners)
    if unknown == len(owners):
        raise InputError(
            f"against {name!r}: the corpus's tokenizer knows too little of every item for it to be found. Scan a "
            "corpus that was built with a tokenizer that knows this language."
        )
    spelled, owners = _spellings(texts, [(number, spelled[number]) for number in owners], tokenizer, run)
    tokens, starts = joined(spelled)
    index, runs = index_runs(tokens, starts, np.diff(starts) > run.short // 2, run)
    first_owners = np.full(len(index.keys), len(items))
    np.minimum.at(first_owners, runs.keys, np.array(owners)[np.searchsorted(starts, runs.places, "right") - 1])
    return Against(items, too_short, unknown, len(read) - len(items), index, first_owners)


def _is_unknown(ids: np.ndarray, run: RunSizes) -> bool:
    known_stretches = np.diff(np.flatnonzero(ids == run.unknown), prepend=-1, append=len(ids)) - 1
    return bool(known_stretches.max() < min(len(ids), run.long))


def _spellings(
    texts: list[str], alone: list[tuple[int, np.ndarray]], tokenizer: Tokenizer, run: RunSizes
) -> tuple[list[np.ndarray], list[int]]:
    """The ids that some items may have within a document, and whose each are. `alone` is their numbers and ids."""
    found = {ids.tobytes(): (ids, number) for number, ids in reversed(alone)}
    for lead in _LEADS:
        own = tokenizer.encode(lead.rstrip(" ")).tolist()
        after = _encoded([lead + texts[number] for number, _ in alone], tokenizer)
        led = [(number, ids) for (number, _), ids in zip(alone, after, strict=True) if ids[: len(own)].tolist() == own]
        whole = [(number, ids) for number, ids in led if len(ids) - len(own) <= run.long]
        for ending in _ENDINGS:
            ended = _encoded([lead + texts[number] + ending for number, _ in whole], tokenizer)
            for (number, ids), new in zip(whole, ended, strict=True):
                if new[: len(ids)].tolist() != ids.tolist():  # so its last token depends on what follows
                    led.append((number, ids[:-1]))
        for number, ids in led:
            found.setdefault(ids[len(own) :].tobytes(), (ids[len(own) :], number))
    return [ids for ids, _ in found.values()], [number for _, number in found.values()]


def _encoded(texts: list[str], tokenizer: Tokenizer) -> list[np.ndarray]:
    tokens, sentences, documents = tokenizer.encode_documents(texts, "none")
    return np.split(tokens, sentences[documents[1:]])[:-1]


def _items(name: str, given: Any, reading: Reading, tokenizer: Tokenizer) -> Iterator[Item]:
    if isinstance(given, Corpus):
        if not same_vocabulary(given.tokenizer, tokenizer):
            raise OptionError(f"against {name!r} has another tokenizer than the corpus. Give the text itself.")
        for number, ids in enumerate(given):
            yield Item(f"document {number}", "".join(tokenizer.display(ids)))
        return
    known = known_ids_of(tokenizer)
    reading = replace(reading, known_ids=known)
    for each in find_inputs(given, reading, splits="all"):
        for chunk in each.chunks(reading, _CHUNK_BYTES):
            found = chunk.documents(reading)
            texts, lines = found.texts, found.lines
            if found.tokens is not None and found.ends is not None:
                own = unframed(found.tokens, found.ends, known, True)
                texts = ["".join(tokenizer.display(ids)) for ids in np.split(own.tokens, np.cumsum(own.lengths))[:-1]]
                lines = [lines[record] for record in own.records.tolist()]
            elif chunk.layout == "file" and not reading.document_per and "\n" in "".join(texts).strip():
                # Its lines may be items, or it may be one text that is wrapped. Both are looked for.
                for line, text in enumerate(texts[0].split("\n"), 1):
                    if text.strip():
                        yield Item(place(chunk.file, line), text)
            yield from (Item(place(chunk.file, line), text) for line, text in zip(lines, texts, strict=True))
            yield from (Item(place(chunk.file, skip.line), None) for skip in found.skips)
