"""`ml.export`: a loader's rows, or a corpus's documents, in other tools' formats."""

import os
from collections import Counter
from collections.abc import Callable, Iterator
from contextlib import closing
from dataclasses import asdict, dataclass, replace
from functools import partial
from pathlib import Path
from pkgutil import resolve_name
from typing import Any

import numpy as np

from maskloom.batch import EXTRAS, IGNORE
from maskloom.corpus.corpus import Corpus
from maskloom.errors import DataError, OptionError, check_choice, check_flag, check_int
from maskloom.formats.exported import TOKENIZER, commit_export, staging
from maskloom.formats.megatron import write_megatron
from maskloom.formats.records import RowFault, Writer
from maskloom.loader.batching import Prefetcher
from maskloom.loader.loader import Loader
from maskloom.storage.files import output_path, usable_cores
from maskloom.stream.mix import Data, parts_of
from maskloom.stream.readers import Selection
from maskloom.stream.row_maker import RowMaker
from maskloom.tokenizer import Tokenizer

_WRITERS = {
    "tfrecord": "maskloom.formats.tfrecord.writer:TFRecordWriter",
    "hdf5": "maskloom.formats.hdf5:HDF5Writer",
    "jsonl": "maskloom.formats.jsonl:JsonlWriter",
    "raw": "maskloom.formats.raw:RawWriter",
    "mds": "maskloom.formats.mds_writer:MDSWriter",
}
FILE_TOKENS = 1 << 26


@dataclass(frozen=True)
class Exported:
    """What an export wrote."""

    files: list[Path]
    """The files that hold the data, in order."""
    bytes: int
    counts: dict[str, int]
    """`rows`, `tokens` (with framing), `targets`, `dropped_tokens`; or `documents`, `sequences`, `tokens`."""


def export(
    loader: Loader | Data,
    output: str | os.PathLike[str],
    format: str = "tfrecord",
    *,
    epochs: int = 1,
    rows_per_file: int | None = None,
    num_rows: int | None = None,
    masked: bool = True,
    sentences: bool = True,
    append_eos: bool = False,
    threads: int | None = None,
    progress: Callable[[int, int], None] | None = None,
) -> Exported:
    """Write every row of `epochs` epochs in the loader's order, whatever its position, rank, batch size and layout.

    The bytes depend on the data and the recipe alone. `output` is a new or empty folder, or an earlier export, which is
    replaced once the new one is whole. A Mix has no epochs: `num_rows` says how many rows count as one. `masked=False`
    gives raw shards the tokens alone. Megatron files take a corpus's documents, not rows: a sequence for each sentence
    or, without `sentences`, for each document. MDS takes a loader's rows, or a corpus's documents.
    `progress(done, total)` is called now and then.
    """
    check_choice("format", format, [*_WRITERS, "megatron"])
    for name, flag in (("masked", masked), ("sentences", sentences), ("append_eos", append_eos)):
        check_flag(name, flag)
    epochs = check_int("epochs", epochs, 1, 1 << 20)
    threads = min(8, usable_cores()) if threads is None else check_int("threads", threads, 0, 1024)
    kind = "mds documents" if format == "mds" and isinstance(loader, Corpus) else format
    for name, given, formats in (
        ("epochs", epochs != 1, _WRITERS),
        ("num_rows", num_rows is not None, _WRITERS),
        ("rows_per_file", rows_per_file is not None, ("tfrecord", "hdf5", "raw", "mds")),
        ("masked", not masked, ("raw",)),
        ("sentences", not sentences, ("megatron",)),
        ("append_eos", append_eos, ("megatron", "mds documents")),
    ):
        if given and kind not in formats:
            raise OptionError(f"{name} applies to {', '.join(formats)}, and not to {kind}. Leave it out.")
    folder, data = output_path(output), loader.data if isinstance(loader, Loader) else loader
    report = progress or (lambda done, total: None)
    if kind in ("megatron", "mds documents"):
        if not isinstance(data, Corpus):
            raise OptionError(f"Megatron files hold one corpus's documents, which {data!r:.200} does not have.")
        if format == "mds":
            from maskloom.formats.mds_writer import write_mds_documents

            write = partial(write_mds_documents, data, append_eos, report)
        else:
            write = partial(write_megatron, data, sentences, append_eos, report)
        tokenizer: Tokenizer | None = data.tokenizer
    elif isinstance(loader, Loader) and loader.recipe.stages:
        raise OptionError("an export's rows are all of one shape and recipe, so it takes no stages. Leave them out.")
    elif isinstance(loader, Loader) and loader.shape.extras:
        raise OptionError(
            f"{type(loader.objective).__name__} has {EXTRAS[loader.shape.extras[0]]}, and the {format} format has no "
            'place for those. Train from the loader itself, or export the documents with format="megatron".'
        )
    elif isinstance(loader, Loader):
        writer = resolve_name(_WRITERS[format])(loader.shape, loader.tokenizer, masked)
        files = _plan_files(loader, writer, epochs, rows_per_file, num_rows)
        write, tokenizer = partial(_write_rows, loader, writer, files, threads, report), loader.tokenizer
    else:
        raise OptionError(f"the {format} format holds rows. Give an ml.Loader, not a {type(loader).__name__}.")
    _check_source(data, folder)
    with staging(folder) as work:
        facts = write(work)
        if tokenizer is not None:
            (work / TOKENIZER).write_bytes(tokenizer.json.encode())
        manifest = commit_export(folder, {"format": format, **facts, "tokenizer": tokenizer and tokenizer.describe()})
    size = sum(entry["bytes"] for entry in manifest["files"].values())
    return Exported([folder / name for name in facts["data"]], size, facts["counts"])


