"""A build's options. `ml.build`, `maskloom build`, their help and the text options of `train` derive from these."""

from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass, fields
from typing import Any

from maskloom.declared import option
from maskloom.errors import OptionError, check_choice, check_executor, check_flag, check_int
from maskloom.inputs.reading import Reading

_VOCAB_SIZE = 32_768


@dataclass(frozen=True, kw_only=True)
class TextSettings(Reading):
    """How text is read, filtered and stored."""

    split: str = option("sentence", "UNIT", "Where rows may be cut: sentence, paragraph, line or none.")
    special_tokens: str | None = option(
        None, "text|keep", "A spelled special token stays text, or becomes that token. End markers need a choice."
    )
    words: str | None = option(
        None, "icu|spaces", "Store where words start, for word masks in Chinese, Japanese or Thai."
    )
    dedupe: bool = option(False, None, "Drop documents whose tokens equal an earlier one's.")
    shard_tokens: int = option(1 << 28, "N", "Start a new shard after so many tokens.")
    workers: int | None = option(None, "N", "How many processes tokenize.  [default: one a core]")

    def __post_init__(self) -> None:
        # Imported late, since --help reads this file.
        from maskloom.inputs.sentences import SPLITS
        from maskloom.inputs.word_breaks import WORDS, word_boundaries
        from maskloom.tokenizer.tokenizer import SPECIAL_TOKENS

        super().__post_init__()
        check_choice("split", self.split, SPLITS)
        if self.special_tokens is not None:
            check_choice("special_tokens", self.special_tokens, SPECIAL_TOKENS)
        if self.words is not None:
            check_choice("words", self.words, WORDS)
            word_boundaries("", self.words)  # names the extra, if it is missing
        check_flag("dedupe", self.dedupe)
        object.__setattr__(self, "shard_tokens", check_int("shard_tokens", self.shard_tokens, 1))
        if self.workers is not None:
            object.__setattr__(self, "workers", check_int("workers", self.workers, 1))

    @property
    def reading(self) -> Reading:
        """The part that workers need."""
        return Reading(**{field.name: getattr(self, field.name) for field in fields(Reading)})


@dataclass(frozen=True, kw_only=True)
class BuildSettings(TextSettings):
    tokenizer: Any = option(None, "NAME_OR_PATH", "A hub name, folder, tokenizer.json, vocab.txt or vocab.json.", str)
    train_tokenizer: str | None = option(None, "wordpiece|bpe", "Learn a tokenizer from the input.")
    vocab_size: int | None = option(None, "N", f"The size of the tokenizer to learn.  [default: {_VOCAB_SIZE}]")
    overwrite: bool = option(False, None, "Replace the corpus in DIR, once the new one is whole.")
    append: bool = option(False, None, "Add to the corpus in DIR.")
    part: tuple[int, int] | None = option(
        None, "I/N", "Do part I (from 0) of N; the last to end makes the corpus.", str
    )
    executor: Executor | None = None
    storage_options: Mapping[str, object] | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        super().__post_init__()
        for name in ("overwrite", "append", "progress"):
            check_flag(name, getattr(self, name))
        if self.overwrite and self.append:
            raise OptionError("--overwrite replaces a corpus and --append adds to it. Choose one.")
        check_executor(self.executor)
        if self.part is not None:
            part = self.part
            if not isinstance(part, tuple | list) or len(part) != 2:
                raise OptionError(f"part={part!r} must be a pair: this part's number, from 0, and how many there are.")
            count = check_int("the number of parts", part[1], 1, 1_000_000)
            object.__setattr__(self, "part", (check_int("part", part[0], 0, count - 1), count))
        if self.train_tokenizer is not None:
            check_choice("train_tokenizer", self.train_tokenizer, ("wordpiece", "bpe"))
            if self.tokenizer is not None:
                raise OptionError("--tokenizer names a tokenizer and --train-tokenizer learns one. Choose one.")
            size = _VOCAB_SIZE if self.vocab_size is None else self.vocab_size
            object.__setattr__(self, "vocab_size", check_int("vocab_size", size, 1))
        elif self.vocab_size is not None:
            raise OptionError("--vocab-size is for --train-tokenizer. Give both or neither.")
