"""A build whose output is a URL: it works in the cache's folder, and uploads the finished corpus."""

import re
from dataclasses import replace
from pathlib import Path

from maskloom.building.builder import Builder
from maskloom.corpus.manifest import MANIFEST, SHARDS, read_manifest, remote_manifest
from maskloom.errors import DataError, log
from maskloom.progress import progress_bar
from maskloom.storage import cache
from maskloom.storage.files import checksum, remove
from maskloom.storage.folders import not_ours
from maskloom.storage.locks import locked
from maskloom.storage.parallel import in_parallel
from maskloom.storage.remote.remote_folder import RemoteFolder

_OURS = re.compile(
    r"tokenizer(_config)?\.json|skipped-[0-9a-f]{12}\.jsonl|shards/[0-9]{5,}-[0-9a-f]{12}(/[^/]+)?|counts/[0-9a-f]{32}"
    r"|shards|counts|\."  # some tools store folders as empty objects
)


def staging_folder(target: RemoteFolder) -> Path:
    target.check_writable()
    if (folder := cache.cache_folder("uploads")) is None:
        raise DataError("a build for a URL needs room on a local disk. Set MASKLOOM_CACHE to a folder that has it.")
    return folder / checksum(target.name.encode())


def build_and_upload(builder: Builder, target: RemoteFolder) -> None:
    """The old manifest is removed first and the new one uploaded last, so the URL holds a whole corpus or none."""
    with locked(builder.folder.with_suffix(".lock")):
        present = set(target.names())
        try:
            manifest = remote_manifest(target)
        except DataError:
            if not builder.options.overwrite:
                raise
        else:
            if manifest is None and (others := {name for name in present if not _OURS.fullmatch(name)}):
                raise not_ours(target.name, others, "a corpus")
            if manifest and not builder.options.overwrite and builder.has_made(manifest, target.name):
                remove(builder.folder)
                return
        builder.options = replace(builder.options, overwrite=True)  # whatever is left in the staging folder
        builder.build()
        manifest = read_manifest(builder.folder)
        names = [f"{SHARDS}/{shard['name']}/{name}" for shard in manifest["shards"] for name in shard["files"]]
        names += manifest["files"]
        if MANIFEST in present:
            target.remove(MANIFEST)
        _upload(builder.folder, names, target, builder.options.progress)
        for name in present.difference(names, (SHARDS, "counts", ".")):
            if _OURS.fullmatch(name):
                target.remove(name)
        target.upload(MANIFEST, builder.folder / MANIFEST)
        remove(builder.folder)


def _upload(folder: Path, names: list[str], target: RemoteFolder, shown: bool) -> None:
    sizes, done = {name: (folder / name).stat().st_size for name in names}, []
    with progress_bar("uploading", unit="bytes", say=log.info, enabled=shown) as progress:

        def upload(name: str) -> None:
            target.upload(name, folder / name)
            done.append(sizes[name])
            progress(sum(done), sum(sizes.values()))

        in_parallel(upload, names, 8)
