"""The Loader: tracks the position in a stream of rows, and yields this rank's batches."""

import copy
import os
import threading
import weakref
from collections.abc import Generator, Iterator, Mapping, Sequence
from contextlib import closing
from dataclasses import fields, replace
from typing import Any, TypeVar

import numpy as np

from maskloom import integrations
from maskloom.corpus import Corpus
from maskloom.display import legend_html, row_html
from maskloom.errors import OptionError, StateError, check_int
from maskloom.examples import Batch, RowShape
from maskloom.formats.records import Records
from maskloom.frameworks import delivery_for
from maskloom.frameworks.ranks import find_ranks, refuse_missed_ranks
from maskloom.layouts import Layout
from maskloom.loader import for_model
from maskloom.loader.batching import BatchMaker, Prefetcher
from maskloom.markup import table
from maskloom.models.kinds import max_tokens
from maskloom.objectives import Objective, Ramp
from maskloom.recipe import Recipe, Stage, batch_sizes
from maskloom.rows import Rows
from maskloom.rows.token_account import TokenAccount
from maskloom.stream import state as saved_state
from maskloom.stream.choices import Choices, Data, settled
from maskloom.stream.mix import Mix
from maskloom.stream.readers import Selection, Source
from maskloom.stream.row_maker import RowMaker, stream_for
from maskloom.stream.schedule import Leg, Schedule, StagedSchedule
from maskloom.stream.stages import StagedRun
from maskloom.stream.stream import MAX_POSITION, Stream
from maskloom.tokenizer import Tokenizer

Self = TypeVar("Self", bound="Loader")


class EndlessError(OptionError, TypeError):
    """Raised by `len()` of an endless loader. Frameworks expect a TypeError from an iterable with no length."""


class FrozenError(OptionError, AttributeError):
    """An assignment to one of a loader's options."""


class Bookmark:
    """The loader's position, shared by its loops. Each move is checked, so no two loops can take the same batch."""

    __slots__ = ("_lock", "_replays", "batches_taken", "position", "taken_by")

    def __init__(self, position: int, replays: bool) -> None:
        self.position, self._replays, self._lock = position, replays, threading.Lock()
        self.batches_taken = 0
        self.taken_by: int | None = None
        """The thread whose loop made the latest move, if a loop did."""

    def move(self, start: int, end: int, batches: int = 1) -> bool:
        """Move from `start` to `end`, or return False if the position is no longer `start`.

        Loops that replay an epoch are independent, so their moves always succeed.
        """
        with self._lock:
            if self.position != start and not self._replays:
                return False
            self.position, self.taken_by = end, threading.get_ident()
            self.batches_taken += batches
            return True


