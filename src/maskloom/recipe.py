"""A Recipe: every option of a Loader but its data. YAML keys, command-line keys and saved settings derive from it."""

from collections.abc import Mapping
from dataclasses import dataclass, field, replace
from typing import Any

from maskloom import layouts
from maskloom.batch import EXTRAS, RowShape
from maskloom.errors import OptionError, check_choice, check_count, check_flag, check_int, check_number
from maskloom.objectives import BY_KIND, Objective, Ramp
from maskloom.rows import Chunks, Pairs, Rows, Sentences

Options = Mapping[str, Any]
"""Options by name, as they come from keywords, YAML or a saved state. The classes that take them check them."""

KINDS: dict[str, Options] = {
    "rows": {"sentences": Sentences, "chunks": Chunks, "pairs": Pairs},
    "objective": BY_KIND,
    "layout": layouts.BY_NAME,
}
"""The options that are classes, by the `kind` that names each in YAML. The first kind is the default."""

STREAM_OPTIONS = ("seq_len", "rows", "seed", "shuffle", "shuffle_window")
"""These decide which tokens come at which position. A saved state holds them; others may change on resuming."""

MAX_RANKS = 1 << 24
MAX_BATCH_PLACES = 1 << 31

_RANGES = {
    "seq_len": (1, 1 << 24),
    "batch_size": (1, 1 << 26),
    "seed": (0, None),
    "shuffle_window": (1, None),
    "epoch": (0, 1 << 31),
    "world_size": (1, MAX_RANKS),
    "threads": (0, 1024),
    "prefetch": (0, 1 << 20),
}


RAMP_SIZES = 16
"""The most batch sizes in a stage. Each new shape may cost a model a compilation."""


@dataclass(frozen=True, kw_only=True)
class Stage:
    """A part of a run, with its own length, batch size, rows, objective or mix. Options left None are the Loader's."""

    tokens: int | str
    """How many tokens of text the stage holds, over all ranks and without padding: a number, or a string like "2B"."""
    seq_len: int | None = None
    batch_size: int | Ramp | None = None
    rows: Rows | None = None
    objective: Objective | None = None
    weights: Mapping[str, float] | None = field(default=None, hash=False)
    """The weight of each part of a Mix, by name. Parts left out get 0."""
    exponent: float | None = None
    """Instead of `weights`: each part's share of the tokens is proportional to its token count to this power."""

    def __post_init__(self) -> None:
        object.__setattr__(self, "tokens", check_count("a stage's tokens", self.tokens, 1))
        Recipe(seq_len=self.seq_len, rows=self.rows, objective=self.objective)  # checks them
        if self.batch_size is not None:
            batch_sizes(self.batch_size)
        if self.exponent is not None:
            check_number("exponent", self.exponent, 0, 16)
        if self.weights is not None:
            if self.exponent is not None or not isinstance(self.weights, Mapping):
                raise OptionError(
                    'a stage takes either weights, as in weights={"wiki": 0.2, "code": 0.8}, or exponent.'
                )
            weights = {name: check_number(f"{name}'s weight", weight, 0) for name, weight in self.weights.items()}
            if not any(weights.values()):
                raise OptionError("every weight of this stage is 0. Give one part a weight above 0.")
            object.__setattr__(self, "weights", weights)


