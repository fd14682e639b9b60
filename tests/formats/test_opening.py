import os
import subprocess
import sys

import pytest

import maskloom as ml
from tests import toy
from tests.formats import naive
from tests.formats.support import as_rows, documents_of

ROWS = naive.bert_rows(12)


def test_folders_and_globs_are_read_in_natural_order_and_lists_in_theirs(tmp_path):
    for number, row in enumerate(ROWS):
        naive.write_tfrecord(tmp_path / f"part-{number}", [row])
    for name in ("README.md", "vocab.txt", ".hidden", "_SUCCESS", "part-1.idx"):
        (tmp_path / name).write_text("notes\n")
    for path in (tmp_path, f"{tmp_path}/", tmp_path / "part-*", f"{tmp_path}/**", tmp_path.glob("part-*[0-9]")):
        assert as_rows(ml.open(path)) == ROWS
    assert as_rows(ml.open([tmp_path / "part-10", f"{tmp_path}/part-2"])) == [ROWS[10], ROWS[2]]
    with pytest.warns(ml.DataWarning, match="named more than once"):
        assert len(ml.open([tmp_path, tmp_path / "part-2"])) == 12


def test_a_damaged_or_empty_file_in_a_folder_is_not_passed_over_in_silence(tmp_path):
    naive.write_tfrecord(tmp_path / "a.tfrecord", ROWS)
    (tmp_path / "b.tfrecord").touch()
    with pytest.warns(ml.DataWarning, match="b.tfrecord: is empty"):
        assert len(ml.open(tmp_path)) == 12
    assert as_rows(ml.open([tmp_path / "b.tfrecord", tmp_path / "a.tfrecord"])) == ROWS
    for content in (bytes(100), b"<html>Not found</html>"):
        (tmp_path / "b.tfrecord").write_bytes(content)
        with pytest.raises(ml.DataError, match=r"b.tfrecord"):
            ml.open(tmp_path)


def test_content_and_not_the_name_tells_the_format(tmp_path):
    for number, write in enumerate(naive.WRITERS.values()):
        write(tmp_path / f"{number}.data", ROWS)
        assert as_rows(ml.open(tmp_path / f"{number}.data", toy.tokenizer())) == ROWS
    with pytest.raises(ml.DataError, match="several formats"):
        ml.open(tmp_path)
    assert ml.open(tmp_path, format="hdf5").paths == [tmp_path / "1.data"]


def test_mistakes_get_their_remedy(tmp_path):
    (tmp_path / "wiki.jsonl").write_text('{"text": "Hello."}\n')
    os.mkfifo(tmp_path / ".pipe")
    corpus = toy.sample().path
    for path, options, message in [
        (tmp_path / "wiki.jsonl", {}, "maskloom build"),
        (tmp_path, {}, "maskloom build"),
        (tmp_path / "absent*", {}, "no such file"),
        (tmp_path / ".pipe", {}, "not a regular file"),
        (tmp_path / ".pipe", {"format": "tfrecord"}, "not a regular file"),
        (tmp_path / "wiki.jsonl", {"format": "tfrecord"}, "record 1"),
        (tmp_path / "wiki.jsonl", {"format": "hdf5"}, "can't be read as HDF5"),
        (tmp_path / "wiki.jsonl", {"format": "corpus"}, "not a corpus"),
        (tmp_path, {"format": "tfrecords"}, "Did you mean 'tfrecord'"),
        ("s3://bucket/a.tfrecord", {"format": "tfrecord"}, "mounted file system"),
        ([], {}, "must be a path"),
        (None, {}, "must be a path"),
        (corpus, {"seq_len": 128}, "holds documents"),
        (corpus, {"format": "raw"}, "is corpus"),
    ]:
        with pytest.raises(ml.Error, match=message):
            ml.open(path, **options)


@pytest.mark.parametrize("format", ["tfrecord", "megatron"])
def test_an_exported_file_is_not_opened_as_another_format(tmp_path, format):
    (file,) = ml.export(ml.Loader(toy.sample(), 32), tmp_path, format).files
    with pytest.raises(ml.OptionError, match=f"was exported as {format}, not raw"):
        ml.open(file, format="raw", seq_len=32, masked=True)


def test_corpus_folders_and_megatron_files_open_as_one_corpus(tmp_path):
    parts = [toy.documents(6, seed) for seed in range(3)]
    naive.write_megatron(tmp_path / "a", parts[2])
    paths = [toy.corpus(parts[0]).path, toy.corpus(parts[1]).path, tmp_path / "a"]
    assert documents_of(ml.open(paths[:2])) == parts[0] + parts[1]
    corpus = ml.open(paths, toy.tokenizer())
    assert documents_of(corpus) == parts[0] + parts[1] + parts[2]
    assert ml.Loader(corpus, 32).account.used == corpus.num_tokens
    assert corpus.digest != ml.open(paths[::-1], toy.tokenizer()).digest


def test_corpora_with_two_vocabulary_lines_swapped_are_not_one(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*toy.VOCABULARY[:5], "w6", "w5", *toy.VOCABULARY[7:]]))
    other = toy.corpus(toy.documents(3), with_tokenizer=ml.Tokenizer(tmp_path / "vocab.txt"))
    with pytest.raises(ml.OptionError, match="different tokenizers"):
        ml.open([toy.sample().path, other.path])


@pytest.mark.parametrize("name", ["b.hdf5", "epoch_1.json"])
def test_an_empty_file_of_a_format_that_has_none_is_refused(tmp_path, name):
    naive.write_tfrecord(tmp_path / "a.tfrecord", ROWS)
    (tmp_path / name).touch()
    with pytest.raises(ml.DataError, match=f"{name}: is empty.*delete it"):
        ml.open(tmp_path)
    (tmp_path / name).unlink()
    assert as_rows(ml.open(tmp_path)) == ROWS


def test_opening_a_corpus_imports_no_format():
    code = "import sys, maskloom; maskloom.open(sys.argv[1]); print(*sys.modules)"
    modules = subprocess.check_output([sys.executable, "-c", code, toy.sample().path], text=True).split()
    assert not {"h5py", "numba", "maskloom.formats.tfrecord", "maskloom.formats.finding"} & set(modules)
