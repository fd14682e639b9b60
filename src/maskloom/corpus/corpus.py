"""Tokenized documents, and views of some of them."""

import copy
import hashlib
import operator
from collections.abc import Iterator, Mapping, Sequence
from functools import cached_property, partial
from itertools import islice, pairwise
from pathlib import Path
from typing import Any

import numpy as np
from numpy.typing import ArrayLike

from maskloom.corpus.added_columns import SCAN, AddedColumns, column_of, remote_is_read_only, write_columns
from maskloom.corpus.columns import Column
from maskloom.corpus.manifest import SHARDS
from maskloom.corpus.numbering import DOCUMENTS_AT_ONCE, Members, StoredDocuments
from maskloom.corpus.shard import BLOCK_TOKENS, MAX_BLOCK_TOKENS, Block, BlockText, Origin, Shard, too_long_for_a_block
from maskloom.corpus.splitting import Draws, draws_of, fraction_for, sides_taken
from maskloom.corpus.stored_shard import StoredShard
from maskloom.errors import OptionError, check_count, check_int, check_number, suggest, warn
from maskloom.markup import escape, table
from maskloom.storage.files import checksum
from maskloom.tokenizer import Tokenizer

Split = tuple[int, float, bool]
"""One `split`: its seed, its fraction, and whether this side is the held-out one."""


