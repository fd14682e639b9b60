"""One input, and the excerpts that it is cut into."""

import errno
import io
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from itertools import islice
from typing import IO, Any

from maskloom.errors import Error, InputError
from maskloom.inputs import sniff
from maskloom.inputs.choosing import Rules, data_members
from maskloom.inputs.input_chunks import Excerpt, file_excerpts, line_excerpts, record_excerpts
from maskloom.inputs.readers import mds
from maskloom.inputs.readers.arrow_tables import column_excerpts
from maskloom.inputs.readers.fasta import fasta_excerpts
from maskloom.inputs.readers.flat_ids import DATATROVE, NUMPY_MAGIC, flat_excerpts, is_llm_c
from maskloom.inputs.readers.json_arrays import json_excerpts
from maskloom.inputs.readers.tables.csv_tables import table_excerpts
from maskloom.inputs.reading import CONTAINER, BadRecord, Reading, skip_or_fail
from maskloom.inputs.splits import has_keyword
from maskloom.storage.archives import ARCHIVE_SUFFIXES, Member, Opener, archive_kind, open_archive
from maskloom.storage.remote.download import NoSuchFile
from maskloom.storage.remote.file_systems import open_url
from maskloom.storage.remote.urls import is_web
from maskloom.storage.spool import Spool
from maskloom.storage.streams import Peeked, as_utf8, decompressed, random_access
from maskloom.storage.walking import litter_in

DEFAULT_TEXT = "as plain text, a document per file (the default; --document-per line or paragraph cuts it up)"
_TEXT_NOTES = {None: DEFAULT_TEXT, "auto": "as plain text, with long files cut into documents at paragraph ends"}
_NOTES = {
    "jsonl": "as JSON Lines",
    "json": "as JSON",
    "parquet": "as Parquet",
    "arrow": "as Arrow",
    "wikiextractor": "as WikiExtractor pages",
    "fasta": "as FASTA",
    "mds": "as MDS",
}
_DEEPEST_ARCHIVE = 4
_READ_WHOLE = (".parquet", ".arrow", ".feather", *ARCHIVE_SUFFIXES)


