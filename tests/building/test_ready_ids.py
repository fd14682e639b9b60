"""Building from ids that other tools made."""

import gzip
import json
import shlex
import shutil
import struct
import subprocess
from itertools import islice

import numpy as np
import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from typer.testing import CliRunner

import maskloom as ml
from maskloom.building import input_plan
from maskloom.building.unframing import unframed
from maskloom.cli import app
from maskloom.inputs.reading import KnownIds
from tests.support import BERT, GPT2, ROOT, real_data

EOS, CLS, SEP = 50256, 101, 102
RNG = np.random.default_rng(0)
DOCUMENTS = [RNG.integers(1000, 30_000, size).tolist() for size in RNG.integers(1, 400, 120)]


def documents_of(corpus):
    return [document.tolist() for document in corpus]


def flat(dtype, before=(), after=(EOS,), documents=DOCUMENTS):
    return np.concatenate([[*before, *ids, *after] for ids in documents]).astype(dtype)


def write_llm_c(folder, magic=(20240520, 1), dtype="<u2"):
    ids = flat(dtype, (EOS,), ())
    (folder / "train.bin").write_bytes(struct.pack("<iii", *magic, len(ids)).ljust(1024, b"\0") + ids.tobytes())
    return folder / "train.bin"


def write_datatrove(folder):
    flat("<u2").tofile(folder / "0.ds")
    np.cumsum([len(ids) + 1 for ids in DOCUMENTS]).astype("<u8").tofile(folder / "0.ds.index")
    (folder / "0.ds.metadata").write_text(f"{GPT2}|2\n{len(flat('<u2'))}\n")
    return folder


def write_bare(name, dtype):
    def write(folder):
        flat(dtype).tofile(folder / name)
        return folder / name

    return write


def write_npy(folder):
    np.save(folder / "ids.npy", flat("<i4"))
    return folder / "ids.npy"


def write_jsonl(folder):
    (folder / "a.jsonl").write_text("".join(json.dumps({"input_ids": [*ids, EOS]}) + "\n" for ids in DOCUMENTS))
    return folder / "a.jsonl"


def write_json(folder):
    (folder / "a.json").write_text(json.dumps([{"input_ids": ids} for ids in DOCUMENTS], indent=1))
    return folder / "a.json"


def write_parquet(folder):
    pq.write_table(pa.table({"input_ids": DOCUMENTS}), folder / "a.parquet")
    return folder / "a.parquet"


def write_dataset(folder):
    import datasets

    datasets.Dataset.from_dict({"input_ids": DOCUMENTS}).save_to_disk(folder / "saved")
    return folder / "saved"


def write_mds(folder):
    records = ({"input_ids": ids} for ids in DOCUMENTS)
    corpus = ml.build(records, folder.parent / "source", tokenizer=GPT2, tokens_field="input_ids")
    ml.export(corpus, folder / "mds", "mds", append_eos=True)
    return folder / "mds"


FIELD = {"tokens_field": "input_ids"}
WRITERS = {
    "llm.c": (write_llm_c, {}),
    "llm.c, wide": (lambda folder: write_llm_c(folder, (20240801, 7), "<u4"), {}),
    "datatrove": (write_datatrove, {}),
    "nanoGPT": (write_bare("train.bin", "<u2"), {"format": "ids", "dtype": "uint16"}),
    "OLMo": (write_bare("part-0.npy", "<u4"), {"format": "ids", "dtype": "uint32"}),
    "npy": (write_npy, {"format": "ids"}),
    "jsonl": (write_jsonl, FIELD),
    "json": (write_json, FIELD),
    "parquet": (write_parquet, FIELD),
    "datasets": (write_dataset, FIELD),
    "mds": (write_mds, FIELD),
}


def written(kind, tmp_path):
    (folder := tmp_path / "in").mkdir()
    return WRITERS[kind][0](folder), WRITERS[kind][1]


@pytest.mark.parametrize("kind", WRITERS)
def test_open_answers_with_a_build_command_that_gives_the_documents(kind, tmp_path, monkeypatch):
    path, options = written(kind, tmp_path)
    monkeypatch.chdir(tmp_path)
    with pytest.raises(ml.Error) as refusal:
        ml.open(path)
    advice = shlex.split(str(refusal.value).rpartition(": maskloom ")[2].replace("TOKENIZER", GPT2))
    assert CliRunner().invoke(app, advice, catch_exceptions=False).exit_code == 0
    assert documents_of(ml.open("new.corpus")) == DOCUMENTS
    assert ml.build(path, "direct", tokenizer=GPT2, **options).digest == ml.open("new.corpus").digest


