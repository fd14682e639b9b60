"""A run in stages: each stage's rows, where it starts, the batches from any position on, and the saved state."""

import json
from bisect import bisect_right
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, NamedTuple

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.errors import OptionError, StateError, check_int, suggest
from maskloom.recipe import Recipe, Stage, batch_sizes
from maskloom.rows.tape import Tape
from maskloom.rows.token_account import TokenAccount, add_up, of_parts
from maskloom.storage.files import checksum
from maskloom.stream.allotting import Allotment, Allotter, Cursor, allot
from maskloom.stream.deals import Apportionment, ShareDeal
from maskloom.stream.mix import Mix, by_exponent
from maskloom.stream.mix_stream import share_window
from maskloom.stream.order import Order, Supply, WindowTable
from maskloom.stream.readers import DocumentReader, Selection
from maskloom.stream.row_maker import RowMaker
from maskloom.stream.schedule import FILLER, Leg, Schedule, StagedSchedule
from maskloom.stream.state import written_rows
from maskloom.stream.stream import MAX_POSITION, Stream

_ONLY_LATER = "Only later stages may change. To go on longer, add a stage; to end one early, seek to the next."
_DIGESTS = ("data", "weights")
"""The keys of a saved stage whose values are digests."""


class StageStream(Stream):
    """One stage's rows. Each part gives the rows of its allotment's plans, one plan after the other."""

    reader: DocumentReader
    table: WindowTable
    num_rows: int
    account: TokenAccount

    def __init__(
        self,
        reader: DocumentReader,
        allotments: Sequence[Allotment],
        shares: Apportionment,
        recipe: Recipe,
        number: int,
        start: int,
    ) -> None:
        self.reader, self.start = reader, start
        self.accounts = [allotment.account for allotment in allotments]
        rows = [account.rows for account in self.accounts]
        self.num_rows, self.account = sum(rows), _total(reader.names, self.accounts)
        # Shares of rows are dealt as they were asked for, unless a part could not give exactly its due.
        shares = shares if shares.of(self.num_rows).tolist() == rows else Apportionment(rows)
        self._deal = ShareDeal(shares, recipe.seed, recipe.shuffle, f"stage {number}", self.num_rows)
        sizes = {
            part: max(len(plan.rows_per_block) for plan, _ in each.plans)
            for part, each in enumerate(allotments)
            if rows[part]
        }
        supplies, lengths = [], []
        for part, window in share_window(reader.window_blocks, sizes).items():
            for index, (plan, epochs) in enumerate(allotments[part].plans):
                if plan.account.rows:
                    purpose = f"{reader.names[part]}/stage {number}/{index}"
                    supplies.append(
                        Supply(plan, Order(plan.rows_per_block, recipe.seed, purpose, recipe.shuffle, window))
                    )
                    lengths.append(plan.account.rows * epochs)
        self.table = WindowTable(supplies, reader.cutter)
        self._part_firsts, self._supply_firsts = np.cumsum([0, *rows]), np.cumsum([0, *lengths])

    def select(self, positions: np.ndarray) -> Selection:
        places = positions[positions != FILLER] - self.start
        if len(places) and not 0 <= places[0] <= places[-1] < self.num_rows:
            raise OptionError(f"positions {positions[0]:,} to {positions.max():,} are not all in one stage.")
        parts, own = self._deal.locate(places) if len(self.accounts) > 1 else (np.zeros_like(places), places)
        own += self._part_firsts[parts]
        supplies = np.searchsorted(self._supply_firsts, own, "right") - 1
        return self.reader.selection(self.table, positions, parts, supplies, own - self._supply_firsts[supplies])


def _total(names: Sequence[str], accounts: Sequence[TokenAccount]) -> TokenAccount:
    return of_parts(dict(zip(names, accounts, strict=True))) if names[0] else accounts[0]


class PlannedStage(NamedTuple):
    recipe: Recipe
    stream: StageStream
    row_maker: RowMaker
    identity: dict[str, Any]
    """All that decides its rows, given the stages before it."""


