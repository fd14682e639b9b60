"""The result of `compare`, as a table, JSON and a page."""

import math
from dataclasses import dataclass
from typing import NamedTuple

import msgspec

from maskloom.markup import escape, printable, table
from maskloom.report.page import HEAD

_STYLE = """<style>
.wide { overflow-x: auto } table { border-collapse: collapse; width: 100% } p { margin: .3em 0 }
th { text-align: left; font-size: .85em; color: #566; padding-right: 1.2em }
td { border-top: 1px solid #e3e7ee; padding: 4px 1.2em 4px 0; font-variant-numeric: tabular-nums }
td:first-child { color: inherit; white-space: normal; min-width: 10em } .scores td + td { white-space: nowrap }
.scores th { white-space: nowrap }
.scores th:nth-child(5) { width: 200px; text-align: center } .scores td:last-child { width: 9.5em }
.better .mark { color: #1d7a46 } .worse .mark { color: #b3261e } svg { display: block }
.examples { font-size: 13px } .examples td { unicode-bidi: plaintext } .examples td:first-child { width: 50% }
.examples td:nth-child(2) { font-weight: 600 } .examples td:nth-child(n+3) { white-space: nowrap }
</style>"""
_INTERVAL = (
    '<svg width="200" height="22" viewBox="-100 -11 200 22"><path d="M0 -11V11" stroke="#99a"/>'
    '<path d="M{:.1f} 0H{:.1f}" stroke="currentColor" stroke-width="3"/><circle cx="{:.1f}" r="4" fill="currentColor"/>'
    "</svg>"
)


@dataclass(frozen=True)
class Example:
    """An item on which the models differ."""

    text: str
    answer: str
    """The hidden word, the label, or the bad sentence."""
    values: list[float]


@dataclass(kw_only=True)
class Score:
    """Lists have an entry for each model, in order."""

    unit: str
    higher_is_better: bool
    values: list[float]
    """NaN if nothing could be scored."""
    intervals: list[tuple[float, float] | None]
    """95% intervals of the difference from the first model. None for that one, and where there is no verdict."""
    verdicts: list[str | None]
    """Each is "better", "worse", "no clear difference" or "no verdict". None for the first model."""
    counts: dict[str, int]
    notes: list[str]
    example_unit: str
    examples: list[Example]
    """Those on which the models differ most."""
    accuracies: list[float] | None = None
    by_seed: list[list[float]] | None = None
    one_class_seeds: list[list[int]] | None = None
    """For labels: accuracy, each seed's macro-F1, and the seeds that predicted only one class."""


class TableLine(NamedTuple):
    model: str
    value: str
    difference: str
    interval: str
    verdict: str


@dataclass(frozen=True)
class Comparison:
    models: list[str]
    scores: dict[str, Score]

    def __str__(self) -> str:
        tables = {name: [list(map(printable, line)) for line in self._lines(name)] for name in self.scores}
        head = ["", "value", "difference", "95% interval", ""][: 5 if len(self.models) > 1 else 2]
        widths = [max(len(line[n]) for lines in tables.values() for line in [head, *lines]) for n in range(len(head))]
        text = [_aligned(head, widths)]
        for name, lines in tables.items():
            text += [printable(f"{name}: {self._heading(name)}"), *(_aligned(line, widths) for line in lines)]
            text += [*(printable(f"  note: {note}") for note in self.scores[name].notes), ""]
        return "\n".join(text).rstrip()

    def to_json(self) -> str:
        """Everything in the result. NaN is null."""
        return msgspec.json.encode(self).decode()

    def to_html(self) -> str:
        """One self-contained page, with the intervals drawn and the examples. It has no scripts."""
        head = HEAD.replace("maskloom report", "maskloom compare")
        return "\n".join([head, _STYLE, "<h1>Models compared</h1>", *map(self._section, self.scores), "</html>\n"])

    def _section(self, name: str) -> str:
        score = self.scores[name]
        reach = max((abs(edge) for bounds in score.intervals for edge in bounds or ()), default=0) or 1
        rows = ["<tr><th><th>value<th>difference<th>95% interval<th>← worse · better →<th>"] if self.models[1:] else []
        for line, value, bounds in zip(self._lines(name), score.values, score.intervals, strict=True):
            drawn = ""
            if bounds:
                scale = 95 / reach if score.higher_is_better else -95 / reach
                drawn = _INTERVAL.format(*(scale * each for each in (*bounds, value - score.values[0])))
            cells = "".join(f"<td>{escape(cell)}" for cell in line[:-1])
            rows.append(f'<tr class="{line.verdict}">{cells}<td class="mark">{drawn}<td class="mark">{line.verdict}')
        parts = [f"<h2>{escape(name)}</h2><p>{escape(self._heading(name))}</p>"]
        parts.append(f'<div class="wide"><table class="scores">{"".join(rows)}</table></div>')
        parts += [f'<p class="finding">{escape(note)}</p>' for note in score.notes]
        if score.examples:
            shown = [(each.text, each.answer, *(f"{value:.2f}" for value in each.values)) for each in score.examples]
            parts.append(f"<h3>Where they differ most ({score.example_unit})</h3>")
            parts.append(f'<div class="examples">{table(shown, ["", "", *self.models])}</div>')
        return "\n".join(parts)

    def _heading(self, name: str) -> str:
        score = self.scores[name]
        what, count = next(iter(score.counts.items()))
        return f"{score.unit}, {'higher' if score.higher_is_better else 'lower'} is better; {count:,} {what}"

    def _lines(self, name: str) -> list[TableLine]:
        score, lines = self.scores[name], []
        scale, digits, sign = (100, 1, "%") if score.higher_is_better else (1, 3, "")
        for number, (model, value, bounds) in enumerate(zip(self.models, score.values, score.intervals, strict=True)):
            figure = "none" if math.isnan(value) else f"{scale * value:.{digits}f}{sign}"
            if score.accuracies:
                figure += f" (accuracy {score.accuracies[number]:.1%})"
            difference = between = ""
            if bounds:
                difference, low, high = (f"{scale * each:+.{digits}f}" for each in (value - score.values[0], *bounds))
                between = f"{low} to {high}"
            lines.append(TableLine(model, figure, difference, between, score.verdicts[number] or ""))
        return lines


def _aligned(cells: list[str], widths: list[int]) -> str:
    return "".join(f"  {cell:<{width}}" for cell, width in zip(cells, widths, strict=False)).rstrip()