@pytest.mark.parametrize("kind", ["datatrove", "nanoGPT", "llm.c", "jsonl", "mds"])
def test_the_size_of_a_task_changes_nothing(kind, tmp_path, monkeypatch):
    path, options = written(kind, tmp_path)
    whole = ml.build(path, tmp_path / "whole", tokenizer=GPT2, **options)
    monkeypatch.setattr(input_plan, "BATCH_BYTES", 4096)
    cut = ml.build(path, tmp_path / "cut", tokenizer=GPT2, workers=2 if kind == "nanoGPT" else 1, **options)
    assert cut.digest == whole.digest
    assert [cut.origin(index).line for index in range(len(cut))] == list(range(1, len(DOCUMENTS) + 1))


def test_framing_and_padding_are_taken_off_and_counted(tmp_path):
    rows = [[CLS, *ids[:20], SEP] for ids in DOCUMENTS]
    records = [
        {"input_ids": [*row, *[0] * (22 - len(row))], "lang": "ab"[number % 2], "id": number}
        for number, row in enumerate(rows)
    ]
    corpus = ml.build(records, tmp_path / "c", tokenizer=BERT, keep=["lang"], id_field="id", **FIELD)
    assert documents_of(corpus) == [ids[:20] for ids in DOCUMENTS]
    assert documents_of(corpus.where({"lang": "b"})) == [ids[:20] for ids in DOCUMENTS[1::2]]
    assert corpus.origin(7).id == 7
    padding = sum(22 - len(row) for row in rows)
    taken_off = corpus.manifest["builds"][0]["account"]["taken_off"]
    assert taken_off == {"special tokens": 2 * len(rows), "padding tokens": padding}


def test_the_attention_mask_tells_padding_and_separators_cut_a_record(tmp_path):
    records = [{"input_ids": [7, 7, 5, 6, EOS, 8], "attention_mask": [0, 0, 1, 1, 1, 1]}, {"input_ids": [EOS]}]
    corpus = ml.build(records, tmp_path / "c", tokenizer=GPT2, **FIELD)
    assert documents_of(corpus) == [[5, 6], [8]]
    assert corpus.manifest["builds"][0]["account"]["skipped"] == {"no tokens": 1}
    kept = ml.build(records, tmp_path / "k", tokenizer=GPT2, special_tokens="keep", **FIELD)
    assert documents_of(kept) == [[5, 6, EOS, 8]]


def test_unframing_equals_a_naive_twin():
    known, rng = KnownIds(10, (1, 2), (0,)), np.random.default_rng(1)
    for _ in range(300):
        records = [rng.integers(0, 6, rng.integers(0, 9)).tolist() for _ in range(rng.integers(1, 5))]
        expected = []
        for record in records:
            marked = "".join("0ss345"[id] for id in record).strip("0s")
            expected += [[int(id) for id in part.strip("0")] for part in marked.split("s") if part.strip("0")] or [[]]
        tokens = np.array([id for record in records for id in record], np.uint32)
        found = unframed(tokens, np.cumsum([len(record) for record in records]), known, True)
        assert [part.tolist() for part in np.split(found.tokens, np.cumsum(found.lengths)[:-1])] == expected
        assert sum(found.taken_off.values()) + len(found.tokens) == len(tokens)


def test_an_id_outside_the_vocabulary_names_its_file_and_record(tmp_path):
    documents = [*DOCUMENTS[:2], [5, 60_000], *DOCUMENTS[2:]]
    flat("<u2", documents=documents).tofile(path := tmp_path / "train.bin")
    with pytest.raises(ml.InputError, match=r"train\.bin.*record 3.*60,000 is outside the vocabulary of 50,257"):
        ml.build(path, tmp_path / "c", tokenizer=GPT2, dtype="uint16")
    with pytest.warns(ml.DataWarning, match="1 bad record"):
        corpus = ml.build(path, tmp_path / "d", tokenizer=GPT2, dtype="uint16", on_error="skip")
    assert documents_of(corpus) == DOCUMENTS


