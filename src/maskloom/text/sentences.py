"""Where sentences, paragraphs and lines start."""

import re

SPLITS = ("sentence", "paragraph", "line", "none")
_BREAKS = {"sentence": r"[.!?]\s+(?=[A-Z])|\n\s*", "paragraph": r"\n[^\S\n]*\n\s*", "line": r"\n\s*"}


def find_starts(text: str, split: str) -> list[int]:
    return [] if split == "none" else [match.end() for match in re.finditer(_BREAKS[split], text)]
