"""Rows as people read them: text with its targets, pairs and pack boundaries marked."""

import re
from collections.abc import Iterator
from itertools import pairwise
from typing import NamedTuple

import numpy as np

from maskloom.batch import IGNORE, Examples
from maskloom.markup import escape
from maskloom.tokenizer import Tokenizer

HTML_STYLES = {
    "masked": "background:#ffd9a0;color:#000",
    "replaced": "background:#ffb3c1;color:#000",
    "kept": "background:#b7e4c7;color:#000",
    "special": "color:#888",
    "second": "border-bottom:2px solid #6aa5e8",
    "note": "background:#dde3ee;color:#223;font:12px sans-serif;padding:1px 5px;margin:0 3px;border-radius:8px",
}


class StyledText(NamedTuple):
    """Text in one style."""

    text: str
    kind: str
    """"plain", "special", "note" (ours, not the user's), or a target that is "masked", "replaced" or "kept"."""
    second: bool = False
    """Whether the text is in the second part (B) of a pair."""


def styled_row(examples: Examples, row: int, tokenizer: Tokenizer | None) -> Iterator[StyledText]:
    """One row as styled text, or as ids if there is no tokenizer.

    A target is shown as its original token, and a replaced one as `original→replacement`.
    """
    shape, bounds = examples.shape, examples.bounds[row].tolist()
    if shape.target_len:
        yield from _inputs_and_targets(examples, row, tokenizer)
        return
    for sequence, (start, end) in enumerate(pairwise(bounds)):
        if start == end:
            break
        if shape.packed:
            yield StyledText(f"sequence {sequence + 1}", "note")
        weight = 0 if examples.loss_weights is None else examples.loss_weights[row, start:end].max()
        if weight:
            yield StyledText(f"weight {weight:.3g}", "note")
        inputs, labels = examples.inputs[row, start:end], examples.labels[row, start:end]
        texts = _texts(np.where(labels == IGNORE, inputs, labels), tokenizer)
        for place, (text, token, label) in enumerate(zip(texts, inputs.tolist(), labels.tolist(), strict=True), start):
            kind = _kind(token, IGNORE if shape.causal else label, tokenizer)
            if kind in ("masked", "replaced", "kept"):
                text = _visible(text)
            if kind == "replaced":
                text += "→" + _visible(_texts(np.array([token]), tokenizer)[0]).strip(" ")
            yield StyledText(text, kind, bool(place >= examples.second_starts[row, sequence]))
        pair_label = examples.pair_labels[row, sequence]
        if pair_label != IGNORE:
            other = "swapped" if shape.pair_task == "sop" else "random B"
            yield StyledText(other if pair_label else "true B", "note")
    if bounds[-1] < shape.seq_len:
        yield StyledText(f"{shape.seq_len - bounds[-1]} padding", "note")


def _visible(text: str) -> str:
    """Make a target visible if it is all spaces, or only part of a character. Line breaks are escaped later."""
    return text if text.strip() else re.sub(r"[^\n\r\t]", "␣", text) or "…"


def _inputs_and_targets(examples: Examples, row: int, tokenizer: Tokenizer | None) -> Iterator[StyledText]:
    """The inputs, and then the targets that a decoder writes."""
    length, labels = examples.lengths[row], examples.labels[row]
    for ids, kind in ((examples.inputs[row, :length], "plain"), (labels[labels != IGNORE], "masked")):
        if kind == "masked":
            yield StyledText("targets", "note")
        for text, token in zip(_texts(ids, tokenizer), ids.tolist(), strict=True):
            yield StyledText(text, "special" if _kind(token, IGNORE, tokenizer) == "special" else kind)
        if kind == "plain" and length < examples.shape.seq_len:
            yield StyledText(f"{examples.shape.seq_len - length} padding", "note")


def row_html(examples: Examples, row: int, tokenizer: Tokenizer | None) -> str:
    spans = "".join(_html(styled) for styled in styled_row(examples, row, tokenizer))
    return f'<p dir="auto" style="line-height:1.7;overflow-wrap:anywhere;text-align:start">{spans}</p>'


def legend_html() -> str:
    kinds = [StyledText(kind, kind) for kind in ("masked", "replaced", "kept", "special")]
    return f"<p>{' · '.join(map(_html, [*kinds, StyledText('B of a pair', 'plain', True)]))}</p>"


def _html(styled: StyledText) -> str:
    styles = [HTML_STYLES[name] for name in (styled.kind, "second" if styled.second else "") if name in HTML_STYLES]
    return f'<span style="{";".join(styles)}">{escape(styled.text)}</span>' if styles else escape(styled.text)


def _kind(token: int, label: int, tokenizer: Tokenizer | None) -> str:
    if label == IGNORE:
        return "special" if tokenizer is not None and token in tokenizer.special_ids else "plain"
    if token == label:
        return "kept"
    return "masked" if tokenizer is not None and token == tokenizer.mask_id else "replaced"


def _texts(ids: np.ndarray, tokenizer: Tokenizer | None) -> list[str]:
    return [f" {id}" for id in ids.tolist()] if tokenizer is None else tokenizer.display(ids)
