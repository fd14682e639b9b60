import errno
import fcntl
import os
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import maskloom as ml
from maskloom.storage import locks
from maskloom.storage.locks import locked
from tests import toy


@pytest.fixture
def no_locks(monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)


@pytest.mark.parametrize("has_locks", [True, False])
def test_one_holder_at_a_time_though_each_removes_the_file(tmp_path, has_locks, request):
    if not has_locks:
        request.getfixturevalue("no_locks")
    inside = []

    def hold(number):
        with locked(tmp_path / "lock"):
            inside.append(number)
            time.sleep(0.001)
            inside.append(number)

    with ThreadPoolExecutor(4) as threads:
        list(threads.map(hold, range(60)))
    assert inside[::2] == inside[1::2]
    assert list(tmp_path.iterdir()) == []


def test_the_lock_is_on_a_file_which_is_what_nfs_shares(tmp_path):
    with locked(tmp_path / "lock"), open(tmp_path / "lock", "rb+") as file:
        with pytest.raises(BlockingIOError):
            fcntl.flock(file, fcntl.LOCK_EX | fcntl.LOCK_NB)
        with pytest.raises(BlockingIOError), locked(tmp_path / "lock", wait=False):
            pass


def test_without_locks_a_second_writer_is_still_turned_away(tmp_path, no_locks, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.9)
    with locked(tmp_path / "lock"), pytest.raises(BlockingIOError), locked(tmp_path / "lock", wait=False):
        pass


def test_without_locks_a_killed_holder_keeps_nobody_out(tmp_path, no_locks, monkeypatch):
    monkeypatch.setattr(locks, "LEASE_SECONDS", 0.9)
    if not (child := os.fork()):
        try:
            with locked(tmp_path / "lock"):
                os._exit(0)
        finally:
            os._exit(1)
    assert os.waitpid(child, 0)[1] == 0 and len(list(tmp_path.iterdir())) == 2
    with locked(tmp_path / "lock", wait=False):
        pass


def test_without_locks_a_build_and_an_export_work(tmp_path, no_locks):
    corpus = ml.build(["w5 w6 w7"] * 40, tmp_path / "c", tokenizer=toy.tokenizer(), workers=1, progress=False)
    ml.export(ml.Loader(corpus, 16, 2), tmp_path / "out", format="raw")
    assert len(ml.open(tmp_path / "out")) and not list(tmp_path.rglob("*lock*"))
