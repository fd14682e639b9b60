"""One input, and the chunks that it is cut into."""

import errno
import tempfile
from collections.abc import Iterable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext
from dataclasses import dataclass, field
from functools import partial
from itertools import islice
from typing import IO, Any

from maskloom.errors import Error, InputError
from maskloom.inputs import sniff
from maskloom.inputs.choosing import Rules, data_members
from maskloom.inputs.input_chunks import InputChunk, noted, record_chunks
from maskloom.inputs.readers.flat_ids import NUMPY_MAGIC, is_llm_c
from maskloom.inputs.readers.input_format import OpenFile, StoredFile
from maskloom.inputs.reading import CONTAINER, BadRecord, Reading, Value, skip_or_fail
from maskloom.inputs.splits import has_keyword
from maskloom.storage.archives import ARCHIVE_SUFFIXES, Member, Opener, archive_kind, open_archive
from maskloom.storage.remote.download import NoSuchFile
from maskloom.storage.remote.file_systems import open_url
from maskloom.storage.remote.urls import is_web
from maskloom.storage.spool import Spool
from maskloom.storage.streams import Peeked, as_utf8, decompressed, random_access
from maskloom.storage.walking import litter_in

_DEEPEST_ARCHIVE = 4
_INDEXED_SUFFIXES = [suffix for reader in sniff.READERS.values() if reader.magic for suffix in reader.suffixes]
_READ_WHOLE = (*_INDEXED_SUFFIXES, *ARCHIVE_SUFFIXES)


@dataclass(frozen=True)
class Input:
    """A file, an archive, a stream of bytes, or records in memory. It has the fields of a `FoundFile`."""

    name: str | None
    location: str | None = None
    size: int | None = None
    stamp: str | None = None
    members: str = ""
    read_before: tuple[str, ...] = ()
    """The `members` that earlier inputs took from the same archive."""
    stream: IO[bytes] | None = None
    records: Iterable[Value] | None = None
    listed: StoredFile | None = None
    rules: Rules = field(default_factory=Rules)
    left_out: list[tuple[str, str]] = field(default_factory=list)
    """Files that were found with this one and are not read, each with the reason."""

    def chunks(self, reading: Reading, size: int) -> Iterator[InputChunk]:
        """Chunks of about `size` bytes: the same ones every time."""
        if self.records is not None:
            for chunk in record_chunks(self.records, None, reading, size):
                chunk.progress = len(chunk.data)
                yield chunk
        else:
            opener = partial(nullcontext, self.stream) if self.location is None else partial(open_file, self.location)
            yield from self._file_chunks(opener, self.stamp is not None, reading, size, 0)  # type: ignore[arg-type]

    def _beside(self, suffix: str) -> bytes | None:
        return None if self.location is None else read_if_there(self.location + suffix)

    def _file_chunks(
        self, opener: Opener, can_seek: bool, reading: Reading, size: int, depth: int
    ) -> Iterator[InputChunk]:
        """`depth` is how many archives the file is inside."""
        name, done = str(self.name), 0
        binary = sniff.named_format(name, reading)
        try:
            with opener() as file:
                stored = Peeked(file)
                # Binary ids can start with any bytes, so for these files only the name shows compression.
                is_bare = binary and not name.lower().endswith((*sniff.COMPRESSED_SUFFIXES, *ARCHIVE_SUFFIXES))
                stream = stored if is_bare else decompressed(stored)
                seekable = file if can_seek and stream is stored else None
                if not (binary and stream.head.startswith(NUMPY_MAGIC)):
                    sniff.refuse_stand_ins(stream.head, name)
                kind = None if is_bare else archive_kind(stream.head, sniff.suffix_of(name))
                if kind:
                    with ExitStack() as stack:
                        archive: Any
                        if kind == "tar" and seekable is None:
                            archive = Spool(stream, stack.enter_context(tempfile.TemporaryFile()))
                        else:
                            archive = stack.enter_context(random_access(stream, seekable))
                        yield from self._archive_chunks(archive, kind, stored, reading, size, depth)
                    return
                if self.members:
                    raise InputError(f"{name}: is not a tar or ZIP archive, so it has no {self.members!r} in it.")
                opened = OpenFile(
                    name=name,
                    stream=stream,
                    seekable=seekable,
                    reading=reading,
                    chunk_bytes=size,
                    listed=self.listed,
                    beside=self._beside,
                )
                for chunk in self._read(opened, "ids" if is_llm_c(stream.head) else binary, depth):
                    position = max(len(stored.head), file.tell() if can_seek else stored.position)
                    chunk.progress = max(0, position - done)
                    done += chunk.progress
                    yield chunk
        except BadRecord as bad:
            if bad.reason == CONTAINER and binary:  # these have no lines
                raise InputError(f"{name}: {bad.message}") from None
            yield InputChunk(file=name, skips=[skip_or_fail(bad, name, 1, reading)])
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

    def _read(self, file: OpenFile, kind: str | None, depth: int) -> Iterator[InputChunk]:
        """`kind` is the format, if it is one that may start with any bytes."""
        if kind is None:
            kind = file.reading.format or sniff.binary_format(file.stream.head)
            if kind is None or sniff.READERS[kind].is_text:
                file.stream, file.seekable = as_utf8(file.stream, file.reading.encoding), None
                unseen = depth == 0 and not can_look_ahead(self.location, self.size)
                file.reading = self.rules.reading_of(file.stream, file.name, file.reading, unseen)
                kind = file.reading.format or sniff.text_format(file.stream, file.name, file.reading)
            if file.reading.tokens_field and not sniff.READERS[kind].has_tokens_field:
                titles = (each.title.split()[0] for each in sniff.READERS.values() if each.has_tokens_field)
                *others, last = dict.fromkeys(titles)
                able = f"{', '.join(others)} or {last}"
                raise BadRecord(CONTAINER, f"--tokens-field needs {able}. Name this file's real --format.")
        reader = sniff.READERS[kind]
        return noted(reader.chunks(file), reader.title) if reader.title else reader.chunks(file)

    def _archive_chunks(
        self, file: IO[bytes], kind: str, stored: Peeked, reading: Reading, size: int, depth: int
    ) -> Iterator[InputChunk]:
        if depth == _DEEPEST_ARCHIVE:
            raise BadRecord(CONTAINER, f"this archive is inside {depth} others. Unpack the outer ones.")

        def chunks_of(path: str, member: Member) -> Iterator[InputChunk]:
            inner = Input(f"{self.name}/{path}", size=member.size, rules=self.rules)
            return inner._file_chunks(member.open, kind == "tar", reading, size, depth + 1)

        def stops_early(path: str, member: Member) -> bool:
            """Whether the reader of a large member gives up at its start, so that the rest need not be inflated."""
            if member.size <= reading.max_document_bytes or sniff.suffix_of(path) in _READ_WHOLE:
                return False
            try:
                return len(list(islice(chunks_of(path, member), 2))) < 2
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
                for chunk in chunks_of(path, members[path]):
                    chunk.progress = int(chunk.progress * share)
                    chunk.left_out += left_out
                    left_out = []
                    yield chunk
            if left_out:
                yield InputChunk(file=self.name, left_out=left_out)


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
