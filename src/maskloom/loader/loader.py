"""The Loader: its options, what it says of its data, and its state."""

import os
import weakref
from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.display import legend_html, row_html
from maskloom.errors import OptionError, check_choice, check_flag, check_int
from maskloom.examples import RowShape
from maskloom.formats.records import Records
from maskloom.frameworks.delivery import delivery_for
from maskloom.layouts import Batch, Layout, as_layout
from maskloom.loader import state as saved_state
from maskloom.loader.checks import check_can_check
from maskloom.loader.cursor import check_short
from maskloom.loader.mix import Mix
from maskloom.loader.pipeline import BatchMaker, RowMaker, stream_for
from maskloom.loader.schedule import LAST
from maskloom.loader.stream import Selection, Settings, Source
from maskloom.loader.worker_cursor import WorkerCursor
from maskloom.markup import table
from maskloom.objectives import MLM, Objective
from maskloom.rows import Chunks, Pairs, Rows, Sentences
from maskloom.rows.windows import TokenAccount
from maskloom.storage.files import usable_cores
from maskloom.tokenizer import Tokenizer


class Loader(WorkerCursor):
    """Batches of rows. A row is a pure function of the data, the recipe, the seed and its position.

    A loop yields the rest of the current epoch; the next loop is the next epoch. `batch_size` is per rank.
    On a corpus, `seq_len`, `rows` and `objective` default to 512, `Sentences()` and `MLM()`; on records, to as stored.
    """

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
        self._prefetchers = weakref.WeakSet()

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
    def account(self) -> TokenAccount | None:
        """Exactly where an epoch's tokens go, dropped ones included. None for Records and a Mix."""
        return self._stream.account

    @property
    def word_coverage(self) -> float | None:
        """The share of the text, in a sample, that `word_weights` gives a weight."""
        return self.row_maker.word_coverage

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

    def batch_at(self, position: int) -> Batch:
        """This rank's share of the global batch that starts at `position`. Costs the same anywhere in the run."""
        return self._batch_maker.receiver()(self._batch_maker.stage(self._select(position))[0])

    def sources(self, position: int) -> list[list[Source]]:
        """For each row of `batch_at(position)`, the runs of documents' tokens that it holds, in order."""
        return self._stream.sources(self._select(position))

    def state_dict(self) -> dict[str, Any]:
        """Small, JSON-safe and the same on every rank. It loads under any batch size, ranks, objective or layout."""
        return saved_state.save(self._stream, self._settings, self.position)

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        position = saved_state.restore(self._stream, self._settings, state)
        self.close()
        if self._fixed_epoch is None:
            self._position = position

    def _select(self, position: int) -> Selection:
        schedule = self._schedule(check_int("position", position, 0, saved_state.MAX_POSITION))
        return self._stream.select(schedule.positions(range(1)))


def _given_rank(rank: int | None, world_size: int | None, last: str) -> tuple[int, int] | None:
    if rank is None and world_size is None:
        return None
    if world_size is None or (rank is None and world_size != 1):
        raise OptionError(f"rank={rank} and world_size={world_size}: give both, or neither to have them found.")
    world_size = check_int("world_size", world_size, 1)
    check_short(last, world_size)
    return check_int("rank", rank or 0, 0, world_size - 1), world_size
