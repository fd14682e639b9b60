"""Which of the files that were found are read, and why each of the others is left out."""

import io
import os
import posixpath
import re
from collections import defaultdict
from collections.abc import Callable, Collection, Mapping
from contextlib import suppress
from dataclasses import dataclass, field
from typing import Literal

from maskloom.errors import InputError
from maskloom.inputs import not_data
from maskloom.inputs.data_files import ReadFile, data_files
from maskloom.inputs.not_prose import LARGEST_STRAYS, markup_kind, not_prose, refuse_if_most
from maskloom.inputs.reading import COMPRESSED_SUFFIXES, ONE_FORMAT, BadRecord, Reading
from maskloom.inputs.sniff import suffix_of, text_format
from maskloom.inputs.splits import TRAIN, has_keyword, is_train, splits_of
from maskloom.storage.archives import ARCHIVE_SUFFIXES, Member, Opener, member_sizes
from maskloom.storage.files import natural_key
from maskloom.storage.streams import Peeked, as_utf8, decompressed
from maskloom.storage.walking import litter_in, parents

Splits = Literal["train", "refuse", "all"]
"""What a folder of splits gives: its train split, an error that names the splits, or all of them."""

HIDDEN, SIDE_FILE, SECRET, TABLE = "hidden or system file", "side file", "key or secret", "stray table"
_COPY_MARK = re.compile(r"( \(\d+\)| copy( \d+)?| - Copy)(?=\.|$)|(?<=/)Copy of ")
_ODD_START = re.compile(rb"\s*(<|-----BEGIN|Bag Attr)|.*\S(\t|[,;][^\s\d])")
"""Like markup, a key or a table."""
_HAS_TEXT = re.compile(r'(?im)(^|[",;\t|]) *text *([",;\t|]|$)|\A\s*\[\s*"|\A"[^"\n]*"$')
_COMPARED_BYTES = 1 << 20


@dataclass
class Listing:
    """The files that one path names."""

    path: str
    sizes: dict[str, int]
    folders: list[list[str]]
    """The files under each folder that it names."""
    matched: list[str]
    """The files that it names itself, in full or by a pattern."""
    opener: Callable[[str], Opener | None]
    """None for a file that can be read only once."""
    read: ReadFile

    def start(self, name: str, size: int, *, raw: bool = False) -> bytes | None:
        """A file's first bytes: decompressed and as UTF-8, or `raw`, which is many times as fast."""
        with suppress(Exception):  # its reader will say what is wrong with the file
            if opener := self.opener(name):
                with opener() as file:
                    return (file if raw else as_utf8(decompressed(Peeked(file)), None)).read(size)
        return None

    def head(self, name: str) -> str | None:
        start = self.start(name, 1 << 13)
        return None if start is None else start.decode(errors="replace")


@dataclass
class Chosen:
    """What has been chosen so far, from one listing or several."""

    left_out: dict[str, str] = field(default_factory=dict)
    """File → reason."""
    markup: dict[str, str] = field(default_factory=dict)
    sizes: dict[str, int] = field(default_factory=dict)
    """Of the files to read, and of the markup."""

    def not_among(self, read: Collection[str | None]) -> list[tuple[str, str]]:
        """The files left out, with their reasons. One path may leave out a file that another has `read`."""
        return [(name, self.left_out[name]) for name in sorted(self.left_out.keys() - read, key=natural_key)]


