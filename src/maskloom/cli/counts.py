"""What `export` and `verify` show: progress while they work, and counts at the end."""

import json
import sys
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from typing import Any

from maskloom.markup import printable


@contextmanager
def progress_bar(title: str) -> Iterator[Callable[[int, int], None] | None]:
    if not sys.stderr.isatty():
        yield None
        return
    from rich import console, progress

    with progress.Progress(console=console.Console(stderr=True), transient=True, redirect_stdout=False) as bar:
        task = bar.add_task(title, total=None)
        yield lambda done, total: bar.update(task, completed=done, total=total)


def print_counts(title: str, facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts))
        return
    counts = {name.replace("_", " "): count for name, count in facts.items() if isinstance(count, int)}
    words = [f"{count:,} {name.removesuffix('s') if count == 1 else name}" for name, count in counts.items()]
    print(printable(f"{title}: {', '.join([facts['format'], *words])}"))
    for note in facts.get("unchecked", ()):
        print(f"note: {note}")
