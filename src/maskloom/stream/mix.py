"""A Mix: several corpora, or sets of records, in fixed shares."""

import copy
from collections.abc import Iterator, Mapping
from dataclasses import replace
from fractions import Fraction
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.errors import OptionError, StateError, check_number
from maskloom.examples import Examples
from maskloom.formats.records import Records
from maskloom.kernels.randomness import permute, root_key
from maskloom.recipe import Recipe
from maskloom.rows.framing import Framing
from maskloom.rows.spans import SPAN, RowSpans, join_spans
from maskloom.stream.state import checked_position
from maskloom.stream.stream import CorpusStream, Selection, Source, Stream, finish_reading

PERIOD = 65_536

_PART_FIELDS = ("position", "data", "tokenizer")
"""A saved state has a list for each part: its name, and then these."""


class Mix:
    """`Mix({"wiki": (a, 0.7), "code": (b, 0.3)})`: endless data, in which each part runs its own epochs.

    Weights are shares of rows, met exactly in each period of 65,536 positions. A state holds each name's position, so
    weights may change, and parts may come and go, on resume.
    """

    def __init__(self, parts: Mapping[str, tuple[Corpus | Records, float]]) -> None:
        example = 'as in ml.Mix({"wiki": (a, 0.7), "code": (b, 0.3)})'
        if not isinstance(parts, Mapping) or not parts:
            raise OptionError(f"Mix takes a mapping of names to data and a weight, {example}.")
        for name, part in parts.items():
            is_pair = isinstance(part, tuple | list) and len(part) == 2
            if not (isinstance(name, str) and name and is_pair and isinstance(part[0], Corpus | Records)):
                raise OptionError(f"the Mix part {name!r} must be a name with opened data and a weight, {example}.")
        self.parts = {
            name: (parts[name][0], check_number(f"{name}'s weight", parts[name][1], 0)) for name in sorted(parts)
        }
        self.quotas = _quotas({name: weight for name, (_, weight) in self.parts.items()})
        """Each name's rows in a period."""
        self.of_documents = all(isinstance(data, Corpus) for data, _ in self.parts.values())
        if not self.of_documents and any(isinstance(data, Corpus) for data, _ in self.parts.values()):
            raise OptionError("a Mix takes corpora or records, not both. Export the corpora as records first.")
        tokenizers = {data.tokenizer.digest: name for name, (data, _) in self.parts.items() if data.tokenizer}
        if len(tokenizers) > 1:
            names = " and ".join(map(repr, tokenizers.values()))
            raise OptionError(f"the Mix parts {names} have different tokenizers. Build them with the same one.")

    def __repr__(self) -> str:
        return f"Mix({', '.join(f'{name} {quota / PERIOD:.1%}' for name, quota in self.quotas.items())})"


def _quotas(weights: dict[str, float]) -> dict[str, int]:
    """By largest remainder."""
    total = sum(map(Fraction, weights.values()))
    if not total:
        raise OptionError("every weight of this Mix is 0. Give one part a weight above 0.")
    exact = {name: Fraction(weight) * PERIOD / total for name, weight in weights.items()}
    quotas = {name: int(share) for name, share in exact.items()}
    for name in sorted(exact, key=lambda name: quotas[name] - exact[name])[: PERIOD - sum(quotas.values())]:
        quotas[name] += 1
    for name, quota in quotas.items():
        if weights[name] and not quota:
            raise OptionError(f"{name!r} would never be drawn: its share is under 1 in {PERIOD:,}. Raise its weight.")
    return quotas


