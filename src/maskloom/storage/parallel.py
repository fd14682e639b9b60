"""A threaded `map` for I/O. Threads last for one call, so there is no pool to lose in a fork or to wait for at exit."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

FETCHING = "maskloom-fetch"

Item = TypeVar("Item")
Answer = TypeVar("Answer")

_own = threading.local()


def in_parallel(
    function: Callable[[Item], Answer], items: Sequence[Item], threads: int, *, lazily: bool = False
) -> list[Answer]:
    """Like `map`. After an error no new item is started, and the error is raised once the running ones end.

    With `lazily`, the calling thread works alone until it is `about_to_wait`. Work that a cache serves holds the GIL,
    and many threads would only slow it down.
    """
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    answers: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    numbers, workers = iter(range(len(items))), list[threading.Thread]()
    outer = getattr(_own, "start_workers", None)

    def work(caught: type[BaseException] = BaseException) -> None:
        while not errors and (number := next(numbers, None)) is not None:
            try:
                answers[number] = function(items[number])
            except caught as error:
                errors.append(error)

    def start_workers() -> None:
        if outer:
            outer()
        while len(workers) < min(threads, len(items)) - lazily:
            workers.append(threading.Thread(target=work, name=FETCHING, daemon=True))
            workers[-1].start()

    try:
        _own.start_workers = start_workers
        if lazily:
            work(Exception)
        else:
            start_workers()
        for worker in workers:
            worker.join()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
    finally:
        _own.start_workers = outer
    if errors:
        raise errors[0]
    return answers


def about_to_wait() -> None:
    """Call this before waiting for a server, so that lazy `in_parallel` calls on this thread start their others."""
    if start_workers := getattr(_own, "start_workers", None):
        start_workers()
