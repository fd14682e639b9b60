"""Escaping users' text, so that a terminal or an HTML page shows it and does not interpret it."""

import html
import re
from collections.abc import Iterable, Sequence

# Control characters, line separators, direction overrides and lone surrogates.
_UNSAFE = re.compile("[\x00-\x1f\x7f-\x9f\u2028\u2029\u202a-\u202e\u2066-\u2069\ud800-\udfff]")


def printable(text: str, *, keep_lines: bool = False) -> str:
    """`text` with its control characters written as backslash escapes."""

    def spell(match: re.Match[str]) -> str:
        return "\n" if keep_lines and match[0] == "\n" else match[0].encode("unicode_escape").decode()

    return _UNSAFE.sub(spell, text)


def escape(value: object) -> str:
    """`value` as HTML text."""
    # A notebook would typeset whatever stands between two dollar signs, unless they are in elements of their own.
    return html.escape(printable(str(value))).replace("$", "<span>$</span>")


def table(rows: Iterable[Sequence[object]], head: Sequence[str] = ()) -> str:
    def row(cells: Sequence[object], tag: str) -> str:
        return "<tr>" + "".join(f'<{tag} style="text-align:left">{escape(cell)}</{tag}>' for cell in cells) + "</tr>"

    return f"<table>{row(head, 'th') if head else ''}{''.join(row(cells, 'td') for cells in rows)}</table>"
