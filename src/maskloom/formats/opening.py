"""`ml.open`. A format's module is imported only when its files are met."""

import os
from collections.abc import Iterable, Mapping
from contextlib import suppress
from dataclasses import replace
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from maskloom.batch import RowShape
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import check_file
from maskloom.corpus.stored import is_corpus, open_corpus, open_remote
from maskloom.errors import DataError, OptionError, check_choice, check_flag, check_int
from maskloom.formats.exported import TOKENIZER, ExportedFile, ExportManifest, read_export
from maskloom.formats.records import RecordOptions, Records
from maskloom.storage.files import checksum
from maskloom.storage.parallel import MOST_THREADS, in_parallel
from maskloom.storage.remote.remote_folder import RemoteFolder
from maskloom.tokenizer.foreign_framing import foreign_framing
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

_READERS = {
    "tfrecord": "maskloom.formats.tfrecord.reader:TFRecords",
    "hdf5": "maskloom.formats.hdf5:HDF5Records",
    "jsonl": "maskloom.formats.jsonl:JsonlRecords",
    "raw": "maskloom.formats.raw:RawRecords",
}
FORMATS = ("corpus", "megatron", *_READERS)
_FRAMES_CHECKED = 64

Paths = str | os.PathLike[str] | Iterable[str | os.PathLike[str]]
Exports = dict[Path, ExportManifest]
"""For each file that an export wrote, that export's manifest."""


def open(
    path: Paths,
    tokenizer: Any = None,
    format: str | None = None,
    *,
    seq_len: int | None = None,
    max_predictions: int | None = None,
    masked: bool | None = None,
    check_crc: bool = True,
    storage_options: Mapping[str, Any] | None = None,
    cache_limit: int | str | None = None,
) -> Corpus | Records:
    """The data at a path, a glob or a list of them: a Corpus for corpus folders and Megatron files, else Records.

    `format` is told by content. Megatron files and epoch JSON Lines need their `tokenizer`, and so does masking records
    anew. Raw shards need `seq_len`, and `masked`: whether rows hold input, target and mask, or tokens alone. Other
    records must have any `seq_len` and `max_predictions` that are given. What `ml.export` wrote needs no arguments,
    and is checked as it is read. `check_crc=False` skips that, and TFRecord's CRCs.

    A corpus may also lie at a URL. It is read through a disk cache of at most `cache_limit` ("20GB"), and
    `storage_options` go to its fsspec file system. Both do nothing for a path.
    """
    if format is not None:
        check_choice("format", format, FORMATS)
    check_flag("check_crc", check_crc)
    check_flag("masked", False if masked is None else masked)
    options = RecordOptions(
        tokenizer=None if tokenizer is None else Tokenizer(tokenizer),
        seq_len=None if seq_len is None else check_int("seq_len", seq_len, 1, 1 << 24),
        max_predictions=None if max_predictions is None else check_int("max_predictions", max_predictions, 1, 1 << 24),
        masked=masked,
        check_crc=check_crc,
    )
    if urls := urls_in(path):
        folders = [RemoteFolder(url, storage_options, cache_limit) for url in urls]
        if format not in (None, "corpus"):
            raise OptionError(f"{folders[0].name}: {format} files must be on a mounted file system. Copy them there.")
        _refuse_record_options(options, folders[0].name)
        return _joined(in_parallel(lambda folder: open_remote(folder, options.tokenizer), folders, MOST_THREADS))
    try:
        return _open_files(path, format, options)
    except (DataError, OptionError) as error:
        if format is not None or seq_len is not None:
            raise
        from maskloom.formats.build_advice import with_build_advice

        raise with_build_advice(error, path, tokenizer) from error.__cause__


def urls_in(path: Paths) -> list[str]:
    named = list(dict.fromkeys(map(str, path))) if isinstance(path, list | tuple) else [path]
    urls = [name for name in named if isinstance(name, str) and "://" in name]
    if urls and len(urls) < len(named):
        raise OptionError("URLs and paths can't be opened as one corpus. Open them apart, and put them in an ml.Mix.")
    return urls


def _open_files(path: Paths, format: str | None, options: RecordOptions) -> Corpus | Records:
    if isinstance(path, str | os.PathLike) and format in (None, "corpus") and os.fspath(path) and is_corpus(path):
        found = {Path(path): "corpus"}
    else:
        from maskloom.formats.finding import find_data

        found = find_data(path, format)
    kinds = {kind: file for file, kind in reversed(found.items())}
    if len(kinds) > 1 and kinds.keys() != {"corpus", "megatron"}:
        examples = " and ".join(f"{kind} ({file})" for kind, file in kinds.items())
        raise DataError(f"these files are of several formats: {examples}. Name those of one, or give `format`.")
    if format not in (None, *kinds):
        raise OptionError(f"format={format!r}, but {next(iter(found))} is {next(iter(kinds))}. Leave format out.")
    exports = find_exports([file for file, kind in found.items() if kind != "corpus"])
    for file, manifest in exports.items():
        if format not in (None, manifest["format"]):
            raise OptionError(f"{file}: was exported as {manifest['format']}, not {format}. Leave format out.")
    checked = _checked_files(exports) if options.check_crc else {}
    options = replace(options, tokenizer=_choose_tokenizer(options.tokenizer, exports), checked=checked)
    data: Corpus | Records
    if kinds.keys() <= _READERS.keys():
        data = _open_records(found, options, exports)
    else:
        _refuse_record_options(options, next(iter(found)))
        data = _joined([_open_corpus(file, kind, options) for file, kind in found.items()])
    for file, manifest in exports.items():  # last, because a reader's own error names the record
        ExportedFile(file, **manifest["files"][file.name]).check_size(file.stat().st_size)
    return data


