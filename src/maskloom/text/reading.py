"""How inputs are read."""

import codecs
from dataclasses import dataclass

from maskloom.errors import OptionError, check_choice, check_flag, check_int

FORMATS = ("jsonl", "json", "parquet", "arrow", "csv", "tsv", "tsv-unquoted", "text", "wikiextractor")
DOCUMENT_PER = ("file", "line", "paragraph")
MAX_DOCUMENT_BYTES = 1 << 27
MAX_LINE_BYTES = 1 << 28
MAX_JSON_DEPTH = 100
DEEPEST_JSON = 700
"""The parsers recurse, and Python allows them about a thousand levels."""


@dataclass(frozen=True, kw_only=True)
class Reading:
    """The arguments of `ml.build` that bear on turning bytes into documents."""

    text_field: str = "text"
    id_field: str | None = None
    skip_title: bool = False
    format: str | None = None
    document_per: str | None = None
    encoding: str | None = None
    on_error: str = "fail"
    max_document_bytes: int = MAX_DOCUMENT_BYTES
    max_line_bytes: int = MAX_LINE_BYTES
    max_json_depth: int = MAX_JSON_DEPTH

    def __post_init__(self) -> None:
        for name in ("text_field", "id_field"):
            value = getattr(self, name)
            if not (isinstance(value, str) and value) and (name, value) != ("id_field", None):
                raise OptionError(f"{name}={value!r} must be the name of a field, such as 'text' or 'meta.body'.")
        check_flag("skip_title", self.skip_title)
        check_choice("on_error", self.on_error, ("fail", "skip"))
        if self.format is not None:
            check_choice("format", self.format, FORMATS)
        if self.document_per is not None:
            check_choice("document_per", self.document_per, DOCUMENT_PER)
        for name, most in (
            ("max_document_bytes", 2**31 - 2),
            ("max_line_bytes", 2**40),
            ("max_json_depth", DEEPEST_JSON),
        ):
            object.__setattr__(self, name, check_int(name, getattr(self, name), 1, most))
        if self.encoding is not None:
            try:
                "a".encode(self.encoding)
            except (LookupError, TypeError, ValueError):
                raise OptionError(
                    f"encoding={self.encoding!r} is not known. Give a name such as 'cp1252', 'utf-16' or 'shift_jis'."
                ) from None
            object.__setattr__(self, "encoding", codecs.lookup(self.encoding).name)
