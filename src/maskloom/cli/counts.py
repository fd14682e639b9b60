"""The counts that `export` and `verify` end with."""

import json
from typing import Any

from maskloom.markup import printable


def print_counts(title: str, facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts))
        return
    counts = {name.replace("_", " "): count for name, count in facts.items() if isinstance(count, int)}
    words = [f"{count:,} {name.removesuffix('s') if count == 1 else name}" for name, count in counts.items()]
    print(printable(f"{title}: {', '.join([facts['format'], *words])}"))
    for note in facts.get("unchecked", ()):
        print(f"note: {note}")
