"""NVIDIA's HDF5 files for BERT. Their chunks are compressed, so each is decoded once, into the cache."""

import math
import zlib
from collections.abc import Iterator
from functools import partial
from pathlib import Path
from types import ModuleType
from typing import TYPE_CHECKING

import numpy as np

from maskloom.batch import IGNORE, Examples
from maskloom.errors import DataError, import_extra
from maskloom.formats import bert_features
from maskloom.formats.derived import check_room, derived
from maskloom.formats.exported import ExportedFile
from maskloom.formats.gather import RowTables
from maskloom.formats.records import REMEDY, Records, Writer, refuse

if TYPE_CHECKING:
    from h5py import Dataset, File

_HEADER = 16
"""Bytes at the start of a decoded file: seq_len and max_predictions, as int64."""
_READ_BYTES = 1 << 24
_MAX_WIDTH = 1 << 20
_MAX_DEFLATE_RATIO = 1032


def _row_type(seq_len: int, targets: int) -> np.dtype:
    return np.dtype(
        [
            ("input_ids", "<i4", (seq_len,)),
            ("input_mask", "i1", (seq_len,)),
            ("segment_ids", "i1", (seq_len,)),
            ("masked_lm_positions", "<i4", (targets,)),
            ("masked_lm_ids", "<i4", (targets,)),
            ("next_sentence_labels", "i1"),
        ]
    )


_NAMES = _row_type(1, 1).names or ()


