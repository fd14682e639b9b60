"""Epoch JSON Lines: `epoch_N.json` holds a row a line, as token strings, and `epoch_N_metrics.json` counts them."""

import codecs
import re
from collections.abc import Iterator
from functools import partial
from itertools import islice
from pathlib import Path
from typing import Annotated, Any

import msgspec
import numpy as np

from maskloom.batch import IGNORE, Examples
from maskloom.errors import DataError, InputError, OptionError
from maskloom.formats import bert_features
from maskloom.formats.compression import content, decoded_head
from maskloom.formats.derived import derived
from maskloom.formats.records import REMEDY, Records, RowFault, Writer, refuse
from maskloom.inputs.sniff import COMPRESSED_SUFFIXES
from maskloom.layouts.layout import token_types

_Small = Annotated[int, msgspec.Meta(ge=0, le=1 << 24)]
_LINE = re.compile(rb"[^\n]*\n?")
_START, _END, _NUMBER = range(3)
_JSON_ERRORS = (msgspec.DecodeError, UnicodeError, RecursionError)


class _EpochRow(msgspec.Struct, omit_defaults=True):
    tokens_original: list[str]
    tokens_masked: list[str]
    segment_ids: list[_Small]
    masked_lm_positions: list[_Small]
    masked_lm_labels: list[str]
    is_random_next: bool | None = None

    def __post_init__(self) -> None:
        tokens = len(self.tokens_original), len(self.tokens_masked), len(self.segment_ids)
        if len(set(tokens)) > 1:
            raise ValueError("it has {} original tokens, {} masked tokens and {} segment ids".format(*tokens))
        if len(self.masked_lm_positions) != len(self.masked_lm_labels):
            raise ValueError(
                f"it has {len(self.masked_lm_positions)} positions and {len(self.masked_lm_labels)} labels"
            )


class _Metrics(msgspec.Struct):
    num_training_examples: int
    max_seq_len: Annotated[int, msgspec.Meta(ge=1, le=1 << 20)]


_decode_row = msgspec.json.Decoder(_EpochRow).decode


def metrics_of(path: Path) -> Path:
    name = path.stem if path.suffix.lower() in COMPRESSED_SUFFIXES else path.name
    return path.with_name(f"{Path(name).stem}_metrics.json")


class JsonlRecords(Records):
    format = "jsonl"
    unit = "line"

    def _open(self) -> list[int]:
        options = self._options
        if options.tokenizer is None:
            raise OptionError(f"{self._name}: holds token strings. Give their tokenizer (tokenizer=, or --tokenizer).")
        self._piece_ids = options.tokenizer.piece_ids
        self._data = [content(path, text=True) for path in self.paths]
        files = zip(self.paths, self._data, strict=True)
        tables = [derived(path, "lines", partial(_scan, path, data)).view(np.int64) for path, data in files]
        self._lines = [table[:-3].reshape(-1, 3) for table in tables]
        counts = [len(lines) for lines in self._lines]
        longest, targets, pairs = np.max([table[-3:] for table in tables], axis=0).tolist()
        stated = max(_stated_length(path, count) for path, count in zip(self.paths, counts, strict=True))
        # Rows are stored without padding, so any width that holds them will do.
        seq_len = max(longest, options.seq_len or stated, 1)
        targets = max(targets, options.max_predictions or (options.exported.max_predictions if options.exported else 0))
        self.shape = options.shape(seq_len, targets, bool(pairs))
        self._load_sums()
        for metrics in map(metrics_of, self.paths):
            if metrics in options.checked and metrics.is_file():
                options.checked[metrics].check_whole()
        return counts

    def _examples(self, files: np.ndarray, places: np.ndarray) -> Examples:
        values, out = bert_features.zeros(self.shape, len(files))
        originals = np.full_like(out["input_ids"], self.shape.pad_id)
        for index, (file, place) in enumerate(zip(files.tolist(), places.tolist(), strict=True)):
            try:
                row = _decode_row(self._line(file, place))
                length, targets = len(row.tokens_masked), len(row.masked_lm_positions)
                out["input_ids"][index, :length] = self._piece_ids(row.tokens_masked)
                originals[index, :length] = self._piece_ids(row.tokens_original)
                out["masked_lm_ids"][index, :targets] = self._piece_ids(row.masked_lm_labels)
            except (*_JSON_ERRORS, ValueError, InputError) as error:
                raise RowFault(index, str(error)) from None
            out["input_mask"][index, :length], out["segment_ids"][index, :length] = 1, row.segment_ids
            out["masked_lm_positions"][index, :targets] = row.masked_lm_positions
            out["masked_lm_weights"][index, :targets] = 1
            out["next_sentence_labels"][index] = IGNORE if row.is_random_next is None else row.is_random_next
        examples = bert_features.to_examples(values, self.shape)
        refuse(examples.tokens != originals, "its labels and masked tokens don't add up to tokens_original")
        self._check_lines(files, places)
        return examples

    def _features(self, file: int, place: int) -> dict[str, Any]:
        self._check_lines(np.array([file]), np.array([place]))
        try:
            return msgspec.json.decode(self._line(file, place), type=dict)
        except _JSON_ERRORS as error:
            raise RowFault(0, str(error)) from None

    def _check_lines(self, files: np.ndarray, places: np.ndarray) -> None:
        lines = np.array([self._lines[file][place] for file, place in zip(files, places, strict=True)])
        self._check_bytes(files, lines[:, _START], lines[:, _END])

    def _line(self, file: int, place: int) -> memoryview:
        return self._data[file][self._lines[file][place, _START] : self._lines[file][place, _END]].data

    def _line_number(self, file: int, place: int) -> int:
        return int(self._lines[file][place, _NUMBER])


