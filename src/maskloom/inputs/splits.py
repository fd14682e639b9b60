"""Which split of a dataset each file of a folder is in, by the ways in which the Hugging Face Hub names splits."""

import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Iterator, Mapping
from contextlib import suppress

import msgspec

from maskloom.inputs.data_files import ReadFile, saved_splits
from maskloom.inputs.not_data import DESCRIPTION, holds_records
from maskloom.storage.walking import parents

TRAIN = "train"
_KEYWORDS = {
    **dict.fromkeys(("train", "training"), TRAIN),
    **dict.fromkeys(("validation", "valid", "dev", "val"), "validation"),
    **dict.fromkeys(("test", "testing", "eval", "evaluation", "testa", "testb", "heldout"), "test"),
}
_SEPARATORS = re.compile(r"[-._ 0-9]+")
_JOINED = re.compile(r"(?<=held)[-_ ](?=out)|(?:(?<=train)|(?<=test)|(?<=dev)|(?<=val)|(?<=valid))(set|data)")
_TOPIC = re.compile("dev|testing|training|evaluation", re.IGNORECASE)
"""These name a split only beside another."""
_SHARD = re.compile(r"(.+)-\d{5}-of-\d{5}")
_FRONT_MATTER = re.compile(rb"\s*---\s*\n(.*?)\n---", re.DOTALL)


class _SplitFiles(msgspec.Struct):
    split: str
    path: str | list[str]


class _Config(msgspec.Struct):
    data_dir: str = ""
    data_files: str | list[str | _SplitFiles] = []


class _Card(msgspec.Struct):
    configs: list[_Config]


def is_train(split: str) -> bool:
    return _keyword(split) == TRAIN


def has_keyword(path: str) -> bool:
    return any(map(_keyword, path.split("/")))


def splits_of(sizes: Mapping[str, int], names: list[str], read: ReadFile) -> dict[str, str]:
    """Data file → split, for those of `sizes` that are in one. `names` is all files of the folder, data or not."""
    found: dict[str, str] = {}
    for name in names:
        folder, base = posixpath.split(name)
        if base == "README.md":
            for file, split in _in_card(folder, read(name) or b"", sizes):
                if file not in found or not is_train(split):  # what any configuration holds out is held out
                    found[file] = split
        elif base == "dataset_dict.json":
            folders = {posixpath.join(folder, split): split for split in saved_splits(name, read)}
            found |= {file: folders[above] for file in sizes for above in parents(file) if above in folders}
    rest = {name: size for name, size in sizes.items() if name not in found}
    shared = os.path.commonprefix(list(rest))  # noqa: RUF071, as commonpath would spoil URLs
    return found | _by_name(rest, shared.rfind("/") + 1)


def _in_card(folder: str, card: bytes, sizes: Mapping[str, int]) -> Iterator[tuple[str, str]]:
    import yaml
    from fsspec.utils import glob_translate

    configs, front = [], _FRONT_MATTER.match(card)
    with suppress(yaml.YAMLError, msgspec.ValidationError):  # a README need not be a dataset's card
        configs = msgspec.convert(yaml.safe_load(front[1]) if front else None, _Card).configs
    start = posixpath.join(folder, "")
    for config in configs:
        for entry in (entry for entry in config.data_files if isinstance(entry, _SplitFiles)):
            for glob in [entry.path] if isinstance(entry.path, str) else entry.path:
                glob = re.sub(r"\*\*(?=[^/])", "**/*", posixpath.normpath(posixpath.join(config.data_dir, glob)))
                fits = re.compile(glob_translate(re.sub(r"(?<=[^/])\*\*", "*", glob))).match
                yield from (
                    (name, entry.split) for name in sizes if name.startswith(start) and fits(name[len(start) :])
                )


def _by_name(sizes: Mapping[str, int], start: int) -> dict[str, str]:
    """For the files under one folder, whose own path takes up `start` characters. The outermost name decides."""
    entries: dict[str, dict[str, int]] = defaultdict(dict)
    for name, size in sizes.items():
        part, slash, _ = name[start:].partition("/")
        entries[part + slash][name] = size
    labels = _labels(entries)
    found: dict[str, str] = {}
    for entry, files in entries.items():
        if entry in labels:
            found |= dict.fromkeys(files, labels[entry])
        elif entry.endswith("/"):
            found |= _by_name(files, start + len(entry))
    return found


def _labels(entries: Mapping[str, Mapping[str, int]]) -> dict[str, str]:
    """The splits among a folder's files and subfolders. "Train" and "test" are ordinary words, so one is no proof."""
    labels = {entry: _keyword(entry) for entry in filter(_keyword, entries)}
    if not labels:
        return {}
    by_stem = defaultdict(set)
    for entry, split in labels.items():
        by_stem[_stem(entry)].add(split)
    paired = {entry: split for entry, split in labels.items() if len(by_stem[_stem(entry)]) > 1}
    records = [entry for entry, files in entries.items() if any(map(holds_records, files))]
    if not any(entry in labels for entry in records):
        forms = {entry.endswith("/") for entry in paired}
        others = [entry for entry in entries if entry not in labels and entry.endswith("/") in forms]
        others = [entry for entry in others if not DESCRIPTION.fullmatch(entry)]
        inside, outside = (sum(sum(entries[entry].values()) for entry in each) for each in (paired, others))
        return paired if len(paired) > 2 * len(others) or inside > 10 * outside else {}

    if len(set(labels.values())) > 1 and 2 * len(labels) > len(records):
        paired = labels
    bare = {entry: split for entry, split in labels.items() if not _stem(entry) and not _TOPIC.match(entry)}
    found = paired | bare
    is_plain = any(split == TRAIN and not _stem(entry) for entry, split in found.items())
    if is_plain and len(set(found.values())) > 1:  # the other files may hold all splits once more
        found = {entry: entry.partition(".")[0] for entry in records if not entry.endswith("/")} | found
    shards = {shard.string: shard[1] for shard in map(_SHARD.match, records) if shard}
    return found | shards if TRAIN in shards.values() else found


def _words(entry: str) -> list[str]:
    return _SEPARATORS.split(_JOINED.sub("", entry.lower().rstrip("/")))


def _keyword(entry: str) -> str:
    return next((_KEYWORDS[word] for word in reversed(_words(entry)) if word in _KEYWORDS), "")


def _stem(entry: str) -> str:
    """A name without its split, its numbers and the endings that follow the split."""
    parts = entry.split(".")
    while not _keyword(parts[-1]):
        parts.pop()
    words = _words(re.sub(r"-of-\d+(-[0-9a-f]+)?", "", ".".join(parts)))
    return " ".join(word for word in words if word and word not in _KEYWORDS)
