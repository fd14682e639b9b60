"""The error types, warnings and the log, and the checks of arguments."""

import difflib
import inspect
import logging
import math
import numbers
import re
import traceback
import warnings
from collections.abc import Iterable
from fractions import Fraction
from importlib import import_module
from itertools import takewhile
from typing import Any

log = logging.getLogger("maskloom")


class Error(Exception):
    """The base class of every expected failure. The message says what happened, where, and what to do."""


class InputError(Error):
    """Text or a tokenizer that can't be read."""


class DataError(Error):
    """A corpus or record file that is missing, damaged or can't be written."""


class OptionError(Error, ValueError):
    """An argument that is wrong, alone or for this data."""


class StateError(Error):
    """A saved state that does not fit this loader."""


class MissingExtraError(Error, ImportError):
    """An optional dependency that is not installed."""


class DataWarning(UserWarning):
    """The work goes on, but the result is probably not what was meant."""


def warn(message: str) -> None:
    """Give a DataWarning, at the line of the user's code that led to it."""
    modules = (frame.f_globals.get("__name__", "") for frame, _ in traceback.walk_stack(inspect.currentframe()))
    own = list(takewhile(lambda module: module.partition(".")[0] == "maskloom", modules))
    warnings.warn(message, DataWarning, stacklevel=len(own) + 1)


def import_extra(module: str, extra: str) -> Any:
    """Import an optional dependency, or say how to install it."""
    try:
        return import_module(module)
    except ModuleNotFoundError as error:
        raise MissingExtraError(
            f"this needs {error.name or module}, which is not installed. "
            f'In a checkout of maskloom, run: pip install ".[{extra}]"'
        ) from error


def suggest(word: object, choices: Iterable[str]) -> str:
    """A sentence that names the choices, the nearest to `word` first."""
    choices = list(choices)
    nearest = difflib.get_close_matches(str(word), choices, n=1)
    return (f"Did you mean {nearest[0]!r}? " if nearest else "") + f"Choose from: {', '.join(choices)}."


def check_choice(name: str, value: object, choices: Iterable[str]) -> None:
    choices = list(choices)
    if not isinstance(value, str) or value not in choices:
        raise OptionError(f"{name}={value!r} is not known. {suggest(value, choices)}")


def check_flag(name: str, value: object) -> None:
    if not isinstance(value, bool):
        raise OptionError(f"{name}={value!r} must be true or false.")


def check_int(name: str, value: object, low: int = 0, high: int | None = None) -> int:
    """`value` as a plain int, if it is a whole number from `low` to `high`."""
    whole = isinstance(value, numbers.Integral) and not isinstance(value, bool)
    number = int(value) if whole else 0  # type: ignore[call-overload]
    if not whole or number < low or (high is not None and number > high):
        limits = f"of at least {low}" if high is None else f"from {low} to {high}"
        raise OptionError(f"{name}={value!r} must be a whole number {limits}.{_without_quotes(value)}")
    return number


def check_executor(executor: object) -> None:
    if executor is not None and not hasattr(executor, "submit"):
        raise OptionError(f"executor={executor!r} must be a Dask client or a concurrent.futures executor.")


def _without_quotes(value: object) -> str:
    return " Write it without quotes." if isinstance(value, str) and re.fullmatch(r"[-+.e\d]+", value) else ""


def check_number(name: str, value: object, low: float = -math.inf, high: float = math.inf) -> float:
    """`value` as a plain float, if it is a finite number from `low` to `high`."""
    number = float(value) if isinstance(value, numbers.Real) and not isinstance(value, bool) else math.nan
    if not (math.isfinite(number) and low <= number <= high):
        limits = f" of at least {low:g}" if low > -math.inf else ""
        if high < math.inf:
            limits = f" from {low:g} to {high:g}"
        raise OptionError(f"{name}={value!r} must be a number{limits}.{_without_quotes(value)}")
    return number


_COUNT = re.compile(r"([0-9]{1,19}(?:_[0-9]{3}){0,6}(?:\.[0-9]{1,9})?(?:e[0-9]{1,2})?) ?([KMBGT]?)", re.I)
_THOUSANDS = {"": 0, "K": 1, "M": 2, "B": 3, "G": 3, "T": 4}


def check_count(name: str, value: object, low: int = 0) -> int:
    """A whole number, which may be written as 2e6, "2M", "1.5B" or "50_000"."""
    count: float | Fraction = math.nan
    written = _COUNT.fullmatch(value) if isinstance(value, str) else None
    if written:
        count = Fraction(written[1].replace("_", "")) * 1000 ** _THOUSANDS[written[2].upper()]
    elif isinstance(value, float | Fraction):
        count = value
    elif isinstance(value, numbers.Integral) and not isinstance(value, bool):
        count = int(value)
    if not low <= count <= 2**62 or count % 1:
        raise OptionError(f'{name}={value!r} must be a whole number of at least {low}, such as 50000 or "50M".')
    return math.floor(count)