def batch_sizes(size: int | Ramp) -> list[tuple[int, int]]:
    """Pairs of (row of the stage at which a batch size takes effect, that size)."""
    if not isinstance(size, Ramp):
        return [(0, check_int("batch_size", size, *_RANGES["batch_size"]))]
    start, end = (check_int("batch_size", value, *_RANGES["batch_size"]) for value in (size.start, size.end))
    rises = max(1, min(RAMP_SIZES - 1, abs(end - start)))
    return [
        (-(-size.over_rows * rise // rises), start + round((end - start) * rise / rises)) for rise in range(rises + 1)
    ]


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/reference/api.md explains each option. None means that the data, process group or machine decides."""

    seq_len: int | None = None
    batch_size: Any = 64
    rows: Rows | None = None
    objective: Objective | None = None
    stages: tuple[Stage, ...] | None = None
    layout: Any = "hf"
    framework: str = "numpy"
    device: Any = None
    seed: int = 0
    shuffle: bool = True
    shuffle_window: int = 1024
    last: str = "drop"
    epoch: int | None = None
    rank: int | None = None
    world_size: int | None = None
    threads: int | None = None
    prefetch: int = 2
    check: bool = False

    def __post_init__(self) -> None:
        if self.rows is not None and not isinstance(self.rows, tuple(KINDS["rows"].values())):
            raise OptionError(f"rows={self.rows!r} must be ml.Chunks(...), ml.Sentences(...) or ml.Pairs(...).")
        if self.objective is not None and not isinstance(self.objective, Objective):
            raise OptionError(f"objective={self.objective!r} must be one such as ml.MLM(...) or ml.Custom(function).")
        check_flag("shuffle", self.shuffle)
        check_flag("check", self.check)
        check_choice("last", self.last, ("drop", "pad", "short", "wrap"))
        object.__setattr__(self, "layout", layouts.as_layout(self.layout))
        self._check_stages()
        for name, limits in _RANGES.items():
            if name == "batch_size" and isinstance(self.batch_size, Ramp):
                batch_sizes(self.batch_size)
            elif (value := getattr(self, name)) is not None or getattr(Recipe, name) is not None:
                object.__setattr__(self, name, check_int(name, value, *limits))
        if self.epoch is not None and self.last == "wrap":
            raise OptionError('epoch= replays one epoch, but a Mix, or last="wrap", never ends. Leave one out.')
        if self.rank is not None or self.world_size is not None:
            if self.world_size is None or (self.rank is None and self.world_size != 1):
                given = f"rank={self.rank} and world_size={self.world_size}"
                raise OptionError(f"{given}: give both, or neither to have them found.")
            object.__setattr__(self, "rank", check_int("rank", self.rank or 0, 0, self.world_size - 1))
            self.check_ranks(self.world_size)

    def _check_stages(self) -> None:
        if self.stages is None:
            if isinstance(self.batch_size, Ramp):
                raise OptionError("a batch_size can ramp only in a run of stages. Add stages=[ml.Stage(tokens=...)].")
            return
        if not (
            isinstance(self.stages, list | tuple)
            and self.stages
            and all(isinstance(each, Stage) for each in self.stages)
        ):
            raise OptionError(
                f'stages={self.stages!r:.200} must be a list such as [ml.Stage(tokens="2B", seq_len=128)].'
            )
        if self.epoch is not None or self.last == "wrap":
            raise OptionError('a run of stages is one epoch and then ends. Leave out epoch= and last="wrap".')
        object.__setattr__(self, "stages", tuple(self.stages))

    def in_stage(self, stage: Stage) -> "Recipe":
        own = {name: getattr(stage, name) for name in ("seq_len", "batch_size", "rows", "objective")}
        own = {name: value for name, value in own.items() if value is not None}
        return replace(self, stages=(stage,), **own)

    def check_ranks(self, world_size: int) -> None:
        check_int("world_size", world_size, 1, MAX_RANKS)
        if self.last == "short" and world_size > 1:
            raise OptionError(f'last="short" could leave some of {world_size} ranks with no batch. Use last="pad".')

    def check_batch(self, shape: RowShape, num_rows: int | None) -> None:
        """Refuse batches that the layout would misrepresent, or that no machine could hold."""
        sizes = [size for _, size in batch_sizes(self.batch_size)]
        rows = min(max(sizes), num_rows) if self.last == "short" and num_rows else max(sizes)
        if rows * (width := max(shape.seq_len, shape.max_per_row, shape.max_predictions)) > MAX_BATCH_PLACES:
            raise OptionError(
                f"a batch of {rows:,} rows, each {width:,} wide, is more than the limit of {MAX_BATCH_PLACES:,} "
                "places. Lower batch_size."
            )
        if lacking := [name for name in shape.extras if name not in self.layout.holds]:
            others = [name for name, kind in layouts.BY_NAME.items() if set(shape.extras) <= kind.holds]
            raise OptionError(
                f"{type(self.objective).__name__} has {EXTRAS[lacking[0]]}, and the {type(self.layout).__name__} "
                f"layout has no place for those. Use one of these layouts: {', '.join(others)}."
            )
        # A custom objective may suit either kind of model, unless our masks decide which way its rows attend.
        if self.objective is None or self.objective.model_kind or shape.packed:
            self.layout.check_direction(shape)
        for size in sizes:
            self.layout.check(shape, size, self.framework)
