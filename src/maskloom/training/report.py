"""What a run shows of itself: its report.html and its model card."""

from array import array
from collections import defaultdict
from collections.abc import Iterable
from contextlib import suppress
from pathlib import Path

import numpy as np
import torch

from maskloom.loader import Loader
from maskloom.markup import escape, table
from maskloom.report.page import HEAD
from maskloom.report.run_summary import Table
from maskloom.training.model import ModelSource
from maskloom.training.model_card import changes, facts, loss_table, model_card, recipe_table, verdicts
from maskloom.training.options import TrainOptions
from maskloom.training.run_state import Losses, RunState

_POINTS, _PART_CHARTS = 200, 8
_STYLE = "<style>th, td { overflow-wrap: break-word; padding-right: 1.2em }</style>"
_SVG = '<svg viewBox="0 0 470 204" role="img" font-size="12" text-anchor="end">'
_SENTENCES = ("She opened the", "The water was very", "We went home after", "The results are shown in the")


class RunReport:
    """Made on every rank, while the model has its starting weights. Only the main process calls its methods."""

    def __init__(self, source: ModelSource, loader: Loader, options: TrainOptions, state: RunState) -> None:
        self._source, self._loader, self._named, self.state = source, loader, options.eval_data, state
        self._recipe = recipe_table(loader, options.grad_accum_steps)
        self._series: defaultdict[str, array[float]] = defaultdict(lambda: array("d"))  # tokens and values, in turn
        if state.fills is None and loader.rank == 0:
            state.fills = _fills(source, loader)

    def write_page(self, folder: Path, new_metrics: Iterable[dict[str, float]], kept: Losses | None) -> None:
        """`kept` is None until the run has finished, and the model then has those weights."""
        for line in new_metrics:
            for name in line.keys() - {"step", "tokens"}:
                self._series[name].extend((line["tokens"], line[name]))
        state, after = self.state, kept or self.state.latest
        status, *worse = verdicts(state, after, is_finished=kept is not None)
        page = [HEAD, "" if kept else '<meta http-equiv="refresh" content="30">', _STYLE, "<h1>Training run</h1>"]
        page += [f"<p>{escape(status)}</p>", *(f'<p class="finding">{escape(sentence)}</p>' for sentence in worse)]
        page += [table(facts(self._source, self._loader, state, after)), self._charts(after, kept)]
        before, now = state.fills or {}, _fills(self._source, self._loader) if state.step else {}
        fills = [(sentence, before[sentence], now[sentence]) for sentence in now if sentence in before]
        tables: dict[str, Table] = {"Recipe": self._recipe, "Top guesses": [("sentence", "before", "after"), *fills]}
        tables["Parts and named sets, from the least gain to the most"] = loss_table(state.before, after)
        page += [f"<h2>{title}</h2>{table(rows[1:], rows[0])}" for title, rows in tables.items() if rows[1:]]
        (folder / "report.html").write_text("\n".join([*page, "</html>\n"]), "utf-8")

    def write_card(self, folder: Path, kept: Losses) -> None:
        card = model_card(self._source, self._loader, self._recipe, self.state, kept)
        (folder / "README.md").write_text(card, "utf-8")

    def _charts(self, after: Losses | None, kept: Losses | None) -> str:
        state, series = self.state, self._series
        tokens, positions = np.concatenate([[0, 0], series["position"]]).reshape(-1, 2).T
        starts = {f"stage {number}": start for number, start in enumerate(state.plan.positions[1:-1], 1)}
        starts |= {"kept": kept.position} if kept else {}
        marks = {name: float(np.interp(at, positions, tokens)) for name, at in starts.items() if at <= positions[-1]}
        charts = {"Training loss": series["loss"], "Held-out loss": series["held_out_loss"]}
        charts |= {"Learning rate": series["learning_rate"], "Gradient norm": series["grad_norm"]}
        charts["Tokens a second"] = array("d", np.ravel(state.speeds))
        for name in sorted(changes(state.before, after), key=lambda name: name not in self._named)[:_PART_CHARTS]:
            charts[f"Held-out loss of {name}"] = series[f"held_out_loss/{name}"]
        drawn = (_chart(title, values, marks, max(1, tokens[-1])) for title, values in charts.items())
        return f'<div class="charts">{"".join(drawn)}</div>'


