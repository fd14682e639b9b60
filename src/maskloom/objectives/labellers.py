"""An objective, applied to one tokenizer and shape of row."""

import math
from abc import ABC, abstractmethod
from dataclasses import replace

import numpy as np

from maskloom.errors import OptionError
from maskloom.examples import IGNORE, Examples, RowShape
from maskloom.kernel import kernel
from maskloom.objectives.kinds import MLM, Causal, Custom, Objective, Ramp
from maskloom.objectives.targets import MaskRows, MaskRule, new_scratch, special_ranges
from maskloom.objectives.uniform import mask_tokens, mask_words
from maskloom.objectives.weighted import mask_weighted, new_urn
from maskloom.objectives.weights import WeightTable, weight_table
from maskloom.rows.framing import fill
from maskloom.tokenizer import Tokenizer
from maskloom.words import find_words, is_ordinary


class Labeller(ABC):
    shape: RowShape
    """Of the rows once they are labelled."""
    weights: WeightTable | None = None

    @abstractmethod
    def label(self, examples: Examples, keys: np.ndarray, positions: np.ndarray) -> None:
        """Give targets, in place, to rows that have none and whose ids are within the vocabulary."""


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
        self._rate, self._unit, self._everywhere = options.rate, options.unit, options.all_occurrences
        self.shape = replace(shape, max_predictions=_max_predictions(options, shape), causal=False)
        if not len(tokenizer.replacement_ids):
            raise OptionError("this tokenizer has only special tokens, so nothing can be masked.")
        self._rule = MaskRule(
            flags=tokenizer.token_flags,
            special_ranges=special_ranges(tokenizer.token_flags),
            replacements=tokenizer.replacement_ids,
            mask_id=tokenizer.require("mask", "masked language modelling") if options.mask_share else 0,
            mask_below=round(options.mask_share * 2**32),
            random_below=round((options.mask_share + options.random_share) * 2**32),
            max_predictions=self.shape.max_predictions,
            bernoulli=options.count == "bernoulli",
        )
        lengths = options.max_span if options.unit == "span" else 0
        chances = np.cumprod(np.where(np.arange(lengths) == 0, 1.0, 1 - options.span_p))
        self._span_shares = np.cumsum(chances) / (math.fsum(chances) or 1)
        if options.word_weights is not None:
            self.weights = weight_table(options.word_weights, options.power, tokenizer)

    def label(self, examples: Examples, keys: np.ndarray, positions: np.ndarray) -> None:
        rates = self._rate(positions) if isinstance(self._rate, Ramp) else np.full(len(keys), self._rate, np.float64)
        rows = MaskRows(examples.inputs, examples.labels, examples.bounds, keys, rates)
        scratch = new_scratch(self.shape.seq_len, self.shape.max_per_row)
        if self.weights is not None:
            mask_weighted(
                rows, self._rule, scratch, self.weights, new_urn(self.weights, self.shape.seq_len), self._everywhere
            )
        elif self._unit == "token":
            mask_tokens(rows, self._rule, scratch)
        else:
            mask_words(rows, self._rule, scratch, self._span_shares)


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

    def label(self, examples: Examples, keys: np.ndarray, positions: np.ndarray) -> None:
        _copy_labels(examples.inputs, examples.labels, examples.bounds, int(self.shape.packed))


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

    def label(self, examples: Examples, keys: np.ndarray, positions: np.ndarray) -> None:
        ids = word_ids(examples, self._flags)
        for row in np.flatnonzero(examples.lengths).tolist():
            length, sizes = examples.lengths[row], np.diff(examples.bounds[row])
            rng = np.random.default_rng(int(keys[row]) % 2**64)
            sequence_ids = np.repeat(np.arange(len(sizes), dtype=np.int32), sizes)
            result = self._function(examples.inputs[row, :length].copy(), ids[row, :length], sequence_ids, rng)
            inputs, labels = self._checked(result, length, positions[row])
            examples.inputs[row, :length], examples.labels[row, :length] = inputs, labels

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
