"""What every writer of rows does."""

from abc import ABC, abstractmethod
from collections.abc import Iterator
from pathlib import Path
from typing import Any, ClassVar

from maskloom.errors import OptionError
from maskloom.examples import Examples, RowShape
from maskloom.tokenizer import Tokenizer

PIECE_TOKENS = 1 << 17


class Writer(ABC):
    """Rows are encoded a piece at a time on any thread, and written in order on one."""

    format: ClassVar[str]
    file_name: ClassVar[str]
    """Takes the file's number."""
    wants_user_ids: ClassVar[bool] = False

    def __init__(self, shape: RowShape, tokenizer: Tokenizer | None, masked: bool) -> None:
        self.shape, self.tokenizer, self.masked = shape, tokenizer, masked
        self.piece_rows = max(1, PIECE_TOKENS // shape.seq_len)
        if shape.packed:
            raise OptionError(f"the {self.format} format can't keep packed sequences apart. Use pack=False.")
        self.check()

    def check(self) -> None:
        """Refuse rows that the format would misrepresent."""
        if self.shape.causal:
            raise OptionError(
                f"the {self.format} format lists masked targets, which Causal has none of. "
                'Use format="megatron", or format="raw" with masked=False.'
            )
        if not self.shape.max_predictions:
            raise OptionError(f"the {self.format} format lists targets, and these rows have none. Give an objective.")

    @abstractmethod
    def encode(self, examples: Examples) -> Any:
        """A row that does not fit the format is a RowFault."""

    @abstractmethod
    def write(self, path: Path, rows: int, pieces: Iterator[Any]) -> None:
        """One file, and any that go beside it. Every piece but the last has `piece_rows` rows."""

    def notes(self) -> dict[str, Any]:
        """What reading the files back needs to know, besides the rows' shape."""
        return {}