@dataclass(frozen=True)
class Input:
    """A file, an archive, a stream of bytes, or records in memory. The first five fields are those of a `FoundFile`."""

    name: str | None
    location: str | None = None
    size: int | None = None
    stamp: str | None = None
    members: str = ""
    read_before: tuple[str, ...] = ()
    """The `members` that earlier inputs took from the same archive."""
    stream: IO[bytes] | None = None
    records: Iterable[Any] | None = None
    listed: mds.StoredFile | None = None
    """What an MDS index says of this shard."""
    rules: Rules = field(default_factory=Rules)
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """Files that were found with this one and are not read, each with the reason."""

    def excerpts(self, reading: Reading, size: int) -> Iterator[Excerpt]:
        """Excerpts of about `size` bytes: the same ones every time."""
        if self.records is not None:
            for excerpt in record_excerpts(self.records, None, reading, size):
                excerpt.progress = len(excerpt.data)
                yield excerpt
        else:
            yield from self._file_excerpts(self._open, self.stamp is not None, reading, size, 0)

    def _open(self) -> AbstractContextManager[IO[bytes]]:
        if self.location is None:
            return nullcontext(self.stream)  # type: ignore[arg-type]
        return open_file(self.location)

    def _beside(self, suffix: str) -> bytes | None:
        return None if self.location is None else read_if_there(self.location + suffix)

    def _file_excerpts(
        self, opener: Opener, can_seek: bool, reading: Reading, size: int, depth: int
    ) -> Iterator[Excerpt]:
        """`depth` is how many archives the file is inside."""
        name, done = str(self.name), 0
        try:
            with opener() as file:
                stored = Peeked(file)
                # Binary ids can start with any bytes, so for these files only the name shows compression.
                binary = _binary_kind(name, reading)
                is_bare = binary and not name.lower().endswith((*sniff.COMPRESSED_SUFFIXES, *ARCHIVE_SUFFIXES))
                stream = stored if is_bare else decompressed(stored)
                seekable = file if can_seek and stream is stored else None
                if not (binary and stream.head.startswith(NUMPY_MAGIC)):
                    sniff.refuse_stand_ins(stream.head, name)
                if not is_bare and (kind := archive_kind(stream.head, sniff.suffix_of(name))):
                    with ExitStack() as stack:
                        archive: Any
                        if kind == "tar" and seekable is None:
                            archive = Spool(stream, stack.enter_context(tempfile.TemporaryFile()))
                        else:
                            archive = stack.enter_context(random_access(stream, seekable))
                        yield from self._archive_excerpts(archive, kind, stored, reading, size, depth)
                    return
                if self.members:
                    raise InputError(f"{name}: is not a tar or ZIP archive, so it has no {self.members!r} in it.")
                if binary == "ids" or is_llm_c(stream.head):
                    excerpts = flat_excerpts(stream, name, self._beside, reading, size)
                elif binary == "mds":
                    excerpts = _noted(mds.mds_excerpts(stream, name, self.listed, reading, size), _NOTES["mds"])
                else:
                    unseen = depth == 0 and not can_look_ahead(self.location, self.size)
                    excerpts = _cut(stream, seekable, name, reading, size, self.rules, unseen)
                for excerpt in excerpts:
                    position = max(len(stored.head), file.tell() if can_seek else stored.position)
                    excerpt.progress = max(0, position - done)
                    done += excerpt.progress
                    yield excerpt
        except BadRecord as bad:
            if bad.reason == CONTAINER and _binary_kind(name, reading):  # these have no lines
                raise InputError(f"{name}: {bad.message}") from None
            yield Excerpt(name, "line", 1, b"", [skip_or_fail(bad, name, 1, reading)])
        except (Error, MemoryError):
            raise
        except Exception as error:  # each decompressor and each file system has error types of its own
            if getattr(error, "errno", None) == errno.ENOSPC:
                raise InputError(
                    f"{name}: there is no room for its content in {tempfile.gettempdir()}. "
                    "Set TMPDIR to a folder on a larger disk."
                ) from error
            raise InputError(
                f"{name}: can't be read to its end ({type(error).__name__}: {error}). "
                "Check that it is there, readable and whole."
            ) from error

    def _archive_excerpts(
        self, file: IO[bytes], kind: str, stored: Peeked, reading: Reading, size: int, depth: int
    ) -> Iterator[Excerpt]:
        if depth == _DEEPEST_ARCHIVE:
            raise BadRecord(CONTAINER, f"this archive is inside {depth} others. Unpack the outer ones.")

        def excerpts_of(path: str, member: Member) -> Iterator[Excerpt]:
            inner = Input(f"{self.name}/{path}", size=member.size, rules=self.rules)
            return inner._file_excerpts(member.open, kind == "tar", reading, size, depth + 1)

        def stops_early(path: str, member: Member) -> bool:
            """Whether the reader of a large member gives up at its start, so that the rest need not be inflated."""
            if member.size <= reading.max_document_bytes or sniff.suffix_of(path) in _READ_WHOLE:
                return False
            try:
                return len(list(islice(excerpts_of(path, member), 2))) < 2
            except InputError:
                if path.endswith(".txt") and not (self.members or litter_in(path) or has_keyword(path)):
                    raise  # it will be chosen, whatever the other members are
                return True

        with open_archive(file, kind, stops_early) as members:
            if kind == "zip":
                sniff.refuse_other_zips(members, str(self.name))
            globs = self.members, *self.read_before
            chosen, left_out = data_members(str(self.name), members, globs, self.rules, reading)
            share = (self.size or stored.position) / max(1, sum(members[path].size for path in chosen))
            for path in chosen:
                for excerpt in excerpts_of(path, members[path]):
                    excerpt.progress = int(excerpt.progress * share)
                    excerpt.left_out += left_out
                    left_out = []
                    yield excerpt
            if left_out:
                yield Excerpt(self.name, "line", 1, b"", left_out=left_out)


