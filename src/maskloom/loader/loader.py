"""The Loader: tracks the position in a stream of rows, and yields this rank's batches."""

import copy
import os
import threading
import weakref
from collections.abc import Generator, Iterator, Sequence
from contextlib import closing
from dataclasses import replace
from typing import Any, TypeVar

import numpy as np

from maskloom.batch import Batch, RowShape
from maskloom.declared import check_keywords, names_of, parameters_of, show_options
from maskloom.display import legend_html, row_html
from maskloom.errors import OptionError, StateError, check_int
from maskloom.frameworks import delivery_for
from maskloom.frameworks.delivery import Delivery
from maskloom.frameworks.ranks import find_ranks, refuse_missed_ranks
from maskloom.integrations.callers import Bookmark
from maskloom.integrations.lightning import Sampler
from maskloom.integrations.link import Link, on_isinstance
from maskloom.layouts import Layout
from maskloom.loader import for_model
from maskloom.loader.batching import BatchMaker, Prefetcher
from maskloom.markup import table
from maskloom.models.fit import check_vocabulary
from maskloom.models.kinds import Model, max_tokens
from maskloom.objectives import Objective, Ramp
from maskloom.recipe import Options, Recipe
from maskloom.rows import Rows
from maskloom.rows.token_account import TokenAccount
from maskloom.stream import saved_settings
from maskloom.stream import state as saved_state
from maskloom.stream.choices import Choices, settled
from maskloom.stream.mix import Data
from maskloom.stream.readers import Selection, Source
from maskloom.stream.row_maker import RowMaker
from maskloom.stream.run import PlannedStage, Run, plan_run
from maskloom.stream.schedule import Schedule, StepRange
from maskloom.stream.state import State
from maskloom.tokenizer import Tokenizer

_OPTIONS = names_of(Recipe)
_LEFT_OPEN = ("batch_size", "framework", "seed", "shuffle", "shuffle_window", "last")
"""A state, a model or a host may choose these, so the Recipe's defaults come last."""

Self = TypeVar("Self", bound="Loader")


class EndlessError(OptionError, TypeError):
    """Raised by `len()` of an endless loader. Frameworks expect a TypeError from an iterable with no length."""


class FrozenError(OptionError, AttributeError):
    """An assignment to one of a loader's options."""


