import json
import pickle
import shutil
import subprocess
import sys

import numpy as np
import pytest
import tokenizers
import xxhash

import maskloom as ml
from maskloom.corpus.manifest import read_manifest, seal
from maskloom.corpus.stored import is_corpus, open_corpus, verify_corpus
from maskloom.corpus.stored_shard import npy_header
from maskloom.tokenizer.training import train_tokenizer
from tests.array_corpora import write_corpus
from tests.building.support import RECORDS, TEXTS, build, ids, quietly, tokenizer, write_jsonl
from tests.building.support import small_batches as small_batches
from tests.toy import drop_checksums


@pytest.fixture
def folder(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", [*RECORDS[:20], None])
    return quietly(path, tmp_path / "out", id_field="id", on_error="skip", shard_tokens=1000).path


def rewrite_manifest(folder, **changes):
    (folder / "manifest.json").write_bytes(seal({**read_manifest(folder), **changes}))


def read_everything(folder):
    corpus = open_corpus(folder)
    ml.Loader(corpus, 16).batch_at(0)
    return ids(corpus), [corpus.origin(number) for number in range(len(corpus))], len(corpus.split(0.5)[0])


def test_the_files_are_plain_json_and_npy(folder):
    entry = json.loads((folder / "manifest.json").read_text())["shards"][0]
    arrays = {name[:-4]: np.load(folder / "shards" / entry["name"] / name) for name in entry["files"]}
    start, end = arrays["sentences"][arrays["documents"][1:3]]
    assert arrays["tokens"].dtype == np.uint16
    assert arrays["tokens"][start:end].tolist() == tokenizer().encode(TEXTS[1]).tolist()
    assert arrays["hashes"][1] == xxhash.xxh3_64_intdigest(arrays["tokens"][start:end])


def test_verify_finds_a_flipped_bit_in_any_file(folder):
    files = [path for path in folder.rglob("*") if path.is_file()]
    assert verify_corpus(folder)["files"] == len(files)
    for path in files:
        whole = path.read_bytes()
        for place in {0, 20, len(whole) // 2, len(whole) - 40, len(whole) - 10, len(whole) - 1}:
            path.write_bytes(whole[:place] + bytes([whole[place] ^ 1]) + whole[place + 1 :])
            assert is_corpus(folder)
            with pytest.raises(ml.DataError, match=path.name):
                verify_corpus(folder)
        path.write_bytes(whole)


@pytest.mark.parametrize(
    "damage",
    [lambda data: data[:-1], lambda data: b"", lambda data: data + bytes(8), lambda data: b"x" + data[1:], None],
)
def test_a_damaged_or_missing_array_is_an_error_when_read(folder, damage):
    for path in list(next((folder / "shards").iterdir()).iterdir()):
        whole = path.read_bytes()
        path.unlink()
        if damage:
            path.write_bytes(damage(whole))
        with pytest.raises(ml.DataError, match=path.name):
            read_everything(folder)
        path.write_bytes(whole)


@pytest.mark.parametrize("name", ["sentences", "documents"])
@pytest.mark.parametrize("value", [-1, 2**40])
def test_a_bad_offset_is_an_error_when_read(folder, name, value):
    array = np.load(next(drop_checksums(folder).rglob(f"{name}.npy")), mmap_mode="r+")
    array[2] = value
    array.flush()
    with pytest.raises(ml.DataError, match="offsets"):
        read_everything(folder)


@pytest.mark.parametrize(
    ("arrays", "message"), [(([5, 60_000], [0, 2], [0, 1]), "60,000"), (([5, 6], [0, 3, 2], [0, 2]), "offsets")]
)
def test_verify_checks_values_where_checksums_agree(tmp_path, arrays, message):
    write_corpus(tmp_path / "out", tokenizer(), [arrays])
    with pytest.raises(ml.DataError, match=message):
        verify_corpus(tmp_path / "out")


def test_unknown_fields_are_ignored_and_unknown_features_refused(folder):
    before = read_everything(folder)
    rewrite_manifest(folder, novelty=1)
    assert read_everything(folder) == before
    rewrite_manifest(folder, required_features=["holograms"])
    with pytest.raises(ml.DataError, match=r"holograms.*Upgrade"):
        open_corpus(folder)


def test_a_manifest_cannot_name_files_elsewhere(folder):
    rewrite_manifest(folder, files={"../a.jsonl": "0"})
    with pytest.raises(ml.DataError, match="not inside"):
        open_corpus(folder)


def test_a_shard_cannot_name_files_elsewhere_for_a_merge_to_copy(folder, tmp_path):
    first, *rest = read_manifest(folder)["shards"]
    (folder / "notes").write_bytes((folder / "shards" / first["name"] / "tokens.npy").read_bytes())
    files = {**first["files"], "../../notes": first["files"]["tokens.npy"]}
    rewrite_manifest(folder, shards=[{**first, "files": files}, *rest])
    with pytest.raises(ml.DataError, match="not inside"):
        ml.merge([folder], tmp_path / "merged")
    assert not (tmp_path / "merged").exists()


def test_the_digest_is_of_content_and_a_pickle_holds_no_tokens(folder, tmp_path):
    corpus = open_corpus(shutil.copytree(folder, tmp_path / "copy"))
    assert corpus.digest == build(TEXTS[:20], tmp_path / "same", shard_tokens=1000).digest
    assert corpus.digest != build(TEXTS[1:20], tmp_path / "less", shard_tokens=1000).digest
    documents, pickled = ids(corpus), pickle.dumps(corpus)
    assert ids(pickle.loads(pickled)) == documents
    assert corpus[0].tobytes() not in pickled


def test_a_corpus_replaced_under_a_reader_is_never_misread(tmp_path):
    old = build(["one"], tmp_path / "out")
    build(["two"], tmp_path / "out", overwrite=True, tokenizer=train_tokenizer(TEXTS[:20], "wordpiece", 200))
    assert old.tokenizer.json == tokenizer().json != open_corpus(tmp_path / "out").tokenizer.json
    with pytest.raises(ml.DataError, match="open it again"):
        old[0]


def test_another_tokenizer_may_change_roles_but_not_the_vocabulary(folder):
    assert open_corpus(folder, ml.Tokenizer(folder, eos="[SEP]")).tokenizer.eos_id == tokenizer().sep_id
    definition = json.loads(tokenizer().json)
    vocab = definition["model"]["vocab"]
    vocab["a"], vocab["b"] = vocab["b"], vocab["a"]
    with pytest.raises(ml.OptionError, match="another vocabulary"):
        open_corpus(folder, ml.Tokenizer(tokenizers.Tokenizer.from_str(json.dumps(definition))))


def test_id_70_000_is_read_back_whole(tmp_path):
    large = tokenizers.Tokenizer(tokenizers.models.WordLevel({f"w{n}": n for n in range(70_001)}, unk_token="w0"))
    large.pre_tokenizer = tokenizers.pre_tokenizers.Whitespace()
    assert ids(build(["w70000 w1"], tmp_path / "out", tokenizer=large)) == [[70_000, 1]]


def test_offsets_past_2_to_the_31_are_read_back_whole(tmp_path):
    total = 2**32 + 2
    write_corpus(tmp_path / "out", tokenizer(), [([1, 2, 3], [0, 1, 3], [0, 1, 2])])
    (entry,) = read_manifest(drop_checksums(tmp_path / "out"))["shards"]
    shard = tmp_path / "out/shards" / entry["name"]
    with open(shard / "tokens.npy", "wb") as sparse:
        sparse.write(npy_header(np.dtype("<u2"), (total,)))
        sparse.seek(2 * (total - 2), 1)
        sparse.write(np.array([7, 8], "<u2").tobytes())
    np.save(shard / "sentences.npy", np.array([0, total - 2, total]))
    rewrite_manifest(tmp_path / "out", shards=[{**entry, "tokens": total}])
    assert open_corpus(tmp_path / "out")[1].tolist() == [7, 8]
    (shard / "tokens.npy").unlink()


def test_5000_shards_are_read_with_256_descriptors_and_none_of_the_builders_imports(tmp_path):
    real = write_corpus(tmp_path / "out", tokenizer(), (([number], [0, 1], [0, 1]) for number in range(7)))
    # Links, as 30,000 files take minutes to delete on some disks. Each is still opened and mapped on its own.
    shards = [{**real.manifest["shards"][number % 7], "name": f"link-{number}"} for number in range(5000)]
    for number, shard in enumerate(shards):
        (tmp_path / "out/shards" / shard["name"]).symlink_to(real.manifest["shards"][number % 7]["name"])
    rewrite_manifest(tmp_path / "out", shards=shards)
    script = """
import resource, sys
resource.setrlimit(resource.RLIMIT_NOFILE, (256, 256))
from maskloom.corpus.stored import open_corpus
corpus = open_corpus(sys.argv[1])
assert [document[0] for document in corpus] == [number % 7 for number in range(5000)]
assert not {"fsspec", "rich", "tokenizers", "numba", "multiprocessing"} & set(sys.modules)
"""
    subprocess.run([sys.executable, "-c", script, tmp_path / "out"], check=True)
