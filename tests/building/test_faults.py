"""Builds that are killed, starved of disk or raced all end in the bytes of an unbroken one."""

import multiprocessing
import os
import resource
import signal
import subprocess
import sys
import time
from concurrent.futures import ThreadPoolExecutor
from functools import partial

import psutil
import pytest

import maskloom as ml
from maskloom.building.fragments import BuildFolder
from maskloom.building.shard_writer import ShardWriter
from maskloom.corpus.stored import open_corpus
from tests.building.support import RECORDS, TEXTS, build, contents, write_inputs, write_jsonl
from tests.building.support import small_batches as small_batches
from tests.building.victims import digest_if_any
from tests.support import ROOT, maskloom

SLOW = pytest.mark.interop
SCRIPT = """
import itertools, json, signal, sys
signal.signal(signal.SIGINT, signal.default_int_handler)  # a background job starts with it ignored
import maskloom as ml
from maskloom.building import input_plan
input_plan.BATCH_BYTES = 4096
print("started", flush=True)
inputs = sys.argv[1] if sys.argv[1] != "endless" else (f"Text {number}." for number in itertools.count())
print(ml.build(inputs, sys.argv[2], tokenizer=sys.argv[3], workers=int(sys.argv[4]), shard_tokens=8000).digest)
"""


@pytest.fixture
def unbroken(tmp_path):
    build(write_inputs(tmp_path / "in"), tmp_path / "unbroken")
    return contents(tmp_path / "unbroken")


def start_script(tmp_path, inputs, workers, **options):
    """A user's script, with no `__main__` guard."""
    script = tmp_path / "script.py"
    if not script.exists():
        script.write_text(SCRIPT)
    command = [sys.executable, script, inputs, tmp_path / "out", tmp_path / "unbroken", str(workers)]
    return subprocess.Popen(command, stdout=subprocess.PIPE, text=True, **options)


def wait_for(condition):
    deadline = time.monotonic() + 120
    while not condition():
        assert time.monotonic() < deadline
        time.sleep(0.005)


def kills(*arguments):
    """How many kills each case came through."""
    command = [sys.executable, "-m", "tests.building.victims", *map(str, arguments)]
    return {
        name: int(count)
        for name, count in map(str.split, subprocess.check_output(command, cwd=ROOT, text=True).splitlines())
    }


def test_killed_at_20_random_moments_and_rerun(tmp_path):
    assert kills("at_random", tmp_path, 20, "many_files") == {"many_files": 20}


@pytest.mark.parametrize(
    ("signal", "cases"),
    [
        (9, ["build", "another_tokenizer", "append"]),
        (2, ["merge"]),
        pytest.param(9, ["overwrite", "merge", "merge_over", "add_checksums", "export", "export_over"], marks=SLOW),
        pytest.param(
            2,
            ["build", "another_tokenizer", "append", "merge_over", "add_checksums", "export", "export_over"],
            marks=SLOW,
        ),
    ],
)
def test_killed_before_each_change_to_the_disk_and_rerun(tmp_path, signal, cases):
    counts = kills("every_step", tmp_path, signal, *cases)
    assert list(counts) == cases
    assert min(counts.values()) > 10


@SLOW
def test_killed_at_1000_random_moments_with_and_without_workers(tmp_path):
    assert sum(kills("at_random", tmp_path, 1000).values()) == 1000


def test_a_rerun_repeats_no_finished_fragment_or_shard(tmp_path, unbroken, monkeypatch):
    finish, finished = ShardWriter.finish, []

    def interrupted_once(self, number):
        finished.append(number)
        if finished == [0, 1, 2]:
            raise KeyboardInterrupt
        return finish(self, number)

    monkeypatch.setattr(ShardWriter, "finish", interrupted_once)
    with pytest.raises(KeyboardInterrupt):
        build(tmp_path / "in", tmp_path / "out")
    monkeypatch.setattr(BuildFolder, "tokenize", None)
    build(tmp_path / "in", tmp_path / "out")
    assert finished[:4] == [0, 1, 2, 2]
    assert contents(tmp_path / "out") == unbroken


