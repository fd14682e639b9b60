"""Maps positions to rows, for one corpus or one part of a Mix.

An epoch permutes the blocks, divides them into windows of equal size, and permutes each window's rows. `WindowTable`
does this for thousands of parts in one kernel call, and finds the rows' spans in a second call.
"""

from collections.abc import Sequence
from functools import partial
from typing import Any, NamedTuple

import numpy as np

from maskloom.corpus.numbering import slowest
from maskloom.corpus.placing import GROUP
from maskloom.kernels.jit import Record, array_at, inline, kernel
from maskloom.kernels.randomness import draw, draws, permute, permuted, root_key
from maskloom.rows.cutting import CUT
from maskloom.rows.pairs import pair_spans
from maskloom.rows.spans import SPAN, RowSpans, Window, single_spans
from maskloom.rows.windows import BlockWindow, RowPlan
from maskloom.storage.parallel import call_all
from maskloom.stream.schedule import ENDLESS


class WindowPlace(NamedTuple):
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

    def window_at(self, position: int) -> WindowPlace:
        if self._windows == 1:
            return WindowPlace(0, np.arange(len(self.rows)), range(ENDLESS), 0)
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
        return WindowPlace(number, np.sort(blocks[edges[number] : edges[number + 1]]), positions, start)

    def of_one_block(self, positions: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """The rows at these positions, and a random key for each, where the data is a single block."""
        epochs, rows = np.divmod(positions, self.num_rows)
        if self.shuffle:
            rows = permute(draws(draws(self.row_key, epochs), np.zeros_like(rows)), rows, self.num_rows)
        return rows, draws(draws(self.mask_key, epochs), rows)


_SLOT = np.dtype(
    [
        (name, "i8")
        for name in (
            *("first", "end", "start", "size", "number"),  # of a WindowPlace
            *("num_rows", "shuffle", "row_key", "mask_key"),  # of its Order
            *("groups", "num_groups", "cuts", "num_cuts", "row_firsts"),  # a Window, as addresses and lengths
            *("blocks", "num_blocks"),  # a BlockWindow's `first_rows`
        )
    ]
)
_LASTING = 4
"""A slow window that lasts so many times as long as the others is fetched row by row: a run may use little of it."""
_Held = list[BlockWindow | None]
"""The window that each slot points into."""


class WindowTable:
    """The latest window of each portion's rows, cut when it is first drawn from. Safe on any thread."""

    def __init__(self, plans: Sequence[RowPlan], orders: Sequence[Order], shares: Sequence[float]) -> None:
        """`shares` are each portion's of the rows."""
        self._plans, self._orders, self._shares = plans, orders, shares
        placement = slowest(plan.corpus.stored for plan in plans).placement
        placement.check_room(plan.reads(order.window_blocks) for plan, order in zip(plans, orders, strict=True))
        self.is_slow, self.window_rows = placement.is_slow, sum(order.window_rows for order in orders)
        self._is_lasting = [
            plan.placement.is_slow and order.window_rows > _LASTING * share * self.window_rows
            for plan, order, share in zip(plans, orders, shares, strict=True)
        ]
        self.forget()

    def forget(self) -> None:
        held: _Held = [None] * len(self._plans)
        self._latest = np.zeros(len(self._plans), _SLOT), held  # replaced as a whole, and never changed
        self._reached = np.zeros(len(self._plans), np.int64)
        self._coming: dict[int, tuple[WindowPlace, BlockWindow]] = {}

    def __reduce__(self) -> tuple[Any, ...]:
        return WindowTable, (self._plans, self._orders, self._shares)  # without addresses

    def find(self, portions: np.ndarray, own: np.ndarray, count: int) -> tuple[np.ndarray, RowSpans, _Held]:
        """Find `count` rows: those at each portion's `own` positions, which ascend, and then filler.

        Returns their random keys, their spans, and the windows whose copies those point into. A key depends only on the
        seed, the epoch and the row.
        """
        slots, slot_of, held = self._slots_for(portions, own)
        self._reached[portions] = own
        rows, keys, extents = np.empty(len(own), np.int64), np.zeros(count, np.int64), np.zeros((count, 2), np.int64)
        cutter, task = self._plans[0].cutter, self._plans[0].cutter.shape.pair_task
        find_rows = partial(_find_rows, slots, slot_of, own, 2 if task else 1, rows, keys, extents)
        used = {slot: held[slot] for slot in np.unique(slot_of).tolist()} if self.is_slow else {}
        if uncut := {slot: window for slot, window in used.items() if window and not window.is_whole}:
            find_rows()  # which tells the blocks that are needed
            jobs = [cut for slot, window in uncut.items() for cut in window.cut_jobs(rows[slot_of == slot])]
            call_all(jobs, lazily=True)
        num_spans = find_rows()
        out = RowSpans(extents, np.empty(num_spans, SPAN))
        swap, across = (task == "sop", None) if task else (None, cutter.across)
        separator = 0 if cutter.separator is None else cutter.separator.ctypes.data
        _find_spans(slots, slot_of, rows, keys, swap, cutter.tokenizer.token_flags, across, separator, out)
        return keys, out, list(used.values())

    def windows_to_prepare(self) -> tuple[list[BlockWindow], list[BlockWindow]]:
        """The slow windows that are in use; and from halfway through any window, the next one."""
        slots, held = self._latest
        windows = zip(held, self._is_lasting, strict=True) if self.is_slow else ()
        in_use = [window for window, is_lasting in windows if window and window.is_slow and not is_lasting]
        halfway, following = slots["first"] + (slots["end"] - slots["first"]) // 2, []
        for portion in np.flatnonzero((slots["end"] > 0) & (self._reached >= halfway)).tolist():
            end, plan, order = int(slots["end"][portion]), self._plans[portion], self._orders[portion]
            is_wanted = end % order.num_rows or not plan.placement.is_slow  # there may be no next epoch to wait for
            if is_wanted and not self._is_lasting[portion]:
                self._coming[portion] = coming = self._window_at(portion, end)
                following.append(coming[1])
        return in_use, following

    def _window_at(self, portion: int, position: int) -> tuple[WindowPlace, BlockWindow]:
        coming = self._coming.pop(portion, None)
        if coming and position in coming[0].positions:
            return coming
        place = self._orders[portion].window_at(position)
        return place, self._plans[portion].window(place.blocks.tolist())

    def _slots_for(self, portions: np.ndarray, own: np.ndarray) -> tuple[np.ndarray, np.ndarray, _Held]:
        """Slots, each row's slot, and what each slot points into."""
        slots, held = self._latest
        missed = np.flatnonzero((own < slots["first"][portions]) | (own >= slots["end"][portions]))
        if not len(missed):
            return slots, portions, held
        slots, held, slot_of = slots.copy(), list(held), portions.copy()
        hit = np.bincount(np.delete(portions, missed), minlength=len(slots)) > 0
        missed = missed[np.argsort(portions[missed], kind="stable")]
        waiting = np.split(missed, np.flatnonzero(np.diff(portions[missed])) + 1)
        for portion in (int(portions[rows[0]]) for rows in waiting):
            if not hit[portion]:  # its old window is freed before the next is cut
                slots[portion], held[portion] = 0, None
        self._latest = slots, held
        newest_slots, newest_held, all_slots, all_held = slots.copy(), list(held), [slots], list(held)
        for rows in waiting:
            portion = int(portions[rows[0]])
            while len(rows):
                newest_held[portion] = self._cut(portion, int(own[rows[0]]), newest_slots[portion])
                inside = np.searchsorted(own[rows], newest_slots[portion]["end"])
                slot_of[rows[:inside]], rows = len(all_held), rows[inside:]
                all_slots.append(newest_slots[[portion]])
                all_held.append(newest_held[portion])
        self._latest = newest_slots, newest_held
        return np.concatenate(all_slots), slot_of, all_held

    def _cut(self, portion: int, position: int, slot: Record) -> BlockWindow:
        """Cut the window that holds a position, and describe it in `slot`."""
        order, (place, window) = self._orders[portion], self._window_at(portion, position)
        window.begin()
        arrays = window.arrays
        slot["first"], slot["end"] = place.positions.start, place.positions.stop
        slot["start"], slot["size"], slot["number"] = place.start, order.rows[place.blocks].sum(), place.number
        slot["num_rows"], slot["shuffle"] = order.num_rows, order.shuffle
        slot["row_key"], slot["mask_key"] = order.row_key, order.mask_key
        slot["groups"], slot["num_groups"] = arrays.groups.ctypes.data, len(arrays.groups)
        slot["cuts"], slot["num_cuts"] = arrays.cuts.ctypes.data, len(arrays.cuts)
        slot["row_firsts"] = arrays.row_firsts.ctypes.data
        slot["blocks"], slot["num_blocks"] = window.first_rows.ctypes.data, window.first_rows.shape[1]
        return window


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
