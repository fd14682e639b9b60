"""Maps positions to rows, for one corpus or one part of a Mix.

An epoch permutes the blocks, deals them into windows of equal size, and permutes each window's rows. `WindowTable` does
this for thousands of parts in one kernel call, and finds the rows' spans in a second call.
"""

from collections.abc import Sequence
from functools import partial
from operator import attrgetter
from typing import Any, NamedTuple

import numpy as np

from maskloom.corpus.placing import GROUP
from maskloom.errors import OptionError
from maskloom.kernels.jit import Record, array_at, inline, kernel
from maskloom.kernels.randomness import draw, draws, permute, permuted, root_key
from maskloom.rows.cutter import Cutter
from maskloom.rows.cutting import CUT
from maskloom.rows.pairs import pair_spans
from maskloom.rows.spans import SPAN, RowSpans, Window, single_spans
from maskloom.rows.windows import BlockWindow, RowPlan
from maskloom.storage.parallel import in_parallel
from maskloom.storage.remote.range_cache import limit_for

_ALWAYS = np.iinfo(np.int64).max
_BLOCKS_AT_ONCE = 64


class Turn(NamedTuple):
    """One window of an epoch: its blocks and its positions."""

    number: int
    blocks: np.ndarray
    """Ascending."""
    positions: range
    """Those that fall in this window. An epoch's only window serves every epoch."""
    start: int
    """Its first place in the epoch."""