def _cut(
    stream: Peeked, seekable: IO[bytes] | None, name: str, reading: Reading, size: int, rules: Rules, unseen: bool
) -> Iterator[Excerpt]:
    kind = reading.format or sniff.binary_format(stream.head)
    if kind not in ("parquet", "arrow"):
        stream, seekable = as_utf8(stream, reading.encoding), None
        reading = rules.reading_of(stream, name, reading, unseen)
        kind = reading.format or sniff.text_format(stream, name, reading)
    if reading.tokens_field and kind not in ("jsonl", "json", "parquet", "arrow"):
        raise BadRecord(CONTAINER, "--tokens-field needs JSON, Parquet, Arrow or MDS. Name this file's real --format.")
    note = _NOTES.get(kind, "as a table")
    if kind in ("parquet", "arrow"):
        excerpts = column_excerpts(stream, seekable, name, kind, reading, size)
    elif kind == "text":
        excerpts = _text_excerpts(io.BufferedReader(stream), name, reading, size)
        note = _TEXT_NOTES.get(reading.document_per, f"as plain text, a document per {reading.document_per}")
    elif kind == "json":
        excerpts = json_excerpts(io.BufferedReader(stream), name, reading, size, b"\n" not in stream.head.strip())
    elif kind == "fasta":
        excerpts = fasta_excerpts(io.BufferedReader(stream), name, reading, size)
    elif kind in ("jsonl", "wikiextractor"):
        excerpts = line_excerpts(io.BufferedReader(stream), name, kind, reading, size)
    else:
        head = stream.head.decode(errors="replace")
        excerpts = table_excerpts(io.BufferedReader(stream), head, name, kind, reading, size)
    return _noted(excerpts, note)


def _noted(excerpts: Iterator[Excerpt], note: str) -> Iterator[Excerpt]:
    for number, excerpt in enumerate(excerpts):
        if number == 0:
            excerpt.notes.append(note)
        yield excerpt


def _binary_kind(name: str, reading: Reading) -> str | None:
    """Returns "ids", "mds" or None, by the options or the name. A `dtype` without `tokens_field` means "ids"."""
    if reading.format:
        return reading.format if reading.format in ("ids", "mds") else None
    if mds.SHARD_NAME.fullmatch(name):
        return "mds"
    return "ids" if name.endswith(DATATROVE) or (reading.dtype and not reading.tokens_field) else None


def open_file(location: str) -> AbstractContextManager[IO[bytes]]:
    return open_url(location) if "://" in location else open(location, "rb")


def can_look_ahead(location: str | None, size: int | None) -> bool:
    """Whether a file's start can be read before its turn comes. A pipe's can't, and a web address may serve once."""
    return location is not None and size is not None and not is_web(location)


def read_if_there(location: str) -> bytes | None:
    """A small file that goes with the data, from a path or a URL."""
    try:
        with open_file(location) as file:
            return file.read()
    except (FileNotFoundError, IsADirectoryError, NotADirectoryError, NoSuchFile):
        return None
    except OSError as error:
        raise InputError(f"{location}: can't be read ({error.strerror}). Check its permissions.") from error


def _text_excerpts(stream: io.BufferedReader, name: str, reading: Reading, size: int) -> Iterator[Excerpt]:
    if (field := reading.named_field) and not (reading.format or reading.says_text):
        raise BadRecord(
            "missing field",
            f"this looks like plain text, which has no field {field!r}. Name its real --format, "
            "leave out the field's option, or confirm that it is text with --document-per file, line or paragraph.",
        )
    if reading.document_per in (None, "file"):
        return file_excerpts(stream, name, reading)
    layout = "section" if reading.document_per == "auto" else str(reading.document_per)
    return line_excerpts(stream, name, layout, reading, size)
