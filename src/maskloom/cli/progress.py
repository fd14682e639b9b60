"""How far a command has come."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

LOG_SECONDS = 10


@contextmanager
def progress_bar(title: str, *, counted: bool = False) -> Iterator[Callable[[int, int], None]]:
    """Gives a function of `done, total`. What is `counted` shows both numbers: without a terminal, now and then."""
    if sys.stderr.isatty():
        from rich.console import Console
        from rich.progress import MofNCompleteColumn, Progress

        columns = *Progress.get_default_columns(), *[MofNCompleteColumn()] * counted
        with Progress(*columns, console=Console(stderr=True), transient=True, redirect_stdout=False) as bar:
            task = bar.add_task(title, total=None)
            yield lambda done, total: bar.update(task, completed=done, total=total)
        return
    due = 0.0

    def log(done: int, total: int) -> None:
        nonlocal due
        if counted and (time.monotonic() >= due or done == total):
            print(f"{done:,} of {total:,} {title}", file=sys.stderr)
            due = time.monotonic() + LOG_SECONDS

    yield log
