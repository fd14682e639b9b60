"""`ml.scan`: what is still to be done, having it done, and storing the columns."""

import os
from collections.abc import Callable, Mapping
from contextlib import suppress
from functools import partial
from pathlib import Path
from typing import Any

import numpy as np

from maskloom.building.workers import Task, Workers
from maskloom.corpus import Corpus
from maskloom.corpus.added_columns import SCAN, adding_columns, remote_is_read_only, write_columns
from maskloom.corpus.columns import Column
from maskloom.corpus.sampling import sample_documents
from maskloom.corpus.stored import open_corpus
from maskloom.declared import check_keywords, parameters_of, show_options
from maskloom.errors import DataError, OptionError, log, warn
from maskloom.progress import progress_bar
from maskloom.scanning.cleaning import CLUSTER, COPY, OVERLAP
from maskloom.scanning.copies import BANDS, MEASURES, find_clusters
from maskloom.scanning.overlap import Against, read_against
from maskloom.scanning.scan_options import SIMILARITY, UNNAMED, ScanOptions
from maskloom.scanning.scan_tasks import ScanFolder, cut
from maskloom.scanning.token_runs import RunSizes, run_sizes
from maskloom.storage import cache
from maskloom.storage.files import checksum, remove, usable_cores

TASK_TOKENS = 1 << 24
_TOKENS_FOR_A_WORKER = 1 << 28
"""With fewer, a process would spend much of its time on starting."""
_WORK = ".scanning"
_ITEMS_NOTED = 5


def scan(corpus: Corpus | str | os.PathLike[str], **options: Any) -> Corpus:
    """Add the `scan.*` columns to a corpus folder, and open it. See docs/reference/scanning.md.

    `against` maps names to test data: anything that `ml.build` reads. Each gives a column `scan.overlap.NAME`.
    Calling it again resumes a killed scan, or does only what is new. No document is removed: select with `where`.
    """
    check_keywords("scan", options, ScanOptions)
    settings, folder = ScanOptions(**options), _folder_of(corpus)
    opened = open_corpus(folder)
    run = run_sizes(opened.tokenizer, sample_documents(opened))
    tests = {
        OVERLAP + name: read_against(name, given, settings.readings, opened.tokenizer, run)
        for name, given in settings.against.items()
    }
    similarity, new_tests = _still_to_do(opened, settings, tests)
    if OVERLAP + UNNAMED in new_tests.keys() & opened.columns and not isinstance(options["against"], Mapping):
        raise OptionError(
            f"{OVERLAP}{UNNAMED} is of other test data. Give this a name of its own, as in --against quiz=PATH. To "
            f"replace that column, name it {UNNAMED}."
        )
    if similarity or new_tests:
        with adding_columns(folder, _WORK):
            _scan(folder, opened.digest, settings, run, tests)
            for path in (folder / _WORK).glob("*/"):
                if path.is_dir():
                    remove(path)
    return open_corpus(folder, corpus.tokenizer if isinstance(corpus, Corpus) else None)


show_options(scan, parameters_of(ScanOptions))


def _folder_of(corpus: Corpus | str | os.PathLike[str]) -> Path:
    if isinstance(corpus, Corpus):
        return corpus.own_folder()
    if not isinstance(corpus, str | os.PathLike):
        raise OptionError(f"scan takes one corpus or its folder, not {corpus!r:.100}. Join several with ml.merge.")
    if "://" in os.fspath(corpus):
        raise remote_is_read_only()
    return Path(corpus).expanduser().absolute()


def _digest(test: Against) -> str:
    return checksum(test.runs.keys.tobytes() + ascii([item.place for item in test.items]).encode())


def _still_to_do(
    corpus: Corpus, settings: ScanOptions, tests: Mapping[str, Against]
) -> tuple[float | None, dict[str, Against]]:
    """The similarity at which copies are to be found, unless they have been, and the tests that are to be."""

    def noted(name: str, key: str, *others: str) -> object:
        with suppress(OptionError, DataError):  # it is missing, stale or damaged
            for each in (name, *others):
                corpus.read_column(each)
            return corpus.manifest["scanned"][name][key]
        return None

    similarity = settings.similarity or corpus.manifest.get("scanned", {}).get(COPY, {}).get("similarity", SIMILARITY)
    new = {name: test for name, test in tests.items() if noted(name, "digest") != _digest(test)}
    return None if noted(COPY, "similarity", CLUSTER, *MEASURES) == similarity else similarity, new


