"""A threaded `map` for I/O. Threads last for one call, so there is no pool to lose in a fork or to wait for at exit.

Calls nest, and all of them share the process's `MOST_THREADS`. None waits for a thread: the caller works too, and does
it all if no thread is free. So nesting can't deadlock.
"""

import os
import threading
from collections import deque
from collections.abc import Callable, Sequence
from contextvars import copy_context
from typing import TypeVar

FETCHING = "maskloom-fetch"
MOST_THREADS = 64

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_own = threading.local()
_running: list[threading.Thread] = []
_starting = threading.Lock()


def _after_fork() -> None:
    global _running, _starting
    _running, _starting = [], threading.Lock()


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=_after_fork)


def start_thread(work: Callable[[], object]) -> threading.Thread | None:
    """A new thread that does `work`, or None if the process has its `MOST_THREADS` already."""
    with _starting:
        _running[:] = [thread for thread in _running if thread.is_alive()]
        if len(_running) >= MOST_THREADS:
            return None
        thread = threading.Thread(target=copy_context().run, args=(work,), name=FETCHING, daemon=True)
        _running.append(thread)
        thread.start()
        return thread


def in_parallel(
    function: Callable[[Item], Answer], items: Sequence[Item], threads: int, *, lazily: bool = False
) -> list[Answer]:
    """Like `map`. After an error no new item is started, and the error is raised once the running ones end.

    With `lazily`, the calling thread works alone until it is `about_to_wait`. Work that a cache serves holds the GIL,
    and many threads would only slow it down.
    """
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    answers: dict[int, Answer] = {}
    errors: list[BaseException] = []
    pending, workers = deque(range(len(items))), list[threading.Thread]()
    outer = getattr(_own, "start_workers", None)

    def work(caught: type[BaseException] = BaseException) -> None:
        while not errors:
            try:
                number = pending.popleft()
            except IndexError:
                return
            try:
                answers[number] = function(items[number])
            except caught as error:
                errors.append(error)

    def start_workers() -> None:
        if outer:
            outer()
        while pending and not errors and len(workers) < min(threads, len(items)) - 1:
            worker = start_thread(work)
            if worker is None:
                break
            workers.append(worker)

    try:
        _own.start_workers = start_workers
        if not lazily:
            start_workers()
        work(Exception)
        for worker in workers:
            worker.join()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
    finally:
        _own.start_workers = outer
    if errors:
        raise errors[0]
    return [answers[number] for number in range(len(items))]


def call_all(functions: Sequence[Callable[[], None]], threads: int = MOST_THREADS, *, lazily: bool = False) -> None:
    in_parallel(lambda function: function(), functions, threads, lazily=lazily)


def about_to_wait() -> None:
    """Call this before waiting for a server, so that this thread's `in_parallel` calls start any threads they lack."""
    if start_workers := getattr(_own, "start_workers", None):
        start_workers()
