"""The file that makes a folder a corpus: what it holds, how it was made, and a checksum of everything."""

import re
from contextlib import suppress
from pathlib import Path
from typing import Any

import msgspec

from maskloom.errors import DataError
from maskloom.storage.files import checksum, file_checksum
from maskloom.storage.remote.download import NoSuchFile
from maskloom.storage.remote.remote_folder import RemoteFolder
from maskloom.storage.remote.retries import Garbled, with_retries

MANIFEST = "manifest.json"
SHARDS = "shards"
WORK = ".building"
"""Holds the pieces of an unfinished build."""
FORMAT = "maskloom-corpus"
VERSION = 1
FEATURES = frozenset({"words"})
"""The `required_features` that this version understands."""
REPAIR = "Copy the corpus again, or rebuild it with --overwrite."
PLAIN_NAME = re.compile(r"\w[\w.-]*")
"""A name that can't lead out of its folder."""

_SEAL = re.compile(rb'"checksum": "([0-9a-f]{32})"\n}\n\Z')


def seal(manifest: dict[str, Any]) -> bytes:
    """The manifest's text. Its last field is the checksum of all the bytes before that field."""
    fields = {name: value for name, value in manifest.items() if name != "checksum"}
    body = msgspec.json.format(msgspec.json.encode(fields), indent=1).removesuffix(b"\n}") + b",\n "
    return body + f'"checksum": "{checksum(body)}"\n}}\n'.encode()


def has_manifest(folder: Path) -> bool:
    """Whether the folder's manifest is ours, whole or damaged. Other tools write a `manifest.json` too."""
    try:
        with open(folder / MANIFEST, "rb") as file:
            if _is_ours(file.read(200)):
                return True
        return any((folder / SHARDS).glob("*/sentences.npy"))
    except OSError:
        return False


def read_manifest(folder: Path) -> dict[str, Any]:
    path = folder / MANIFEST
    try:
        text = path.read_bytes()
    except (FileNotFoundError, NotADirectoryError):
        if (folder / WORK).exists():
            raise DataError(f"{folder}: its build has not finished. Rerun the build: it resumes.") from None
        raise DataError(
            f"{folder}: is not a corpus, as it has no {MANIFEST}. Make one with `maskloom build`."
        ) from None
    except OSError as error:
        raise DataError(f"{path}: can't be read ({error.strerror}). Check its permissions.") from error
    return _parse_manifest(text, str(folder))


def remote_manifest(folder: RemoteFolder) -> dict[str, Any] | None:
    """None where there is no corpus."""
    text = b""

    def download() -> None:
        nonlocal text
        text = folder.download(MANIFEST)
        if not _is_sealed(text):
            raise Garbled(attempts=4)

    with suppress(Garbled, NoSuchFile):  # the text may be another tool's, or damaged where it lies
        with_retries(download, folder.name)
    return _parse_manifest(text, folder.name) if _is_ours(text) else None


def _is_ours(text: bytes) -> bool:
    return f'"{FORMAT}"'.encode() in text[:200]


def _is_sealed(text: bytes) -> bool:
    sealed = _SEAL.search(text, max(0, len(text) - 64))
    return sealed is not None and checksum(memoryview(text)[: sealed.start()]) == sealed[1].decode()


def _parse_manifest(text: bytes, folder: str) -> dict[str, Any]:
    path = f"{folder}/{MANIFEST}"
    if not _is_sealed(text):
        raise DataError(f"{path}: does not match its own checksum, so it was damaged or edited. {REPAIR}")
    manifest: dict[str, Any] = msgspec.json.decode(text)
    unknown = sorted(set(manifest["required_features"]) - FEATURES)
    if manifest["version"] != VERSION or unknown:
        needs = f"the features {', '.join(unknown)}" if unknown else f"format version {manifest['version']}"
        raise DataError(f"{folder}: needs {needs}, which this maskloom does not have. Upgrade maskloom.")
    in_shards = set().union(*(shard["files"] for shard in manifest["shards"]))
    for name in (*manifest["files"], *(shard["name"] for shard in manifest["shards"]), *in_shards):
        if not PLAIN_NAME.fullmatch(name):
            raise DataError(f"{path}: names the file {name!r}, which is not inside the corpus. {REPAIR}")
    return manifest


def check_file(path: Path, expected: str, remedy: str = REPAIR) -> None:
    try:
        found = file_checksum(path)
    except OSError as error:
        raise DataError(f"{path}: can't be read ({error.strerror}). {remedy}") from error
    if found != expected:
        raise DataError(f"{path}: does not match its checksum, so it was damaged or edited. {remedy}")
