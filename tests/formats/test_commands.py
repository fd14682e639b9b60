"""`export`, `verify`, `show` and `stats` on every format."""

import json

import pytest
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from tests import toy
from tests.formats import naive
from tests.formats.support import flip
from tests.formats.test_tfrecord import PACK
from tests.support import maskloom

FORMATS = ["tfrecord", "hdf5", "jsonl", "raw", "megatron"]


def run(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


@pytest.mark.parametrize("format", FORMATS)
def test_every_command_takes_what_export_wrote(tmp_path, format):
    written = json.loads(run("export", toy.sample().path, "seq_len=32", "-o", tmp_path, "--format", format, "--json"))
    checked = json.loads(run("verify", tmp_path, "--json"))
    assert (checked["format"], checked["tokens"], checked["unchecked"]) == (format, written["tokens"], [])
    assert (checked.get("records"), checked.get("targets")) == (written.get("rows"), written.get("targets"))
    assert "[CLS]" in run("show", tmp_path)
    assert str(written.get("rows", 200)) in run("stats", tmp_path, "--json")


@pytest.mark.parametrize("format", FORMATS)
def test_verify_catches_a_changed_bit_in_any_file_of_an_export(tmp_path, format):
    ml.export(ml.Loader(toy.sample(), 32), tmp_path, format)
    for path in tmp_path.iterdir():
        at = path.stat().st_size // 2
        flip(path, at)
        with pytest.raises(ml.DataError, match=path.stem):
            run("verify", tmp_path)
        flip(path, at)
    assert run("verify", tmp_path).startswith(f"no faults: {format}, ")


def test_show_and_stats_need_no_tokenizer_and_no_targets(tmp_path):
    naive.write_tfrecord(tmp_path / "plain", naive.bert_rows(3))
    naive.write_tfrecord(tmp_path / "packed", [PACK])
    (tmp_path / "0.npy").write_bytes(bytes([0, 0, 1, 0, 0, 0, 77, 0]))
    for arguments in (["plain"], ["packed"], ["0.npy", "data.seq_len=1", "data.masked=false"]):
        for command in ("show", "stats", "verify"):
            assert run(command, tmp_path / arguments[0], *arguments[1:])
    assert "77" in run("show", tmp_path / "0.npy", "data.seq_len=1", "data.masked=false")


def test_verify_says_what_it_could_not_check_and_finds_ids_outside_the_vocabulary(tmp_path):
    rows, vocabulary = naive.bert_rows(5), toy.sample().path
    rows[3]["masked_lm_ids"][0] = 256
    naive.write_hdf5(tmp_path / "a.hdf5", rows)
    output = run("verify", tmp_path / "a.hdf5")
    assert "5 records" in output and "give --tokenizer" in output and "checksum" in output
    with pytest.raises(ml.DataError, match=r"a.hdf5, record 4: the id 256"):
        run("verify", tmp_path / "a.hdf5", "--tokenizer", vocabulary)
    naive.write_megatron(tmp_path / "b", [[[5]], [[6], [-1]]], code=4)
    with pytest.raises(ml.DataError, match=r"b.bin, document 2: token id"):
        run("verify", tmp_path / "b", "--tokenizer", vocabulary)


def test_verify_checks_a_corpus_and_fails_with_one_line():
    corpus = toy.corpus(toy.documents(5))
    assert "5 documents" in run("verify", corpus.path)
    flip(next(corpus.path.glob("shards/*/tokens.npy")), -2)
    result = maskloom("verify", corpus.path)
    assert result.returncode == 1 and not result.stdout
    assert "tokens.npy: does not match its checksum" in result.stderr and "Traceback" not in result.stderr
