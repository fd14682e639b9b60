"""An objective that the user writes in NumPy."""

from collections.abc import Callable
from dataclasses import KW_ONLY, dataclass, replace

import numpy as np

from maskloom.batch import IGNORE, Examples, RowShape
from maskloom.errors import OptionError, check_int
from maskloom.objectives.objective import Labeller, Objective, finish_framing, needed_tokenizer, word_ids
from maskloom.rows.framing import Framing
from maskloom.tokenizer import Tokenizer


@dataclass(frozen=True)
class Custom(Objective):
    """Your own objective: `function(tokens, word_ids, sequence_ids, rng)` returns `(inputs, labels)` for one row.

    All are arrays as long as the row without its padding. Ids count from 0; special tokens have word id -1. A label
    of -100 means no target. `rng` is a NumPy generator that depends on the row, the epoch and the seed alone.
    """

    function: Callable[[np.ndarray, np.ndarray, np.ndarray, "np.random.Generator"], tuple[np.ndarray, np.ndarray]]
    _: KW_ONLY
    max_predictions: int | None = None
    """The most targets that the function gives a row. None is `seq_len`."""

    def __post_init__(self) -> None:
        if not callable(self.function):
            raise OptionError(f"Custom needs a function, not {self.function!r}.")
        if self.max_predictions is not None:
            check_int("max_predictions", self.max_predictions, 1, 1 << 24)

    def labeller(self, tokenizer: Tokenizer | None, shape: RowShape) -> Labeller:
        return _CustomLabeller(self, needed_tokenizer(tokenizer), shape)


class _CustomLabeller(Labeller):
    is_slow = True

    def __init__(self, options: Custom, tokenizer: Tokenizer, shape: RowShape) -> None:
        self._function, self._flags = options.function, tokenizer.token_flags
        self.shape = replace(shape, max_predictions=int(options.max_predictions or shape.seq_len), causal=False)

    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        if not finish_framing(framing):
            return False
        ids = word_ids(examples, self._flags)
        for row in np.flatnonzero(examples.lengths).tolist():
            length, sizes = examples.lengths[row], np.diff(examples.bounds[row])
            rng = np.random.default_rng(int(keys[row]) % 2**64)
            sequence_ids = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
            result = self._function(examples.inputs[row, :length].copy(), ids[row, :length], sequence_ids, rng)
            inputs, labels = self._checked(result, length, positions[row])
            examples.inputs[row, :length], examples.labels[row, :length] = inputs, labels
        return True

    def _checked(self, result: object, length: int, position: int) -> list[np.ndarray]:
        where = f"at position {position}, the Custom function"
        arrays = [np.asarray(array) for array in result] if isinstance(result, tuple | list) else []
        if len(arrays) != 2 or any(array.shape != (length,) or array.dtype.kind not in "iu" for array in arrays):
            raise OptionError(
                f"{where} must return (inputs, labels): two integer arrays of {length} values each. "
                "For T5's shorter inputs and separate targets, use ml.SpanCorruption()."
            )
        targets = arrays[1][arrays[1] != IGNORE]
        if any(((ids < 0) | (ids >= len(self._flags))).any() for ids in (arrays[0], targets)):
            raise OptionError(f"{where} returned an id outside 0 to {len(self._flags) - 1}. Use -100 for no target.")
        if len(targets) > self.shape.max_predictions:
            raise OptionError(f"{where} chose {len(targets)} targets. Raise max_predictions to allow that.")
        return arrays