def _chart(title: str, series: "array[float]", marks: dict[str, float], tokens: float) -> str:
    points = np.array(series).reshape(-1, 2)
    points = points[np.isfinite(points[:, 1])]
    if not len(points):
        return ""
    bins = np.array_split(points, min(len(points), _POINTS))  # a band shows each one's range, or spikes would be lost
    xs, means, lows, highs = np.array([(*bin.mean(axis=0), bin[:, 1].min(), bin[:, 1].max()) for bin in bins]).T
    low, span = lows.min(), highs.max() - lows.min() or abs(lows.min()) or 1

    def places(xs: np.ndarray, ys: np.ndarray) -> str:
        return " ".join(map("{:.1f},{:.1f}".format, 70 + 390 * xs / tokens, 180 - 150 * (ys - low) / span))

    shapes = [f'<polygon points="{places(xs, lows)} {places(xs[::-1], highs[::-1])}" fill="#d3e0f1"/>']
    for share in (0, 0.5, 1):
        value, y = low + share * span, 180 - 150 * share
        label = f"{value:,.0f}" if value >= 1000 else f"{value:.4g}"
        shapes.append(f'<path d="M70 {y}H460" stroke="#dde3ee"/><text x="64" y="{y + 4}">{label}</text>')
    shapes.append(f'<text x="74" y="198">0</text><text x="460" y="198">{tokens:,.0f} tokens</text>')
    for name, at in marks.items():
        x, y, colour = 70 + 390 * at / tokens, *((10, "#2d8a56") if name == "kept" else (24, "#889"))
        shapes.append(f'<path d="M{x:.1f} {y - 8}V180" stroke="{colour}" stroke-dasharray="3"/>')
        shapes.append(f'<text x="{x - 3:.1f}" y="{y}" fill="{colour}">{name}</text>')
    shapes.append(f'<polyline points="{places(xs, means)}" fill="none" stroke="#4c82c3" stroke-width="1.5"/>')
    dots = places(xs, means).split() if len(xs) < 40 else []
    shapes += ['<circle cx="{}" cy="{}" r="2.5" fill="#4c82c3"/>'.format(*dot.split(",")) for dot in dots]
    return f"<section><h2>{escape(title)}</h2>{_SVG}{''.join(shapes)}</svg></section>"


def _fills(source: ModelSource, loader: Loader) -> dict[str, str]:
    """The likeliest tokens to end each sentence that the tokenizer knows. The module is left as it was."""
    module, device, tokenizer, fills = source.module, source.module.device, source.tokenizer, {}
    # BigBird would give up its sparse attention for good on seeing so short a row.
    if not tokenizer or loader.shape.next_token or getattr(module.config, "attention_type", "") == "block_sparse":
        return {}
    blank = {"masked": tokenizer.mask_id, "encoder-decoder": next(iter(tokenizer.sentinel_ids), None)}.get(source.kind)
    ending = [blank, *tokenizer.encode(".").tolist(), *tokenizer.template.suffix] if source.kind != "causal" else []
    modes = {each: each.training for each in module.modules()}
    # A model that can't take a bare row, or a tokenizer without a blank, must not end the run.
    with suppress(Exception), torch.no_grad(), torch.random.fork_rng([device] if device.type == "cuda" else []):
        for sentence in _SENTENCES:
            start = [*tokenizer.template.prefix, *tokenizer.encode(sentence).tolist()]
            is_known = not tokenizer.count_unknown(np.array(start + ending)) and len(start) < len(sentence) / 2
            if not is_known or len(start + ending) > loader.seq_len:
                continue
            inputs, place = {"input_ids": start + ending}, len(start) if source.kind == "masked" else -1
            if source.kind == "encoder-decoder":
                inputs["decoder_input_ids"] = [module.config.decoder_start_token_id, blank]
            tensors = {name: torch.tensor([ids], device=device) for name, ids in inputs.items()}
            shares, ids = module.eval()(**tensors)[0][0, place, : tokenizer.vocab_size].float().softmax(0).topk(3)
            words = [tokenizer.decode([id]).strip() or tokenizer.pieces([id])[0] for id in ids.tolist()]
            fills[f"{sentence} ___"] = ", ".join(map("{} ({:.0%})".format, words, shares.tolist()))
    for each, mode in modes.items():
        each.training = mode
    return fills
