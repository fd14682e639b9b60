import io
import json
import os
import pickle
import shutil
import subprocess
import sys
import tarfile
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from maskloom.corpus.stored import verify_corpus
from maskloom.scanning import scan
from maskloom.scanning.scan_tasks import ScanFolder
from tests import toy
from tests.building.support import contents
from tests.scanning.support import clusters, corpus_of, edited, no_syncing, scanned, spelled, words  # noqa: F401
from tests.servers import FolderServer
from tests.support import ROOT, move_cache

DOCUMENTS = [words(100, seed) for seed in range(40)]
DOCUMENTS += [DOCUMENTS[3], edited(DOCUMENTS[3], 1, 0), DOCUMENTS[9], words(10, 99) * 10]
CLUSTERS = [*range(40), 3, 3, 9, 43]
QUIZ = {"quiz": [spelled(DOCUMENTS[20][10:30]), "w5"]}
COLUMNS = ["scan.cluster", "scan.copy", "scan.overlap.quiz", "scan.repetition", "scan.tokens_per_char", "scan.unknown"]


@pytest.fixture(autouse=True)
def small_tasks(monkeypatch):
    monkeypatch.setattr(scan, "TASK_TOKENS", 1000)


def built(folder, documents=DOCUMENTS, **options):
    return ml.build(list(map(spelled, documents)), folder, tokenizer=toy.tokenizer(), workers=1, **options)


def command(*arguments):
    return CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False).stdout


def test_a_scan_changes_no_digest_no_state_and_no_running_loader():
    corpus = corpus_of(DOCUMENTS, shards=2)
    expected = toy.fingerprints(ml.Loader(corpus, 32, 4))
    loader = ml.Loader(ml.open(corpus.path), 32, 4, prefetch=0)
    batches = iter(loader)
    seen, state = toy.fingerprints(islice(batches, 2)), loader.state_dict()
    after = ml.scan(corpus, against=QUIZ).add_column("score", np.arange(len(corpus)))
    assert seen + toy.fingerprints(batches) == expected
    assert after.digest == corpus.digest and after.columns == [*COLUMNS, "score", "tokens", "file"]
    resumed = ml.Loader(after, 32, 4)
    resumed.load_state_dict(state)
    assert seen + toy.fingerprints(resumed) == expected
    assert verify_corpus(after.path)["files"] > verify_corpus(corpus_of(DOCUMENTS, shards=2).path)["files"]
    assert clusters(pickle.loads(pickle.dumps(after))) == CLUSTERS


def test_the_result_is_the_same_however_the_work_is_cut_and_whoever_does_it(monkeypatch):
    expected = contents(scanned(DOCUMENTS, 2, against=QUIZ).path)
    with ThreadPoolExecutor(3) as threads:
        assert contents(scanned(DOCUMENTS, 2, against=QUIZ, executor=threads).path) == expected
        path = corpus_of(DOCUMENTS, 2).path
        assert list(threads.map(lambda _: clusters(ml.scan(path, against=QUIZ)), range(3))) == [CLUSTERS] * 3
        assert contents(path) == expected
    monkeypatch.setattr(scan, "TASK_TOKENS", 1 << 20)
    assert contents(scanned(DOCUMENTS, 2, against=QUIZ).path) == expected


@pytest.mark.interop
def test_local_workers_and_dask_give_the_same_bytes():
    from distributed import Client, LocalCluster

    expected = contents(scanned(DOCUMENTS, 2, against=QUIZ).path)
    assert contents(scanned(DOCUMENTS, 2, against=QUIZ, workers=2).path) == expected
    loopback = {"processes": True, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **loopback) as cluster,
        Client(cluster) as client,
    ):
        assert contents(scanned(DOCUMENTS, 2, against=QUIZ, executor=client).path) == expected
        assert "3 documents" in command("scan", corpus_of(DOCUMENTS).path, "--scheduler", cluster.scheduler_address)


