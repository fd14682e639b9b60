"""Raw shards: `0.npy`, `1.npy`, … are headerless uint16 rows, all of one shape, the last filled up with zeros.

A row is its article's id in two halves, its number in the article, and then its tokens: or its input, target and mask.
"""

from collections.abc import Iterator
from dataclasses import replace
from pathlib import Path

import numpy as np

from maskloom.batch import IGNORE, Examples
from maskloom.corpus.shard import Origin
from maskloom.errors import DataError, OptionError
from maskloom.formats.gather import RowTables
from maskloom.formats.records import REMEDY, Records, RowFault, Writer, record_error, refuse
from maskloom.storage.files import map_file

_CHECK_WIDTHS = "Check seq_len and masked; if they are right, the file is damaged."


def _row_type(seq_len: int, masked: bool) -> np.dtype:
    names = ("input", "target", "mask") if masked else ("tokens",)
    return np.dtype([("meta", "<u2", (3,)), *((name, "<u2", (seq_len,)) for name in names)])


class RawRecords(Records):
    format = "raw"

    def _open(self) -> list[int]:
        options, exported = self._options, self._options.exported
        self._data = [map_file(path) for path in self.paths]
        for path, data in zip(self.paths, self._data, strict=True):
            if data[:6].tobytes() == b"\x93NUMPY":
                raise DataError(f"{path}: is a NumPy file, and raw shards have no header. Write them with `tofile`.")
        seq_len = exported.seq_len if exported else options.seq_len
        if seq_len is None or options.masked is None:
            raise OptionError(
                f"{self._name}: raw shards don't state their widths. Give seq_len, and masked=True if rows hold input, "
                "target and mask or masked=False if only tokens. In a command: data.seq_len=128 data.masked=true."
            )
        row_type = _row_type(seq_len, options.masked)
        sizes: dict[Path, tuple[Path, int]] = {}
        for path, data in zip(self.paths, self._data, strict=True):
            if len(data) % row_type.itemsize:
                raise DataError(
                    f"{path}: {len(data):,} bytes are no whole rows of {row_type.itemsize}. {_CHECK_WIDTHS}"
                )
            first, size = sizes.setdefault(path.parent, (path, len(data)))
            if size != len(data):
                raise DataError(f"{path}: has {len(data):,} bytes and {first.name} {size:,}; one is cut. {REMEDY}")
        most = options.max_predictions or (exported.max_predictions if exported else seq_len)
        self.shape = options.shape(seq_len, most if options.masked else 0, pairs=False)
        self._rows = RowTables(self._data, row_type)
        self._width = row_type.itemsize
        ends = np.array([_without_zeros(data) for data in self._data], np.int64)
        self._load_sums()
        try:  # rows that were overwritten with zeros would pass for filler, and never be read
            after = np.minimum(ends + 2 * self._width, [len(data) for data in self._data])
            self._check_bytes(np.arange(len(ends)), np.maximum(ends - 1, 0), after)
        except RowFault as fault:
            raise record_error(str(self.paths[fault.row]), fault.problem) from None
        return [-(-end // self._width) for end in ends.tolist()]

    def _gather(self, files: np.ndarray, places: np.ndarray) -> np.ndarray:
        rows, starts = self._rows.gather(files, places), places * self._width
        self._check_bytes(files, starts, starts + self._width)
        return rows

    def _examples(self, files: np.ndarray, places: np.ndarray) -> Examples:
        rows, examples = self._gather(files, places), Examples.filler(self.shape, len(files))
        refuse(~rows.view(np.uint16).reshape(len(rows), -1).any(axis=1), f"it is all zeros. {_CHECK_WIDTHS}")
        tokens = rows["target" if self._options.masked else "tokens"]
        lengths = np.full(len(rows), self.shape.seq_len)
        if self._options.padded:
            lengths = ((tokens != self.shape.pad_id) * np.arange(1, self.shape.seq_len + 1)).max(axis=1)
        examples.inputs[:] = rows["input"] if self._options.masked else tokens
        if self._options.masked:
            refuse(rows["mask"] > 1, f"its mask is not all 0s and 1s. {_CHECK_WIDTHS}")
            mask = rows["mask"] == 1
            refuse(~mask & (examples.inputs != tokens), f"its input and target differ off the mask. {_CHECK_WIDTHS}")
            refuse(mask & (np.arange(self.shape.seq_len) >= lengths[:, None]), "it has a target on padding")
            counts, most = mask.sum(axis=1), self.shape.max_predictions
            if counts.max() > most:
                raise RowFault(int(counts.argmax()), f"it has {counts.max()} targets. Raise max_predictions={most}.")
            np.copyto(examples.labels, tokens, where=mask)
        examples.bounds[:, 1] = examples.second_starts[:, 0] = lengths
        examples.origins[:] = _meta(rows)
        return examples

    def _features(self, file: int, place: int) -> dict[str, np.ndarray]:
        rows = self._gather(np.array([file]), np.array([place]))
        return {name: rows[name][0].copy() for name in rows.dtype.names or ()} | {"meta": _meta(rows)[0]}

    def origin(self, index: int) -> Origin:
        try:
            return replace(super().origin(index), id=int(self._features(*self._locate(index))["meta"][0]))
        except RowFault:  # the error that reports the damage asks for the origin too
            return super().origin(index)


def _meta(rows: np.ndarray) -> np.ndarray:
    high, low, number = rows["meta"].astype(np.int64).T
    return np.stack([high << 16 | low, number], axis=1)


def _without_zeros(data: np.ndarray) -> int:
    """The length of `data` without the zeros at its end."""
    for end in range(len(data), 0, -(1 << 16)):
        start = max(0, end - (1 << 16))
        if size := len(data[start:end].tobytes().rstrip(b"\0")):
            return start + size
    return 0


class RawWriter(Writer[tuple[np.ndarray, bool, bool]]):
    format = "raw"
    file_name = "{}.npy"
    wants_user_ids = True

    def check(self) -> None:
        self.masked = self.masked and self.shape.max_predictions > 0
        if self.masked:
            super().check()
        if self.shape.pair_task:
            raise OptionError("raw shards hold neither the segments nor the labels of pairs. Use tfrecord or hdf5.")
        self._file_bytes, self._padded, self._ends_like_padding = 0, False, False

    def encode(self, examples: Examples) -> tuple[np.ndarray, bool, bool]:
        tokens, (ids, numbers) = examples.tokens, examples.origins.T
        for name, values, bits in (
            ("token id", np.maximum(tokens, examples.inputs if self.masked else 0).max(axis=1), 16),
            ("document id", ids, 32),
            ("number within its document", numbers, 16),
        ):
            wrong = np.flatnonzero(values >> bits)
            if len(wrong):
                problem = f"its {name}, {values[wrong[0]]:,}, does not fit the {bits} bits that raw shards have for it."
                raise RowFault(int(wrong[0]), f"{problem} Use another format.")
        columns = [examples.inputs, tokens, examples.labels != IGNORE] if self.masked else [tokens]
        meta = np.stack([ids >> 16, ids & 0xFFFF, numbers], axis=1)
        rows = np.concatenate([meta, *columns], axis=1, dtype="<u2", casting="unsafe")
        refuse(~rows.any(axis=1), "it is all zeros, which in raw shards marks filler. Use another format.")
        lasts = tokens[np.arange(len(rows)), examples.lengths - 1]
        return rows, bool((examples.lengths < self.shape.seq_len).any()), bool((lasts == self.shape.pad_id).any())

    def write(self, path: Path, rows: int, batches: Iterator[tuple[np.ndarray, bool, bool]]) -> None:
        with open(path, "wb") as file:
            for batch, padded, ends_like_padding in batches:
                self._padded |= padded
                self._ends_like_padding |= ends_like_padding
                if self._padded and self._ends_like_padding:
                    raise OptionError(
                        f"raw shards hold no lengths, and the pad id ({self.shape.pad_id}) also ends some rows as a "
                        'real token. Make rows without padding, by ml.Chunks(tail="drop"), or use another format.'
                    )
                file.write(batch.data)
            self._file_bytes = self._file_bytes or file.tell()
            file.truncate(self._file_bytes)

    def notes(self) -> dict[str, bool]:
        return {"masked": self.masked, "padded": self._padded}
