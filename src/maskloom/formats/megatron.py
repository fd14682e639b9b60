"""Megatron's `.bin` of ids and its `.idx` of sequences and documents: read as a Corpus, and written from one."""

import shutil
import struct
from collections.abc import Callable, Iterator, Mapping
from functools import partial
from pathlib import Path
from tempfile import TemporaryFile
from typing import Any

import numpy as np

from maskloom.corpus.checking import first_damaged
from maskloom.corpus.checksums import address_of_sums
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import Origin, Shard, bad_token, check_ids, counting_from, hash_documents, token_dtype
from maskloom.errors import DataError
from maskloom.formats.derived import content_digest, derived, stamp
from maskloom.formats.exported import AGAIN, ExportedFile
from maskloom.formats.records import REMEDY
from maskloom.storage.files import checksum, map_file

MAGIC = b"MMIDIDX\0\0"
HEADER = struct.Struct("<9sQBQQ")
"""The magic, the version, the ids' type, the number of sequences, and that of documents plus one."""
DTYPES = {1: "u1", 2: "i1", 3: "<i2", 4: "<i4", 5: "<i8", 8: "<u2"}
_UINT16, _INT32 = 8, 4
_STEP = 1 << 18


class MegatronShard(Shard):
    """Ids are read in place. The index is unaligned and counts bytes, so it is checked and converted once."""

    def __init__(self, index: Path, vocab_size: int, checked: Mapping[Path, ExportedFile]) -> None:
        self._index, self._bin, self._vocab_size = index, index.with_suffix(".bin"), vocab_size
        self._exported_index, self._exported_bin = checked.get(index), checked.get(self._bin)
        super().__init__(str(self._bin), 0, 0)
        self.digest = ""
        self._open()
        self.num_documents, self.num_tokens = len(self.documents) - 1, len(self.tokens)

    def _open(self) -> None:
        index, data = map_file(self._index), map_file(self._bin)
        dtype, count = _read_header(self._index, index)
        table = derived(self._index, "offsets", partial(_convert, self._index, index)).view(np.int64)
        sentences, documents = table[: count + 1], table[count + 1 : -2]
        size = int(sentences[-1]) * dtype.itemsize
        if len(data) != size:
            raise DataError(f"{self._bin}: has {len(data):,} bytes where {self._index.name} says {size:,}. {REMEDY}")
        if self._exported_index:
            self._exported_index.check_whole(table[-2:].tobytes().hex())
        if self._exported_bin:
            self._arrays.setdefault("token_sums", self._exported_bin.sums(data))
        digest = content_digest([data], table[-2:].tobytes().hex())
        if self.digest not in ("", digest):
            raise DataError(f"{self._bin}: has changed since it was opened. Open it again.")
        self.digest = digest
        if dtype.str in ("<u2", "<i4"):  # a negative id becomes one outside any vocabulary
            tokens = data.view(f"<u{dtype.itemsize}")
        else:
            widen = partial(_widen, data.view(dtype))
            tokens = derived(self._bin, "ids", widen, large=True, depends=dtype.str).view("u4")
        for name, array in (("tokens", tokens), ("sentences", sentences), ("documents", documents)):
            self._arrays.setdefault(name, array)

    def load(self, name: str) -> np.ndarray:
        if name == "hashes":
            depends = f"{stamp(self._index)} {self._vocab_size}"
            if self._exported_bin:
                depends += self._exported_bin.checksum
            return derived(self._bin, "hashes", self._hash_documents, depends=depends).view(np.uint64)
        self._open()
        return self._arrays[name]

    def read(self, name: str, first: int, end: int) -> np.ndarray:
        values = super().read(name, first, end)
        if name == "tokens" and self._exported_bin and len(values):
            start = values.ctypes.data
            if first_damaged(*np.array([[self.sums_address()], [start], [start + values.nbytes]])) >= 0:
                where = f"in or near the {values.nbytes:,} bytes from byte {first * values.itemsize:,}"
                raise DataError(f"{self._bin}: does not match its export's checksums {where}. {AGAIN}")
        return values

    def sums_address(self) -> int:
        return address_of_sums(self.array("token_sums"), self.tokens) if self._exported_bin else 0

    def origin(self, document: int) -> Origin:
        return Origin(self.name, document + 1, None)

    def _hash_documents(self) -> Iterator[np.ndarray]:
        """Hash documents as a build does, so that `split` puts a document on the same side in either format."""
        dtype = token_dtype(self._vocab_size)
        for first in range(0, self.num_documents, 1 << 12):
            starts = self.sentences[self.documents[first : first + (1 << 12) + 1]]
            tokens = self.read("tokens", int(starts[0]), int(starts[-1]))
            yield hash_documents(tokens.astype(dtype, copy=False), starts - starts[0])

    def check_ids(self) -> None:
        highest = int(self.tokens.max(initial=0))
        if highest >= self._vocab_size:
            sentence = np.searchsorted(self.sentences, self.tokens.argmax(), "right") - 1
            document = np.searchsorted(self.documents, sentence, "right")
            raise bad_token(f"{self.name}, document {document}", highest, self._vocab_size)


