"""A position in a stream of rows, and the loops that move it."""

import weakref
from collections.abc import Iterator
from typing import Any, TypeVar

from maskloom.errors import OptionError, check_int
from maskloom.frameworks.delivery import Delivery
from maskloom.frameworks.ranks import environment_rank, framework_rank
from maskloom.layouts import Batch
from maskloom.loader import hosts, torch_workers
from maskloom.loader import state as saved_state
from maskloom.loader.pipeline import BatchMaker
from maskloom.loader.prefetch import Prefetcher
from maskloom.loader.schedule import Schedule
from maskloom.loader.stream import Stream

Self = TypeVar("Self")


class EndlessError(OptionError, TypeError):
    """A TypeError too, which is how frameworks learn that an iterable has no length."""


class Cursor:
    """What a Loader does once its options are settled."""

    batch_sampler = None  # Lightning expects it of whatever has a `sampler`

    batch_size: int
    last: str
    _stream: Stream
    _batch_maker: BatchMaker
    _delivery: Delivery
    _fixed_epoch: int | None
    _given_rank: tuple[int, int] | None
    _inherited_rank: tuple[int, int] | None = None
    _threads: int
    _prefetch: int
    _position: int
    _prefetchers: "weakref.WeakSet[Prefetcher[Any]]"

    @property
    def num_rows(self) -> int | None:
        """Rows in an epoch, over all ranks. None for a Mix."""
        return self._stream.num_rows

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

    def seek(self, position: int) -> None:
        if self._fixed_epoch is not None:
            raise OptionError(
                f"this loader replays epoch {self._fixed_epoch} on every loop. Use batch_at, or drop epoch=."
            )
        self._position = check_int("position", position, 0, saved_state.MAX_POSITION)

    def set_epoch(self, epoch: int) -> None:
        """Go to the start of an epoch, unless the loader is in that one already, replays one, or has none."""
        if check_int("epoch", epoch) != self.epoch and self._fixed_epoch is None and self.num_rows:
            self.seek(int(epoch) * self.num_rows)

    def close(self) -> None:
        """End the prefetch threads. The loader can still be used."""
        for prefetcher in list(self._prefetchers):
            prefetcher.close()

    def __enter__(self: Self) -> Self:
        return self

    def __exit__(self, *details: object) -> None:
        self.close()

    @property
    def _loop_start(self) -> int:
        return self._position if self._fixed_epoch is None else self._fixed_epoch * (self.num_rows or 0)

    def _ranks(self) -> tuple[int, int]:
        inherited = self._inherited_rank if torch_workers.current_worker() else None
        return self._given_rank or self._delivery.ranks() or framework_rank() or inherited or environment_rank()

    def _schedule(self, start: int) -> Schedule:
        rank, world_size = self._ranks()
        check_short(self.last, world_size)
        num_rows = None if self.last == "wrap" else self.num_rows
        return Schedule(
            start=start, num_rows=num_rows, batch_size=self.batch_size, rank=rank, world_size=world_size, last=self.last
        )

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
        self._position = self._loop_start
        yield from self._batches_in_reserve() if hosts.fetches_ahead() else self._following_batches()

    def _batches_in_reserve(self) -> Iterator[Batch]:
        """For a caller that always holds one batch unused: a batch counts as delivered when the next is taken."""
        position = self._position
        for batch in self._following_batches():
            after, self._position = self._position, position
            yield batch
            if self._position == position:
                self._position = after
            position = self._position

    def _following_batches(self) -> Iterator[Batch]:
        receive = self._batch_maker.receiver()
        while True:  # again whenever the loader is moved, closed or forked between two batches
            position = self._position
            schedule = self._loop_schedule(position)
            stride, end, left = schedule.stride, schedule.end or 0, schedule.countdown
            if left == 0:
                self._position = end
                return
            prefetcher = self._prefetcher(schedule, range(left))
            try:
                while self._position == position and prefetcher.usable:
                    for staged in prefetcher.next():
                        batch, left = receive(staged), left - 1
                        if left == 0:  # some loops never ask for the batch after the last
                            prefetcher.close()
                            self._position = end
                            yield batch
                            return
                        position += stride
                        self._position = position
                        yield batch
                        if self._fixed_epoch is not None:  # each loop is a whole replay, whatever others did meanwhile
                            self._position = position
                        if self._position != position or not prefetcher.close.alive:
                            break
            finally:
                prefetcher.close()


def check_short(last: str, world_size: int) -> None:
    if last == "short" and world_size > 1:
        raise OptionError(f'last="short" could leave some of {world_size} ranks with no batch. Use last="pad".')