def _checked_files(exports: Exports) -> dict[Path, ExportedFile]:
    """All files of these exports. TFRecords with no sums are left to their CRCs, which spares reading them whole."""
    return {
        folder / name: ExportedFile(folder / name, **entry)
        for folder, manifest in {file.parent: manifest for file, manifest in exports.items()}.items()
        for name, entry in manifest["files"].items()
        if manifest["format"] != "tfrecord" or "first_sum" in entry
    }


def find_exports(files: list[Path]) -> Exports:
    manifests = {folder: read_export(folder) for folder in {file.parent for file in files}}
    found = {file: manifests[file.parent] for file in files}
    return {file: manifest for file, manifest in found.items() if manifest and file.name in manifest["files"]}


def _choose_tokenizer(given: Tokenizer | None, exports: Exports) -> Tokenizer | None:
    chosen = given
    for folder, manifest in {file.parent: manifest for file, manifest in exports.items()}.items():
        if manifest["tokenizer"] and (folder / TOKENIZER).exists():
            check_file(folder / TOKENIZER, manifest["files"][TOKENIZER]["checksum"])
            own = Tokenizer.restore(folder / TOKENIZER, manifest["tokenizer"])
            chosen = chosen or own
            if not same_vocabulary(own, chosen):
                raise OptionError(f"{folder}: was exported with another vocabulary than that of {chosen.name}.")
    return chosen


def _open_records(found: dict[Path, str], options: RecordOptions, exports: Exports) -> Records:
    first, kind = next(iter(found.items()))
    if options.masked is not None and kind != "raw":
        raise OptionError(f"masked applies to raw shards, and {first} is {kind}. Leave it out.")
    if len(exports) == len(found):
        shape, notes = exports[first]["shape"], exports[first]["notes"]
        for file, manifest in exports.items():
            if (manifest["shape"], manifest["notes"]) != (shape, notes):
                own, other = shape | notes, manifest["shape"] | manifest["notes"]
                name = next(name for name in own if own[name] != other.get(name))
                raise DataError(f"{file}: has {name}={other.get(name)}, but {first} has {own[name]}. Open them apart.")
        if options.masked not in (None, notes.get("masked")):
            raise OptionError(f"{first}: was exported with masked={notes['masked']}. Leave masked out.")
        options = replace(options, exported=RowShape(**shape), **notes)
    records: Records = resolve_name(_READERS[kind])(list(found), options)
    if records.tokenizer and len(exports) < len(found):
        _check_framing(first, records, records.tokenizer)
    return records


def _check_framing(path: Path, data: Corpus | Records, tokenizer: Tokenizer) -> None:
    numbers, texts = np.arange(min(len(data), _FRAMES_CHECKED)), []
    with suppress(DataError):  # damage is reported when its row is asked for
        if isinstance(data, Corpus):
            texts = [data[number] for number in numbers.tolist()]
        else:
            rows = data.read(numbers)
            texts = [tokens[:length] for tokens, length in zip(rows.tokens, rows.lengths, strict=True)]
    ends = np.cumsum([len(text) for text in texts])
    if texts and (problem := foreign_framing(np.concatenate(texts), ends, tokenizer)):
        raise OptionError(f"{path}: {problem}")


def _refuse_record_options(options: RecordOptions, corpus: object) -> None:
    for name in ("seq_len", "max_predictions", "masked"):
        if getattr(options, name) is not None:
            raise OptionError(f"{name} describes records, and {corpus} holds documents. Leave it out here.")


def _joined(corpora: list[Corpus]) -> Corpus:
    first = corpora[0]
    if len(corpora) == 1:
        return first
    for corpus in corpora:
        if corpus.tokenizer != first.tokenizer:
            raise OptionError(f"{corpus.location} and {first.location} have different tokenizers. Open them apart.")
    digest = checksum(" ".join(corpus.digest for corpus in corpora).encode())
    return Corpus([shard for corpus in corpora for shard in corpus.shards], first.tokenizer, digest=digest)


def _open_corpus(path: Path, kind: str, options: RecordOptions) -> Corpus:
    tokenizer = options.tokenizer
    if kind == "corpus":
        return open_corpus(path, tokenizer)
    if tokenizer is None:
        raise OptionError(f"{path}: Megatron files store no tokenizer. Give theirs (tokenizer=, or --tokenizer).")
    from maskloom.formats.megatron import MegatronShard

    shard = MegatronShard(path, tokenizer.vocab_size, options.checked)
    corpus = Corpus([shard], tokenizer, digest=checksum(f"{shard.digest}{tokenizer.digest}".encode()), path=path)
    _check_framing(path, corpus, tokenizer)
    return corpus
