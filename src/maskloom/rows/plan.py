"""A corpus's rows under one recipe: counted at once, and cut a window at a time."""

from typing import Any

import numpy as np

from maskloom.corpus.blocks import Block, read_block
from maskloom.corpus.corpus import Corpus
from maskloom.errors import DataError, OptionError
from maskloom.rows.census import account, count_blocks
from maskloom.rows.cutter import Cutter
from maskloom.rows.cutting import PIECE
from maskloom.rows.spans import PLACED_BLOCK, Window


class RowPlan:
    """Numbers the blocks that have rows. Only the latest window is kept in memory."""

    def __init__(self, corpus: Corpus, cutter: Cutter) -> None:
        self.corpus, self.cutter = corpus, cutter
        counts = count_blocks(corpus, cutter)
        self.account = account(counts, cutter)
        _check_rows_exist(counts, cutter)
        has_rows = counts["rows"] > 0
        self._counts = counts[has_rows]
        self._first_documents = (np.cumsum(counts["documents"]) - counts["documents"])[has_rows]
        self._latest: tuple[bytes, Window] | None = None

    def __getstate__(self) -> dict[str, Any]:
        return {**self.__dict__, "_latest": None}  # a window holds addresses

    @property
    def rows_per_block(self) -> np.ndarray:
        return self._counts["rows"]

    def window(self, blocks: np.ndarray) -> Window:
        """These blocks' rows, one block after another."""
        latest = self._latest
        if latest is None or latest[0] != blocks.tobytes():
            latest = self._latest = None  # freed before the next one is made
            latest = self._latest = (blocks.tobytes(), self._cut(self._with_donor(blocks.tolist())))
        return latest[1]

    def _with_donor(self, numbers: list[int]) -> list[int]:
        """A window of a single document gets one more block, only to draw its random Bs from."""
        if self.cutter.shape.pair_task == "nsp" and self._counts["documents_used"][numbers].sum() < 2:
            return [*numbers, (numbers[0] + 1) % len(self._counts)]
        return numbers

    def _cut(self, numbers: list[int]) -> Window:
        counts = self._counts[numbers]
        piece_counts = counts["sequences"]
        if self.cutter.separator is not None:
            piece_counts = counts["rows"] + counts["documents_used"] + counts["separators"]  # at most
        if piece_counts.sum() >= 1 << 31:
            raise OptionError(f"a window of {len(numbers):,} blocks has too many sequences. Lower shuffle_window.")
        window = Window(
            blocks=np.empty(len(numbers), PLACED_BLOCK),
            pieces=np.empty(piece_counts.sum(), PIECE),
            row_firsts=np.zeros(counts["rows"].sum() + 1, np.int32),
        )
        row = piece = 0
        for index, (shard, first, end, rows) in enumerate(counts[[*Block._fields, "rows"]].tolist()):
            text = read_block(self.corpus, Block(shard, first, end))
            pieces, row_firsts = self.cutter.cut(text, shard)
            if len(row_firsts) != rows + 1 or len(pieces) > piece_counts[index]:
                raise DataError(
                    f"{self.corpus.shards[shard].name} has changed since its rows were counted. "
                    "Run `maskloom verify` on the data."
                )
            tokens = (text.tokens.ctypes.data, len(text.tokens), text.tokens.itemsize)
            offsets = (text.offsets.ctypes.data, len(text.offsets))
            window.blocks[index] = (piece, self._first_documents[numbers[index]], *tokens, *offsets)
            window.pieces[piece : piece + len(pieces)].view(np.int32)[:] = pieces.view(np.int32)
            window.row_firsts[row : row + rows + 1] = piece + row_firsts
            row, piece = row + rows, piece + len(pieces)
        return window._replace(pieces=window.pieces[:piece])


def _check_rows_exist(counts: np.ndarray, cutter: Cutter) -> None:
    documents, tokens = int(counts["documents"].sum()), int(counts["tokens"].sum())
    if not tokens:
        raise OptionError("the corpus has no text. If it is one side of a split, give that side a larger share.")
    if cutter.shape.pair_task and not counts["documents_with_sentences"].any():
        raise OptionError(
            f"Pairs needs a sentence that follows another, but each of the {documents:,} documents is one sentence. "
            'Build the corpus with split="sentence" or "line", from documents of several sentences.'
        )
    if not counts["rows"].any():
        raise OptionError(
            f"{cutter.rows} at seq_len={cutter.shape.seq_len} drops all {tokens:,} tokens of the corpus. "
            'Lower seq_len or min_tokens, or use tail="pad".'
        )
    if cutter.shape.pair_task == "nsp" and counts["documents_used"].sum() < 2:
        raise OptionError(
            'Pairs(task="nsp") takes random Bs from other documents, but there is only one document. '
            'Use task="sop", or build the corpus so that its text is several documents.'
        )
