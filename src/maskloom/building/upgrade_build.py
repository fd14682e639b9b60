"""All that is known of the builds of releases 0.1 and 0.2, so that a rerun of one finds it finished."""

import csv
import io
import re
from contextlib import suppress
from dataclasses import dataclass, replace
from typing import Any

import msgspec

from maskloom.errors import InputError
from maskloom.inputs import sniff
from maskloom.inputs.choosing import Chosen, Listing, Rules
from maskloom.inputs.data_files import data_files
from maskloom.inputs.reading import CONTAINER, BadRecord, Reading
from maskloom.storage.streams import Peeked
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.identity import digest_of

RULES = 3
"""Stored with each build. Raise it when the same files and settings come to give other documents."""

_UNLISTED: dict[str, Any] = {
    "keep": [],
    "tokens_field": None,
    "dtype": None,
    "special_tokens": "text",
    "words": None,
    "max_document_bytes": 134_217_728,
    "max_line_bytes": 268_435_456,
    "max_json_depth": 100,
}
"""What a setting was if a build does not list it. These are history, and never follow today's defaults."""


def stored_settings(build: dict[str, Any]) -> dict[str, Any]:
    """The settings of one of a manifest's `builds`, in full."""
    return {**_UNLISTED, **build["settings"]}


def is_earlier(build: dict[str, Any]) -> bool:
    return "rules" not in build


def with_todays_tokenizer(build: dict[str, Any], tokenizer: Tokenizer | None) -> dict[str, Any]:
    """They lower-cased text for a bare vocab.txt unless over 1 in 200 of all its tokens had a capital."""
    if not (is_earlier(build) and tokenizer and tokenizer._case_is_guessed):
        return build
    definition = msgspec.json.decode(tokenizer.json)
    words = [piece for piece in definition["model"]["vocab"] if not re.fullmatch(r"\[.+\]|<.+>", piece)]
    if sum(word != word.lower() for word in words) > len(words) // 200 or not definition["normalizer"]:
        return build
    for strip_accents in (definition["normalizer"].get("strip_accents"), False):
        definition["normalizer"] |= {"lowercase": True, "strip_accents": strip_accents}
        if digest_of(msgspec.json.encode(definition), tokenizer.describe()["roles"]) == build["settings"]["tokenizer"]:
            return {**build, "settings": {**build["settings"], "tokenizer": tokenizer.digest}}
    return build


@dataclass(frozen=True)
class EarlierRules(Rules):
    """They took every file that no index omitted, and refused none for being markup or for reading two ways."""

    def choose(self, listing: Listing, reading: Reading, selection: Chosen) -> set[str]:
        return data_files(listing.folders, listing.matched, listing.read)

    def check(self, named: Listing | None, reading: Reading, selection: Chosen) -> None:
        return

    def reading_of(self, stream: Peeked, name: str, reading: Reading, unseen: bool) -> Reading:
        kind = reading.format or _guessed_format(stream, name, reading)
        if kind in ("csv", "tsv", "tsv-unquoted") and reading.text_field.isdecimal():
            # A number was a name, even in a row of data. With a space before it, it still is.
            return replace(reading, format=kind, text_field=f" {reading.text_field}")
        return reading if reading.format else replace(reading, format=kind)


def _guessed_format(stream: Peeked, name: str, reading: Reading) -> str:
    with suppress(InputError):
        try:
            kind = sniff.text_format(stream, name, reading)
            if kind in ("jsonl", "json", "wikiextractor"):
                return kind
        except BadRecord as bad:
            if bad.reason != CONTAINER:  # it was skipped then, too
                raise
    if sniff.suffix_of(name) in (".csv", ".tsv"):
        return sniff.suffix_of(name)[1:]
    has_field = bool(reading.id_field or reading.text_field != "text")
    wants_records = has_field and not reading.says_text
    head = stream.head.decode(errors="replace").lstrip()
    if (has_field or not reading.says_text) and _has_header(head, reading.text_field, wants_records):
        return "csv"
    if wants_records:
        raise BadRecord("missing field", "this is plain text.")
    return "text"


def _has_header(head: str, field: str, anywhere: bool) -> bool:
    """Unless it may be `anywhere` near the top, a header is the first line, above rows that are as wide."""
    if field.casefold() not in head[:4096].casefold():
        return False
    lines = io.StringIO(head, newline=None).readlines()
    for delimiter in ",\t;|" if anywhere else ",\t;":
        for line in lines[: 20 if anywhere else 1]:
            names = next(csv.reader([line], delimiter=delimiter, skipinitialspace=True), [])
            if field.casefold() in (name.strip().casefold() for name in names):
                spaced = line.count(f"{delimiter} ") == line.count(delimiter)
                rows = [row for row in csv.reader(lines[1:], delimiter=delimiter, skipinitialspace=spaced) if row][:6]
                if anywhere or (len(names) > 1 and {len(row) for row in rows[:-1] or rows} == {len(names)}):
                    return True
    return False
