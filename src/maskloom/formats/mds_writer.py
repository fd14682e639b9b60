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
from maskloom.inputs.readers.mds import INDEX, read_columns
from maskloom.layouts import HuggingFace, Segments
from maskloom.storage.files import map_file

SHARD_BYTES = 1 << 26
FILE_NAME = "shard.{:05d}.mds"

ColumnTypes = dict[str, tuple[str, int | None]]
"""Name → encoding, and the size of a value where that is fixed. In the order of their names, as in a sample."""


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

    def _arrays(self, examples: Examples) -> dict[str, np.ndarray]:
        return dict(sorted(self._layout.arrays(examples, len(examples)).items()))

    def encode(self, examples: Examples) -> np.ndarray:
        columns = [array.reshape(len(examples), -1) for array in self._arrays(examples).values()]
        return np.concatenate(columns, axis=1, dtype="<i4", casting="unsafe")

    def write(self, path: Path, rows: int, batches: Iterator[np.ndarray]) -> None:
        _write_shard(path, self._columns, np.full(rows, self._row_bytes), batches)

    def finish(self, folder: Path, names: list[str]) -> None:
        write_index(folder, names)


def write_mds_documents(
    corpus: Corpus, folder: Path, append_eos: bool, progress: Callable[[int], None]
) -> tuple[list[str], dict[str, int]]:
    """A sample has a document's `input_ids`, unframed, and their `len`. Returns the shards' names, and counts."""
    dtype = np.dtype(token_dtype(corpus.tokenizer.vocab_size))
    columns: ColumnTypes = {"input_ids": (f"ndarray:{dtype.name}", None), "len": ("int", 8)}
    names: list[str] = []
    samples: list[bytes] = []
    counts, size = {"documents": 0, "tokens": 0}, 0

    def flush() -> None:
        names.append(FILE_NAME.format(len(names)))
        _write_shard(folder / names[-1], columns, np.array([len(sample) for sample in samples], np.int64), samples)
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
        progress(counts["documents"])
    flush()
    write_index(folder, names)
    return names, counts


def _settings(columns: ColumnTypes) -> dict[str, Any]:
    encodings, sizes = zip(*columns.values(), strict=True)
    named = {"column_names": list(columns), "column_encodings": encodings, "column_sizes": sizes}
    return {**named, "compression": None, "format": "mds", "hashes": ["xxh64"], "size_limit": None, "version": 2}


def _write_shard(path: Path, columns: ColumnTypes, sizes: np.ndarray, samples: Iterable[Any]) -> None:
    settings = json.dumps(_settings(columns), sort_keys=True).encode()
    offsets = np.cumsum(np.append(8 + 4 * len(sizes) + len(settings), sizes))
    if offsets[-1] >= 1 << 32:
        raise OptionError(f"an MDS shard holds under 4 GiB, and {path.name} would not. Lower rows_per_file.")
    with open(path, "wb") as file:
        file.write(np.append(len(sizes), offsets).astype("<u4").tobytes() + settings)
        file.writelines(samples)


def write_index(folder: Path, names: list[str]) -> None:
    shards = []
    for name in names:
        with open(folder / name, "rb") as file:
            found, sizes = read_columns(file.read, 1 << 32)
        data = map_file(folder / name)
        raw = {"basename": name, "bytes": len(data), "hashes": {"xxh64": xxhash.xxh64_hexdigest(data.data)}}
        kinds = zip(found.column_encodings, found.column_sizes, strict=True)
        columns = dict(zip(found.column_names, kinds, strict=True))
        shards.append({**_settings(columns), "raw_data": raw, "samples": len(sizes), "zip_data": None})
    (folder / INDEX).write_text(json.dumps({"shards": shards, "version": 2}, sort_keys=True), "utf-8")
