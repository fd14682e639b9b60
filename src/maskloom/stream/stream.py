"""A stage's stream of rows, from one or more parts. Threads, ranks and batches only cut it up."""

from collections.abc import Mapping, Sequence
from dataclasses import dataclass, field
from typing import NamedTuple

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.errors import OptionError
from maskloom.formats.records import Records
from maskloom.recipe import Recipe
from maskloom.rows.spans import SPAN
from maskloom.rows.token_account import TokenAccount
from maskloom.rows.windows import EpochPlan, RowPlan
from maskloom.storage.files import checksum
from maskloom.stream.budget import Budget
from maskloom.stream.interleave import Apportionment, Interleaver
from maskloom.stream.mix import Data, Mix, corpora_of, parts_of, weights_of
from maskloom.stream.order import Order, WindowTable
from maskloom.stream.readers import DocumentReader, RecordReader, Selection
from maskloom.stream.schedule import FILLER

MAX_POSITION = 2**62


class Portion(NamedTuple):
    """Some of a part's text, as rows. A part gives its portions one after the other."""

    part: int
    plan: RowPlan
    purpose: str
    """Seeds its order."""
    rows: int
    """How many rows it gives before the part's next portion. The last goes on without end."""


@dataclass(kw_only=True, eq=False)
class Stream:
    reader: DocumentReader | RecordReader
    recipe: Recipe
    interleaver: Interleaver
    portions: Sequence[Portion] = ()
    """Records have none, since they are rows already."""
    window_blocks: Mapping[int, int] = field(default_factory=dict)
    """How many blocks a part shuffles together. One that is not listed has the whole `shuffle_window`."""
    accounts: Mapping[str, TokenAccount] = field(default_factory=dict)
    """Of each part: of its share of a stage, or else of one of its epochs."""
    num_rows: int | None = None
    """In a stage or an epoch. None for a Mix that goes on without end."""
    start: int = 0
    """The first position."""
    origin: int = 0
    """The position from which the interleaver counts."""
    offsets: np.ndarray | None = None
    """Rows to add to what the interleaver has drawn of each part, once a Mix's weights have changed."""
    known_from: int = 0
    """Before this position, the Mix had other weights."""
    weights_digest: str | None = None
    """For a saved state to tell whether they have changed."""

    def __post_init__(self) -> None:
        self.table: WindowTable | None = None
        if isinstance(self.reader, DocumentReader):
            orders = []
            for part, plan, purpose, _ in self.portions:
                window = self.window_blocks.get(part, self.reader.window_blocks)
                orders.append(Order(plan.rows_per_block, self.recipe.seed, purpose, self.recipe.shuffle, window))
            weights = self.interleaver.shares.weights
            shares = np.array([weights[portion.part] for portion in self.portions]) / sum(weights)
            self.table = WindowTable([portion.plan for portion in self.portions], orders, shares.tolist())
        parts = [portion.part for portion in self.portions]
        self._first_portions = np.searchsorted(parts, np.arange(len(self.reader.names)))
        self._portion_starts = np.cumsum([0, *(portion.rows for portion in self.portions)])
        self._has_later_portions = len(set(parts)) < len(parts)

    def select(self, positions: np.ndarray) -> Selection:
        """Find the rows at `positions`, which must ascend, except for any FILLER at the end."""
        real = positions[positions != FILLER]
        if len(real):
            self._check_known(int(real[0]))
        parts, own = self.interleaver.locate(real - self.origin)
        if self.offsets is not None:
            own += self.offsets[parts]
        with_filler = np.append(parts, np.zeros(len(positions) - len(parts), np.int64))
        if isinstance(self.reader, RecordReader):
            keys, numbers = self.reader.find(parts, own, len(positions))
            return Selection(positions, keys, with_filler, numbers, np.empty(0, SPAN), None)
        portions = self._first_portions[parts]
        if self._has_later_portions:
            own += self._portion_starts[portions]
            portions = np.searchsorted(self._portion_starts, own, "right") - 1
            own -= self._portion_starts[portions]
        assert self.table is not None
        keys, found, memory = self.table.find(portions, own, len(positions))
        return Selection(positions, keys, with_filler, *found, memory=(self.reader, memory))

    def drawn(self, position: int) -> np.ndarray:
        """How many rows each part has given before `position`."""
        self._check_known(position)
        drawn = self.interleaver.drawn(position - self.origin)
        return drawn if self.offsets is None else drawn + self.offsets

    def _check_known(self, position: int) -> None:
        if position < self.known_from:
            raise OptionError(
                f"this Mix's weights or parts changed at or before position {self.known_from:,}, so it can't make "
                f"position {position:,}. Load an earlier state, with the weights of that time."
            )