def _scan(path: Path, data: np.ndarray) -> Iterator[np.ndarray]:
    """Each row's start, end and line; and last, the most tokens, the most targets, and whether any row is a pair."""
    start = 3 if data[:3].tobytes() == codecs.BOM_UTF8 else 0
    lines, longest, targets, pairs = enumerate(_LINE.finditer(data.data, start), 1), 0, 0, False
    while some := list(islice(lines, 1 << 12)):
        found = [(*match.span(), number) for number, match in some if match[0].strip()]
        for start, end, number in found:
            try:
                row = _decode_row(data[start:end].data)
            except _JSON_ERRORS as error:
                raise DataError(f"{path}, line {number}: is not a row of an epoch file ({error}). {REMEDY}") from None
            longest, targets = max(longest, len(row.segment_ids)), max(targets, len(row.masked_lm_labels))
            pairs = pairs or row.is_random_next is not None or 1 in row.segment_ids
        yield np.array(found, np.int64)
    yield np.array([longest, targets, pairs], np.int64)


def _stated_length(path: Path, count: int) -> int:
    """`max_seq_len`, or 0 where there is no metrics file."""
    beside = metrics_of(path)
    if not beside.is_file():
        return 0
    try:
        metrics = msgspec.json.decode(decoded_head(beside, text=True), type=_Metrics)
    except _JSON_ERRORS as error:
        raise DataError(f"{beside}: is not a metrics file ({error}). Correct or delete it.") from None
    if metrics.num_training_examples != count:
        raise DataError(
            f"{path}: has {count:,} rows, but {beside.name} says {metrics.num_training_examples:,}. "
            "Copy both again; or, if it was cut on purpose, delete the metrics file."
        )
    return metrics.max_seq_len


class JsonlWriter(Writer[bytes]):
    format = "jsonl"
    file_name = "epoch_{}.json"

    def check(self) -> None:
        super().check()
        if self.tokenizer is None:
            raise OptionError("the jsonl format holds token strings. Give ml.open the records' tokenizer.")
        pieces = self.tokenizer.pieces(range(self.tokenizer.vocab_size))
        self._pieces, spelled = np.array(pieces, object), [id for id, piece in enumerate(pieces) if piece]
        self._unnamed = np.ones(len(pieces) + 1, bool)
        self._unnamed[spelled] = np.array(self.tokenizer.piece_ids(self._pieces[spelled])) != spelled

    def encode(self, examples: Examples) -> bytes:
        tokens, types, rows = examples.tokens, token_types(examples, np.int8), []
        real = np.arange(self.shape.seq_len) < examples.lengths[:, None]
        for ids in (tokens, examples.inputs):
            unnamed = real & self._unnamed.take(ids, mode="clip")
            refuse(unnamed, "it has an id with no token string of its own in the vocabulary. Use another format.")
        for row, (length, label) in enumerate(zip(examples.lengths, examples.pair_labels[:, 0].tolist(), strict=True)):
            places = np.flatnonzero(examples.labels[row] != IGNORE)
            original, masked = self._pieces[tokens[row, :length]], self._pieces[examples.inputs[row, :length]]
            lists = (values.tolist() for values in (original, masked, types[row, :length], places, original[places]))
            rows.append(_EpochRow(*lists, None if label == IGNORE else bool(label)))  # type: ignore[call-arg, arg-type]
        return msgspec.json.Encoder().encode_lines(rows)

    def write(self, path: Path, rows: int, batches: Iterator[bytes]) -> None:
        with open(path, "wb") as file:
            file.writelines(batches)
        metrics_of(path).write_bytes(msgspec.json.encode(_Metrics(rows, self.shape.seq_len)))
