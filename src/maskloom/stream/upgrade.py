"""What earlier releases' loader states mean. The values here are those releases' defaults, and never change."""

from collections.abc import Mapping
from typing import Any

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

BATCH_SIZE = 64  # of a loader that was given none, even under a Trainer


def upgraded(state: Mapping[str, Any]) -> dict[str, Any]:
    """The state with all of its settings, and a Mix's parts as lists."""
    state = {**state, "settings": {**SETTINGS, **state["settings"]}}
    parts = state.get("parts")
    if isinstance(parts, Mapping) and all(isinstance(part, Mapping) for part in parts.values()):  # release 1
        state["parts"] = [[name, *map(part.get, ("position", "data", "tokenizer"))] for name, part in parts.items()]
    return state


def unlisted_by(has_weights: bool, fits_quotas: bool) -> str:
    """What a Mix weighed by, where its state does not say.

    Only a Mix by tokens, or one with a share too small for a quota, saved its weights.
    """
    return "tokens" if has_weights and fits_quotas else MIX_BY
