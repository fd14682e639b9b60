import json
import os
import shutil
import subprocess
import sys
from dataclasses import replace

import h5py
import numpy as np
import pytest

import maskloom as ml
from maskloom.formats import records as record_formats
from tests import toy
from tests.formats import naive
from tests.formats.conftest import cache_root  # noqa: F401
from tests.formats.support import documents_of, read_all

ROW_FORMATS = ["tfrecord", "hdf5", "jsonl", "raw"]


@pytest.fixture(autouse=True)
def small_pieces(monkeypatch):
    monkeypatch.setattr(record_formats, "BATCH_TOKENS", 32 * 64)


def loader(corpus=None, **options):
    return ml.Loader(toy.sample(60) if corpus is None else corpus, 32, **options)


def contents(folder):
    return {path.name: path.read_bytes() for path in folder.iterdir()}


def in_files(format, rows):
    return {} if format in ("jsonl", "megatron") else {"rows_per_file": rows}


def assert_same_rows(found, expected):
    assert found.shape == expected.shape
    for name in ("inputs", "labels", "bounds", "second_starts", "pair_labels"):
        np.testing.assert_array_equal(getattr(found, name), getattr(expected, name), name, strict=True)


def with_vocabulary(tmp_path, pieces):
    (tmp_path / "vocab.txt").write_text("\n".join(pieces))
    return ml.Tokenizer(tmp_path / "vocab.txt")


