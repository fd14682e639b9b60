"""A run: a list of stages. A loader that was given none has one, which repeats."""

import copy
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from dataclasses import dataclass, field
from functools import cached_property, partial
from itertools import zip_longest
from typing import NamedTuple

from maskloom.corpus.corpus import Corpus
from maskloom.errors import OptionError, check_int, suggest
from maskloom.recipe import Recipe, Stage, batch_sizes
from maskloom.rows.epoch_text import EpochText
from maskloom.rows.token_account import MixAccount, TokenAccount, add_up
from maskloom.storage.files import checksum
from maskloom.stream.budget import Cursor, PartBudgeter, budgets_for
from maskloom.stream.choices import Choices
from maskloom.stream.interleave import Apportionment
from maskloom.stream.mix import Data, Mix, by_exponent, corpora_of, weights_of
from maskloom.stream.readers import DocumentReader
from maskloom.stream.row_maker import RowMaker
from maskloom.stream.schedule import ENDLESS, Schedule, StepRange
from maskloom.stream.stream import MAX_POSITION, Stream, repeating_stream, stage_stream


class SavedPart(NamedTuple):
    """A state has a list for each part of a Mix: its name, and then these."""

    position: int
    data: str
    tokenizer: str | None
    window: int | None = None
    """Left out if it is the whole `shuffle_window`."""


class PlannedStage:
    def __init__(self, stream: Stream, digests: dict[str, str]) -> None:
        """`digests` are of its weights and its data, for a saved state."""
        self.recipe, self.digests, self.row_maker = stream.recipe, digests, RowMaker(stream, stream.recipe)
        self.shape, self.first_batch_size = self.row_maker.shape, batch_sizes(self.recipe.batch_size)[0][1]
        self.recipe.check_batch(self.shape, stream.num_rows)

    @property
    def stream(self) -> Stream:
        return self.row_maker.stream

    def on(self, stream: Stream) -> "PlannedStage":
        """A copy that reads from `stream`, for resuming."""
        other = copy.copy(self)
        other.row_maker = copy.copy(self.row_maker)
        other.row_maker.stream = stream
        return other


