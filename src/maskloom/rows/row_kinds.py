"""The options that say how documents are cut into rows."""

from dataclasses import dataclass, fields

from maskloom.errors import OptionError, check_choice, check_flag, check_int, check_number

MOST_PER_ROW = 1 << 20


@dataclass(frozen=True, kw_only=True, repr=False)
class Rows:
    """Options of every kind of row. Special tokens are added after cutting. `loader.account` counts dropped tokens."""

    pack: bool = False
    """Put several sequences in a row. Each has its own special tokens and positions, and attends only to itself."""
    max_per_row: int | None = None
    """The most sequences in a packed row. None allows enough for the data to fill its rows."""
    ends: str | None = None
    """What marks the end of a text. None leaves the choice to the objective.

    "document": one end-of-text token after each document, and none where a document is cut.
    "sequence": the template's closing tokens after each sequence.
    Under both, a token that a document already ends in is not added again, and `Diffusion` may hide the end.
    "fixed": as "sequence", whatever the documents end in, and the end is never hidden.
    """

    def __post_init__(self) -> None:
        check_flag("pack", self.pack)
        if self.max_per_row is not None:
            check_int("max_per_row", self.max_per_row, 1, MOST_PER_ROW)
        if self.ends is not None:
            check_choice("ends", self.ends, ("document", "sequence", "fixed"))

    def __repr__(self) -> str:
        # Saved counts are found by this text, so an option that came later shows only where it is set.
        options = {field.name: getattr(self, field.name) for field in fields(self)}
        shown = [option for option in options.items() if option not in (("ends", None), ("add_separator", True))]
        return f"{type(self).__qualname__}({', '.join(f'{name}={value!r}' for name, value in shown)})"


@dataclass(frozen=True, kw_only=True, repr=False)
class Chunks(Rows):
    """Cuts documents into pieces of fixed length, ignoring sentence and word boundaries."""

    tail: str = "pad"
    """"pad" keeps the short last cut of each document (of each block, across documents); "drop" drops it."""
    across_documents: bool = False
    """Cut a whole block as one text, with the tokenizer's `sep` (or else `eos`) between documents."""
    frame: bool = True
    """Add the special tokens of the tokenizer's template."""
    add_separator: bool = True
    """False adds no separator after a document, whether or not it ends in one."""

    def __post_init__(self) -> None:
        super().__post_init__()
        check_choice("tail", self.tail, ("pad", "drop"))
        check_flag("across_documents", self.across_documents)
        check_flag("frame", self.frame)
        check_flag("add_separator", self.add_separator)


@dataclass(frozen=True, kw_only=True, repr=False)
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


@dataclass(frozen=True, kw_only=True, repr=False)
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
        if self.ends == "document":
            raise OptionError(
                "a pair may end in another document's text, so it can't have ends=\"document\". Leave it out."
            )
        check_number("short_prob", self.short_prob, 0, 1)