def _scan(folder: Path, digest: str, settings: ScanOptions, run: RunSizes, tests: Mapping[str, Against]) -> None:
    corpus = open_corpus(folder)  # another process may have scanned it while this one waited
    similarity, tests = _still_to_do(corpus, settings, tests)
    if not (similarity or tests):
        return
    key = cache.entry_name(
        (cache.SOURCE_DIGEST, corpus.digest, similarity, [*map(_digest, tests.values())], TASK_TOKENS)
    )
    work = ScanFolder(folder / _WORK / key, run, corpus.tokenizer.vocab_size, similarity, len(tests))
    work.folder.mkdir(exist_ok=True)
    if similarity:
        about = cache.SOURCE_DIGEST, corpus.tokenizer.digest
        chars = cache.cached("chars", about, lambda: corpus.tokenizer.char_counts().tobytes())
        work.write("chars", {"chars": np.frombuffer(chars, np.int32)})
    for number, test in enumerate(tests.values()):
        work.write(f"test-{number}", {**test.runs._asdict(), "owners": test.owners})
    parts, count = _do_tasks(corpus, work, settings), len(corpus)

    columns = {}
    notes: dict[str, dict[str, object]] = {}
    if similarity:
        with progress_bar("comparing", unit="documents", say=_say_if_large(corpus), enabled=settings.progress) as bar:
            clusters = find_clusters(corpus.shards, work.links(count), run, similarity, bar)
        columns[CLUSTER] = Column("number", clusters, [])
        columns[COPY] = Column("boolean", clusters != np.arange(count), [])
        for name, values in zip(MEASURES, work.gathered(parts, "values", np.empty((3, count))), strict=True):
            columns[name] = Column("number", values, [])
        notes[COPY] = {"similarity": similarity, "run": run.copy}
    for number, (name, test) in enumerate(tests.items()):
        columns[name] = Column("number", work.gathered(parts, f"shares-{number}", np.empty(count)), [])
        found, documents = np.concatenate([work.read(part, f"items-{number}")[0] for part in parts], axis=1)
        notes[name] = _notes_on(test, np.bincount(found, documents), run)
    stale = [name for name in corpus.added.names if name.startswith(SCAN) and name not in (*columns, *corpus.columns)]
    write_columns(folder, digest, columns, notes, stale)
    if stale:
        warn(f"{', '.join(stale)} held for other documents, and so went. To make it again, scan with --against.")


def _say_if_large(corpus: Corpus) -> Callable[[str], None] | None:
    return log.info if corpus.num_tokens > _TOKENS_FOR_A_WORKER else None


def _do_tasks(corpus: Corpus, work: ScanFolder, settings: ScanOptions) -> list[str]:
    """Returns the names of the parts, in order."""
    parts = {}
    for number, first, end in corpus.stored.ranges():
        for low, high in cut(corpus.shards[number], first, end, TASK_TOKENS):
            name = f"part-{number}-{low}"
            parts[name] = partial(work.scan_part, name, corpus.shards[number], low, high)
    bands = range(1 + BANDS if work.similarity else 0)
    links = {f"band-{band}": partial(work.link_band, band, list(parts), len(corpus)) for band in bands}
    if done := sum(map(work.has, parts)):
        log.info("resumed: %s of %s parts were already done", f"{done:,}", f"{len(parts):,}")
    count = settings.workers
    if settings.executor is None:
        count = min(count or min(usable_cores(), 1 + corpus.num_tokens // _TOKENS_FOR_A_WORKER), len(parts))
    with Workers(count, settings.executor) as workers:
        for title, calls in (("scanning", parts), ("sorting", links)):
            tasks = [Task(call, 0, 1) for name, call in calls.items() if not work.has(name)]
            with progress_bar(title, unit="parts", say=_say_if_large(corpus), enabled=settings.progress) as bar:
                workers.report_to(bar, len(tasks))
                workers.do(iter(tasks))
    return list(parts)


def _notes_on(test: Against, documents: np.ndarray, run: RunSizes) -> dict[str, object]:
    """`documents` is how many each item was found in."""
    most = [number for number in np.argsort(-documents, kind="stable")[:_ITEMS_NOTED].tolist() if documents[number]]
    return {
        "digest": _digest(test),
        "run": run.long,
        "shortest": run.short,
        "items": len(test.items),
        "too_short": test.too_short,
        "unknown": test.unknown,
        "skipped": test.skipped,
        "most_found": [
            {"place": test.items[n].place, "starts": str(test.items[n].text)[:80], "documents": int(documents[n])}
            for n in most
        ],
    }
