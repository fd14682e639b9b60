"""Parquet and Arrow."""

from __future__ import annotations

from collections.abc import Iterable, Iterator, Sequence
from functools import partial
from typing import IO, TYPE_CHECKING

from maskloom.errors import InputError, import_extra
from maskloom.inputs.fields import Row, matching, missing_field, not_text, plain_id, plain_value
from maskloom.inputs.input_chunks import Gatherer, InputChunk
from maskloom.inputs.readers.input_format import InputFormat, OpenFile
from maskloom.inputs.reading import BadRecord, Reading, Value
from maskloom.inputs.ready_ids import MASK_FIELD, ids_of_field
from maskloom.storage.streams import random_access

if TYPE_CHECKING:
    import pyarrow as pa

_ROWS_AT_ONCE = 256


def _chunks(kind: str, file: OpenFile) -> Iterator[InputChunk]:
    arrow = import_extra("pyarrow", "pyarrow")
    with random_access(file.stream, file.seekable) as seekable:  # both formats keep their index at the end
        try:
            rows = enumerate(_rows(_batches(kind, file, seekable), file), 1)
            yield from Gatherer(file.name, file.reading, numbered=True).chunks(rows, _row, file.chunk_bytes)
        except arrow.ArrowException as error:
            raise InputError(f"{file.name}: is damaged, or not {kind} ({error}). Copy or write it again.") from error


def _batches(kind: str, file: OpenFile, seekable: IO[bytes]) -> Iterable[pa.RecordBatch]:
    if kind == "parquet":
        table = import_extra("pyarrow.parquet", "pyarrow").ParquetFile(
            seekable, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
        )
        wanted = sorted({path[0] for path in _paths(table.schema_arrow, file) if path})
        return table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False)
    ipc = import_extra("pyarrow", "pyarrow").ipc
    if not file.stream.head.startswith(b"ARROW1"):
        return ipc.open_stream(seekable)
    reader = ipc.open_file(seekable)
    return map(reader.get_batch, range(reader.num_record_batches))


def _paths(schema: pa.Schema, file: OpenFile) -> list[list[str]]:
    """The nested names that lead to the content, the id, the mask and each kept field. Empty where there is none."""
    reading = file.reading
    fields = (reading.text_field, reading.id_field, MASK_FIELD if reading.tokens_field else None, *reading.keep)
    paths = [_path(list(schema), field) if field else [] for field in fields]
    options = ("--tokens-field" if reading.tokens_field else "--text-field", "--id-field")
    for field, path, option in zip(fields, paths, options, strict=False):
        if field and not path:
            names = schema.names + [f"{outer.name}.{inner.name}" for outer in schema for inner in _children(outer)]
            raise InputError(f"{file.name}: {missing_field(field, names, option, 'this table').message}")
    return paths


def _children(column: pa.Field) -> list[pa.Field]:
    return list(column.type) if str(column.type).startswith("struct<") else []


def _path(columns: list[pa.Field], field: str) -> list[str]:
    names = [column.name for column in columns]
    found = matching(names, field)
    if len(found) == 1:
        return found
    outer, dot, inner = field.partition(".")
    found = matching(names, outer)
    rest = _path(_children(columns[names.index(found[0])]), inner) if dot and len(found) == 1 else []
    return found + rest if rest else []


def _column(batch: pa.RecordBatch, path: list[str]) -> pa.Array:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]  # unlike `field`, keeps the outer nulls
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column


def _rows(batches: Iterable[pa.RecordBatch], file: OpenFile) -> Iterator[Sequence[Value]]:
    """A value for each of `_paths`. Texts are left as bytes, so that one bad text spoils no other."""
    holds_ids = bool(file.reading.tokens_field)
    for batch in batches:
        batch.validate(full=holds_ids)
        columns = [_column(batch, path) if path else None for path in _paths(batch.schema, file)]
        for first in range(0, len(batch), _ROWS_AT_ONCE):
            content, *others = (None if column is None else column.slice(first, _ROWS_AT_ONCE) for column in columns)
            assert content is not None
            if not holds_ids and str(content.type) in ("string", "large_string", "string_view"):
                content = content.cast("large_binary")
            yield from zip(*(_values(part, len(content), holds_ids) for part in (content, *others)), strict=True)


def _values(part: pa.Array | None, count: int, holds_ids: bool) -> Sequence[Value]:
    if part is None:
        return [None] * count
    # Lists become NumPy arrays, which spares making an object of every id.
    return part.to_numpy(zero_copy_only=False) if holds_ids and "list<" in str(part.type) else part.to_pylist()


def _row(row: Sequence[Value], reading: Reading) -> Row:
    content, identity, mask, *kept = row
    if reading.tokens_field:
        content = ids_of_field(content, mask, reading)
    elif not isinstance(content, bytes):
        raise not_text(content, reading)
    else:
        try:
            content.decode()
        except UnicodeDecodeError:
            raise BadRecord("bad encoding", "this text is not valid UTF-8. Repair it.") from None
    return content, plain_id(identity), list(map(plain_value, reading.keep, kept)) if kept else []


_table = partial(InputFormat, is_text=False, has_tokens_field=True)
PARQUET = _table(title="Parquet", chunks=partial(_chunks, "parquet"), magic=(b"PAR1",), suffixes=(".parquet",))
ARROW = _table(
    title="Arrow",
    chunks=partial(_chunks, "arrow"),
    magic=(b"ARROW1\0\0", b"\xff\xff\xff\xff"),
    suffixes=(".arrow", ".feather"),
)
