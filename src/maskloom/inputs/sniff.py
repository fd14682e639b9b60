"""Telling a file's format from its first bytes and its name."""

import json
import re
from collections.abc import Collection

from maskloom.inputs.readers.fasta import is_fasta
from maskloom.inputs.readers.tables.table_headers import is_table
from maskloom.inputs.reading import COMPRESSED_SUFFIXES, CONTAINER, BadRecord, Reading, two_ways
from maskloom.storage.archives import ARCHIVE_SUFFIXES
from maskloom.storage.streams import Peeked

RECORD_SUFFIXES = (".jsonl", ".ndjson", ".json", ".parquet", ".arrow", ".feather", ".csv", ".tsv")
DATA_SUFFIXES = (*RECORD_SUFFIXES, *ARCHIVE_SUFFIXES, ".mds", ".ds")

_BINARY = {b"PAR1": "parquet", b"ARROW1\0\0": "arrow", b"\xff\xff\xff\xff": "arrow"}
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
_IF_IDS = " If it is bare ids, give --format ids and their --dtype."
_WEB_PAGE = re.compile(r"<(!doctype html|html[\s>])", re.IGNORECASE)
_WIKIEXTRACTOR = re.compile(r'<doc id="[^\n]*>[ \t\r]*\n')
_OBJECT = re.compile(r'\{\s*"(?:[^"\\\n]|\\.)*"\s*:')
_ARRAY = re.compile(r'\[\s*(?=\{\s*"|")')


def suffix_of(name: str) -> str:
    """The file's suffix in lower case, ignoring compression: ".jsonl" for "a.JSONL.gz"."""
    name = name.lower().partition("?")[0] if "://" in name else name.lower()
    while name.endswith(COMPRESSED_SUFFIXES):
        name = name.rpartition(".")[0]
    return name[name.rindex(".") :] if "." in name.rpartition("/")[2] else ""


def binary_format(head: bytes) -> str | None:
    for magic, kind in _BINARY.items():
        if head.startswith(magic) and b"\0" in head:
            return kind
    if head.startswith(b"%PDF-"):
        raise BadRecord("not a text file", "this is a PDF. Export its text.")
    return None


def refuse_stand_ins(head: bytes, name: str) -> None:
    """Refuse pointers to data, such as Git LFS's, and formats that can't be read. No `--format` overrides this."""
    for start, message in _NOT_DATA:
        if start.match(head):
            raise BadRecord(CONTAINER, f"this is {message}")
    if suffix_of(name) in DATA_SUFFIXES and _WEB_PAGE.match(head[:200].decode("latin-1").lstrip()):
        raise BadRecord(CONTAINER, "this is a web page, not the data that its name promises. Download it again.")


def refuse_other_zips(members: Collection[str], name: str) -> None:
    """Many programs save their files as ZIP archives, whose members are no documents."""
    if any(part in members for part in _DOCUMENT_PARTS) or suffix_of(name) in (
        ".docx",
        ".pptx",
        ".odt",
        ".odp",
        ".epub",
    ):
        raise BadRecord("not a text file", "this is an Office file or an EPUB. Export its text.")
    if "META-INF/manifest.xml" in members or "[Content_Types].xml" in members:
        raise BadRecord(CONTAINER, f"this is a spreadsheet or another Office file. {_EXPORT}")
    if members and all(member.endswith(".npy") for member in members):
        raise BadRecord(CONTAINER, f"this is a NumPy .npz file. {_EXPORT}")
    if any(map(_PACKAGE_PART.fullmatch, members)):
        raise BadRecord(
            CONTAINER, "this is a program's package or a PyTorch file, not an archive of texts. Leave it out."
        )


def text_format(stream: Peeked, name: str, reading: Reading) -> str:
    """Content that is unmistakable decides; then the name; then the options. What still reads two ways is refused."""
    head, suffix = stream.head.decode(errors="replace").lstrip(), suffix_of(name)
    named_json = suffix in (".json", ".jsonl", ".ndjson")
    if _WIKIEXTRACTOR.match(head):
        return "wikiextractor"
    if (named_json and head.startswith("[")) or _starts_array(head, stream.whole):
        return "json"
    if named_json or (_OBJECT.match(head) and (not reading.says_text or suffix in RECORD_SUFFIXES)):
        return _json_format(head, suffix, reading)
    if "\0" in head and head.count("\0") + head.count("\ufffd") > 1 + len(head) / 100:
        raise BadRecord(
            CONTAINER if suffix in (*DATA_SUFFIXES, *_CONTAINER_SUFFIXES) else "not a text file",
            "this file is binary, and in no format that maskloom reads. If it is text, "
            "convert it to UTF-8, as with iconv, or name its --format." + _IF_IDS * (suffix in (".bin", ".npy")),
        )
    if suffix in (".csv", ".tsv"):
        return suffix[1:]
    if suffix in RECORD_SUFFIXES:
        return "parquet" if suffix == ".parquet" else "arrow"
    if head.startswith("<mediawiki "):
        raise BadRecord(CONTAINER, "this is a MediaWiki dump, whose markup is not prose. Run WikiExtractor on it.")
    if is_fasta(head, suffix):
        return "fasta"
    return _guess(head, suffix, reading)


def _json_format(head: str, suffix: str, reading: Reading) -> str:
    lines = _first_lines(head)
    if head.startswith("{") and len(lines) > 1 and not any(_is_object(line) for line in lines):
        return "json" if not lines[1].startswith("{") else "jsonl"
    # One line that holds all the records is read a record at a time.
    key, dot, _ = reading.text_field.partition(".")
    under_key = dot and re.search(rf'"{re.escape(key)}"\s*:\s*\[', head)
    return "json" if under_key and len(lines) == 1 and suffix not in (".jsonl", ".ndjson") else "jsonl"


def _guess(head: str, suffix: str, reading: Reading) -> str:
    """For a file whose name says nothing. `--document-per` implies text, and a field implies records."""
    lines = _first_lines(head)
    objects = sum(map(_is_object, lines))
    if not reading.says_text and objects * 2 > len(lines):
        return "jsonl"  # with something else on its first line
    if reading.says_text and (objects * 2 > len(lines) or (not objects and _OBJECT.match(head))):
        key = re.escape(reading.text_field.partition(".")[0])
        if re.search(rf'"{key}(\.[^"]*)?"\s*:', head, re.IGNORECASE):
            return _json_format(head, suffix, reading)
        if objects and reading.document_per != "file":
            raise two_ways(f"JSON Lines with no field {reading.text_field!r}", "give its --text-field")
        return "text"
    return "csv" if is_table(head, suffix, reading) else "text"


def _first_lines(head: str) -> list[str]:
    return [line for line in head.split("\n", 20)[:20] if line.strip()]


def _is_object(line: str) -> bool:
    try:
        return line.startswith("{") and isinstance(json.loads(line), dict)
    except (ValueError, RecursionError):
        return False


def _starts_array(head: str, whole: bool) -> bool:
    start = _ARRAY.match(head)
    if not start:
        return False
    if _OBJECT.match(head, start.end()):
        return True
    try:
        json.loads(head)
    except json.JSONDecodeError as error:
        return not whole and (error.msg.startswith("Unterminated") or error.pos > len(head) - 8)
    except (ValueError, RecursionError):
        return False
    return True