class _OfTheNextBatch:
    """Reads an option from the next batch's stage. Without stages, a plain attribute of the loader hides this."""

    def __set_name__(self, owner: type, name: str) -> None:
        self._name = name

    def __get__(self, loader: "Loader | None", owner: type) -> Any:
        if loader is None:
            return self
        assert loader.staged is not None
        number, batch_size = loader._next_in_stages()
        stage = loader.staged.stages[number]
        return {"batch_size": batch_size, "row_maker": stage.row_maker}.get(self._name) or getattr(
            stage.recipe, self._name
        )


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

    data: Corpus | Records | Mix
    recipe: Recipe
    staged: StagedRun | None
    batch_size: int = _OfTheNextBatch()  # type: ignore[assignment]
    rows: Rows | None = _OfTheNextBatch()  # type: ignore[assignment]
    objective: Objective | None = _OfTheNextBatch()  # type: ignore[assignment]
    row_maker: RowMaker = _OfTheNextBatch()  # type: ignore[assignment]
    layout: Layout
    framework: str
    last: str

    def __init__(
        self,
        data: Corpus | Records | Mix,
        seq_len: int | None = None,
        batch_size: int | Ramp | None = None,
        *,
        model: Any = None,
        rows: Rows | None = None,
        objective: Objective | None = None,
        stages: Sequence[Stage] | None = None,
        layout: str | Layout = "hf",
        framework: str | None = None,
        device: Any = None,
        seed: int | None = None,
        shuffle: bool | None = None,
        shuffle_window: int | None = None,
        last: str | None = None,
        epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        check: bool = False,
    ) -> None:
        arguments = dict(locals())
        self._given = {field.name: arguments[field.name] for field in fields(Recipe)}
        self._given = {name: value for name, value in self._given.items() if value is not None}
        self._defaults: dict[str, Any] = {}
        self._loaded = Choices()
        self._most_tokens: int | None = None
        if model is not None:
            model = for_model.inner_model(model)
            self._given["layout"] = for_model.layout_for(model, layout)
            self._defaults, self._most_tokens = for_model.defaults_for(model, data, self._given), max_tokens(model)
        data, recipe = settled(data, self._given, self._loaded, self._defaults)
        self.delivery = delivery_for(recipe.framework, recipe.device)
        sharded = self.delivery.ranks()
        if sharded and recipe.world_size and sharded != (recipe.rank, recipe.world_size):
            raise OptionError(f"the sharding makes this rank and world_size {sharded}. Leave both out.")
        self._use(data, recipe, self._planned(data, recipe))
        self.link = integrations.Link()
        self._start_at((recipe.epoch or 0) * (self.num_rows or 0))
        if model is not None:
            self.check_model(model)

    def _planned(self, data: Data, recipe: Recipe) -> StagedRun | RowMaker:
        """The rows of this recipe, before any state is loaded."""
        if "recipe" in self.__dict__ and data is self.data and recipe == self.recipe:
            return self._plan
        for length in [stage.seq_len for stage in recipe.stages or ()] or [recipe.seq_len]:
            self._check_length(length)
        if recipe.stages is not None:
            return StagedRun(data, recipe)
        maker = RowMaker(stream_for(data, recipe), recipe)
        self._check_length(maker.shape.seq_len)  # that of records
        recipe.check_batch(maker.shape, maker.stream.num_rows)
        return maker

    def _check_length(self, seq_len: int | None) -> None:
        if seq_len and self._most_tokens and seq_len > self._most_tokens:
            raise OptionError(f"seq_len={seq_len}, but the model has only {self._most_tokens} positions. Lower it.")

    def _use(self, data: Data, recipe: Recipe, plan: StagedRun | RowMaker) -> None:
        self._adopt(data, recipe)
        self._plan, self.staged = plan, plan if isinstance(plan, StagedRun) else None
        if isinstance(plan, RowMaker):
            self.row_maker = plan
        self._misfits = [misfit for _, maker in self.stage_makers() for misfit in maker.misfits]
        self._untried = [maker.shape for _, maker in self.stage_makers() if self.layout.doubt(maker.shape)]

    def stage_makers(self) -> list[tuple[Recipe, RowMaker]]:
        """Each stage's recipe and rows. A loader without stages has one."""
        if self.staged:
            return [(stage.recipe, stage.row_maker) for stage in self.staged.stages]
        return [(self.recipe, self.row_maker)]

    def check_model(self, model: Any, own_call: bool = False, own_loss: bool = False, trusts_ids: bool = False) -> None:
        """Refuse a model that would misread these batches. `loader/suitability.py` explains the options."""
        from maskloom.loader import suitability

        if self.tokenizer is not None:
            suitability.check_vocabulary(model, self.tokenizer, trusts_ids)
        for recipe, maker in self.stage_makers():
            suitability.check_rows(model, recipe, maker.shape, own_call, own_loss)

    def take_defaults(self, **defaults: Any) -> None:
        """A host's values for options that the loader was not given. One that has begun keeps its rows."""
        defaults = {**self._defaults, **defaults}
        if self._loaded.order or (self.position and self.recipe.epoch is None):
            self._go_on_from(self._state(), defaults)
            return
        data, recipe = settled(self.data, self._given, self._loaded, defaults)
        self._use(data, recipe, self._planned(data, recipe))
        self._defaults = defaults
        self._start_at((recipe.epoch or 0) * (self.num_rows or 0))

    def _adopt(self, data: Corpus | Records | Mix, recipe: Recipe) -> None:
        by_stage = ("batch_size", "rows", "objective")
        shown = {name: getattr(recipe, name) for name in (*by_stage, "layout", "framework", "last")}
        self.__dict__.update(shown, data=data, recipe=recipe)
        for name in by_stage if recipe.stages else ():
            del self.__dict__[name]

    def _start_at(self, position: int) -> None:
        """Create the position and the set of prefetchers, which a copy must not share."""
        self.bookmark = Bookmark(position, replays=self.recipe.epoch is not None)
        self._prefetchers: weakref.WeakSet[Prefetcher[Any]] = weakref.WeakSet()

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Mapping[str, Any] | None, overrides: Sequence[str] = (), **arguments: Any
    ) -> "Loader":
        """Make a Loader from a YAML file or a mapping, whose keys are the names of Loader's arguments.

        `overrides` such as "objective.rate=0.3" take precedence over `config`, and `arguments` over both.
        """
        from maskloom.loader.config import loader_arguments, read_config

        return cls(**loader_arguments(cls, read_config(config, overrides), arguments))

    # What it makes

    @property
    def shape(self) -> RowShape:
        """`seq_len`, `max_predictions`, `max_per_row` and whatever else all rows of the next batch's stage share."""
        return self.row_maker.shape

    @property
    def seq_len(self) -> int:
        return self.shape.seq_len

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self.row_maker.reader.tokenizer

    @property
    def num_rows(self) -> int | None:
        """Rows in an epoch, over all ranks. None for a Mix."""
        return (self.staged or self.row_maker.stream).num_rows

    @property
    def account(self) -> TokenAccount | None:
        """Exact counts of an epoch's tokens: used, dropped, framing and padding. None for records.

        For a Mix, it adds up one epoch of each part, and has them in `parts`. With stages, it covers the whole run.
        """
        return (self.staged or self.row_maker.stream).account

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
        if name in _FROZEN and "recipe" in self.__dict__:
            # A subclass may well store the arguments that it passed on.
            given = tuple(value) if name == "stages" and isinstance(value, list) else value
            known = getattr(self.recipe, name, _FROZEN), getattr(self, name, _FROZEN)
            if given not in known and value != self._given.get(name):
                raise FrozenError(
                    f"a loader's {name} can't be changed. Make a new Loader, and load this one's state_dict() into it."
                )
            if hasattr(self, name):
                return
        object.__setattr__(self, name, value)

    def __len__(self) -> int:
        """Batches in a whole epoch, on each rank."""
        steps = self.schedule(0).steps
        if steps is None:
            raise EndlessError('this loader never ends (a Mix, or last="wrap"), so it has no length. Count steps.')
        return steps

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
        first = (
            max(stream.start, min(self.position, stream.start + (stream.num_rows or 0) - 2))
            if self.staged
            else self.position
        )
        examples = self.row_maker.at(first + np.arange(count := min(2, stream.num_rows or 2) if self.staged else 2))
        recipe = table([("loader", repr(self)), ("rows", self.rows), ("objective", self.objective)])
        return recipe + legend_html() + "".join(row_html(examples, row, self.tokenizer) for row in range(count))

    # Any batch, without moving

    def batch_at(self, position: int) -> Batch:
        """This rank's share of the global batch that starts at `position`. Costs the same anywhere in the run."""
        self._refuse_missed_ranks()
        leg, selection = self._select(position)
        maker = self._batch_maker(leg)
        return maker.receive(maker.stage(selection)[0])

    def sources(self, position: int) -> list[list[Source]]:
        """For each row of `batch_at(position)`, the runs of documents' tokens that it holds, in order."""
        leg, selection = self._select(position)
        return self.maker_of(leg.stage).reader.sources(selection)

    def _select(self, position: int) -> tuple[Leg, Selection]:
        position = check_int("position", position, 0, MAX_POSITION)
        if self.staged:
            self.staged.number_at(position)
            leg = next(self.staged.legs(position, *self._ranks(), "short" if self.last == "short" else "pad"))
        else:
            leg = next(self.schedule(position).legs(range(1)))
        return leg, self.maker_of(leg.stage).stream.select(leg.schedule.positions(range(1)))

    def maker_of(self, stage: int | None) -> RowMaker:
        return self.staged.stages[stage].row_maker if self.staged and stage is not None else self.row_maker

    def refuse_misfits(self) -> None:
        """Called before batches are made, and no sooner, so that `show` and `stats` can look at such text."""
        if self._misfits:
            more = f" ({len(self._misfits) - 1:,} more parts or stages have such faults.)" if self._misfits[1:] else ""
            raise OptionError(self._misfits[0][1] + more)
        for shape in self._untried:  # a Trainer tries the model only once it has the loader
            if doubt := self.layout.doubt(shape):
                raise OptionError(doubt)
        self._untried = []

    def _batch_maker(self, leg: Leg) -> BatchMaker:
        self.refuse_misfits()
        return BatchMaker(self.maker_of(leg.stage), self.recipe, self.delivery, leg.schedule.batch_size)

    def _ranks(self) -> tuple[int, int]:
        recipe = self.recipe
        given = (recipe.rank or 0, recipe.world_size) if recipe.world_size else self.delivery.ranks()
        rank, world_size = given or find_ranks(self.link.parents_ranks())
        recipe.check_ranks(world_size)
        return rank, world_size

    def schedule(self, start: int) -> Schedule | StagedSchedule:
        """This rank's batches from a position to the end of its epoch."""
        recipe = self.recipe
        if self.staged:
            return self.staged.schedule(start, *self._ranks(), recipe.last)
        num_rows = None if recipe.last == "wrap" else self.num_rows
        return Schedule(start, num_rows, recipe.batch_size, *self._ranks(), recipe.last)

    def _refuse_missed_ranks(self) -> None:
        if self.recipe.world_size is None and self.world_size == 1:
            refuse_missed_ranks(self.link.parents_ranks())

    # Where it is

    @property
    def position(self) -> int:
        """The position of the next global batch: epoch × `num_rows` + its place in that epoch."""
        return self.bookmark.position

    @property
    def epoch(self) -> int:
        """The epoch of the next batch. Always 0 for a Mix, and with stages."""
        if self.recipe.epoch is not None:
            return self.recipe.epoch
        return self.position // self.num_rows if self.num_rows and not self.staged else 0

    @property
    def stage(self) -> int | None:
        """The stage of the next batch, counted from 0. At the end of the run, the last stage. None without stages."""
        return self._next_in_stages()[0] if self.staged else None

    @property
    def stage_positions(self) -> list[int] | None:
        """Where each stage starts, and then the end. None without stages."""
        return list(self.staged.positions) if self.staged else None

    def _next_in_stages(self) -> tuple[int, int]:
        """The next batch's stage and size."""
        assert self.staged is not None
        leg = next(self.staged.legs(self.position, *self._ranks(), self.last), None)
        leg = leg or next(self.staged.legs(self.staged.num_rows - 1, 0, 1, "pad"))
        return leg.stage or 0, leg.schedule.batch_size

    def seek(self, position: int) -> None:
        if self.recipe.epoch is not None:
            raise OptionError(f"this loader replays epoch {self.epoch} on every loop. Use batch_at, or drop epoch=.")
        end = self.staged.num_rows if self.staged else MAX_POSITION
        self.bookmark.position, self.bookmark.taken_by = check_int("position", position, 0, end), None

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch.

        Does nothing if the loader is already in that epoch, was made with `epoch=`, or has no epochs (a Mix or stages).
        """
        if check_int("epoch", epoch) != self.epoch and self.recipe.epoch is None and self.num_rows and not self.staged:
            self.seek(int(epoch) * self.num_rows)

    def state_dict(self) -> dict[str, Any]:
        """The state to save for resuming: small, JSON-safe and the same on every rank.

        It can be loaded with another batch size, number of ranks, objective or layout.
        """
        return self.link.saving(self._state())

    def _state(self) -> dict[str, Any]:
        length = None if self.staged else self.row_maker.reader.length
        settings = saved_state.settings_of(self.data, self.recipe, length, self._loaded)
        return saved_state.save(self.staged or self.row_maker.stream, settings, self.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go on from a state. It supplies each option that decides its rows and that this loader was not given."""
        self._go_on_from(state, self._defaults)
        self.link.loading(state)

    def _go_on_from(self, state: Mapping[str, Any], defaults: dict[str, Any]) -> None:
        state = saved_state.checked(state, has_stages=self.staged is not None)
        choices = saved_state.choices_in(state, self.data)
        try:
            data, recipe = settled(self.data, self._given, choices, defaults)
            plan = self._planned(data, recipe)
        except OptionError as error:
            raise StateError(f"this state's rows don't suit this loader: {error}") from None
        saved_state.check_settings(state, choices, recipe, None if isinstance(plan, StagedRun) else plan.reader.length)
        stream = (plan if isinstance(plan, StagedRun) else plan.stream).resumed(state)
        self.close()
        self._use(data, recipe, plan)
        self._loaded, self._defaults = choices, defaults
        if isinstance(plan, RowMaker):
            assert isinstance(stream, Stream)
            self.row_maker = plan.on(stream)
        if state["position"]:  # a run that has begun on such text may finish, but no such part may join a plain Mix
            self._misfits = [misfit for misfit in self._misfits if not (self.staged or misfit[0] in repr(state))]
        if recipe.epoch is None:
            self.seek(state["position"])
        else:
            self.bookmark.position = recipe.epoch * (self.num_rows or 0)

    def replaying(self: Self, epoch: int, last: str) -> Self:
        """A copy that yields this one epoch on every loop."""
        other = copy.copy(self)
        other._given = {**self._given, "epoch": epoch, "last": last}
        other._adopt(self.data, replace(self.recipe, epoch=epoch, last=last))
        other._start_at(self.position)
        return other

    # Looping

    def __iter__(self) -> Iterator[Batch]:
        return self.link.iterate(self)

    def rest_of_epoch(self) -> Schedule | StagedSchedule:
        """The batches that a loop would yield now."""
        epoch = self.recipe.epoch
        return self.schedule(self.position if epoch is None else epoch * (self.num_rows or 0))

    def begin_loop(self) -> Schedule | StagedSchedule:
        """`rest_of_epoch`, checked. If too few rows are left for a batch, the loader moves on to the next epoch."""
        schedule = self.rest_of_epoch()
        if self.last == "drop":
            self._refuse_dropping_all()
        self._refuse_missed_ranks()
        self.bookmark.move(schedule.start, schedule.position_after(0), 0)
        return schedule

    def _refuse_dropping_all(self) -> None:
        world_size, epochs = self.world_size, {"an epoch": (self.num_rows or 0, self.recipe.batch_size)}
        if self.staged:
            stages = enumerate(self.staged.stages)
            epochs = {
                f"stage {n}": (stage.stream.num_rows, batch_sizes(stage.recipe.batch_size)[0][1]) for n, stage in stages
            }
        for name, (rows, batch_size) in epochs.items():
            if rows < batch_size * world_size:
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

    def batches(self, schedule: Schedule | StagedSchedule, steps: range) -> Generator[Batch, None, None]:
        """The batches of these steps, made ahead on the loader's threads. The loader does not move."""
        for leg in schedule.legs(steps):
            for stage in self.staged.stages[: leg.stage] if self.staged else ():
                stage.stream.table.forget()
            maker, done = self._batch_maker(leg), 0
            receive, count = maker.receive, len(leg.steps)
            while done < count:  # again after a close or a fork
                prefetcher = maker.prefetcher(leg.schedule, leg.steps[done:])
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

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "bookmark": self.position, "_prefetchers": None, "link": self.link.for_copy()}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state)
        self._start_at(state["bookmark"])

    # What training frameworks look for. `integrations` explains each.

    batch_sampler = None

    @property
    def sampler(self) -> integrations.Sampler:
        """For loops that call `loader.sampler.set_epoch(n)`."""
        return integrations.Sampler(self)

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        if "_prefetchers" in self.__dict__:
            integrations.on_isinstance(self)
        return type(self)


_FROZEN = frozenset(field.name for field in fields(Recipe)) | {"data", "recipe"}
