"""Counts of the tokens that are used, dropped, or added as framing and padding."""

from collections.abc import Sequence
from dataclasses import dataclass, field, fields


@dataclass(frozen=True)
class TokenAccount:
    """`used + dropped` is the text that was taken, and `used + framing + padding` fills the rows."""

    rows: int
    sequences: int
    used: int
    dropped: int
    framing: int
    padding: int


@dataclass(frozen=True)
class MixAccount(TokenAccount):
    """The sum of its parts' accounts."""

    parts: dict[str, TokenAccount] = field(repr=False)


def add_up(accounts: Sequence[TokenAccount]) -> TokenAccount:
    return TokenAccount(*(sum(getattr(account, entry.name) for account in accounts) for entry in fields(TokenAccount)))


def times(account: TokenAccount, epochs: int) -> TokenAccount:
    return TokenAccount(*(count * epochs for count in vars(account).values()))
