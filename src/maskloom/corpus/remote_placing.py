"""Rows from a remote corpus. Offsets are copied for the block that is being cut, and tokens for the rows being made.

A stage's block is hundreds of scattered groups, so each step is taken for all of a block's groups at once.
"""

from collections.abc import Callable, Iterable, Sequence

import numpy as np

from maskloom.corpus.placing import GROUP, SLICE, GroupCopy, Placed, Placement, WindowReads
from maskloom.corpus.remote_copying import copy_to, downloads_of, gathered, ranges_at, rows_in_memory
from maskloom.corpus.remote_shard import RemoteShard
from maskloom.corpus.shard import MAX_BLOCK_TOKENS, damaged_offsets, too_long_for_a_block
from maskloom.corpus.stored_shard import HEADER_BYTES
from maskloom.errors import OptionError
from maskloom.kernels.jit import array_at, kernel, writable_array_at
from maskloom.kernels.words import continues
from maskloom.storage.remote.range_cache import RANGE_BYTES, limit_for


class RemotePlacement(Placement):
    """Its tokens have addresses below 0. It also serves rows that mix those with others."""

    is_slow = True
    _shards: Sequence[RemoteShard]

    def place(self, stored: np.ndarray, documents: np.ndarray) -> Placed:
        """The groups are new, and each covers only its first to last wanted document."""
        opens = np.diff(np.searchsorted(self._starts, stored, "right"), prepend=-1) != 0
        group_of, openings = np.cumsum(opens) - 1, np.flatnonzero(opens)
        lows, highs = np.minimum.reduceat(stored, openings), np.maximum.reduceat(stored, openings) + 1
        numbers = np.searchsorted(self._firsts, lows, "right") - 1
        shards, firsts = [self._shards[number] for number in numbers.tolist()], lows - self._firsts[numbers]
        sentences, heads = _offsets_in(shards, "documents", firsts, highs - lows + 1)
        first_sentences = sentences[heads]
        counts = sentences[heads + highs - lows] - first_sentences + 1
        offsets, starts = _offsets_in(shards, "sentences", first_sentences, counts)

        groups, bases, width = np.zeros(len(shards), GROUP), offsets[starts], self._width
        groups["num_tokens"], groups["width"] = offsets[starts + counts - 1] - bases, width
        groups["tokens"] = _addresses(shards, "tokens") + bases * width
        groups["offsets"], groups["num_offsets"] = offsets.ctypes.data + 8 * starts, counts
        for index in np.flatnonzero(np.maximum(groups["num_tokens"], counts) > MAX_BLOCK_TOKENS).tolist():
            raise too_long_for_a_block(shards[index], int(firsts[index]))

        slices, own = np.empty(len(stored), SLICE), (heads - lows)[group_of] + stored
        opening, closing = (sentences[place] - first_sentences[group_of] for place in (own, own + 1))
        slices["document"], slices["group"] = documents, group_of
        slices["sentence"], slices["sentences"] = opening, closing - opening
        slices["start"], slices["end"] = (offsets[starts[group_of] + at] - bases[group_of] for at in (opening, closing))
        slices["document_end"] = slices["end"]
        return Placed(slices, groups, GroupCopy(offsets, _add_word_bits(shards, groups, bases)))

    @property
    def _width(self) -> int:
        return np.dtype(self._shards[0].token_dtype).itemsize

    def window_groups(self, count: int) -> np.ndarray:
        return np.zeros(count, GROUP)

    def edge_tokens(self, placed: Placed) -> np.ndarray:
        edges, has_text = np.full((len(placed.slices), 2), -1, np.int64), placed.slices["start"] < placed.slices["end"]
        slices, width = placed.slices[has_text], self._width
        places = np.stack([slices["start"], slices["end"] - 1], axis=1).astype(np.int64)
        addresses = (placed.groups["tokens"][slices["group"], None] + places * width).ravel()
        edges[has_text] = gathered(addresses, np.full(len(addresses), width)).view(f"<u{width}").reshape(-1, 2)
        return edges

    def find_word_starts(self, placed: Placed, flags: np.ndarray, longer_than: int) -> None:
        wanted = np.empty((int(placed.slices["sentences"].sum()), 3), np.int64)
        wanted = wanted[: _list_long_sentences(placed.groups, placed.slices, longer_than, wanted)]
        if len(wanted):
            tokens = gathered(wanted[:, 0].copy(), wanted[:, 1] * self._width)
            _mark_starts(tokens.view(f"<u{self._width}"), wanted, flags)

    def preparers(self, groups: np.ndarray, blocks: Iterable[np.ndarray]) -> list[Callable[[], None]]:
        ranges = []
        for cuts in blocks:
            sizes = cuts["length"].astype(np.int64) * self._width * (cuts["document"] >= 0)  # a separator has none
            ranges.append(ranges_at(groups["tokens"][cuts["group"]] + cuts["start"] * np.int64(self._width), sizes))
        return downloads_of(np.unique(np.concatenate(ranges)))

    def in_memory(self, extents: np.ndarray, spans: np.ndarray) -> tuple[np.ndarray, np.ndarray, np.ndarray]:
        return rows_in_memory(extents, spans)

    def check_room(self, plans: Iterable[WindowReads]) -> None:
        """Shuffled rows reread each range, so with a cache too small for two windows it would download endlessly."""
        needed: dict[str, int] = {}
        folders = []
        for placement, tokens, groups, blocks in plans:
            if isinstance(placement, RemotePlacement):
                most = sum(shard.bytes_for_rows for shard in placement._shards)
                sizes = tokens * (most / sum(shard.num_tokens for shard in placement._shards)) + groups * RANGE_BYTES
                windows = int(min(sizes.sum(), 2 * blocks * sizes.mean()))
                needed[placement.digest] = min(most, needed.get(placement.digest, 0) + windows)
                folders.append(placement._shards[0].folder)
        folder, least = min(folders, key=lambda folder: folder.limit), limit_for(sum(needed.values()))
        if least > folder.limit:
            raise OptionError(
                f"{folder.name}: this recipe needs a cache_limit of {-(-least // 10**6):,} MB, and it is "
                f'{folder.limit / 1e6:,.0f} MB. Give cache_limit="{-(-least // 10**6)}MB" to ml.open, or lower '
                "shuffle_window: the cache holds two windows, of that many million tokens each."
            )


