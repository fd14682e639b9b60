"""Choosing held-out documents. Each has a draw in [0, 1) from the hash of its content, and the lowest are held out."""

import hashlib
from collections.abc import Callable, Iterable
from typing import NamedTuple

import numpy as np


class Draws(NamedTuple):
    """The draws of some documents, and a function that reads their lengths in tokens."""

    values: np.ndarray
    lengths: Callable[[], np.ndarray]


def draws_of(hashes: np.ndarray, seed: int, depth: int) -> np.ndarray:
    """`depth` counts earlier splits. It salts the draws, so that a side can be split again with the same seed."""
    mixed = hashes ^ np.frombuffer(hashlib.blake2b(f"{seed}/{depth}".encode(), digest_size=8).digest(), "<u8")
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
    return (mixed >> np.uint64(11)) * 2.0**-53


def sides_taken(draws: Iterable[Draws], fraction: float) -> set[bool]:
    """Which sides get a document: True is the held-out one. Stops reading once both have."""
    sides: set[bool] = set()
    for some in draws:
        sides.update(np.unique(some.values < fraction).tolist())
        if len(sides) == 2:
            break
    return sides


def fraction_for(draws: Iterable[Draws], tokens: int, most: int | None = None) -> float:
    """The least fraction that holds out so many tokens, but neither all documents nor more than `most` tokens.

    0 if that leaves none to hold out.
    """
    lowest, lengths, highest = np.empty(0), np.empty(0, np.int64), 0.0
    for some in draws:
        highest = max(highest, some.values.max(initial=0))
        near = some.values <= (lowest[-1] if lengths.sum() >= tokens else 1)
        if near.any():
            lowest, lengths = np.append(lowest, some.values[near]), np.append(lengths, some.lengths()[near])
            order = np.argsort(lowest)
            last = lowest[order[min(int(np.searchsorted(np.cumsum(lengths[order]), tokens)), len(order) - 1)]]
            order = order[lowest[order] <= last]  # duplicates of the last document stay with it
            lowest, lengths = lowest[order], lengths[order]
    too_high = highest if most is None else lowest[np.cumsum(lengths) > most].min(initial=highest)
    return float(np.nextafter(lowest[lowest < too_high][-1], 1)) if (lowest < too_high).any() else 0.0