def _read_header(path: Path, index: np.ndarray) -> tuple[np.dtype, int]:
    if len(index) < HEADER.size or index[: len(MAGIC)].tobytes() != MAGIC:
        raise DataError(f"{path}: is not a Megatron index. Of its older kinds, only --dataset-impl mmap can be read.")
    _, version, code, count, documents = HEADER.unpack_from(index.data)
    if version != 1 or code not in DTYPES:
        raise DataError(f"{path}: has version {version} and type code {code}, not version 1 with integers. {REMEDY}")
    size = HEADER.size + 12 * count + 8 * documents
    if len(index) != size:
        raise DataError(
            f"{path}: has {len(index):,} bytes, where its {count:,} sequences and {max(documents - 1, 0):,} documents "
            f"take {size:,}. {REMEDY}"
        )
    return np.dtype(DTYPES[code]), count


def _convert(path: Path, index: np.ndarray) -> Iterator[np.ndarray | bytes]:
    """int64: where sequences start in tokens, where documents start in sequences, and two words of checksum."""
    dtype, count = _read_header(path, index)
    parts = np.split(index[HEADER.size :], [4 * count, 12 * count])
    lengths, pointers, documents = (part.view(kind) for part, kind in zip(parts, ("<i4", "<i8", "<i8"), strict=True))
    total = 0
    yield np.zeros(1, np.int64)
    for first in range(0, count, _STEP):
        sizes = lengths[first : first + _STEP]
        ends = total + np.cumsum(sizes, dtype=np.int64)
        wrong = (sizes < 0) | (pointers[first : first + _STEP] != (ends - sizes) * dtype.itemsize)
        if wrong.any():
            where = f"{path}, sequence {first + wrong.argmax() + 1}"
            raise DataError(f"{where}: does not start where the one before it ends. {REMEDY}")
        yield ends
        total = int(ends[-1])
    if len(documents) < 2 and not documents.any():  # the writer never ended a document, so each sequence is one
        for first in range(0, count + 1, _STEP):
            yield np.arange(first, min(first + _STEP, count + 1), dtype=np.int64)
        documents = documents[:0]
    for first in range(0, len(documents), _STEP):
        starts = documents[first : first + _STEP + 1]
        if documents[0] != 0 or documents[-1] != count or (starts[1:] < starts[:-1]).any():
            raise DataError(f"{path}: its documents don't run in order through its {count:,} sequences. {REMEDY}")
        yield starts[:_STEP].copy()
    yield bytes.fromhex(checksum(index.data))


def _widen(ids: np.ndarray) -> Iterator[np.ndarray]:
    for first in range(0, len(ids), _STEP):
        yield np.clip(ids[first : first + _STEP].astype(np.int64), -1, 2**32 - 1).astype(np.uint32)


def write_megatron(
    corpus: Corpus, sentences: bool, append_eos: bool, progress: Callable[[int, int], None], folder: Path
) -> dict[str, Any]:
    """A sequence for each sentence, or for each document. Returns the manifest's `data` and `counts`."""
    code = _UINT16 if corpus.tokenizer.vocab_size <= 1 << 16 else _INT32
    dtype, name = np.dtype(DTYPES[code]), f"corpus_text_{'sentence' if sentences else 'document'}"
    counts = dict.fromkeys(("documents", "sequences", "tokens"), 0)
    with (
        open(folder / f"{name}.bin", "wb") as data,
        open(folder / f"{name}.idx", "wb") as index,
        TemporaryFile(dir=folder) as pointers,
        TemporaryFile(dir=folder) as firsts,
    ):
        index.seek(HEADER.size)
        firsts.write(bytes(8))
        for tokens, lengths, ends in sequences_of(corpus, sentences, append_eos):
            data.write(tokens.astype(dtype).data)
            index.write(lengths.astype("<i4").data)
            pointers.write(((counts["tokens"] + np.cumsum(lengths) - lengths) * dtype.itemsize).astype("<i8").data)
            firsts.write((counts["sequences"] + ends).astype("<i8").data)
            for kind, values in zip(counts, (ends, lengths, tokens), strict=True):
                counts[kind] += len(values)
            progress(counts["documents"], len(corpus))
        for part in (pointers, firsts):
            part.seek(0)
            shutil.copyfileobj(part, index)
        index.seek(0)
        index.write(HEADER.pack(MAGIC, 1, code, counts["sequences"], counts["documents"] + 1))
    return {"data": [f"{name}.idx"], "counts": counts}


def sequences_of(corpus: Corpus, sentences: bool, append_eos: bool) -> Iterator[tuple[np.ndarray, ...]]:
    """For each block: its tokens, the lengths of its sequences, and the sequence at which each document ends."""
    eos = corpus.tokenizer.require("eos", "append_eos") if append_eos else None
    for block in corpus.blocks():
        text = corpus.read_block(block)
        sizes, all_lengths = text.ends - text.firsts, np.diff(text.offsets)
        ends = np.cumsum(sizes)
        kept = np.zeros(len(all_lengths), bool)
        kept[counting_from(text.firsts, sizes)] = True
        tokens, lengths = text.tokens[np.repeat(kept, all_lengths)], all_lengths[kept]
        totals = text.offsets[text.ends] - text.offsets[text.firsts]
        if not sentences:
            lengths, ends = totals.copy(), np.arange(1, len(totals) + 1)
        if eos is not None:  # as in Megatron, it joins the last sequence of each document that has tokens and lacks it
            stops, lacking = np.cumsum(totals), totals > 0
            lacking[lacking] = tokens[stops[lacking] - 1] != eos
            tokens = np.insert(tokens, stops[lacking], eos)
            lengths[ends[lacking] - 1] += 1
        check_ids(corpus.shards[block.shard].name, tokens, corpus.tokenizer.vocab_size)
        yield tokens, lengths, ends