def test_unfinished_work_on_other_inputs_or_settings_is_not_mixed_in(tmp_path, unbroken):
    write_jsonl(tmp_path / "in/0.jsonl", RECORDS[:250][::-1])
    build(tmp_path / "in", tmp_path / "out", part=(0, 2))
    write_inputs(tmp_path / "in")
    build(tmp_path / "in", tmp_path / "out", part=(0, 2), split="none")
    build(tmp_path / "in", tmp_path / "out")
    assert contents(tmp_path / "out") == unbroken


def test_a_fragment_torn_by_a_power_cut_is_noticed_and_made_again(tmp_path, unbroken):
    build(tmp_path / "in", tmp_path / "out", part=(0, 2))
    for fragment in list((tmp_path / "out").rglob("*.fragment"))[:3]:
        fragment.write_bytes(b"")
    with pytest.raises(ml.DataError, match="Rerun"):
        build(tmp_path / "in", tmp_path / "out")
    build(tmp_path / "in", tmp_path / "out")
    assert contents(tmp_path / "out") == unbroken


@pytest.mark.parametrize(("room", "failing"), [(1000, "the tokenizer"), (1000, "a fragment"), (30_000, "a shard")])
def test_a_failing_write_is_an_error_and_a_rerun_finishes(tmp_path, room, failing):
    attempt = partial(build, write_inputs(tmp_path / "in"), shard_tokens=10**6)
    if failing != "the tokenizer":
        attempt(tmp_path / "out", part=(0, 2))
    limits = resource.getrlimit(resource.RLIMIT_FSIZE)
    resource.setrlimit(resource.RLIMIT_FSIZE, (room, limits[1]))
    try:
        with pytest.raises(ml.DataError, match="can't be written"):
            attempt(tmp_path / "out")
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
    assert digest_if_any(tmp_path / "out") is None
    assert contents(attempt(tmp_path / "out").path) == contents(attempt(tmp_path / "unbroken").path)


def workers_of(pid):
    return [child for child in psutil.Process(pid).children() if not has_ended(child) and is_worker(child)]


def is_worker(process):
    return "--process-name" in process.cmdline()


def test_a_killed_worker_is_replaced(tmp_path):
    seen = []

    def texts():
        yield from TEXTS[:200]
        seen.extend(workers_of(os.getpid()))
        assert [worker.environ()["RAYON_NUM_THREADS"] for worker in seen] == ["1", "1"]
        seen[0].kill()
        while not all(map(has_ended, seen)):  # the pool ends the other one once it has noticed
            time.sleep(0.01)
        yield from TEXTS[200:]
        assert len(set(workers_of(os.getpid())) - set(seen)) == 2

    build(texts(), tmp_path / "out", workers=2)
    build(TEXTS, tmp_path / "unbroken")
    assert contents(tmp_path / "out") == contents(tmp_path / "unbroken")
    assert workers_of(os.getpid()) == []


def test_a_task_that_kills_every_worker_is_an_error(tmp_path, monkeypatch):
    with monkeypatch.context() as patch:
        patch.setattr(BuildFolder, "tokenize", staticmethod(lambda batch: os._exit(9)))
        with pytest.raises(ml.Error, match="a worker died 3 times"):
            build(TEXTS, tmp_path / "out", workers=2)
    assert len(build(TEXTS, tmp_path / "out", workers=1)) == len(TEXTS)


def test_a_daemon_process_can_build(tmp_path, monkeypatch):
    monkeypatch.setattr(multiprocessing.current_process(), "daemon", True)
    assert len(build(TEXTS, tmp_path / "out", workers=2)) == len(TEXTS)