class MixStream(Stream):
    num_rows = None

    def __init__(self, mix: Mix, streams: dict[str, Stream], recipe: Recipe) -> None:
        self._names, self._streams = list(streams), list(streams.values())
        self.shape = self._streams[0].shape
        self.tokenizer = next((stream.tokenizer for stream in self._streams if stream.tokenizer), None)
        for name, stream in streams.items():
            if stream.shape != self.shape or (stream.tokenizer is None) != (self.tokenizer is None):
                raise OptionError(
                    f"the Mix parts {self._names[0]!r} and {name!r} must have rows of one shape and one tokenizer: "
                    f"they are {self.shape} and {stream.shape}."
                )
        self._quotas = np.array([mix.quotas[name] for name in streams])
        self._pattern = _pattern(self._quotas, recipe)
        self._turns = np.empty(PERIOD, np.int64)
        for part, quota in enumerate(self._quotas):
            self._turns[self._pattern == part] = np.arange(quota)
        self._offsets = np.zeros(len(streams), np.int64)
        self._known_from = 0
        self._absent: dict[str, Mapping[str, Any]] = {}
        """The states of parts that were dropped, for when they come back."""

    def select(self, positions: np.ndarray) -> Selection:
        self._check_known(int(positions[0]))
        periods, places = np.divmod(positions, PERIOD)
        parts = self._pattern[places]
        own = self._offsets[parts] + periods * self._quotas[parts] + self._turns[places]
        found = [(rows, self._streams[part].select(own[rows])) for part, rows in _grouped(parts)]
        keys, numbers = np.empty((2, len(positions)), np.int64)
        for rows, selection in found:
            keys[rows] = selection.keys
        if isinstance(self._streams[0], CorpusStream):
            spans = join_spans([(rows, RowSpans(part.rows, part.spans)) for rows, part in found], len(positions))
            return Selection(positions, keys, parts, *spans, [part.memory for _, part in found])
        for rows, selection in found:
            numbers[rows] = selection.rows
        return Selection(positions, keys, parts, numbers, np.empty(0, SPAN), [])

    def start_reading(self, selection: Selection, wide: bool) -> tuple[Examples, Framing | None]:
        if isinstance(self._streams[0], CorpusStream):
            return self._streams[0].start_reading(selection, wide)
        return self.read(selection), None

    def read(self, selection: Selection) -> Examples:
        if isinstance(self._streams[0], CorpusStream):
            return finish_reading(self, selection)
        examples = Examples.filler(self.shape, len(selection.rows))
        for part, rows, own in _split(selection):
            examples[rows] = self._streams[part].read(own)
        return examples

    def sources(self, selection: Selection) -> list[list[Source]]:
        sources: list[list[Source]] = [[] for _ in selection.rows]
        for part, rows, own in _split(selection):
            for row, found in zip(rows, self._streams[part].sources(own), strict=True):
                sources[row] = [replace(source, part=self._names[part]) for source in found]
        return sources

    def use_user_ids(self, examples: Examples, selection: Selection) -> None:
        for part, rows, own in _split(selection):
            some = examples[rows]
            self._streams[part].use_user_ids(some, own)
            examples.origins[rows] = some.origins

    def identity(self, position: int) -> dict[str, Any]:
        self._check_known(position)
        positions = (self._offsets + self._drawn(position)).tolist()
        present = zip(self._names, self._streams, positions, strict=True)
        parts = self._absent | {name: {**stream.identity(own), "position": own} for name, stream, own in present}
        return {"parts": [[name, *map(part.get, _PART_FIELDS)] for name, part in parts.items()]}

    def resumed(self, state: dict[str, Any]) -> Stream:
        saved = _saved_parts(state.get("parts"))
        if not saved.keys() & set(self._names):
            had = f"the parts {sorted(saved)}" if saved else "data that is not a Mix"
            raise StateError(f"this state is for {had}, but this Mix has {self._names}. Keep the names of its parts.")
        positions = np.zeros(len(self._names), np.int64)
        for part, name in enumerate(self._names):
            if name in saved:
                try:
                    positions[part] = checked_position(saved[name].get("position"))
                    self._streams[part].resumed(saved[name])
                except StateError as error:
                    raise StateError(f"the Mix part {name!r}: {error}") from None
        stream = copy.copy(self)
        stream._offsets = positions - self._drawn(state["position"])
        stream._known_from = state["position"] if stream._offsets.any() else 0
        stream._absent = {name: part for name, part in saved.items() if name not in self._names}
        return stream

    def _check_known(self, position: int) -> None:
        if position < self._known_from:
            raise OptionError(
                f"this Mix's weights or parts changed at or before position {self._known_from:,}, so it can't make "
                f"position {position:,}. Load an earlier state, with the weights of that time."
            )

    def _drawn(self, position: int) -> np.ndarray:
        """How many rows each part gives before `position`, at today's weights."""
        periods, place = divmod(position, PERIOD)
        return periods * self._quotas + np.bincount(self._pattern[:place], minlength=len(self._names))


def _saved_parts(parts: Any) -> dict[str, dict[str, Any]]:
    try:
        if isinstance(parts, Mapping):  # as release 1 saved them
            return {str(name): dict(part) for name, part in parts.items()}
        return {str(name): dict(zip(_PART_FIELDS, values, strict=True)) for name, *values in parts or ()}
    except (TypeError, ValueError):
        raise StateError("the state's list of Mix parts is damaged. Load an earlier state.") from None


def _pattern(quotas: np.ndarray, recipe: Recipe) -> np.ndarray:
    """The part at each place of a period. Shuffled, because a regular pattern could give one rank one part."""
    parts = np.repeat(np.arange(len(quotas)), quotas)
    if recipe.shuffle:
        return parts[permute(root_key(recipe.seed, "mix"), np.arange(PERIOD), PERIOD)]
    due = np.concatenate([(np.arange(quota) + 0.5) / max(quota, 1) for quota in quotas])
    return parts[np.argsort(due, kind="stable")]


def _grouped(parts: np.ndarray) -> Iterator[tuple[int, np.ndarray]]:
    return ((part, np.flatnonzero(parts == part)) for part in np.flatnonzero(np.bincount(parts)).tolist())


def _split(selection: Selection) -> Iterator[tuple[int, np.ndarray, Selection]]:
    for part, rows in _grouped(selection.parts):
        yield part, rows, selection.take(rows)
