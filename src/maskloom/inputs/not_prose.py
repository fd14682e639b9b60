"""Telling XML, HTML, RTF, CoNLL, subtitles and FASTQ from prose."""

import re
from collections.abc import Mapping

from maskloom.errors import InputError
from maskloom.inputs.not_data import holds_records
from maskloom.inputs.sniff import suffix_of

_PAGE_SUFFIXES = (".html", ".htm", ".xhtml")
_TAG_SUFFIXES = (*_PAGE_SUFFIXES, ".xml", ".nxml", ".tei", ".sgml", ".sgm", ".svg", ".rss", ".tmx")
_OWN_READER = re.compile(r'<doc id="[^\n]*>[ \t\r]*\n(?!\s*<[a-zA-Z])|<mediawiki ')
_DECLARED = re.compile(r"(<!--.*?-->\s*)?<(\?xml\s|!doctype\s|html[\s>])", re.IGNORECASE | re.DOTALL)
_CLOSING = re.compile(r"</([\w:.-]+)>|/>")
_CONLL_ROW = re.compile(r"\d+([-.]\d+)?(\t[^\t]+){5}\t(\d+|_)(\t[^\t]+){3}|(\S+[ \t]+){1,5}(O|[BIESLU]-\S+)")
_BY_START = {
    "RTF": re.compile(r"\{\\rtf"),
    "SubRip": re.compile(r"\d+\s*\n[\d:]{8}[,.]\d+ --> "),
    "WebVTT": re.compile(r"WEBVTT\b.*?\n[\d:]+\.\d+ --> ", re.DOTALL),
    "FASTQ": re.compile(r"@.*\n[ACGTUNacgtun.]{8,}\r?(\n\+|\Z)"),
}
LARGEST_STRAYS = 1 << 20


def markup_kind(name: str, head: str) -> str | None:
    head, suffix = head.lstrip()[:8000], suffix_of(name)
    if _OWN_READER.match(head) or suffix in (".md", ".rst"):
        return None
    for kind, start in _BY_START.items():
        if start.match(head):
            return kind
    # Prose may open with a tag or two of its own, as chat logs and `<s>` do.
    fewest_tags = 1 if suffix in _TAG_SUFFIXES else 3
    has_tags = (head.startswith("<") or suffix in _TAG_SUFFIXES) and len(set(_CLOSING.findall(head))) >= fewest_tags
    if has_tags or _DECLARED.match(head):
        return "HTML" if suffix in _PAGE_SUFFIXES or "<html" in head.lower() else "XML"
    rows = [line.strip() for line in head.split("\n", 60)[:-1] if line.strip() and not line.startswith("#")]
    is_conll = len(rows) > 2 and sum(bool(_CONLL_ROW.fullmatch(row)) for row in rows) > 0.9 * len(rows)
    return "CoNLL" if is_conll or suffix.startswith(".conll") else None


def refuse_if_most(markup: Mapping[str, str], sizes: Mapping[str, int]) -> None:
    """`markup` gives the kind of some of the files in `sizes`. A stray page can outweigh many notes."""
    size = sum(sizes[name] for name in markup)
    are_few = 2 * len(markup) < len(sizes) or any(map(holds_records, sizes))
    are_strays = set(markup.values()) == {"HTML"} and are_few and size < LARGEST_STRAYS
    if 2 * size > sum(sizes.values()) and not are_strays:
        raise not_prose(*next(iter(markup.items())))


def not_prose(name: str, kind: str) -> InputError:
    return InputError(
        f"{name}: this is {kind}, and most of the input is such markup, which is not prose. Extract the text and save "
        "it as JSON Lines or plain text. To train on the markup itself, give --format text."
    )