@pytest.mark.parametrize("how", ["kill", "interrupt", "interrupt while they start"])
def test_a_script_needs_no_guard_and_its_workers_end_quietly_with_it(tmp_path, unbroken, how):
    with start_script(tmp_path, "endless", 2, stderr=subprocess.PIPE, start_new_session=True) as script:
        try:
            wait_for(lambda: len(workers_of(script.pid)) == 2)
            wait_for(lambda: "start" in how or any((tmp_path / "out").rglob("*.fragment")))
            children = psutil.Process(script.pid).children()
            if how == "kill":
                script.kill()
            else:
                os.killpg(script.pid, signal.SIGINT)  # as a terminal does
            output, errors = script.communicate(timeout=60)
        finally:
            script.kill()
    assert output == "started\n"
    if how == "kill":
        assert errors == ""
    else:
        assert errors.count("Traceback") == 1 and errors.endswith("KeyboardInterrupt\n"), errors
    wait_for(lambda: all(map(has_ended, children)))


def has_ended(process):
    try:
        return process.status() == psutil.STATUS_ZOMBIE
    except psutil.NoSuchProcess:
        return True


def test_eight_ranks_at_once_all_get_the_corpus(tmp_path, unbroken):
    ranks = [start_script(tmp_path, tmp_path / "in", 1) for _ in range(8)]
    assert {rank.communicate()[0] for rank in ranks} == {f"started\n{digest_if_any(tmp_path / 'unbroken')}\n"}
    assert contents(tmp_path / "out") == unbroken


def test_of_two_different_builds_racing_for_a_folder_one_wins_whole(tmp_path):
    with ThreadPoolExecutor(2) as threads:
        racers = {threads.submit(build, texts, tmp_path / "out"): texts for texts in (TEXTS[:200], TEXTS[200:])}
    (winner,) = [racer for racer in racers if not isinstance(racer.exception(), ml.DataError)]
    assert winner.result().digest == build(racers[winner], tmp_path / "alone").digest
    assert contents(tmp_path / "out") == contents(tmp_path / "alone")


def test_parts_running_at_once_make_one_corpus(tmp_path, unbroken):
    def attempt(part):
        return build(tmp_path / "in", tmp_path / "out", part=(part, 4), tokenizer=tmp_path / "unbroken")

    with ThreadPoolExecutor(5) as threads:
        assert any(corpus is not None for corpus in list(threads.map(attempt, [0, 1, 2, 3, 3])))
    assert contents(tmp_path / "out") == unbroken


def test_dask_gives_the_local_bytes_even_when_a_worker_is_killed(tmp_path, unbroken):
    from distributed import Client, LocalCluster

    loopback = {"processes": True, "protocol": "tcp://", "host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    with (
        LocalCluster(n_workers=2, threads_per_worker=1, scheduler_kwargs={"dashboard": False}, **loopback) as cluster,
        Client(cluster) as client,
    ):
        build(tmp_path / "in", tmp_path / "dask", executor=client, workers=None)
        assert contents(tmp_path / "dask") == unbroken
        for name, executor in (("kept-by-dask", client), ("kept", None)):
            build(tmp_path / "in", tmp_path / name, executor=executor, keep=["id"])
        assert contents(tmp_path / "kept-by-dask") == contents(tmp_path / "kept") != unbroken

        ids = ml.export(open_corpus(tmp_path / "dask"), tmp_path / "mds", "mds").files[0].parent
        for name, executor in (("ids-by-dask", client), ("ids", None)):
            build(ids, tmp_path / name, executor=executor, tokens_field="input_ids")
        assert contents(tmp_path / "ids-by-dask") == contents(tmp_path / "ids")

        options = "--tokenizer", tmp_path / "unbroken", "--scheduler", cluster.scheduler_address
        assert maskloom("build", tmp_path / "in", "-o", tmp_path / "command", *options).returncode == 0
        assert len(open_corpus(tmp_path / "command")) == len(TEXTS)

        with pytest.raises(ml.InputError, match=r"bad\.jsonl:2"):
            build(write_jsonl(tmp_path / "bad.jsonl", ["a", None]), tmp_path / "bad", executor=client)

        victim = psutil.Process(min(client.run(os.getpid).values()))

        def texts():
            yield from TEXTS[:200]
            victim.kill()
            yield from TEXTS[200:]

        build(texts(), tmp_path / "killed", executor=client, workers=None)
        assert has_ended(victim)
    build(TEXTS, tmp_path / "local")
    assert contents(tmp_path / "killed") == contents(tmp_path / "local")
