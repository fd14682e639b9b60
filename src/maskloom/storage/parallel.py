"""Waiting for many things at once. Threads last for one call, so none are missed after a fork or awaited at exit."""

import threading
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

FETCHING = "maskloom-fetch"

Item = TypeVar("Item")
Answer = TypeVar("Answer")


def in_parallel(function: Callable[[Item], Answer], items: Sequence[Item], threads: int) -> list[Answer]:
    """As `map`. After an error no more items are begun, and it is raised once the others have ended."""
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
