"""The report as one self-contained page. It has no scripts, and its policy would let none run."""

from collections.abc import Iterator, Sequence

from maskloom.display import legend_html, row_html
from maskloom.loader import Loader
from maskloom.markup import escape, table
from maskloom.report.findings import findings, largest, summary
from maskloom.report.run_summary import part_table, stage_table
from maskloom.report.source_lines import with_real_lines
from maskloom.report.statistics import Statistics

SAMPLE_ROWS = 6

HEAD = """<!doctype html>
<html lang="en"><meta charset="utf-8"><meta name="viewport" content="width=device-width, initial-scale=1">
<meta http-equiv="Content-Security-Policy" content="default-src 'none'; style-src 'unsafe-inline'">
<title>maskloom report</title>
<style>
body { font: 15px/1.45 system-ui, sans-serif; color: #1c2330; background: #fff; max-width: 1040px; margin: 2em auto;
  padding: 0 1em; overflow-wrap: anywhere }
h1 { font-size: 1.5em } h2 { font-size: 1.1em; margin: 1.6em 0 .5em }
h3 { font-size: .85em; color: #566; margin: 1.2em 0 0 }
td { padding: 1px 1.2em 1px 0; vertical-align: top } td:first-child { color: #566; white-space: nowrap }
.finding, .fine { border-left: 4px solid #e08a00; background: #fff6e6; padding: .5em .8em; margin: .4em 0 }
.fine { border-color: #2d8a56; background: #edf8f1 }
.charts { display: grid; grid-template-columns: repeat(auto-fit, minmax(min(440px, 100%), 1fr)); gap: 0 3em }
.bars { display: grid; grid-template-columns: auto 1fr auto; gap: 2px .7em; font-size: 13px; align-items: center }
.bars span { text-align: right; font-variant-numeric: tabular-nums } .bars div { background: #4c82c3; height: 13px }
</style>
"""

Bar = tuple[str, float, str]
"""A label, a length, and the figure to print."""


def page(loader: Loader, statistics: Statistics) -> str:
    found = [f'<p class="finding">{escape(finding)}</p>' for finding in findings(statistics)]
    charts = "".join(
        f"<section><h2>{escape(title)}</h2>{_bars(bars)}</section>" for title, bars in _charts(statistics) if bars
    )
    return "\n".join(
        [
            HEAD,
            f"<h1>{escape(statistics['data']['name'])}</h1>",
            *(found or ['<p class="fine">Nothing looks wrong.</p>']),
            f"<h2>Figures</h2>{table(list(summary(statistics))[1:])}",
            *_run_tables(statistics),
            f'<div class="charts">{charts}</div>',
            f"<h2>Sample rows</h2>{legend_html()}",
            *_sample_rows(loader),
            "</html>\n",
        ]
    )


def _run_tables(statistics: Statistics) -> Iterator[str]:
    if statistics["stages"]:
        stages, parts = stage_table(statistics["stages"]), part_table(statistics["parts"])
        yield f"<h2>Stages</h2>{table(stages[1:], stages[0])}"
        yield f"<h2>Parts, over the whole run</h2>{table(parts[1:], parts[0])}"


def _bars(bars: Sequence[Bar]) -> str:
    longest = max(length for _, length, _ in bars) or 1
    cells = (
        f'<span>{escape(label)}</span><div style="width:{length / longest:.1%}"></div><span>{escape(figure)}</span>'
        for label, length, figure in bars
    )
    return f'<div class="bars">{"".join(cells)}</div>'


def _range(bin: Statistics) -> str:
    if bin["to"] is None:
        return f"{bin['from']:,} or more"
    return f"{bin['from']:,}" + (f"–{bin['to']:,}" if bin["to"] > bin["from"] else "")


def _histogram(lengths: Statistics) -> list[Bar]:
    return [(_range(bin), bin["count"], f"{bin['count']:,}") for bin in lengths["histogram"]]


def _shares(shares: dict[str, float]) -> list[Bar]:
    return [(name, share, f"{share:.1%}") for name, share in shares.items()]


def _charts(statistics: Statistics) -> Iterator[tuple[str, list[Bar]]]:
    data, epoch, sample, targets, pairs = (statistics[name] for name in ("data", "epoch", "sample", "targets", "pairs"))
    if data["kind"] == "corpus":
        yield "Documents, by length in tokens", _histogram(data["document_lengths"])
    yield "Sequences, by length in tokens", _histogram(sample["sequence_lengths"])
    if data["kind"] == "mix" and not statistics["stages"]:
        yield f"{data['by'].capitalize()}, by part of the mix", _shares(largest(data["shares"]))
    yield "Tokens in the sample, by part", _shares(largest(data.get("token_shares", {})))
    for name, column in statistics["columns"].items():
        counts = [(f"{bin['from']:.3g} to {bin['to']:.3g}", bin["count"]) for bin in column["histogram"] or ()]
        counts = counts or [
            (f"{value:.8g}" if type(value) is float else str(value), n) for value, n in column["commonest"]
        ]
        yield f"Documents, by {name}", [(label[:40], count, f"{count:,}") for label, count in counts]
    if epoch and "used" in epoch:
        names = {"used": "text in rows", "framing": "framing", "padding": "padding", "dropped": "text dropped"}
        yield "Where an epoch's tokens go", [(label, epoch[name], f"{epoch[name]:,}") for name, label in names.items()]
    else:
        yield "What rows hold", _shares({"tokens": 1 - sample["padding_share"], "padding": sample["padding_share"]})
    if not sample["packed"]:
        yield "Steps for the same text", _shares({"now": 1.0, "packed": 1 - sample["packing_saves"]})
    if targets:
        fates = {"masked": "mask_share", "replaced": "random_share", "kept": "kept_share"}
        yield "What becomes of targets", _shares({label: targets[name] for label, name in fates.items()})
        rates = {_range(bin): bin["rate"] for bin in targets["by_word_frequency"] or ()}
        yield "Mask rate, by a word's occurrences in the sample", _shares(rates)
    if pairs:
        share = pairs["label_1_share"]
        yield "Pair labels", _shares({"0: true B": 1 - share, "1: random or swapped": share})


def _sample_rows(loader: Loader) -> Iterator[str]:
    positions = loader.row_maker.first_positions(0)[:SAMPLE_ROWS]
    examples = loader.row_maker.at(positions)
    for row, sources in enumerate(loader.row_maker.sources(positions)):
        more = f", and {len(sources) - 3} more" if len(sources) > 3 else ""
        named = "; ".join(map(str, with_real_lines(sources[:3], loader.data)))
        yield f"<h3>position {positions[row]}: {escape(named)}{more}</h3>"
        yield row_html(examples, row, loader.tokenizer)
