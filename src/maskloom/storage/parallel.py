"""A threaded `map` for I/O. Threads last for one call, so there is no pool to lose in a fork or to wait for at exit."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

FETCHING = "maskloom-fetch"

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def in_parallel(function: Callable[[Item], Answer], items: Sequence[Item], threads: int) -> list[Answer]:
    """Like `map`. After an error no new item is started, and the error is raised once the running ones end."""
    if min(threads, len(items)) <= 1:
        return [function(item) for item in items]
    answers: list[Any] = [None] * len(items)
    errors: list[BaseException] = []
    numbers = iter(range(len(items)))

    def work() -> None:
        while not errors and (number := next(numbers, None)) is not None:
            try:
                answers[number] = function(items[number])
            except BaseException as error:
                errors.append(error)

    workers = [threading.Thread(target=work, name=FETCHING, daemon=True) for _ in items[:threads]]
    try:
        for worker in workers:
            worker.start()
        for worker in workers:
            worker.join()
    except BaseException as interrupt:
        errors.insert(0, interrupt)
    if errors:
        raise errors[0]
    return answers
