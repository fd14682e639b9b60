"""What a run knows of itself, beside its weights and its optimizer. It gets shared, so it names no file."""

from typing import Any

import msgspec

from maskloom.training.plan import RunPlan

FORMAT = 2


class Losses(msgspec.Struct, kw_only=True):
    """The held-out losses at one step."""

    step: int
    position: int
    overall: float | None = None
    """The mean over all held-out targets. None if there are none."""
    parts: dict[str, float] = {}
    """Of each part of a Mix, and each named set."""


class HeldOutSizes(msgspec.Struct, kw_only=True):
    """Fixed when the run begins, so that a longer run, or one with another part, holds out and scores the same text."""

    split_tokens: int | None = None
    """Held out of each part."""
    scored_tokens: int | None = None
    """Scored of each part and named set. None is all."""


class Method(msgspec.Struct, kw_only=True):
    """How a run trains, whether the user chose that or a default did. A rerun keeps what it is not given anew."""

    optimizer: str
    weight_decay: float
    betas: tuple[float, float]
    learning_rate: tuple[float, ...]
    """One for each stage. The last also serves any further stages."""
    schedule: str
    decay_share: float
    step_tokens: int | None
    """None if batch sizes were given instead."""
    dropout: float | None
    """None is the model's own."""
    mask_rate: float | None
    """Where the recipe has no objective. None is the Loader's choice."""


class AddedWords(msgspec.Struct, kw_only=True):
    """A run keeps the words that it began with, even if its data gains a part."""

    asked: int = 0
    """0 if the model came with words that its corpus lacks."""
    tokenizer: str = ""
    """The digest of the one that they were added to."""
    merges: list[tuple[int, int]] = []


class Leaks(msgspec.Struct, kw_only=True):
    """The documents of a scored set that mostly occur in the training text."""

    digest: str
    """Of the set and the training text."""
    documents: list[int]
    among: int
    is_whole: bool
    """Whether all of the training text was checked."""


Conditions = dict[str, dict[str, Any]]
"""What `clean` keeps of each part, as `where` takes it."""


class RunState(msgspec.Struct, kw_only=True):
    format: int
    model: dict[str, str]
    """The config and a digest of the starting weights."""
    identity: dict[str, str | int | float | bool | None]
    """The other settings that must stay the same when the run goes on, besides those in the loader's state."""
    loader: dict[str, Any]
    method: Method
    plan: RunPlan
    sizes: HeldOutSizes
    words: AddedWords | None = None
    cleaned: Conditions = {}
    leaks: dict[str, Leaks] = {}
    """Of each held-out part and named set."""
    branch: str | None = None
    """Names the checkpoint of another run at which this one began."""
    step: int = 0
    step_start: int = 0
    """The position at which the last step began."""
    held_step: int | None = None
    """The last step before the decay. Its checkpoint is kept, and a longer run goes on from it."""
    tokens: int = 0
    scored: str | None = None
    """A digest of the data that the losses are of."""
    before: Losses | None = None
    latest: Losses | None = None
    best: Losses | None = None
    """The lowest of the last stage."""
    speeds: list[tuple[int, float]] = []
    """Tokens so far, and tokens a second since the entry before. These are not metrics, as a rerun's would differ."""
    fills: dict[str, str] | None = None
    """The starting model's likeliest tokens for the report's sentences."""
    scaler: dict[str, float] = {}
    """The state of fp16's gradient scaler."""
    metrics_bytes: int = 0
    skipped: list[tuple[int, int]] = []

    @property
    def position(self) -> int:
        return int(self.loader["position"])

    @property
    def leaked_documents(self) -> int:
        return sum(len(each.documents) for each in self.leaks.values())

    def trained_on(self, skip: tuple[range, ...]) -> bool:
        """Whether it is too late to pass over these positions."""
        edges = [edge for rows in skip for edge in (rows[0], rows[-1]) if edge < self.position]
        return not all(any(start <= edge < stop for start, stop in self.skipped) for edge in edges)

    def kept(self, keep_model: str) -> Losses | None:
        """The losses of the model to keep: the latest, unless the best was lower by over 1%."""
        best, latest = self.best, self.latest
        if keep_model == "last" or best is None or best.overall is None or latest is None:
            return latest
        return best if latest.overall is None or best.overall < 0.99 * latest.overall else latest


class Finished(msgspec.Struct, kw_only=True):
    """The record of the model that the folder holds. It outlives the checkpoints."""

    state: RunState
    kept: Losses
    files: dict[str, str | None]
    """The model's files, with the checksums of those that hold weights."""
    is_outdated: bool = False
    """Whether the run has gone on since, or gone back."""