def _check_source(data: Data, folder: Path) -> None:
    """Refuse to overwrite the source, and verify it: the export's new checksums would hide any damage in it."""
    from maskloom.formats.verify import check_whole_files

    for part in parts_of(data).values():
        paths = [shard.name for shard in part.shards] if isinstance(part, Corpus) else getattr(part, "paths", [])
        if any(Path(path).resolve().parent == folder.resolve() for path in paths):
            raise OptionError(f"{folder}: holds the data being exported, which would be lost. Choose another folder.")
        check_whole_files(part)


def _plan_files(
    loader: Loader, writer: Writer, epochs: int, rows_per_file: int | None, num_rows: int | None
) -> dict[str, range]:
    """Each file's positions."""
    if (loader.num_rows is None) == (num_rows is None):
        raise OptionError("a Mix never ends, so it needs num_rows, the rows to write. Other data takes none.")
    per_epoch = loader.num_rows or check_int("num_rows", num_rows, 1)
    first, total = (loader.recipe.epoch or 0) * per_epoch, epochs * per_epoch
    if writer.format == "jsonl":
        step = per_epoch
    elif rows_per_file is None:  # of equal size, so that the last raw shard needs little filling
        step = -(-total // -(-total * loader.seq_len // FILE_TOKENS))
        step = min(step, writer.file_rows or step)
    else:
        step = check_int("rows_per_file", rows_per_file, 1)
    positions = range(first, first + total)
    return {writer.file_name.format(start // step): positions[start : start + step] for start in range(0, total, step)}


def _write_rows(
    loader: Loader,
    writer: Writer,
    files: dict[str, range],
    threads: int,
    progress: Callable[[int, int], None],
    work: Path,
) -> dict[str, Any]:
    loader.refuse_misfits()
    maker, step = loader.row_maker, writer.batch_rows
    counts, total = Counter(rows=0, tokens=0, targets=0), sum(map(len, files.values()))
    batches = (rows[start : start + step] for rows in files.values() for start in range(0, len(rows), step))
    jobs = (partial(_encode, maker, writer, maker.stream.select(np.arange(rows.start, rows.stop))) for rows in batches)
    results = Prefetcher(jobs, threads, 2 * threads)

    def encoded(rows: int) -> Iterator[Any]:
        for _ in range(0, rows, step):
            batch, own_counts = results.next()
            counts.update(own_counts)
            yield batch
            progress(counts["rows"], total)

    with closing(results):
        for name, rows in files.items():
            writer.write(work / name, len(rows), encoded(len(rows)))
    writer.finish(work)
    if loader.account is not None and loader.num_rows:
        counts["dropped_tokens"] = loader.account.dropped * total // loader.account.rows
    shape = loader.shape if writer.masked else replace(loader.shape, max_predictions=0, causal=False)
    stored = {name: value for name, value in asdict(shape).items() if name not in EXTRAS}
    return {"data": list(files), "counts": dict(counts), "shape": stored, "notes": writer.notes()}


def _encode(maker: RowMaker, writer: Writer, selection: Selection) -> tuple[Any, dict[str, int]]:
    examples = maker.make(selection, user_ids=writer.wants_user_ids)
    targets = int(np.count_nonzero(examples.labels != IGNORE)) if writer.masked else 0
    try:
        batch = writer.encode(examples)
    except RowFault as fault:
        raise DataError(f"{maker.reader.name_row(selection, fault.row)}: {fault.problem}") from None
    return batch, {"rows": len(examples), "tokens": int(examples.lengths.sum()), "targets": targets}