class StagedRun:
    """A run of stages. All are counted up front, so that resuming costs the same in any stage."""

    def __init__(self, data: Any, recipe: Recipe) -> None:
        if not (isinstance(data, Corpus) or (isinstance(data, Mix) and data.of_documents)):
            raise OptionError(
                f"stages cut text into rows, so they take a corpus or a Mix of corpora, not {data!r:.100}."
            )
        corpora = data.corpora if isinstance(data, Mix) else {"": data}
        tapes = [Tape(corpus, name, recipe.seed, recipe.shuffle) for name, corpus in corpora.items()]
        cursors = [Cursor()] * len(tapes)
        self.stages: list[PlannedStage] = []
        self.positions = [0]
        """Where each stage starts, and the end."""
        for number, stage in enumerate(recipe.stages or ()):
            try:
                cursors = self._add(data, corpora, stage, recipe.in_stage(stage), tapes, cursors)
            except OptionError as error:
                raise OptionError(f"stage {number}: {error}") from None
        parts = zip(*(stage.stream.accounts for stage in self.stages), strict=True)
        self.account = _total(list(corpora), list(map(add_up, parts)))

    def _add(
        self,
        data: Corpus | Mix,
        corpora: dict[str, Corpus],
        stage: Stage,
        recipe: Recipe,
        tapes: list[Tape],
        cursors: list[Cursor],
    ) -> list[Cursor]:
        reader, (weights, by) = DocumentReader(corpora, recipe), _weights(data, stage)
        shares, start = Apportionment(weights), self.positions[-1]
        allotters = [Allotter(tape, reader.cutter, cursor) for tape, cursor in zip(tapes, cursors, strict=True)]
        allotments = allot(reader, allotters, shares, by, int(stage.tokens))
        stream = StageStream(reader, allotments, shares, recipe, len(self.stages), start)
        row_maker = RowMaker(stream, recipe)
        recipe.check_batch(row_maker.shape, stream.num_rows)
        stream.table.forget()  # of any sample that the objective took
        drawn = {name: weight for name, weight in zip(corpora, shares.weights, strict=True) if weight}
        identity = {
            "tokens": stage.tokens,
            "seq_len": reader.length,
            "rows": written_rows(reader.cutter.rows),
            "weights": checksum(ascii((drawn, by if len(drawn) > 1 else "")).encode()),
            "data": checksum(ascii([(name, corpora[name].digest) for name in drawn]).encode()),
        }
        self.stages.append(PlannedStage(recipe, stream, row_maker, identity))
        self.positions.append(check_int("the run's rows", start + stream.num_rows, 1, MAX_POSITION))
        return [allotment.after for allotment in allotments]

    @property
    def num_rows(self) -> int:
        return self.positions[-1]

    def number_at(self, position: int) -> int:
        if position >= self.num_rows:
            raise OptionError(f"position {position:,} is past this run, which has {self.num_rows:,} rows.")
        return bisect_right(self.positions, position) - 1

    def legs(self, start: int, rank: int, world_size: int, last: str) -> Iterator[Leg]:
        """The batches from `start` on. A batch's size follows from its first position, and no batch spans stages."""
        position = start
        for number in range(bisect_right(self.positions, start) - 1, len(self.stages)):
            first, end = self.positions[number : number + 2]
            sizes = batch_sizes(self.stages[number].recipe.batch_size)
            for (_, size), (until, _) in zip(sizes, [*sizes[1:], (end, 0)], strict=True):
                if position < min(first + until, end):
                    schedule = Schedule(position, end, size, rank, world_size, last)
                    steps = min(schedule.countdown, -(-(first + until - position) // schedule.stride))
                    if steps:
                        yield Leg(number, schedule, range(steps))
                    position = (
                        end
                        if steps * schedule.stride < first + until - position
                        else position + steps * schedule.stride
                    )
            position = end

    def schedule(self, start: int, rank: int, world_size: int, last: str) -> StagedSchedule:
        return StagedSchedule(start, self.num_rows, tuple(self.legs(start, rank, world_size, last)))

    def identity(self, position: int) -> dict[str, Any]:
        """The run's part of a saved state: the stages that have begun, and the tokenizer.

        Each stage is a JSON string, because checkpointers flatten lists of dicts and then need the same keys.
        """
        begun = [stage for stage in self.stages if stage.stream.start < position]
        return {
            "stages": [json.dumps(stage.identity) for stage in begun],
            "tokenizer": self.stages[0].stream.reader.tokenizer.digest,
        }

    def resumed(self, state: Mapping[str, Any]) -> "StagedRun":
        try:
            begun = [dict(json.loads(stage)) for stage in state["stages"]]
        except (TypeError, ValueError, RecursionError):
            raise StateError("the state's list of stages is damaged. Load an earlier state.") from None
        for number, saved in enumerate(begun):
            if number == len(self.stages):
                raise StateError(f"stage {number} has begun, and is now missing. {_ONLY_LATER}")
            now = self.stages[number].identity
            changes = [
                f"its {name} changed" if name in _DIGESTS else f"its {name} was {saved.get(name)} and is now {value}"
                for name, value in now.items()
                if saved.get(name) != value
            ]
            if changes:
                raise StateError(f"stage {number} has begun, but {'; '.join(changes)}. {_ONLY_LATER}")
        if state.get("tokenizer") != self.identity(0)["tokenizer"]:
            raise StateError("this state was saved with another tokenizer or other special tokens. Give the same ones.")
        if state["position"] > self.positions[len(begun)]:
            raise StateError("the state's position is past the stages that it lists, so the state is damaged.")
        return self


def _weights(data: Corpus | Mix, stage: Stage) -> tuple[list[float], str]:
    """Each part's weight, and what it is a share of."""
    if not isinstance(data, Mix):
        if stage.weights is not None or stage.exponent is not None:
            raise OptionError("weights and exponent are for a Mix, and this data is one corpus. Leave them out.")
        return [1.0], "tokens"
    if stage.exponent is not None:
        return list(by_exponent(data.corpora, stage.exponent).values()), "tokens"
    if stage.weights is None:
        return [weight for _, weight in data.parts.values()], data.by
    for name in stage.weights:
        if name not in data.parts:
            quotes = "" if isinstance(name, str) else "In YAML, put quotes around a name such as no or 2024. "
            raise OptionError(f"the Mix has no part {name!r}. {quotes}{suggest(name, data.parts):.300}")
    return [stage.weights.get(name, 0.0) for name in data.parts], data.by
