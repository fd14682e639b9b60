"""`ml.merge`."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import Any

from maskloom.building.builder import check_fit
from maskloom.building.folder import commit, existing_manifest, holding, output_folder, sweep_after_crash, writing
from maskloom.building.shard_writer import Entry, make_manifest, place_shard, shard_name
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import SHARDS, WORK
from maskloom.corpus.stored import check_file, open_corpus
from maskloom.errors import DataError, OptionError, check_flag
from maskloom.storage.files import remove

Given = Corpus | str | os.PathLike[str]


def merge(corpora: Iterable[Given], output: str | os.PathLike[str], *, overwrite: bool = False) -> Corpus:
    """A corpus of the documents of `corpora`, in order. Nothing is tokenized again.

    Shards are checked against their checksums, then hard-linked, or copied where that is not possible.
    """
    check_flag("overwrite", overwrite)
    opened = [_open(given) for given in ([corpora] if isinstance(corpora, Corpus | str | os.PathLike) else corpora)]
    if not opened:
        raise OptionError("there is nothing to merge. Give the folders of some corpora.")
    folder, tokenizer = output_folder(output), opened[0][1].tokenizer
    builds = [build for _, corpus in opened for build in corpus.manifest["builds"]]
    for path, corpus in opened:
        if path.resolve() == folder.resolve():
            raise OptionError(f"{output}: is one of the corpora to merge. Choose a new folder.")
        check_fit(path, corpus.manifest, tokenizer.digest, builds[0]["settings"]["split"] if builds else None)
    sources = [(path / SHARDS / entry["name"], entry) for path, corpus in opened for entry in corpus.manifest["shards"]]
    shards = [{**entry, "name": shard_name(number, entry["files"])} for number, (_, entry) in enumerate(sources)]
    files = {name: (path, sum_) for path, corpus in opened[::-1] for name, sum_ in corpus.manifest["files"].items()}
    manifest = make_manifest(tokenizer, shards, {name: files[name][1] for name in sorted(files)}, builds)

    sweep_after_crash(folder)
    with holding(folder), writing(folder):
        if not overwrite and (existing := existing_manifest(folder, False)):
            if existing["shards"] != shards:
                raise DataError(f"{output}: already holds another corpus. Use --overwrite, or choose another folder.")
            return open_corpus(folder)
        for name, (path, expected) in files.items():
            check_file(path / name, expected)
        for (source, _), entry in zip(sources, shards, strict=True):
            _adopt_shard(source, entry, folder)
        commit(folder, manifest, {name: (path / name).read_bytes() for name, (path, _) in files.items()})
    return open_corpus(folder)


def _open(given: Any) -> tuple[Path, Corpus]:
    if isinstance(given, Corpus):
        if given.path is None or given.manifest.get("digest") != given.digest:
            raise OptionError(f"{given!r} is not a whole corpus folder, so it can't be merged. Give what was built.")
        given = given.path
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"{given!r} is neither a corpus nor the path of one.")
    path = Path(given if os.path.lexists(given) else os.path.expanduser(given))
    return path, open_corpus(path)


def _adopt_shard(source: Path, entry: Entry, folder: Path) -> None:
    temporary = folder / WORK / "shard"
    remove(temporary)
    temporary.mkdir()
    for name, expected in entry["files"].items():
        check_file(source / name, expected)
        try:
            os.link(source / name, temporary / name)
        except OSError:
            shutil.copyfile(source / name, temporary / name)
    place_shard(temporary, folder / SHARDS / entry["name"])