def test_a_scan_that_stops_at_any_write_leaves_all_columns_or_none_and_resumes(monkeypatch):
    expected, replace = contents(scanned(DOCUMENTS, 2, against=QUIZ).path), os.replace
    scan_part, parts_done = ScanFolder.scan_part, []
    monkeypatch.setattr(ScanFolder, "scan_part", lambda *given: (scan_part(*given), parts_done.append(given[1])))
    for stop in range(1, 100, 3):
        path, moves = corpus_of(DOCUMENTS, 2).path, iter(range(stop, -1, -1))
        parts_done.clear()

        def dying(source, target, moves=moves):
            if not next(moves):
                raise KeyboardInterrupt
            replace(source, target)

        try:
            with monkeypatch.context() as patch:
                patch.setattr(os, "replace", dying)
                ml.scan(path, against=QUIZ)
            break
        except KeyboardInterrupt:
            assert ml.open(path).columns == ["tokens", "file"]
        ml.scan(path, against=QUIZ)
        assert contents(path) == expected and len(parts_done) == len(set(parts_done))
    assert 30 < stop < 90


@pytest.mark.interop
def test_a_killed_scan_resumes():
    path = corpus_of(DOCUMENTS, 2).path
    program = f"""
import os, maskloom as ml
from maskloom.scanning import scan, scan_tasks
scan.TASK_TOKENS, scan_tasks.link = 1000, lambda keys: os.kill(os.getpid(), 9)
ml.scan({str(path)!r})"""
    assert subprocess.run([sys.executable, "-c", program]).returncode == -9
    assert ml.open(path).columns == ["tokens", "file"]
    part = next(path.glob(".scanning/*/part-0-0"))
    part.write_bytes(part.read_bytes()[:100])
    with pytest.raises(ml.DataError, match="Rerun the scan"):
        ml.scan(path)
    assert contents(ml.scan(path).path) == contents(scanned(DOCUMENTS, 2).path)


def test_a_rerun_does_only_what_is_new_and_keeps_the_rest(monkeypatch):
    corpus = scanned(DOCUMENTS, against=QUIZ)
    monkeypatch.setattr(scan, "find_clusters", None)
    with monkeypatch.context() as patch:
        patch.setattr(scan, "adding_columns", None)
        assert ml.scan(corpus, against=QUIZ).columns == ml.scan(corpus).columns == corpus.columns
    corpus = ml.scan(corpus, against={"other": [spelled(DOCUMENTS[1])]})
    assert [corpus.column(f"scan.overlap.{name}").nonzero()[0].tolist() for name in ("other", "quiz")] == [[1], [20]]
    corpus = ml.scan(corpus, against={"quiz": [spelled(DOCUMENTS[2])]})
    assert corpus.column("scan.overlap.quiz").nonzero()[0].tolist() == [2]


@pytest.mark.parametrize("how", ["append", "merge", "open"])
def test_columns_are_stale_once_documents_join_until_they_are_made_again(how, tmp_path):
    first = ml.scan(built(tmp_path / "a", DOCUMENTS[:30]), against=QUIZ | {"old": QUIZ["quiz"]})
    first = first.add_column("score", np.arange(30))
    second = ml.scan(built(tmp_path / "b", DOCUMENTS[30:]))
    if how == "append":
        joined = built(tmp_path / "a", DOCUMENTS[30:], append=True)
    else:
        joined = ml.merge([first, second], tmp_path / "c") if how == "merge" else ml.open([first.path, second.path])
    assert joined.columns == ["tokens", "file"]
    for name in COLUMNS:
        with pytest.raises(ml.OptionError, match=r"is stale.*maskloom scan"):
            joined.select([0]).where({name: {"not": None}})
    with pytest.raises(ml.OptionError, match=r"is stale.*select\(range\(0, 30\)\)"):
        joined.column("score")
    earlier = joined.select(range(30)).column("score")
    if how == "open":
        with pytest.raises(ml.OptionError, match="maskloom merge"):
            ml.scan(joined)
        joined = ml.merge([first, second], tmp_path / "c")
    with pytest.warns(ml.DataWarning, match=r"scan\.overlap\.old .*--against"):
        joined = ml.scan(joined, against=QUIZ).add_column("score", [*earlier, *range(30, 44)])
    assert clusters(joined) == CLUSTERS and joined.column("score").tolist() == list(range(44))
    assert joined.columns == [*COLUMNS, "score", "tokens", "file"]
    assert verify_corpus(joined.path)["files"] == sum(path.is_file() for path in joined.path.rglob("*"))
    assert clusters(ml.open(second.path)) == [*range(11), 10, 12, 13]


