import json
import pickle
import shutil

import numpy as np
import pytest

import maskloom as ml
from maskloom.corpus.manifest import seal
from tests import toy
from tests.formats.support import flip

IN_PLACE = ["megatron", "raw", "jsonl", "tfrecord"]


def export(folder, format, **options):
    file = ml.export(ml.Loader(toy.sample(60), 32), folder, format, **options).files[0]
    return file.with_suffix(".bin") if format == "megatron" else file


def served(path, **options):
    data = pickle.loads(pickle.dumps(ml.open(path, **options)))
    return [batch["input_ids"].tolist() for batch in ml.Loader(data, 32, 16, last="pad", threads=0)]


def as_earlier_releases_wrote_it(folder):
    manifest = json.loads((folder / "export.json").read_text())
    manifest["files"].pop("export.sums", None)
    for entry in manifest["files"].values():
        entry.pop("first_sum", None)
    (folder / "export.sums").unlink(missing_ok=True)
    (folder / "export.json").write_bytes(seal(manifest))


def damage(file, format):
    """A change that leaves the file well formed, where the format allows one."""
    data = file.read_bytes()
    if format == "jsonl":
        at = data.index(b"]}\n", len(data) // 2)
        file.write_bytes(data[:at] + data[at:].replace(b"0,0]", b"0,1]", 1))
        return
    elif format == "raw":
        at = 40 * (6 + 3 * 64) + 2
    else:
        at = len(data) // 4 * 2
    flip(file, at)


@pytest.mark.parametrize("earlier", [False, True])
@pytest.mark.parametrize("format", [*IN_PLACE, "hdf5"])
def test_a_damaged_export_is_refused_until_it_is_copied_again(tmp_path, format, earlier):
    file = export(tmp_path / "out", format)
    expected, digest = served(tmp_path / "out"), ml.open(tmp_path / "out").digest
    if earlier:
        as_earlier_releases_wrote_it(tmp_path / "out")
    shutil.copy(file, tmp_path / "sound")
    damage(file, format)
    for path in (tmp_path / "out", file, tmp_path / "out" / "*"):
        with pytest.raises(ml.DataError, match=f"{file.name}.*(checksum|CRC)"):
            served(path)
    shutil.copy(tmp_path / "sound", file)
    assert served(tmp_path / "out") == served(tmp_path / "out" / "*") == expected
    assert ml.open(tmp_path / "out").digest == digest


@pytest.mark.parametrize("format", IN_PLACE)
def test_only_what_is_read_is_checked(tmp_path, format):
    file = export(tmp_path, format)
    expected = repr(ml.open(tmp_path)[0])
    damage(file, format)
    data = ml.open(tmp_path)
    assert repr(data[0]) == expected
    with pytest.raises(ml.DataError, match=file.name):
        list(data)


def test_a_split_is_never_drawn_from_damaged_tokens(tmp_path):
    damage(export(tmp_path, "megatron"), "megatron")
    with pytest.raises(ml.DataError, match="checksums"):
        len(ml.open(tmp_path).split(0.5)[1])
    assert len(ml.open(tmp_path, check_crc=False).split(0.5)[1])


def test_a_moved_document_boundary_is_refused(tmp_path):
    index = export(tmp_path, "megatron").with_suffix(".idx")
    data = index.read_bytes()
    index.write_bytes(data[:-16] + data[-24:-16] + data[-8:])
    with pytest.raises(ml.DataError, match=r"idx: does not match"):
        ml.open(tmp_path)


@pytest.mark.parametrize("rows", [1, 30, 50])
def test_raw_rows_that_became_zeros_do_not_pass_for_filler(tmp_path, rows):
    file = export(tmp_path, "raw", rows_per_file=50)
    data = np.fromfile(file, np.uint8).reshape(50, -1)
    data[-rows:] = 0
    data.tofile(file)
    with pytest.raises(ml.DataError, match="checksums"):
        ml.open(tmp_path)


def test_sound_records_in_the_wrong_place_are_refused(tmp_path):
    file = export(tmp_path, "tfrecord")
    data, places = bytearray(file.read_bytes()), np.loadtxt(file.with_suffix(".index"), int)
    size = np.bincount(places[:, 1]).argmax()
    first, second, *_ = places[places[:, 1] == size, 0]
    data[second : second + size] = data[first : first + size]
    file.write_bytes(data)
    with pytest.raises(ml.DataError, match="checksums"):
        served(tmp_path)


@pytest.mark.parametrize("format", IN_PLACE)
def test_an_export_whose_sums_are_lost_is_checked_whole(tmp_path, format, cache_everything):
    file = export(tmp_path, format)
    expected = served(tmp_path)
    (tmp_path / "export.sums").unlink()
    assert served(tmp_path) == expected
    damage(file, format)
    with pytest.raises(ml.DataError, match="checksum"):
        ml.open(tmp_path)


def test_a_build_refuses_a_damaged_mds_export(tmp_path):
    corpus = toy.sample(60)
    file = ml.export(corpus, tmp_path / "out", "mds").files[0]
    flip(file, file.stat().st_size - 10)
    with pytest.raises(ml.InputError, match="damaged"):
        ml.build(file.parent, tmp_path / "corpus", tokenizer=corpus.tokenizer, tokens_field="input_ids", workers=1)