@pytest.mark.parametrize("rows", [ml.Sentences(), ml.Pairs(), ml.Pairs(task="sop")])
@pytest.mark.parametrize("format", ROW_FORMATS)
def test_export_then_open_is_the_identity(tmp_path, format, rows):
    source = loader(rows=rows)
    if format == "raw" and source.shape.pair_task:
        with pytest.raises(ml.OptionError, match="pairs"):
            ml.export(source, tmp_path, format)
        return
    done = ml.export(source, tmp_path, format, epochs=2, **in_files(format, 101))
    expected = toy.rows(source, 2 * source.num_rows)
    assert_same_rows(read_all(tmp_path), expected)
    assert ml.open(tmp_path).tokenizer == source.tokenizer
    counts = {"rows": len(expected), "tokens": expected.lengths.sum(), "targets": (expected.labels >= 0).sum()}
    assert done.counts == counts | {"dropped_tokens": 2 * source.account.dropped}
    assert len(done.files) == (2 if format == "jsonl" else -(-len(expected) // 101)) > 1


@pytest.mark.parametrize("format", ROW_FORMATS)
def test_a_pad_id_other_than_zero_comes_back(tmp_path, format):
    tokenizer = with_vocabulary(tmp_path, ["[UNK]", "[PAD]", *toy.VOCABULARY[2:]])
    source = loader(toy.corpus(toy.documents(9), with_tokenizer=tokenizer))
    ml.export(source, tmp_path / "out", format)
    assert source.shape.pad_id == 1
    assert_same_rows(read_all(tmp_path / "out"), toy.rows(source))


@pytest.mark.parametrize("format", [*ROW_FORMATS, "megatron"])
def test_bytes_depend_on_the_recipe_alone(tmp_path, format):
    ml.export(loader(), tmp_path / "a", format, threads=0)
    other = loader(batch_size=7, rank=2, world_size=3, last="pad", layout="triple")
    other.seek(50)
    ml.export(other, tmp_path / "b", format, threads=3)
    assert contents(tmp_path / "a") == contents(tmp_path / "b")
    assert other.position == 50


def test_a_loader_that_replays_an_epoch_exports_that_one(tmp_path):
    source = loader(epoch=3)
    ml.export(source, tmp_path)
    assert_same_rows(read_all(tmp_path), toy.rows(source, start=3 * source.num_rows))


def test_a_mix_exports_as_many_rows_as_asked(tmp_path):
    source = loader(ml.Mix({"a": (toy.sample(60), 1), "b": (toy.sample(), 2)}))
    with pytest.raises(ml.OptionError, match="num_rows"):
        ml.export(source, tmp_path)
    ml.export(source, tmp_path, num_rows=99)
    assert_same_rows(read_all(tmp_path), toy.rows(source, 99))


def test_tfrecord_bytes_and_index_are_the_naive_writers(tmp_path):
    rows = naive.bert_rows(9, seq_len=200)
    for row, id in zip(rows, (127, 128, 2**14 - 1, 2**14, 70_000, 2**21, 2**28 - 1, 2**28, 2**31 - 1), strict=True):
        row["input_ids"][0] = id
    starts = naive.write_tfrecord(tmp_path / "a", rows)
    (path,) = ml.export(ml.Loader(ml.open(tmp_path / "a"), shuffle=False), tmp_path / "out").files
    assert path.read_bytes() == (tmp_path / "a").read_bytes()
    assert np.loadtxt(path.with_suffix(".index"), int).T.tolist() == [starts[:-1], np.diff(starts).tolist()]


def test_h5py_and_json_read_the_same_values(tmp_path):
    source = loader(rows=ml.Pairs())
    batch = loader(rows=ml.Pairs(), batch_size=source.num_rows, layout="bert").batch_at(0)
    with h5py.File(ml.export(source, tmp_path, "hdf5").files[0]) as file:
        assert set(file) == set(batch) - {"masked_lm_weights"}
        for name, dataset in file.items():
            dtype = "i4" if name.startswith(("input_ids", "masked")) else "i1"
            np.testing.assert_array_equal(dataset[:], batch[name].squeeze().astype(dtype), strict=True)
            assert dataset.compression == "gzip"
    lines = ml.export(source, tmp_path, "jsonl").files[0].read_text().splitlines()
    rows = [{name: values[row].tolist() for name, values in batch.items()} for row in range(source.num_rows)]
    assert list(map(json.loads, lines)) == list(map(naive.epoch_row, rows))
    metrics = json.loads((tmp_path / "epoch_0_metrics.json").read_text())
    assert metrics == {"num_training_examples": len(rows), "max_seq_len": 32}


@pytest.mark.parametrize("masked", [True, False])
def test_raw_shards_are_headerless_of_one_shape_and_filled_with_zeros(tmp_path, masked):
    records = [{"id": 70_000 * number, "text": "w5 w6 w7 " * 20} for number in range(11)]
    corpus = ml.build(records, tmp_path / "corpus", tokenizer=toy.tokenizer(), id_field="id", workers=1)
    batch = loader(corpus, batch_size=22, layout="triple").batch_at(0)
    files = ml.export(loader(corpus), tmp_path / "out", "raw", rows_per_file=8, masked=masked).files
    stored = np.concatenate([np.fromfile(path, "<u2").reshape(8, -1) for path in files])
    (ids, numbers), names = batch["meta"].T, ("input", "target", "mask") if masked else ("target",)
    assert stored[:22].tolist() == np.column_stack([ids >> 16, ids % 2**16, numbers, *map(batch.get, names)]).tolist()
    assert ids.max() == 700_000 and len(stored) == 24 and not stored[22:].any()
    assert read_all(tmp_path / "out").origins.tolist() == batch["meta"].tolist()


def test_causal_rows_go_to_raw_shards_as_tokens_alone(tmp_path):
    source = loader(objective=ml.Causal())
    ml.export(source, tmp_path, "raw", masked=False)
    expected = toy.rows(source)
    assert_same_rows(toy.rows(ml.Loader(ml.open(tmp_path), objective=ml.Causal(), shuffle=False)), expected)
    assert ml.open(tmp_path).shape == replace(source.shape, causal=False, max_predictions=0)


def test_megatron_files_hold_the_documents_of_a_split(tmp_path):
    train, _ = toy.sample(shards=3).split(0.3)
    documents = documents_of(train)
    done = ml.export(train, tmp_path, "megatron")
    assert naive.read_megatron(done.files[0]) == documents_of(ml.open(tmp_path)) == documents
    assert done.counts == {"documents": len(train), "sequences": sum(map(len, documents)), "tokens": train.num_tokens}
    train = ml.open(tmp_path, ml.Tokenizer(toy.tokenizer(), eos=toy.SEP))
    (index,) = ml.export(train, tmp_path / "gpt", "megatron", sentences=False, append_eos=True).files
    assert naive.read_megatron(index) == [[[*tokens.tolist(), toy.SEP]] for tokens in train]
    (index,) = ml.export(train, tmp_path / "gpt", "megatron", append_eos=True).files
    assert naive.read_megatron(index) == [[*first, [*last, toy.SEP]] for *first, last in documents]


def test_token_id_70000_is_read_back_whole_or_refused(tmp_path):
    tokenizer = with_vocabulary(tmp_path, [*toy.VOCABULARY[:5], *(f"w{id}" for id in range(5, 70_001))])
    source = loader(toy.corpus([[[5, 70_000]]], with_tokenizer=tokenizer))
    for format in ("tfrecord", "hdf5", "jsonl"):
        ml.export(source, tmp_path / format, format)
        assert read_all(tmp_path / format).tokens[0, 2] == 70_000
    assert naive.read_megatron(ml.export(source, tmp_path / "megatron", "megatron").files[0]) == [[[5, 70_000]]]
    with pytest.raises(ml.DataError, match="token id, 70,000, does not fit"):
        ml.export(source, tmp_path / "raw", "raw")
    assert not (tmp_path / "raw").exists()


def test_a_document_id_past_32_bits_is_refused(tmp_path):
    records = [{"id": 2**32 + 5, "text": "w5"}]
    corpus = ml.build(records, tmp_path / "corpus", tokenizer=toy.tokenizer(), id_field="id", workers=1)
    with pytest.raises(ml.DataError, match="document id, 4,294,967,301, does not fit"):
        ml.export(loader(corpus), tmp_path / "raw", "raw")


@pytest.mark.parametrize(
    ("formats", "recipe", "options", "message"),
    [
        (ROW_FORMATS, {"rows": ml.Chunks(pack=True), "layout": "segments"}, {}, "packed"),
        (ROW_FORMATS, {"objective": ml.Causal()}, {}, "Causal"),
        (["hdf5"], {"rows": ml.Chunks(frame=False)}, {}, "position 0 marks an unused slot"),
        (["jsonl", "megatron"], {}, {"rows_per_file": 5}, "rows_per_file applies to"),
        (["megatron"], {}, {"epochs": 2}, "epochs applies to"),
        (["megatron"], {}, {"append_eos": True}, "needs a eos token"),
        (["tfrecord"], {}, {"masked": False}, "masked applies to raw"),
        (["tfrecord"], {}, {"epochs": 0}, "epochs=0"),
        (["parquet"], {}, {}, "Choose from"),
    ],
)
def test_what_a_format_cannot_hold_is_refused(tmp_path, formats, recipe, options, message):
    for format in formats:
        with pytest.raises(ml.Error, match=message):
            ml.export(loader(**recipe), tmp_path / "out", format, **options)
        assert not (tmp_path / "out").exists()


@pytest.mark.parametrize("format", ["tfrecord", "hdf5"])
def test_a_pair_without_a_label_is_not_given_one(tmp_path, format):
    row = naive.epoch_row(naive.bert_rows(1)[0]) | {"is_random_next": None}
    (tmp_path / "a").write_text(json.dumps(row))
    with pytest.raises(ml.DataError, match=r"a:1, .*\): it is a pair with no label"):
        ml.export(ml.Loader(ml.open(tmp_path / "a", toy.tokenizer())), tmp_path / "out", format)


def test_raw_shards_refuse_padding_that_looks_like_a_real_token(tmp_path):
    corpus = ml.open(toy.sample(60).path, ml.Tokenizer(toy.tokenizer(), pad=toy.SEP))
    with pytest.raises(ml.OptionError, match="hold no lengths"):
        ml.export(loader(corpus), tmp_path, "raw")
    full = loader(corpus, rows=ml.Chunks(tail="drop"))
    ml.export(full, tmp_path, "raw")
    assert_same_rows(read_all(tmp_path), toy.rows(full))


def test_a_rerun_leaves_nothing_stale_and_keeps_the_users_files(tmp_path):
    ml.export(loader(), tmp_path / "fresh", rows_per_file=100)
    ml.export(loader(), tmp_path / "out", "raw", rows_per_file=10)
    (tmp_path / "out" / "notes.txt").write_text("mine")
    ml.export(loader(), tmp_path / "out", epochs=3, rows_per_file=30)
    ml.export(loader(), tmp_path / "out", rows_per_file=100)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh") | {"notes.txt": b"mine"}


def test_files_that_are_not_ours_are_never_overwritten(tmp_path):
    (tmp_path / "export.json").write_text("{}")
    with pytest.raises(ml.DataError, match="not an export"):
        ml.export(loader(), tmp_path)
    with pytest.raises(ml.DataError, match="can't be written"):
        ml.export(loader(), tmp_path / "export.json")
    assert contents(tmp_path) == {"export.json": b"{}"}
    out = tmp_path / "out"
    ml.export(loader(), out)
    (out / "0.npy").write_text("mine")
    before = contents(out)
    with pytest.raises(ml.DataError, match=r"0.npy: is not from an export"):
        ml.export(loader(), out, "raw")
    with pytest.raises(ml.OptionError, match="holds the data being exported"):
        ml.export(ml.Loader(ml.open(out)), out, "hdf5")
    assert contents(out) == before


def test_an_interrupted_export_leaves_the_earlier_one(tmp_path):
    def interrupt(done, total):
        raise KeyboardInterrupt

    ml.export(loader(), tmp_path)
    before = contents(tmp_path)
    with pytest.raises(KeyboardInterrupt):
        ml.export(loader(seed=1), tmp_path, progress=interrupt)
    assert contents(tmp_path) == before


def test_a_killed_export_is_not_data_and_a_rerun_clears_it(tmp_path):
    code = "import os, sys, maskloom as ml\n"
    code += "ml.export(ml.open(sys.argv[1]), sys.argv[2], 'megatron', progress=lambda *_: os._exit(9))"
    assert subprocess.run([sys.executable, "-c", code, toy.sample().path, tmp_path / "out"]).returncode == 9
    with pytest.raises(ml.DataError, match="has not finished"):
        ml.open(tmp_path / "out")
    for name in ("out", "fresh"):
        ml.export(loader(), tmp_path / name)
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


@pytest.mark.parametrize("renames", range(1, 5))
def test_an_export_stopped_between_renames_is_never_read_as_whole(tmp_path, monkeypatch, renames):
    def replace(*paths, real=os.replace, left=iter(range(renames, -1, -1))):  # noqa: B008
        if not next(left):
            raise KeyboardInterrupt
        real(*paths)

    ml.export(loader(), tmp_path / "fresh", "hdf5")
    ml.export(loader(), tmp_path / "out", rows_per_file=50)
    with monkeypatch.context() as patch, pytest.raises(KeyboardInterrupt):
        patch.setattr(os, "replace", replace)
        ml.export(loader(seed=1), tmp_path / "out")
    with pytest.raises(ml.DataError, match="Run the export again"):
        ml.open(tmp_path / "out")
    ml.export(loader(), tmp_path / "out", "hdf5")
    assert contents(tmp_path / "out") == contents(tmp_path / "fresh")


def test_a_missing_cut_or_stray_file_of_an_export_is_noticed(tmp_path):
    source = loader()
    first, second, *_ = ml.export(source, tmp_path, rows_per_file=50).files
    shutil.copy(first, first.with_stem("part-99999"))
    with pytest.raises(ml.DataError, match=r"part-99999.*\*\.tfrecord"):
        ml.open(tmp_path)
    assert len(ml.open(tmp_path / "*.tfrecord")) == source.num_rows + 50
    first.with_stem("part-99999").unlink()
    assert len(ml.open(tmp_path)) == source.num_rows
    os.truncate(first, int(first.with_suffix(".index").read_text().split()[1]))
    first.with_suffix(".index").unlink()
    with pytest.raises(ml.DataError, match="but was exported with"):
        ml.open(first)
    second.unlink()
    with pytest.raises(ml.DataError, match=second.name):
        ml.open(tmp_path)


def test_an_export_refuses_another_vocabulary_and_an_export_of_another_kind(tmp_path):
    ml.export(loader(), tmp_path / "a")
    ml.export(loader(rows=ml.Pairs()), tmp_path / "b")
    with pytest.raises(ml.OptionError, match="another vocabulary"):
        ml.open(tmp_path / "a", with_vocabulary(tmp_path, toy.VOCABULARY[::-1]))
    with pytest.raises(ml.DataError, match="pair_task=nsp"):
        ml.open([tmp_path / "a", tmp_path / "b"])
