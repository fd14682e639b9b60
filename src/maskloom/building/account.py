"""Where every document went: read = kept + skipped."""

from collections import Counter
from collections.abc import Iterable
from itertools import chain
from operator import attrgetter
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
            setattr(self, name, sum(map(attrgetter(name), every)))
        out = ((name, reason) for each in every for reason, names in each.left_out.items() for name in names)
        self.left_out = by_reason(out)
        self.doubts = [doubt for each in every for doubt in each.doubts][: _DOUBTS_SHOWN + 1]
        for name in ("skipped", "files", "spelled_specials", "end_markers", "taken_off"):
            counts = Counter[str]()
            for kind, count in chain.from_iterable(map(dict.items, map(attrgetter(name), every))):
                counts[kind] += count
            setattr(self, name, dict(sorted((+counts).items())))

    @property
    def bad_records(self) -> int:
        return sum(count for reason, count in self.skipped.items() if reason not in (EMPTY, DUPLICATE))

    def balance(self) -> str:
        reasons = ", ".join(f"{count:,} {reason}" for reason, count in self.skipped.items())
        total = f"{counted(self.read, 'document')} read = {self.kept:,} kept + {sum(self.skipped.values()):,} skipped"
        return f"{total} ({reasons})" if reasons else total

    def lines(self) -> list[str]:
        lines = [f"{counted(count, 'file')} read {how}" for how, count in self.files.items()]
        lines += [f"left out ({reason}): {_some_of(names)}" for reason, names in self.left_out.items()]
        if self.spelled_specials:
            commonest = Counter(self.spelled_specials).most_common(3)
            named = ", ".join(f"{token} {counted(count, 'time')}" for token, count in commonest)
            more = ", and others" if len(self.spelled_specials) > len(commonest) else ""
            lines.append(f"text that spells a special token stayed text: {named}{more}")
        if self.taken_off:
            lines.append("taken off: " + " and ".join(f"{count:,} {kind}" for kind, count in self.taken_off.items()))
        return [*lines, self.balance()]

    def warnings(self, skipped_list: str) -> Iterable[str]:
        from maskloom.inputs.readers.plain_text import DEFAULT_TEXT  # it loads NumPy, which `--help` does without

        yield from self.doubts[:_DOUBTS_SHOWN]
        if self.bad_records:
            yield f"{counted(self.bad_records, 'bad record')} left out; {skipped_list} says where and why."
        if self.unknown_tokens > _MANY_UNKNOWN * self.tokens:
            yield (
                f"{self.unknown_tokens / self.tokens:.1%} of the tokens are the unknown token. Check that the "
                "tokenizer suits this language, and the --encoding; or use --train-tokenizer."
            )
        if self.long_titles > self.read / 10:
            yield (
                f"--skip-title dropped a first paragraph too long for a title from {self.long_titles:,} of "
                f"{counted(self.read, 'document')}. Check that these texts start with one."
            )
        if self.read == self.files.get(DEFAULT_TEXT) == 1:
            yield "the whole file is one document. If it holds many, set --document-per line or paragraph."


def by_reason(files: Iterable[tuple[str, str]]) -> dict[str, list[str]]:
    names: dict[str, list[str]] = {}
    for name, reason in files:
        names.setdefault(reason, []).append(name)
    return dict(sorted(names.items()))


def _some_of(names: list[str]) -> str:
    shown = ", ".join(names[:_NAMES_SHOWN])
    return f"{shown} and {len(names) - _NAMES_SHOWN:,} more" if len(names) > _NAMES_SHOWN else shown


def counted(count: int, noun: str) -> str:
    return f"{count:,} {noun}" if count == 1 else f"{count:,} {noun}s"


def total_account(manifest: dict[str, Any]) -> BuildAccount:
    """The sum of the accounts of all the builds that were appended or merged into a corpus."""
    total = BuildAccount()
    for build in manifest["builds"]:
        total.add(msgspec.convert(build["account"], BuildAccount))
    return total


def warn_about(account: BuildAccount, skipped_list: str) -> None:
    for message in account.warnings(skipped_list):
        warn(message)
