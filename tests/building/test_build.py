import gzip
import json
import os
import pty
import subprocess
import sys
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest
import tokenizers

import maskloom as ml
from maskloom.building import input_plan, tokenizer_sample
from maskloom.building.fragments import BuildFolder
from maskloom.corpus import Origin
from maskloom.corpus.stored import open_corpus, verify_corpus
from tests.building.support import (
    RECORDS,
    TEXTS,
    build,
    contents,
    encoded,
    ids,
    quietly,
    tokenizer,
    write_inputs,
    write_jsonl,
)
from tests.building.support import small_batches as small_batches
from tests.inputs.formats import WRITERS
from tests.support import BERT, maskloom


def account(corpus):
    return corpus.manifest["builds"][-1]["account"]


@pytest.fixture
def tokenized(monkeypatch):
    """The batches that this process tokenizes."""
    batches, original = [], BuildFolder._fragment
    monkeypatch.setattr(BuildFolder, "_fragment", lambda self, batch: batches.append(batch) or original(self, batch))
    return batches


def test_documents_keep_their_ids_sentences_and_origins_across_batches_and_shards(tmp_path):
    corpus = build(write_inputs(tmp_path / "in"), tmp_path / "out", id_field="id")
    reference = tokenizers.Tokenizer.from_str(tokenizer().json)
    assert ids(corpus) == [reference.encode(text, add_special_tokens=False).ids for text in TEXTS]
    for number, text in enumerate(TEXTS):
        alone = tokenizer().encode_documents([text], "sentence")
        assert list(map(len, corpus.sentences(number))) == np.diff(alone.sentences).tolist()
        name, line = ("0", number + 1) if number < 250 else (number // 5 * 5, number % 5 + 1)
        assert corpus.origin(number) == Origin(f"{tmp_path}/in/{name}.jsonl", line, f"doc-{number}")
    assert len(corpus.shards) > 2
    assert all(8000 <= shard.num_tokens < 8000 + max(map(len, corpus)) for shard in corpus.shards[:-1])


def test_bytes_depend_on_neither_workers_nor_executor(tmp_path):
    inputs = write_inputs(tmp_path / "in")
    (inputs / "z.jsonl.gz").write_bytes(gzip.compress((inputs / "0.jsonl").read_bytes()))
    for workers in (1, 2, 3):
        build(inputs, tmp_path / str(workers), workers=workers, id_field="id", keep=["id"])
    with ThreadPoolExecutor(2) as executor:
        build(inputs, tmp_path / "threads", executor=executor, workers=2, id_field="id", keep=["id"])
    for other in ("2", "3", "threads"):
        assert contents(tmp_path / other) == contents(tmp_path / "1")


@pytest.mark.parametrize("fails", [False, True])
def test_workers_delete_fragments_only_once_the_corpus_is_whole(fails, tmp_path, monkeypatch):
    build(write_inputs(tmp_path / "in"), tmp_path / "expected")
    real, seen = BuildFolder.discard, []

    def discard(work, names):
        seen.append(contents(tmp_path / "c")["manifest.json"])
        real(work, None if fails else names)

    monkeypatch.setattr("maskloom.building.tasks._DISCARDED_AT_ONCE", 3)
    monkeypatch.setattr(BuildFolder, "discard", discard)
    build(tmp_path / "in", tmp_path / "c")
    assert contents(tmp_path / "c") == contents(tmp_path / "expected")
    assert set(seen) == {contents(tmp_path / "expected")["manifest.json"]}


def test_shards_do_not_depend_on_the_size_of_batches(tmp_path, monkeypatch):
    first = build(write_inputs(tmp_path / "in"), tmp_path / "a", id_field="id")
    monkeypatch.setattr(input_plan, "BATCH_BYTES", 1 << 20)
    assert build(tmp_path / "in", tmp_path / "b", id_field="id").manifest["shards"] == first.manifest["shards"]


def test_one_large_file_or_stream_goes_to_the_workers_and_a_small_one_starts_none(tmp_path, tokenized):
    assert ids(build(iter(TEXTS), tmp_path / "large", workers=2)) == encoded(TEXTS)
    assert not tokenized
    assert len(build(TEXTS[:3], tmp_path / "small", workers=4)) == 3
    assert tokenized


def test_every_format_gives_the_same_corpus(tmp_path):
    records = [{"id": number, "text": text} for number, text in enumerate(TEXTS[:60])]
    digest = build(records, tmp_path / "memory").digest
    for name, write in WRITERS.items():
        (tmp_path / name).write_bytes(write(records))
        corpus = build(tmp_path / name, tmp_path / f"{name}.corpus", id_field="id")
        assert corpus.digest == digest
        assert corpus.shards[0].integer_ids(np.arange(5)).tolist() == [0, 1, 2, 3, 4]


def test_any_id_is_read_back_whole(tmp_path):
    given = [0, 2**32 + 5, -1, -7, "12", "007", "line\nbreak", "", None, "é"]
    corpus = build([{"text": "a", "id": identity} for identity in given], tmp_path / "out", id_field="id")
    assert [corpus.origin(number).id for number in range(len(given))] == given
    assert corpus.shards[0].integer_ids(np.arange(10)).tolist() == [0, 2**32 + 5, -1, -1, 12, -1, -1, -1, -1, -1]
    assert corpus.origin(2) == Origin(None, 3, -1)


def test_the_account_adds_up_and_bad_records_are_listed(tmp_path):
    path = write_jsonl(
        tmp_path / "a.jsonl", [*RECORDS[:50], {"text": " "}, {"text": None}, RECORDS[0], {}, RECORDS[50]]
    )
    with pytest.warns(ml.DataWarning, match="2 bad records left out"):
        corpus = build(path, tmp_path / "out", on_error="skip", dedupe=True)
    assert (account(corpus)["read"], account(corpus)["kept"], len(corpus)) == (55, 51, 51)
    assert account(corpus)["skipped"] == {"duplicate": 1, "missing field": 1, "no tokens": 1, "null text": 1}
    (listed,) = (tmp_path / "out").glob("skipped-*.jsonl")
    places = [(skip["file"], skip["line"]) for skip in map(json.loads, listed.read_text().splitlines())]
    assert places == [(str(path), 52), (str(path), 54)]
    assert corpus.origin(50).line == 55


@pytest.mark.parametrize("workers", [1, 2])
def test_bad_input_names_its_line_and_leaves_no_corpus(tmp_path, workers):
    path = write_jsonl(tmp_path / "a.jsonl", [*RECORDS[:300], {"body": "x"}, *RECORDS[300:]])
    with pytest.raises(ml.InputError, match=r"a\.jsonl:301: no field 'text'"):
        build(path, tmp_path / "out", workers=workers)
    with pytest.raises(ml.DataError, match="Rerun the build"):
        open_corpus(tmp_path / "out")


def test_repairing_a_record_or_skipping_it_keeps_the_work_done(tmp_path, tokenized):
    for name, repair in (("skipped", False), ("repaired", True)):
        path = write_jsonl(tmp_path / f"{name}.jsonl", [*RECORDS, {"text": None}])
        with pytest.raises(ml.InputError):
            build(path, tmp_path / name)
        tokenized.clear()
        if repair:
            write_jsonl(path, RECORDS)
        assert ids(quietly(path, tmp_path / name, on_error="fail" if repair else "skip")) == encoded(TEXTS)
        assert len(tokenized) <= 1


@pytest.mark.parametrize("texts", [[], ["", " "], [{"body": "x"}]])
def test_nothing_to_store_is_an_error_that_leaves_no_folder(tmp_path, texts):
    with pytest.raises(ml.InputError, match="nothing to store"):
        build(texts, tmp_path / "out", on_error="skip")
    assert not (tmp_path / "out").exists()


def test_likely_mistakes_are_warned_of(tmp_path):
    with pytest.warns(ml.DataWarning, match="unknown token"):
        build(["ሰላም and some more"], tmp_path / "unknown")
    with pytest.warns(ml.DataWarning, match="too long for a title"):
        build(["word " * 100 + "\n\nthe rest"], tmp_path / "title", skip_title=True)
    (tmp_path / "a.txt").write_text("one\ntwo\n")
    with pytest.warns(ml.DataWarning, match="--document-per"):
        build(tmp_path / "a.txt", tmp_path / "text")


@pytest.mark.parametrize(
    "make", [lambda folder: folder, lambda _: TEXTS, lambda _: iter(TEXTS)], ids=["files", "list", "iterator"]
)
def test_the_same_build_again_returns_the_finished_corpus(tmp_path, tokenized, make):
    inputs = write_inputs(tmp_path / "in")
    first = build(make(inputs), tmp_path / "out")
    tokenized.clear()
    os.utime(inputs / "0.jsonl", (1, 1))
    assert build(make(inputs), tmp_path / "out").digest == first.digest
    assert not tokenized


def test_unchanged_files_are_not_even_read_again(tmp_path, monkeypatch):
    first = build(write_inputs(tmp_path / "in"), tmp_path / "out")
    monkeypatch.setattr(input_plan.InputGroup, "batches", None)
    assert build(tmp_path / "in", tmp_path / "out").digest == first.digest


def test_changed_inputs_and_settings_are_noticed(tmp_path):
    path = write_jsonl(tmp_path / "a.jsonl", ["one thing"])
    build(path, tmp_path / "out")
    before, status = contents(tmp_path / "out"), path.stat()
    with pytest.raises(ml.DataError, match=r"split='sentence', not 'none'.*--overwrite"):
        build(path, tmp_path / "out", split="none")
    with pytest.raises(ml.DataError, match="another tokenizer"):
        build(path, tmp_path / "out", tokenizer=ml.Tokenizer(tokenizer(), mask="[PAD]"))
    write_jsonl(path, ["two thing"])
    os.utime(path, ns=(status.st_atime_ns, status.st_mtime_ns))
    with pytest.raises(ml.DataError, match="other inputs"):
        build(path, tmp_path / "out")
    assert contents(tmp_path / "out") == before


def test_a_file_that_changes_during_the_build_is_noticed(tmp_path, monkeypatch):
    path, original = write_jsonl(tmp_path / "a.jsonl", ["one"]), BuildFolder._fragment
    monkeypatch.setattr(BuildFolder, "_fragment", lambda *given: write_jsonl(path, ["one", "two"]) and original(*given))
    with pytest.raises(ml.InputError, match="changed while"):
        build(path, tmp_path / "out")


@pytest.mark.parametrize("name", ["thesis.tex", "manifest.json", "tokenizer.json"])
def test_a_folder_that_is_not_ours_is_never_overwritten(tmp_path, name):
    (tmp_path / name).write_text("{}")
    for output in (tmp_path, tmp_path / name):
        with pytest.raises(ml.DataError, match="new or empty folder"):
            build(["a"], output, overwrite=True)
    assert contents(tmp_path) == {name: b"{}"}


def test_overwriting_replaces_the_corpus_only_once_the_new_one_is_whole(tmp_path):
    quietly([*TEXTS[:99], None], tmp_path / "out", on_error="skip")
    with pytest.raises(ml.InputError):
        build([*TEXTS[99:], None], tmp_path / "out", overwrite=True)
    assert ids(open_corpus(tmp_path / "out")) == encoded(TEXTS[:99])
    (tmp_path / "out/notes.txt").write_text("mine")
    build(TEXTS[99:], tmp_path / "out", overwrite=True)
    build(TEXTS[99:], tmp_path / "fresh")
    assert contents(tmp_path / "out") == {**contents(tmp_path / "fresh"), "notes.txt": b"mine"}


@pytest.mark.parametrize("pattern", ["manifest.json", "tokenizer.json", "shards/*/tokens.npy"])
def test_overwriting_repairs_a_damaged_corpus(tmp_path, pattern):
    build(["a"], tmp_path / "out")
    whole = contents(tmp_path / "out")
    next((tmp_path / "out").glob(pattern)).write_text("damaged")
    build(["a"], tmp_path / "out", overwrite=True)
    assert contents(tmp_path / "out") == whole


def test_a_corpus_inside_the_input_folder_is_not_input(tmp_path):
    inputs = write_inputs(tmp_path / "in")
    first = build(inputs, inputs / "out")
    assert build(inputs, inputs / "out").digest == build(f"{inputs}/**", inputs / "other").digest == first.digest


def test_appending_adds_shards_rewrites_none_and_happens_once(tmp_path):
    build(TEXTS[:200], tmp_path / "out", append=True)
    files = {path: path.stat().st_ino for path in (tmp_path / "out/shards").rglob("*.npy")}
    for more in (TEXTS[200:], TEXTS[200:], iter(TEXTS[200:])):
        assert ids(build(more, tmp_path / "out", append=True, tokenizer=None)) == encoded(TEXTS)
    assert files == {path: path.stat().st_ino for path in files}
    assert verify_corpus(tmp_path / "out")["documents"] == len(TEXTS)
    assert not (tmp_path / "out/.building").exists()
    with pytest.raises(ml.OptionError, match="split='sentence'"):
        build(["a"], tmp_path / "out", append=True, split="none")
    with pytest.raises(ml.OptionError, match="another tokenizer"):
        build(["a"], tmp_path / "out", append=True, tokenizer=ml.Tokenizer(tokenizer(), mask="[PAD]"))


def test_dedupe_keeps_the_first_of_each_also_against_what_was_there(tmp_path):
    order = np.random.default_rng(0).integers(0, 150, 400)
    texts = [TEXTS[number] for number in order]
    expected = [list(document) for document in dict.fromkeys(map(tuple, encoded(texts)))]
    build(texts[:100], tmp_path / "out", dedupe=True)
    corpus = build(texts[100:], tmp_path / "out", dedupe=True, append=True)
    assert ids(corpus) == expected
    assert all(sum(map(len, corpus.sentences(number))) == len(expected[number]) for number in range(len(corpus)))
    assert ids(build(texts[:9], tmp_path / "out", dedupe=True, append=True)) == expected


def test_parts_share_the_work_and_the_last_makes_the_same_corpus(tmp_path, tokenized):
    inputs = write_inputs(tmp_path / "in")
    build(inputs, tmp_path / "whole")
    batches, shares = len(tokenized), []
    for part in (2, 0, 0, 1):
        tokenized.clear()
        assert (build(inputs, tmp_path / "out", part=(part, 3)) is None) == (part != 1)
        shares.append(len(tokenized))
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")
    assert sum(shares) == batches
    assert shares[2] == 0
    assert max(shares) < batches / 2


def test_merging_joins_corpora_in_order_with_their_origins(tmp_path):
    first, second = build(TEXTS[:200], tmp_path / "a"), quietly([None, *TEXTS[200:]], tmp_path / "b", on_error="skip")
    for _ in range(2):
        merged = ml.merge([first, tmp_path / "b"], tmp_path / "both")
    assert ids(merged) == encoded(TEXTS)
    assert merged.origin(200) == second.origin(0)
    assert verify_corpus(tmp_path / "both")["documents"] == len(TEXTS)
    with pytest.raises(ml.DataError, match="--overwrite"):
        ml.merge([second, first], tmp_path / "both")
    assert ids(ml.merge([first, first], tmp_path / "both", overwrite=True)) == encoded(TEXTS[:200] * 2)


def test_what_was_built_in_the_home_folder_is_merged_by_the_same_name(tmp_path, monkeypatch):
    built = build(TEXTS[:5], tmp_path / "a")
    monkeypatch.setenv("HOME", str(tmp_path))
    assert ids(ml.merge(["~/a"], "~/b")) == ids(built)


def test_what_cannot_be_merged_is_refused(tmp_path):
    first = build(TEXTS[:50], tmp_path / "a")
    other_split = build(["a"], tmp_path / "b", split="none")
    other_roles = build(["a"], tmp_path / "c", tokenizer=ml.Tokenizer(tokenizer(), mask="[PAD]"))
    for corpora in ([first, other_split], [first, other_roles], [first.split(0.5)[0]], []):
        with pytest.raises(ml.OptionError):
            ml.merge(corpora, tmp_path / "out")
    with pytest.raises(ml.OptionError, match="one of the corpora"):
        ml.merge([first], tmp_path / "a", overwrite=True)
    next((tmp_path / "a").rglob("tokens.npy")).write_text("damaged")
    with pytest.raises(ml.DataError, match="checksum"):
        ml.merge([first], tmp_path / "out")


@pytest.mark.parametrize("kind", ["wordpiece", "bpe"])
def test_a_trained_tokenizer_loads_with_transformers_and_no_sampled_text_is_lost(tmp_path, monkeypatch, kind):
    from transformers import AutoTokenizer

    monkeypatch.setattr(tokenizer_sample, "SAMPLE_BYTES", 50_000)
    options = {"tokenizer": None, "train_tokenizer": kind, "vocab_size": 600}
    corpus = build(iter(TEXTS), tmp_path / "out", **options)
    loaded = AutoTokenizer.from_pretrained(tmp_path / "out")
    framed = [[loaded.cls_token_id, *document, loaded.sep_token_id] for document in ids(corpus)]
    assert loaded(TEXTS)["input_ids"] == framed
    assert (len(loaded), loaded.mask_token_id) == (600, corpus.tokenizer.mask_id)
    assert build(iter(TEXTS), tmp_path / "out", **options).digest == corpus.digest


def test_parts_share_one_trained_tokenizer_which_is_that_of_a_whole_build(tmp_path):
    inputs, options = (
        write_inputs(tmp_path / "in"),
        {"tokenizer": None, "train_tokenizer": "wordpiece", "vocab_size": 600},
    )
    build(inputs, tmp_path / "whole", **options)
    for part in range(2):
        build(inputs, tmp_path / "out", part=(part, 2), **options)
    assert contents(tmp_path / "out") == contents(tmp_path / "whole")


@pytest.mark.parametrize(
    "options",
    [
        {"split": "sentences"},
        {"workers": 0},
        {"encoding": "klingon"},
        {"on_error": "ignore"},
        {"format": "xml"},
        {"text_field": ""},
        {"tokenizer": None},
        {"train_tokenizer": "bpe"},
        {"vocab_size": 500},
        {"overwrite": True, "append": True},
        {"part": (3, 3)},
        {"part": (0, 2)},
        {"executor": "tcp://127.0.0.1:1"},
    ],
    ids=str,
)
def test_a_wrong_option_is_refused_before_anything_is_written(tmp_path, options):
    with pytest.raises(ml.OptionError):
        build(["a"], tmp_path / "out", **options)
    assert not (tmp_path / "out").exists()


def test_the_command_reads_a_pipe_and_ends_with_the_account(tmp_path):
    lines = '{"text": "One. Two."}\n{"text": ""}\nbroken\n'
    done = maskloom("build", "-", "-o", tmp_path / "a", "--tokenizer", BERT, "--on-error", "skip", input=lines)
    assert "3 documents read = 1 kept + 2 skipped (1 bad JSON, 1 no tokens)" in done.stdout
    assert "warning: 1 bad record left out" in done.stderr
    merged = maskloom("merge", tmp_path / "a", tmp_path / "a", "-o", tmp_path / "b")
    assert "2 documents, 4 sentences, 8 tokens, in 2 shards" in merged.stdout


def test_the_command_takes_no_argument_for_a_text_and_fails_in_one_line(tmp_path):
    done = maskloom("build", "gone\x1b[2J", "-o", tmp_path / "a", "--tokenizer", BERT)
    assert (done.returncode, done.stderr) == (1, "error: gone\\x1b[2J: no such file or folder. Check the path.\n")


def test_a_terminal_gets_a_progress_bar_and_the_default_for_text_is_stated(tmp_path):
    (tmp_path / "a.txt").write_text("Some text.")
    ours, theirs = pty.openpty()
    command = [
        sys.executable,
        "-m",
        "maskloom",
        "build",
        tmp_path / "a.txt",
        "-o",
        tmp_path / "out",
        "--tokenizer",
        BERT,
    ]
    done = subprocess.run(
        command, stdout=subprocess.PIPE, stderr=theirs, env={**os.environ, "TERM": "xterm"}, check=True
    )
    assert b"tokenizing" in os.read(ours, 1 << 16)
    assert b"a document per file (the default" in done.stdout
    os.close(ours)
    os.close(theirs)