def _addresses(shards: Sequence[RemoteShard], name: str) -> np.ndarray:
    return np.array([shard.file(name).address for shard in shards], np.int64) + HEADER_BYTES


def _offsets_in(
    shards: Sequence[RemoteShard], name: str, firsts: np.ndarray, counts: np.ndarray
) -> tuple[np.ndarray, np.ndarray]:
    """A part of each array, back to back, and where each part starts. All are checked as in `Shard.offsets`."""
    values, ends = gathered(_addresses(shards, name) + 8 * firsts, 8 * counts).view("<i8"), np.cumsum(counts)
    starts, lengths = ends - counts, np.array([shard.length(name) for shard in shards])
    totals = np.array([shard.entry["sentences" if name == "documents" else "tokens"] for shard in shards])
    lowest, highest = values[starts], values[ends - 1]
    is_wrong = (lowest < 0) | (highest > totals)
    is_wrong |= ((firsts == 0) & (lowest != 0)) | ((firsts + counts == lengths) & (highest != totals))
    falls = values[1:] < values[:-1]
    falls[starts[1:] - 1] = False
    is_wrong[np.searchsorted(ends, np.flatnonzero(falls), "right")] = True
    if is_wrong.any():
        raise damaged_offsets(shards[is_wrong.argmax()].name, name.removesuffix("s"))
    return values, starts


def _add_word_bits(shards: Sequence[RemoteShard], groups: np.ndarray, bases: np.ndarray) -> np.ndarray:
    """Give each group a bit for each token: as stored, or else for `find_word_starts` to set."""
    sizes = (bases % 8 + groups["num_tokens"] + 7) // 8
    bits, places = np.zeros(sizes.sum() + 1, np.uint8), np.cumsum(sizes) - sizes
    groups["starts"] = 8 * (bits.ctypes.data + places) + bases % 8
    stored = np.flatnonzero([shard.has_words for shard in shards])
    if len(stored):
        addresses = _addresses([shards[index] for index in stored.tolist()], "words") + bases[stored] // 8
        copy_to(bits, places[stored], addresses, sizes[stored])
        groups["words"][stored] = groups["starts"][stored]
    return bits


@kernel
def _list_long_sentences(groups: np.ndarray, slices: np.ndarray, longer_than: int, wanted: np.ndarray) -> int:
    """For each, from the token before it: the address of its tokens, their number, and the address of their bits."""
    count = 0
    for number in range(len(slices)):
        part = slices[number]
        group = groups[part["group"]]
        offsets = array_at(group["offsets"], group["num_offsets"], np.int64)
        for sentence in range(part["sentence"], part["sentence"] + (0 if group["words"] else part["sentences"])):
            start, end = offsets[sentence] - offsets[0], offsets[sentence + 1] - offsets[0]
            if longer_than:  # only a pair's B is looked for outside its slice
                start, end = max(start, part["start"]), min(end, part["end"])
            if end - start > longer_than:
                start = max(0, start - 1)
                wanted[count, 0], wanted[count, 1] = group["tokens"] + start * group["width"], end - start
                wanted[count, 2], count = group["starts"] + start, count + 1
    return count


@kernel
def _mark_starts(tokens: np.ndarray, wanted: np.ndarray, flags: np.ndarray) -> None:
    """Set the bit of each token that starts a word, by the same rule as `starts_word`."""
    first = 0
    for number in range(len(wanted)):
        for place in range(1, wanted[number, 1]):
            before, token, bit = tokens[first + place - 1], tokens[first + place], wanted[number, 2] + place
            starts = max(before, token) >= len(flags) or not continues(flags, before, token)
            writable_array_at(bit >> 3, 1, np.uint8)[0] |= starts << (bit & 7)
        first += wanted[number, 1]
