"""Changing corpora without tokenizing: `ml.merge`, and adding range checksums to a corpus that has none."""

import os
import shutil
from collections.abc import Iterable
from pathlib import Path
from typing import cast

from maskloom.building.builder import check_fit
from maskloom.building.corpus_folder import commit, existing_manifest, holding, output_folder, writing
from maskloom.building.kept_fields import check_columns, kinds_in
from maskloom.building.shard_writer import Entry, make_manifest, shard_name, with_tables
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import SHARDS, WORK
from maskloom.corpus.stored import checked_file, open_corpus
from maskloom.corpus.stored_shard import StoredShard
from maskloom.errors import DataError, OptionError, check_flag
from maskloom.storage.files import checksum
from maskloom.storage.folders import move_files, staging
from maskloom.storage.walking import expand_home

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
    kinds = kinds_in(opened[0][1].manifest)
    for path, corpus in opened:
        if path.resolve() == folder.resolve():
            raise OptionError(f"{output}: is one of the corpora to merge. Choose a new folder.")
        check_fit(path, corpus.manifest, tokenizer.digest, builds[0]["settings"] if builds else {})
        kinds = check_columns(path, corpus.manifest, kinds)
    shards = [cast(StoredShard, shard) for _, corpus in opened for shard in corpus.shards]
    names = [shard_name(number, shard.entry["files"]) for number, shard in enumerate(shards)]
    owners = {name: (path, corpus.manifest) for path, corpus in opened[::-1] for name in corpus.manifest["files"]}

    with holding(folder), writing(folder):
        existing = None if overwrite else existing_manifest(folder, False)
        if existing:
            if [entry["name"] for entry in existing["shards"]] != names:
                raise DataError(f"{output}: already holds another corpus. Use --overwrite, or choose another folder.")
            return open_corpus(folder)
        files = {name: checked_file(*owners[name], name).read_bytes() for name in sorted(owners)}
        entries = [_adopt_shard(shard, name, folder) for shard, name in zip(shards, names, strict=True)]
        checksums = {name: checksum(data) for name, data in files.items()}
        commit(folder, make_manifest(tokenizer, entries, checksums, builds), files)
    return open_corpus(folder)


def _open(given: Given) -> tuple[Path, Corpus]:
    if isinstance(given, Corpus):
        if given.path is None or given.manifest.get("digest") != given.digest:
            raise OptionError(f"{given!r} is not a whole corpus folder, so it can't be merged. Give what was built.")
        given = given.path
    if not isinstance(given, str | os.PathLike):
        raise OptionError(f"{given!r} is neither a corpus nor the path of one.")
    path = Path(expand_home(os.fspath(given)))
    return path, open_corpus(path)


def _adopt_shard(shard: StoredShard, name: str, folder: Path) -> Entry:
    shard.check_files(shard.entry["files"])
    with staging(folder / WORK / "shard") as temporary:
        for file in shard.entry["files"]:
            try:
                os.link(Path(shard.name, file), temporary / file)
            except OSError:
                shutil.copyfile(Path(shard.name, file), temporary / file)
        entry = shard.entry if shard.has_checksums else with_tables(temporary, shard.entry, shard.token_dtype)
        move_files(temporary, folder / SHARDS / name, entry["files"])
    return {**entry, "name": name}


def add_checksums(path: Path) -> int:
    """Give range checksums to the shards that lack them or have damaged ones. Returns how many shards that was.

    A shard is first checked whole, so damage is never sealed in. The digest stays, and so saved states still load.
    """
    open_corpus(path)  # before the lock makes a work folder in what may be no corpus
    with holding(path), writing(path), staging(path / WORK / "shard") as temporary:
        corpus, entries, added = open_corpus(path), [], 0
        for shard in cast(list[StoredShard], corpus.shards):
            entry = shard.entry
            if not _has_sound_tables(shard):
                shard.check_files(shard.data_files)
                entry = with_tables(Path(shard.name), entry, shard.token_dtype, to=temporary)
                move_files(temporary, Path(shard.name), os.listdir(temporary))
                added += 1
            entries.append(entry)
        if added:
            commit(path, {**corpus.manifest, "shards": entries}, {})
    return added


def _has_sound_tables(shard: StoredShard) -> bool:
    try:
        shard.check_files(shard.entry["files"].keys() - shard.data_files)
    except DataError:
        return False
    return shard.has_checksums
