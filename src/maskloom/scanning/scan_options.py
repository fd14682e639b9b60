"""A scan's options. `ml.scan`, `maskloom scan` and its help derive from these."""

import re
from collections.abc import Mapping
from concurrent.futures import Executor
from dataclasses import dataclass
from typing import Any

from maskloom.declared import option
from maskloom.errors import OptionError, check_executor, check_flag, check_int, check_number
from maskloom.inputs.reading import Reading

SIMILARITY = 0.8
UNNAMED = "test"


@dataclass(frozen=True, kw_only=True)
class ScanOptions:
    against: Any = option(None, "NAME=PATH", "Test data to look for in the corpus. May be repeated.", list[str])
    similarity: float | None = option(
        None, "SHARE", f"The Jaccard similarity that makes a copy.  [default: as last time, or {SIMILARITY}]"
    )
    text_field: Any = option(None, "FIELD", "The test data's field. May be repeated.  [default: text]", list[str])
    format: str | None = option(None, "NAME", "The test data's format. It and the next five are as in a build.")
    document_per: str | None = option(None, "UNIT", "An item in plain text.  [default: each line, and the file]")
    encoding: str | None = option(None, "NAME", "The encoding of files with no byte-order mark.")
    on_error: str = option("fail", "fail|skip", "Stop at a bad record, or count it.")
    tokens_field: str | None = option(None, "FIELD", "The field that holds a record's ids.")
    dtype: str | None = option(None, "NAME", "The type of ids in a file with no header.")
    workers: int | None = option(None, "N", "How many processes scan.  [default: one a core, for a large corpus]")
    executor: Executor | None = None
    progress: bool = True

    def __post_init__(self) -> None:
        named = self.against if isinstance(self.against, Mapping) else {UNNAMED: self.against}
        object.__setattr__(self, "against", {} if self.against is None else dict(named))
        for name in self.against:
            if not (isinstance(name, str) and re.fullmatch(r"[\w-]{1,64}", name)) or name in ("min", "max", "not"):
                raise OptionError(f"{name!r} is no name for test data. Give one word, other than min, max or not.")
        if self.similarity is not None:
            object.__setattr__(self, "similarity", check_number("similarity", self.similarity, 0.5, 1))
        if self.workers is not None:
            check_int("workers", self.workers, 1)
        check_executor(self.executor)
        check_flag("progress", self.progress)
        if self.readings != [Reading()] and not self.against:
            raise OptionError("options such as --text-field say how to read test data. Name that with --against.")

    @property
    def readings(self) -> list[Reading]:
        """One for each field."""
        names = "format", "document_per", "encoding", "on_error", "tokens_field", "dtype"
        fields: Any = self.text_field if isinstance(self.text_field, list | tuple) else [self.text_field]
        return [
            Reading(text_field=field, **{name: getattr(self, name) for name in names}) for field in fields or [None]
        ]
