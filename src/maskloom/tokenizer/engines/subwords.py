"""WordPiece, Unigram and BPE as kernels, each with the library's result, ties included. They get prepared words."""

from collections.abc import Sequence
from typing import NamedTuple

import msgspec
import numpy as np
import tokenizers
from numba import int64, uint64

from maskloom.kernels.jit import Record, address_of, inline, kernel, prefetch
from maskloom.storage import cache
from maskloom.storage.files import checksum
from maskloom.tokenizer.definition import Model
from maskloom.tokenizer.engines.preparing import DIVIDER, Prepared
from maskloom.tokenizer.engines.reference import Reference

_PAIR = np.dtype([("key", "i8"), ("value", "i4"), ("id", "i4")])
"""An entry of a hash table, where key 0 is a free slot.

In a trie, the key is a node and a byte, the value the next node, and the id that of the token that ends there. Among
merges, the key is two ids, the value their rank, and the id what they become.
"""
_ROOT, _NONE = 1, -1
_UNKNOWN_PENALTY = 10.0


class Subwords(NamedTuple):
    """Word w has the tokens `offsets[w]` up to `offsets[w + 1]`."""

    ids: np.ndarray
    ends: np.ndarray
    """Where each token ends in the prepared data."""
    offsets: np.ndarray


class SubwordModel:
    def encode(self, words: Prepared) -> Subwords:
        size = int(words.offsets[-1])
        out = Subwords(np.empty(size, np.uint32), np.empty(size, np.int64), np.zeros(len(words.offsets), np.int64))
        self._encode(words, int(np.diff(words.offsets).max(initial=0)) + 1, out)
        return Subwords(out.ids[: out.offsets[-1]], out.ends[: out.offsets[-1]], out.offsets)

    def _encode(self, words: Prepared, longest: int, out: Subwords) -> None:
        raise NotImplementedError


