"""Where every document went: read = kept + skipped."""

from collections import Counter
from collections.abc import Iterable
from typing import Any

import msgspec

from maskloom.errors import warn

EMPTY, DUPLICATE = "no tokens", "duplicate"
_NAMES_SHOWN = 5
_MANY_UNKNOWN = 0.01
_DOUBTS_SHOWN = 5


class BuildAccount(msgspec.Struct):
    read: int = 0
    kept: int = 0
    skipped: dict[str, int] = {}
    """Reason → documents."""
    tokens: int = 0
    unknown_tokens: int = 0
    long_titles: int = 0
    files: dict[str, int] = {}
    """How files were read → how many were."""
    doubts: list[str] = []
    """Warnings about the tokenizer that made the ids of the first few files."""
    spelled_specials: dict[str, int] = {}
    """Special token → how often text spelled it and stayed text."""
    end_markers: dict[str, int] = {}
    """Marker, such as <|endoftext|> → how often it stood between texts and stayed text."""
    taken_off: dict[str, int] = {}
    """For inputs that are already ids: kind of token (special, padding) → how many were removed."""
    left_out: dict[str, list[str]] = {}
    """Reason → the files that were found and not read. A name that ends in a slash is a whole folder."""

    def add(self, *others: "BuildAccount") -> None:
        every = self, *others
        for name in ("read", "kept", "tokens", "unknown_tokens", "long_titles"):
            setattr(self, name, sum(getattr(each, name) for each in every))
        out = ((name, reason) for each in every for reason, names in each.left_out.items() for name in names)
        self.left_out = by_reason(out)
        self.doubts = [doubt for each in every for doubt in each.doubts][: _DOUBTS_SHOWN + 1]
        for name in ("skipped", "files", "spelled_specials", "end_markers", "taken_off"):
            counts = Counter[str]()
            for each in every:
                counts.update(getattr(each, name))
            setattr(self, name, dict(sorted((+counts).items())))

    def balance(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        total = f"{counted(self.read, 'document')} read = {self.kept:,} kept + {sum(self.skipped.values()):,} skipped"
        return f"{total} ({reasons})" if reasons else total

    def lines(self) -> list[str]:
        lines = [f"{counted(count, 'file')} read {how}" for how, count in self.files.items()]
        for reason, names in self.left_out.items():
            more = f" and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else ""
            lines.append(f"left out ({reason}): {', '.join(names[:_NAMES_SHOWN])}{more}")
        if self.spelled_specials:
            commonest = Counter(self.spelled_specials).most_common(3)
            named = ", ".join(f"{token} {counted(count, 'time')}" for token, count in commonest)
            more = ", and others" if len(self.spelled_specials) > len(commonest) else ""
            lines.append(f"text that spells a special token stayed text: {named}{more}")
        if self.taken_off:
            lines.append("taken off: " + " and ".join(f"{count:,} {kind}" for kind, count in self.taken_off.items()))
        return [*lines, self.balance()]

    def warn_of_faults(self, skipped_list: str) -> None:
        from maskloom.inputs.readers.plain_text import DEFAULT_TEXT  # it loads NumPy, which `--help` does without

        for doubt in self.doubts[:_DOUBTS_SHOWN]:
            warn(doubt)
        bad_records = sum(count for reason, count in self.skipped.items() if reason not in (EMPTY, DUPLICATE))
        if bad_records:
            warn(f"{counted(bad_records, 'bad record')} left out; {skipped_list} says where and why.")
        if self.unknown_tokens > _MANY_UNKNOWN * self.tokens:
            warn(
                f"{self.unknown_tokens / self.tokens:.1%} of the tokens are the unknown token. Check that the "
                "tokenizer suits this language, and the --encoding; or use --train-tokenizer."
            )
        if self.long_titles > self.read / 10:
            warn(
                f"--skip-title dropped a first paragraph too long for a title from {self.long_titles:,} of "
                f"{counted(self.read, 'document')}. Check that these texts start with one."
            )
        if self.read == self.files.get(DEFAULT_TEXT) == 1:
            warn("the whole file is one document. If it holds many, set --document-per line or paragraph.")


def by_reason(files: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, reason in files:
        names.setdefault(reason, []).append(name)
    return dict(sorted(names.items()))


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def total_account(manifest: dict[str, Any]) -> BuildAccount:
    """The sum of the accounts of all the builds that were appended or merged into a corpus."""
    total = BuildAccount()
    for build in manifest["builds"]:
        total.add(msgspec.convert(build["account"], BuildAccount))
    return total
