"""The stream of rows cut from a corpus."""

from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import bad_token, block_scale
from maskloom.errors import StateError
from maskloom.examples import Examples
from maskloom.kernels.words import OrdinaryIds
from maskloom.loader.order import Order
from maskloom.loader.state import check_digest
from maskloom.loader.stream import FILLER, Selection, Settings, Source, Stream
from maskloom.rows.cutting import SEPARATOR
from maskloom.rows.framing import Framing, frame_rows, start_framing
from maskloom.rows.spans import RowSpans, join_spans
from maskloom.rows.windows import Cutter, RowPlan


class CorpusStream(Stream):
    def __init__(self, corpus: Corpus, settings: Settings, name: str = "") -> None:
        assert settings.seq_len is not None and settings.rows is not None
        self.corpus, self.tokenizer = corpus, corpus.tokenizer
        self._cutter = Cutter(settings.rows, corpus.tokenizer, settings.seq_len, settings.seed)
        self._ids = OrdinaryIds.of(corpus.tokenizer.token_flags)
        self._plan = RowPlan(corpus, self._cutter)
        window = max(1, settings.shuffle_window // block_scale(settings.seq_len))
        self._order = Order(self._plan.rows_per_block, settings.seed, name, settings.shuffle, window)
        self.shape, self.num_rows, self.account = self._cutter.shape, self._order.num_rows, self._plan.account

    def select(self, positions: np.ndarray) -> Selection:
        keys, found, real = np.zeros(len(positions), np.int64), [], positions[positions != FILLER]
        for window in self._order.by_window(real) if len(real) else ():
            keys[window.places] = window.keys
            found.append((window.places, self._plan.spans(window.blocks, window.rows, window.keys)[0]))
        whole = len(found) == 1 and len(real) == len(positions)
        spans = found[0][1] if whole else join_spans(found, len(positions))
        return Selection(positions, keys, np.zeros(len(positions), np.int64), *spans)

    def read(self, selection: Selection) -> Examples:
        return finish_reading(self, selection)

    def start_reading(self, selection: Selection, wide: bool) -> tuple[Examples, Framing]:
        """Spans are addresses, so they may be of any corpus with this tokenizer."""
        return start_framing(RowSpans(selection.rows, selection.spans), self._cutter.frame, self.shape, self._ids, wide)

    def sources(self, selection: Selection) -> list[list[Source]]:
        rows = [selection.spans[first:end] for first, end in selection.rows]
        return [[self._source(span) for span in spans if span["document"] != SEPARATOR] for spans in rows]

    def use_user_ids(self, examples: Examples, selection: Selection) -> None:
        real = examples.origins[:, 0] >= 0
        examples.origins[real, 0] = self.corpus.integer_ids(examples.origins[real, 0])

    def identity(self, position: int) -> dict[str, Any]:
        return {"data": self.corpus.digest, "tokenizer": self.corpus.tokenizer.digest}

    def restore(self, state: dict[str, Any]) -> None:
        check_digest(state.get("data"), self.corpus.digest)
        if state.get("tokenizer") != self.corpus.tokenizer.digest:  # special tokens decide where rows are cut
            raise StateError("this state was saved with another tokenizer or other special tokens. Give the same ones.")

    def _source(self, span: np.ndarray) -> Source:
        document = int(span["document"])
        start, origin = len(self.corpus[document]) - int(span["room"]), self.corpus.origin(document)
        end = start + int(span["length"])
        return Source(document=document, start=start, end=end, file=origin.file, line=origin.line, id=origin.id)


def finish_reading(stream: Stream, selection: Selection) -> Examples:
    examples, framing = stream.start_reading(selection, wide=False)
    if framing is not None and (row := frame_rows(framing)) < len(examples):
        source = stream.sources(selection.take(slice(row, row + 1)))[0][0]
        where = f"the row at position {selection.positions[row]}, which starts in {source}"
        raise bad_token(where, int(examples.inputs[row].view(np.uint32).max()), len(framing.ids.flags))
    return examples
