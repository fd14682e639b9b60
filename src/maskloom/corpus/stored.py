"""A corpus in a folder or at a URL: opening it, which reads no shard, and verifying it, which reads every byte."""

import os
from collections.abc import Callable
from contextlib import suppress
from pathlib import Path
from typing import Any

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.manifest import MANIFEST, SHARDS, WORK, check_file, has_manifest, read_manifest, remote_manifest
from maskloom.corpus.remote_shard import RemoteShard
from maskloom.corpus.stored_shard import StoredShard
from maskloom.errors import DataError, OptionError
from maskloom.storage.files import file_checksum
from maskloom.storage.remote.remote_folder import RemoteFolder
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

Progress = Callable[[int, int], None]


def is_corpus(path: str | os.PathLike[str]) -> bool:
    """Whether this is a corpus folder: whole, damaged or half built."""
    return has_manifest(Path(path)) or os.path.isdir(Path(path, WORK))


def open_corpus(path: str | os.PathLike[str], tokenizer: Tokenizer | None = None) -> Corpus:
    """The corpus in a folder. A given tokenizer may set other roles, but must have the corpus's vocabulary."""
    folder = Path(path).absolute()
    manifest = read_manifest(folder)
    stored = Tokenizer.restore(checked_file(folder, manifest, "tokenizer.json"), manifest["tokenizer"])
    _ = stored.json  # read now, so that a later overwrite can't slip another tokenizer under this corpus
    chosen = _chosen_tokenizer(stored, tokenizer, str(path))
    prefix = f"{folder}/{SHARDS}/"
    shards = [StoredShard(prefix + entry["name"], entry, manifest["token_dtype"]) for entry in manifest["shards"]]
    return Corpus(shards, chosen, digest=manifest["digest"], path=folder, manifest=manifest)


def open_remote(folder: RemoteFolder, tokenizer: Tokenizer | None = None) -> Corpus:
    manifest = remote_manifest(folder)
    if manifest is None:
        raise DataError(
            f"{folder.name}: is not a corpus, as it has no {MANIFEST} of maskloom's. Check the URL, and that its "
            "upload has ended. Text and other tools' ids are read by `maskloom build`, and records must be on a "
            "mounted file system."
        )
    json = folder.whole("tokenizer.json", manifest["files"]["tokenizer.json"]).decode()
    stored = Tokenizer.restore(f"{folder.name}/tokenizer.json", manifest["tokenizer"], json)
    shards = [RemoteShard(folder, entry, manifest["token_dtype"]) for entry in manifest["shards"]]
    chosen = _chosen_tokenizer(stored, tokenizer, folder.name)
    return Corpus(shards, chosen, digest=manifest["digest"], manifest=manifest, url=folder.name)


def _chosen_tokenizer(stored: Tokenizer, given: Tokenizer | None, name: str) -> Tokenizer:
    if given is not None and not same_vocabulary(stored, given):
        own = "ml.open(url).tokenizer" if "://" in name else repr(name)
        raise OptionError(
            f"{name}: was built with another vocabulary than the given tokenizer's. Leave `tokenizer` out, "
            f"or give roles to the corpus's own: ml.Tokenizer({own}, mask=...)."
        )
    return stored if given is None else given


def checked_file(folder: Path, manifest: dict[str, Any], name: str) -> Path:
    """The path of a file that the manifest lists, checked. During a commit it may still be in the work folder."""
    for path in (folder / name, folder / WORK / name):
        with suppress(OSError):
            if file_checksum(path) == manifest["files"][name]:
                return path
    check_file(folder / name, manifest["files"][name])
    return folder / name


def verify_corpus(place: str | os.PathLike[str] | RemoteFolder, progress: Progress | None = None) -> dict[str, int]:
    """Check every file; the first fault is a DataError. `progress(tokens done, tokens in all)` follows each shard.

    Returns how many files, bytes, shards, documents, sentences and tokens were checked.
    """
    if isinstance(place, RemoteFolder):
        corpus = open_remote(place)
        sizes = [0, *(place.size_if_sound(name, expected) for name, expected in corpus.manifest["files"].items())]
    else:
        corpus = open_corpus(place)
        files = [checked_file(Path(place), corpus.manifest, name) for name in corpus.manifest["files"]]
        sizes = [file.stat().st_size for file in (Path(place, MANIFEST), *files)]
    done = 0
    for shard in corpus.shards:
        assert isinstance(shard, StoredShard)
        sizes += shard.verify(corpus.tokenizer.vocab_size)
        done += shard.num_tokens
        if progress:
            progress(done, corpus.num_tokens)
    return {"files": len(sizes), "bytes": sum(sizes), "shards": len(corpus.shards), **corpus.manifest["counts"]}
