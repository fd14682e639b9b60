import subprocess
import sys

import numpy as np
import pytest

import maskloom as ml
from maskloom.corpus.shard import Origin, Shard
from maskloom.rows import windows
from tests import toy
from tests.array_corpora import write_manifest
from tests.support import move_cache


@pytest.fixture
def cached(tmp_path, monkeypatch):
    """The files of counts, with every corpus thought large enough to have one."""
    monkeypatch.setattr(windows, "MIN_CACHED_TOKENS", 0)
    move_cache(monkeypatch, "rows", tmp_path)
    return lambda: list(tmp_path.iterdir())


def test_counts_are_cached_for_each_recipe_and_not_redone(cached, monkeypatch):
    accounts = [ml.Loader(toy.sample(), seq_len).account for seq_len in (16, 32)]
    assert len(cached()) == 2
    monkeypatch.setattr(windows.RowPlan, "count", None)
    assert [ml.Loader(toy.sample(), seq_len, seed=5).account for seq_len in (16, 32)] == accounts


@pytest.mark.parametrize(
    "damage", [lambda data: data[:-9], lambda data: data[:24] + b"\x01" + data[25:], lambda data: b""]
)
def test_damaged_counts_are_redone(damage, cached):
    account = ml.Loader(toy.sample(), 16).account
    cached()[0].write_bytes(damage(cached()[0].read_bytes()))
    assert ml.Loader(toy.sample(), 16).account == account


class SparseShard(Shard):
    """Three billion tokens, in a file that takes no room."""

    def __init__(self, path):
        super().__init__("sparse", 3000, 3 * 10**9)
        self.map = np.memmap(path, np.uint16, "w+", shape=self.num_tokens)
        self.map[-3:] = 7, 8, 9

    def load(self, name):
        return {"tokens": self.map, "sentences": np.arange(3001) * 10**6, "documents": np.arange(3001)}[name]

    def origin(self, document):
        return Origin(None, None, None)


def test_offsets_past_2_to_the_31_are_read_whole(tmp_path, cached):
    corpus = ml.Corpus([SparseShard(tmp_path / "tokens")], toy.tokenizer(), digest="sparse")
    assert {block.end - block.first for block in corpus.blocks()} == {1, 2}
    loader = ml.Loader(
        corpus, 10_000, 1, rows=ml.Chunks(frame=False, ends="fixed"), objective=ml.Causal(), shuffle=False
    )
    assert loader.num_rows == 300_000
    assert loader.batch_at(299_999)["input_ids"][0, -4:].tolist() == [0, 7, 8, 9]
    assert [(source.document, source.end) for source in loader.sources(299_999)[0]] == [(2999, 10**6)]


def test_5000_shards_load_with_256_descriptors():
    corpus = toy.corpus([[[5, 6], [7]]])
    (entry,) = corpus.manifest["shards"]
    for number in range(5000):
        (corpus.path / "shards" / str(number)).symlink_to(entry["name"])
    write_manifest(corpus.path, toy.tokenizer(), [{**entry, "name": str(number)} for number in range(5000)])
    script = (
        "import resource, sys, maskloom as ml\n"
        "resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))\n"
        "print(sum(batch['attention_mask'].sum() for batch in ml.Loader(ml.open(sys.argv[1]), 8, 100)))"
    )
    assert int(subprocess.check_output([sys.executable, "-c", script, corpus.path], timeout=200)) == 5000 * 5
