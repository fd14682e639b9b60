"""A Mix's endless stream of rows, and its entries in a saved state."""

import copy
from collections.abc import Mapping
from itertools import zip_longest
from typing import Any

import numpy as np

from maskloom.errors import OptionError, StateError
from maskloom.formats.records import Records
from maskloom.recipe import Recipe
from maskloom.rows.token_account import of_parts
from maskloom.rows.windows import EpochPlan, RowPlan
from maskloom.storage.files import checksum
from maskloom.stream.deals import Apportionment, Deal, QuotaDeal, ShareDeal
from maskloom.stream.mix import Mix
from maskloom.stream.order import Order, Supply, WindowTable
from maskloom.stream.readers import DocumentReader, RecordReader, Selection
from maskloom.stream.state import WEIGHTS, checked_position
from maskloom.stream.stream import Stream

_PART_FIELDS = ("position", "data", "tokenizer", "window")
"""A saved state has a list for each part: its name, then these. `window` is left out if it is the full window."""


class MixStream(Stream):
    num_rows = None
    reader: DocumentReader | RecordReader

    def __init__(self, mix: Mix, recipe: Recipe) -> None:
        self._recipe, weights, quotas = recipe, [weight for _, weight in mix.parts.values()], mix.quotas
        self._plans: dict[int, RowPlan] = {}
        self._windows: dict[int, int] = {}
        """How many blocks a part shuffles together, where that is not the whole `shuffle_window`."""
        if mix.of_documents:
            self.reader = reader = DocumentReader(mix.corpora, recipe)
            for part in np.flatnonzero(weights).tolist():
                with reader.naming(part):
                    self._plans[part] = plan = EpochPlan(reader.corpora[part], reader.cutter)
                weights[part] *= plan.account.rows / plan.account.used if mix.by == "tokens" else 1
            self.account = of_parts({reader.names[part]: plan.account for part, plan in self._plans.items()})
            if quotas is None:
                self._windows = share_window(
                    reader.window_blocks, {part: len(plan.rows_per_block) for part, plan in self._plans.items()}
                )
            self._make_table()
        else:
            self.reader = RecordReader(
                {name: data for name, (data, _) in mix.parts.items() if isinstance(data, Records)}, recipe
            )
        self._deal: Deal
        if quotas is None:
            shares = Apportionment(weights)
            self._deal = ShareDeal(shares, recipe.seed, recipe.shuffle, "mix")
            drawn = [part for part in zip(mix.parts, shares.weights, strict=True) if part[1]]
            self._digest: str | None = checksum(ascii(drawn).encode())
        else:
            self._deal, self._digest = QuotaDeal(list(quotas.values()), recipe.seed, recipe.shuffle), None
        self._offsets = np.zeros(len(weights), np.int64)
        self._since = self._known_from = 0
        self._absent: dict[str, Mapping[str, Any]] = {}
        """The states of parts that were dropped, for when they come back."""

    def _make_table(self) -> None:
        if isinstance(reader := self.reader, DocumentReader):
            supplies: list[Supply | None] = [None] * len(reader.names)
            for part, plan in self._plans.items():
                window, recipe = self._windows.get(part, reader.window_blocks), self._recipe
                supplies[part] = Supply(
                    plan, Order(plan.rows_per_block, recipe.seed, reader.names[part], recipe.shuffle, window)
                )
            self.table = WindowTable(supplies, reader.cutter)

    def select(self, positions: np.ndarray) -> Selection:
        self._check_known(int(positions[0]))
        parts, own = self._deal.locate(positions - self._since)
        own += self._offsets[parts]
        if isinstance(self.reader, RecordReader):
            return self.reader.selection(positions, parts, own)
        assert self.table is not None
        return self.reader.selection(self.table, positions, parts, parts, own)

    def drawn(self, position: int) -> np.ndarray:
        """How many rows each part has given before `position`."""
        self._check_known(position)
        return self._offsets + self._deal.drawn(position - self._since)

    def identity(self, position: int) -> dict[str, Any]:
        parts = dict(self._absent)
        for part, own in enumerate(self.drawn(position).tolist()):
            parts[self.reader.names[part]] = {
                **self.reader.identity(part),
                "position": own,
                "window": self._windows.get(part),
            }
        if self._digest:
            parts[WEIGHTS] = {"position": self._since, "data": self._digest}
        return {
            "parts": [
                [name, *map(part.get, _PART_FIELDS[: 4 if part.get("window") else 3])] for name, part in parts.items()
            ]
        }

    def resumed(self, state: dict[str, Any]) -> Stream:
        saved, names, position = _saved_parts(state.get("parts")), self.reader.names, state["position"]
        weights = saved.pop(WEIGHTS, {})
        if not saved.keys() & (present := set(names)):
            had = f"the parts {sorted(saved)!r:.300}" if saved else "data that is not a Mix"
            raise StateError(f"this state is for {had}, but this Mix has {names!r:.300}. Keep the names of its parts.")
        stream, positions = copy.copy(self), np.zeros(len(names), np.int64)
        stream._windows = dict(self._windows)
        for part, name in enumerate(names):
            if name in saved:
                with self.reader.naming(part):
                    positions[part] = checked_position(saved[name].get("position"))
                    # Another window would be another order, in which some of the epoch's rows came again.
                    if saved[name].get("window"):
                        stream._windows[part] = checked_position(saved[name]["window"])
                    elif positions[part]:
                        stream._windows.pop(part, None)
                self.reader.check_identity(part, saved[name])
        if stream._windows != self._windows:
            stream._make_table()
        stream._since = 0
        if self._digest:
            same = weights.get("data") == self._digest
            stream._since = min(position, checked_position(weights.get("position"))) if same else position
        stream._offsets = positions - self._deal.drawn(position - stream._since)
        stream._known_from = stream._since if self._digest else position if stream._offsets.any() else 0
        stream._absent = {name: part for name, part in saved.items() if name not in present}
        return stream

    def _check_known(self, position: int) -> None:
        if position < self._known_from:
            raise OptionError(
                f"this Mix's weights or parts changed at or before position {self._known_from:,}, so it can't make "
                f"position {position:,}. Load an earlier state, with the weights of that time."
            )


def share_window(blocks: int, sizes: Mapping[int, int]) -> dict[int, int]:
    """Divide a window between parts by their blocks, with at least one for each."""
    total = sum(sizes.values())
    return {part: max(1, blocks * size // total) for part, size in sizes.items()}


def _saved_parts(parts: Any) -> dict[str, dict[str, Any]]:
    try:
        if any(len(part) not in (4, 5) for part in parts or ()):
            raise ValueError
        return {str(name): dict(zip_longest(_PART_FIELDS, values)) for name, *values in parts or ()}
    except (TypeError, ValueError):
        raise StateError("the state's list of Mix parts is damaged. Load an earlier state.") from None
