"""What a release stored still opens, and gives the same rows. The files under v1 are never made again."""

import hashlib
import json
import shutil
from itertools import islice
from pathlib import Path

import pytest

import maskloom as ml
from maskloom.corpus.shard import Block
from maskloom.corpus.stored import verify_corpus
from tests import toy

V1 = Path(__file__).with_name("v1")

ROWS = {
    "sentences": ml.Sentences(),
    "short sentences": ml.Sentences(short_prob=0.3, min_tokens=3),
    "packed sentences": ml.Sentences(pack=True, max_per_row=3),
    "chunks": ml.Chunks(),
    "packed chunks": ml.Chunks(pack=True),
    "full chunks": ml.Chunks(across_documents=True, tail="drop", frame=False),
    "nsp": ml.Pairs(),
    "packed nsp": ml.Pairs(pack=True),
    "sop": ml.Pairs(task="sop"),
}
WEIGHTS = {f"w{id}{ending}": id for id in toy.WORDS for ending in ("", "p205", "p210p210")}
OBJECTIVES = {
    "token": ml.MLM(),
    "word": ml.MLM(unit="word", rate=ml.Ramp(0.4, 0.1, over_rows=500)),
    "span": ml.MLM(unit="span", rate=0.3),
    "bernoulli": ml.MLM(count="bernoulli", max_predictions=6),
    "weighted": ml.MLM(word_weights=WEIGHTS, power=-0.5),
    "all occurrences": ml.MLM(word_weights=WEIGHTS, all_occurrences=True),
    "causal": ml.Causal(),
    # Seeding and raw bits are what NumPy promises to keep.
    "custom": ml.Custom(
        lambda tokens, words, sequences, rng: (tokens, (words + sequences + rng.bit_generator.random_raw() % 99) % 256)
    ),
}
DATA = {
    "whole": lambda corpus: corpus,
    "held out": lambda corpus: corpus.split(0.3, seed=1)[1],
    "mix": lambda corpus: ml.Mix(dict(zip("ab", zip(corpus.split(0.5), (0.7, 0.3), strict=True), strict=True))),
}
CASES = [
    *(f"whole/{rows}/{objective}" for rows in ROWS for objective in OBJECTIVES),
    "held out/nsp/token",
    "mix/packed sentences/word",
]


def loader_for(case, batch_size=8):
    data, rows, objective = case.split("/")
    options = {"layout": "segments", "seed": 7, "shuffle_window": 2, "last": "wrap"}
    return ml.Loader(
        DATA[data](ml.open(V1 / "corpus")), 48, batch_size, rows=ROWS[rows], objective=OBJECTIVES[objective], **options
    )


def digest(loader):
    """Of the next rows, which run into the following epoch."""
    arrays = (array for batch in islice(loader, 40) for array in batch.values())
    return hashlib.sha256(b"".join(array.astype("<i4").tobytes() for array in arrays)).hexdigest()[:16]


@pytest.mark.filterwarnings("ignore:word_weights covers")
@pytest.mark.parametrize("case", CASES)
def test_a_saved_state_resumes_on_the_golden_rows(case):
    saved, loader = json.loads((V1 / "streams.json").read_text()), loader_for(case)
    state = saved["states"][case.rsplit("/", 1)[0]]
    loader.load_state_dict(state)
    if "parts" in state:  # saved as lists now, whose keys don't depend on the names
        state["parts"] = [
            [name, *map(part.get, ("position", "data", "tokenizer"))] for name, part in state["parts"].items()
        ]
    assert loader.state_dict() == state
    assert digest(loader) == saved["digests"][case]


def test_blocks_fall_where_they_did():
    corpus = toy.corpus([[[5] * 100_000]] * 42)
    assert list(corpus.blocks()) == [Block(0, 0, 11), Block(0, 11, 21), Block(0, 21, 32), Block(0, 32, 42)]
    assert len(list(corpus.split(0.5)[1].blocks())) == 2
    loader = ml.Loader(corpus, 8192, rows=ml.Chunks(across_documents=True, frame=False))
    assert loader.account.framing == 41  # one block, at this length


def test_the_corpus_opens_whole_and_takes_more(tmp_path):
    verify_corpus(V1 / "corpus")
    corpus = ml.open(shutil.copytree(V1 / "corpus", tmp_path / "corpus"))
    assert [[sentence.tolist() for sentence in corpus.sentences(index)] for index in range(60)] == toy.documents(60)
    origins = [corpus.origin(index) for index in (0, 59)]
    assert [(origin.file, origin.line, origin.id) for origin in origins] == [
        ("toy.jsonl", 1, 1000),
        ("toy.jsonl", 60, "n59"),
    ]
    longer = ml.build([{"text": "w5 w6"}], corpus.path, tokenizer=corpus.path, split="line", append=True)
    assert (len(longer), longer[60].tolist()) == (61, [5, 6])