def test_a_merge_keeps_the_columns_that_all_its_corpora_were_given(tmp_path):
    parts = [built(tmp_path / name, DOCUMENTS[:2]).add_column("by", [name, None]) for name in "ab"]
    assert ml.merge(parts, tmp_path / "c").column("by").tolist() == ["a", None, "b", None]


@pytest.mark.parametrize(
    "values",
    [[0.5, np.nan, 2], [True, False, True], [True, None, False], ["b", None, "é"], np.array(["a", "b", "a"]), range(3)],
    ids=str,
)
def test_a_column_of_ones_own_is_read_back_and_can_be_replaced(values):
    corpus = corpus_of(DOCUMENTS[:3], 2).add_column("own", [7, 8, 9]).add_column("own", values)
    np.testing.assert_equal(ml.open(corpus.path).column("own").tolist(), list(values))
    assert corpus.where({"own": values[0]})[0].tolist() == DOCUMENTS[0]
    assert verify_corpus(corpus.path)["files"] == sum(path.is_file() for path in corpus.path.rglob("*"))


@pytest.mark.parametrize(
    ("name", "values", "message"),
    [
        ("own", [1, 2], "Give one for each"),
        ("own", np.zeros((3, 2)), "Give one for each"),
        ("own", [1, "a", 2], "got int and str"),
        ("own", np.array([2**60, 1, 2]), "as strings"),
        ("tokens", [1, 2, 3], "Choose another"),
        ("scan.copy", [1, 2, 3], "Choose another"),
    ],
)
def test_a_column_that_does_not_fit_is_refused(name, values, message):
    with pytest.raises(ml.OptionError, match=message):
        corpus_of(DOCUMENTS[:3]).add_column(name, values)


def test_columns_go_only_to_the_whole_corpus_that_was_opened(tmp_path):
    corpus = built(tmp_path / "c")
    with pytest.raises(ml.OptionError, match="is a view"):
        ml.scan(corpus.split(0.5)[0])
    with pytest.raises(ml.OptionError, match="maskloom scan"):
        corpus.where({"scan.copy": False})
    built(tmp_path / "c", DOCUMENTS[::-1], overwrite=True)
    with pytest.raises(ml.DataError, match="Open it again"):
        corpus.add_column("score", range(len(corpus)))


def test_a_damaged_column_is_refused_and_a_scan_makes_it_again():
    corpus = scanned(DOCUMENTS)
    (shard,) = corpus.shards
    path = corpus.path / "shards" / shard.entry["name"] / shard.entry["added"]["scan.cluster"]["files"][0]
    path.write_bytes(path.read_bytes()[:-1] + b"!")
    with pytest.raises(ml.DataError, match="maskloom scan"):
        clusters(corpus)
    assert clusters(ml.scan(corpus)) == CLUSTERS


def test_a_remote_corpus_is_not_scanned_but_its_columns_are_read(tmp_path, monkeypatch):
    move_cache(monkeypatch, "ranges", tmp_path / "cache")
    local = built(tmp_path / "served" / "c")
    with FolderServer(tmp_path / "served") as server:
        url = f"{server.url}/c"
        for given in (url, ml.open(url)):
            with pytest.raises(ml.OptionError, match="a copy on a disk"):
                ml.scan(given)
        copy = shutil.copytree(local.path, tmp_path / "copy")
        shutil.copytree(ml.scan(copy).path, local.path, dirs_exist_ok=True)
        assert clusters(ml.open(url)) == CLUSTERS and len(ml.open(url).where({"scan.copy": False})) == 41