class Order:
    def __init__(self, rows_per_block: np.ndarray, seed: int, purpose: str, shuffle: bool, window: int) -> None:
        self.rows, self.shuffle = np.ascontiguousarray(rows_per_block, np.int64), shuffle
        self.num_rows, self._windows = int(self.rows.sum()), -(-len(self.rows) // window)
        self.window_blocks, self.window_rows = -(-len(self.rows) // self._windows), self.num_rows // self._windows
        self._block_key, self.row_key, self.mask_key = (
            root_key(seed, f"{purpose}/{use}") for use in ("blocks", "rows", "masks")
        )
        self._latest: tuple[int, np.ndarray, np.ndarray] | None = None

    def turn_at(self, position: int) -> Turn:
        if self._windows == 1:
            return Turn(0, np.arange(len(self.rows)), range(_ALWAYS), 0)
        epoch, place = divmod(position, self.num_rows)
        edges = np.arange(self._windows + 1) * len(self.rows) // self._windows
        latest = self._latest
        if latest is None or latest[0] != epoch:
            blocks = np.arange(len(self.rows))
            if self.shuffle:
                blocks = permute(draws(self._block_key, np.array([epoch]))[0], blocks, len(blocks))
            latest = self._latest = epoch, blocks, np.concatenate([[0], np.cumsum(self.rows[blocks])])[edges]
        _, blocks, first_places = latest
        number = int(np.searchsorted(first_places, place, "right")) - 1
        start, stop = first_places[number : number + 2].tolist()
        positions = range(position - place + start, position - place + stop)
        return Turn(number, np.sort(blocks[edges[number] : edges[number + 1]]), positions, start)

    def of_one_block(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows at these positions, and a random key for each, where the data is a single block."""
        epochs, rows = np.divmod(positions, self.num_rows)
        if self.shuffle:
            rows = permute(draws(draws(self.row_key, epochs), np.zeros_like(rows)), rows, self.num_rows)
        return rows, draws(draws(self.mask_key, epochs), rows)


class Supply(NamedTuple):
    """Rows without end: a plan's rows, epoch after epoch."""

    plan: RowPlan
    order: Order


_SLOT = np.dtype(
    [
        (name, "i8")
        for name in (
            *("first", "end", "start", "size", "number"),  # of a Turn
            *("num_rows", "shuffle", "row_key", "mask_key"),  # of its Order
            *("groups", "num_groups", "cuts", "num_cuts", "row_firsts"),  # a Window, as addresses and lengths
            *("blocks", "num_blocks"),  # each block's first row in the window, and then in the plan
        )
    ]
)


class WindowTable:
    """The latest window of each supply, cut when it is first drawn from. Safe on any thread."""

    def __init__(self, supplies: Sequence[Supply | None], cutter: Cutter) -> None:
        self._supplies, self._cutter = supplies, cutter
        self.is_remote = any(supply.plan.corpus.stored.is_remote for supply in supplies if supply)
        if self.is_remote:
            _check_room([supply for supply in supplies if supply and supply.plan.corpus.stored.is_remote])
        self.window_rows = sum(order.window_rows for _, order in filter(None, supplies))
        self.forget()

    def forget(self) -> None:
        # The slots, and what they point into. Replaced as a whole, and never changed.
        self._latest: tuple[np.ndarray, list[Any]] = np.zeros(len(self._supplies), _SLOT), [None] * len(self._supplies)
        self._reached = np.zeros(len(self._supplies), np.int64)
        self._coming: dict[int, tuple[Turn, BlockWindow]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowTable, (self._supplies, self._cutter)  # without addresses

    def find(self, supplies: np.ndarray, own: np.ndarray, count: int) -> tuple[np.ndarray, RowSpans, Any]:
        """Find `count` rows: those at each supply's `own` positions, which ascend, and then filler.

        Returns their random keys, their spans, and the memory that remote spans point into. A key depends only on the
        seed, the epoch and the row.
        """
        slots, slot_of, held = self._slots_for(supplies, own)
        self._reached[supplies] = own
        rows, keys, extents = np.empty(len(own), np.int64), np.zeros(count, np.int64), np.zeros((count, 2), np.int64)
        cutter, task = self._cutter, self._cutter.shape.pair_task
        find_rows = partial(_find_rows, slots, slot_of, own, 2 if task else 1, rows, keys, extents)
        if self.is_remote and (uncut := [slot for slot in np.unique(slot_of).tolist() if not held[slot][0].is_whole]):
            find_rows()  # which tells the blocks that are needed
            errands = [errand for slot in uncut for errand in held[slot][0].errands(rows[slot_of == slot])]
            in_parallel(lambda errand: errand(), errands, _BLOCKS_AT_ONCE, lazily=True)
        out = RowSpans(extents, np.empty(find_rows(), SPAN))
        swap = task == "sop" if task else None
        separator = 0 if cutter.separator is None else cutter.separator.ctypes.data
        _find_spans(
            slots,
            slot_of,
            rows,
            keys,
            swap,
            cutter.tokenizer.token_flags,
            None if task else cutter.across,
            separator,
            out,
        )
        return keys, out, held if self.is_remote else None

    def windows_to_prepare(self) -> tuple[list[BlockWindow], list[BlockWindow]]:
        """The remote windows that are in use; and from halfway through any window, the next one."""
        slots, held = self._latest
        in_use = [each[0] for each in held if each and each[0].is_remote] if self.is_remote else []
        halfway, following = slots["first"] + (slots["end"] - slots["first"]) // 2, []
        for supply in np.flatnonzero((slots["end"] > 0) & (self._reached >= halfway)).tolist():
            end, (plan, order) = int(slots["end"][supply]), self._supply(supply)
            if end % order.num_rows or not plan.corpus.stored.is_remote:  # there may be no next epoch to download
                self._coming[supply] = coming = self._window_at(supply, end)
                following.append(coming[1])
        return in_use, following

    def _supply(self, number: int) -> Supply:
        supply = self._supplies[number]
        assert supply is not None, "a part without weight is never drawn"
        return supply

    def _window_at(self, supply: int, position: int) -> tuple[Turn, BlockWindow]:
        coming, (plan, order) = self._coming.pop(supply, None), self._supply(supply)
        if coming and position in coming[0].positions:
            return coming
        turn = order.turn_at(position)
        return turn, plan.window(turn.blocks.tolist())

    def _slots_for(self, supplies: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray, list[Any]]:
        """Slots, each row's slot, and each slot's window and the memory that it points into."""
        slots, held = self._latest
        missed = np.flatnonzero((own < slots["first"][supplies]) | (own >= slots["end"][supplies]))
        if not len(missed):
            return slots, supplies, held
        slots, held, slot_of = slots.copy(), list(held), supplies.copy()
        hit = np.bincount(np.delete(supplies, missed), minlength=len(slots)) > 0
        missed = missed[np.argsort(supplies[missed], kind="stable")]
        waiting = np.split(missed, np.flatnonzero(np.diff(supplies[missed])) + 1)
        for supply in (int(supplies[rows[0]]) for rows in waiting):
            if not hit[supply]:  # its old window is freed before the next is cut
                slots[supply], held[supply] = 0, None
        self._latest = slots, held
        new: list[tuple[int, tuple[int, ...], Any]] = []
        for rows in waiting:
            while len(rows):
                slot, memory = self._cut(supply := int(supplies[rows[0]]), int(own[rows[0]]))
                inside = np.searchsorted(own[rows], slot[1])
                slot_of[rows[:inside]], rows = len(slots) + len(new), rows[inside:]
                new.append((supply, slot, memory))
        newest_slots, newest_held = slots.copy(), list(held)
        for supply, slot, memory in new:
            newest_slots[supply], newest_held[supply] = slot, memory
        self._latest = newest_slots, newest_held
        return (
            np.concatenate([slots, np.array([slot for _, slot, _ in new], _SLOT)]),
            slot_of,
            held + [memory for *_, memory in new],
        )

    def _cut(self, supply: int, position: int) -> tuple[tuple[int, ...], Any]:
        order, (turn, block_window) = self._supply(supply).order, self._window_at(supply, position)
        block_window.begin()
        window, sizes = block_window.arrays, order.rows[turn.blocks]
        blocks = np.concatenate([np.cumsum(sizes) - sizes, np.cumsum(order.rows)[turn.blocks] - sizes])
        return (
            *(turn.positions.start, turn.positions.stop, turn.start, int(sizes.sum()), turn.number),
            *(order.num_rows, order.shuffle, order.row_key, order.mask_key),
            *(window.groups.ctypes.data, len(window.groups), window.cuts.ctypes.data, len(window.cuts)),
            *(window.row_firsts.ctypes.data, blocks.ctypes.data, len(sizes)),
        ), (block_window, window, blocks)


def _check_room(supplies: Sequence[Supply]) -> None:
    """Refuse a cache too small for the windows. Shuffled rows reread each range, so it would download endlessly."""
    needed: dict[str, int] = {}
    for plan, order in supplies:
        stored: Any = plan.corpus.stored
        most = sum(shard.bytes_for_rows for shard in stored.shards)
        needed[stored.digest] = min(most, needed.get(stored.digest, 0) + plan.bytes_to_hold(order.window_blocks))
    shard: Any = min((plan.corpus.shards[0] for plan, _ in supplies), key=attrgetter("folder.limit"))
    if (least := limit_for(sum(needed.values()))) > shard.folder.limit:
        raise OptionError(
            f"{shard.folder.name}: this recipe needs a cache_limit of {-(-least // 10**6):,} MB, and it is "
            f'{shard.folder.limit / 1e6:,.0f} MB. Give cache_limit="{-(-least // 10**6)}MB" to ml.open, or lower '
            "shuffle_window: the cache holds two windows, of that many million tokens each."
        )


@inline
def _row_in_plan(slot: Record, row: int) -> int:
    count = slot["num_blocks"]
    blocks, block, step = array_at(slot["blocks"], 2 * count, np.int64), 0, 1
    while 2 * step < count:
        step *= 2
    while step:  # a search without branches, which could not be foreseen
        probe = min(block + step, count - 1)
        block += (probe - block) & ((blocks[probe] - row - 1) >> 63)
        step >>= 1
    return row - blocks[block] + blocks[count + block]


@kernel
def _find_rows(
    slots: np.ndarray,
    slot_of: np.ndarray,
    own: np.ndarray,
    spans_per_cut: int,
    rows: np.ndarray,
    keys: np.ndarray,
    extents: np.ndarray,
) -> int:
    """Each row's number in its window, its key, and the extent of its spans. Returns how many spans there are."""
    for index in range(len(own)):
        slot = slots[slot_of[index]]
        epoch = own[index] // slot["num_rows"]
        row = own[index] - epoch * slot["num_rows"] - slot["start"]
        if slot["shuffle"]:
            row = permuted(draw(draw(slot["row_key"], epoch), slot["number"]), row, slot["size"])
        rows[index], keys[index] = row, draw(draw(slot["mask_key"], epoch), _row_in_plan(slot, row))
    total = 0
    for index in range(len(own)):  # a loop of its own, so that its cache misses overlap
        slot = slots[slot_of[index]]
        firsts = array_at(slot["row_firsts"], slot["size"] + 1, np.int32)
        extents[index, 0] = total
        total += (firsts[rows[index] + 1] - firsts[rows[index]]) * spans_per_cut
        extents[index, 1] = total
    return total


@kernel
def _find_spans(
    slots: np.ndarray,
    slot_of: np.ndarray,
    rows: np.ndarray,
    keys: np.ndarray,
    swap: bool | None,
    flags: np.ndarray,
    across: bool | None,
    separator: int,
    out: RowSpans,
) -> None:
    """`swap` is for pairs and `across` for other rows. Numba compiles only the branch that is not None."""
    first = 0
    while first < len(rows):
        slot, end = slots[slot_of[first]], first + 1
        while end < len(rows) and slot_of[end] == slot_of[first]:
            end += 1
        window = Window(
            array_at(slot["groups"], slot["num_groups"], GROUP),
            array_at(slot["cuts"], slot["num_cuts"], CUT),
            array_at(slot["row_firsts"], slot["size"] + 1, np.int32),
        )
        some = RowSpans(out.extents[first:end], out.spans)
        if swap is not None:
            pair_spans(window, rows[first:end], keys[first:end], swap, flags, some)
        if across is not None:
            single_spans(window, rows[first:end], across, separator, some)
        first = end
