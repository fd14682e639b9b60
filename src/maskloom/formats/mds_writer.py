"""Writing MDS, for mosaicml-streaming. `inputs/readers/mds.py` reads it."""

import json
import struct
from collections.abc import Callable, Iterable, Iterator
from itertools import pairwise
from pathlib import Path
from typing import Any

import numpy as np
import xxhash

from maskloom.batch import Examples
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import token_dtype
from maskloom.errors import OptionError
from maskloom.formats.megatron import sequences_of
from maskloom.formats.records import Writer
from maskloom.inputs.readers.mds import INDEX
from maskloom.layouts import HuggingFace, Segments
from maskloom.storage.files import map_file

SHARD_BYTES = 1 << 26
FILE_NAME = "shard.{:05d}.mds"

ColumnTypes = dict[str, tuple[str, int | None]]
"""Name → encoding, and the size of a value where that is fixed. In the order of their names, as in a sample."""
IndexEntry = dict[str, Any]


class MDSWriter(Writer[np.ndarray]):
    """A sample is a row of the `hf` layout or, where rows are packed, of `segments`, in int32."""

    format, file_name = "mds", FILE_NAME
    holds_packs = True

    def check(self) -> None:
        self._layout = Segments() if self.shape.packed else HuggingFace()
        arrays = self._arrays(Examples.filler(self.shape, 1))
        self._columns: ColumnTypes = {
            name: (f"ndarray:int32:{array.shape[1]}" if array.ndim > 1 else "int32", 4 * array.size)
            for name, array in arrays.items()
        }
        self._row_bytes = 4 * sum(array.size for array in arrays.values())
        self.file_rows = max(1, SHARD_BYTES // self._row_bytes)
        self._shards: list[IndexEntry] = []

    def _arrays(self, examples: Examples) -> dict[str, np.ndarray]:
        return dict(sorted(self._layout.arrays(examples, len(examples)).items()))

    def encode(self, examples: Examples) -> np.ndarray:
        columns = [array.reshape(len(examples), -1) for array in self._arrays(examples).values()]
        return np.concatenate(columns, axis=1, dtype="<i4", casting="unsafe")

    def write(self, path: Path, rows: int, batches: Iterator[np.ndarray]) -> None:
        self._shards.append(_write_shard(path, self._columns, np.full(rows, self._row_bytes), batches))

    def finish(self, folder: Path) -> None:
        _write_index(folder, self._shards)


def write_mds_documents(
    corpus: Corpus, append_eos: bool, progress: Callable[[int, int], None], folder: Path
) -> dict[str, Any]:
    """A sample has a document's `input_ids`, unframed, and their `len`. Returns the manifest's `data` and `counts`."""
    dtype = np.dtype(token_dtype(corpus.tokenizer.vocab_size))
    columns: ColumnTypes = {"input_ids": (f"ndarray:{dtype.name}", None), "len": ("int", 8)}
    shards: list[IndexEntry] = []
    samples: list[bytes] = []
    counts, size = {"documents": 0, "tokens": 0}, 0

    def flush() -> None:
        sizes = np.array([len(sample) for sample in samples], np.int64)
        shards.append(_write_shard(folder / FILE_NAME.format(len(shards)), columns, sizes, samples))
        samples.clear()

    for tokens, lengths, _ in sequences_of(corpus, False, append_eos):
        for start, end in pairwise(np.cumsum([0, *lengths]).tolist()):
            ids = tokens[start:end].astype(dtype).tobytes()
            if samples and size + len(ids) > SHARD_BYTES:
                size = 0
                flush()
            # An MDS ndarray: its size in bytes, a code (6) for one dimension stored in four bytes, and its length.
            samples.append(struct.pack("<IBI", 5 + len(ids), 6, end - start) + ids + struct.pack("<q", end - start))
            size += len(samples[-1]) + 4
        counts.update(documents=counts["documents"] + len(lengths), tokens=counts["tokens"] + len(tokens))
        progress(counts["documents"], len(corpus))
    flush()
    _write_index(folder, shards)
    return {"data": [FILE_NAME.format(number) for number in range(len(shards))], "counts": counts}


def _write_shard(path: Path, columns: ColumnTypes, sizes: np.ndarray, samples: Iterable[Any]) -> IndexEntry:
    encodings, value_sizes = zip(*columns.values(), strict=True)
    settings: IndexEntry = {"column_names": list(columns), "column_encodings": encodings, "column_sizes": value_sizes}
    settings.update(compression=None, format="mds", hashes=["xxh64"], size_limit=None, version=2)
    header = json.dumps(settings, sort_keys=True).encode()
    offsets = np.cumsum(np.append(8 + 4 * len(sizes) + len(header), sizes))
    if offsets[-1] >= 1 << 32:
        raise OptionError(f"an MDS shard holds under 4 GiB, and {path.name} would not. Lower rows_per_file.")
    with open(path, "wb") as file:
        file.write(np.append(len(sizes), offsets).astype("<u4").tobytes() + header)
        file.writelines(samples)
    data = map_file(path)
    raw = {"basename": path.name, "bytes": len(data), "hashes": {"xxh64": xxhash.xxh64_hexdigest(data.data)}}
    return {**settings, "raw_data": raw, "samples": len(sizes), "zip_data": None}


def _write_index(folder: Path, shards: list[IndexEntry]) -> None:
    (folder / INDEX).write_text(json.dumps({"shards": shards, "version": 2}, sort_keys=True), "utf-8")