def test_the_summary_counts_what_its_where_drops_and_other_commands_show_the_columns(tmp_path):
    for name, texts in (("in", map(spelled, DOCUMENTS)), ("quiz", QUIZ["quiz"])):
        (tmp_path / f"{name}.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
    path = ml.build(tmp_path / "in.jsonl", tmp_path / "c", tokenizer=toy.tokenizer(), workers=1).path
    summary = command("scan", path, "--against", f"quiz={tmp_path}/quiz.jsonl")
    for line in [
        "scan.copy 3 documents (6.82%), 300 tokens (6.82%)",
        "scan.repetition over 0.3 1 document (2.27%), 100 tokens",
        "scan.overlap.quiz over 0 1 document",
        "in all 5 documents",
        "cluster 3, 3 documents",
        f"{tmp_path}/in.jsonl:4, {tmp_path}/in.jsonl:41, {tmp_path}/in.jsonl:42",
        "quiz: 2 items, 1 too short",
        f"in 1 document: {tmp_path}/quiz.jsonl:1",
    ]:
        assert line in " ".join(summary.split())
    *_, python, overrides = summary.splitlines()
    assert len(eval(python, {"corpus": ml.open(path)})) == 39
    assert json.loads(command("stats", path, "--json", *overrides.split()))["data"]["documents"] == 39
    shown = command("show", path, "--cluster", 41)
    assert "cluster 3: 3 documents" in shown and "in.jsonl:41, 100 tokens, equal" in shown and "differs from" in shown
    figures = command("stats", path, "--html", tmp_path / "page.html")
    for name in COLUMNS:
        assert f"column {name}" in figures and f"Documents, by {name}" in (tmp_path / "page.html").read_text()
    assert "in all: 5 documents" in figures


@pytest.mark.interop
def test_release_2_opens_appends_to_and_merges_a_scanned_corpus(tmp_path):
    archive = subprocess.run(["git", "-C", ROOT, "archive", "a962d56", "src"], capture_output=True)
    if archive.returncode:
        pytest.skip("needs release 2 from git history, which this checkout does not have")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(tmp_path, filter="data")
    corpus = ml.scan(built(tmp_path / "c"), against=QUIZ).add_column("name", ["a"] * len(DOCUMENTS))
    program = f"""
import maskloom as ml
from maskloom.corpus.stored import verify_corpus
corpus = ml.open("c")
assert not hasattr(ml, "scan") and corpus.digest == {corpus.digest!r} and verify_corpus("c")
assert [ids.tolist() for ids in corpus] == {DOCUMENTS}
ml.merge(["c", "c"], "merged")
ml.build(["w5 w6"], "c", append=True, workers=1)"""
    variables = {"PYTHONPATH": str(tmp_path / "src"), "MASKLOOM_CACHE": str(tmp_path / "cache"), "NUMBA_OPT": "0"}
    subprocess.run([sys.executable, "-c", program], cwd=tmp_path, env=os.environ | variables, check=True)
    for name in ("c", "merged"):
        with pytest.raises(ml.OptionError, match="is stale"):
            clusters(ml.open(tmp_path / name))


def test_the_similarity_outlives_an_append(tmp_path):
    ml.scan(built(tmp_path / "c"), similarity=0.9)
    ml.build(["w5 w6"], tmp_path / "c", append=True, workers=1)
    assert ml.scan(tmp_path / "c").manifest["scanned"]["scan.copy"]["similarity"] == 0.9


def test_masked_values_are_missing_and_a_float32_meets_the_limit_that_it_prints_as(tmp_path):
    corpus, count = built(tmp_path / "c"), len(DOCUMENTS)
    masked = corpus.add_column("a", np.ma.array(range(count), mask=np.arange(count) == 1)).column("a")
    assert np.isnan(masked).nonzero()[0].tolist() == [1]
    assert len(corpus.add_column("b", np.full(count, 0.7, np.float32)).where({"b": {"min": 0.7}})) == count
