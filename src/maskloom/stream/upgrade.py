"""What earlier releases' loader states mean. The values here are those releases' defaults, and never change."""

from collections.abc import Iterable, Mapping, Sequence
from dataclasses import replace
from fractions import Fraction
from typing import Any

from maskloom.stream.interleave import PERIOD, Apportionment, Interleaver
from maskloom.stream.stream import Stream

SETTINGS = {"seed": 0, "shuffle": True, "shuffle_window": 1024}

ROWS: dict[str, Any] = {"pack": False, "max_per_row": 32, "ends": "fixed"}
ROWS_BY_KIND: dict[str, dict[str, Any]] = {
    "sentences": {**ROWS, "min_tokens": 1, "short_prob": 0.0},
    "chunks": {**ROWS, "tail": "pad", "across_documents": False, "frame": True, "add_separator": True},
    "pairs": {**ROWS, "task": "nsp", "short_prob": 0.1},
}
"""What a state means by leaving out an option of its rows. A new option needs the value that keeps the old rows."""

LATER_STAGES = {"max_per_row": 32, "ends": "fixed"}
"""What the stages that had not begun would have got."""

MIX_BY = "rows"
_PART_KEYS = ("position", "data", "tokenizer")

BATCH_SIZE = 64  # of a loader that was given none, even under a Trainer


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state with all of its settings, and a Mix's parts as lists."""
    state = {**state, "settings": {**SETTINGS, **state["settings"]}}
    parts = state.get("parts")
    if isinstance(parts, Mapping) and all(isinstance(part, Mapping) for part in parts.values()):  # release 1
        state["parts"] = [[name, *map(part.get, _PART_KEYS)] for name, part in parts.items()]
    return state


def unlisted_by(has_weights: bool, weights: Sequence[float]) -> str:
    """What a Mix weighed by, where its state does not say.

    Only a Mix by tokens, or one with a share too small for a quota, saved its weights.
    """
    return "tokens" if has_weights and quotas(weights) else MIX_BY


def quotas(weights: Sequence[float]) -> list[int] | None:
    """Each part's rows in every period of a Mix by rows, rounded by largest remainder. None if one would get none."""
    total = sum(map(Fraction, weights))
    exact = [Fraction(weight) * PERIOD / total for weight in weights]
    counts = list(map(int, exact))
    for part in sorted(range(len(exact)), key=lambda part: counts[part] - exact[part])[: PERIOD - sum(counts)]:
        counts[part] += 1
    return counts if all(count for count, weight in zip(counts, weights, strict=True) if weight) else None


def mix_by_rows(stream: Stream, weights: Sequence[float]) -> Stream:
    """The stream of a Mix whose state has no weights: every period the same, and a whole window for each part."""
    counts = quotas(weights)
    if counts is None:
        return stream
    interleaver = Interleaver(Apportionment(counts), stream.recipe.seed, stream.recipe.shuffle, "mix")
    return replace(stream, interleaver=interleaver, window_blocks={}, weights_digest=None)


def parts_in_checkpoint(keys: Iterable[str], names: set[str]) -> dict[str, dict[str, None]] | None:
    """Release 1 gave each part keys of its own. These are those of the Mix in a checkpoint that is most like ours."""
    mixes: dict[str, dict[str, dict[str, None]]] = {}
    for key in keys:
        owner, found, rest = key.partition(".parts.")
        name, _, field = rest.rpartition(".")
        if found and field in _PART_KEYS:
            mixes.setdefault(owner, {}).setdefault(name, {})[field] = None
    parts = max(mixes.values(), key=lambda parts: len(names & parts.keys()), default={})
    return parts if names & parts.keys() else None
