"""`ml.build`."""

import glob
import gzip
import json
import os
from pathlib import Path
from typing import Any

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.stored import is_corpus, open_corpus
from maskloom.corpus.writer import write_corpus
from maskloom.tokenizer import Tokenizer


def _texts(inputs: Any, field: str) -> Any:
    for item in sorted(map(Path, glob.glob(str(inputs)))) if isinstance(inputs, str | os.PathLike) else inputs:
        if not isinstance(item, Path):
            yield item if isinstance(item, str) else item[field]
        elif ".json" in item.name:
            with (gzip.open if item.suffix == ".gz" else open)(item, "rb") as file:
                yield from (json.loads(line)[field] for line in file if line.strip())
        else:
            yield item.read_text()


def build(
    inputs: Any,
    output: Any,
    *,
    tokenizer: Any,
    text_field: str = "text",
    split: str = "sentence",
    workers: int | None = None,
    shard_tokens: int = 1 << 28,
) -> Corpus:
    if is_corpus(output):
        return open_corpus(output)
    tokenizer = Tokenizer(tokenizer)
    tokens, sentences, documents = tokenizer.encode_documents(list(_texts(inputs, text_field)), split)
    documents = np.unique(documents)
    starts, shards, first = sentences[documents], [], 0
    while first < len(documents) - 1:
        end = min(int(np.searchsorted(starts, starts[first] + shard_tokens)), len(documents) - 1)
        offsets = sentences[documents[first] : documents[end] + 1] - starts[first]
        shards.append((tokens[starts[first] : starts[end]], offsets, documents[first : end + 1] - documents[first]))
        first = end
    return write_corpus(output, tokenizer, shards)
