import gzip
import io
import random
import tarfile
import zipfile

import numpy as np
import pytest

import maskloom as ml
from tests import toy
from tests.inputs.formats import COMPRESSORS, jsonl, parquet
from tests.inputs.reading import chunks, read, saved

FILES = {
    "data/10.jsonl": jsonl([{"text": "10"}]),
    "data/sub/1.parquet": parquet([{"text": "sub/1"}]),
    "data/README.md": b"not a document",
    "data/2.jsonl.gz": gzip.compress(jsonl([{"text": "2"}])),
    "data/.hidden": b"x",
    "__MACOSX/data/._2.jsonl": b"\0\5\26\7",
}
TEXTS = ["2", "10", "sub/1"]


def tar(files, links=(), **options):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", **options) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
        for name, kind, target in links:
            entry = tarfile.TarInfo(name)
            entry.type, entry.linkname = kind, target
            archive.addfile(entry)
    return sink.getvalue()


def zipped(files):
    sink = io.BytesIO()
    with zipfile.ZipFile(sink, "w", zipfile.ZIP_DEFLATED) as archive:
        for name, content in files.items():
            archive.writestr(name, content)
    return sink.getvalue()


ARCHIVERS = {
    "a.tar": tar,
    "gnu.tar": lambda files: tar({f"./{name}": data for name, data in files.items()}, format=tarfile.GNU_FORMAT),
    "a.zip": zipped,
    "a.tgz": lambda files: gzip.compress(tar(files)),
    **{f"a.tar.{suffix}": lambda files, pack=pack: pack(tar(files)) for suffix, pack in COMPRESSORS.items()},
}
every_archive = pytest.mark.parametrize("name", ARCHIVERS)


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


@every_archive
def test_an_archive_reads_like_the_same_files_in_a_folder(tmp_path, name):
    for path, content in FILES.items():
        saved(tmp_path / "folder", path, content)
    data = saved(tmp_path, name, ARCHIVERS[name](FILES)).read_bytes()
    assert read(name) == read("folder") == read(io.BytesIO(data))
    assert read(name).texts == TEXTS
    assert [each.file for each in chunks(name)] == [each.file.replace("folder", name) for each in chunks("folder")]
    assert len(data) - 5 <= sum(each.progress for each in chunks(name)) <= len(data)


@pytest.mark.parametrize("name", ["a.tar.gz", "a.zip"])
@pytest.mark.parametrize(
    "inside", ["data", "data/sub/", "data/10.jsonl", "data/*.jsonl*", "**/*.parquet", "*/*.md", "*"]
)
def test_a_path_or_glob_leads_into_an_archive_as_into_a_folder(tmp_path, name, inside):
    files = {path: content for path, content in FILES.items() if "MACOSX" not in path}
    for path, content in files.items():
        saved(tmp_path / "folder", path, content)
    saved(tmp_path, name, ARCHIVERS[name](files))
    assert read(f"{name}/{inside}").texts == read(f"folder/{inside}").texts != []


def test_archives_are_found_by_glob_in_folders_and_in_each_other(tmp_path):
    saved(tmp_path, "shards/10.tar", tar({"a.txt": b"c", "in.zip": zipped({"d.txt": "d"})}))
    saved(tmp_path, "shards/2.tar", tar({"b.txt": b"b", "a.txt": b"a"}))
    saved(tmp_path, "shards/README.md", "not a document")
    assert read("shards").texts == read("shards/*.tar").texts == list("abcd")
    assert read("shards/*.tar/a.txt").texts == ["a", "c"]
    assert read(["shards/2.tar/b.txt", "shards/2.tar"]).texts == ["b", "a"]
    with pytest.raises(ml.InputError, match=r"2.tar: has no member '\*.md'; its first are \['a.txt', 'b.txt'\]"):
        read("shards/2.tar/*.md")


def test_archives_nested_without_end_are_refused(tmp_path):
    data = b"text"
    for _ in range(5):
        data = zipped({"a": data})
    with pytest.raises(ml.InputError, match="inside 4 others"):
        read(saved(tmp_path, "a.zip", data), on_error="skip")


def test_members_with_paths_outside_the_archive_are_read_and_nothing_is_written(tmp_path, monkeypatch):
    path = saved(tmp_path, "in/a.tgz", gzip.compress(tar({"../up.txt": b"up", f"{tmp_path}/whole.txt": b"whole"})))
    monkeypatch.chdir(path.parent)
    assert sorted(read(path).texts) == ["up", "whole"]
    assert sorted(tmp_path.rglob("*")) == [path.parent, path]


