"""Parquet and Arrow."""

from collections.abc import Iterable, Iterator
from typing import IO, Any

from maskloom.errors import InputError, import_extra
from maskloom.inputs.fields import matching, missing_field, not_text, plain_id, plain_value
from maskloom.inputs.input_chunks import Excerpt, Packer, record_excerpts
from maskloom.inputs.reading import BadRecord, Reading
from maskloom.inputs.ready_ids import MASK_FIELD
from maskloom.storage.streams import Peeked, random_access

_ROWS_AT_ONCE = 256


def column_excerpts(
    stream: Peeked, seekable: IO[bytes] | None, file: str, kind: str, reading: Reading, size: int
) -> Iterator[Excerpt]:
    """Excerpts of a Parquet or Arrow file. `seekable`, if given, is a seekable file with the bytes of `stream`."""
    arrow = import_extra("pyarrow", "pyarrow")
    with random_access(stream, seekable) as seekable:  # both formats keep their index at the end
        try:
            if kind == "parquet":
                table = import_extra("pyarrow.parquet", "pyarrow").ParquetFile(
                    seekable, buffer_size=1 << 20, pre_buffer=False, page_checksum_verification=True
                )
                paths = _paths(table.schema_arrow, file, reading) + _kept_paths(table.schema_arrow, reading)
                paths += [_mask_path(table.schema_arrow, reading)]
                wanted = sorted({path[0] for path in paths if path})
                batches = table.iter_batches(_ROWS_AT_ONCE, columns=wanted, use_threads=False)
            elif stream.head.startswith(b"ARROW1"):
                reader = arrow.ipc.open_file(seekable)
                batches = map(reader.get_batch, range(reader.num_record_batches))
            else:
                batches = arrow.ipc.open_stream(seekable)
            if reading.tokens_field:
                yield from record_excerpts(_records_of_ids(batches, file, reading), file, reading, size)
            else:
                yield from _batch_excerpts(batches, file, reading, size)
        except arrow.ArrowException as error:
            raise InputError(f"{file}: is damaged, or not {kind} ({error}). Copy or write it again.") from error


def _paths(schema: Any, file: str, reading: Reading) -> list[list[str]]:
    """The path of nested names to the text column, then the path to the id column if there is one."""
    paths = []
    for field, option in (
        (reading.text_field, "--tokens-field" if reading.tokens_field else "--text-field"),
        (reading.id_field, "--id-field"),
    ):
        if field is None:
            continue
        if not (path := _path(list(schema), field)):
            nested = [f"{outer.name}.{inner.name}" for outer in schema for inner in _children(outer)]
            raise InputError(f"{file}: {missing_field(field, schema.names + nested, option, 'this table').message}")
        paths.append(path)
    return paths


def _kept_paths(schema: Any, reading: Reading) -> list[list[str]]:
    """The path to each kept field's column. It is empty for a field that this file lacks."""
    return [_path(list(schema), field) for field in reading.keep]


def _mask_path(schema: Any, reading: Reading) -> list[str]:
    return _path(list(schema), MASK_FIELD) if reading.tokens_field else []


def _children(column: Any) -> list[Any]:
    return list(column.type) if str(column.type).startswith("struct<") else []


def _path(columns: list[Any], field: str) -> list[str]:
    names = [column.name for column in columns]
    if len(found := matching(names, field)) == 1:
        return found
    outer, dot, inner = field.partition(".")
    found = matching(names, outer)
    rest = _path(_children(columns[names.index(found[0])]), inner) if dot and len(found) == 1 else []
    return found + rest if rest else []


def _values(batch: Any, path: list[str]) -> Any:
    column = batch.column(path[0])
    for name in path[1:]:
        column = column.flatten()[column.type.get_field_index(name)]  # unlike `field`, keeps the outer nulls
    return column.dictionary_decode() if hasattr(column, "dictionary_decode") else column


def _records_of_ids(batches: Iterable[Any], file: str, reading: Reading) -> Iterator[dict[str, Any]]:
    names = [*filter(None, (reading.text_field, reading.id_field)), *reading.keep, MASK_FIELD]
    for batch in batches:
        batch.validate(full=True)
        paths = [
            *_paths(batch.schema, file, reading),
            *_kept_paths(batch.schema, reading),
            _mask_path(batch.schema, reading),
        ]
        columns = {name: _values(batch, path) for name, path in zip(names, paths, strict=True) if path}
        for first in range(0, len(batch), _ROWS_AT_ONCE):
            parts = (_rows(column.slice(first, _ROWS_AT_ONCE)) for column in columns.values())
            yield from (dict(zip(columns, row, strict=True)) for row in zip(*parts, strict=True))


def _rows(column: Any) -> Any:
    """Lists become NumPy arrays, which spares making an object of every id."""
    return column.to_numpy(zero_copy_only=False) if "list<" in str(column.type) else column.to_pylist()


def _batch_excerpts(batches: Iterable[Any], file: str, reading: Reading, size: int) -> Iterator[Excerpt]:
    packer, number = Packer(file, reading, size, numbered=True), 0
    for batch in batches:
        batch.validate()
        columns = [_values(batch, path) for path in _paths(batch.schema, file, reading)]
        kept_columns = [_values(batch, path) if path else None for path in _kept_paths(batch.schema, reading)]
        for first in range(0, len(batch), _ROWS_AT_ONCE):
            texts, *ids = (column.slice(first, _ROWS_AT_ONCE) for column in columns)
            if str(texts.type) in ("string", "large_string", "string_view"):
                texts = texts.cast("large_binary")
            identities = ids[0].to_pylist() if ids else [None] * len(texts)
            others = [
                [None] * len(texts) if column is None else column.slice(first, _ROWS_AT_ONCE).to_pylist()
                for column in kept_columns
            ]
            for text, identity, *kept in zip(texts.to_pylist(), identities, *others, strict=True):
                number += 1
                try:
                    if not isinstance(text, bytes):
                        raise not_text(text, reading)
                    text.decode()
                    packer.add(number, text, plain_id(identity), list(map(plain_value, reading.keep, kept)))
                except BadRecord as bad:
                    packer.reject(number, bad)
                except UnicodeDecodeError:
                    packer.reject(number, BadRecord("bad encoding", "this text is not valid UTF-8. Repair it."))
                if packer.full:
                    yield packer.take()
    yield packer.take()
