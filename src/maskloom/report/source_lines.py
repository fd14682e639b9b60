"""The line of a plain-text file on which a row starts. A corpus stores only where each document starts."""

import re
from bisect import bisect_right
from dataclasses import replace
from functools import lru_cache
from pathlib import Path

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.stream.mix import Data, Mix
from maskloom.stream.readers import Source

_LARGEST_FILE = 1 << 26
_RECORD_FILE = re.compile(r"\.(jsonl?|ndjson|csv|tsv|parquet|arrow|mds)(\.\w+)?$", re.IGNORECASE)


def with_real_lines(sources: list[Source], data: Data) -> list[Source]:
    """Give each plain-text source the line of its first token, or None if that can't be found. Records keep theirs."""
    found = []
    for source in sources:
        corpus = data.parts[source.part][0] if isinstance(data, Mix) and source.part is not None else data
        if isinstance(corpus, Corpus) and _may_span_lines(source, corpus):
            source = replace(source, line=_line_of(source, corpus))
        found.append(source)
    return found


def _may_span_lines(source: Source, corpus: Corpus) -> bool:
    if source.file is None or source.line is None:
        return False
    if not corpus.manifest:  # several corpora as one
        return not _RECORD_FILE.search(source.file)
    notes = {note for build in corpus.manifest["builds"] for note in build["account"]["files"]}
    plain = {note for note in notes if note.startswith("as plain text") and not note.endswith("per line")}
    return bool(plain) and (plain == notes or not _RECORD_FILE.search(source.file))


def _line_of(source: Source, corpus: Corpus) -> int | None:
    """Tokenizes the file again, which also shows whether it still holds this text."""
    assert source.file is not None and source.line is not None
    try:
        path = Path(source.file)
        if not path.is_file() or path.stat().st_size > _LARGEST_FILE:
            return None
        lines = _lines(path, path.stat().st_mtime_ns)[source.line - 1 :]
    except (OSError, ValueError):
        return None

    def tokens_of(count: int) -> np.ndarray:
        return corpus.tokenizer.encode("\n".join(lines[:count]).rstrip())

    most = 1
    while most < len(lines) and len(tokens_of(most)) <= source.start:
        most *= 2
    count = bisect_right(range(min(most, len(lines))), source.start, most // 2, key=lambda count: len(tokens_of(count)))
    same = np.array_equal(tokens_of(count)[: source.start + 1], corpus[source.document][: source.start + 1])
    return source.line + count - 1 if same else None


@lru_cache(1)
def _lines(path: Path, modified: int) -> list[str]:
    return path.read_bytes().decode("utf-8-sig").replace("\r\n", "\n").split("\n")
