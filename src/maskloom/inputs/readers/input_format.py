"""What an input format provides, and what it is given."""

from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import IO, NamedTuple

import msgspec

from maskloom.inputs.input_chunks import InputChunk
from maskloom.inputs.reading import Reading
from maskloom.storage.streams import Peeked


class StoredFile(msgspec.Struct, frozen=True):
    """What a dataset's index says of one of its files."""

    basename: str
    bytes: int
    hashes: dict[str, str] = {}


@dataclass(kw_only=True)
class OpenFile:
    name: str
    stream: Peeked
    """Decompressed and, for a format that `is_text`, in UTF-8."""
    seekable: IO[bytes] | None
    """The same bytes, if they can be read in any order."""
    reading: Reading
    chunk_bytes: int
    listed: StoredFile | None
    beside: Callable[[str], bytes | None]
    """Takes a suffix, and returns the content of the file named like this one plus that suffix, or None."""


class FileStart(NamedTuple):
    head: str
    """Without leading space."""
    is_whole: bool
    suffix: str
    named: str | None
    """The format that has this suffix."""
    reading: Reading


@dataclass(frozen=True, kw_only=True)
class InputFormat:
    """One input format. The ways to recognise it are optional, and are tried in the order in which they stand here."""

    chunks: Callable[[OpenFile], Iterator[InputChunk]]
    """Chunks of about `chunk_bytes`: the same ones every time."""
    title: str = ""
    """The account says "read as" this. A reader with no title puts a note of its own on its first chunk."""
    is_text: bool = True
    has_tokens_field: bool = False

    is_named: Callable[[str, Reading], bool] | None = None
    """For a format that may start with any bytes, so that only the file's name and the options can tell."""
    magic: tuple[bytes, ...] = ()
    is_sure: Callable[[FileStart], bool] | None = None
    """For content that is unmistakable, whatever the file's name."""
    suffixes: tuple[str, ...] = ()
    is_likely: Callable[[FileStart], bool] | None = None
    """For a file whose name says nothing. It raises `two_ways` for one that could as well be plain text."""
