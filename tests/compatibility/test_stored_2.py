"""What version 0.2 stored still opens, and gives the same rows. The files under v2 are never made again."""

import hashlib
import json
from itertools import islice
from pathlib import Path

import numpy as np
import pytest

import maskloom as ml
from maskloom.corpus.stored import verify_corpus
from tests import toy

V2 = Path(__file__).with_name("v2")
LANGUAGES = ["en", "en", "de", None, "mt"] * 12

STAGES = [
    ml.Stage(tokens=900, seq_len=16, batch_size=ml.Ramp(2, 4, over_rows=20), objective=ml.MLM(rate=0.3)),
    ml.Stage(tokens=2500, seq_len=48, rows=ml.Sentences(pack=True), exponent=0.3),
    ml.Stage(tokens=1500, rows=ml.Pairs(task="sop"), weights={"de": 0.8, "mt": 0.2}),
]
CASES = {
    "stored words": lambda corpus: (corpus, {"objective": ml.MLM(unit="word")}),
    "no separator": lambda corpus: (corpus, {"rows": ml.Chunks(across_documents=True, add_separator=False)}),
    "next token": lambda corpus: (corpus, {"objective": ml.MLM(next_token=True), "rows": ml.Sentences(pack=True)}),
    "diffusion": lambda corpus: (corpus, {"objective": ml.Diffusion(), "rows": ml.Sentences(pack=True)}),
    "spans": lambda corpus: (corpus, {"objective": ml.SpanCorruption(), "layout": "hf"}),
    "view": lambda corpus: (corpus.where({"lang": ["en", "de"], "quality": {"min": 0.3}}), {}),
    "held out by tokens": lambda corpus: (corpus.split(tokens=800)[1], {}),
    "mix by tokens": lambda corpus: (ml.Mix.from_column(corpus, "lang", exponent=0.5), {}),
    "stages": lambda corpus: (ml.Mix.from_column(corpus, "lang"), {"stages": STAGES, "last": "pad"}),
}


def loader_for(case):
    data, options = CASES[case](ml.open(V2 / "corpus"))
    return ml.Loader(data, 48, 4, **{"layout": "segments", "seed": 7, "shuffle_window": 2, "last": "wrap", **options})


def digest(loader):
    arrays = (array for batch in islice(loader, 80) for array in batch.values())
    return hashlib.sha256(b"".join(np.asarray(array, "<f8").tobytes() for array in arrays)).hexdigest()[:16]


@pytest.mark.filterwarnings("ignore:.*nothing marks where they meet")
@pytest.mark.parametrize("case", CASES)
def test_a_saved_state_resumes_on_the_golden_rows(case):
    saved, loader = json.loads((V2 / "streams.json").read_text())[case], loader_for(case)
    loader.load_state_dict(saved["state"])
    assert loader.position == saved["state"]["position"] > 0
    assert digest(loader) == saved["digest"]


def test_the_corpus_opens_with_its_columns_words_and_checksums():
    verify_corpus(V2 / "corpus")
    corpus = ml.open(V2 / "corpus")
    assert [[sentence.tolist() for sentence in corpus.sentences(index)] for index in range(60)] == toy.documents(60)
    assert corpus.column("lang").tolist() == LANGUAGES
    assert corpus.column("quality").tolist() == [number / 60 for number in range(60)]
    assert corpus.has_words and all(shard.has_checksums for shard in corpus.shards)


def test_exported_mds_builds_into_the_same_documents(tmp_path):
    corpus = ml.open(V2 / "corpus")
    built = ml.build(V2 / "mds", tmp_path / "corpus", tokenizer=corpus.tokenizer, tokens_field="input_ids")
    assert [built[index].tolist() for index in range(len(built))] == [corpus[index].tolist() for index in range(60)]
