"""Base classes for reading and writing records: ready-made rows in other tools' files."""

import operator
from abc import ABC, abstractmethod
from collections.abc import Iterator, Sequence
from dataclasses import dataclass, field, replace
from functools import cached_property
from pathlib import Path
from typing import Any, ClassVar, Generic, TypeVar

import numpy as np

from maskloom.batch import Examples, RowShape
from maskloom.corpus.checksums import address_of_sums
from maskloom.corpus.shard import Origin
from maskloom.errors import DataError, OptionError
from maskloom.formats.derived import content_digest
from maskloom.formats.exported import AGAIN, ExportedFile
from maskloom.tokenizer import Tokenizer

REMEDY = "Copy or make the file again."
BATCH_TOKENS = 1 << 17

Encoded = TypeVar("Encoded")


class RowFault(Exception):
    """A batch's row is invalid, or doesn't fit a format. The caller catches this and adds the file and record."""

    def __init__(self, row: int, problem: str) -> None:
        self.row, self.problem = row, problem


def record_error(where: str, problem: str) -> DataError:
    """Adds the usual remedy, unless `problem` ends in a period, which means that it gives its own."""
    return DataError(f"{where}: {problem}" + ("" if problem.endswith(".") else f". {REMEDY}"))


def refuse(wrong: np.ndarray | np.bool_, problem: str) -> None:
    """Raise for the first row in which anything is `wrong`."""
    if wrong.any():
        raise RowFault(int(np.argwhere(wrong)[0, 0]), problem)


@dataclass(frozen=True, kw_only=True)
class RecordOptions:
    """How to read record files, from `ml.open`'s arguments and from the manifest of the export that wrote them."""

    tokenizer: Tokenizer | None = None
    seq_len: int | None = None
    max_predictions: int | None = None
    masked: bool | None = None
    check_crc: bool = True
    exported: RowShape | None = None
    padded: bool = False
    """Whether pad ids at the end of a raw row are padding, and not text."""
    checked: dict[Path, ExportedFile] = field(default_factory=dict)
    """The files to check against their export's checksums."""

    def shape(self, seq_len: int, max_predictions: int, pairs: bool) -> RowShape:
        known = self.exported or RowShape(
            seq_len=seq_len,
            pair_task="nsp" if pairs else None,
            pad_id=(self.tokenizer and self.tokenizer.pad_id) or 0,
        )
        return replace(known, seq_len=seq_len, max_predictions=max_predictions)


