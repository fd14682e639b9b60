"""Damage is never served, exported or merged."""

import hashlib
import random
import shutil

import numpy as np
import pytest
import xxhash
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from maskloom.corpus.manifest import read_manifest
from tests import toy
from tests.compatibility.test_stored import V1
from tests.toy import fingerprints

RECIPES = {
    "sentences": {},
    "cut between words": {"seq_len": 8},
    "pairs": {"rows": ml.Pairs(), "objective": ml.MLM(unit="word")},
    "causal": {"rows": ml.Chunks(across_documents=True), "objective": ml.Causal()},
}


@pytest.fixture
def folder():
    return toy.corpus(toy.documents(1500)).path


@pytest.fixture
def old(tmp_path):
    return shutil.copytree(V1 / "corpus", tmp_path / "old")


def flip(path, place, bit=0):
    """In place, so flipping again mends it."""
    data = np.memmap(path, np.uint8, "r+")
    data[place] ^= 1 << bit
    data.flush()


def array_file(folder, name):
    return min(folder.glob(f"shards/*/{name}.npy"))


def loader(data, **recipe):
    return ml.Loader(data, **{"seq_len": 32, "batch_size": 256, "last": "pad", **recipe})


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).output


def test_the_tables_are_as_the_manual_defines_them(folder):
    names = ["tokens", "sentences", "documents", "hashes", "origins", "labels"]
    files = [array_file(folder, name).read_bytes() for name in names]
    expected = [xxhash.xxh3_64_intdigest(data[at : at + 65536]) for data in files for at in range(0, len(data), 65536)]
    assert np.load(array_file(folder, "checksums")).tolist() == expected

    def words(data):
        return [int.from_bytes(data[at : at + 4], "little") for at in range(0, 512, 4)]

    factors, sums = words(hashlib.shake_128(b"maskloom token sums").digest(512)), []
    for at in range(0, len(files[0]), 512):
        products = (word * (factor | 1) for word, factor in zip(words(files[0][at : at + 512]), factors, strict=True))
        total = (0x1E3779B97F4A7C15 + sum(products)) % 2**64
        sums.append((total ^ total >> 32) % 2**32)
    assert np.load(array_file(folder, "token_sums")).tolist() == sums


@pytest.mark.parametrize("recipe", RECIPES)
@pytest.mark.parametrize("name", ["tokens", "sentences", "documents", "hashes", "checksums", "token_sums"])
def test_no_flipped_bit_reaches_a_batch(folder, name, recipe):
    def epochs():
        return [fingerprints(loader(side, **RECIPES[recipe])) for side in ml.open(folder).split(0.5)]

    path, places = array_file(folder, name), random.Random(0)
    clean, size = epochs(), path.stat().st_size
    for place in (128, size - 1, *(places.randrange(128, size) for _ in range(3))):
        flip(path, place, bit := places.randrange(8))
        try:
            assert epochs() == clean
            assert name == "checksums"  # of a range that a loader does not read
        except ml.DataError as error:
            assert "maskloom verify" in str(error)
            assert name in ("checksums", "token_sums") or path.name in str(error)
        flip(path, place, bit)


def test_wide_tokens_and_mixes_are_checked_too(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*toy.VOCABULARY, *(f"x{id}" for id in range(70_000))]))
    corpus = toy.corpus(toy.documents(40), 2, ml.Tokenizer(tmp_path / "vocab.txt"))
    mixed = ml.Mix({"a": (corpus, 1), "b": (corpus, 1)})
    assert len(fingerprints([loader(mixed, batch_size=1000).batch_at(0)])) == 1000
    flip(array_file(corpus.path, "tokens"), 2000)
    with pytest.raises(ml.DataError, match=r"tokens\.npy"):
        loader(ml.Mix({"a": (ml.open(corpus.path), 1)}), batch_size=1000).batch_at(0)


def test_only_what_is_read_is_checked(folder):
    first, tokens = fingerprints([loader(ml.open(folder), shuffle=False).batch_at(0)]), array_file(folder, "tokens")
    flip(tokens, tokens.stat().st_size - 2)
    corpus = ml.open(folder)
    assert fingerprints([loader(corpus, shuffle=False, rows=ml.Sentences(), seq_len=32).batch_at(0)]) == first
    assert corpus[0].tolist() == toy.arrays(toy.documents(1))[0].tolist()


@pytest.mark.parametrize(
    ("name", "use"),
    [
        ("tokens", lambda corpus, out: corpus[0]),
        ("tokens", lambda corpus, out: corpus.document_frequencies()),
        ("tokens", lambda corpus, out: ml.export(corpus, out, "megatron")),
        ("tokens", lambda corpus, out: ml.export(loader(corpus), out, "raw")),
        ("tokens", lambda corpus, out: ml.merge([corpus], out)),
        ("origins", lambda corpus, out: corpus.origin(0)),
        ("origins", lambda corpus, out: list(loader(corpus, layout="triple"))),
        ("labels", lambda corpus, out: corpus.origin(0)),
        ("hashes", lambda corpus, out: ml.build(["w5"], corpus.path, split="line", append=True, dedupe=True)),
    ],
)
def test_nor_does_one_reach_anything_else(old, tmp_path, name, use):
    run("verify", old, "--add-checksums")
    flip(array_file(old, name), 130)
    with pytest.raises(ml.DataError, match=rf"{name}\.npy"):
        use(ml.open(old), tmp_path / "out")


@pytest.mark.parametrize("format", ["raw", "megatron"])
def test_export_checks_whole_files_where_there_are_no_ranges(old, tmp_path, format):
    def export(path, name):
        data = ml.open(path)
        return ml.export(data if format == "megatron" else loader(data), tmp_path / name, format)

    (file,) = export(old, "first").files
    flip(array_file(old, "tokens"), 130)
    flip(file.with_suffix(".bin") if format == "megatron" else file, 0)
    for damaged in (old, tmp_path / "first"):
        with pytest.raises(ml.DataError, match="checksum"):
            export(damaged, "second")
    assert not (tmp_path / "second").exists()


def test_an_old_corpus_takes_checksums_and_stays_the_same_corpus(old, tmp_path):
    before, opened = read_manifest(old), loader(ml.open(old))
    assert "--add-checksums" in run("verify", old)
    assert all(shard.has_checksums for shard in ml.merge([old], tmp_path / "merged").shards)
    assert "4 shards given checksums" in run("verify", old, "--add-checksums")
    assert "--add-checksums" not in run("verify", old)
    after = read_manifest(old)
    assert (after["digest"], after["version"], after["required_features"]) == (before["digest"], 1, [])
    assert after["shards"] == ml.merge([old], tmp_path / "merged").manifest["shards"]
    assert fingerprints(opened) == fingerprints(loader(ml.open(old)))


def test_damage_is_not_sealed_in(old):
    flip(array_file(old, "tokens"), 130)
    with pytest.raises(ml.DataError, match=r"tokens\.npy"):
        run("verify", old, "--add-checksums")
    assert read_manifest(old) == read_manifest(V1 / "corpus")


@pytest.mark.parametrize("damage", [lambda path: path.unlink(), lambda path: flip(path, 200)])
def test_the_advice_for_lost_or_damaged_sums_works(folder, damage):
    clean = fingerprints(loader(ml.open(folder)))
    damage(array_file(folder, "token_sums"))
    with pytest.raises(ml.DataError, match="verify --add-checksums"):
        list(loader(ml.open(folder)))
    run("verify", folder, "--add-checksums")
    assert fingerprints(loader(ml.open(folder))) == clean
