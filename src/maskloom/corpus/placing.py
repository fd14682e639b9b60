"""Documents as kernels see them: slices of text, in groups that have been checked and placed in memory."""

from collections.abc import Callable, Iterable, Sequence
from typing import NamedTuple, NoReturn

import numpy as np
from numba import int64

from maskloom.corpus.checking import match_sums, new_marks
from maskloom.corpus.shard import BLOCK_TOKENS, MAX_BLOCK_TOKENS, Block, Shard, damaged_sums, too_long_for_a_block
from maskloom.kernels.jit import Record, array_at, inline, kernel

GROUP = np.dtype(
    [
        ("tokens", "i8"),  # an address, as are `offsets` and `documents`. See `Placement.in_memory`
        ("num_tokens", "i8"),
        ("width", "i8"),  # bytes per token
        ("offsets", "i8"),  # sentence s starts at token `offsets[s] - offsets[0]`
        ("num_offsets", "i8"),
        ("documents", "i8"),
        ("sums", "i8"),  # for `check_once`, as is `marks`; 0 where there is nothing to check
        ("marks", "i8"),
        ("words", "i8"),  # for `bit_at`: the address of its first token's bit; 0 where words are not stored
        ("starts", "i8"),  # likewise, for cutting; 0 where that can tell words from the tokens
    ]
)
SLICE = np.dtype(
    [
        ("document", "i8"),  # its number in the corpus or view
        ("group", "i4"),
        ("start", "i4"),  # among the group's tokens, as are the two ends
        ("end", "i4"),
        ("document_end", "i4"),
        ("sentence", "i4"),  # the document's first, among the group's
        ("sentences", "i4"),
    ]
)
"""A document, or a part of one."""


class GroupCopy(NamedTuple):
    offsets: np.ndarray
    bits: np.ndarray
    """Which tokens start a word: as stored, or as `find_word_starts` finds."""


class Placed(NamedTuple):
    slices: np.ndarray
    groups: np.ndarray
    copy: GroupCopy | None = None
    """If the groups were made for these slices alone: what they point into."""


class WindowReads(NamedTuple):
    """For each of a plan's blocks, the stored `tokens` that it spans and its `groups`; and the `blocks` in a window."""

    placement: "Placement"
    tokens: np.ndarray
    groups: np.ndarray
    blocks: int


