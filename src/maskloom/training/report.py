"""What a run shows of itself: its report.html and its model card."""

import math
from pathlib import Path

import numpy as np

from maskloom.loader import Loader
from maskloom.markup import escape, table
from maskloom.report.page import HEAD
from maskloom.training.model import ModelSource
from maskloom.training.options import TrainOptions
from maskloom.training.run_state import Losses, RunState

_POINTS = 300
_WIDTH, _HEIGHT, _MARGIN = 900, 360, 56


class RunReport:
    """Made on every rank, while the model has its starting weights. Only the main process calls its methods."""

    def __init__(self, source: ModelSource, loader: Loader, options: TrainOptions, state: RunState) -> None:
        self._source, self._loader, self._options, self._state = source, loader, options, state

    def write_page(self, folder: Path, metrics: list[dict[str, float]], kept: Losses | None) -> None:
        """`kept` is None until the run has finished, and the model then has those weights."""
        state = self._state
        facts = [("steps", f"{state.step:,}"), ("tokens", f"{state.tokens:,}")]
        if state.before and kept and state.before.overall and kept.overall:
            facts.append(("held-out loss", f"{state.before.overall:.3f} before, {kept.overall:.3f} after"))
        (folder / "report.html").write_text(
            f"{HEAD}<h1>Training run</h1>{_curve(metrics)}{table(facts)}</html>\n", "utf-8"
        )

    def write_card(self, folder: Path, kept: Losses) -> None:
        (folder / "README.md").write_text(f"# A model trained on {self._state.tokens:,} tokens\n", "utf-8")


def _curve(metrics: list[dict[str, float]]) -> str:
    training, held_out = (
        np.array([(line["tokens"], line[name]) for line in metrics if math.isfinite(line.get(name, math.nan))]).reshape(
            -1, 2
        )
        for name in ("loss", "held_out_loss")
    )
    if not len(training):
        return "<p>No step was taken.</p>"
    training = np.array([run.mean(axis=0) for run in np.array_split(training, min(len(training), _POINTS))])
    every = np.concatenate([training, held_out])
    most, low, high = every[:, 0].max(), every[:, 1].min() - 0.01, every[:, 1].max() + 0.01

    def place(tokens: float, loss: float) -> tuple[str, str]:
        x = _MARGIN + tokens / most * (_WIDTH - 2 * _MARGIN)
        return f"{x:.1f}", f"{12 + (high - loss) / (high - low) * (_HEIGHT - _MARGIN):.1f}"

    marks = []
    for share in np.linspace(0, 1, 5):
        (x, y), loss = place(share * most, low + share * (high - low)), low + share * (high - low)
        marks += [
            f'<path d="M{_MARGIN} {y}H{_WIDTH - _MARGIN}" stroke="#dde3ee"/>',
            f'<text x="{_MARGIN - 8}" y="{y}" dy="4" text-anchor="end">{loss:.2f}</text>',
            f'<text x="{x}" y="{_HEIGHT - 24}" text-anchor="middle">{share * most:,.0f}</text>',
        ]
    line = " ".join(",".join(place(*point)) for point in training)
    marks.append(f'<polyline points="{line}" fill="none" stroke="#4c82c3" stroke-width="1.5"/>')
    marks += ['<circle cx="{}" cy="{}" r="4" fill="#e08a00"/>'.format(*place(*point)) for point in held_out]
    label = escape("tokens (the line is the training loss, and dots are the held-out loss)")
    marks.append(f'<text x="{_WIDTH // 2}" y="{_HEIGHT - 4}" text-anchor="middle">{label}</text>')
    start = f'<svg viewBox="0 0 {_WIDTH} {_HEIGHT}" role="img" aria-label="loss against tokens" font-size="13">'
    return f"{start}{''.join(marks)}</svg>"
