"""The files of a folder that its indexes list, without its READMEs. The digests of stored builds rest on this."""

import posixpath
import re
from collections.abc import Callable

import msgspec

from maskloom.errors import InputError
from maskloom.inputs.readers import mds
from maskloom.inputs.readers.flat_ids import DATATROVE, DATATROVE_COMPANIONS
from maskloom.inputs.sniff import DATA_SUFFIXES, suffix_of
from maskloom.storage.walking import parents

_SIDECAR = re.compile(
    r"(readme|licen[cs]e|notice)(\.(md|txt|rst))?|dataset_(infos?|dict)\.json|state\.json", re.IGNORECASE
)
_MAP_CACHE = re.compile(r"cache-[0-9a-f]{16}(_\d+_of_\d+)?\.arrow")
"""What `Dataset.map` leaves beside the data."""

ReadFile = Callable[[str], bytes | None]
"""A file's content, or None if there is no such file."""


class _DataFile(msgspec.Struct):
    filename: str


class _DatasetIndex(msgspec.Struct):
    files: list[_DataFile] = msgspec.field(name="_data_files")


class _SplitIndex(msgspec.Struct):
    splits: list[str]


def data_files(folders: list[list[str]], matched: list[str], read: ReadFile) -> set[str]:
    """Of all the files under some `folders`, and those `matched` by a glob, the ones to read."""
    in_folders = {name for folder in folders for name in folder}
    names = in_folders.union(matched)
    kept = set(matched)
    for folder in folders:
        # READMEs, licences and the like go if the folder holds record files or archives. Among plain texts they stay.
        data = [name for name in folder if not _SIDECAR.fullmatch(posixpath.basename(name))]
        drops = len(data) < len(folder) and any(suffix_of(name) in DATA_SUFFIXES for name in data)
        kept.update(data if drops else folder)
    kept -= _unlisted(names, in_folders, read) | mds.not_the_data(names, in_folders, read)
    kept -= {name + suffix for name in names if name.endswith(DATATROVE) for suffix in DATATROVE_COMPANIONS}
    return kept


def _unlisted(names: set[str], in_folders: set[str], read: ReadFile) -> set[str]:
    """The files in the folders of saved Hugging Face datasets that their indexes don't list."""
    listed: dict[str, set[str]] = {}
    """A dataset's folder → its files. A folder of several splits → the files of all of them."""
    unlisted = set()
    for folder in sorted({posixpath.dirname(name) for name in names if name.endswith((".arrow", "state.json"))}):
        index_name = posixpath.join(folder, "state.json")
        files = _dataset_files(index_name, read)
        if files is None:
            continue
        missing = files - names
        if missing and index_name in in_folders:
            raise InputError(f"{min(missing)}: is listed in {index_name} but is not there. Copy the dataset again.")
        if files & names or index_name in in_folders:  # otherwise a glob asked for other files on purpose
            listed[folder] = files
    for name in sorted(name for name in names if posixpath.basename(name) == "dataset_dict.json"):
        folders = [posixpath.join(posixpath.dirname(name), split) for split in saved_splits(name, read)]
        lost = [folder for folder in folders if folder not in listed]
        if lost and name in in_folders:
            raise InputError(f"{lost[0]}: is listed in {name} but is no saved dataset. Copy the dataset again.")
        if folders and not lost:
            listed[posixpath.dirname(name)] = {file for folder in folders for file in listed[folder]}
    for name in names:
        folder, file = posixpath.split(name)
        if listed and any(name not in listed[above] for above in (*parents(name), "") if above in listed):
            unlisted.add(name)
        elif _MAP_CACHE.fullmatch(file) and posixpath.join(folder, "dataset_info.json") in names:
            unlisted.add(name)  # the library's own cache folder has no index of files
    return unlisted


def _dataset_files(name: str, read: ReadFile) -> set[str] | None:
    content = read(name) or b""
    if b'"_data_files"' not in content:
        return None  # another program's state.json
    try:
        files = msgspec.json.decode(content, type=_DatasetIndex).files
    except msgspec.DecodeError as error:
        raise InputError(f"{name}: this dataset's index is damaged ({error}). Save the dataset again.") from None
    return {posixpath.join(posixpath.dirname(name), file.filename) for file in files}


def saved_splits(name: str, read: ReadFile) -> list[str]:
    try:
        return msgspec.json.decode(read(name) or b"", type=_SplitIndex).splits
    except msgspec.DecodeError:
        return []
