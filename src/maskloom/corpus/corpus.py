"""Tokenized documents, and subsets of them."""

import hashlib
import operator
import warnings
from collections.abc import Iterator, Sequence
from functools import cached_property, partial
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np

from maskloom.corpus.shard import BLOCK_TOKENS, MAX_BLOCK_TOKENS, Block, BlockText, Origin, Shard
from maskloom.errors import DataError, DataWarning, OptionError, check_count, check_int, check_number
from maskloom.markup import escape, table
from maskloom.tokenizer import Tokenizer

Split = tuple[int, float, bool]
"""One `split`: its seed, its fraction, and whether this side is the held-out one."""


_DOCUMENTS_AT_ONCE = 1 << 16


class Corpus:
    """Documents as token ids, read from memory maps. Made by `ml.build` or `ml.open`."""

    def __init__(
        self,
        shards: Sequence[Shard],
        tokenizer: Tokenizer,
        *,
        digest: str,
        path: Path | None = None,
        manifest: dict[str, Any] | None = None,
        splits: tuple[Split, ...] = (),
    ) -> None:
        self.shards = list(shards)
        self.tokenizer = tokenizer
        self.digest = digest
        """Identifies the content, wherever it lies."""
        self.path = path
        self.manifest = manifest or {}
        self.splits = splits

    def __len__(self) -> int:
        return int(self._first_documents[-1])

    def __getitem__(self, index: int) -> np.ndarray:
        """A document's ids, unframed: a read-only view."""
        shard, document = self.locate(index)
        _, sentences = shard.offsets(document, document + 1)
        return shard.read("tokens", int(sentences[0]), int(sentences[-1]))

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        name = f"{str(self.path)!r}, " if self.path else ""
        return f"Corpus({name}{len(self):,} documents, {self.num_tokens:,} tokens)"

    def _repr_html_(self) -> str:
        """For notebooks: the first documents."""
        starts = [
            (index, len(self[index]), self.tokenizer.decode(self[index][:48])) for index in range(min(len(self), 5))
        ]
        return f"<p>{escape(repr(self))}</p>" + table(starts, ("document", "tokens", "starts with"))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "_members"}

    @cached_property
    def num_tokens(self) -> int:
        if not self.splits:
            return sum(shard.num_tokens for shard in self.shards)
        total = 0
        for shard in self.shards:
            documents, sentences = shard.offsets(0, shard.num_documents)
            total += int(np.diff(sentences[documents])[self.kept(shard, 0, shard.num_documents)].sum())
        return total

    @property
    def share(self) -> float:
        """The expected share of the stored documents that this side of a `split` holds."""
        return float(np.prod([fraction if held_out else 1 - fraction for _, fraction, held_out in self.splits]))

    def text(self, index: int) -> str:
        """A document decoded. Whatever the tokenizer normalises away (case, spacing) is gone."""
        return self.tokenizer.decode(self[index])

    def sentences(self, index: int) -> list[np.ndarray]:
        """A document's ids, split where the build split it."""
        shard, document = self.locate(index)
        _, offsets = shard.offsets(document, document + 1)
        return np.split(self[index], offsets[1:-1] - offsets[0])

    def origin(self, index: int) -> Origin:
        """The file, line and user's id of a document."""
        shard, document = self.locate(index)
        return shard.origin(document)

    def split(
        self, fraction: float | None = None, seed: int = 0, *, tokens: int | str | None = None
    ) -> tuple["Corpus", "Corpus"]:
        """The rest, and the documents held out: about `fraction` of them, or enough for `tokens`. Copies nothing.

        Documents are held out in the order of a hash of their content, so duplicates stay together. Under `fraction`,
        appending moves none. `tokens` holds out at least one document, and never all.
        """
        seed = check_int("seed", seed)
        if (fraction is None) == (tokens is None):
            raise OptionError("split takes a fraction, as in split(0.01), or tokens, as in split(tokens=200_000).")
        if fraction is None:
            fraction = self._fraction_for(check_count("tokens", tokens, 1), seed)
        elif (fraction := check_number("fraction", fraction, 0, 1)) in (0, 1):
            raise OptionError(f"fraction={fraction:g} leaves one side empty. Give a share such as 0.01.")
        else:
            self._warn_of_empty_side(fraction, seed)
        return self._side((seed, fraction, False)), self._side((seed, fraction, True))

    def _draws(self, seed: int) -> Iterator[tuple[Shard, int, int, np.ndarray, np.ndarray]]:
        """Some documents at a time: their shard and range, those that belong here, and their draws for a new split."""
        for shard in self.shards:
            for first in range(0, shard.num_documents, _DOCUMENTS_AT_ONCE):
                kept = self.kept(shard, first, end := min(first + _DOCUMENTS_AT_ONCE, shard.num_documents)) - first
                yield (
                    shard,
                    first,
                    end,
                    kept,
                    _uniform(shard.read("hashes", first, end)[kept], f"{seed}/{len(self.splits)}"),
                )

    def _warn_of_empty_side(self, fraction: float, seed: int) -> None:
        sides: set[bool] = set()
        for *_, draws in self._draws(seed):
            sides.update(np.unique(draws < fraction).tolist())
            if len(sides) == 2:
                return
        message = (
            f"fraction={fraction:g} holds out {'all' if True in sides else 'none'} of these {len(self):,} documents. "
            "Use split(tokens=...), which leaves neither side empty."
        )
        warnings.warn(message, DataWarning, stacklevel=3)

    def _fraction_for(self, tokens: int, seed: int) -> float:
        """The least fraction that holds out so many tokens, or else all documents but the last in the order."""
        lowest, lengths, highest = np.empty(0), np.empty(0, np.int64), 0.0
        for shard, first, end, kept, draws in self._draws(seed):
            highest = max(highest, draws.max(initial=0))
            near = draws <= (lowest[-1] if lengths.sum() >= tokens else 1)
            if near.any():
                documents, sentences = shard.offsets(first, end)
                lowest = np.append(lowest, draws[near])
                lengths = np.append(lengths, np.diff(sentences[documents - documents[0]])[kept[near]])
                order = np.argsort(lowest)
                order = order[: np.searchsorted(np.cumsum(lengths[order]), tokens) + 1]
                lowest, lengths = lowest[order], lengths[order]
        if not (lowest < highest).any():
            raise OptionError(
                "this corpus has only one distinct document, so none can be held out. Cut it into several."
            )
        return float(np.nextafter(lowest[lowest < highest][-1], 1))

    def document_frequencies(self, *, max_words: int = 2_000_000, threads: int | None = None) -> dict[str, int]:
        """Word → the number of documents that hold it, commonest first, spelled as the tokenizer normalises it.

        Memory is bounded by `max_words`; past that many distinct words the rarest are left out, with a warning.
        """
        from maskloom.corpus.frequencies import document_frequencies

        readers = [partial(self.read_block, block) for block in self.blocks()]
        return document_frequencies(readers, self.tokenizer, repr(self), max_words, threads)

    def blocks(self, scale: int = 1) -> Iterator[Block]:
        """Equal parts of each shard. The small side of a split gets longer ones, so that they hold as much."""
        size = min(BLOCK_TOKENS * scale / self.share, 1 << 28)
        for number, shard in enumerate(self.shards):
            count = max(1, round(shard.num_tokens / size))
            edges = {0, shard.num_documents}
            if count > 1:
                marks = [shard.num_tokens * part // count for part in range(1, count)]
                starts = np.searchsorted(shard.documents, np.searchsorted(shard.sentences, marks))
                edges.update(np.minimum(starts, shard.num_documents).tolist())
            yield from (Block(number, first, end) for first, end in pairwise(sorted(edges)))

    def read_block(self, block: Block, *, check_tokens: bool = True) -> BlockText:
        """Without `check_tokens`, no token is touched here, and the caller checks those that it reads."""
        shard = self.shards[block.shard]
        documents, offsets = shard.offsets(block.first, block.end)
        if offsets[-1] - offsets[0] > MAX_BLOCK_TOKENS:
            raise DataError(
                f"{shard.name}: a document near number {block.first} has some 2^31 tokens or more. Split it."
            )
        kept = self.kept(shard, block.first, block.end) - block.first
        start, end = int(offsets[0]), int(offsets[-1])
        tokens = shard.read("tokens", start, end) if check_tokens else shard.tokens[start:end]
        firsts, ends = documents[kept] - documents[0], documents[kept + 1] - documents[0]
        return BlockText(tokens, offsets, firsts, ends, 0 if check_tokens else shard.sums_address())

    def kept(self, shard: Shard, first: int, end: int) -> np.ndarray:
        """int64: which of a shard's documents `first` to `end` belong to this corpus."""
        documents = np.arange(first, end)
        for depth, (seed, fraction, held_out) in enumerate(self.splits):
            # Salted by depth, so that a side can be split again with the same seed.
            draws = _uniform(shard.read("hashes", first, end)[documents - first], f"{seed}/{depth}")
            documents = documents[(draws < fraction) == held_out]
        return documents

    def locate(self, index: int) -> tuple[Shard, int]:
        """A document's shard, and its number there."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"document {index} is out of range: this corpus has {len(self):,}")
        index %= len(self)
        number = int(np.searchsorted(self._first_documents, index, "right")) - 1
        place = index - int(self._first_documents[number])
        return self.shards[number], int(self._members[number][place]) if self.splits else place

    def integer_ids(self, indices: np.ndarray) -> np.ndarray:
        """int64: each document's id from the user if that is an integer, else its number in the whole corpus."""
        numbers = np.searchsorted(self._first_documents, indices, "right") - 1
        stored_firsts = np.cumsum([0, *(shard.num_documents for shard in self.shards)])
        ids = np.empty(len(indices), np.int64)
        for number in np.unique(numbers).tolist():
            here = numbers == number
            places = indices[here] - self._first_documents[number]
            documents = self._members[number][places] if self.splits else places
            given = self.shards[number].integer_ids(documents)
            ids[here] = np.where(given >= 0, given, stored_firsts[number] + documents)
        return ids

    @cached_property
    def _members(self) -> list[np.ndarray]:
        return [self.kept(shard, 0, shard.num_documents) for shard in self.shards]

    @cached_property
    def _first_documents(self) -> np.ndarray:
        if self.splits:
            return np.cumsum([0, *(len(self.kept(shard, 0, shard.num_documents)) for shard in self.shards)])
        return np.cumsum([0, *(shard.num_documents for shard in self.shards)])

    def _side(self, split: Split) -> "Corpus":
        digest = hashlib.blake2b(f"{self.digest}{split}".encode(), digest_size=16).hexdigest()
        return Corpus(
            self.shards,
            self.tokenizer,
            digest=digest,
            path=self.path,
            manifest=self.manifest,
            splits=(*self.splits, split),
        )


def _uniform(hashes: np.ndarray, salt: str) -> np.ndarray:
    """A number in [0, 1) for each hash."""
    mixed = hashes ^ np.frombuffer(hashlib.blake2b(salt.encode(), digest_size=8).digest(), "<u8")
    for multiplier in (0xBF58476D1CE4E5B9, 0x94D049BB133111EB):
        mixed = (mixed ^ (mixed >> np.uint64(31))) * np.uint64(multiplier)
    return (mixed >> np.uint64(11)) * 2.0**-53