def test_links_are_followed_inside_the_archive_only(tmp_path):
    links = [("b.txt", tarfile.LNKTYPE, "d/a.txt"), ("d/c.txt", tarfile.SYMTYPE, "a.txt"), ("e", tarfile.SYMTYPE, "d")]
    assert read(saved(tmp_path, "a.tar", tar({"d/a.txt": b"a"}, links))).texts == ["a"] * 3
    outside = saved(tmp_path, "outside.txt", "outside")
    with pytest.raises(ml.InputError, match=r"b.tar/link: .*no file in the archive"):
        read(saved(tmp_path, "b.tar", tar({}, [("link", tarfile.SYMTYPE, str(outside))])), on_error="skip")


@pytest.mark.parametrize(
    "damage",
    [
        lambda data: data[:1024],
        lambda data: data[:1100],
        lambda data: data[:1537],
        lambda data: data[:1030] + b"!" + data[1031:],
        lambda data: data + data,
        lambda data: gzip.compress(data)[:-4],
        lambda data: zipped({"a.txt": "a"})[:-30],
    ],
)
def test_a_damaged_archive_is_refused_even_when_skipping(tmp_path, damage):
    with pytest.raises(ml.InputError, match=r"a\.tar.*can't be read to its end"):
        read(saved(tmp_path, "a.tar", damage(tar({"1.txt": b"one", "2.txt": b"two"}))), on_error="skip")


def test_a_compressed_tar_in_any_order_is_read_once(tmp_path, monkeypatch):
    class Counting(io.FileIO):
        count = 0

        def read(self, size):
            Counting.count += len(data := super().read(size))
            return data

    numbers = random.Random(0).sample(range(500), 500)
    files = {f"{number}.txt": f"{number} {random.Random(number).randbytes(400).hex()}".encode() for number in numbers}
    path = saved(tmp_path, "a.tgz", gzip.compress(tar(files)))
    monkeypatch.setattr("maskloom.inputs.one_input.open", Counting, raising=False)
    assert [int(text.split()[0]) for text in read(path).texts] == list(range(500))
    assert Counting.count == path.stat().st_size


def test_a_bad_member_is_named_and_costs_only_itself(tmp_path):
    saved(tmp_path, "a.zip", zipped({"1.jsonl": '{"text": "a"}\n{', "2.pdf": "%PDF-1.7", "3.txt": "b"}))
    found = read("a.zip", on_error="skip")
    assert (found.texts, [skip[:2] for skip in found.skips]) == (["a", "b"], [("a.zip/1.jsonl", 2), ("a.zip/2.pdf", 1)])


@pytest.mark.parametrize("part", ["word/document.xml", "META-INF/container.xml"])
def test_a_document_that_is_a_zip_is_one_bad_record(tmp_path, part):
    path = saved(tmp_path, "file", zipped({"[Content_Types].xml": "<a/>", part: "<a/>"}))
    with pytest.raises(ml.InputError, match="file:1: this is an Office file or an EPUB"):
        read(path, format="text")
    assert [skip.reason for skip in read(path, on_error="skip").skips] == ["not a text file"]


def test_other_programs_zips_are_refused_even_when_skipping(tmp_path):
    np.savez("a.npz", ids=np.arange(3))
    saved(tmp_path, "a.xlsx", zipped({"[Content_Types].xml": "<a/>", "xl/workbook.xml": "<a/>"}))
    saved(tmp_path, "a.pt", zipped({"a/data.pkl": "", "a/version": "3"}))
    for name, kind in {"a.npz": "NumPy", "a.xlsx": "spreadsheet", "a.pt": "PyTorch"}.items():
        with pytest.raises(ml.InputError, match=kind):
            read(name, on_error="skip")


def test_a_corpus_names_archive_and_member_and_knows_which_members_it_holds(tmp_path):
    saved(tmp_path, "a.tgz", gzip.compress(tar({"t/1.txt": b"w11", "t/2.txt": b"w12"})))
    options = {"tokenizer": toy.tokenizer(), "workers": 1, "progress": False, "document_per": "file"}
    corpus = ml.build("a.tgz/t/2.txt", "corpus", **options)
    assert (len(corpus), corpus.origin(0).file) == (1, "a.tgz/t/2.txt")
    assert ml.build("a.tgz/t/2.txt", "corpus", **options).digest == corpus.digest
    with pytest.raises(ml.DataError, match="other inputs"):
        ml.build("a.tgz/t/1.txt", "corpus", **options)
