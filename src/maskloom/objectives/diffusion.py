"""Masked diffusion, as in LLaDA and MDLM."""

from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numba import float32, uint32

from maskloom.batch import IGNORE, Examples, RowShape
from maskloom.errors import check_number
from maskloom.kernels import ORDINARY
from maskloom.kernels.buffers import aligned_empty
from maskloom.kernels.jit import fill, inline, kernel
from maskloom.kernels.randomness import draw, uniform
from maskloom.kernels.words import is_ordinary
from maskloom.objectives.objective import Labeller, Objective, needed_tokenizer
from maskloom.rows.cutter import end_of_text
from maskloom.rows.framing import Framing, frame_row
from maskloom.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class Diffusion(Objective):
    """Each sequence draws a rate t, and each of its ordinary and end tokens becomes the mask with that chance.

    Batches gain `loss_weights`, which is 1 / t at the targets, and `loss_denominator`, the count of those tokens.
    The loss is `sum(loss_weights × cross-entropy) / loss_denominator`, which `ml.hf.loss` computes.
    """

    model_kind = "masked"

    min_rate: float = 1e-3
    """The lowest rate: t is drawn uniformly between this and 1."""

    def __post_init__(self) -> None:
        check_number("min_rate", self.min_rate, 1e-6, 1)

    def labeller(self, tokenizer: Tokenizer | None, shape: RowShape) -> Labeller:
        return _DiffusionLabeller(self, needed_tokenizer(tokenizer), shape)

    def ends(self, tokenizer: Tokenizer) -> str:
        return "sequence" if tokenizer.template.suffix or end_of_text(tokenizer) is None else "document"


class _Noise(NamedTuple):
    flags: np.ndarray
    mask_id: int
    min_rate: float


class _NoisedRows(NamedTuple):
    inputs: np.ndarray
    labels: np.ndarray
    bounds: np.ndarray
    keys: np.ndarray
    weights: np.ndarray
    counts: np.ndarray


class _DiffusionLabeller(Labeller):
    def __init__(self, options: Diffusion, tokenizer: Tokenizer, shape: RowShape) -> None:
        self.shape = replace(shape, max_predictions=shape.seq_len, causal=False, weighted=True)
        mask_id = tokenizer.require("mask", "masked diffusion")
        self._noise = _Noise(tokenizer.token_flags, mask_id, float(options.min_rate))

    def learn_ends(self, tokenizer: Tokenizer) -> None:
        flags = tokenizer.token_flags.copy()
        flags[[id for id in (tokenizer.sep_id, tokenizer.eos_id) if id is not None]] |= ORDINARY
        self._noise = self._noise._replace(flags=flags)

    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        examples.loss_weights = weights = aligned_empty(examples.inputs.shape, np.float32)
        examples.loss_counts = counts = np.empty(len(keys), np.int32)
        rows = _NoisedRows(examples.inputs, examples.labels, examples.bounds, keys, weights, counts)
        return _noise_rows(framing, rows, self._noise, np.empty(self.shape.seq_len + 1, np.uint32))


@inline
def _noise_sequence(
    tokens: np.ndarray, labels: np.ndarray, weights: np.ndarray, key: int, noise: _Noise, coins: np.ndarray
) -> int:
    """Returns how many of its tokens are ordinary."""
    rate = noise.min_rate + (1 - noise.min_rate) * uniform(draw(key, -1))
    highest, weight, ordinary = uint32(np.ceil(rate * 2.0**32) - 1), float32(1 / rate), 0
    for pair in range((len(tokens) + 1) // 2):
        bits = draw(key, pair)
        coins[2 * pair], coins[2 * pair + 1] = uint32(bits), uint32(bits >> 32)
    for place in range(len(tokens)):
        is_text = is_ordinary(noise.flags, tokens[place])
        coins[place], ordinary = (coins[place] <= highest) & is_text, ordinary + is_text
    # A loop of its own, and by arithmetic: the processor would guess half of any branches wrong.
    for place in range(len(tokens)):
        token, masked = tokens[place], np.int32(coins[place])
        tokens[place] = token + masked * (noise.mask_id - token)
        labels[place] = IGNORE + masked * (token - IGNORE)
        weights[place] = float32(masked) * weight
    return ordinary


@kernel
def _noise_rows(framing: Framing | None, rows: _NoisedRows, noise: _Noise, coins: np.ndarray) -> bool:
    for row in range(len(rows.inputs)):
        if framing is not None and not frame_row(framing, row):
            return False
        bounds, number, ordinary = rows.bounds[row], 0, 0
        while bounds[number] < bounds[-1]:
            own, key = slice(bounds[number], bounds[number + 1]), draw(rows.keys[row], number)
            ordinary += _noise_sequence(
                rows.inputs[row][own], rows.labels[row][own], rows.weights[row][own], key, noise, coins
            )
            number += 1
        fill(rows.weights[row, bounds[-1] :], 0)
        rows.counts[row] = ordinary
    return True