class Records(ABC):
    """Ready rows in files, read in any order. Picklable, and safe to read from several threads. Made by `ml.open`."""

    shape: RowShape
    format: ClassVar[str]
    unit: ClassVar[str] = "record"
    """What `origin().line` counts."""

    def __init__(self, paths: Sequence[Path], options: RecordOptions) -> None:
        self.paths, self.tokenizer, self._options = list(paths), options.tokenizer, options
        self._data: list[np.ndarray] = []
        """Each file's bytes, or what they decode to."""
        self._firsts = np.cumsum([0, *self._open()])
        if not len(self):
            raise DataError(f"{self._name}: holds no records. Check the path.")
        for name in ("seq_len", "max_predictions"):
            given, found = getattr(options, name), getattr(self.shape, name)
            if given not in (None, found):
                raise OptionError(f"{self._name}: {name}={given}, but its records have {found}. Leave {name} out.")

    def _load_sums(self) -> None:
        """For formats that are read in place, once `_data` is set."""
        self._sums: list[np.ndarray] = []
        self._sum_addresses = np.zeros(len(self.paths), np.int64)
        self._addresses = np.array([data.ctypes.data for data in self._data], np.int64)
        for file, path in enumerate(self.paths):
            if path in self._options.checked:
                self._sums.append(self._options.checked[path].sums(self._data[file]))
                self._sum_addresses[file] = address_of_sums(self._sums[-1], self._data[file])

    def _check_bytes(self, files: np.ndarray, starts: np.ndarray, ends: np.ndarray) -> None:
        """Raise a RowFault for the first of these spans of bytes that differs from what was exported."""
        if self._sums:
            from maskloom.corpus.checking import first_damaged  # opening a corpus must not import Numba

            addresses = self._addresses[files]
            row = first_damaged(self._sum_addresses[files], addresses + starts, addresses + ends)
            if row >= 0:
                problem = f"the file does not match its export's checksums near byte {starts[row]:,}."
                raise RowFault(row, f"{problem} {AGAIN}")

    @abstractmethod
    def _open(self) -> list[int]:
        """Set `shape` and `_data`, and return the number of records in each file."""

    @abstractmethod
    def _examples(self, files: np.ndarray, places: np.ndarray) -> Examples:
        """Read record `places[i]` of file `files[i]`. `read` fills in origins left negative. May raise RowFault."""

    @abstractmethod
    def _features(self, file: int, place: int) -> dict[str, Any]: ...

    def __len__(self) -> int:
        return int(self._firsts[-1])

    def __getitem__(self, index: int) -> dict[str, Any]:
        """A record's features, with the names and values that its file has."""
        try:
            return self._features(*self._locate(index))
        except RowFault as fault:
            raise self.error(index, fault.problem) from None

    def __iter__(self) -> Iterator[dict[str, Any]]:
        return (self[index] for index in range(len(self)))

    def __repr__(self) -> str:
        shape = self.shape
        kind = ("packed " if shape.packed else "") + ("pairs" if shape.pair_task else "rows")
        widths = f"seq_len={shape.seq_len}, max_predictions={shape.max_predictions}"
        return f"Records({self._name}, {self.format}, {len(self):,} {kind}, {widths})"

    def __getstate__(self) -> tuple[list[Path], RecordOptions, str]:
        return self.paths, self._options, self.digest

    def __setstate__(self, state: tuple[list[Path], RecordOptions, str]) -> None:
        Records.__init__(self, *state[:2])
        if self.digest != state[2]:
            raise DataError(f"{self._name}: has changed since it was opened. Open it again.")

    @cached_property
    def digest(self) -> str:
        """Identifies the content. It does not depend on the files' paths."""
        return content_digest(self._data, f"{self.format} {self.shape.seq_len} {len(self)}")

    def read(self, indices: np.ndarray) -> Examples:
        """These records (int64, at least one), with their stored targets. Damage is a DataError, never a wrong row."""
        indices = np.asarray(indices, np.int64)
        if indices.view(np.uint64).max() >= len(self):
            raise IndexError(f"records are numbered from 0 to {len(self) - 1:,}")
        files = np.searchsorted(self._firsts, indices, "right") - 1
        try:
            examples = self._examples(files, indices - self._firsts[files])
        except RowFault as fault:
            raise self.error(int(indices[fault.row]), fault.problem) from None
        if examples.origins[0, 0] < 0:
            examples.origins[:, 0], examples.origins[:, 1] = indices, 0
        return examples

    def origin(self, index: int) -> Origin:
        """A record's file, and its number there."""
        file, place = self._locate(index)
        return Origin(str(self.paths[file]), self._line_number(file, place), None)

    def error(self, index: int, problem: str) -> DataError:
        origin = self.origin(index)
        return record_error(f"{origin.file}, {self.unit} {origin.line}", problem)

    @property
    def _name(self) -> str:
        return str(self.paths[0]) + (f" and {len(self.paths) - 1:,} more" if len(self.paths) > 1 else "")

    def _locate(self, index: int) -> tuple[int, int]:
        index = operator.index(index)
        if not -len(self) <= index < len(self):
            raise IndexError(f"record {index} is out of range: there are {len(self):,}")
        index %= len(self)
        file = int(np.searchsorted(self._firsts, index, "right")) - 1
        return file, index - int(self._firsts[file])

    def _line_number(self, file: int, place: int) -> int:
        return place + 1

    def _one_shape(self, shapes: dict[Path, RowShape]) -> RowShape:
        first, shape = next(iter(shapes.items()), (None, RowShape(seq_len=1)))
        for path, other in shapes.items():
            if other != shape:
                raise DataError(f"{path}: has {_widths(other)}, but {first} has {_widths(shape)}. Open them apart.")
        return shape


def _widths(shape: RowShape) -> str:
    kind = "pairs" if shape.pair_task else "rows"
    if shape.packed:
        kind = f"packs of {shape.max_per_row}"
    return f"{kind} with {shape.seq_len} tokens and {shape.max_predictions} prediction slots"


class Writer(ABC, Generic[Encoded]):
    """Rows are encoded a batch at a time on any thread, and written in order on one."""

    format: ClassVar[str]
    file_name: ClassVar[str]
    """A format string that takes the file's number."""
    wants_user_ids: ClassVar[bool] = False
    holds_packs: ClassVar[bool] = False
    file_rows: int | None = None
    """The default limit of rows in a file, if the format has a conventional one."""

    def __init__(self, shape: RowShape, tokenizer: Tokenizer | None, masked: bool) -> None:
        self.shape, self.tokenizer, self.masked = shape, tokenizer, masked
        self.batch_rows = max(1, BATCH_TOKENS // shape.seq_len)
        if shape.packed and not self.holds_packs:
            raise OptionError(f"the {self.format} format can't keep packed sequences apart. Use pack=False.")
        self.check()

    def check(self) -> None:
        """Refuse rows that the format would misrepresent."""
        if self.shape.causal:
            raise OptionError(
                f"the {self.format} format lists masked targets, which Causal has none of. "
                'Use format="megatron", or format="raw" with masked=False.'
            )
        if not self.shape.max_predictions:
            raise OptionError(f"the {self.format} format lists targets, and these rows have none. Give an objective.")

    @abstractmethod
    def encode(self, examples: Examples) -> Encoded:
        """A row that does not fit the format is a RowFault."""

    @abstractmethod
    def write(self, path: Path, rows: int, batches: Iterator[Encoded]) -> None:
        """One file, and any that go beside it. Every batch but the last has `batch_rows` rows."""

    def finish(self, folder: Path) -> None:
        """Write what describes all the files."""

    def notes(self) -> dict[str, bool]:
        """What reading the files back needs to know, besides the rows' shape."""
        return {}
