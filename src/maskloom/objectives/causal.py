"""Next-token prediction."""

from dataclasses import dataclass, replace

import numpy as np

from maskloom.batch import Examples, RowShape
from maskloom.kernels.jit import kernel
from maskloom.objectives.objective import Labeller, Objective, finish_framing
from maskloom.rows.cutter import end_of_text
from maskloom.rows.framing import Framing, append
from maskloom.tokenizer import Tokenizer


@dataclass(frozen=True)
class Causal(Objective):
    """Next-token prediction. Labels are the inputs, unshifted; a packed sequence's first token has none.

    Each document ends in one end-of-text token, if the tokenizer has one.
    """

    model_kind = "causal"

    def labeller(self, tokenizer: Tokenizer | None, shape: RowShape) -> Labeller:
        return _CausalLabeller(shape)

    def ends(self, tokenizer: Tokenizer) -> str:
        return "sequence" if end_of_text(tokenizer) is None else "document"


class _CausalLabeller(Labeller):
    def __init__(self, shape: RowShape) -> None:
        self.shape = replace(shape, max_predictions=shape.seq_len, causal=True)
        self._skips_first = shape.packed

    def learn_ends(self, tokenizer: Tokenizer) -> None:
        # OPT starts a text with the token that ends one. No loss scores that place, so it gets no label either.
        self._skips_first |= tokenizer.template.prefix[:1] == (end_of_text(tokenizer),)

    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        if not finish_framing(framing):
            return False
        _copy_labels(examples.inputs, examples.labels, examples.bounds, int(self._skips_first))
        return True


@kernel
def _copy_labels(inputs: np.ndarray, labels: np.ndarray, bounds: np.ndarray, skip: int) -> None:
    for row in range(len(inputs)):
        for sequence in range(bounds.shape[1] - 1):
            start, end = bounds[row, sequence] + skip, bounds[row, sequence + 1]
            append(labels[row], start, inputs[row, start:end])
