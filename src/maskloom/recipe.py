"""A Recipe: every option of a Loader but its data. YAML keys, command-line keys and saved settings derive from it."""

from dataclasses import dataclass, replace
from typing import Any

from maskloom import layouts
from maskloom.errors import OptionError, check_choice, check_flag, check_int
from maskloom.examples import RowShape
from maskloom.objectives import MLM, Causal, Objective
from maskloom.rows import Chunks, Pairs, Rows, Sentences

KINDS: dict[str, dict[str, Any]] = {
    "rows": {"sentences": Sentences, "chunks": Chunks, "pairs": Pairs},
    "objective": {"mlm": MLM, "causal": Causal},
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


@dataclass(frozen=True, kw_only=True)
class Recipe:
    """docs/api.md explains each option. None leaves one to the data, the process group or the machine."""

    seq_len: int | None = None
    batch_size: int = 64
    rows: Rows | None = None
    objective: Objective | None = None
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
            raise OptionError(f"objective={self.objective!r} must be ml.MLM(...), ml.Causal() or ml.Custom(function).")
        check_flag("shuffle", self.shuffle)
        check_flag("check", self.check)
        check_choice("last", self.last, ("drop", "pad", "short", "wrap"))
        object.__setattr__(self, "layout", layouts.as_layout(self.layout))
        for name, limits in _RANGES.items():
            if (value := getattr(self, name)) is not None or getattr(Recipe, name) is not None:
                object.__setattr__(self, name, check_int(name, value, *limits))
        if self.epoch is not None and self.last == "wrap":
            raise OptionError('epoch= replays one epoch, but a Mix, or last="wrap", never ends. Leave one out.')
        if self.rank is not None or self.world_size is not None:
            if self.world_size is None or (self.rank is None and self.world_size != 1):
                given = f"rank={self.rank} and world_size={self.world_size}"
                raise OptionError(f"{given}: give both, or neither to have them found.")
            object.__setattr__(self, "rank", check_int("rank", self.rank or 0, 0, self.world_size - 1))
            self.check_ranks(self.world_size)

    def for_documents(self) -> "Recipe":
        """With the defaults that apply to a corpus. Records keep the length, rows and targets that they store."""
        return replace(
            self, seq_len=self.seq_len or 512, rows=self.rows or Sentences(), objective=self.objective or MLM()
        )

    def check_ranks(self, world_size: int) -> None:
        check_int("world_size", world_size, 1, MAX_RANKS)
        if self.last == "short" and world_size > 1:
            raise OptionError(f'last="short" could leave some of {world_size} ranks with no batch. Use last="pad".')

    def check_batch(self, shape: RowShape, num_rows: int | None) -> None:
        """Refuse batches that the layout would misrepresent, or that no machine could hold."""
        rows = min(self.batch_size, num_rows) if self.last == "short" and num_rows else self.batch_size
        if rows * (width := max(shape.seq_len, shape.max_per_row, shape.max_predictions)) > MAX_BATCH_PLACES:
            raise OptionError(
                f"a batch of {rows:,} rows, each {width:,} wide, is more than the limit of {MAX_BATCH_PLACES:,} "
                "places. Lower batch_size."
            )
        self.layout.check(shape, self.batch_size, self.framework)
