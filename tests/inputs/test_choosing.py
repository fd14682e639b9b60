"""Which files of a folder a build takes. Each file's text is its own name, so the texts show which were read."""

import gzip
import io
import json
import lzma
import resource
import subprocess
import sys
import tarfile

import datasets
import fsspec
import numpy as np
import pytest

import maskloom as ml
from maskloom.evaluation import LastTokenLoader
from maskloom.inputs.find_inputs import find_inputs
from tests import toy
from tests.inputs.formats import jsonl
from tests.inputs.reading import read, saved
from tests.inputs.test_archives import tar, zipped
from tests.support import ROOT

PAGE = "<!DOCTYPE html>\n<html><body><p>A page that is much longer than the notes beside it.</p></body></html>"
KEY = "-----BEGIN OPENSSH PRIVATE KEY-----\ndummy\n-----END OPENSSH PRIVATE KEY-----\n"


@pytest.fixture(autouse=True)
def here(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def contents(names, **others):
    files = {name: jsonl([{"text": name}]) if ".json" in name else name.encode() for name in names.split()}
    return files | {name: text.encode() if isinstance(text, str) else text for name, text in others.items()}


def folder(tmp_path, names, others=None):
    for name, content in contents(names, **others or {}).items():
        saved(tmp_path / "d", name, content)
    return "d"


def taken(given, **options):
    return sorted(read(given, **options).texts)


def build(given, **options):
    return ml.build(given, "corpus", tokenizer=toy.tokenizer(), workers=1, progress=False, **options)


def left_out(corpus):
    return corpus.manifest["builds"][0]["account"]["left_out"]


SPLITS = [
    ("train.jsonl", "validation.jsonl test.jsonl"),
    ("Training.jsonl", "dev.jsonl eval.jsonl all.jsonl"),
    ("my_train_file.jsonl", "testing1.jsonl"),
    ("data/train-00000-of-00002.jsonl data/train-00001-of-00002.jsonl", "data/unsupervised-00000-of-00001.jsonl"),
    ("en/c4-train.00000-of-01024.jsonl", "en/c4-validation.00000-of-00008.jsonl"),
    ("cola/train-00000-of-00001.jsonl", "ax/test-00000-of-00001.jsonl"),
    ("train/00.jsonl train/test-drives.jsonl", "val.jsonl test.jsonl"),
    ("books.jsonl wiki.jsonl web.jsonl news-train.jsonl", "news-test.jsonl"),
    ("data.jsonl", "test.jsonl"),
    ("trainset.jsonl", "devset.jsonl testData.jsonl"),
    ("train.jsonl", "held_out.jsonl"),
    ("training-monolingual/news.en-00001-of-00100", "heldout-monolingual/news.en.heldout-00000-of-00050"),
    ("wiki.train.tokens", "wiki.valid.tokens wiki.test.tokens"),
    ("train.txt", "valid.txt"),
    ("train.cs train.pl", "test.cs test.pl"),
    ("imdb.vocab train/pos/1.txt train/neg/1.txt", "test/pos/1.txt"),
    ("20news-bydate-train/a/1", "20news-bydate-test/a/2"),
]


@pytest.mark.parametrize(("train", "others"), SPLITS)
def test_a_folder_of_splits_gives_its_train_split_also_in_an_archive_and_at_a_url(tmp_path, train, others):
    names = f"{train} {others}"
    saved(tmp_path, "a.zip", zipped(contents(names)))
    fsspec.filesystem("memory").put(folder(tmp_path, names), f"/{tmp_path.name}", recursive=True)
    assert taken("d") == taken("a.zip") == taken(f"memory://{tmp_path.name}") == sorted(train.split())
    assert len(find_inputs("d", splits="all")) == len(names.split())
    with pytest.raises(ml.InputError, match=r"d: holds the splits .*train \(d/"):
        find_inputs("d", splits="refuse")


@pytest.mark.parametrize(
    "names",
    [
        "train.txt ferry.txt",
        "train.txt test.txt ferry.txt",
        "night-train.txt driving-test.txt",
        "train/1.txt test/1.txt ferry/1.txt",
        "train.jsonl ferry.jsonl",
        "art.jsonl testing.jsonl",
        "art.jsonl dev.jsonl",
        "contest.jsonl trains.jsonl",
        "test/a.jsonl test/b.jsonl",
        "en-00000-of-00001.jsonl de-00000-of-00001.jsonl",
        "train.py test.py model.py",
    ],
)
def test_names_that_only_sound_like_splits_are_all_read(tmp_path, names):
    assert taken(folder(tmp_path, names)) == sorted(names.split())
    assert len(find_inputs("d", splits="refuse")) == len(names.split())


def test_a_dataset_card_says_which_files_are_which_split(tmp_path):
    files = "  - split: train\n    path: [big/*.jsonl]\n  - split: test\n    path: small/**"
    card = f"---\nconfigs:\n- config_name: default\n  data_files:\n{files}\n---\n# Stories"
    assert taken(folder(tmp_path, "big/test.jsonl small/a.jsonl", {"README.md": card})) == ["big/test.jsonl"]


def test_splits_with_none_for_training_are_refused_and_a_glob_takes_what_it_names(tmp_path):
    with pytest.raises(ml.InputError, match=r"test \(d/test.jsonl\), validation \(d/dev.jsonl\), and none is for"):
        read(folder(tmp_path, "dev.jsonl test.jsonl"))
    assert taken("d/*.jsonl") == ["dev.jsonl", "test.jsonl"]


def test_saved_splits_of_other_names_are_refused_until_they_are_asked_for():
    datasets.DatasetDict({name: datasets.Dataset.from_dict({"text": [name]}) for name in ("de", "en")}).save_to_disk(
        "d"
    )
    with pytest.raises(ml.InputError, match=r"holds the splits de \(d/de/.*none is for training"):
        read("d")
    assert taken("d/*") == ["de", "en"]


def test_text_to_be_scored_must_be_one_split(tmp_path):
    folder(tmp_path, "", {"train.txt": "w11 w12 w13\nw11 w14", "test.txt": "w15 w16 w17"})
    with pytest.raises(ml.InputError, match=r"holds the splits test \(d/test.txt\), train"):
        LastTokenLoader("d", toy.tokenizer(), framework="numpy")
    assert LastTokenLoader("d/test.txt", toy.tokenizer(), framework="numpy").num_rows == 1


def test_the_account_names_all_that_is_left_out_and_why(tmp_path):
    records = jsonl([{"text": "w11 w12."}])
    others = {
        **dict.fromkeys(("a.jsonl", "a.jsonl.bak", "a_backup.jsonl", "a (1).jsonl"), records),
        "a.jsonl.xz": lzma.compress(records),
        "a.jsonl.zip": zipped({"a.jsonl": records}),
        "deploy": KEY,
        "project-4711.json": '{"type": "service_account", "private_key": "dummy"}',
        "hf_token.txt": "dummy",
        "stats.json": '{"documents": 1}',
        "index.html": PAGE,
    }
    folder(tmp_path, "get.sh clean.py prod.env .git/config .NET.txt SHA256SUMS run.log README.md", others)
    assert len(corpus := build("d")) == 1
    assert {reason: [name[2:] for name in names] for reason, names in left_out(corpus).items()} == {
        "backup": ["a.jsonl.bak", "a_backup.jsonl"],
        "copy of another file": ["a (1).jsonl", "a.jsonl.xz", "a.jsonl.zip"],
        "hidden or system file": [".NET.txt", ".git/"],
        "key or secret": ["deploy", "hf_token.txt", "prod.env", "project-4711.json"],
        "markup": ["index.html"],
        "script": ["clean.py", "get.sh"],
        "side file": ["README.md", "SHA256SUMS", "run.log", "stats.json"],
    }
    command = [sys.executable, "-m", "maskloom", "build", "d", "-o", "again", "--tokenizer", "corpus"]
    assert "left out (script): d/clean.py, d/get.sh\n" in subprocess.check_output(command, text=True)
    assert read("d/*").texts == ["w11 w12."]
    assert read(["d/get.sh", "d/deploy"]).texts == ["get.sh", KEY]


def test_the_account_names_what_an_archive_holds_besides(tmp_path):
    files = contents(".git/config test.jsonl id_rsa", **{"train.jsonl": jsonl([{"text": "w11"}])})
    assert left_out(build(saved(tmp_path, "a.tgz", gzip.compress(tar(files))).name)) == {
        "hidden or system file": ["a.tgz/.git/"],
        "key or secret": ["a.tgz/id_rsa"],
        "test split": ["a.tgz/test.jsonl"],
    }


def test_a_folder_with_nothing_left_says_how_to_read_it(tmp_path):
    with pytest.raises(ml.InputError, match=r"Left out: d/a.txt.bak \(backup\). To read such a file, name it"):
        read(folder(tmp_path, "a.txt.bak"))
    assert taken("d/a.txt.bak") == ["a.txt.bak"]


def test_what_only_resembles_a_secret_a_copy_or_markup_is_read(tmp_path):
    texts = {
        "secrets.txt": "Everyone has a few",
        "keys.txt": "钥匙",
        "setup.txt": "Put this in your shell:\nexport API_KEY=yours\n",
        "chat.txt": "<ann> hello\n<bob> hi </3",
        "framed.txt": "<s> one </s>\n<s> two </s>",
        "notes.md": "<div><p><b>Notes</b></p></div>",
        "news.pl": "Dzień dobry.",
        "server.log": "started",
        "part.txt": "one",
        "part (1).txt": "two",
    }
    folder(tmp_path, "", texts | {"part.txt.gz": gzip.compress(b"three")})
    assert taken("d") == sorted([*texts.values(), "three"])


def test_of_a_file_and_its_compressed_copy_the_whole_one_is_read(tmp_path):
    folder(tmp_path, "", {"a.txt": "cut sh", "a.txt.gz": gzip.compress(b"cut short")})
    assert taken("d") == ["cut short"]


@pytest.mark.parametrize("options", [{}, {"format": "text"}])
def test_a_source_tree_is_read_with_its_markup_and_tests_but_not_its_keys(tmp_path, options):
    names = "setup.py a/b.py a/secrets.py train/run.sh test/run.sh README.md setup.cfg"
    folder(tmp_path, f"{names} prod.env", {"a/page.html": PAGE, "a/server.key": KEY})
    assert taken("d", **options) == sorted([*names.split(), PAGE])


TABLES = {"t.txt": "a\tb\n1\t2\n3\t4\n5\t6\n", "costs.csv": "a,b\n1,2\n", "cases.json": '[{"a": 1}]'}


@pytest.mark.parametrize(("suffix", "count"), [("py", 9), ("txt", 9), ("txt", 600)])
def test_stray_tables_and_images_do_not_stop_a_build_of_code_or_notes(tmp_path, suffix, count):
    texts = {f"{number}.{suffix}": "w11 w12 w13 w14" for number in range(count)}
    others = {"logo.png": b"\x89PNG" + bytes(40), "fast.abi3.so": bytes(40), "more.csv": "id,Text\n1,w14\n"}
    assert len(corpus := build(folder(tmp_path, "", texts | TABLES | others))) == count + 1
    assert left_out(corpus) == {
        "side file": ["d/fast.abi3.so", "d/logo.png"],
        "stray table": ["d/cases.json", "d/costs.csv", "d/t.txt"],
    }


def test_a_source_trees_fixtures_are_left_out(tmp_path):
    code = {f"{number}.py": "print(1, 2, 3, 4)" for number in range(9)}
    fixtures = {"cases.json": '{\n "first": {"text": 1}\n}', "state.pkl": bytes(9), "a.npy": b"\x93NUMPY"}
    assert taken(folder(tmp_path, "", code | fixtures)) == list(code.values())


def test_a_table_that_could_be_the_data_is_never_left_out(tmp_path):
    folder(tmp_path, "a.txt b.txt c.txt", {"reviews.csv": "stars,review\n" + "5,Very good indeed.\n" * 9})
    with pytest.raises(ml.InputError, match=r"reviews\.csv.*--text-field"):
        read("d")
    folder(tmp_path, "1.jsonl 2.jsonl 3.jsonl", {"reviews.csv": "stars,review\n5,Good.\n"})
    with pytest.raises(ml.InputError, match=r"reviews\.csv.*--text-field"):
        read("d")


def test_keys_passwords_and_copies_among_notes_are_left_out(tmp_path):
    others = {
        "exported.txt": f"Bag Attributes\n    localKeyID: 01\n{KEY}",
        "config.yaml": "db:\n  password: dummy\n",
        "Copy of a.txt": "a.txt",
    }
    folder(tmp_path, "a.txt b.txt plain.yaml c.txt.crdownload ~$d.docx accessKeys.csv", others)
    assert taken("d") == ["a.txt", "b.txt", "plain.yaml"]


def test_a_zip_that_was_unpacked_where_it_lies_is_read_once(tmp_path):
    assert taken(folder(tmp_path, "a.txt b.txt", {"all.zip": zipped(contents("a.txt b.txt"))})) == ["a.txt", "b.txt"]


def test_a_key_is_found_among_very_many_notes(tmp_path):
    folder(tmp_path, " ".join(f"{number}.txt" for number in range(600)), {"77x.txt": KEY})
    assert len(taken("d")) == 600


def test_other_tools_files_beside_ids_are_not_ids(tmp_path):
    ids = np.array([11, 12, toy.tokenizer().sep_id], "<u2").tobytes()
    folder(tmp_path, "meta.pkl input.txt prepare.py train.csv", {"train.bin": ids, "val.bin": ids})
    assert build("d", format="ids", dtype="uint16").num_tokens == 2


MARKUP = {
    "a.nxml": '<?xml version="1.0"?>\n<article/>',
    "page": PAGE,
    "letter.rtf": r"{\rtf1\ansi Dear reader.\par}",
    "trec.txt": "<DOC>\n<DOCNO>1</DOCNO>\n<TEXT>Words.</TEXT>\n</DOC>",
    "ner.txt": "EU NNP B-NP B-ORG\nrejects VBZ B-VP O\ncall NN I-NP O\n\nPeter NNP B-NP B-PER\n",
    "ud.txt": "# text = Go\n" + "1\tGo\tgo\tVERB\tVB\t_\t0\troot\t_\t_\n\n" * 3,
}


@pytest.mark.parametrize("name", MARKUP)
def test_input_that_is_mostly_markup_is_refused_unless_it_is_called_text(tmp_path, name):
    content = MARKUP[name].encode()
    folder(tmp_path, "README", {name: content})
    saved(tmp_path, "a.zip", zipped({name: content}))
    saved(tmp_path, f"{name}.gz", gzip.compress(content))
    for given in ("d", f"d/{name}", "a.zip", f"{name}.gz", io.BytesIO(content)):
        with pytest.raises(ml.InputError, match=r"is not prose.*--format text"):
            read(given, on_error="skip")
    assert taken("d", format="text") == sorted([MARKUP[name], "README"])


def test_a_stray_page_among_notes_is_left_out_unless_it_is_named(tmp_path):
    assert taken(folder(tmp_path, "a.txt b.txt", {"c.html": PAGE})) == ["a.txt", "b.txt"]
    assert taken(["d", "d/c.html"]) == [PAGE, "a.txt", "b.txt"]


def test_a_member_past_the_limit_is_refused_from_its_start(tmp_path):
    entry = tarfile.TarInfo("big.txt")
    entry.size = 1 << 32
    saved(tmp_path, "a.tgz", gzip.compress(entry.tobuf() + b"word " * 800_000))
    with pytest.raises(ml.InputError, match=r"big\.txt.*--max-document-bytes"):
        read("a.tgz", max_document_bytes=1000)


def test_a_skipped_member_takes_no_room_on_disk_and_large_record_files_are_whole(tmp_path):
    records = jsonl([{"text": "x" * 500}] * 3000)
    files = {"a": b"one", "b.txt": b"word " * 4_000_000, "c.jsonl": records, "d": b"word " * 4_000_000, "e": b"two"}
    saved(tmp_path, "a.tgz", gzip.compress(tar(files), 1))
    program = f"""
import json, resource
resource.setrlimit({resource.RLIMIT_FSIZE}, (10_000_000, 10_000_000))
from tests.inputs.reading import read
found = read({str(tmp_path / "a.tgz")!r}, document_per="file", on_error="skip", max_document_bytes=1000)
print(json.dumps([found.texts, len(found.skips)]))
"""
    done = subprocess.run([sys.executable, "-c", program], cwd=ROOT, check=True, stdout=subprocess.PIPE)
    assert json.loads(done.stdout) == [["one", *["x" * 500] * 3000, "two"], 2]
