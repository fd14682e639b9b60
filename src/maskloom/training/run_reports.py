"""What a run tells its user: its pace, how it differs from a saved one, why it stopped, and its loss curve."""

import dataclasses
import io
import json
import math
import os
import shlex
import time
from collections.abc import Mapping
from datetime import timedelta
from pathlib import Path
from typing import Any

import numpy as np
import yaml

from maskloom.corpus import Corpus
from maskloom.loader import Loader
from maskloom.markup import escape, printable, table
from maskloom.objectives import Ramp
from maskloom.recipe import KINDS, STREAM_OPTIONS, Stage
from maskloom.report.page import HEAD
from maskloom.report.run_summary import stage_table, stages_of
from maskloom.report.statistics import as_written
from maskloom.storage.files import checksum
from maskloom.stream.mix import Mix
from maskloom.training.run_folder import RunFolder, RunState
from maskloom.training.run_model import RunModel
from maskloom.training.run_options import RunOptions, RunPlan

_POINTS = 300
_WIDTH, _HEIGHT, _MARGIN = 900, 360, 56


class Pace:
    """Speed and time left, measured since this process began training."""

    def __init__(self, state: RunState, position: int) -> None:
        self.position, self.loss = position, math.nan
        self._state, self._start = state, (time.monotonic(), position, state.tokens)

    def status(self) -> str:
        began, start, tokens = self._start
        seconds, state = time.monotonic() - began, self._state
        first, now, end = map(state.plan.progress_at, (start, self.position, state.plan.end))
        left = timedelta(seconds=round(seconds * (end - now) / max(1, now - first)))
        speed = (state.tokens - tokens) / seconds
        return f"step {state.step:,}, loss {self.loss:.3f}, {speed:,.0f} tokens/s, {left} left"


def identity(source: RunModel, loader: Loader, options: RunOptions, plan: RunPlan) -> dict[str, Any]:
    """What must stay the same for a run to go on, besides what the loader's state holds."""
    objectives = {"the objective": loader.objective}
    if loader.staged:
        objectives = {
            f"the objective of stage {number}": stage.recipe.objective
            for number, stage in enumerate(loader.staged.stages)
        }
    mix = loader.data if isinstance(loader.data, Mix) and not loader.staged else None
    return {
        "the model": source.identity,
        "from_scratch": source.is_new,
        **{name: _objective_identity(objective) for name, objective in objectives.items()},
        "the mix": mix and f"{mix!r} {_digest([f'{name} {share:.9g}' for name, share in mix.shares.items()])}",
        "held_out_tokens": options.held_out_tokens,
        "learning_rate": plan.peak_rate,
        "the warm-up's rows": plan.warmup,
    }


def _objective_identity(objective: Any) -> str:
    name = getattr(getattr(objective, "function", None), "__qualname__", None) or as_written(objective)
    if (weights := getattr(objective, "word_weights", None)) is None:
        return name
    return f"{name} {_digest(sorted(weights.items())) if isinstance(weights, Mapping) else weights}"


def _digest(value: object) -> str:
    return f"#{checksum(ascii(value).encode())[:8]}"


def divergence(recipe: Path | None, loader: Loader, rows: range, loss: float) -> str:
    """Why the run stops, and the commands that look at these rows and pass over them."""
    what = f"the loss is {loss}" if not math.isfinite(loss) else "the gradient or the weights are not finite"
    if recipe is not None:
        path = shlex.quote(str(recipe))
        look = f"See the rows: maskloom show --config {path} --position {rows.start} --count {len(rows)}"
    else:
        sources = loader.sources(rows.start)[:8]
        look = "The first rows start in: " + printable("; ".join(str(row[0]) for row in sources if row))
    return (
        f"{what} in the step at position {rows.start:,}, so the run stops. Nothing of that step was saved.\n{look}\n"
        f"Pass over them: rerun with --skip {rows.start}:{rows.stop}\n"
        "If it happens again, start a run with a lower --learning-rate, or with --precision fp32."
    )