def repeating_stream(data: Data, recipe: Recipe) -> Stream:
    """Each part's epochs, one after the other. Its documents are cut whole, the same way in every epoch."""
    if not isinstance(data, Corpus | Records | Mix):
        raise OptionError(
            f"a Loader takes what ml.build or ml.open returns, or an ml.Mix; not a {type(data).__name__}."
        )
    parts, weights, corpora = parts_of(data), weights_of(data), corpora_of(data)
    records = {name: part for name, part in parts.items() if isinstance(part, Records)}
    reader = DocumentReader(corpora, recipe) if corpora else RecordReader(records, recipe)
    portions, window_blocks = [], {}
    if isinstance(reader, DocumentReader):
        used = np.flatnonzero(weights).tolist()
        plans = reader.for_parts(lambda part: EpochPlan(reader.corpora[part], reader.cutter), used)
        for part, plan in zip(used, plans, strict=True):
            portions.append(Portion(part, plan, reader.names[part], plan.account.rows))
            if isinstance(data, Mix) and data.by == "tokens":
                weights[part] *= plan.account.rows / plan.account.used
        window_blocks = _share_window(reader.window_blocks, portions)
    shares = Apportionment(weights)
    stream = Stream(
        reader=reader,
        recipe=recipe,
        interleaver=Interleaver(shares, recipe.seed, recipe.shuffle, "mix/{}"),
        portions=portions,
        window_blocks=window_blocks,
        accounts={reader.names[portion.part]: portion.plan.account for portion in portions},
    )
    if isinstance(data, Mix):
        drawn = [part for part in zip(parts, shares.weights, strict=True) if part[1]]
        stream.weights_digest = checksum(ascii(drawn).encode())
    else:
        stream.num_rows = portions[0].rows if portions else len(data)
    return stream


def stage_stream(
    reader: DocumentReader, recipe: Recipe, budgets: Sequence[Budget], shares: Apportionment, number: int, start: int
) -> Stream:
    """Each part's budget of text, once."""
    accounts = {name: budget.account for name, budget in zip(reader.names, budgets, strict=True)}
    rows = [account.rows for account in accounts.values()]
    if shares.of(sum(rows)).tolist() != rows:  # a part could not give exactly its due
        shares = Apportionment(rows)
    every = [
        Portion(part, plan, f"{reader.names[part]}/stage {number}/{index}", plan.account.rows * epochs)
        for part, budget in enumerate(budgets)
        for index, (plan, epochs) in enumerate(budget.plans)
    ]
    portions = [portion for portion in every if portion.rows]
    return Stream(
        reader=reader,
        recipe=recipe,
        interleaver=Interleaver(shares, recipe.seed, recipe.shuffle, f"stage {number}/{{}}", sum(rows)),
        portions=portions,
        window_blocks=_share_window(reader.window_blocks, portions),
        accounts=accounts,
        num_rows=sum(rows),
        start=start,
        origin=start,
        known_from=start,
    )


def _share_window(blocks: int, portions: Sequence[Portion]) -> dict[int, int]:
    """Divide a window between the parts by their blocks, with at least one for each."""
    sizes: dict[int, int] = {}
    for portion in portions:
        sizes[portion.part] = max(sizes.get(portion.part, 0), len(portion.plan.rows_per_block))
    total = sum(sizes.values())
    return {part: max(1, blocks * size // total) for part, size in sizes.items()}