class Placement:
    """All that depends on where a corpus's tokens lie. Here they are in memory maps; `RemotePlacement` has the rest.

    Each group of neighbouring documents is checked when it is first needed, once in each process. Its addresses stay
    valid for as long as this object lives. Two threads may place the same group, which does no harm.
    """

    is_slow = False
    """Whether reading waits for a server. Then it pays to read only what is needed, on many threads, and early."""

    def __init__(self, shards: Sequence[Shard], firsts: np.ndarray, digest: str) -> None:
        self._shards, self._firsts, self.digest = shards, firsts, digest
        tokens = np.array([max(1, shard.num_tokens) for shard in shards])
        sizes = np.maximum(1, BLOCK_TOKENS * np.diff(firsts) // tokens)
        self._starts = np.concatenate([*map(np.arange, firsts[:-1], firsts[1:], sizes), firsts[-1:]])
        """The stored number of each group's first document, with a closing entry."""
        self._groups = np.zeros(len(self._starts) - 1, GROUP)
        self._marks: dict[int, tuple[np.ndarray, int]] = {}

    def place(self, stored: np.ndarray, documents: np.ndarray) -> Placed:
        """Whole documents, given by their stored numbers and by their numbers in a view."""
        slices, done = np.empty(len(stored), SLICE), 0
        while (done := _fill(self._starts, self._groups, stored, documents, done, slices)) < len(stored):
            self._place(int(slices["group"][done]))
        return Placed(slices, self._groups)

    def window_groups(self, count: int) -> np.ndarray:
        """The groups for a window whose blocks use `count` of them. The caller puts in any that come with a `copy`."""
        return self._groups

    def edge_tokens(self, placed: Placed) -> np.ndarray:
        """int64 [N, 2]: each slice's first and last token, or -1 where it is empty."""
        edges = np.full((len(placed.slices), 2), -1, np.int64)
        checked = _read_edges(placed.groups, placed.slices, edges)
        if checked < len(edges):
            self.report_damage(int(placed.slices["group"][checked]))
        return edges

    def find_word_starts(self, placed: Placed, flags: np.ndarray, longer_than: int) -> None:
        """Make sure that `starts_word` works in the sentences of more than `longer_than` tokens."""

    def preparers(self, groups: np.ndarray, blocks: Iterable[np.ndarray]) -> list[Callable[[], None]]:
        """Functions that get the tokens of some blocks' cuts ready, so that `in_memory` need not wait for them."""
        return []

    def in_memory(self, extents: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray | None]:
        """The same rows' spans, with addresses that kernels may read, and any copy of tokens that those point into."""
        return extents, spans, None

    def check_room(self, plans: Iterable[WindowReads]) -> None:
        """Refuse plans, of this corpus and of others, whose windows can't all be held at once."""

    def report_damage(self, group: int) -> NoReturn:
        number, first, end = self._block(group)
        shard = self._shards[number]
        shard.read("tokens", *shard.offsets(first, end)[1][[0, -1]].tolist())  # names the place, if tokens are damaged
        raise damaged_sums(shard.name)

    def _block(self, group: int) -> Block:
        number = int(np.searchsorted(self._firsts, self._starts[group], "right")) - 1
        first, end = (self._starts[group : group + 2] - self._firsts[number]).tolist()
        return Block(number, first, end)

    def _place(self, index: int) -> None:
        number, first, end = self._block(index)
        shard, group = self._shards[number], self._groups[index]
        documents, offsets = shard.offsets(first, end)
        group["num_tokens"] = offsets[-1] - offsets[0]
        group["offsets"], group["num_offsets"] = offsets.ctypes.data, len(offsets)
        if max(group["num_tokens"], len(offsets)) > MAX_BLOCK_TOKENS:
            raise too_long_for_a_block(shard, first)
        if number not in self._marks:
            self._marks.setdefault(number, new_marks(shard.tokens.ctypes.data, shard.tokens.nbytes))
        group["tokens"], group["width"] = shard.tokens[offsets[0] :].ctypes.data, shard.tokens.itemsize
        group["sums"], group["marks"] = shard.sums_address(), self._marks[number][1]
        if shard.has_words:
            group["words"] = group["starts"] = 8 * shard.word_bits(*offsets[[0, -1]]).ctypes.data + offsets[0] % 8
        group["documents"] = documents.ctypes.data  # last, since it tells `_fill` that the group is placed


@inline
def token_at(group: Record, place: int) -> int:
    if group["width"] == 2:
        return int64(array_at(group["tokens"], group["num_tokens"], np.uint16)[place])
    return int64(array_at(group["tokens"], group["num_tokens"], np.uint32)[place])


@inline
def is_sound(group: Record, first: int, last: int) -> bool:
    """Whether the tokens from `first` to `last`, both included, match any sums that they have."""
    start, width = group["tokens"], group["width"]
    return match_sums(group["sums"], start + first * width, start + last * width + 1)


@kernel
def _read_edges(groups: np.ndarray, slices: np.ndarray, edges: np.ndarray) -> int:
    """Stops at the first slice with a damaged edge. Returns how many came before it."""
    for number in range(len(slices)):
        part = slices[number]
        group = groups[part["group"]]
        for side in range(2 if part["start"] < part["end"] else 0):
            place = int64(part["end"] - 1 if side else part["start"])
            if not is_sound(group, place, place):
                return number
            edges[number, side] = token_at(group, place)
    return len(slices)


@kernel
def _fill(
    group_starts: np.ndarray, groups: np.ndarray, stored: np.ndarray, documents: np.ndarray, done: int, out: np.ndarray
) -> int:
    """Stops at the first document whose group is not placed, and notes that group."""
    group = low = high = 0
    for index in range(done, len(stored)):
        number, part = stored[index], out[index]
        if not low <= number < high:
            group, after = 0, len(group_starts) - 1
            while after - group > 1:  # np.searchsorted would take half a second to compile
                middle = (group + after) // 2
                group, after = (middle, after) if group_starts[middle] <= number else (group, middle)
            low, high = group_starts[group], group_starts[group + 1]
        part["group"] = group
        if not groups[group]["documents"]:
            return index
        starts = array_at(groups[group]["documents"], high - low + 1, np.int64)
        offsets = array_at(groups[group]["offsets"], groups[group]["num_offsets"], np.int64)
        first, end = starts[number - low] - starts[0], starts[number - low + 1] - starts[0]
        part["document"], part["sentence"], part["sentences"] = documents[index], first, end - first
        part["start"], part["end"] = offsets[first] - offsets[0], offsets[end] - offsets[0]
        part["document_end"] = part["end"]
    return len(stored)
