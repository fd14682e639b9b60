"""The Loader: batches, and a position in the stream of rows."""

import os
import sys
import warnings
import weakref
from collections.abc import Callable, Iterator, Mapping, Sequence
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.display import legend_html, row_html
from maskloom.errors import DataWarning, OptionError, StateError, check_choice, check_flag, check_int
from maskloom.examples import RowShape
from maskloom.files import usable_cores
from maskloom.formats.records import Records
from maskloom.frameworks.delivery import delivery_for
from maskloom.layouts import Batch, Layout, as_layout
from maskloom.loader import hosts, torch_workers
from maskloom.loader import state as saved_state
from maskloom.loader.checks import check_can_check
from maskloom.loader.mix import Mix
from maskloom.loader.pipeline import BatchMaker, RowMaker, stream_for
from maskloom.loader.prefetch import Prefetcher
from maskloom.loader.ranks import environment_rank, framework_rank
from maskloom.loader.schedule import LAST, Schedule
from maskloom.loader.stream import Selection, Settings, Source
from maskloom.markup import table
from maskloom.objectives import MLM, Objective
from maskloom.rows import Chunks, Pairs, Rows, Sentences
from maskloom.rows.census import TokenAccount
from maskloom.tokenizer import Tokenizer


class EndlessError(OptionError, TypeError):
    """A TypeError too, which is how frameworks learn that an iterable has no length."""