@pytest.mark.parametrize(
    ("real", "given"),
    [("uint16", None), ("uint32", None), ("uint32", "uint16"), ("uint16", "uint32"), ("int64", "uint32")],
)
def test_a_missing_or_wrong_width_is_answered_with_the_right_one(real, given, tmp_path):
    ids = flat(real)
    ids[: len(ids) // 2 * 2].tofile(path := tmp_path / "train.bin")
    with pytest.raises(ml.InputError, match=f"--dtype {real}"):
        ml.build(path, tmp_path / "c", tokenizer=GPT2, format="ids", dtype=given, on_error="skip")


def test_a_pickled_column_is_never_loaded(tmp_path):
    path, _ = written("mds", tmp_path)
    shard = path / "shard.00000.mds"
    (alone := tmp_path / "alone.mds").write_bytes(shard.read_bytes().replace(b'"ndarray:uint16"', b'"pkl"'.ljust(16)))
    with pytest.raises(ml.InputError, match="'pkl', which is never decoded"):
        ml.build(alone, tmp_path / "c", tokenizer=GPT2, **FIELD)


@pytest.mark.filterwarnings("ignore::maskloom.DataWarning")
@pytest.mark.parametrize("rounds", [12, pytest.param(400, marks=pytest.mark.interop)])
@pytest.mark.parametrize("kind", ["llm.c", "datatrove", "npy", "mds", "bare mds"])
def test_cut_or_altered_files_give_an_error_or_valid_ids(kind, rounds, tmp_path):
    path, options = written(kind.removeprefix("bare "), tmp_path)
    path = shutil.copy(path / "shard.00000.mds", tmp_path) if kind == "bare mds" else path
    names = ("*.ds*", "*.mds", "index.json")
    files = [file for name in names for file in (tmp_path / "in").rglob(name)] if kind in ("datatrove", "mds") else []
    files, tokenizer, rng = sorted(files) or [tmp_path / path], ml.Tokenizer(GPT2), np.random.default_rng(2)
    for number in range(rounds):
        file = files[rng.integers(len(files))]
        original, is_cut = file.read_bytes(), number % 2
        altered = np.frombuffer(original, np.uint8).copy()
        altered[rng.integers(min(len(altered), rng.choice([16, 140, 1000, 10**9])), size=2)] ^= np.uint8(
            rng.integers(1, 256)
        )
        file.write_bytes(original[: rng.integers(1, len(original))] if is_cut else altered.tobytes())
        try:
            corpus = ml.build(path, tmp_path / "c", tokenizer=tokenizer, **options)
        except ml.Error:
            pass
        else:
            # Only MDS with its index has a hash, but all of these state their sizes.
            assert documents_of(corpus) == DOCUMENTS or not (is_cut or kind == "mds"), (file, number)
            assert max(map(max, documents_of(corpus))) < tokenizer.vocab_size
        file.write_bytes(original)
        shutil.rmtree(tmp_path / "c", ignore_errors=True)


@pytest.mark.parametrize(
    ("name", "tokenizer", "options"), [("mds-ids", BERT, FIELD), ("mds-text-zstd", BERT, {}), ("datatrove", GPT2, {})]
)
def test_the_real_writers_files_give_the_documents_of_their_text(name, tokenizer, options, tmp_path):
    built = ml.build(real_data(f"tokenized/{name}"), tmp_path / "ids", tokenizer=tokenizer, **options)
    with gzip.open(real_data("text/wikipedia.jsonl.gz")) as lines:
        text = ml.build(list(map(json.loads, islice(lines, 100))), tmp_path / "text", tokenizer=tokenizer)
    assert documents_of(built) == documents_of(text)


READ_MDS = """
import json, sys, types

sys.modules["streaming.vision"] = types.SimpleNamespace()  # it needs torchvision
from streaming import LocalDataset

samples = LocalDataset(sys.argv[1])
print(json.dumps([{name: getattr(value, "tolist", lambda: value)() for name, value in samples[index].items()}
                  for index in range(len(samples))]))
"""


def exported_rows(tmp_path, **recipe):
    corpus = ml.build([{"input_ids": ids} for ids in DOCUMENTS], tmp_path / "c", tokenizer=BERT, **FIELD)
    loader = ml.Loader(corpus, 64, 16, last="short", **recipe)
    ml.export(loader, tmp_path / "rows", "mds", rows_per_file=100)
    batches = list(loader)
    return corpus, {name: np.concatenate([batch[name] for batch in batches]).tolist() for name in batches[0]}


def test_exported_rows_hold_the_loaders_inputs(tmp_path):
    _, rows = exported_rows(tmp_path, objective=ml.Causal())
    again = ml.build(tmp_path / "rows", tmp_path / "again", tokenizer=BERT, **FIELD)
    assert documents_of(again) == [[id for id in row if id not in (0, CLS, SEP)] for row in rows["input_ids"]]


@pytest.mark.interop
@pytest.mark.parametrize("recipe", [{}, {"rows": ml.Chunks(pack=True), "layout": "segments"}])
def test_mosaicml_streaming_reads_our_documents_and_rows(recipe, tmp_path):
    def read(folder):
        return json.loads(subprocess.check_output([ROOT / ".venv-peers/bin/python", "-c", READ_MDS, folder]))

    corpus, rows = exported_rows(tmp_path, **recipe)
    samples = read(tmp_path / "rows")
    assert {name: [sample[name] for sample in samples] for name in samples[0]} == rows
    ml.export(corpus, tmp_path / "documents", "mds")
    assert read(tmp_path / "documents") == [{"input_ids": ids, "len": len(ids)} for ids in DOCUMENTS]
