"""`ml.open`: telling data by its content."""

from pathlib import Path
from typing import Any

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.stored import open_corpus
from maskloom.formats.records import Records
from maskloom.tokenizer import Tokenizer


def open(path: Any, tokenizer: Any = None, format: str | None = None) -> Corpus | Records:
    return open_corpus(Path(path), None if tokenizer is None else Tokenizer(tokenizer))
