"""A tiny real WordPiece tokenizer, and corpora made straight from ids."""

import random
import tempfile
from functools import cache
from itertools import chain, pairwise
from pathlib import Path

import numpy as np

import maskloom as ml
from maskloom.corpus.manifest import read_manifest, seal
from tests.array_corpora import write_corpus

PAD, UNK, CLS, SEP, MASK = range(5)
WORDS = range(5, 205)
PIECES = range(205, 255)
"""These continue a word."""
VOCABULARY = [
    *("[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]"),
    *(f"w{id}" for id in WORDS),
    *(f"##p{id}" for id in PIECES),
    "[unused0]",
]

_scratch = tempfile.TemporaryDirectory()


def new_folder():
    return Path(tempfile.mkdtemp(dir=_scratch.name))


@cache
def tokenizer():
    path = new_folder() / "vocab.txt"
    path.write_text("\n".join(VOCABULARY) + "\n")
    return ml.Tokenizer(path)


def arrays(documents):
    """A document is a list of sentences, and a sentence a list of ids."""
    sentences = list(chain.from_iterable(documents))
    tokens = np.array(list(chain.from_iterable(sentences)), np.int64)
    return tokens, np.cumsum([0, *map(len, sentences)]), np.cumsum([0, *map(len, documents)])


def corpus(documents, shards=1, with_tokenizer=None):
    """Every shard is a block of its own."""
    edges = [len(documents) * shard // shards for shard in range(shards + 1)]
    parts = [arrays(documents[first:end]) for first, end in pairwise(edges)]
    return write_corpus(new_folder(), with_tokenizer or tokenizer(), parts)


def documents(count, seed=0, sentences=8, words=14):
    """Only `random.random` is promised to stay the same between versions of Python."""
    rng = random.Random(seed)

    def pick(choices):
        return choices[int(rng.random() * len(choices))]

    def sentence():
        return [
            id
            for _ in range(pick(range(1, words + 1)))
            for id in (pick(WORDS), *[pick(PIECES)] * pick((0, 0, 0, 1, 2)))
        ]

    return [[sentence() for _ in range(pick(range(1, sentences + 1)))] for _ in range(count)]


@cache
def sample(count=200, shards=1, seed=0):
    return corpus(documents(count, seed), shards)


def rows(loader, count=None, start=0):
    """Labelled Examples: a whole epoch, unless told."""
    return loader.row_maker.at(start + np.arange(loader.num_rows if count is None else count))


def sequences(examples):
    """For each row, the original tokens of each of its sequences."""
    return [
        [tokens[start:end].tolist() for start, end in pairwise(bounds) if end > start]
        for tokens, bounds in zip(examples.tokens, examples.bounds, strict=True)
    ]


def fingerprints(batches):
    """Each row of `hf` batches that is not filler, as bytes."""
    return [
        inputs.tobytes() + labels.tobytes()
        for batch in batches
        for inputs, labels, mask in zip(batch["input_ids"], batch["labels"], batch["attention_mask"], strict=True)
        if mask.any()
    ]


def drop_checksums(folder):
    """As release 1 wrote corpora."""
    manifest = read_manifest(folder)
    for entry in manifest["shards"]:
        for name in ("checksums.npy", "token_sums.npy"):
            del entry["files"][name]
            (folder / "shards" / entry["name"] / name).unlink()
    (folder / "manifest.json").write_bytes(seal(manifest))
    return folder
