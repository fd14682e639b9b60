"""Corpora at URLs, against real servers on this machine."""

import json
import os
import pickle
import re
import shutil
import signal
import subprocess
import sys
import threading
import time
from concurrent.futures import ThreadPoolExecutor
from itertools import islice

import numpy as np
import pytest
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from maskloom.corpus.remote_placing import RemotePlacement
from maskloom.corpus.saved_counts import saving_counts
from maskloom.formats.finding import kind_of_tokens
from maskloom.rows import windows
from maskloom.storage import parallel
from maskloom.storage.files import checksum
from maskloom.storage.parallel import FETCHING
from maskloom.storage.remote import retries, web
from maskloom.storage.remote.range_cache import RANGE_BYTES
from maskloom.storage.remote.remote_folder import RemoteFolder
from tests import toy
from tests.array_corpora import write_corpus
from tests.servers import FAULTS, FolderServer, s3_server
from tests.support import BERT, PROSE, ROOT, move_cache

SHARDS = 24
STAGES = [ml.Stage(tokens=9000, seq_len=24), ml.Stage(tokens=30_000, rows=ml.Chunks(pack=True))]
RECIPES = {
    "plain": {},
    "unlabelled": {"objective": ml.Causal(), "rows": ml.Chunks(across_documents=True)},
    "packed": {"rows": ml.Sentences(pack=True, short_prob=0.2), "objective": ml.MLM(unit="word")},
    "paired": {"rows": ml.Pairs(pack=True)},
    "swapped": {"rows": ml.Pairs(task="sop")},
    "staged": {"stages": STAGES},
}


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def served(tmp_path_factory):
    """`small` has over-long sentences and a column, `old` no range checksums, and `large` some 40 MB."""
    folder = tmp_path_factory.mktemp("served")
    records = [
        {"id": 7 * number, "lang": "abc"[number % 3], "text": "\n".join(map(toy.tokenizer().decode, document))}
        for number, document in enumerate(toy.documents(500, words=40))
    ]
    options = {"split": "line", "keep": ["lang"], "id_field": "id", "shard_tokens": 9000, "workers": 1}
    ml.build(records, folder / "small", tokenizer=toy.tokenizer(), **options)
    ml.build(records, folder / "words", tokenizer=toy.tokenizer(), words="spaces", **options)
    toy.drop_checksums(shutil.copytree(folder / "small", folder / "old"))
    shutil.copytree(ROOT / "tests/compatibility/v1/corpus", folder / "release-1")
    rng, size = np.random.default_rng(0), 700_000
    shards = [
        (rng.integers(5, 255, size), np.arange(0, size + 1, 25), np.arange(0, size // 25 + 1, 20))
        for _ in range(SHARDS)
    ]
    write_corpus(folder / "large", toy.tokenizer(), shards)
    return folder


@pytest.fixture(autouse=True)
def own_cache(monkeypatch, tmp_path):
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(retries, "sleep", lambda seconds: None)
    for kind in ("remote", "rows", "uploads"):
        (tmp_path / kind).mkdir()
        move_cache(monkeypatch, kind, tmp_path / kind)


@pytest.fixture
def server(served):
    with FolderServer(served) as server:
        yield server


@pytest.fixture(scope="module")
def s3(served):
    with pytest.MonkeyPatch.context() as monkeypatch, s3_server(monkeypatch) as system:
        for name in ("small", "release-1"):
            system.put(str(served / name), f"bucket/{name}", recursive=True)
        yield system


@pytest.fixture(params=["http", "s3"])
def root(request):
    return (
        request.getfixturevalue("server").url
        if request.param == "http"
        else request.getfixturevalue("s3") and "s3://bucket"
    )


def digests(batches, count=None):
    return [checksum(b"".join(array.tobytes() for array in batch.values())) for batch in islice(batches, count)]


def small(data, **recipe):
    return ml.Loader(data, 32, 16, layout="segments", **{"shuffle_window": 3, **recipe})


def large(data, **recipe):
    return ml.Loader(data, 512, 128, rows=ml.Chunks(across_documents=True), shuffle_window=2, last="pad", **recipe)


def size_of(folder):
    return sum(file.stat().st_size for file in folder.rglob("*") if file.is_file())


@pytest.mark.parametrize("recipe", RECIPES)
def test_batches_equal_the_local_corpuss(recipe, served, root):
    local, remote = (small(ml.open(f"{place}/small"), **RECIPES[recipe]) for place in (served, root))
    assert remote.account == local.account
    assert remote.sources(40) == local.sources(40)
    assert digests(remote) == digests(local)


@pytest.mark.parametrize("name", ["old", "words"])
@pytest.mark.parametrize("recipe", ["packed", "paired"])
def test_so_do_those_of_a_corpus_without_checksums_or_with_words(name, recipe, served, server):
    local, remote = (small(ml.open(f"{place}/{name}"), **RECIPES[recipe]) for place in (served, server.url))
    assert digests(remote) == digests(local)


def test_release_1s_corpus_gives_its_batches(served, root):
    local, remote = (small(ml.open(f"{place}/release-1"), rows=ml.Pairs()) for place in (served, root))
    assert digests(remote) == digests(local)


def test_views_and_mixes_equal_the_local_ones(served, root):
    def loaders(corpus):
        yield small(corpus.where({"lang": "b", "tokens": {"min": 40}}))
        yield small(corpus.split(0.2)[1], rows=ml.Pairs())
        yield small(ml.Mix.from_column(corpus, "lang"), stages=STAGES)
        yield small(ml.Mix({"far": (corpus, 3), "near": (toy.sample(), 1)}))

    local, remote = ml.open(served / "small"), ml.open(f"{root}/small")
    assert [digests(loader, 150) for loader in loaders(remote)] == [digests(loader, 150) for loader in loaders(local)]
    assert (remote[-1].tolist(), remote.origin(3), remote.digest) == (local[-1].tolist(), local.origin(3), local.digest)
    assert remote.integer_ids(np.array([499, 0, 60])).tolist() == [7 * 499, 0, 420]


def test_remote_documents_that_end_in_a_separator_give_the_local_rows(served, server):
    texts = [f"w{5 + number % 200} w6 w7{'[SEP]' * (number % 3 > 0)}" for number in range(900)]
    local = ml.build(texts, served / "ended", tokenizer=toy.tokenizer(), special_tokens="keep", shard_tokens=900)
    both = [ml.Loader(data, 32, 8, objective=ml.Causal()) for data in (local, ml.open(f"{server.url}/ended"))]
    assert both[1].account.used + both[1].account.framing == 900 * 5
    assert digests(both[0], 50) == digests(both[1], 50)


@pytest.mark.parametrize("end", ["[SEP]", ""])
def test_saved_counts_spare_a_new_machine_the_sample_of_documents_edges(end, served, server, tmp_path, monkeypatch):
    monkeypatch.setattr("maskloom.rows.text_checks._READ_WHOLE", 0)
    monkeypatch.setattr("maskloom.rows.windows.MIN_CACHED_TOKENS", 0)
    texts = [f"w{5 + number % 200} w6 w7{end}" for number in range(900)]
    local = ml.build(texts, served / f"edges{len(end)}", tokenizer=toy.tokenizer(), special_tokens="keep")
    with saving_counts():
        expected = digests(ml.Loader(local, 32, 8, objective=ml.Causal()))
    move_cache(monkeypatch, "rows", tmp_path)
    loader = ml.Loader(ml.open(f"{server.url}/{local.path.name}"), 32, 8, objective=ml.Causal())
    assert not [name for name, *_ in server.sent if name.endswith(".npy")]
    assert digests(loader) == expected


def test_staged_mixes_in_several_loaders_share_the_fetching_threads(served, server, monkeypatch):
    assert parallel.MOST_THREADS == 64
    monkeypatch.setattr(parallel, "MOST_THREADS", 4)  # which even a busy machine reaches

    def first_batches(place, seed):
        corpus = ml.open(f"{place}/large")
        mix = ml.Mix({str(number): (corpus.split(0.5, seed=number)[0], 1) for number in range(6)})
        return digests(ml.Loader(mix, 128, 64, seed=seed, stages=[ml.Stage(tokens=120_000)]), 8)

    counts, server.delay = [], 0.02
    server.instead = lambda request: counts.append(sum(each.name == FETCHING for each in threading.enumerate()))
    with ThreadPoolExecutor(2) as pool:
        found = list(pool.map(first_batches, [server.url] * 2, range(2)))
    assert found == [first_batches(served, seed) for seed in range(2)]
    assert max(counts) == 4


def test_a_window_of_one_document_draws_on_others(served, server):
    documents = [[sentence for document in toy.documents(30, seed) for sentence in document] for seed in range(3)]
    shutil.copytree(toy.corpus(documents, 3).path, served / "few")
    stages = [ml.Stage(tokens=300)]
    local, remote = (
        small(ml.open(f"{place}/few"), rows=ml.Pairs(), stages=stages, last="pad") for place in (served, server.url)
    )
    assert digests(remote) == digests(local) != []


def test_a_local_state_resumes_remotely_and_a_loader_pickles_and_forks(served, root):
    local, remote = small(ml.open(served / "small")), small(ml.open(f"{root}/small"))
    digests(local, 9)
    remote.load_state_dict(local.state_dict())
    expected, first = digests(local), digests(remote, 1)
    assert first + digests(pickle.loads(pickle.dumps(remote))) == expected
    remote.data.shards[0].folder.cache.slots["key"] = 0  # so that the child must fetch
    remote.data.shards[0].folder.cache.slots["stamp"] = 0
    if not (child := os.fork()):
        try:
            signal.alarm(60)
            os._exit(first + digests(remote) != expected)
        finally:
            os._exit(2)
    assert os.waitpid(child, 0)[1] == 0
    assert first + digests(remote) == expected


@pytest.mark.parametrize(("name", "make"), [("large", large), ("old", small)])
def test_failing_requests_change_no_batch(name, make, served, server, monkeypatch):
    monkeypatch.setattr(web, "STALL_SECONDS", 0.5)
    server.fault_share = 0.1 if name == "large" else 0.25
    assert digests(make(ml.open(f"{server.url}/{name}"))) == digests(make(ml.open(served / name)))
    assert all(server.faults[fault] for fault in FAULTS) or name == "old"


def test_with_the_server_gone_comes_an_error_and_a_rerun_resumes(served, server):
    loader, found = large(ml.open(f"{server.url}/large")), []
    with pytest.raises(ml.DataError, match=r"127\.0\.0\.1.*after trying for 900 s"):
        for batch in loader:
            found += digests([batch])
            server.is_down = True
    server.is_down = False
    again = large(ml.open(f"{server.url}/large"))
    again.load_state_dict(loader.state_dict())
    assert found + digests(again) == digests(large(ml.open(served / "large")))


@pytest.mark.parametrize("name", ["small", "old"])
@pytest.mark.parametrize("change", ["edited", "shortened", "removed"])
def test_a_corpus_that_changes_under_its_reader_is_an_error(name, change, served, tmp_path):
    folder = shutil.copytree(served / name, tmp_path / "served" / "c")
    with FolderServer(folder.parent) as server:
        corpus = ml.open(f"{server.url}/c")
        file = max(folder.glob("shards/*/tokens.npy"))
        data = file.read_bytes()
        file.unlink() if change == "removed" else file.write_bytes(data[:-2] + b"\7\0" * (change == "edited"))
        with pytest.raises(ml.DataError, match=r"tokens\.npy: .*has changed since it was opened"):
            digests(small(corpus, last="pad"))
        with pytest.raises(ml.DataError, match=r"tokens\.npy"):
            run("verify", f"{server.url}/c")


def test_a_damaged_cache_is_fetched_again(served, server, tmp_path):
    expected = digests(small(ml.open(f"{server.url}/small")))
    (file,) = (tmp_path / "remote").glob("*.ranges")
    slots, rng = RemoteFolder(server.url).cache, np.random.default_rng(0)
    start = file.stat().st_size - slots.data.nbytes
    with open(file, "r+b") as opened:
        for slot in np.flatnonzero(slots.slots["key"])[::2].tolist():
            os.pwrite(opened.fileno(), rng.bytes(40), start + slot * 65536 + 130)
    slots.slots.view(np.int64)[rng.integers(200, size=30)] = rng.integers(-(2**63), 2**63, 30)
    assert digests(small(ml.open(f"{server.url}/small"))) == expected


def test_the_cache_keeps_its_limit_and_an_epoch_fetches_the_corpus_once(served, server, tmp_path):
    limit = size_of(served / "large") // 5
    expected = digests(large(ml.open(served / "large")))
    remote = large(ml.open(f"{server.url}/large", cache_limit=limit))
    server.sent.clear()
    assert digests(remote) == expected
    assert size_of(tmp_path / "remote") <= limit
    assert server.bytes_sent <= 1.1 * size_of(served / "large")


def test_a_limit_under_the_working_set_is_refused_with_one_that_works(served, server):
    with pytest.raises(ml.OptionError, match="shuffle_window") as refusal:
        large(ml.open(f"{server.url}/large", cache_limit="3MB"))
    limit = re.search(r'cache_limit="(\w+)"', str(refusal.value))[1]
    assert digests(large(ml.open(f"{server.url}/large", cache_limit=limit)), 30) == digests(
        large(ml.open(served / "large")), 30
    )


def test_readers_that_take_each_others_slots_stay_right(served, server, monkeypatch):
    monkeypatch.setattr(RemotePlacement, "check_room", lambda self, plans: None)
    remote = large(ml.open(f"{server.url}/large", cache_limit="1MB"), threads=3)
    assert digests(remote, 8) == digests(large(ml.open(served / "large")), 8)


def test_saved_counts_spare_a_start_the_offsets(served, tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(windows, "MIN_CACHED_TOKENS", 0)
    folder = shutil.copytree(served / "large", tmp_path / "served" / "c")
    with FolderServer(folder.parent) as server:
        ml.Loader(ml.open(f"{server.url}/c"), 100)
        assert "--save-counts" in caplog.text
        run("plan", folder, "seq_len=512", "--save-counts")
        run("plan", folder, "stages=[{tokens: 1M}, {tokens: 2M, seq_len: 64}]", "--save-counts")
        for file in (tmp_path / "rows").iterdir():
            file.unlink()
        server.sent.clear()
        corpus = ml.open(f"{server.url}/c", cache_limit="1GB")
        ml.Loader(corpus, stages=[ml.Stage(tokens="1M"), ml.Stage(tokens="2M", seq_len=64)])
        loader = ml.Loader(corpus, 512, 2)
        assert not [name for name, *_ in server.sent if "shards" in name]
        assert digests([loader.batch_at(20_000)]) == digests([ml.Loader(ml.open(folder), 512, 2).batch_at(20_000)])
        assert len({name for name, *_ in server.sent if "sentences" in name}) <= 2


RANK = """
import json, sys, time
from pathlib import Path
import maskloom as ml
from maskloom.storage import cache
from tests.corpus.test_remote_corpus import digests, large

url, folder, rank = sys.argv[1:]
others = cache.cache_folder
cache.cache_folder = lambda kind: Path(folder) if kind == "remote" else others(kind)
loader = large(ml.open(url, cache_limit="100MB"), rank=int(rank), world_size=4)
print(json.dumps(digests(loader)))
"""


def test_four_processes_fetch_each_range_about_once_and_a_killed_one_harms_none(served, server, tmp_path):
    server.delay = 0.02
    command = [sys.executable, "-c", RANK, f"{server.url}/large", tmp_path / "remote"]
    ranks = [subprocess.Popen([*command, str(rank)], stdout=subprocess.PIPE, cwd=ROOT) for rank in range(4)]
    while server.bytes_sent < size_of(served / "large") / 3 and ranks[0].poll() is None:
        time.sleep(0.002)
    ranks[0].kill()
    outputs = [rank.communicate(timeout=200)[0] for rank in ranks]
    for rank in (1, 2, 3):
        assert json.loads(outputs[rank]) == digests(large(ml.open(served / "large"), rank=rank, world_size=4))
    assert ranks[0].returncode == -signal.SIGKILL
    assert server.bytes_sent <= 1.15 * size_of(served / "large")


def test_commands_and_recipes_take_urls_and_show_no_credentials(served, server, tmp_path):
    url = server.url.replace("//", "//user:secret@") + "/small/?signature=secret"
    outputs = [run(command, url, "seq_len=32", "data.cache_limit=50MB") for command in ("show", "stats", "verify")]
    outputs.append(run("plan", url, "--num-epochs", 1))
    assert "secret" not in "".join(outputs) + repr(ml.open(url))
    assert outputs[0] == run("show", served / "small", "seq_len=32")
    for place, name in ((url, "far"), (served / "small", "near")):
        run("export", place, "seq_len=32", "--format", "raw", "-o", tmp_path / name)
    assert {file.name: file.read_bytes() for file in (tmp_path / "far").glob("*.npy")} == {
        file.name: file.read_bytes() for file in (tmp_path / "near").glob("*.npy")
    }
    config = {"data": {"path": url, "storage_options": {"headers": {"A": "b"}}, "where": {"lang": "a"}}, "seq_len": 32}
    assert ml.Loader.from_config(config).data.digest == ml.open(served / "small").where({"lang": "a"}).digest
    assert kind_of_tokens(url) == "corpus"
    assert kind_of_tokens(f"{server.url}/text") is None


@pytest.mark.parametrize(
    ("path", "options", "said"),
    [
        ("/nothing", {}, "is not a corpus"),
        ("/small", {"cache_limit": "plenty"}, "such as"),
        ("/small", {"storage_options": {"key": "a"}}, "only storage option"),
        ("/small", {"format": "tfrecord"}, "mounted file system"),
    ],
)
def test_what_cannot_be_opened_is_refused(path, options, said, server):
    with pytest.raises(ml.Error, match=said):
        ml.open(server.url + path, **options)


def test_a_build_uploads_its_manifest_last_and_a_rerun_finishes_it(s3, tmp_path, monkeypatch):
    texts, url = [f"w{number} w7" for number in range(5, 200)], "s3://bucket/built"
    options = {"tokenizer": toy.tokenizer(), "shard_tokens": 200, "workers": 1}
    upload, uploaded = RemoteFolder.upload, []

    def failing(folder, name, file):
        if len(uploaded) == 5:
            uploaded.append("failure")
            raise KeyboardInterrupt
        uploaded.append(name)
        upload(folder, name, file)

    monkeypatch.setattr(RemoteFolder, "upload", failing)
    with pytest.raises(KeyboardInterrupt):
        ml.build(texts, url, **options)
    with pytest.raises(ml.DataError, match="is not a corpus"):
        ml.open(url)
    assert ml.build(texts, url, **options).digest == ml.build(texts, tmp_path / "local", **options).digest
    assert uploaded.index("manifest.json") == len(uploaded) - 1
    assert "no faults" in run("verify", url)
    count = len(uploaded)
    assert len(ml.build(texts, url, **options)) == len(texts) and len(uploaded) == count
    with pytest.raises(ml.DataError, match="already holds a corpus"):
        ml.build(texts[:3], url, **options)
    assert len(ml.build(texts[:3], url, overwrite=True, **options)) == 3
    s3.invalidate_cache()
    assert len(s3.ls("bucket/built/shards")) == 1
    assert not list((tmp_path / "uploads").iterdir())
    s3.pipe("bucket/theirs/notes.txt", b"a")
    with pytest.raises(ml.DataError, match=r"not a corpus, such as 'notes\.txt'"):
        ml.build(texts, "s3://bucket/theirs", overwrite=True, **options)


def test_a_rare_part_is_fetched_only_as_its_rows_are_drawn(served, server):
    def batches(far):
        mix = ml.Mix({"near": (toy.sample(), 99), "far": (far, 1)})
        return digests(ml.Loader(mix, 512, 8, rows=ml.Chunks(across_documents=True)), 60)

    assert batches(ml.open(f"{server.url}/large")) == batches(ml.open(served / "large"))
    assert 0 < sum(end - start for name, start, end in server.sent if "tokens" in name) < size_of(served / "large") / 20


@pytest.mark.parametrize("recipe", [{}, {"stages": [{"tokens": 3000}]}])
def test_the_requests_of_a_recipes_parts_overlap(recipe, served, server):
    for number in range(6):
        shutil.copytree(toy.corpus(toy.documents(40, number)).path, served / f"part{number}", dirs_exist_ok=True)
    meetings = {name: threading.Barrier(6, timeout=30) for name in ("manifest.json", "sentences.npy")}

    def meet(request):
        if meeting := meetings.get(request.path.rpartition("/")[2]):
            meeting.wait()

    server.instead = meet
    parts = {f"p{number}": {"path": f"{server.url}/part{number}", "weight": 1} for number in range(6)}
    assert digests(ml.Loader.from_config({"data": {"mix": parts}, "seq_len": 32, "batch_size": 8, **recipe}), 1)
    assert not any(meeting.broken for meeting in meetings.values())


@pytest.mark.parametrize("recipe", ["plain", "paired"])
def test_sentences_longer_than_rows_are_cut_as_the_local_ones_are_in_a_stage(recipe, served, server):
    tokenizer = ml.Tokenizer(BERT)
    ml.build(PROSE[:40], served / "unsplit", tokenizer=tokenizer, split="paragraph", shard_tokens=9000, workers=1)
    local, remote = (
        small(ml.open(f"{place}/unsplit"), stages=[ml.Stage(tokens=20_000)], **RECIPES[recipe])
        for place in (served, server.url)
    )
    assert digests(remote) == digests(local)


@pytest.mark.parametrize(
    "offsets", [([0, 9, 5, 20], [0, 1, 3]), ([0, 5, 9, 20], [0, 2, 1, 3]), ([0, 5, 9, 21], [0, 1, 3])]
)
def test_remote_offsets_that_are_out_of_order_never_reach_a_kernel(offsets, served, server, tmp_path):
    folder = write_corpus(served / tmp_path.name, toy.tokenizer(), [(np.full(20, 7), *map(np.array, offsets))]).path
    with pytest.raises(ml.DataError, match="offsets are out of order"):
        small(ml.open(f"{server.url}/{folder.name}"))


@pytest.mark.parametrize(("holes", "requests"), [([3, 9], 1), ([2, 3, 4, 9, 10, 15], 4)])
def test_one_request_spans_a_few_cached_ranges_but_not_many(holes, requests, served, server):
    file = ml.open(f"{server.url}/large").shards[0].file("tokens")
    for hole in holes:
        file.read(hole * RANGE_BYTES, hole * RANGE_BYTES + 1)
    server.sent.clear()
    content = (served / "large" / file.name).read_bytes()
    assert file.read(0, file.size).tobytes() == content
    assert len(server.sent) == requests
    assert file.read(0, file.size).tobytes() == content and len(server.sent) == requests
