import functools
import glob
import http.server
import os
import threading
import zipfile
from pathlib import Path

import fsspec
import pyarrow as pa
import pytest

import maskloom as ml
from maskloom.inputs.find_inputs import find_inputs
from tests.inputs.formats import COMPRESSORS, jsonl, parquet
from tests.inputs.reading import read, saved


@pytest.fixture
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("10", "2", "sub/1"):
        saved(tmp_path, f"data/{name}.jsonl", jsonl([{"text": name}]))
    return tmp_path


@pytest.mark.parametrize("given", ["data", Path("data"), "data/**/*.jsonl", "data/**", ["data/*.jsonl", "data/sub"]])
def test_folders_and_globs_are_read_in_natural_order(here, given):
    assert read(given).texts == ["2", "10", "sub/1"]


def test_a_list_keeps_its_order_and_path_glob_gets_one(here):
    assert read(["data/10.jsonl", "data/2.jsonl"]).texts == ["10", "2"]
    assert read(Path("data").rglob("*.jsonl")).texts == ["2", "10", "sub/1"]


def test_a_file_named_twice_is_read_once_with_a_warning(here):
    with pytest.warns(ml.DataWarning, match="more than once"):
        assert read(["data/2.jsonl", "data"]).texts == ["2", "10", "sub/1"]


def test_what_describes_the_data_is_not_data(here):
    for name in ("README.md", ".hidden", "_SUCCESS", ".git/config", "lost+found/#12", "dataset_info.json"):
        saved(here, f"data/{name}", "not a document")
    (here / "data/sub/loop").symlink_to(here / "data")
    assert read("data").texts == ["2", "10", "sub/1"]
    saved(here, "notes/README.md", "a document")
    saved(here, "notes/odd [name].md", "another")
    assert read("notes").texts == ["a document", "another"]
    assert read("notes/odd [name].md").texts == ["another"]


@pytest.mark.parametrize("given", ["gone.jsonl", "gone/*.jsonl", ["data", "gone.jsonl"], ["a/b", "c.txt"], "A text."])
def test_a_missing_file_is_never_taken_for_a_text(here, given):
    with pytest.raises(ml.InputError, match="no such file"):
        read(given)


@pytest.mark.parametrize(
    "texts", [["one", "two"], ["Why?", "*", "and/or", "a\0b", "x" * 9999], ["data", "is", "a", "word"], ["see a/b"]]
)
def test_a_list_of_texts_is_texts(here, texts):
    assert read(texts).texts == texts


@pytest.mark.parametrize("given", [["data/2.jsonl", "some text", "more", "more"], ["data", "dta"]])
def test_a_list_that_could_be_either_is_refused(here, given):
    with pytest.raises(ml.OptionError, match="files or texts"):
        read(given)


def test_file_names_from_a_generator_are_not_tokenized_as_texts(here):
    with pytest.raises(ml.OptionError, match="names a file"):
        read(glob.iglob("data/*.jsonl"))
    assert read([{"text": "data/2.jsonl"}]).texts == ["data/2.jsonl"]


@pytest.mark.parametrize("given", [{"train": ["a"]}, {"a", "b"}, b"bytes", 3, None])
def test_what_would_iterate_wrongly_is_refused(given):
    with pytest.raises(ml.OptionError, match="the input is"):
        read(given)


def test_an_open_text_file_is_refused_and_a_binary_one_is_read(here):
    with open("data/2.jsonl") as text, open("data/2.jsonl", "rb") as binary:
        assert read(binary).texts == ["2"]
        with pytest.raises(ml.OptionError, match="open text file"):
            read(text)


def test_tables_in_memory_are_read_by_row(tmp_path):
    import datasets

    columns = {"n": list(range(600)), "text": [f"text {number}" for number in range(600)]}
    dataset = datasets.Dataset.from_dict(columns)
    for table in (
        dataset,
        dataset.with_format("numpy"),
        dataset.to_iterable_dataset(),
        dataset.to_pandas(),
        pa.table(columns),
    ):
        found = read(table, id_field="n")
        assert (found.ids, found.texts) == tuple(columns.values())
    assert read(dataset.select([5, 3])).texts == ["text 5", "text 3"]
    assert read(dataset["text"]).texts == columns["text"]
    dataset.save_to_disk(tmp_path / "saved")
    assert read(tmp_path / "saved").texts == columns["text"]


def test_an_error_in_the_users_generator_is_theirs():
    def texts():
        yield "one"
        raise ConnectionError("mine")

    with pytest.raises(ConnectionError, match="mine"):
        read(texts())


def test_a_named_pipe_is_read(tmp_path):
    os.mkfifo(tmp_path / "pipe")
    writer = threading.Thread(target=saved, args=(tmp_path, "pipe", parquet([{"text": "piped"}])))
    writer.start()
    assert read(tmp_path / "pipe").texts == ["piped"]
    writer.join()


def test_fsspec_urls_name_files_folders_and_globs(here):
    root = f"memory://{here.name}"
    files = {
        "2.parquet": parquet([{"text": "2"}]),
        "10.jsonl": jsonl([{"text": "10"}]),
        "_SUCCESS": b"",
        "README": b"x",
    }
    fsspec.filesystem("memory").pipe({f"{root}/{name}": data for name, data in files.items()})
    assert read(root).texts == read(f"{root}/*.*").texts == ["2", "10"]
    assert read(f"file://{here}/data/2.jsonl").texts == ["2"]
    with zipfile.ZipFile("all.zip", "w") as archive:
        archive.write("data/2.jsonl")
        archive.write("data/10.jsonl")
    assert read("zip://data/*.jsonl::all.zip").texts == ["2", "10"]
    for url in (f"{root}/gone", "nosuchprotocol://a"):
        with pytest.raises(ml.InputError, match="can't be opened"):
            read(url)


def test_a_web_address_is_read_and_its_signature_is_not_kept(here):
    saved(here, "a.jsonl.gz", COMPRESSORS["gz"](jsonl([{"text": "served"}])))
    saved(here, "a.parquet", parquet([{"text": "served"}]))
    handler = functools.partial(http.server.SimpleHTTPRequestHandler, directory=here)
    with http.server.ThreadingHTTPServer(("127.0.0.1", 0), handler) as server:
        threading.Thread(target=server.serve_forever, args=(0.01,)).start()
        try:
            for name in ("a.jsonl.gz", "a.parquet"):
                url = f"http://127.0.0.1:{server.server_port}/{name}"
                assert read(f"{url}?signature=secret").texts == ["served"]
                assert find_inputs(f"{url}?signature=secret")[0].name == url
        finally:
            server.shutdown()
