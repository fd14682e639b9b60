"""Files of ids that `ml.open` can't serve as they are, and the build command that makes a corpus of them."""

import io
import os
import re
import shlex
from contextlib import suppress
from itertools import islice
from pathlib import Path

from maskloom.corpus.stored import is_corpus
from maskloom.errors import DataError, Error
from maskloom.formats.exported import read_export
from maskloom.formats.finding import first_path
from maskloom.inputs.readers import mds
from maskloom.inputs.readers.flat_ids import DATATROVE, NUMPY_MAGIC, is_llm_c
from maskloom.inputs.ready_ids import likely_dtype
from maskloom.storage.files import map_file
from maskloom.storage.streams import Peeked, decompressed
from maskloom.storage.walking import expand_home, glob_paths, walk

_FILES_TRIED = 8
_MDS = {"format": "mds"}
_ID_FIELDS = ("input_ids", "tokens", "token_ids", "ids")
_JSON_IDS = re.compile(rb'"input_ids"\s*:\s*\[')


def with_build_advice(error: Error, given: object, tokenizer: object) -> Error:
    """The error to raise: `error` itself, or one that gives a build command if the files need building."""
    name = first_path(given)
    command = None if name is None else _build_command(expand_home(name), tokenizer)
    if command is None:
        return error
    if "--format" in command:  # guessed from the file's name alone, so the first error may be right
        return type(error)(f"{error} If it is another tool's bare ids, make a corpus of them: {shlex.join(command)}")
    return DataError(f"{command[2]}: is read by a build. Make a corpus of it, and open that: {shlex.join(command)}")


def _build_command(name: str, tokenizer: object) -> list[str] | None:
    """The `maskloom build` command for a path or glob whose first files are ids or MDS. Otherwise None."""
    with suppress(Exception):  # for a damaged file, each decompressor raises its own errors
        folder = os.path.dirname(name) or "." if os.path.basename(name) == mds.INDEX else name
        if os.path.isdir(folder) and (is_corpus(folder) or (read_export(Path(folder)) or _MDS)["format"] != "mds"):
            return None
        entries = (entry.path for entry in walk(folder, is_corpus, DataError))
        paths = entries if os.path.isdir(folder) else glob_paths(name) or [name]
        for path in filter(Path.is_file, map(Path, islice(paths, _FILES_TRIED))):
            options = _options_for(path)
            if options is not None:
                named = os.fspath(tokenizer) if isinstance(tokenizer, str | os.PathLike) else _made_by(path)
                return ["maskloom", "build", name, "-o", "new.corpus", "--tokenizer", named, *options]
    return None


def _made_by(path: Path) -> str:
    with suppress(OSError, UnicodeError):
        return Path(f"{path}.metadata").read_text("utf-8").partition("\n")[0].rpartition("|")[0] or "TOKENIZER"
    return "TOKENIZER"


def _options_for(path: Path) -> list[str] | None:
    data = map_file(path)
    head = data[: 1 << 14].tobytes()
    if path.suffix == DATATROVE or is_llm_c(head):
        return []
    if mds.SHARD_NAME.fullmatch(path.name):
        with open(path, "rb") as file:
            stream = io.BufferedReader(decompressed(Peeked(file)))
            columns, _ = mds.read_columns(stream.read, 1 << 28)
        encodings = dict(zip(columns.column_names, columns.column_encodings, strict=True))
        if field := next((name for name in _ID_FIELDS if name in encodings), None):
            return ["--tokens-field", field, *(["--dtype", "int64"] if encodings[field] == "bytes" else [])]
        texts = [name for name, encoding in encodings.items() if encoding == "str"]
        return [] if "text" in texts or not texts else ["--text-field", texts[0]]
    if path.suffix in (".bin", ".npy") and head and not path.with_suffix(".idx").exists():
        return ["--format", "ids", *([] if head.startswith(NUMPY_MAGIC) else ["--dtype", likely_dtype(head)])]
    # Arrow names its columns at the start, Parquet at the end, and JSON in every line.
    with open(path, "rb") as file:
        text = decompressed(Peeked(file)).head + data[-(1 << 16) :].tobytes()
    in_table = path.suffix in (".parquet", ".arrow", ".feather") and b"input_ids" in text
    in_json = text.lstrip().startswith((b"{", b"[")) and _JSON_IDS.search(text)
    return ["--tokens-field", "input_ids"] if in_table or in_json else None