def write_recipe(folder: RunFolder, loader: Loader) -> Path | None:
    """Write the loader's data and recipe, for `maskloom show --config`. None if YAML can't express them."""
    data = loader.data
    parts = data.parts if isinstance(data, Mix) else {"": (data, 1)}
    try:
        recipe = {name: _plain(getattr(loader.recipe, name)) for name in (*STREAM_OPTIONS, "objective", "stages")}
        specs = {name: _data_spec(folder, number, part) for number, (name, (part, _)) in enumerate(parts.items())}
    except _NoYaml:
        return None
    for number, options in enumerate([recipe, *(recipe["stages"] or ())]):
        if isinstance(weights := (options["objective"] or {}).get("word_weights"), dict):  # too many for YAML
            options["objective"]["word_weights"] = str(
                folder.write(f"words-{number}.json", json.dumps(weights).encode())
            )
    mix = {name: {**spec, "weight": parts[name][1]} for name, spec in specs.items()}
    text: str = yaml.safe_dump({"data": {"mix": mix, "by": data.by} if isinstance(data, Mix) else specs[""], **recipe})
    return folder.write("recipe.yaml", text.replace("${", "\\${").encode())  # or "${" would start a reference


class _NoYaml(Exception):
    """This data or option can't be written as YAML."""


def _data_spec(folder: RunFolder, number: int, data: Any) -> dict[str, Any]:
    if isinstance(data, Corpus) and data.manifest and data.selected is not None:
        np.save(numbers := io.BytesIO(), data.selected)
        return {"path": data.location, "select": str(folder.write(f"part-{number}.npy", numbers.getvalue()))}
    if isinstance(data, Corpus) and data.manifest:
        splits = [
            {"fraction": fraction, "seed": seed, "side": "held_out" if held_out else "train"}
            for seed, fraction, held_out in data.splits
        ]
        return {"path": data.location, "split": splits}
    if getattr(data, "format", None) in ("tfrecord", "hdf5") and not data.tokenizer:
        return {"path": list(map(str, data.paths))}
    raise _NoYaml


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        kinds = [kind for named in KINDS.values() for kind, options in named.items() if type(value) is options]
        if not (kinds or isinstance(value, Ramp | Stage)):
            raise _NoYaml
        plain = {field.name: _plain(getattr(value, field.name)) for field in dataclasses.fields(value)}
        return {"kind": kinds[0], **plain} if kinds else plain
    if isinstance(value, Mapping):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, tuple):
        return list(map(_plain, value))
    return (
        os.fspath(value) if isinstance(value, os.PathLike) else value.item() if isinstance(value, np.generic) else value
    )


def loss_page(name: str, loader: Loader, grad_accum_steps: int, state: RunState, metrics: list[dict[str, Any]]) -> str:
    """The run's report.html, as one self-contained page."""
    held_out = (
        "none held out" if state.loss_after is None else f"{state.loss_before:.3f} before, {state.loss_after:.3f} after"
    )
    facts = [
        ("model", name or "given in Python"),
        ("held-out loss", held_out),
        ("steps", f"{state.step:,}"),
        ("tokens", f"{state.tokens:,}"),
        ("data", repr(loader.data)),
        ("highest learning rate", f"{state.plan.peak_rate:.3g}"),
    ]
    more = ""
    if loader.staged:
        heading, *rows = stage_table(stages_of(loader, grad_accum_steps))
        more += f"<h2>Stages</h2>{table(rows, heading)}"
    else:
        rows_of_step = f"{state.plan.step_rows:,} a step, of {loader.seq_len:,} tokens: {as_written(loader.rows)}"
        facts += [("rows", rows_of_step), ("objective", as_written(loader.objective))]
    if losses := [(part, *(f"{loss:.3f}" for loss in both)) for part, both in state.part_losses.items()]:
        more += f"<h2>Held-out loss of each part</h2>{table(losses, ('part', 'before', 'after'))}"
    return f"{HEAD}<h1>Training run</h1>{_curve(metrics)}{table(facts)}{more}</html>\n"


def _curve(metrics: list[dict[str, Any]]) -> str:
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
