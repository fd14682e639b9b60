"""Counts of the tokens that are used, dropped, or added as framing and padding."""

from collections.abc import Iterable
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


def _totals(accounts: Iterable[TokenAccount]) -> list[int]:
    accounts = list(accounts)
    return [sum(getattr(account, entry.name) for account in accounts) for entry in fields(TokenAccount)]


def add_up(accounts: Iterable[TokenAccount]) -> TokenAccount:
    return TokenAccount(*_totals(accounts))


def times(account: TokenAccount, epochs: int) -> TokenAccount:
    return TokenAccount(*(total * epochs for total in _totals([account])))


def of_parts(parts: dict[str, TokenAccount]) -> MixAccount:
    return MixAccount(*_totals(parts.values()), parts=parts)  # type: ignore[arg-type, misc]
