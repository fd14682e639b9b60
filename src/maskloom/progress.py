"""Progress reports: a bar in a terminal or a notebook, and elsewhere a line of text every 30 seconds."""

import sys
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

Progress = Callable[[int, int | None], None]
"""Takes how much is done, and the total if it is known."""

_SECONDS_BETWEEN_LINES = 30


@contextmanager
def progress_bar(
    title: str,
    *,
    unit: str | None = None,
    status: Callable[[], str] | None = None,
    say: Callable[[str], None] | None = None,
    enabled: bool = True,
) -> Iterator[Progress]:
    """Yield a function that reports progress. Where no bar can be drawn, it passes lines of text to `say`.

    With a `unit`, such as "passages" or "bytes", the counts are shown. With `status`, the text that it returns is shown
    instead, and should include the time left.
    """
    if not (enabled and ((sys.stderr and sys.stderr.isatty()) or "ipykernel" in sys.modules)):
        yield _lines(title, unit, status, say) if enabled and say else lambda done, total: None
        return
    from rich import console, progress

    columns = list(progress.Progress.get_default_columns())
    if status:
        columns[-1] = progress.TextColumn("{task.fields[status]}")
    elif unit == "bytes":
        columns += progress.DownloadColumn(), progress.TransferSpeedColumn()
    elif unit:
        columns += progress.MofNCompleteColumn(), progress.TextColumn(unit)
    with progress.Progress(
        *columns, console=console.Console(stderr=True), transient=True, refresh_per_second=4, redirect_stdout=False
    ) as bar:
        task = bar.add_task(title, total=None, status="")
        yield lambda done, total: bar.update(task, completed=done, total=total, status=status() if status else "")


def _lines(title: str, unit: str | None, status: Callable[[], str] | None, say: Callable[[str], None]) -> Progress:
    """Report by lines. The first and last reports are always shown, except for bytes, so a short build is silent."""
    in_bytes = unit == "bytes"
    scale, unit = (1e6, "MB") if in_bytes else (1, unit)
    due = time.monotonic() + _SECONDS_BETWEEN_LINES * in_bytes

    def report(done: int, total: int | None) -> None:
        nonlocal due
        if time.monotonic() >= due or (done == total and not in_bytes):
            due = time.monotonic() + _SECONDS_BETWEEN_LINES
            of_total = f" of {total / scale:,.0f}" if total else ""
            counts = f"{done / (total or 1):.0%}, {status()}" if status else f"{done / scale:,.0f}{of_total} {unit}"
            say(f"{title}: {counts}")

    return report
