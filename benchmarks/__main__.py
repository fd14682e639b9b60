"""`make bench`: our figures and the baselines' in one run, as a table of ratios."""

import argparse
import os
import tempfile
from importlib import import_module
from pathlib import Path

from benchmarks.chart import draw
from benchmarks.harness import Bench

SUITES = [
    "loader",
    "peers",
    "build",
    "scanning",
    "engines",
    "scale",
    "runs",
    "remote",
    "records",
    "training",
    "steps",
    "evaluation",
    "compare",
    "startup",
]
HEADER = "| measurement | ours | baseline | ratio | target | met |\n|---|---|---|---|---|---|"


def figure(measured):
    digits = 0 if measured.median >= 100 else 2 if measured.median >= 0.1 else 4
    return f"{measured.median:,.{digits}f} ±{measured.spread:.0%}"


def line(result):
    baseline = f"{result.baseline_name}: {figure(result.baseline)}" if result.baseline else ""
    ratio = f"{result.value:,.2f}×" if result.baseline else ""
    limits = [f"{sign} {limit:g}" for sign, limit in (("≥", result.at_least), ("≤", result.at_most)) if limit]
    met = ("yes" if result.met else "**no**") if limits else ""
    return (
        f"| {result.name} | {figure(result.ours)} {result.unit} | {baseline} | {ratio} | {' '.join(limits)} | {met} |"
    )


def main():
    parser = argparse.ArgumentParser(prog="python -m benchmarks", description=__doc__)
    parser.add_argument("suites", nargs="*", default=SUITES, help=f"any of {', '.join(SUITES)}")
    parser.add_argument("--data", type=Path, default=os.environ.get("MASKLOOM_DATA", "../shared/data"))
    parser.add_argument("--rounds", type=int, default=5)
    parser.add_argument("--chart", type=Path, help="draw the loader suite in this SVG file")
    options = parser.parse_args()
    with tempfile.TemporaryDirectory() as scratch:
        bench = Bench(options.data.resolve(), Path(scratch), options.rounds)
        if not bench.wikipedia.exists():
            parser.error(f"{bench.wikipedia} is missing; docs/reference/performance.md says what data is needed")
        for suite in options.suites:
            print(f"\n### {suite}\n\n{HEADER}", flush=True)
            module, results = import_module(f"benchmarks.{suite}"), []
            for result in module.run(bench):
                print(line(result), flush=True)
                results.append(result)
            if suite == "loader" and options.chart:
                options.chart.write_text(draw(results, module.UNIT), "utf-8")


if __name__ == "__main__":
    main()
