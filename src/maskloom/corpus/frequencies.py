"""In how many documents each word occurs."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import suppress

import numpy as np

from maskloom.corpus.shard import BlockText, check_ids
from maskloom.errors import check_int, warn
from maskloom.kernels.jit import kernel
from maskloom.kernels.words import Spellings, find_slot, hash_spellings, word_hash, words_of
from maskloom.storage.files import usable_cores
from maskloom.storage.parallel import in_parallel
from maskloom.tokenizer import Tokenizer

# `block`, `place` and `length` locate one occurrence, from which the word is spelled at the end.
# `seen` is the number, from 1, of the last document in the block that held it.
WORD = np.dtype(
    [("hash", "i8"), ("documents", "i8"), ("block", "i4"), ("place", "i4"), ("length", "i4"), ("seen", "i4")]
)


@kernel
def _count(text: BlockText, flags: np.ndarray, spellings: Spellings, edges: np.ndarray, table: np.ndarray) -> bool:
    """Enter the words in a hash table. Returns False if they would fill more than half of it."""
    count = 0
    for document in range(len(text.firsts)):
        start = text.offsets[text.firsts[document]] - text.offsets[0]
        end = text.offsets[text.ends[document]] - text.offsets[0]
        for word in range(words_of(text.tokens[start:end], text.word_starts[start:end], flags, edges)):
            place, length = start + edges[word], edges[word + 1] - edges[word]
            key = word_hash(text.tokens, place, place + length, spellings)
            if key == 0:
                continue
            entry = table[find_slot(table["hash"], key)]
            if entry["hash"] == 0:
                entry["hash"], entry["place"], entry["length"] = key, place, length
                count += 1
                if 2 * count > len(table):
                    return False
            if entry["seen"] != document + 1:
                entry["seen"] = document + 1
                entry["documents"] += 1
    return True


def _merge(tables: list[np.ndarray]) -> np.ndarray:
    """One entry for each word, in the order of their hashes."""
    words = np.concatenate(tables)
    _, firsts, inverse = np.unique(words["hash"], return_index=True, return_inverse=True)
    merged = words[firsts]
    merged["documents"] = np.bincount(inverse, words["documents"], len(merged))
    return merged


def _commonest(words: np.ndarray, count: int) -> np.ndarray:
    return words[np.argsort(-words["documents"], kind="stable")[:count]]


def _total(tables: Iterator[np.ndarray], max_words: int) -> tuple[np.ndarray, bool]:
    """The sum of the tables, pruned to `max_words` as it grows, and whether any word was pruned."""
    pending, size, pruned = [np.empty(0, WORD)], 0, False
    for table in tables:
        pending.append(table)
        size += len(table)
        if size > max_words:
            merged = _merge(pending)
            pruned |= len(merged) > max_words
            pending, size = [_commonest(merged, max_words)], 0
    merged = _merge(pending)
    return _commonest(merged, max_words), pruned or len(merged) > max_words


def _each_block(count: Callable[[int], np.ndarray], blocks: int, threads: int) -> Iterator[np.ndarray]:
    for first in range(0, blocks, 4 * threads):  # a few at a time, so that results don't pile up
        yield from in_parallel(count, range(first, min(first + 4 * threads, blocks)), threads)


def document_frequencies(
    blocks: Sequence[Callable[[], BlockText]], tokenizer: Tokenizer, name: str, max_words: int, threads: int | None
) -> dict[str, int]:
    """`blocks` has a function that reads each block of the corpus called `name`."""
    max_words = check_int("max_words", max_words, 1)
    threads = usable_cores() if threads is None else check_int("threads", threads, 1)
    pieces = tokenizer.spellings
    spellings = hash_spellings(pieces)

    def count(number: int) -> np.ndarray:
        text = blocks[number]()
        check_ids(name, text.tokens, tokenizer.vocab_size)
        longest = int((text.offsets[text.ends] - text.offsets[text.firsts]).max(initial=0)) + 1
        edges, table = np.empty(longest, np.int32), np.zeros(1 << 18, WORD)
        while not _count(text, tokenizer.token_flags, spellings, edges, table):
            table = np.zeros(4 * len(table), WORD)
        table = table.take(np.flatnonzero(table["hash"]))
        table["block"] = number
        return table

    words, pruned = _total(_each_block(count, len(blocks), threads), max_words)
    if pruned:
        # A word that was cut and came back lost part of its count, so the survivors are counted again.
        survivors = np.sort(words["hash"])

        def recount(number: int) -> np.ndarray:
            table = count(number)
            nearest = np.searchsorted(survivors, table["hash"]).clip(max=len(survivors) - 1)
            return table[survivors[nearest] == table["hash"]]

        words, _ = _total(_each_block(recount, len(blocks), threads), max_words)
        warn(f"the corpus has more than {max_words:,} distinct words, so rare ones are left out. Raise max_words.")

    tokens = [read().tokens for read in blocks]
    frequencies = {}
    for _, documents, block, place, length, _ in words.tolist():
        spelling = b"".join([pieces[token] for token in tokens[block][place : place + length].tolist()])
        with suppress(UnicodeDecodeError):  # a word cut at its length limit, inside a character, has no spelling
            frequencies[spelling.decode()] = documents
    return frequencies