def _table_for(count: int) -> np.ndarray:
    return np.zeros(1 << (count + count // 4).bit_length(), _PAIR)


@inline
def _hashed(state: int, more: int) -> int:
    return int64((uint64(state) + uint64(more) + uint64(1)) * uint64(0x9E3779B97F4A7C15))


@inline
def _slot_of(table: np.ndarray, key: int, hashed: int) -> int:
    """The slot that holds `key`, or the free slot where it belongs.

    A trie hashes the bytes so far rather than the key. No step then waits for the last, and cache misses overlap.
    """
    mask = uint64(len(table) - 1)
    slot = uint64(hashed) >> uint64(36) & mask
    while table[slot]["key"] != key and table[slot]["key"] != 0:
        slot = (slot + uint64(1)) & mask
    return slot


def _trie(pieces: Sequence[str], ids: Sequence[int]) -> np.ndarray:
    """Of two equal pieces, the later counts."""
    data = np.frombuffer(b"\xff".join([*map(str.encode, pieces), b""]), np.uint8)
    nodes = len(data) // 3
    while True:
        trie = _table_for(nodes)
        if _fill_trie(trie, data, np.array(ids, np.int64)):
            return trie
        nodes *= 2


@kernel
def _fill_trie(trie: np.ndarray, data: np.ndarray, ids: np.ndarray) -> bool:
    """Insert the pieces in `data`. Returns False if the table is too small."""
    node, nodes, piece, slot, hashed = _ROOT, _ROOT, 0, uint64(0), 0
    for byte in data:
        if byte == DIVIDER:
            if node != _ROOT:
                trie[slot]["id"] = ids[piece]
            node, piece, hashed = _ROOT, piece + 1, 0
            continue
        hashed = _hashed(hashed, byte)
        slot = _slot_of(trie, node << 8 | byte, hashed)
        if trie[slot]["key"] == 0:
            if 3 * nodes >= 2 * len(trie):
                return False
            nodes += 1
            trie[slot]["key"], trie[slot]["value"], trie[slot]["id"] = node << 8 | byte, nodes, _NONE
        node = int64(trie[slot]["value"])
    return True


@inline
def _piece_end(data: np.ndarray, start: int) -> int:
    while data[start] != DIVIDER:
        start += 1
    return start


@inline
def _character_end(data: np.ndarray, start: int) -> int:
    return start + 1 + (data[start] >= 0xC0) + (data[start] >= 0xE0) + (data[start] >= 0xF0)


@inline
def _prefetch_edges(trie: np.ndarray, data: np.ndarray, start: int, end: int) -> None:
    """The first steps of a walk from `start`."""
    hashed = 0
    for step in range(8):
        hashed = _hashed(hashed, data[min(start + step, end)])
        prefetch(address_of(trie) + (hashed >> 36 & len(trie) - 1) * trie.itemsize)


class WordPiece(SubwordModel):
    def __init__(self, model: Model, hidden: set[str]) -> None:
        vocab = {piece: id for piece, id in model["vocab"].items() if piece not in hidden}
        self._trie = _trie(list(vocab), list(vocab.values()))
        self._prefix = np.frombuffer(model["continuing_subword_prefix"].encode(), np.uint8)
        self._unknown, self._most = model["vocab"][model["unk_token"]], min(model["max_input_chars_per_word"], 1 << 62)

    def _encode(self, words: Prepared, longest: int, out: Subwords) -> None:
        _word_pieces(words.data, words.offsets, self._trie, self._prefix, self._unknown, self._most, out)


@kernel
def _word_pieces(
    data: np.ndarray, offsets: np.ndarray, trie: np.ndarray, prefix: np.ndarray, unknown: int, most: int, out: Subwords
) -> None:
    continuing, prefix_hash, count = _ROOT, 0, 0
    for byte in prefix:
        prefix_hash = _hashed(prefix_hash, byte)
        continuing = int64(trie[_slot_of(trie, continuing << 8 | byte, prefix_hash)]["value"]) if continuing else 0
    for word in range(len(offsets) - 1):
        start = offsets[word]
        while start < offsets[word + 1]:
            end, first, characters = _piece_end(data, start), count, 0
            for place in range(start, end):
                characters += data[place] & 0xC0 != 0x80
            while start < end:
                node, id, after = _ROOT if count == first else continuing, _NONE, end
                hashed = 0 if count == first else prefix_hash
                for place in range(start, end if node and characters <= most else start):
                    hashed = _hashed(hashed, data[place])
                    edge = trie[_slot_of(trie, node << 8 | data[place], hashed)]
                    if edge["key"] == 0:
                        break
                    node = int64(edge["value"])
                    if edge["id"] != _NONE:
                        id, after = int64(edge["id"]), place + 1
                if id == _NONE:
                    id, count = unknown, first
                out.ids[count], out.ends[count], count, start = id, after, count + 1, after
            start = end + 1
        out.offsets[word + 1] = count


class Unigram(SubwordModel):
    def __init__(self, model: Model, hidden: set[str], reference: Reference) -> None:
        ids = [id for id, (piece, _) in enumerate(model["vocab"]) if piece not in hidden]
        self._trie, self._unknown = _trie([model["vocab"][id][0] for id in ids], ids), model["unk_id"]

        def scores_as_read() -> bytes:
            """The library's parser may be off in a number's last bit, and that bit decides between equal paths."""
            vocab = msgspec.json.decode(reference.library.to_str())["model"]["vocab"]
            return np.array([score for _, score in vocab], "<f8").tobytes()

        key = checksum(reference.json.encode()), tokenizers.__version__
        self._scores = np.frombuffer(cache.cached("scores", key, scores_as_read), "<f8")

    def _encode(self, words: Prepared, longest: int, out: Subwords) -> None:
        scratch = np.empty(longest), np.empty(longest, np.int64), np.empty(longest, np.int64)
        unknown = self._unknown, self._scores.min() - _UNKNOWN_PENALTY
        _likeliest_pieces(words.data, words.offsets, self._trie, self._scores, *unknown, *scratch, out)


@kernel
def _likeliest_pieces(
    data: np.ndarray,
    offsets: np.ndarray,
    trie: np.ndarray,
    scores: np.ndarray,
    unknown: int,
    unknown_score: float,
    best: np.ndarray,
    begins: np.ndarray,
    ids: np.ndarray,
    out: Subwords,
) -> None:
    """For each place in a piece: the `best` score up to there, and where that path's last token begins, and its id."""
    count = 0
    for word in range(len(offsets) - 1):
        start = offsets[word]
        while start < offsets[word + 1]:
            size = _piece_end(data, start) - start
            for place in range(size + 1):
                begins[place] = _NONE
            begin, best[0] = 0, 0.0
            while begin < size:
                node, following, is_known = _ROOT, _character_end(data, start + begin) - start, False
                _prefetch_edges(trie, data, start + following, start + size)
                hashed = 0
                for end in range(begin + 1, size + 1):
                    hashed = _hashed(hashed, data[start + end - 1])
                    edge = trie[_slot_of(trie, node << 8 | data[start + end - 1], hashed)]
                    if edge["key"] == 0:
                        break
                    node = int64(edge["value"])
                    if edge["id"] != _NONE:
                        score, is_known = scores[edge["id"]] + best[begin], is_known or end == following
                        if begins[end] == _NONE or score > best[end]:
                            best[end], begins[end], ids[end] = score, begin, edge["id"]
                if not is_known and (begins[following] == _NONE or unknown_score + best[begin] > best[following]):
                    best[following], begins[following], ids[following] = unknown_score + best[begin], begin, unknown
                begin = following
            first, end = count, size
            while end:  # backwards, and a run of unknown characters is one token
                if count == first or ids[end] != unknown or out.ids[count - 1] != unknown:
                    out.ids[count], out.ends[count], count = ids[end], start + end, count + 1
                end = begins[end]
            for step in range((count - first) // 2):
                left, right = first + step, count - 1 - step
                out.ids[left], out.ids[right] = out.ids[right], out.ids[left]
                out.ends[left], out.ends[right] = out.ends[right], out.ends[left]
            start += size + 1
        out.offsets[word + 1] = count


class FallbackBPE(SubwordModel):
    """Merges characters, and spells one that is not in the vocabulary by its bytes."""

    def __init__(self, model: Model) -> None:
        vocab = model["vocab"]
        characters = [piece for piece in vocab if len(piece) == 1]
        self._trie = _trie(characters, [vocab[piece] for piece in characters])
        self._bytes = np.array([vocab.get(f"<0x{byte:02X}>", _NONE) for byte in range(256)])
        pairs = (merge.split(" ") if isinstance(merge, str) else merge for merge in model["merges"])
        merges = np.array([(vocab[a], vocab[b], vocab[a + b]) for a, b in pairs], np.int64).reshape(-1, 3)
        self._merges, self._made = _table_for(2 * len(merges)), merges[:, 2].copy()
        _fill_merges(self._merges, merges)

    def _encode(self, words: Prepared, longest: int, out: Subwords) -> None:
        scratch = np.empty((3, longest), np.int64), np.empty(3 * longest, np.int64)
        _merged_pieces(words.data, words.offsets, self._trie, self._bytes, self._merges, self._made, *scratch, out)


@inline
def _pair_key(left: int, right: int) -> int:
    return (left + 1) << 32 | right


@inline
def _merge_of(merges: np.ndarray, left: int, right: int) -> Record:
    return merges[_slot_of(merges, _pair_key(left, right), _hashed(_hashed(0, left), right))]


@kernel
def _fill_merges(table: np.ndarray, merges: np.ndarray) -> None:
    for rank in range(len(merges)):
        left, right = merges[rank, 0], merges[rank, 1]
        entry = _merge_of(table, left, right)
        entry["key"], entry["value"], entry["id"] = _pair_key(left, right), rank, merges[rank, 2]


@inline
def _offer(heap: np.ndarray, size: int, merges: np.ndarray, left: int, right: int, place: int) -> int:
    """Push the merge of these two ids, if there is one. The heap's top is the lowest rank, then the leftmost."""
    entry = _merge_of(merges, left, right)
    if entry["key"] == 0:
        return size
    item, at = int64(entry["value"]) << 32 | place, size
    while at and heap[(at - 1) >> 1] > item:
        heap[at], at = heap[(at - 1) >> 1], (at - 1) >> 1
    heap[at] = item
    return size + 1


@inline
def _drop_top(heap: np.ndarray, size: int) -> None:
    """Remove the heap's top. `size` is the heap's size afterwards."""
    item, at = heap[size], 0
    while 2 * at + 1 < size:
        child = 2 * at + 1 + (2 * at + 2 < size and heap[2 * at + 2] < heap[2 * at + 1])
        if heap[child] >= item:
            break
        heap[at], at = heap[child], child
    heap[at] = item


@kernel
def _merged_pieces(
    data: np.ndarray,
    offsets: np.ndarray,
    trie: np.ndarray,
    byte_ids: np.ndarray,
    merges: np.ndarray,
    made: np.ndarray,
    symbols: np.ndarray,
    heap: np.ndarray,
    out: Subwords,
) -> None:
    """BPE. `symbols` holds each symbol's id and its neighbours' places, at the place of its first byte."""
    ids, before, after, count = symbols[0], symbols[1], symbols[2], 0
    for word in range(len(offsets) - 1):
        start = offsets[word]
        while start < offsets[word + 1]:
            size, place, last, waiting = _piece_end(data, start) - start, 0, _NONE, 0
            while place < size:
                end, node, id = _character_end(data, start + place) - start, _ROOT, _NONE
                hashed = 0
                for index in range(start + place, start + end):
                    hashed = _hashed(hashed, data[index])
                    edge = trie[_slot_of(trie, node << 8 | data[index], hashed)]
                    node, id = int64(edge["value"]), int64(edge["id"]) if edge["key"] else _NONE
                while place < end:
                    ids[place] = byte_ids[data[start + place]] if id == _NONE else id
                    before[place], after[place] = last, place + 1 if id == _NONE else end
                    if last != _NONE:
                        waiting = _offer(heap, waiting, merges, ids[last], ids[place], last)
                    last, place = place, after[place]
            while waiting:
                id, place, waiting = made[heap[0] >> 32], heap[0] & 0xFFFFFFFF, waiting - 1
                _drop_top(heap, waiting)
                right = after[place]
                if ids[place] == _NONE or right == size:
                    continue
                entry = _merge_of(merges, ids[place], ids[right])
                if entry["key"] and entry["id"] == id:  # otherwise a neighbour has been merged since
                    ids[place], ids[right], after[place] = id, _NONE, after[right]
                    if before[place] != _NONE:
                        waiting = _offer(heap, waiting, merges, ids[before[place]], id, before[place])
                    if after[place] < size:
                        before[after[place]] = place
                        waiting = _offer(heap, waiting, merges, id, ids[after[place]], place)
            place = 0
            while place < size:
                out.ids[count], out.ends[count] = ids[place], start + after[place]
                count, place = count + 1, after[place]
            start += size + 1
        out.offsets[word + 1] = count
