"""A corpus in the ids of a larger vocabulary. Its documents keep their numbers and hashes, so no split changes."""

import copy
from contextlib import ExitStack
from functools import lru_cache

import numpy as np

from maskloom.corpus.columns import Column
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.numbering import StoredDocuments
from maskloom.corpus.shard import BLOCK_TOKENS, Origin, Shard, check_ids, token_dtype
from maskloom.errors import DataError, log
from maskloom.storage import cache
from maskloom.storage.files import atomic_path, checksum, file_checksum, map_file
from maskloom.storage.locks import locked
from maskloom.tokenizer.new_words import Respelling, has_more_words
from maskloom.tokenizer.tokenizer import Tokenizer

_KIND = "respelled"


class Respeller:
    """Gives a view of a corpus the `larger` tokenizer's ids. All that it is a view of is read once, into the cache."""

    def __init__(self, larger: Tokenizer) -> None:
        self._larger, self._made = larger, dict[str, StoredDocuments]()
        self._respelling = lru_cache(lambda old: Respelling(old, larger) if has_more_words(larger, old) else None)

    def __call__(self, corpus: Corpus) -> Corpus:
        words = self._respelling(corpus.tokenizer)
        if words is None:
            return corpus
        digest = checksum(f"{corpus.stored.digest} {self._larger.digest}".encode())
        if digest not in self._made:
            shards = [RespelledShard(old, f"{digest}-{number}", words) for number, old in enumerate(corpus.shards)]
            self._made[digest] = StoredDocuments(shards, digest)
        view = copy.copy(corpus)
        view.__dict__.pop("num_tokens", None)
        view.stored, view.shards, view.tokenizer = self._made[digest], self._made[digest].shards, self._larger
        view.digest, view.path, view.url = checksum(f"{corpus.digest} {digest}".encode()), None, None
        return view


class RespelledShard(Shard):
    def __init__(self, old: Shard, key: str, words: Respelling) -> None:
        super().__init__(old.name, old.num_documents, 0)
        self._old, self.column_kinds, self.has_words = old, old.column_kinds, old.has_words
        self._types = {"tokens": token_dtype(words.new.vocab_size), "sentences": "<i8", "words": "u1"}
        folder = cache.cache_folder(_KIND)
        try:
            if folder is None:
                raise PermissionError("no cache folder can be written")
            self._files = {name: folder / f"{key}.{name}" for name in self._types}
            with locked(folder / f"{key}.lock"):  # of eight ranks, one works and seven wait
                if cache.load(_KIND, key) != self._checksums():
                    self._write(words)
                    cache.store(_KIND, key, self._checksums())
        except OSError as error:
            raise DataError(
                f"add_words can't store the new ids ({error}). Set MASKLOOM_CACHE to a roomy folder."
            ) from error
        self.num_tokens = len(self.tokens)

    def _checksums(self) -> bytes:
        return " ".join(file_checksum(path) for path in self._files.values() if path.exists()).encode()

    def _write(self, words: Respelling) -> None:
        old, done, bits = self._old, 0, np.empty(0, bool)
        log.info("add_words: giving %s tokens their new ids", f"{old.num_tokens:,}")
        stride = max(1, BLOCK_TOKENS * old.num_documents // max(1, old.num_tokens))
        with ExitStack() as stack:
            paths = [stack.enter_context(atomic_path(path)) for path in self._files.values()]
            tokens_file, sentences_file, words_file = (stack.enter_context(path.open("wb")) for path in paths)
            sentences_file.write(bytes(8))
            for first in range(0, old.num_documents, stride):
                _, offsets = old.offsets(first, min(first + stride, old.num_documents))
                start, end = offsets[[0, -1]].tolist()
                tokens = old.read("tokens", start, end)
                check_ids(old.name, tokens, words.old.vocab_size)
                new, new_offsets = words.respell(tokens, offsets - start)
                tokens_file.write(new.astype(self._types["tokens"]).data)
                sentences_file.write((done + new_offsets[1:]).astype("<i8").data)
                done += len(new)
                if old.has_words:
                    word_places = words.places(tokens)[old.word_starts(start, end) > 0]
                    bits = np.append(bits, np.isin(words.places(new), word_places))
                    whole, bits = np.split(bits, [len(bits) // 8 * 8])
                    words_file.write(np.packbits(whole, bitorder="little").data)
            words_file.write(np.packbits(bits, bitorder="little").data)

    def load(self, name: str) -> np.ndarray:
        if name in self._files:
            return map_file(self._files[name]).view(self._types[name])
        return np.ascontiguousarray(self._old.read(name, 0, self._old.length(name)))

    def origin(self, document: int) -> Origin:
        return self._old.origin(document)

    def integer_ids(self, documents: np.ndarray) -> np.ndarray:
        return self._old.integer_ids(documents)

    def column(self, name: str) -> Column:
        return self._old.column(name)