class Loader:
    """Batches of rows. A row is a pure function of the data, the recipe, the seed and its position.

    A loop yields the rest of the current epoch; the next loop is the next epoch. `batch_size` is per rank.
    On a corpus, `seq_len`, `rows` and `objective` default to 512, `Sentences()` and `MLM()`; on records, to as stored.
    """

    batch_sampler = None  # Lightning expects it of whatever has a `sampler`

    def __init__(
        self,
        data: Corpus | Records | Mix,
        seq_len: int | None = None,
        batch_size: int = 64,
        *,
        rows: Rows | None = None,
        objective: Objective | None = None,
        layout: str | Layout = "hf",
        framework: str = "numpy",
        device: Any = None,
        seed: int = 0,
        shuffle: bool = True,
        shuffle_window: int = 1024,
        last: str = "drop",
        epoch: int | None = None,
        rank: int | None = None,
        world_size: int | None = None,
        threads: int | None = None,
        prefetch: int = 2,
        check: bool = False,
    ) -> None:
        if rows is not None and not isinstance(rows, Chunks | Sentences | Pairs):
            raise OptionError(f"rows={rows!r} must be ml.Chunks(...), ml.Sentences(...) or ml.Pairs(...).")
        if isinstance(next(iter(data.parts.values()))[0] if isinstance(data, Mix) else data, Corpus):
            rows, objective = Sentences() if rows is None else rows, MLM() if objective is None else objective
            seq_len = 512 if seq_len is None else seq_len
        check_flag("shuffle", shuffle)
        check_flag("check", check)
        check_choice("last", last, LAST)
        self.data, self.rows, self.objective, self.layout = data, rows, objective, as_layout(layout)
        self.framework, self.last = framework, "wrap" if isinstance(data, Mix) else last
        self.batch_size = check_int("batch_size", batch_size, 1)
        self._fixed_epoch = None if epoch is None else check_int("epoch", epoch, 0, 2**31)
        if epoch is not None and self.last == "wrap":
            raise OptionError('epoch= replays one epoch, but a Mix, or last="wrap", never ends. Leave one out.')
        self._given_rank = _given_rank(rank, world_size, self.last)
        self._inherited_rank: tuple[int, int] | None = None
        # One thread outruns any model; more help where the data must first come from a disk.
        self._threads = (
            min(4, max(1, usable_cores() // 8)) if threads is None else check_int("threads", threads, 0, 1024)
        )
        self._prefetch = check_int("prefetch", prefetch)
        self._settings = Settings(
            seq_len=None if seq_len is None else check_int("seq_len", seq_len, 1, 1 << 24),
            rows=rows,
            seed=check_int("seed", seed),
            shuffle=shuffle,
            shuffle_window=check_int("shuffle_window", shuffle_window, 1),
        )
        self._delivery = delivery = delivery_for(framework, device)
        if delivery.ranks() and self._given_rank not in (None, delivery.ranks()):
            raise OptionError(f"the sharding makes this rank and world_size {delivery.ranks()}. Leave both out.")
        self._stream = stream_for(data, self._settings, unmask=objective is not None)
        if check:
            check_can_check(self._stream)
        self.row_maker = RowMaker(self._stream, objective, check)
        self.layout.check(self.shape, self.batch_size, framework)
        self._batch_maker = BatchMaker(self.row_maker, self.layout, delivery, self.batch_size)
        self._position = (self._fixed_epoch or 0) * (self._stream.num_rows or 0)
        self._shared: torch_workers.SharedState | None = None
        self._prefetchers: weakref.WeakSet[Prefetcher[Any]] = weakref.WeakSet()

    @classmethod
    def from_config(
        cls, config: str | os.PathLike[str] | Mapping[str, Any] | None, overrides: Sequence[str] = (), **arguments: Any
    ) -> "Loader":
        """From a YAML file or a mapping with the Python names, then `key=value` overrides, then `arguments`."""
        from maskloom.loader.config import loader_arguments, read_config

        return cls(**loader_arguments(cls, read_config(config, overrides), arguments))

    @property
    def shape(self) -> RowShape:
        """`seq_len`, `max_predictions`, `max_per_row` and whatever else all rows share."""
        return self.row_maker.shape

    @property
    def seq_len(self) -> int:
        return self.shape.seq_len

    @property
    def tokenizer(self) -> Tokenizer | None:
        return self._stream.tokenizer

    @property
    def num_rows(self) -> int | None:
        """Rows in an epoch, over all ranks. None for a Mix."""
        return self._stream.num_rows

    @property
    def account(self) -> TokenAccount | None:
        """Exactly where an epoch's tokens go, dropped ones included. None for Records and a Mix."""
        return self._stream.account

    @property
    def word_coverage(self) -> float | None:
        """The share of the text, in a sample, that `word_weights` gives a weight."""
        return self.row_maker.word_coverage

    @property
    def rank(self) -> int:
        return self._ranks()[0]

    @property
    def world_size(self) -> int:
        return self._ranks()[1]

    @property
    def position(self) -> int:
        """Of the next global batch: epoch × `num_rows` + its place in that epoch."""
        return self._position

    @property
    def epoch(self) -> int:
        """Of the next batch. Always 0 for a Mix."""
        if self._fixed_epoch is not None:
            return self._fixed_epoch
        return self.position // self.num_rows if self.num_rows else 0

    @property
    def sampler(self) -> hosts.Sampler:
        """For loops that call `loader.sampler.set_epoch(n)`."""
        return hosts.Sampler(self)

    def __len__(self) -> int:
        """Batches in a whole epoch, on each rank."""
        steps = self._schedule(0).steps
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
        examples = self.row_maker.at(self.position + np.arange(2))
        recipe = table([("loader", repr(self)), ("rows", self.rows), ("objective", self.objective)])
        return recipe + legend_html() + "".join(row_html(examples, row, self.tokenizer) for row in range(2))

    def __iter__(self) -> Iterator[Batch]:
        worker = torch_workers.current_worker()
        return self._batches() if worker is None else self._worker_batches(worker)

    def batch_at(self, position: int) -> Batch:
        """This rank's share of the global batch that starts at `position`. Costs the same anywhere in the run."""
        return self._batch_maker.receiver()(self._batch_maker.stage(self._select(position))[0])

    def sources(self, position: int) -> list[list[Source]]:
        """For each row of `batch_at(position)`, the runs of documents' tokens that it holds, in order."""
        return self._stream.sources(self._select(position))

    def seek(self, position: int) -> None:
        if self._fixed_epoch is not None:
            raise OptionError(
                f"this loader replays epoch {self._fixed_epoch} on every loop. Use batch_at, or drop epoch=."
            )
        self._move(check_int("position", position, 0, saved_state.MAX_POSITION))

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is in that one already, replays one, or has none."""
        if check_int("epoch", epoch) != self.epoch and self._fixed_epoch is None and self.num_rows:
            self.seek(int(epoch) * self.num_rows)

    def state_dict(self) -> dict[str, Any]:
        """Small, JSON-safe and the same on every rank. It loads under any batch size, ranks, objective or layout."""
        return saved_state.save(self._stream, self._settings, self.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = saved_state.restore(self._stream, self._settings, state)
        self.close()
        if self._fixed_epoch is None:
            self._move(position)

    def close(self) -> None:
        """End the prefetch threads. The loader can still be used."""
        for prefetcher in list(self._prefetchers):
            prefetcher.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property  # type: ignore[misc]
    def __class__(self) -> type:
        # A DataLoader asks isinstance(loader, ...), which reads this attribute, when it is made and before each loop.
        # Answering here spares us importing torch, which the user may do before or after making the loader.
        if "torch" in sys.modules and "_prefetchers" in self.__dict__:
            self._meet_dataloader()
        return type(self)

    def __getstate__(self) -> dict[str, Any]:
        if torch_workers.is_spawning():  # a spawned worker is in no process group
            return {**self.__dict__, "_prefetchers": None, "_inherited_rank": framework_rank()}
        return {**self.__dict__, "_prefetchers": None, "_shared": None, "_position": self.position}

    def __setstate__(self, state: dict[str, Any]) -> None:
        self.__dict__.update(state, _prefetchers=weakref.WeakSet())

    def _move(self, position: int) -> None:
        self._position = position

    @property
    def _loop_start(self) -> int:
        return self._position if self._fixed_epoch is None else self._fixed_epoch * (self.num_rows or 0)

    def _ranks(self) -> tuple[int, int]:
        inherited = self._inherited_rank if torch_workers.current_worker() else None
        return self._given_rank or self._delivery.ranks() or framework_rank() or inherited or environment_rank()

    def _schedule(self, start: int) -> Schedule:
        rank, world_size = self._ranks()
        _check_short(self.last, world_size)
        num_rows = None if self.last == "wrap" else self.num_rows
        return Schedule(
            start=start, num_rows=num_rows, batch_size=self.batch_size, rank=rank, world_size=world_size, last=self.last
        )

    def _select(self, position: int) -> Selection:
        schedule = self._schedule(check_int("position", position, 0, saved_state.MAX_POSITION))
        return self._stream.select(schedule.positions(range(1)))

    def _loop_schedule(self, start: int) -> Schedule:
        schedule = self._schedule(start)
        if schedule.num_rows is not None and self.last == "drop" and schedule.num_rows < schedule.stride:
            raise OptionError(
                f"an epoch has {schedule.num_rows:,} rows, fewer than one global batch of {schedule.batch_size} × "
                f'{schedule.world_size} ranks, so last="drop" would drop them all. Lower batch_size, or use last="pad".'
            )
        return schedule

    def _prefetcher(self, schedule: Schedule, steps: range) -> Prefetcher[list[Any]]:
        ahead = max(self._threads if self._prefetch else 0, -(-self._prefetch // self._batch_maker.batches_per_job))
        prefetcher = Prefetcher(self._batch_maker.jobs(schedule, steps), self._threads, ahead)
        self._prefetchers.add(prefetcher)
        return prefetcher

    def _batches(self) -> Iterator[Batch]:
        self._move(self._loop_start)
        yield from self._batches_in_reserve() if hosts.fetches_ahead() else self._following_batches()

    def _batches_in_reserve(self) -> Iterator[Batch]:
        """For a caller that always holds one batch unused: a batch counts as delivered when the next is taken."""
        position = self._position
        for batch in self._following_batches():
            after, self._position = self._position, position
            yield batch
            if self._position == position:
                self._move(after)
            position = self._position

    def _following_batches(self) -> Iterator[Batch]:
        receive = self._batch_maker.receiver()
        while True:  # again whenever the loader is moved, closed or forked between two batches
            position = self._position
            schedule = self._loop_schedule(position)
            stride, end, left = schedule.stride, schedule.end or 0, _steps(schedule)
            if left == 0:
                self._move(end)
                return
            prefetcher = self._prefetcher(schedule, range(left))
            try:
                while self._position == position and prefetcher.usable:
                    for staged in prefetcher.next():
                        batch, left = receive(staged), left - 1
                        if left == 0:  # some loops never ask for the batch after the last
                            prefetcher.close()
                            self._move(end)
                            yield batch
                            return
                        position += stride
                        self._move(position)
                        yield batch
                        if self._position != position or not prefetcher.close.alive:
                            break
            finally:
                prefetcher.close()

    def _meet_dataloader(self) -> None:
        torch_workers.register_iterable(Loader)
        hosts.refuse_second_sharding()
        torch_workers.check_new_dataloader(self, self._delivery.on_host)
        if self._shared is None and torch_workers.iterator_with_workers(self, "__init__") is not None:
            self._shared = torch_workers.SharedState(self.state_dict())
        if self._shared is not None and (iterator := torch_workers.iterator_with_workers(self, "_reset")) is not None:
            self._move(self._loop_start)
            self._shared.write(self.state_dict())
            torch_workers.on_each_batch(iterator, self._follower(self._loop_schedule(self._position)))

    def _follower(self, schedule: Schedule) -> Callable[[], None]:
        """Moves this loader by one of the workers' batches at each call."""
        position, left = schedule.start, _steps(schedule)
        if left == 0:
            self._move(schedule.end or 0)

        def follow() -> None:
            nonlocal position, left
            if self._position != position and self._fixed_epoch is None:
                raise StateError("the loader was moved, but its DataLoader's workers can't follow. Start a new loop.")
            left -= 1
            position = position + schedule.stride if left else schedule.end or 0
            self._move(position)

        return follow

    def _worker_batches(self, worker: Any) -> Iterator[Batch]:
        """Every `num_workers`-th batch. A DataLoader takes from its workers in turn, which restores the order."""
        if self._shared is not None and worker.dataset is self and (state := self._shared.read()):
            self.load_state_dict(state)
        elif worker.id == 0 and self._fixed_epoch is None:
            warnings.warn(
                "this loader is inside another dataset, so a DataLoader's workers move only their own copies of it: "
                "its state is not kept, and each epoch needs set_epoch. Give the DataLoader the loader itself, and "
                "change batches in collate_fn.",
                DataWarning,
                stacklevel=2,
            )
        schedule = self._loop_schedule(self._loop_start)
        steps = range(worker.id, _steps(schedule), worker.num_workers)
        prefetcher, receive, left = self._prefetcher(schedule, steps), self._batch_maker.receiver(), len(steps)
        self._move(schedule.end or schedule.start)  # where a persistent worker's next loop starts, unless it is told
        while left:
            for staged in prefetcher.next():
                left -= 1
                yield receive(staged)


def _steps(schedule: Schedule) -> int:
    return sys.maxsize if schedule.steps is None else schedule.steps


def _given_rank(rank: int | None, world_size: int | None, last: str) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise OptionError(f"rank={rank} and world_size={world_size}: give both, or neither to have them found.")
    world_size = check_int("world_size", world_size, 1)
    _check_short(last, world_size)
    return check_int("rank", rank or 0, 0, world_size - 1), world_size


def _check_short(last: str, world_size: int) -> None:
    if last == "short" and world_size > 1:
        raise OptionError(f'last="short" could leave some of {world_size} ranks with no batch. Use last="pad".')