@dataclass(frozen=True)
class Rules:
    splits: Splits = "train"

    def choose(self, listing: Listing, reading: Reading, selection: Chosen) -> set[str]:
        """The files to read. A pattern that ends in `*` says no more about which are the data than a folder does."""
        kept = data_files(listing.folders, listing.matched, listing.read)
        out = dict.fromkeys(listing.sizes.keys() - kept, SIDE_FILE)
        asked = set() if listing.path.endswith("*") else set(listing.matched)

        def rest() -> dict[str, int]:
            return {name: size for name, size in listing.sizes.items() if name not in out}

        kinds = _by_content(listing, rest(), reading)
        out |= {name: SECRET for name in kept if kinds.get(name) == SECRET}
        out |= {name: "backup" for name in kept - asked if name not in out and not_data.is_backup(name, listing.sizes)}
        scripts = not_data.scripts_among(rest(), listing.head)
        is_source = not_data.is_source_tree(rest(), scripts, reading.format != "text")
        beside = _beside_the_data(listing, rest().keys() - asked, reading, is_source)
        beside |= {} if is_source else dict.fromkeys(scripts - asked, "script")
        if len(beside) < len(rest()):
            out |= beside
        out |= dict.fromkeys(_copies(listing, rest().keys() - asked), "copy of another file")
        for folder in listing.folders if self.splits != "all" else ():
            sizes = {name: listing.sizes[name] for name in folder if name not in out}
            if is_source:  # whose tests are no split
                sizes = {name: size for name, size in sizes.items() if not_data.holds_records(name)}
            held_out = self._held_out(listing.path, splits_of(sizes, folder, listing.read), sizes)
            out |= {name: f"{held_out[name]} split" for name in held_out.keys() - set(listing.matched)}
        out |= dict.fromkeys(_stray_tables(listing, rest(), kinds, reading, is_source) - asked, TABLE)
        selection.sizes |= rest()
        if not is_source:
            markup = {name: kinds[name] for name in rest() if kinds.get(name, TABLE) != TABLE}
            selection.markup |= markup
            out |= dict.fromkeys(markup.keys() - asked, "markup")
        selection.left_out |= out
        return set(rest())

    def check(self, named: Listing | None, reading: Reading, selection: Chosen) -> None:
        """Judge the input as a whole. `named` is the files that were given one by one, all of which are read."""
        if named:
            selection.sizes |= named.sizes
            if not not_data.is_source_tree(named.sizes, not_data.scripts_among(named.sizes, named.head), True):
                kinds = _by_content(named, named.sizes, reading)
                selection.markup |= {name: kind for name, kind in kinds.items() if kind not in (SECRET, TABLE)}
        refuse_if_most(selection.markup, selection.sizes)

    def reading_of(self, stream: Peeked, name: str, reading: Reading, unseen: bool) -> Reading:
        """How to read one file. An `unseen` one, such as a pipe, could not be looked at when it was chosen."""
        may_be_markup = unseen and _minds_markup(reading) and not not_data.holds_records(name)
        kind = may_be_markup and markup_kind(name, stream.head.decode("utf-8-sig", "replace"))
        if kind:
            raise not_prose(name, kind)
        return reading

    def _held_out(self, path: str, splits: dict[str, str], files: Collection[str]) -> dict[str, str]:
        examples = {split: name for name, split in sorted(splits.items(), reverse=True)}
        others = {split for split in examples if not is_train(split)}
        if len(examples) == len(others) and all(map(has_keyword, others)):
            rest = [name for name in files if name not in splits and not_data.holds_records(name)]
            examples |= {TRAIN: min(rest)} if rest else {}
        if len(examples) < 2 or not others:
            return {}
        if self.splits == "refuse" or len(examples) == len(others):
            which = ", ".join(f"{split} ({name})" for split, name in sorted(examples.items())[:10])
            problem = "and only one can be meant" if self.splits == "refuse" else "and none is for training"
            raise InputError(f"{path}: holds the splits {which}, {problem}. Give that split's folder, files or glob.")
        return {name: split for name, split in splits.items() if split in others}


def data_members(
    archive: str, members: Mapping[str, Member], globs: tuple[str, ...], rules: Rules, reading: Reading
) -> tuple[list[str], list[tuple[str, str]]]:
    """The paths to read, in order, and what is left out, as if the archive were a folder.

    The first of `globs` is a path or glob in it. What the others name has been read already.
    """
    from fsspec.utils import glob_translate

    files = {f"{archive}/{path}": member for path, member in members.items()}

    def read(name: str) -> bytes | None:
        if name not in files:
            return None
        with files[name].open() as file:
            return file.read()

    def chosen(glob: str, selection: Chosen) -> set[str]:
        glob = posixpath.normpath(f"/{glob}").lstrip("/")
        fits = re.compile(glob_translate(glob)).match
        under: list[str] = []
        matched: list[str] = []
        for path in members:
            is_under = not glob or any(above == glob or fits(above) for above in parents(path))
            if path == glob:
                matched, under = [f"{archive}/{path}"], []
                break
            litter = litter_in(path)
            if not litter:
                under += [f"{archive}/{path}"] if is_under else []
                matched += [f"{archive}/{path}"] if glob and fits(path) else []
            elif is_under:
                selection.left_out[f"{archive}/{litter}"] = HIDDEN
        sizes = {name: files[name].size for name in (*under, *matched)}
        listing = Listing(f"{archive}/{glob}".rstrip("/"), sizes, [under], matched, lambda name: files[name].open, read)
        kept = set(matched) if glob in members else rules.choose(listing, reading, selection)
        rules.check(listing if glob in members else None, reading, selection)
        return kept

    selection = Chosen()
    names = chosen(globs[0], selection)
    if globs[0] and not names:
        some = sorted(members, key=natural_key)[:5]
        raise InputError(f"{archive}: has no member {globs[0]!r}; its first are {some}. Check the path.")
    before = {name for glob in globs[1:] for name in chosen(glob, Chosen())}
    paths = sorted((name.removeprefix(f"{archive}/") for name in names - before), key=natural_key)
    return paths, selection.not_among(before)


def _minds_markup(reading: Reading) -> bool:
    return not (reading.format or reading.dtype)


