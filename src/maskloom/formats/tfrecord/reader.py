"""BERT's pretraining records, plain or packed."""

from dataclasses import replace
from pathlib import Path

import numpy as np

from maskloom.batch import Examples, RowShape
from maskloom.formats import bert_features
from maskloom.formats.compression import content
from maskloom.formats.gather import RowTables
from maskloom.formats.records import Records, RowFault, record_error
from maskloom.formats.tfrecord import graphcore
from maskloom.formats.tfrecord.crc import ends_in_crc
from maskloom.formats.tfrecord.example import Features, parse_example
from maskloom.formats.tfrecord.offsets import FOOTER, HEADER, find_offsets, index_of, starts_with_record
from maskloom.formats.tfrecord.parsing import UNREADABLE, Schema, Work, read_records
from maskloom.storage.files import map_file

_OTHER_KIND = "Only BERT's pretraining records can be read, plain or as Graphcore packs them."


class TFRecords(Records):
    format = "tfrecord"

    def _open(self) -> list[int]:
        self._data = [_content(path) for path in self.paths]
        self._offsets = [find_offsets(path, data) for path, data in zip(self.paths, self._data, strict=True)]
        counts = [len(offsets) - 1 for offsets in self._offsets]
        self.shape = self._one_shape({path: self._shape(file) for file, path in enumerate(self.paths) if counts[file]})
        self._widths = (graphcore if self.shape.packed else bert_features).widths(self.shape)
        self._schema, self._sizes = Schema.of(self._widths), np.array([len(data) for data in self._data])
        self._offset_tables = RowTables(self._offsets, np.dtype(np.int64))
        self._load_sums()
        # Sums do the CRCs' job, and also catch a sound record that lies in another's place.
        self._needs_crcs = self._options.check_crc and len(self._sums) < len(self.paths)
        return counts

    def _shape(self, file: int) -> RowShape:
        try:
            features = self._features(file, 0)
            packed = "packed_input_ids" in features
            kind, prefix = (graphcore, "packed_") if packed else (bert_features, "")
            seq_len, targets = (len(features.get(prefix + name, ())) for name in ("input_ids", "masked_lm_ids"))
            shape = self._options.shape(seq_len, targets, pairs=True)
            if packed:
                sequences = len(features.get("packed_next_sentence_labels", ()))
                shape = replace(shape, packed=True, max_per_row=sequences)
            _check_features(features, kind.widths(shape))
            if not seq_len or not shape.max_per_row:
                raise RowFault(0, "it has room for no tokens")
        except RowFault as fault:
            raise record_error(f"{self.paths[file]}, record 1", fault.problem) from None
        return shape

    def _examples(self, files: np.ndarray, places: np.ndarray) -> Examples:
        starts, ends = (self._offset_tables.gather(files, at) for at in (places, places + 1))
        inside, width = (starts >= 0) & (starts <= ends) & (ends <= self._sizes[files]), self._schema.starts[-1]
        extents = np.stack([self._addresses[files] + starts, np.where(inside, ends - starts, 0)], axis=1)
        work = Work(extents, np.empty(width, np.int32), self._needs_crcs)
        out = None if self.shape.packed else bert_features.Out.of(self.shape, len(files))
        values = np.empty((len(files) if out is None else 1, width), np.int32)
        row, fault = read_records(work, self._schema, values, out)
        if fault == UNREADABLE:
            try:
                _check_features(self._features(int(files[row]), int(places[row])), self._widths)
            except RowFault as explained:
                raise RowFault(row, explained.problem) from None
            raise RowFault(row, "it gives a feature twice, with values of different kinds or numbers")
        if out is None:
            examples = graphcore.to_examples(bert_features.split(values, self._widths), self.shape)
        else:
            examples = out.examples(self.shape, row, fault)
        self._check_bytes(files, starts, ends)
        return examples

    def _features(self, file: int, place: int) -> Features:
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
    return data if starts_with_record(data[:HEADER].tobytes()) else content(path)


def _check_features(features: Features, widths: dict[str, int]) -> None:
    if missing := [name for name in widths if name not in features]:
        found = ", ".join(repr(name[:60]) for name in sorted(features)[:40]) or "none"
        raise RowFault(0, f"it lacks {', '.join(missing)}; its features are {found}. {_OTHER_KIND}")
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
