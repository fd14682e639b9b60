import errno
import fcntl
import time
from concurrent.futures import ThreadPoolExecutor

import pytest

import maskloom as ml
from maskloom.storage.locks import locked


def test_one_holder_at_a_time_though_each_removes_the_file(tmp_path):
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


def test_a_file_system_without_locks_draws_a_warning(tmp_path, monkeypatch):
    def unsupported(*_):
        raise OSError(errno.ENOLCK, "no locks")

    monkeypatch.setattr(fcntl, "flock", unsupported)
    with pytest.warns(ml.DataWarning, match="no locks"), locked(tmp_path / "lock"):
        pass