class HDF5Records(Records):
    format = "hdf5"

    def _open(self) -> list[int]:
        for path in self.paths:
            exported = self._options.checked.get(path)
            depends = exported.checksum if exported else ""
            self._data.append(derived(path, "rows", partial(_decode, path, exported), large=True, depends=depends))
        widths = (data[:_HEADER].view(np.int64).tolist() for data in self._data)
        shapes = (self._options.shape(seq_len, targets, pairs=True) for seq_len, targets in widths)
        self.shape = self._one_shape(dict(zip(self.paths, shapes, strict=True)))
        row_type = _row_type(self.shape.seq_len, self.shape.max_predictions)
        self._rows = RowTables([data[_HEADER:] for data in self._data], row_type)
        return [(len(data) - _HEADER) // row_type.itemsize for data in self._data]

    def _examples(self, files: np.ndarray, places: np.ndarray) -> Examples:
        rows, (values, columns) = self._rows.gather(files, places), bert_features.zeros(self.shape, len(files))
        for name in _NAMES:
            columns[name][:] = rows[name].reshape(len(rows), -1)
        columns["masked_lm_weights"][:] = columns["masked_lm_positions"] != 0
        return bert_features.to_examples(values, self.shape)

    def _features(self, file: int, place: int) -> dict[str, np.ndarray]:
        row = self._rows.gather(np.array([file]), np.array([place]))[0]
        return {name: row[name].copy() for name in _NAMES}


def _decode(path: Path, exported: ExportedFile | None) -> Iterator[np.ndarray]:
    if exported:
        exported.check_whole()
    h5py, first = import_extra("h5py", "h5py"), 0
    try:
        with h5py.File(path, "r", locking=False) as file:
            datasets, row_type = _datasets(path, file, h5py)
            count, step = len(datasets["input_ids"]), max(1, _READ_BYTES // row_type.itemsize)
            check_room(path, count * row_type.itemsize)
            yield np.array([datasets[name].shape[1] for name in ("input_ids", "masked_lm_ids")], np.int64)
            for first in range(0, count, step):
                rows = np.empty(min(step, count - first), row_type)
                for name, dataset in datasets.items():
                    rows[name] = values = dataset[first : first + step].reshape(rows[name].shape)
                    wrong = rows[name] != values
                    if wrong.any():
                        where = f"{path}, record {first + np.argwhere(wrong)[0, 0] + 1}"
                        raise DataError(f"{where}: its {name} holds {values[wrong][0]}, which is too large. {REMEDY}")
                yield rows.view(np.uint8)
    except (OSError, KeyError, ValueError, TypeError, RuntimeError, OverflowError) as error:
        raise DataError(f"{path}, from record {first + 1}: can't be read as HDF5 ({error}). {REMEDY}") from error


def _datasets(path: Path, file: "File", h5py: ModuleType) -> tuple[dict[str, "Dataset"], np.dtype]:
    # Links, and the virtual or external storage refused below, could make us read any other file.
    found = [name for name in file if isinstance(file.get(name, getlink=True), h5py.HardLink)]
    if missing := [name for name in _NAMES if name not in found or not isinstance(file[name], h5py.Dataset)]:
        raise DataError(
            f"{path}: lacks {', '.join(missing)}; it holds {', '.join(map(repr, found[:40])) or 'nothing'}. "
            "Only BERT's pretraining data, as NVIDIA's scripts write it, can be read."
        )
    datasets = {name: file[name] for name in _NAMES}
    ids, targets = datasets["input_ids"].shape, datasets["masked_lm_ids"].shape
    if not all(len(shape) == 2 and 0 < shape[1] <= _MAX_WIDTH for shape in (ids, targets)):
        raise DataError(f"{path}: input_ids is {ids} and masked_lm_ids {targets}, not rows of one width. {REMEDY}")
    row_type = _row_type(ids[1], targets[1])
    for name, dataset in datasets.items():
        shape = (ids[0], *row_type[name].shape)
        if dataset.shape not in (shape, (*shape, 1)) or dataset.dtype.kind not in "iub":
            raise DataError(f"{path}: {name} is {dataset.dtype} {dataset.shape}, not integers {shape}. {REMEDY}")
        if dataset.size and (dataset.is_virtual or dataset.external or not _is_stored(dataset, path.stat().st_size)):
            raise DataError(f"{path}: part of {name} is not in this file, or was never written. {REMEDY}")
    return datasets, row_type


def _is_stored(dataset: "Dataset", file_size: int) -> bool:
    """Whether the file holds all the dataset's bytes. HDF5 reads unwritten parts as zeros, however large they are."""
    if dataset.chunks is None:
        return bool(dataset.nbytes <= dataset.id.get_storage_size() <= file_size)
    chunks = math.prod(-(-size // chunk) for size, chunk in zip(dataset.shape, dataset.chunks, strict=True))
    chunk_bytes = math.prod(dataset.chunks) * dataset.dtype.itemsize
    return bool(dataset.id.get_num_chunks() == chunks and chunk_bytes <= file_size * _MAX_DEFLATE_RATIO)


class HDF5Writer(Writer[list[bytes]]):
    format = "hdf5"
    file_name = "training-{:05}.hdf5"  # NVIDIA's scripts look for this word

    def check(self) -> None:
        super().check()
        import_extra("h5py", "h5py")
        self._row_type = _row_type(self.shape.seq_len, self.shape.max_predictions)

    def encode(self, examples: Examples) -> list[bytes]:
        """One compressed chunk of each dataset. Left to h5py, compressing would hold the GIL."""
        refuse(
            examples.labels[:, 0] != IGNORE,
            "its first token is a target, but here position 0 marks an unused slot. Frame the rows, or use tfrecord.",
        )
        arrays, chunks = bert_features.from_examples(examples), []
        for name in _NAMES:
            chunk = np.zeros((self.batch_rows, arrays[name].shape[1]), self._row_type[name].base)
            chunk[: len(examples)] = arrays[name]
            chunks.append(zlib.compress(chunk.data, 1))
        return chunks

    def write(self, path: Path, rows: int, batches: Iterator[list[bytes]]) -> None:
        with import_extra("h5py", "h5py").File(path, "w", locking=False) as file:
            datasets = []
            for name in _NAMES:
                dtype, row = self._row_type[name].base, self._row_type[name].shape
                sizes = {"chunks": (self.batch_rows, *row), "maxshape": (max(rows, self.batch_rows), *row)}
                options = {"compression": "gzip", "compression_opts": 1, "track_times": False}
                datasets.append(file.create_dataset(name, (rows, *row), dtype, **sizes, **options))
            for number, chunks in enumerate(batches):
                for dataset, chunk in zip(datasets, chunks, strict=True):
                    dataset.id.write_direct_chunk((number * self.batch_rows, 0)[: dataset.ndim], chunk)