@dataclass(eq=False)
class Run:
    """All that a loader is, but for its position. An epoch goes through all its stages.

    They are counted up front, so that resuming costs the same in any.
    """

    data: Data
    recipe: Recipe
    stages: Sequence[PlannedStage]
    loaded: Choices = field(default_factory=Choices)
    absent: Mapping[str, SavedPart] = field(default_factory=dict)
    """Parts that a loaded state had and this Mix lacks, for when they come back."""

    def __post_init__(self) -> None:
        self.repeats, last = self.recipe.stages is None, self.stages[-1].stream
        self.starts = [stage.stream.start for stage in self.stages]
        self.num_rows = None if last.num_rows is None else last.start + last.num_rows
        """In an epoch. None for a Mix that repeats, whose parts each have their own epochs."""
        self.end = MAX_POSITION if self.repeats else self.num_rows or 0

    @cached_property
    def account(self) -> TokenAccount | None:
        streams = [stage.stream for stage in self.stages]
        accounts = {name: add_up([stream.accounts[name] for stream in streams]) for name in streams[-1].accounts}
        if isinstance(self.data, Mix) and accounts:
            return MixAccount(**vars(add_up(list(accounts.values()))), parts=accounts)
        return accounts.get("")  # other data is one part, with no name

    def epoch_at(self, position: int) -> int:
        return min(position, self.end - 1) // self.num_rows if self.num_rows else 0

    def check_within(self, position: int) -> None:
        if check_int("position", position, 0, MAX_POSITION) >= self.end and not self.repeats:
            raise OptionError(f"position {position:,} is past this run, which has {self.end:,} rows.")

    def schedule(self, start: int, rank: int, world_size: int, last: str) -> Schedule:
        """The batches from `start` to the end of its epoch."""
        epoch_start = self.epoch_at(start) * (self.num_rows or 0)
        end = None if last == "wrap" or self.num_rows is None else epoch_start + self.num_rows
        return Schedule(start, end, tuple(self._ranges(start, epoch_start, rank, world_size, last)))

    def step_at(self, position: int, rank: int, world_size: int, last: str) -> StepRange:
        """The batch that starts at `position`, even if a loop would drop it."""
        self.check_within(position)
        if last == "drop":  # it is filled from the next epoch, if there is one
            last = "wrap" if self.repeats else "pad"
        return self.schedule(position, rank, world_size, last).ranges[0]

    def _ranges(self, position: int, epoch_start: int, rank: int, world_size: int, last: str) -> Iterator[StepRange]:
        """A batch's size follows from its first position, and no batch spans two stages."""
        step_range = partial(StepRange, rank=rank, world_size=world_size, last=last)
        for number in range(bisect_right(self.starts, position) - 1, len(self.stages)):
            stage = self.stages[number]
            if last == "wrap" or stage.stream.num_rows is None:
                size = stage.first_batch_size
                yield step_range(stage=number, start=position, end=None, steps=ENDLESS, batch_size=size)
                return
            first = epoch_start + stage.stream.start
            end, sizes = first + stage.stream.num_rows, batch_sizes(stage.recipe.batch_size)
            for (_, size), following in zip_longest(sizes, sizes[1:]):
                until, stride = min(end, first + following[0]) if following else end, size * world_size
                steps = -(-(until - position) // stride)
                if last == "drop":
                    steps = min(steps, (end - position) // stride)
                if steps > 0:
                    yield step_range(stage=number, start=position, end=end, steps=steps, batch_size=size)
                    position += steps * stride
                if position < until:  # the rest is dropped
                    break
            position = end


def plan_run(data: Data, recipe: Recipe) -> Run:
    if recipe.stages is None:
        return Run(data, recipe, [PlannedStage(repeating_stream(data, recipe), {})])
    if not isinstance(data, Corpus | Mix) or not corpora_of(data):
        raise OptionError(f"stages cut text into rows, so they take a corpus or a Mix of corpora, not {data!r:.100}.")
    corpora = corpora_of(data)
    texts = [EpochText(corpus, name, recipe.seed, recipe.shuffle) for name, corpus in corpora.items()]
    cursors, start, stages = [Cursor()] * len(texts), 0, []
    for number, stage in enumerate(recipe.stages):
        try:
            own = recipe.in_stage(stage)
            reader, (weights, by) = DocumentReader(corpora, own), _weights(data, stage)
            shares = Apportionment(weights)
            budgeters = [PartBudgeter(text, reader.cutter, at) for text, at in zip(texts, cursors, strict=True)]
            budgets = budgets_for(reader, budgeters, shares, by, int(stage.tokens))
            stream = stage_stream(reader, own, budgets, shares, number, start)
            stages.append(PlannedStage(stream, _digests(corpora, shares, by)))
            cursors = [budget.after for budget in budgets]
            start = check_int("the run's rows", start + (stream.num_rows or 0), 1, MAX_POSITION)
        except OptionError as error:
            raise OptionError(f"stage {number}: {error}") from None
        assert stream.table is not None
        stream.table.forget()  # any sample that the objective took
    return Run(data, recipe, stages)


def _digests(corpora: dict[str, Corpus], shares: Apportionment, by: str) -> dict[str, str]:
    drawn = {name: weight for name, weight in zip(corpora, shares.weights, strict=True) if weight}
    return {
        "weights": checksum(ascii((drawn, by if len(drawn) > 1 else "")).encode()),
        "data": checksum(ascii([(name, corpora[name].digest) for name in drawn]).encode()),
    }


def _weights(data: Corpus | Mix, stage: Stage) -> tuple[list[float], str]:
    """Each part's weight, and what it is a share of."""
    if not isinstance(data, Mix):
        if stage.weights is not None or stage.exponent is not None:
            raise OptionError("weights and exponent are for a Mix, and this data is one corpus. Leave them out.")
        return [1.0], "tokens"
    if stage.exponent is not None:
        return list(by_exponent(data.corpora, stage.exponent).values()), "tokens"
    if stage.weights is None:
        return weights_of(data), data.by
    for name in stage.weights:
        if name not in data.parts:
            quotes = "" if isinstance(name, str) else "In YAML, put quotes around a name such as no or 2024. "
            raise OptionError(f"the Mix has no part {name!r}. {quotes}{suggest(name, data.parts):.300}")
    return [stage.weights.get(name, 0.0) for name in data.parts], data.by
