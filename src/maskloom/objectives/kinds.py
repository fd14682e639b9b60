"""The options that say what is predicted."""

import os
from collections.abc import Callable, Mapping
from dataclasses import KW_ONLY, dataclass, field

import numpy as np

from maskloom.errors import OptionError, check_choice, check_flag, check_int, check_number


def _check_rate(name: str, rate: object) -> None:
    if check_number(name, rate, 0, 1) == 0:
        raise OptionError(f"{name}=0 would predict nothing. Give a share above 0, such as 0.15.")


@dataclass(frozen=True)
class Ramp:
    """A rate that goes linearly from `start` at position 0 to `end` at position `over_rows`, and stays there."""

    start: float
    end: float
    _: KW_ONLY
    over_rows: int

    def __post_init__(self) -> None:
        _check_rate("start", self.start)
        _check_rate("end", self.end)
        check_int("over_rows", self.over_rows, 1)

    def __call__(self, positions: np.ndarray) -> np.ndarray:
        return np.interp(positions, [0, self.over_rows], [self.start, self.end])


@dataclass(frozen=True, kw_only=True)
class MLM:
    """Masked language modelling. Special tokens and padding are never targets or replacements."""

    rate: float | Ramp = 0.15
    """A sequence's budget is `max(1, round(rate × ordinary tokens))`."""
    unit: str = "token"
    """"token" meets the budget exactly; "word" and "span" stay within it unless nothing fits."""
    mask_share: float = 0.8
    random_share: float = 0.1
    """Targets in neither share keep their token."""
    max_predictions: int | None = None
    """The most targets in a row. None leaves room for every budget."""
    count: str = "exact"
    """"bernoulli" flips a coin for each token to get the budget, which may then be 0."""
    word_weights: Mapping[str, float] | str | os.PathLike[str] | None = field(default=None, repr=False, hash=False)
    """Word → weight, or a JSON file of that. Whole words are drawn by weight^power; unlisted ones never are."""
    power: float = 1.0
    all_occurrences: bool = False
    """Mask a drawn word wherever it occurs in the sequence, as far as the budget holds."""
    span_p: float = 0.2
    max_span: int = 10
    """Span lengths, in words, are geometric with parameter `span_p`, up to `max_span`."""

    def __post_init__(self) -> None:
        if not isinstance(self.rate, Ramp):
            _check_rate("rate", self.rate)
        check_choice("unit", self.unit, ("token", "word", "span"))
        check_choice("count", self.count, ("exact", "bernoulli"))
        shares = check_number("mask_share", self.mask_share, 0, 1) + check_number(
            "random_share", self.random_share, 0, 1
        )
        if shares > 1 + 1e-9:
            raise OptionError(
                f"mask_share={self.mask_share} and random_share={self.random_share} add up to more than 1. Lower one."
            )
        if self.max_predictions is not None:
            check_int("max_predictions", self.max_predictions, 1, 1 << 24)
        check_number("power", self.power, -1000, 1000)
        check_flag("all_occurrences", self.all_occurrences)
        check_number("span_p", self.span_p, 1e-6, 1)
        check_int("max_span", self.max_span, 1, 1 << 16)
        if self.word_weights is None:
            if self.power != 1 or self.all_occurrences:
                raise OptionError("power and all_occurrences apply to word_weights. Give word_weights too.")
        elif not isinstance(self.word_weights, Mapping | str | os.PathLike):
            raise OptionError("word_weights must be a mapping of words to weights, or the path of a JSON file of one.")
        elif self.unit == "span":
            raise OptionError('word_weights draws single words, so it can\'t go with unit="span". Use unit="word".')

    @property
    def highest_rate(self) -> float:
        return max(self.rate.start, self.rate.end) if isinstance(self.rate, Ramp) else self.rate


@dataclass(frozen=True)
class Causal:
    """Next-token prediction. Labels are the inputs, unshifted; a packed sequence's first token has none."""


@dataclass(frozen=True)
class Custom:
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


Objective = MLM | Causal | Custom
