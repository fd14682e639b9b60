"""A table of word weights: reading it, checking it, and measuring how much of the text it covers."""

import json
import math
import os
from collections.abc import Mapping
from numbers import Real
from pathlib import Path
from typing import NamedTuple

import numpy as np

from maskloom.batch import Examples
from maskloom.errors import InputError, warn
from maskloom.kernels.jit import kernel
from maskloom.kernels.words import Spellings, find_slot, hash_spellings, table_size, word_hash, words_of
from maskloom.objectives.objective import word_starts
from maskloom.tokenizer import Tokenizer

LITTLE_COVERAGE = 0.5


class WeightTable(NamedTuple):
    """Listed words are numbered from 1. Number 0, of weight 0, stands for all others."""

    spellings: Spellings
    """The hash of each token's spelling."""
    keys: np.ndarray
    numbers: np.ndarray
    """The number of the word in each slot of `keys`."""
    token_numbers: np.ndarray
    """The number of each token as a word by itself, which most words are."""
    weights: np.ndarray
    """weight^power by number, scaled so that the highest is 1."""


def weight_table(
    source: Mapping[str, float] | str | os.PathLike[str], power: float, tokenizer: Tokenizer
) -> WeightTable:
    name, weights = (
        ("word_weights", source) if isinstance(source, Mapping) else (str(source), _read(Path(source).expanduser()))
    )
    for word, weight in weights.items():
        number = isinstance(weight, int | float | Real) and not isinstance(weight, bool)
        if not (isinstance(word, str) and number and abs(weight) < 1e308):
            raise InputError(f"{name}: the entry {word!r}: {weight!r} is not a word with a finite number. Mend it.")
    usable = {word: weight for word, weight in weights.items() if weight > 0 and word}
    if len(usable) < len(weights):
        negative = sum(weight < 0 for weight in weights.values())
        warn(
            f"{name}: {len(weights) - len(usable):,} of {len(weights):,} words will never be masked: {negative:,} have "
            "a negative weight, and the rest a weight of 0. To favour rare words, use a negative power."
        )
    usable = _in_own_case(usable, tokenizer)
    logs = power * np.log(np.array(list(usable.values()), np.float64))
    # Rounding to float32 hides the last bit of a machine's logarithm. The floor keeps every weight above 0.
    powers = np.exp(np.maximum(logs - logs.max(initial=-math.inf), -87)).astype(np.float32)
    slots = table_size(len(usable))
    numbers, token_numbers = np.zeros(slots, np.uint32), np.zeros(tokenizer.vocab_size, np.uint32)
    spellings = hash_spellings(tokenizer.spellings)
    table = WeightTable(spellings, np.zeros(slots, np.int64), numbers, token_numbers, np.append(np.float32(0), powers))
    _insert(table, hash_spellings([word.encode(errors="surrogatepass") for word in usable]).hashes)
    return table


def measure_coverage(table: WeightTable, examples: Examples, flags: np.ndarray) -> float:
    """The share of these rows' ordinary tokens that are in words with a weight. Warns when it is little."""
    edges = np.empty(examples.shape.seq_len + 1, np.int32)
    covered, total = _count_covered(table, examples.inputs, word_starts(examples), examples.bounds, flags, edges)
    coverage = covered / max(total, 1)
    if coverage < LITTLE_COVERAGE:
        warn(
            f"word_weights covers only {coverage:.1%} of the text, and unlisted words are never masked. Spell its "
            "words as the tokenizer normalises them (case, accents); corpus.document_frequencies() does."
        )
    return coverage


def _read(path: Path) -> Mapping[str, float]:
    try:
        weights = json.loads(path.read_bytes())
    except OSError as error:
        raise InputError(f"{path}: word_weights can't be read ({error.strerror}). Check the path.") from error
    except (ValueError, RecursionError) as error:
        raise InputError(f'{path}: not JSON ({error}). Write one object: {{"word": 3, ...}}.') from error
    if not isinstance(weights, dict):
        raise InputError(f'{path}: holds a {type(weights).__name__}. Write one object: {{"word": 3, ...}}.')
    return weights


def _in_own_case(weights: dict[str, float], tokenizer: Tokenizer) -> dict[str, float]:
    """An uncased corpus has no capitals to match. A word that is listed in lower case too keeps that weight."""
    folded = {word.lower(): weight for word, weight in weights.items() if word != word.lower()}
    if not folded or any(spelling != spelling.lower() for spelling in tokenizer.spellings):
        return weights
    own = {word: weight for word, weight in weights.items() if word == word.lower()}
    return own | {word: weight for word, weight in folded.items() if word not in own}


@kernel
def _insert(table: WeightTable, hashes: np.ndarray) -> None:
    for index in range(len(hashes)):
        slot = find_slot(table.keys, hashes[index])
        table.keys[slot], table.numbers[slot] = hashes[index], index + 1
    for token in range(len(table.token_numbers)):
        table.token_numbers[token] = table.numbers[find_slot(table.keys, table.spellings.hashes[token])]


@kernel
def _count_covered(
    table: WeightTable, inputs: np.ndarray, starts: np.ndarray, bounds: np.ndarray, flags: np.ndarray, edges: np.ndarray
) -> tuple[int, int]:
    covered, total = 0, 0
    for row in range(len(inputs)):
        for sequence in range(bounds.shape[1] - 1):
            start, end = bounds[row, sequence], bounds[row, sequence + 1]
            tokens = inputs[row, start:end]
            for word in range(words_of(tokens, starts[row, start:end], flags, edges)):
                key = word_hash(tokens, edges[word], edges[word + 1], table.spellings)
                total += (edges[word + 1] - edges[word]) * (key != 0)
                covered += (edges[word + 1] - edges[word]) * (table.numbers[find_slot(table.keys, key)] != 0)
    return covered, total
