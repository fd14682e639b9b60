"""An objective, applied to one tokenizer and shape of row."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from maskloom.errors import OptionError
from maskloom.examples import IGNORE, Examples, RowShape
from maskloom.kernel import fill, kernel
from maskloom.objectives.kinds import MLM, Causal, Custom, Objective, Ramp
from maskloom.objectives.masking import mask_rows
from maskloom.objectives.targets import MaskRows, MaskRule, new_scratch
from maskloom.objectives.weighted import new_urn
from maskloom.objectives.weights import WeightTable, weight_table
from maskloom.rows.framing import Framing, frame_rows
from maskloom.tokenizer import Tokenizer
from maskloom.words import OrdinaryIds, find_words, is_ordinary


class Labeller(ABC):
    shape: RowShape
    """Of the rows once they are labelled."""
    weights: WeightTable | None = None

    @abstractmethod
    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        """Finish the framing, if any, and give the rows their targets in place.

        Returns False, with the work undone, where the framing meets an id outside the vocabulary.
        """


def labeller_for(objective: Objective, tokenizer: Tokenizer | None, shape: RowShape) -> Labeller:
    if isinstance(objective, Causal):
        return _CausalLabeller(shape)
    if not isinstance(objective, MLM | Custom):
        raise OptionError(f"objective={objective!r} must be ml.MLM(...), ml.Causal() or ml.Custom(function).")
    if tokenizer is None:
        raise OptionError("masking records anew needs their tokenizer. Give it with ml.open(path, tokenizer=...).")
    if isinstance(objective, Custom):
        return _CustomLabeller(objective, tokenizer, shape)
    return _MaskLabeller(objective, tokenizer, shape)


class _MaskLabeller(Labeller):
    def __init__(self, options: MLM, tokenizer: Tokenizer, shape: RowShape) -> None:
        self._rate, self._all_occurrences = options.rate, options.all_occurrences
        self.shape = replace(shape, max_predictions=_max_predictions(options, shape), causal=False)
        if not len(tokenizer.replacement_ids):
            raise OptionError("this tokenizer has only special tokens, so nothing can be masked.")
        mask_id = tokenizer.require("mask", "masked language modelling") if options.mask_share else 0
        self._rule = MaskRule(
            ids=OrdinaryIds.of(tokenizer.token_flags),
            stand_ins=np.concatenate([[0, mask_id], tokenizer.replacement_ids]).astype(np.int32),
            mask_below=round(options.mask_share * 2**32),
            random_below=round((options.mask_share + options.random_share) * 2**32),
            max_predictions=self.shape.max_predictions,
            bernoulli=options.count == "bernoulli",
        )
        self._words = True if options.unit == "word" else None
        self._span_shares = _span_shares(options) if options.unit == "span" else None
        if options.word_weights is not None:
            self.weights = weight_table(options.word_weights, options.power, tokenizer)

    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        rates = self._rate(positions) if isinstance(self._rate, Ramp) else np.full(len(keys), self._rate, np.float64)
        token_mask = examples.labels if examples.token_mask is None else examples.token_mask
        rows = MaskRows(examples.inputs, examples.labels, token_mask, examples.bounds, keys, rates)
        scratch = new_scratch(self.shape.seq_len, self.shape.max_per_row)
        urn = None if self.weights is None else new_urn(self.weights, self._all_occurrences, self.shape.seq_len)
        return mask_rows(framing, rows, self._rule, scratch, self._words, self._span_shares, urn) == len(keys)


def _span_shares(options: MLM) -> np.ndarray:
    lengths = np.arange(options.max_span)
    chances = np.cumprod(np.where(lengths == 0, 1.0, 1 - options.span_p))
    return np.cumsum(chances) / math.fsum(chances)


def _framed(framing: Framing | None) -> bool:
    return framing is None or frame_rows(framing) == len(framing.rows.extents)


def _max_predictions(options: MLM, shape: RowShape) -> int:
    if options.max_predictions is not None:
        return int(options.max_predictions)
    if options.count == "bernoulli":
        return shape.seq_len
    # Rounded first, because 0.07 × 100 is 7.000000000000001.
    unpacked = max(1, math.ceil(round(options.highest_rate * shape.seq_len, 9)))
    return unpacked + (shape.max_per_row if shape.packed else 0)


class _CausalLabeller(Labeller):
    def __init__(self, shape: RowShape) -> None:
        self.shape = replace(shape, max_predictions=shape.seq_len, causal=True)

    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        if not _framed(framing):
            return False
        _copy_labels(examples.inputs, examples.labels, examples.bounds, int(self.shape.packed))
        return True


@kernel
def _copy_labels(inputs: np.ndarray, labels: np.ndarray, bounds: np.ndarray, skip: int) -> None:
    for row in range(len(inputs)):
        for sequence in range(bounds.shape[1] - 1):
            start, end = bounds[row, sequence] + skip, bounds[row, sequence + 1]
            source, target = inputs[row, start:end], labels[row, start:end]
            for place in range(len(source)):
                target[place] = source[place]


class _CustomLabeller(Labeller):
    def __init__(self, options: Custom, tokenizer: Tokenizer, shape: RowShape) -> None:
        self._function, self._flags = options.function, tokenizer.token_flags
        self.shape = replace(shape, max_predictions=int(options.max_predictions or shape.seq_len), causal=False)

    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        if not _framed(framing):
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
            raise OptionError(f"{where} must return (inputs, labels): two integer arrays of {length} values each.")
        targets = arrays[1][arrays[1] != IGNORE]
        if any(((ids < 0) | (ids >= len(self._flags))).any() for ids in (arrays[0], targets)):
            raise OptionError(f"{where} returned an id outside 0 to {len(self._flags) - 1}. Use -100 for no target.")
        if len(targets) > self.shape.max_predictions:
            raise OptionError(f"{where} chose {len(targets)} targets. Raise max_predictions to allow that.")
        return arrays


def word_ids(examples: Examples, flags: np.ndarray) -> np.ndarray:
    """int32 [B, L]: each token's word, counted from 0 in its row; -1 on special tokens and padding."""
    ids = np.full(examples.inputs.shape, -1, np.int32)
    _number_words(examples.tokens, examples.bounds, flags, np.empty(examples.shape.seq_len + 1, np.int32), ids)
    return ids


@kernel
def _number_words(
    tokens: np.ndarray, bounds: np.ndarray, flags: np.ndarray, edges: np.ndarray, ids: np.ndarray
) -> None:
    for row in range(len(tokens)):
        number = 0
        for sequence in range(bounds.shape[1] - 1):
            start, end = bounds[row, sequence], bounds[row, sequence + 1]
            for word in range(find_words(tokens[row, start:end], flags, edges)):
                if is_ordinary(flags, tokens[row, start + edges[word]]):
                    fill(ids[row, start + edges[word] : start + edges[word + 1]], number)
                    number += 1