class Loader:
    """Yields batches of rows. A row depends only on the data, the options, the seed and its position.

    A loop yields the rest of the current epoch; the next loop is the next epoch. `batch_size` is per rank.
    On a corpus, `seq_len`, `rows` and `objective` default to 512, `Sentences()` and `MLM()`, except that
    `SpanCorruption` has its own default rows. Records keep their stored length, rows and targets by default.
    With `stages`, the whole run is one epoch. The options can't be changed afterwards.

    `model`, a Hugging Face model, chooses the length, rows, objective, layout, framework and device that are not given.
    It is neither changed nor kept. A loaded state supplies whatever decides its rows and was not given.
    Failing those, `batch_size` is 64, `seed` 0, `shuffle` true, `shuffle_window` 1024, and `framework` "numpy".
    `last` is "drop", or "pad" with `epoch`.
    """

    def __init__(
        self,
        data: Data,
        seq_len: int | None = None,
        batch_size: int | Ramp | None = None,
        *,
        model: "Model | None" = None,
        **options: Any,
    ) -> None:
        check_keywords("Loader", options, Recipe)
        options |= {"seq_len": seq_len, "batch_size": batch_size}
        self._given = {name: value for name, value in options.items() if value is not None}
        self._defaults: Options = {}
        self._most_tokens: int | None = None
        self._fresh: Run | None = None
        if model is not None:
            model = for_model.inner_model(model)
            self._given["layout"] = for_model.layout_for(model, self._given.get("layout", "hf"))
            self._defaults, self._most_tokens = for_model.defaults_for(model, data, self._given), max_tokens(model)
        chosen = {**self._defaults, **self._given}
        self.delivery = delivery_for(chosen.get("framework", Recipe.framework), chosen.get("device"))
        self._use(self._planned(data, Choices(), self._defaults), self._defaults)
        sharded, recipe = self.delivery.ranks, self.recipe
        if sharded and recipe.world_size and sharded != (recipe.rank, recipe.world_size):
            raise OptionError(f"the sharding makes this rank and world_size {sharded}. Leave both out.")
        self.link = Link()
        self._start_at(self._first_position)
        if model is not None:
            self.check_model(model)

    def _planned(self, data: Data, saved: Choices, defaults: Options) -> Run:
        """The rows under these choices, before any state has moved a Mix's parts. The latest plan is used again."""
        data, recipe = settled(data, self._given, saved, defaults)
        if self._fresh is None or data is not self._fresh.data or recipe != self._fresh.recipe:
            self._fresh = plan_run(data, recipe)
        longest = max(stage.shape.seq_len for stage in self._fresh.stages)
        if self._most_tokens and longest > self._most_tokens:
            raise OptionError(
                f"seq_len={longest}, but the model has only {self._most_tokens} positions. Lower it. A rotary model "
                "can also be given more, with model.max_position_embeddings."
            )
        return replace(self._fresh, loaded=saved)

    def _use(self, run: Run, defaults: Options) -> None:
        self.run, self._defaults = run, defaults
        self._misfits = [misfit for stage in self.run.stages for misfit in stage.row_maker.misfits]
        self._untried = [stage.shape for stage in self.run.stages if self.layout.doubt(stage.shape)]

    def check_model(
        self, model: Model, own_call: bool = False, own_loss: bool = False, trusts_ids: bool = False
    ) -> None:
        """Refuse a model that would misread these batches. `loader/suitability.py` explains the options."""
        from maskloom.loader import suitability

        if self.tokenizer is not None:
            check_vocabulary(model, self.tokenizer, trusts_ids)
        for stage in self.run.stages:
            suitability.check_rows(model, stage.recipe, stage.shape, own_call, own_loss)

    def take_defaults(self, **defaults: int) -> None:
        """A host's values for options that the loader was not given. One that has begun keeps its rows."""
        merged = {**self._defaults, **defaults}
        if self.run.loaded.order or (self.position and self.recipe.epoch is None):
            self._go_on_from(saved_state.save(self.run, self.position), merged)
        else:
            self._use(self._planned(self.data, Choices(), merged), merged)
            self._start_at(self._first_position)

    @property
    def _first_position(self) -> int:
        return (self.recipe.epoch or 0) * (self.num_rows or 0)

    def _start_at(self, position: int) -> None:
        """Create the position and the set of prefetchers, which a copy must not share."""
        self.bookmark = Bookmark(position, replays=self.recipe.epoch is not None)
        self._prefetchers: weakref.WeakSet[Prefetcher[Any]] = weakref.WeakSet()

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Options | None, overrides: Sequence[str] = (), **arguments: Any
    ) -> "Loader":
        """Make a Loader from a YAML file or a mapping, whose keys are the names of Loader's arguments.

        `overrides` such as "objective.rate=0.3" take precedence over `config`, and `arguments` over both.
        """
        from maskloom.loader.config import loader_arguments, read_config

        return cls(**loader_arguments(cls, read_config(config, overrides), arguments))

    # What it makes

    @property
    def data(self) -> Data:
        return self.run.data

    @property
    def recipe(self) -> Recipe:
        return self.run.recipe

    @property
    def layout(self) -> Layout:
        return self.recipe.layout

    @property
    def framework(self) -> str:
        return self.recipe.framework

    @property
    def last(self) -> str:
        return self.recipe.last

    @property
    def _next_step(self) -> StepRange:
        """The next batch's stage and size. At the end of the run, the last's."""
        ranges = self.schedule(self.position).ranges
        return ranges[0] if ranges else self.run.step_at(min(self.position, self.run.end - 1), 0, 1, "pad")

    @property
    def _stage(self) -> PlannedStage:
        return self.run.stages[self._next_step.stage if self.run.stages[1:] else 0]

    @property
    def batch_size(self) -> int:
        sizes = self._stage.recipe.batch_size
        return self._next_step.batch_size if isinstance(sizes, Ramp) else int(sizes)

    @property
    def rows(self) -> Rows | None:
        return self._stage.recipe.rows

    @property
    def objective(self) -> Objective | None:
        return self._stage.recipe.objective

    @property
    def row_maker(self) -> RowMaker:
        return self._stage.row_maker

    @property
    def shape(self) -> RowShape:
        """`seq_len`, `max_predictions`, `max_per_row` and whatever else all rows of the next batch's stage share."""
        return self.row_maker.shape

    @property
    def seq_len(self) -> int:
        return self.shape.seq_len

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.run.stages[0].stream.reader.tokenizer

    @property
    def num_rows(self) -> int | None:
        """Rows in an epoch, over all ranks. None for a Mix."""
        return self.run.num_rows

    @property
    def account(self) -> TokenAccount | None:
        """Exact counts of an epoch's tokens: used, dropped, framing and padding. None for records.

        For a Mix, it adds up one epoch of each part, and has them in `parts`. With stages, it covers the whole run.
        """
        return self.run.account

    @property
    def word_coverage(self) -> float | None:
        """The share of a sample of the text that has a weight in `word_weights`. None without `word_weights`."""
        return self.row_maker.word_coverage

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        return self._ranks()[1]

    def __setattr__(self, name: str, value: object) -> None:
        if name in _OPTIONS or name in ("data", "recipe"):
            raise FrozenError(
                f"a loader's {name} can't be changed. Make a new Loader, and load this one's state_dict() into it."
            )
        object.__setattr__(self, name, value)

    def __len__(self) -> int:
        """Batches in a whole epoch, on each rank."""
        schedule = self.schedule(0)
        if schedule.end is None:
            raise EndlessError('this loader never ends (a Mix, or last="wrap"), so it has no length. Count steps.')
        return schedule.countdown

    def __bool__(self) -> bool:
        return True

    def __repr__(self) -> str:
        rows = f"{self.num_rows:,} rows" if self.num_rows else "endless"
        return (
            f"Loader({self.data!r}, {rows}, batches of {self.batch_size} × {self.seq_len}, position {self.position:,})"
        )

    def _repr_html_(self) -> str:
        """For notebooks: the recipe and the next rows."""
        stream = self.row_maker.stream
        end = [*self.run.starts, self.run.end][self._next_step.stage + 1]
        first = max(stream.start, min(self.position, end - 2))
        examples = self.row_maker.at(np.arange(first, min(first + 2, end)))
        recipe = table([("loader", repr(self)), ("rows", self.rows), ("objective", self.objective)])
        return recipe + legend_html() + "".join(row_html(examples, row, self.tokenizer) for row in range(len(examples)))

    # Batches at a position, without moving

    def batch_at(self, position: int) -> Batch:
        """This rank's share of the global batch that starts at `position`. Costs the same anywhere in the run."""
        self._refuse_missed_ranks()
        step, selection = self._select(position)
        maker = self._batch_maker(step)
        return maker.receive(maker.prepare(selection)[0])

    def sources(self, position: int) -> list[list[Source]]:
        """For each row of `batch_at(position)`, the pieces of documents that it holds, in order."""
        step, selection = self._select(position)
        return self.run.stages[step.stage].stream.reader.sources(selection)

    def _select(self, position: int) -> tuple[StepRange, Selection]:
        step = self.run.step_at(check_int("position", position), *self._ranks(), self.last)
        return step, self.run.stages[step.stage].stream.select(step.positions(range(1)))

    def refuse_misfits(self) -> None:
        """Called before batches are made, and no sooner, so that `show` and `stats` can look at such text."""
        if self._misfits:
            more = f" ({len(self._misfits) - 1:,} more parts or stages have such faults.)" if self._misfits[1:] else ""
            raise OptionError(self._misfits[0][1] + more)
        for shape in self._untried:  # a Trainer tries the model only once it has the loader
            doubt = self.layout.doubt(shape)
            if doubt:
                raise OptionError(doubt)
        self._untried = []

    def _batch_maker(self, steps: StepRange, layout: Layout | None = None) -> BatchMaker:
        self.refuse_misfits()
        recipe, delivery = (replace(self.recipe, layout=layout), Delivery()) if layout else (self.recipe, self.delivery)
        return BatchMaker(self.run.stages[steps.stage].row_maker, recipe, delivery, steps)

    def _ranks(self) -> tuple[int, int]:
        recipe = self.recipe
        given = (recipe.rank or 0, recipe.world_size) if recipe.world_size else self.delivery.ranks
        rank, world_size = given or find_ranks(self.link.parents_ranks()) or (0, 1)
        recipe.check_ranks(world_size)
        return rank, world_size

    def schedule(self, start: int) -> Schedule:
        """This rank's batches from a position to the end of its epoch."""
        return self.run.schedule(start, *self._ranks(), self.last)

    def _refuse_missed_ranks(self) -> None:
        if self.recipe.world_size is None and self.world_size == 1 and not find_ranks(self.link.parents_ranks()):
            refuse_missed_ranks()

    # Where it is

    @property
    def position(self) -> int:
        """The position of the next global batch: epoch × `num_rows` + its place in that epoch."""
        return self.bookmark.position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. Always 0 for a Mix, and with stages."""
        return self.run.epoch_at(self.position) if self.recipe.epoch is None else self.recipe.epoch

    @property
    def stage(self) -> int | None:
        """The stage of the next batch, counted from 0. At the end of the run, the last stage. None without stages."""
        return None if self.run.repeats else self._next_step.stage

    @property
    def stage_positions(self) -> list[int] | None:
        """Where each stage starts, and then the end. None without stages."""
        return None if self.run.repeats else [*self.run.starts, self.run.end]

    def seek(self, position: int) -> None:
        if self.recipe.epoch is not None:
            raise OptionError(f"this loader replays epoch {self.epoch} on every loop. Use batch_at, or drop epoch=.")
        self.bookmark.position, self.bookmark.taken_by = check_int("position", position, 0, self.run.end), None

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch.

        Does nothing if the loader is already in that epoch, was made with `epoch=`, or has no epochs (a Mix or stages).
        """
        if check_int("epoch", epoch) != self.epoch and self.recipe.epoch is None and self.num_rows and self.run.repeats:
            self.seek(int(epoch) * self.num_rows)

    def state_dict(self) -> State:
        """The state to save for resuming: small, JSON-safe and the same on every rank.

        It can be loaded with another batch size, number of ranks, objective or layout.
        """
        return self.link.saving(saved_state.save(self.run, self.position))

    def load_state_dict(self, state: Options) -> None:
        """Go on from a state. It supplies each option that decides its rows and that this loader was not given."""
        self._go_on_from(state, self._defaults)
        self.link.loading(state)

    def _go_on_from(self, given: Options, defaults: Options) -> None:
        state = saved_state.checked(given, self.recipe)
        choices = saved_settings.choices_in(state, self.data)
        try:
            fresh = self._planned(self.data, choices, defaults)
        except OptionError as error:
            raise StateError(f"this state's rows don't suit this loader: {error}") from None
        self._use(saved_state.resumed(fresh, state), defaults)
        self.close()
        if state["position"]:  # a run that has begun on such text may finish, but no such part may join a plain Mix
            self._misfits = [misfit for misfit in self._misfits if "parts" in state and misfit[0] not in repr(state)]
        self.bookmark.position = state["position"] if self.recipe.epoch is None else self._first_position
        self.bookmark.taken_by = None

    def replaying(self: Self, epoch: int, last: str) -> Self:
        """A copy that yields this one epoch on every loop."""
        other = copy.copy(self)
        other._given = {**self._given, "epoch": epoch, "last": last}
        other.run = replace(self.run, recipe=replace(self.recipe, epoch=epoch, last=last))
        other._start_at(self.position)
        return other

    # Looping

    def __iter__(self) -> Iterator[Batch]:
        return self.link.iterate(self)

    def rest_of_epoch(self) -> Schedule:
        """The batches that a loop would yield now."""
        return self.schedule(self.position if self.recipe.epoch is None else self._first_position)

    def begin_loop(self) -> Schedule:
        """`rest_of_epoch`, checked. If too few rows are left for a batch, the loader moves on to the next epoch."""
        schedule = self.rest_of_epoch()
        if self.last == "drop":
            self._refuse_dropping_all()
        self._refuse_missed_ranks()
        self.bookmark.move(schedule.start, schedule.position_after(0), 0)
        return schedule

    def _refuse_dropping_all(self) -> None:
        world_size = self.world_size
        for number, stage in enumerate(self.run.stages):
            rows, batch_size = stage.stream.num_rows or 0, stage.first_batch_size
            if rows < batch_size * world_size:
                name = "an epoch" if self.run.repeats else f"stage {number}"
                raise OptionError(
                    f"{name} has {rows:,} rows, fewer than one global batch of {batch_size} × {world_size} ranks, so "
                    'last="drop" would drop them all. Lower batch_size, or use last="pad".'
                )

    def loop(self) -> Generator[Batch, None, None]:
        """The rest of the epoch. Between two batches the loader may be moved, closed or forked."""
        bookmark = self.bookmark
        while True:
            schedule = self.begin_loop()
            position, left = schedule.start, schedule.countdown
            if left == 0:
                return
            with closing(self.batches(schedule, range(left))) as batches:
                for batch, after in zip(batches, schedule.positions_after(), strict=False):
                    left -= 1
                    before, position = position, after
                    if not bookmark.move(before, position):
                        break
                    if not left:
                        batches.close()  # some loops never ask for the batch after the last
                        yield batch
                        return
                    yield batch
                    if bookmark.position != position and self.recipe.epoch is None:
                        break
            if bookmark.taken_by not in (None, threading.get_ident()):
                raise StateError(
                    "two threads are looping over one loader at once, and each would skip the other's batches. "
                    "Loop on one thread, or give each its own Loader with rank= and world_size=."
                )

    def batches(self, schedule: Schedule, steps: range, layout: Layout | None = None) -> Generator[Batch, None, None]:
        """The batches of these steps, made ahead on the loader's threads. The loader does not move.

        With a `layout`, they are in that one, and stay NumPy.
        """
        for step_range, own in schedule.divide(steps):
            for stage in self.run.stages[: step_range.stage]:
                assert stage.stream.table is not None
                stage.stream.table.forget()
            maker, done = self._batch_maker(step_range, layout), 0
            receive, count = maker.receive, len(own)
            while done < count:  # again after a close or a fork
                prefetcher = maker.prefetcher(own[done:])
                self._prefetchers.add(prefetcher)
                with closing(prefetcher):
                    while done < count and prefetcher.usable:
                        for ready in prefetcher.next():
                            done += 1
                            yield receive(ready)

    def close(self) -> None:
        """End the prefetch threads. The loader can still be used."""
        for prefetcher in list(self._prefetchers):
            prefetcher.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    def __getstate__(self) -> Options:
        return {**self.__dict__, "bookmark": self.position, "_prefetchers": None, "link": self.link.for_copy()}

    def __setstate__(self, state: Options) -> None:
        self.__dict__.update(state)
        self._start_at(state["bookmark"])

    # What training frameworks look for. `integrations` explains each.

    batch_sampler = None

    @property
    def sampler(self) -> Sampler:
        """For loops that call `loader.sampler.set_epoch(n)`."""
        return Sampler(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if "_prefetchers" in self.__dict__:
            on_isinstance(self)
        return type(self)


show_options(
    Loader.__init__, [each.replace(default=None) if each.name in _LEFT_OPEN else each for each in parameters_of(Recipe)]
)
