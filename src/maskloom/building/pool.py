"""Local worker processes.

Unlike those of `multiprocessing`, they never import the user's main module, so a script needs no `__main__` guard;
one that is killed is replaced; and they end with their parent.
"""

import fcntl
import os
import pickle
import subprocess
import sys
import threading
import time
import traceback
from collections.abc import Callable
from concurrent.futures import Future, ThreadPoolExecutor
from contextlib import suppress
from subprocess import PIPE
from typing import Any

from maskloom.errors import Error

_START = (
    "import signal, sys; signal.signal(signal.SIGINT, signal.SIG_IGN); sys.path[:] = sys.argv[2:]; "
    f"from {__name__} import serve; serve(int(sys.argv[1]))"
)
_ONE_THREAD = dict.fromkeys(("RAYON_NUM_THREADS", "OMP_NUM_THREADS", "OPENBLAS_NUM_THREADS"), "1")
_ATTEMPTS = 3


class Pool:
    """Each thread feeds one process, which starts with its first task."""

    def __init__(self, workers: int) -> None:
        self._threads = ThreadPoolExecutor(workers, "maskloom-build")
        self._mine = threading.local()
        self._processes: list[subprocess.Popen[bytes]] = []
        self._guard = threading.Lock()
        self._closed = False

    def submit(self, task: Callable[[], None]) -> Future[None]:
        return self._threads.submit(self._run, task)

    def close(self) -> None:
        with self._guard:
            self._closed = True
            for process in self._processes:
                process.kill()
        self._threads.shutdown(cancel_futures=True)
        for process in self._processes:
            with suppress(OSError), process:  # closes the pipes and waits
                pass
            process.wait()

    def _process(self) -> Any:
        if getattr(self._mine, "process", None) is None:
            with self._guard:
                if self._closed:
                    raise Error("the build was stopped.")
                command = [sys.executable, "-c", _START, str(os.getpid()), *map(os.path.abspath, sys.path)]
                environment = {**os.environ, **_ONE_THREAD}
                self._mine.process = subprocess.Popen(command, stdin=PIPE, stdout=PIPE, env=environment)
                _widen(self._mine.process.stdin)
                self._processes.append(self._mine.process)
        return self._mine.process

    def _run(self, task: Callable[[], None]) -> None:
        for _ in range(_ATTEMPTS):
            process = self._process()
            try:
                pickle.dump(task, process.stdin, pickle.HIGHEST_PROTOCOL)
                process.stdin.flush()
                failure = pickle.load(process.stdout)
            except (OSError, EOFError, pickle.UnpicklingError):
                process.kill()
                self._mine.process = None
                continue
            if failure is None:
                return
            raise failure
        raise Error(
            f"a worker died {_ATTEMPTS} times on the same task (exit status {process.wait()}), most likely for lack of "
            "memory. Rerun with fewer --workers: finished work is kept."
        )


def _widen(pipe: Any) -> None:
    """A batch then crosses in two or three steps, not in thirty."""
    with suppress(OSError, AttributeError):
        fcntl.fcntl(pipe, fcntl.F_SETPIPE_SZ, 1 << 20)


def serve(parent: int) -> None:
    answers = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # whatever a library prints must not be taken for an answer
    threading.Thread(target=_follow, args=(parent,), daemon=True).start()
    with suppress(EOFError, BrokenPipeError, pickle.UnpicklingError):
        while True:
            answers.write(pickle.dumps(_attempt(pickle.load(sys.stdin.buffer))))
            answers.flush()
    os._exit(0)


def _attempt(task: Callable[[], None]) -> Exception | None:
    try:
        task()
    except Error as error:
        return error
    except BaseException:
        return RuntimeError(f"a build worker failed:\n{traceback.format_exc()}")
    return None


def _follow(parent: int) -> None:
    while os.getppid() == parent:
        time.sleep(0.1)
    os._exit(1)
