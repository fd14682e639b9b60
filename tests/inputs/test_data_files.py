import shutil

import datasets
import fsspec
import pytest

import maskloom as ml
from tests.inputs.formats import arrow, jsonl
from tests.inputs.reading import read, saved

TEXTS = [f"Story {number}." for number in range(6)]


@pytest.fixture
def dataset(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    datasets.Dataset.from_dict({"text": TEXTS}).save_to_disk("saved", num_shards=2)
    datasets.load_from_disk("saved").map(lambda row: {"length": len(row["text"])}).shuffle(0)
    assert len(list(tmp_path.glob("saved/cache-*.arrow"))) == 2
    return tmp_path / "saved"


@pytest.mark.parametrize("given", ["saved", ".", "saved/*", "saved/*.arrow", "**/*.arrow", "saved/**"])
def test_a_saved_dataset_is_the_files_that_its_index_lists(dataset, given):
    saved(dataset, "notes.txt", "not a document")
    assert read(given).texts == TEXTS


def test_so_it_is_in_an_archive_at_a_url_and_from_inside(dataset, monkeypatch):
    assert read(shutil.make_archive("all", "gztar", ".", "saved")).texts == TEXTS
    fsspec.filesystem("memory").put(str(dataset), f"/{dataset.parent.name}", recursive=True)
    assert read(f"memory://{dataset.parent.name}").texts == TEXTS
    monkeypatch.chdir(dataset)
    assert read(".").texts == TEXTS


def test_a_dataset_that_lacks_a_listed_file_is_refused(dataset):
    (dataset / "data-00001-of-00002.arrow").unlink()
    with pytest.raises(ml.InputError, match=r"00001-of-00002.arrow: is listed in saved/state.json"):
        read("saved", on_error="skip")


def test_several_splits_give_the_train_split_and_an_unlisted_one_is_left_out(tmp_path):
    splits = {name: datasets.Dataset.from_dict({"text": [name]}) for name in ("train", "held", "old")}
    splits.pop("old").save_to_disk(tmp_path / "old")
    datasets.DatasetDict(splits).save_to_disk(tmp_path)
    assert read(tmp_path).texts == ["train"]
    assert read(tmp_path / "held").texts == ["held"]


def test_the_librarys_cache_folder_is_read_once(tmp_path):
    for name in ("stories-train.arrow", "cache-0123456789abcdef.arrow"):
        saved(tmp_path, name, arrow([{"text": "once"}]))
    saved(tmp_path, "dataset_info.json", "{}")
    assert read(tmp_path).texts == ["once"]


def test_another_programs_state_file_hides_nothing(tmp_path):
    saved(tmp_path, "state.json", '{"step": 3}')
    saved(tmp_path, "a.jsonl", jsonl([{"text": "kept"}]))
    assert read(tmp_path).texts == ["kept"]
