"""A bar in a terminal or a notebook; elsewhere, a line in the log now and then."""

import logging
import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

log = logging.getLogger("maskloom")

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def show_progress(total: int | None, enabled: bool) -> Iterator[Callable[[int], None]]:
    """Gives a function that takes the number of bytes just done."""
    if enabled and ((sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules):
        from rich import console, progress

        columns = progress.BarColumn(), progress.DownloadColumn(), progress.TransferSpeedColumn()
        with progress.Progress(
            "tokenizing",
            *columns,
            progress.TimeRemainingColumn(),
            console=console.Console(stderr=True),
            transient=True,
            refresh_per_second=4,
            redirect_stdout=False,
        ) as bar:
            task = bar.add_task("", total=total)
            yield lambda count: bar.advance(task, count)
        return
    done, due = 0, time.monotonic() + _SECONDS_BETWEEN_LINES

    def advance(count: int) -> None:
        nonlocal done, due
        done += count
        if enabled and time.monotonic() > due:
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            log.info("tokenized %s MB%s", f"{done / 1e6:,.0f}", f" of {total / 1e6:,.0f}" if total else "")

    yield advance