class Corpus:
    """Documents as token ids. Made by `ml.build` or `ml.open`.

    `where`, `select` and `split` give views, which are corpora too. They chain, and copy no tokens.
    """

    def __init__(
        self,
        shards: Sequence[Shard],
        tokenizer: Tokenizer,
        *,
        digest: str,
        path: Path | None = None,
        manifest: dict[str, Any] | None = None,
        url: str | None = None,
    ) -> None:
        self.stored = StoredDocuments(shards, digest)
        self.shards, self.added = self.stored.shards, AddedColumns(self.stored)
        self.tokenizer = tokenizer
        self.digest = digest
        """Identifies the content, wherever it lies."""
        self.path = path
        self.url = url
        """A remote corpus's URL, without its credentials."""
        self.manifest = manifest or {}
        self.splits: tuple[Split, ...] = ()
        self.selected: np.ndarray | None = None
        """In a view by `where` or `select`, and its splits: the stored numbers of its documents, ascending."""

    def __len__(self) -> int:
        return self.members.size

    def __getitem__(self, index: int) -> np.ndarray:
        """A document's ids, unframed: a read-only view."""
        shard, document = self.locate(index)
        _, sentences = shard.offsets(document, document + 1)
        return shard.read("tokens", int(sentences[0]), int(sentences[-1]))

    def __iter__(self) -> Iterator[np.ndarray]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        name = f"{self.location!r}, " if self.location else ""
        return f"Corpus({name}{len(self):,} documents, {self.num_tokens:,} tokens)"

    def _repr_html_(self) -> str:
        """For notebooks: the first documents."""
        starts = [(index, len(ids), self.tokenizer.decode(ids[:48])) for index, ids in enumerate(islice(self, 5))]
        return f"<p>{escape(repr(self))}</p>" + table(starts, ("document", "tokens", "starts with"))

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "members"}

    @cached_property
    def num_tokens(self) -> int:
        if self.selected is not None:
            return int(self.stored.lengths[self.selected].sum())
        if not self.splits:
            return self.stored.num_tokens
        return sum(int(self.lengths_in(*some).sum()) for some in self.stored.ranges())

    @property
    def location(self) -> str | None:
        """Its `path` or its `url`."""
        return str(self.path) if self.path else self.url

    @property
    def has_words(self) -> bool:
        """Whether it was built with `words=`."""
        return any(shard.has_words for shard in self.shards[:1])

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

    def document_frequencies(self, *, max_words: int = 2_000_000, threads: int | None = None) -> dict[str, int]:
        """Word → the number of documents that hold it, commonest first, spelled as the tokenizer normalises it.

        Memory is bounded by `max_words`; past that many distinct words the rarest are left out, with a warning.
        """
        from maskloom.corpus.frequencies import document_frequencies

        readers = [partial(self.read_block, block) for block in self.blocks()]
        return document_frequencies(readers, self.tokenizer, repr(self), max_words, threads)

    # Columns and views

    @property
    def columns(self) -> list[str]:
        """The columns that were added and are not stale, the fields that the build kept, and `tokens` and `file`."""
        return [*(name for name in self.added.names if not self.added.is_stale(name)), *self.stored.column_names]

    def column(self, name: str) -> np.ndarray:
        """A value for each document. Kept numbers are float64, and a missing value is NaN or None."""
        return self.read_column(name).as_array()

    def read_column(self, name: str) -> Column:
        whole = self.selected is None and not self.splits
        return self.column_at(name, slice(None) if whole else self.members.at(np.arange(len(self))))

    def column_at(self, name: str, stored: np.ndarray | slice) -> Column:
        """For the documents with these stored numbers."""
        if name in self.added.names:
            return self.added.read(name, stored)
        if name not in self.stored.column_names:
            remedy = "To keep a field of the records as a column, build with --keep."
            if str(name).startswith(SCAN):
                remedy = "`maskloom scan` makes such columns, and one of overlap for each --against."
            raise OptionError(f"this corpus has no column {name!r}. {suggest(name, self.columns)} {remedy}")
        return self.stored.column(name).take(stored)

    def add_column(self, name: str, values: ArrayLike) -> "Corpus":
        """Store a number, boolean or string for each document in the corpus's folder. Returns the corpus that has it.

        None and NaN are missing values. It replaces any that was added under this name, and changes no digest.
        """
        folder = self.own_folder()
        if not (isinstance(name, str) and name) or name.startswith(SCAN) or name in self.stored.column_names:
            raise OptionError(f"{name!r} can't name a column of yours: builds and scans have theirs. Choose another.")
        manifest = write_columns(folder, self.digest, {name: column_of(name, values, len(self))})
        shards = [
            StoredShard(str(folder / SHARDS / entry["name"]), entry, manifest["token_dtype"])
            for entry in manifest["shards"]
        ]
        return Corpus(shards, self.tokenizer, digest=self.digest, path=folder, manifest=manifest)

    def own_folder(self) -> Path:
        """The folder in which columns can be added to these documents."""
        if self.stored.is_remote:
            raise remote_is_read_only()
        if self.path is None:
            raise OptionError(
                f"columns are stored in a corpus's folder, and {self!r} is not one. Join several with `maskloom "
                "merge`. Megatron files become one with `maskloom build`."
            )
        if self.digest != self.stored.digest:
            raise OptionError(f"{self!r} is a view. Add columns to the whole corpus, and take the view of that.")
        return self.path

    def where(self, conditions: Mapping[str, Any]) -> "Corpus":
        """The documents that meet every condition: `{"lang": ["en", "de"], "tokens": {"min": 64}}`.

        A condition is a value, a list of values, or a mapping of `min`, `max` (both inclusive) and `not`.
        """
        if not isinstance(conditions, Mapping):
            raise OptionError('where takes a mapping of columns to conditions, as in where({"lang": ["en", "de"]}).')
        chosen = np.ones(len(self), bool)
        for name, condition in conditions.items():
            chosen &= self.read_column(name).matches(name, condition)
        if not chosen.any():
            found = "; ".join(f"{name} is {self.read_column(name).summary()}" for name in conditions)
            raise OptionError(f"no document meets {dict(conditions)!r:.300}. Here {found}.")
        return self.select(chosen)

    def select(self, documents: ArrayLike) -> "Corpus":
        """The documents where a boolean array is true, or those with these ascending numbers."""
        given = np.asarray(documents)
        if given.dtype == bool and given.shape != (len(self),):
            raise OptionError(f"select got {given.shape} booleans for {len(self):,} documents. Give one for each.")
        indices = np.flatnonzero(given) if given.dtype == bool else given
        if not indices.size:
            raise OptionError(f"select chose none of these {len(self):,} documents. A view needs at least one.")
        if indices.ndim != 1 or indices.dtype.kind not in "iu":
            raise OptionError(f"select takes a boolean array or document numbers, not {given.dtype} {given.shape}.")
        if (indices[1:] <= indices[:-1]).any():
            raise OptionError(
                "select takes numbers that ascend, each once. Give np.unique(numbers); a Loader shuffles."
            )
        if indices[0] < 0 or indices[-1] >= len(self):
            raise OptionError(f"select got numbers from {indices[0]} to {indices[-1]}, for {len(self):,} documents.")
        return self._view(self.splits, self.members.at(indices.astype(np.int64)))

    def split(
        self, fraction: float | None = None, seed: int = 0, *, tokens: int | str | None = None
    ) -> tuple["Corpus", "Corpus"]:
        """The rest, and the documents held out: about `fraction` of them, or enough for `tokens`.

        Documents are held out in the order of a hash of their content, so duplicates stay together. Under `fraction`,
        appending moves none. `tokens` holds out at least one document, and never all.
        """
        fraction, seed, tokens = checked_split(fraction, seed, tokens)
        if fraction is None:
            fraction = fraction_for(self.draws(seed), tokens)
            if not fraction:
                raise OptionError("this corpus has only one distinct document, so none can be held out. Cut it up.")
        else:
            sides = sides_taken(self.draws(seed), fraction)
            if len(sides) < 2:
                fact = f"fraction={fraction:g} holds out {'all' if True in sides else 'none'} of these {len(self):,}"
                message = f"{fact} documents. Use split(tokens=...), which leaves neither side empty."
                warn(message)
        splits = [(*self.splits, (seed, fraction, held_out)) for held_out in (False, True)]
        if self.selected is None:
            return self._view(splits[0]), self._view(splits[1])
        held = np.concatenate([np.empty(0), *(some.values for some in self.draws(seed))]) < fraction
        return self._view(splits[0], self.selected[~held]), self._view(splits[1], self.selected[held])

    def hashes(self) -> Iterator[np.ndarray]:
        """uint64: the hash of each document's content, in the documents' order and some at a time."""
        if self.selected is not None:
            yield self.stored.hashes[self.selected]
            return
        for number, first, end in self.stored.ranges():
            yield self.shards[number].read("hashes", first, end)[self.kept(number, first, end) - first]

    def draws(self, seed: int) -> Iterator[Draws]:
        """Each document's number in [0, 1) for a new split, in the documents' order. The lowest are held out."""
        if self.selected is None:
            for some, hashes in zip(self.stored.ranges(), self.hashes(), strict=True):
                yield Draws(draws_of(hashes, seed, len(self.splits)), partial(self.lengths_in, *some))
            return
        for start in range(0, len(self.selected), DOCUMENTS_AT_ONCE):
            stored = self.selected[start : start + DOCUMENTS_AT_ONCE]
            values = draws_of(self.stored.hashes[stored], seed, len(self.splits))
            yield Draws(values, partial(self.stored.lengths.take, stored))

    def _view(self, splits: tuple[Split, ...], selected: np.ndarray | None = None) -> "Corpus":
        view = copy.copy(self)
        view.__dict__.pop("num_tokens", None)
        view.splits, view.selected = splits, selected
        if selected is None:
            view.digest = hashlib.blake2b(f"{self.digest}{splits[-1]}".encode(), digest_size=16).hexdigest()
        else:
            view.digest = checksum(f"{self.stored.digest} {checksum(selected.data)}".encode())
        return view

    # Finding documents in the shards

    @property
    def share(self) -> float:
        """About what share of the stored documents this view holds."""
        if self.selected is not None:
            return max(1, len(self.selected)) / len(self.stored)
        return float(np.prod([fraction if held_out else 1 - fraction for _, fraction, held_out in self.splits]))

    def blocks(self, scale: int = 1) -> Iterator[Block]:
        """Cut each shard into about equal blocks. A small view gets longer ones, to hold as many of its own tokens."""
        size = min(BLOCK_TOKENS * scale / self.share, 1 << 28)
        for number, shard in enumerate(self.shards):
            count = max(1, round(shard.num_tokens / size))
            edges = {0, shard.num_documents}
            if count > 1:
                marks = [shard.num_tokens * part // count for part in range(1, count)]
                starts = np.searchsorted(shard.documents, np.searchsorted(shard.sentences, marks))
                edges.update(np.minimum(starts, shard.num_documents).tolist())
            yield from (Block(number, first, end) for first, end in pairwise(sorted(edges)))

    def read_block(self, block: Block) -> BlockText:
        shard = self.shards[block.shard]
        documents, offsets = shard.offsets(block.first, block.end)
        if offsets[-1] - offsets[0] > MAX_BLOCK_TOKENS:
            raise too_long_for_a_block(shard, block.first)
        kept = self.kept(*block) - block.first
        start, end = int(offsets[0]), int(offsets[-1])
        tokens = shard.read("tokens", start, end)
        firsts, ends = documents[kept] - documents[0], documents[kept + 1] - documents[0]
        return BlockText(tokens, offsets, firsts, ends, shard.word_starts(start, end))

    def kept(self, shard: int, first: int, end: int) -> np.ndarray:
        """int64: which of a shard's documents `first` to `end` belong to this corpus."""
        if self.selected is not None:
            base = self.stored.firsts[shard]
            return self.selected[slice(*np.searchsorted(self.selected, (base + first, base + end)))] - base
        documents = np.arange(first, end)
        for depth, (seed, fraction, held_out) in enumerate(self.splits):
            draws = draws_of(self.shards[shard].read("hashes", first, end)[documents - first], seed, depth)
            documents = documents[(draws < fraction) == held_out]
        return documents

    def lengths_in(self, shard: int, first: int, end: int) -> np.ndarray:
        return self.shards[shard].lengths(first, end)[self.kept(shard, first, end) - first]

    @cached_property
    def members(self) -> Members:
        if self.selected is not None:
            return Members(self.selected, len(self.selected))
        lists_others, parts = self.share > 0.5, [np.empty(0, np.int64)]
        for shard, first, end in self.stored.ranges() if self.splits else ():
            kept = self.kept(shard, first, end)
            own = np.delete(np.arange(first, end), kept - first) if lists_others else kept
            parts.append(self.stored.firsts[shard] + own)
        listed = np.concatenate(parts)
        return Members.all_but(listed, len(self.stored)) if lists_others else Members(listed, len(listed))

    def locate(self, index: int) -> tuple[Shard, int]:
        """A document's shard, and its number there."""
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"document {index} is out of range: this corpus has {len(self):,}")
        stored = self.members.at(np.array(index % len(self)))
        number = int(np.searchsorted(self.stored.firsts, stored, "right")) - 1
        return self.shards[number], int(stored - self.stored.firsts[number])

    def integer_ids(self, indices: np.ndarray) -> np.ndarray:
        """int64: each document's id from the user if that is an integer, else its number in the whole corpus."""
        stored = self.members.at(indices)
        ids = stored.copy()
        for shard, places, documents in self.stored.by_shard(stored):
            given = shard.integer_ids(documents)
            ids[places] = np.where(given >= 0, given, stored[places])
        return ids


def checked_split(fraction: float | None, seed: int, tokens: int | str | None) -> tuple[float | None, int, int]:
    """The arguments of a `split`. `tokens` is 0 where a fraction is given."""
    seed = check_int("seed", seed)
    if (fraction is None) == (tokens is None):
        raise OptionError("split takes a fraction, as in split(0.01), or tokens, as in split(tokens=200_000).")
    if fraction is None:
        return None, seed, check_count("tokens", tokens, 1)
    fraction = check_number("fraction", fraction, 0, 1)
    if fraction in (0, 1):
        raise OptionError(f"fraction={fraction:g} leaves one side empty. Give a share such as 0.01.")
    return fraction, seed, 0
