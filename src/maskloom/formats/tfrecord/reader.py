"""BERT's pretraining records, plain or packed."""

from dataclasses import replace
from pathlib import Path
from typing import Any

import numpy as np

from maskloom.batch import Examples, RowShape
from maskloom.formats import bert_features
from maskloom.formats.compression import decoded, decoded_head
from maskloom.formats.gather import RowTables
from maskloom.formats.records import FileRecords, RowFault, record_error
from maskloom.formats.tfrecord import graphcore
from maskloom.formats.tfrecord.crc import ends_in_crc
from maskloom.formats.tfrecord.example import parse_example
from maskloom.formats.tfrecord.offsets import FOOTER, HEADER, find_offsets, index_of, starts_with_record
from maskloom.formats.tfrecord.parsing import FILE, BatchReader, Schema, Unreadable
from maskloom.storage.files import map_file

_OTHER_KIND = "Only BERT's pretraining records can be read, plain or as Graphcore packs them."


class TFRecords(FileRecords):
    format = "tfrecord"

    def _open(self) -> list[int]:
        self._data = [_content(path) for path in self.paths]
        self._offsets = [find_offsets(path, data) for path, data in zip(self.paths, self._data, strict=True)]
        counts = [len(offsets) - 1 for offsets in self._offsets]
        self.shape = self._one_shape({path: self._shape(file) for file, path in enumerate(self.paths) if counts[file]})
        self._widths = (graphcore if self.shape.packed else bert_features).widths(self.shape)
        files = zip(self._data, self._offsets, counts, strict=True)
        table = np.array([(data.ctypes.data, len(data), at.ctypes.data, count) for data, at, count in files], FILE)
        self._offset_tables = RowTables(self._offsets, np.dtype(np.int64))
        self._load_sums()
        # Sums do the CRCs' job, and also catch a sound record that lies in another's place.
        needs_crcs = self._options.check_crc and len(self._sums) < len(self.paths)
        self._reader = BatchReader(table, Schema.of(self._widths), needs_crcs)
        return counts

    def _shape(self, file: int) -> RowShape:
        try:
            features = self._features(file, 0)
            packed = "packed_input_ids" in features
            _check_names(features, (graphcore if packed else bert_features).widths(RowShape(seq_len=0)))
            seq_len, targets = (len(features["packed_" * packed + name]) for name in ("input_ids", "masked_lm_ids"))
            shape = self._options.shape(seq_len, targets, pairs=True)
            if packed:
                sequences = len(features["packed_next_sentence_labels"])
                shape = replace(shape, packed=True, max_per_row=sequences)
            if not seq_len or not shape.max_per_row:
                raise RowFault(0, "it has room for no tokens")
            _check_values(features, (graphcore if packed else bert_features).widths(shape))
        except RowFault as fault:
            raise record_error(f"{self.paths[file]}, record 1", fault.problem) from None
        return shape

    def _examples(self, files: np.ndarray, places: np.ndarray) -> Examples:
        examples = self._parse(files, places)
        if self._sums:
            self._check_bytes(files, *(self._offset_tables.gather(files, at) for at in (places, places + 1)))
        return examples

    def _parse(self, files: np.ndarray, places: np.ndarray) -> Examples:
        try:
            if not self.shape.packed:
                return self._reader.examples(files, places, self.shape)
            columns = bert_features.split(self._reader.values(files, places), self._widths)
            return graphcore.to_examples(graphcore.Packs(*columns), self.shape)
        except Unreadable as error:
            row = error.args[0]
            raise RowFault(row, self._explain(int(files[row]), int(places[row]))) from None

    def _explain(self, file: int, place: int) -> str:
        try:
            features = self._features(file, place)
            _check_names(features, self._widths)
            _check_values(features, self._widths)
        except RowFault as fault:
            return fault.problem
        return "it gives a feature twice, with values of different kinds or numbers"

    def _features(self, file: int, place: int) -> dict[str, Any]:
        data, (start, end) = self._data[file], self._offsets[file][place : place + 2].tolist()
        header = data[start : start + HEADER].tobytes()
        whole = starts_with_record(header)
        if not 0 <= start < end <= len(data) or int.from_bytes(header[:8], "little") != end - start - HEADER - FOOTER:
            index = index_of(self.paths[file])
            source = f"{index.name} says. Delete that file" if index else "was cached. Run `maskloom verify` on it"
            if index or whole:
                raise RowFault(0, f"it is not where, or as long as, {source}; if that does not help, copy it again.")
            raise RowFault(0, "its length does not match its CRC")
        body = data[start + HEADER : end].tobytes()
        if self._options.check_crc and not (whole and ends_in_crc(body)):
            raise RowFault(0, f"its {'data' if whole else 'length'} does not match its CRC")
        try:
            return parse_example(body[:-FOOTER])
        except ValueError:
            raise RowFault(0, f"it is not a tf.train.Example, so it has no features. {_OTHER_KIND}") from None


def _content(path: Path) -> np.ndarray:
    data = map_file(path)
    # Tested first, because a record's length can spell the signature of gzip or zlib.
    if starts_with_record(data[:HEADER].tobytes()) or decoded_head(path)[:HEADER] == data[:HEADER].tobytes():
        return data
    return decoded(path)


def _check_names(features: dict[str, Any], widths: dict[str, int]) -> None:
    if missing := [name for name in widths if name not in features]:
        found = ", ".join(repr(name[:60]) for name in sorted(features)[:40]) or "none"
        raise RowFault(0, f"it lacks {', '.join(missing)}; its features are {found}. {_OTHER_KIND}")


def _check_values(features: dict[str, Any], widths: dict[str, int]) -> None:
    for name, width in widths.items():
        values = features[name]
        if isinstance(values, list):
            raise RowFault(0, f"its {name} holds bytes, not numbers. {_OTHER_KIND}")
        if len(values) != width:
            raise RowFault(0, f"its {name} has {len(values)} values, not {width}. Records must be padded alike.")
        with np.errstate(invalid="ignore"):
            wrong = values[values.astype(np.int32) != values]
        if len(wrong):
            raise RowFault(0, f"its {name} holds {wrong[0]}, which is not a whole number below 2^31")
