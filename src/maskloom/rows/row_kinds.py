"""The options that say how documents are cut into rows."""

from dataclasses import dataclass, fields

from maskloom.errors import check_choice, check_flag, check_int, check_number


@dataclass(frozen=True, kw_only=True)
class Rows:
    """Options of every kind of row. Special tokens are added after cutting. `loader.account` counts dropped tokens."""

    pack: bool = False
    """Put several sequences in a row. Each has its own special tokens and positions, and attends only to itself."""
    max_per_row: int = 32
    """The most sequences in a packed row."""

    def __post_init__(self) -> None:
        check_flag("pack", self.pack)
        check_int("max_per_row", self.max_per_row, 1, 1 << 20)


@dataclass(frozen=True, kw_only=True)
class Chunks(Rows):
    """Cuts documents into pieces of fixed length, ignoring sentence and word boundaries."""

    tail: str = "pad"
    """"pad" keeps the short last cut of each document (of each block, across documents); "drop" drops it."""
    across_documents: bool = False
    """Cut a whole block as one text, with the tokenizer's `sep` (or else `eos`) between documents."""
    frame: bool = True
    """Add the special tokens of the tokenizer's template."""
    add_separator: bool = True
    """False puts no separator between documents. Use it if they already end in one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("tail", self.tail, ("pad", "drop"))
        check_flag("across_documents", self.across_documents)
        check_flag("frame", self.frame)
        check_flag("add_separator", self.add_separator)

    def __repr__(self) -> str:
        # Cached counts are found by this text, so an option that came later shows only where it is set.
        names = [field.name for field in fields(self) if field.name != "add_separator" or not self.add_separator]
        return f"{type(self).__qualname__}({', '.join(f'{name}={getattr(self, name)!r}' for name in names)})"


@dataclass(frozen=True, kw_only=True)
class Sentences(Rows):
    """As many whole sentences of one document as fit.

    A sentence that is too long is cut between words, and continues in the next sequence.
    """

    min_tokens: int = 1
    """Sequences with fewer tokens, before framing, are dropped."""
    short_prob: float = 0.0
    """The chance that a sequence aims for a random shorter length. The text it leaves goes to the next sequence."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_int("min_tokens", self.min_tokens, 1)
        check_number("short_prob", self.short_prob, 0, 1)


@dataclass(frozen=True, kw_only=True)
class Pairs(Rows):
    """Whole sentences, split into parts A and B at a new place each epoch. A single sentence is split between words.

    A single token can't be split and is dropped.
    """

    task: str = "nsp"
    """Label 1 means that B is from another document ("nsp"), or that A and B are swapped ("sop")."""
    short_prob: float = 0.1
    """The chance that a pair aims for a random shorter length."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("task", self.task, ("nsp", "sop"))
        check_number("short_prob", self.short_prob, 0, 1)
