"""From positions to batches: select rows, read them, label them, lay them out."""

from collections.abc import Callable, Iterator
from functools import cache, partial
from threading import Lock
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.errors import OptionError
from maskloom.examples import Examples
from maskloom.formats.records import Records
from maskloom.frameworks.delivery import Delivery
from maskloom.layouts import Batch, Layout
from maskloom.loader.checks import check_examples
from maskloom.loader.corpus_stream import CorpusStream
from maskloom.loader.mix import Mix, MixStream
from maskloom.loader.record_stream import RecordStream
from maskloom.loader.schedule import Schedule
from maskloom.loader.stream import Selection, Settings, Source, Stream
from maskloom.objectives import Objective

JOB_TOKENS = 1 << 18
"""Small batches are made several to a job, to hide the costs of Python and of handing over between threads."""
SELECTION_ROWS = 1 << 13
SELECTION_POSITIONS = 1 << 18
"""Rows are selected many jobs at a time, but on many ranks not so far ahead that later windows get cut."""
COVERAGE_TOKENS = 1 << 18


def stream_for(data: Corpus | Records | Mix, settings: Settings, unmask: bool, name: str = "") -> Stream:
    if isinstance(data, Mix):
        streams = {name: stream_for(part, settings, unmask, name) for name, (part, _) in data.parts.items()}
        return MixStream(data, streams, settings)
    if isinstance(data, Corpus):
        return CorpusStream(data, settings, name)
    if isinstance(data, Records):
        return RecordStream(data, settings, unmask, name)
    raise OptionError(f"a Loader takes what ml.build or ml.open returns, or an ml.Mix; not a {type(data).__name__}.")


class RowMaker:
    """Labelled rows at any positions. Safe on any thread."""

    def __init__(self, stream: Stream, objective: Objective | None, check: bool) -> None:
        self.stream, self._check = stream, check
        self._labeller = None if objective is None else objective.labeller(stream.tokenizer, stream.shape)
        self.shape = stream.shape if self._labeller is None else self._labeller.shape
        self.word_coverage = (
            None
            if self._labeller is None
            else self._labeller.word_coverage(
                lambda: stream.read(stream.select(np.arange(max(1, COVERAGE_TOKENS // self.shape.seq_len))))
            )
        )

    def at(self, positions: np.ndarray) -> Examples:
        """`positions` ascend."""
        return self.make(self.stream.select(positions))

    def sources(self, positions: np.ndarray) -> list[list[Source]]:
        return self.stream.sources(self.stream.select(positions))

    def make(self, selection: Selection, user_ids: bool = False, wide: bool = False) -> Examples:
        if self._labeller is None:
            examples = self.stream.read(selection)
        else:
            examples, framing = self.stream.start_reading(selection, wide)
            examples.shape = self.shape
            if not self._labeller.label(examples, framing, selection.keys, selection.positions):
                self.stream.read(selection)  # raises, naming the row
        if self._check:
            check_examples(examples, selection, self.stream)
        if user_ids:
            self.stream.use_user_ids(examples, selection)
        return examples


class BatchMaker:
    def __init__(self, rows: RowMaker, layout: Layout, delivery: Delivery, batch_size: int) -> None:
        self._rows, self._layout, self._delivery, self._batch_size = rows, layout, delivery, batch_size
        self.batches_per_job = max(1, JOB_TOKENS // (batch_size * rows.shape.seq_len))
        # Freeing one large block teaches glibc to keep freed batches for reuse. Else each new one faults its pages in.
        np.empty(30 << 20, np.uint8)

    def jobs(self, schedule: Schedule, steps: range) -> Iterator[Callable[[], list[Any]]]:
        """Jobs that together return the staged batches of `steps`."""
        most = min(SELECTION_ROWS // self._batch_size, SELECTION_POSITIONS // (schedule.stride * steps.step))
        per_job = max(1, min(self.batches_per_job, most))
        per_selection, job_rows = per_job * max(1, most // per_job), per_job * self._batch_size
        selecting = Lock()

        # Selecting can take as long as a training step, so it too is done off the loop: by the first job to need it.
        def job(select: Callable[[], Selection], start: int) -> list[Any]:
            with selecting:
                selection = select()
            return self.stage(selection.take(slice(start, start + job_rows)))

        for first in range(0, len(steps), per_selection):
            positions = schedule.positions(steps[first : first + per_selection])
            select = cache(partial(self._rows.stream.select, positions))
            for start in range(0, len(positions), job_rows):
                yield partial(job, select, start)

    def stage(self, selection: Selection) -> list[Any]:
        examples = self._rows.make(selection, self._layout.wants_user_ids, self._layout.wants_wide_rows)
        if short := len(examples) % self._batch_size:
            whole = self._layout.batches(examples[:-short], self._batch_size) if len(examples) > short else []
            return self._delivery.stage(whole + self._layout.batches(examples[-short:], short))
        return self._delivery.stage(self._layout.batches(examples, self._batch_size))

    def receiver(self) -> Callable[[Any], Batch]:
        """What turns a staged batch into the caller's. Call it on the caller's thread, before any staging."""
        self._delivery.begin()
        if self._layout.finishes(self._rows.shape):
            return lambda staged: self._layout.finish(self._delivery.receive(staged), self._rows.shape)
        return self._delivery.receive
