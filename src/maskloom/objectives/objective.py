"""What every objective is: frozen options, and a labeller that applies them to one tokenizer and shape of row.

Layouts, exports, reports and training know an objective only by these two classes and by its labeller's RowShape.
"""

from abc import ABC, abstractmethod
from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass
from numbers import Integral
from typing import ClassVar

import numpy as np

from maskloom.batch import Examples, RowShape
from maskloom.errors import OptionError, check_int, check_number
from maskloom.kernels.jit import fill, kernel
from maskloom.kernels.words import is_ordinary, words_of
from maskloom.rows.cutter import RowText
from maskloom.rows.framing import Framing, frame_rows
from maskloom.rows.row_kinds import Rows, Sentences
from maskloom.tokenizer import Tokenizer


class Labeller(ABC):
    shape: RowShape
    """The shape of the rows once they are labelled."""
    is_slow: ClassVar[bool] = False
    """True if it runs Python for each row. Batches are then made one at a time."""
    uses_words = False

    @abstractmethod
    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        """Finish the framing, if any, and give the rows their targets: in place, or by replacing their arrays.

        Returns False, with the work undone, where the framing meets damage or an id outside the vocabulary.
        """

    def learn_ends(self, tokenizer: Tokenizer) -> None:  # noqa: B027
        """Called once, before any row, unless the rows' `ends` are "fixed"."""

    def word_coverage(self, sample: Callable[[], Examples]) -> float | None:
        """The share of the text that can be a target, if only listed words can. Otherwise None."""
        return None


class Objective(ABC):
    default_rows: ClassVar[Rows] = Sentences()

    @abstractmethod
    def labeller(self, tokenizer: Tokenizer | None, shape: RowShape) -> Labeller: ...

    @property
    def model_kind(self) -> str | None:
        """What it trains: a "masked", "causal" or "encoder-decoder" model. None leaves that to the user."""
        return None

    def ends(self, tokenizer: Tokenizer) -> str:
        """The `ends` of rows that name none."""
        return "sequence"

    def row_text(self, rows: Rows, tokenizer: Tokenizer, seq_len: int) -> RowText | None:
        """How much text a row takes. None means whatever fits in `seq_len` with the template's special tokens."""
        return None


def needed_tokenizer(tokenizer: Tokenizer | None) -> Tokenizer:
    if tokenizer is None:
        raise OptionError("masking records anew needs their tokenizer. Give it with ml.open(path, tokenizer=...).")
    return tokenizer


def finish_framing(framing: Framing | None) -> bool:
    return framing is None or frame_rows(framing) == len(framing.rows.extents)


def check_rate(name: str, rate: object) -> None:
    if check_number(name, rate, 0, 1) == 0:
        raise OptionError(f"{name}=0 would predict nothing. Give a share above 0, such as 0.15.")


@dataclass(frozen=True)
class Ramp:
    """A mask rate or batch size that goes linearly from `start` to `end` over `over_rows` rows, then stays at `end`.

    Rows count over all ranks, from the start of the run or of the stage.
    """

    start: float
    end: float
    _: KW_ONLY
    over_rows: int

    def __post_init__(self) -> None:
        sizes = [isinstance(end, Integral) and not isinstance(end, bool) and end > 0 for end in (self.start, self.end)]
        if not all(sizes):
            check_rate("start", self.start)
            check_rate("end", self.end)
        check_int("over_rows", self.over_rows, 1, 2**62)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        return np.interp(positions, [0, self.over_rows], [self.start, self.end])


def word_ids(examples: Examples, flags: np.ndarray) -> np.ndarray:
    """int32 [B, L]: each token's word, counted from 0 in its row; -1 on special tokens and padding."""
    ids = np.full(examples.inputs.shape, -1, np.int32)
    edges = np.empty(examples.shape.seq_len + 1, np.int32)
    _number_words(examples.tokens, word_starts(examples), examples.bounds, flags, edges, ids)
    return ids


def word_starts(examples: Examples) -> np.ndarray:
    """`examples.word_starts`, or an array of width 0 where no words are stored."""
    return np.empty((len(examples), 0), np.uint8) if examples.word_starts is None else examples.word_starts


@kernel
def _number_words(
    tokens: np.ndarray, starts: np.ndarray, bounds: np.ndarray, flags: np.ndarray, edges: np.ndarray, ids: np.ndarray
) -> None:
    for row in range(len(tokens)):
        number = 0
        for sequence in range(bounds.shape[1] - 1):
            start, end = bounds[row, sequence], bounds[row, sequence + 1]
            for word in range(words_of(tokens[row, start:end], starts[row, start:end], flags, edges)):
                if is_ordinary(flags, tokens[row, start + edges[word]]):
                    fill(ids[row, start + edges[word] : start + edges[word + 1]], number)
                    number += 1
