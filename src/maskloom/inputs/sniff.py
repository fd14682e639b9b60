"""Telling a file's format from its first bytes and its name."""

import pkgutil
import re
from collections.abc import Collection

from maskloom.inputs.readers import FORMATS
from maskloom.inputs.readers.input_format import FileStart, InputFormat
from maskloom.inputs.reading import COMPRESSED_SUFFIXES, CONTAINER, BadRecord, Reading
from maskloom.storage.archives import ARCHIVE_SUFFIXES
from maskloom.storage.streams import Peeked

READERS: dict[str, InputFormat] = {
    name: pkgutil.resolve_name(f"maskloom.inputs.readers.{where}") for name, where in FORMATS.items()
}
DATA_SUFFIXES = (*(suffix for reader in READERS.values() for suffix in reader.suffixes), *ARCHIVE_SUFFIXES)
_BY_SUFFIX = {suffix: name for name, reader in READERS.items() if not reader.is_named for suffix in reader.suffixes}

_UNPACK, _EXPORT = "Unpack it first.", "Export its text as JSON Lines, CSV or Parquet."
_NOT_DATA = [
    (re.compile(start), message)
    for start, message in {
        rb"version https://(git-lfs|hawser)\.github\.com/spec/v1\r?\n": (
            "a Git LFS pointer, not the data. Fetch the data with `git lfs pull`."
        ),
        rb"(\.\./)*(\.git)?/annex/objects/\S+\s*\Z": "a git-annex pointer, not the data. Run `git annex get`.",
        rb"outs:\r?\n- (md5|hash): ": "a DVC pointer, not the data. Run `dvc pull`, and give the data's own files.",
        rb"WARC/[01]\.\d+\r?\n[\w-]+: |filedesc://\S+ \S+ \d{14} ": (
            "a web archive (WARC, WET or ARC), whose headers are not prose. Write its pages as JSON Lines, "
            "as with warcio or datatrove."
        ),
        rb"7z\xbc\xaf": f"a 7z archive. {_UNPACK}",
        rb"Rar!\x1a\x07": f"a RAR archive. {_UNPACK}",
        rb"\x04\x22\x4d\x18": f"compressed with LZ4. {_UNPACK}",
        rb"\x1f\x9d[\x89-\x90]": f"compressed with `compress`. {_UNPACK}",
        rb"SQLite format 3\0": f"an SQLite database. {_EXPORT}",
        rb"\x89HDF\r\n": f"an HDF5 file. {_EXPORT}",
        rb"\x93NUMPY": f"a NumPy array. If it holds ids, give --format ids. Otherwise: {_EXPORT}",
        rb"Obj\x01": f"an Avro file. {_EXPORT}",
    }.items()
]
_DOCUMENT_PARTS = ("word/document.xml", "ppt/presentation.xml", "META-INF/container.xml")
_PACKAGE_PART = re.compile(r"META-INF/MANIFEST\.MF|[^/]+/data\.pkl|[^/]+\.dist-info/WHEEL")
_CONTAINER_SUFFIXES = (".xls", ".orc", ".tfrecord", ".tfrecords", ".pkl", ".pickle", ".br", ".lzma", ".snappy")
_DOCUMENT_SUFFIXES = (".docx", ".pptx", ".odt", ".odp", ".epub")
_WEB_PAGE = re.compile(r"<(!doctype html|html[\s>])", re.IGNORECASE)


def suffix_of(name: str) -> str:
    """The file's suffix in lower case, ignoring compression: ".jsonl" for "a.JSONL.gz"."""
    name = name.lower().partition("?")[0] if "://" in name else name.lower()
    while name.endswith(COMPRESSED_SUFFIXES):
        name = name.rpartition(".")[0]
    return name[name.rindex(".") :] if "." in name.rpartition("/")[2] else ""


def refuse_stand_ins(head: bytes, name: str) -> None:
    """Refuse pointers to data, such as Git LFS's, and formats that can't be read. No `--format` overrides this."""
    for start, message in _NOT_DATA:
        if start.match(head):
            raise BadRecord(CONTAINER, f"this is {message}")
    if suffix_of(name) in DATA_SUFFIXES and _WEB_PAGE.match(head[:200].decode("latin-1").lstrip()):
        raise BadRecord(CONTAINER, "this is a web page, not the data that its name promises. Download it again.")


def refuse_other_zips(members: Collection[str], name: str) -> None:
    """Many programs save their files as ZIP archives, whose members are no documents."""
    if any(part in members for part in _DOCUMENT_PARTS) or suffix_of(name) in _DOCUMENT_SUFFIXES:
        raise BadRecord("not a text file", "this is an Office file or an EPUB. Export its text.")
    if "META-INF/manifest.xml" in members or "[Content_Types].xml" in members:
        raise BadRecord(CONTAINER, f"this is a spreadsheet or another Office file. {_EXPORT}")
    if members and all(member.endswith(".npy") for member in members):
        raise BadRecord(CONTAINER, f"this is a NumPy .npz file. {_EXPORT}")
    if any(map(_PACKAGE_PART.fullmatch, members)):
        raise BadRecord(
            CONTAINER, "this is a program's package or a PyTorch file, not an archive of texts. Leave it out."
        )


def named_format(name: str, reading: Reading) -> str | None:
    """The file's format, if it is one that may start with any bytes."""
    if reading.format:
        return reading.format if READERS[reading.format].is_named else None
    return next((kind for kind, reader in READERS.items() if reader.is_named and reader.is_named(name, reading)), None)


def binary_format(head: bytes) -> str | None:
    for kind, reader in READERS.items():
        if head.startswith(reader.magic) and b"\0" in head:
            return kind
    if head.startswith(b"%PDF-"):
        raise BadRecord("not a text file", "this is a PDF. Export its text.")
    return None


def text_format(stream: Peeked, name: str, reading: Reading) -> str:
    """Content that is unmistakable decides; then the name; then the options. What still reads two ways is refused."""
    head, suffix = stream.head.decode(errors="replace").lstrip(), suffix_of(name)
    start = FileStart(head=head, is_whole=stream.whole, suffix=suffix, named=_BY_SUFFIX.get(suffix), reading=reading)
    for kind, reader in READERS.items():
        if reader.is_sure and reader.is_sure(start):
            return kind
    if "\0" in head and head.count("\0") + head.count("\ufffd") > 1 + len(head) / 100:
        hint = " If it is bare ids, give --format ids and their --dtype." if suffix in (".bin", ".npy") else ""
        raise BadRecord(
            CONTAINER if suffix in (*DATA_SUFFIXES, *_CONTAINER_SUFFIXES) else "not a text file",
            "this file is binary, and in no format that maskloom reads. If it is text, "
            f"convert it to UTF-8, as with iconv, or name its --format.{hint}",
        )
    if start.named:
        return start.named
    if head.startswith("<mediawiki "):
        raise BadRecord(CONTAINER, "this is a MediaWiki dump, whose markup is not prose. Run WikiExtractor on it.")
    return next((kind for kind, reader in READERS.items() if reader.is_likely and reader.is_likely(start)), "text")