def _by_content(listing: Listing, names: Collection[str], reading: Reading) -> dict[str, str]:
    """File → `SECRET`, `TABLE` or its markup. Of many with one suffix, all are opened only if a sample differs."""

    def kind_of(name: str) -> str | None:
        head = listing.head(name)
        if not_data.is_secret(name, head, reading.text_field.partition(".")[0]):
            return SECRET
        if not head or not _minds_markup(reading) or not_data.holds_records(name):
            return None
        try:
            text_format(Peeked(io.BytesIO(head.encode())), name, reading)
        except BadRecord as bad:
            return markup_kind(name, head) or (TABLE if ONE_FORMAT in bad.message else None)
        return markup_kind(name, head)

    kinds: dict[str, str | None] = {}
    by_suffix = defaultdict(list)
    for name in names:
        if not_data.has_secret_name(name):
            kinds[name] = kind_of(name)
        else:
            by_suffix[suffix_of(name)].append(name)
    for suffix, alike in by_suffix.items():
        if suffix != ".json" and not_data.holds_records(alike[0]):
            continue
        most = 4 if "://" in alike[0] else 128
        sample = {name: kind_of(name) for name in alike[:: -(-len(alike) // most)]}
        if len(set(sample.values())) == 1:
            kinds |= dict.fromkeys(alike, sample[alike[0]])
            if not sample[alike[0]] and "://" not in alike[0]:
                starts = ((name, listing.start(name, 64, raw=True)) for name in alike if name not in sample)
                kinds |= {name: kind_of(name) for name, start in starts if start and _ODD_START.match(start)}
        else:
            kinds |= {name: sample[name] if name in sample else kind_of(name) for name in alike}
    return {name: kind for name, kind in kinds.items() if kind}


def _stray_tables(
    listing: Listing, sizes: Mapping[str, int], kinds: Mapping[str, str], reading: Reading, is_source: bool
) -> set[str]:
    """A few tables and records with no text field, among code or notes. More could be the data, and are refused."""
    tables = {name for name in sizes if kinds.get(name) == TABLE}
    records = [name for name in sizes if suffix_of(name) in (".csv", ".tsv", ".json", ".jsonl")]
    if 2 * len(records) < len(sizes):
        heads = ((name, listing.head(name)) for name in records)
        tables |= {name for name, head in heads if head and not _HAS_TEXT.search(head)}
    if is_source:  # whose fixtures and settings may mention a text
        tables |= {name for name in records if (listing.head(name) or "").startswith("{\n")}
        tables |= {name for name in sizes if suffix_of(name) in (".pkl", ".npy", ".npz")}
    size = sum(sizes[name] for name in tables)
    are_few = 2 * len(tables) < len(sizes) and 2 * size < sum(sizes.values()) and (is_source or size < LARGEST_STRAYS)
    return tables if are_few and _minds_markup(reading) and not reading.named_field else set()


def _beside_the_data(listing: Listing, names: set[str], reading: Reading, is_source: bool) -> dict[str, str]:
    if reading.format == "ids" or (reading.dtype and not reading.tokens_field):
        data = "ids"
    elif reading.format != "text" and not is_source and any(map(not_data.holds_records, names)):
        data = "records"
    else:
        data = "text"
    out = {name: SIDE_FILE for name in names if not_data.is_side_file(name, data)}
    key = f'"{reading.text_field.partition(".")[0]}"'
    for name in filter(not_data.may_describe, names) if reading.format != "text" else ():
        head = listing.head(name)
        if head is not None and key not in head and not head.lstrip().startswith("["):
            out[name] = SIDE_FILE
    return out


def _copies(listing: Listing, names: set[str]) -> set[str]:
    """Files that another holds too: compressed or numbered copies, and archives beside what was unpacked from them."""
    groups, copies = defaultdict(list), set()
    for name in names:
        plain = os.path.splitext(name)[0] if name.lower().endswith(COMPRESSED_SUFFIXES) else name
        groups[_COPY_MARK.sub("", plain)].append(name)
    for group in (group for group in groups.values() if len(group) > 1):
        starts = {name: listing.start(name, _COMPARED_BYTES) or b"" for name in group}
        kept: list[str] = []
        for name in sorted(group, key=lambda name: (-len(starts[name]), len(name), name)):  # a cut one comes later
            if starts[name] and any(starts[other].startswith(starts[name]) for other in kept):
                copies.add(name)
            else:
                kept.append(name)
    archives = [name for name in names if suffix_of(name) in ARCHIVE_SUFFIXES and os.path.isfile(name)]
    unpacked = names.difference(archives)
    places = unpacked.union(*map(parents, unpacked)) if archives else set()
    for name in archives:
        stem = name[: name.lower().rindex(suffix_of(name))]
        members = member_sizes(name) if places and (stem in places or suffix_of(name) == ".zip") else None
        if members:
            members = {path: size for path, size in members.items() if not litter_in(path)}
            for folder in (stem, os.path.dirname(name)):
                if all(listing.sizes.get(os.path.join(folder, path)) == size for path, size in members.items()):
                    copies.add(name)
    return copies
