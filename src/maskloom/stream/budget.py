"""How much of each part's text a stage gets, and as which rows."""

from collections.abc import Sequence
from typing import NamedTuple

from maskloom.errors import OptionError
from maskloom.rows.cutter import Cutter
from maskloom.rows.epoch_text import EpochText, TextPlan
from maskloom.rows.token_account import TokenAccount, add_up, times
from maskloom.rows.windows import EpochPlan, RowPlan
from maskloom.stream.interleave import Apportionment
from maskloom.stream.readers import DocumentReader

_TRIES = 12


class Cursor(NamedTuple):
    """How far a part's text is used up."""

    epoch: int = 0
    place: int = 0
    """The tokens used so far of that epoch's text."""


class Budget(NamedTuple):
    """A part's text in one stage: the rest of an epoch, whole epochs, and the start of another."""

    plans: list[tuple[RowPlan, int]]
    """Each plan, and how many times its rows are read."""
    after: Cursor

    @property
    def account(self) -> TokenAccount:
        return add_up([times(plan.account, epochs) for plan, epochs in self.plans])


class PartBudgeter:
    """One part in one stage. It remembers what it has counted, so asking for another amount costs little."""

    def __init__(self, text: EpochText, cutter: Cutter, cursor: Cursor) -> None:
        self._text, self._cutter, self._cursor = text, cutter, cursor
        self._whole: EpochPlan | None = None
        self._partial: dict[Cursor, TextPlan] = {}

    def take(self, amount: int, measure: str) -> Budget:
        """The part's next `amount` "rows", or `amount` "tokens_used" to within a row."""
        plans: list[tuple[RowPlan, int]] = []
        cursor, per_token = self._cursor, 1 / self._cutter.limit if measure == "rows" else 1
        while amount > 0:
            # Whole epochs are counted once, however many there are, and only if the stage may hold one.
            if not cursor.place and amount >= self._text.corpus.num_tokens * per_token:
                self._whole = self._whole or EpochPlan(self._text.corpus, self._cutter)
                epochs, amount = divmod(amount, _measured(self._whole.account, measure))
                if epochs:
                    plans.append((self._whole, epochs))
                cursor = Cursor(cursor.epoch + epochs)
                if not amount:
                    break
            if cursor not in self._partial:
                self._partial[cursor] = TextPlan(self._text, self._cutter, *cursor)
            plan = self._partial[cursor].taking(amount, measure)
            plans.append((plan, 1))
            if plan.end < self._text.length:
                return Budget(plans, Cursor(cursor.epoch, plan.end))
            if not (cursor.place or plan.account.rows):
                raise OptionError(
                    f"{self._cutter.rows} at seq_len={self._cutter.length} drops all of its text. "
                    'Lower seq_len or min_tokens, or use tail="pad".'
                )
            cursor, amount = Cursor(cursor.epoch + 1), amount - _measured(plan.account, measure)
        return Budget(plans, cursor)


def _measured(account: TokenAccount, measure: str) -> int:
    return account.rows if measure == "rows" else account.used


def budgets_for(
    reader: DocumentReader, budgeters: Sequence[PartBudgeter], shares: Apportionment, by: str, tokens: int
) -> list[Budget]:
    """A Budget for each part. Together they hold `tokens` of text, in these shares of the tokens or rows."""

    def take(total: int, measure: str) -> list[Budget]:
        amounts = shares.of(total).tolist()
        return reader.for_parts(lambda part: budgeters[part].take(amounts[part], measure), range(len(amounts)))

    if by == "tokens" or sum(map(bool, shares.weights)) == 1:
        return take(tokens, "tokens_used")
    # How much text a row holds is known only once it is cut, so the number of rows is found by trying.
    rows = -(-tokens // reader.cutter.limit)
    tried: dict[int, tuple[int, list[Budget]]] = {}
    while rows not in tried and len(tried) < _TRIES:
        taken = take(rows, "rows")
        used = sum(each.account.used for each in taken)
        tried[rows] = abs(used - tokens), taken
        if abs(used - tokens) <= max(tokens / 1000, reader.cutter.limit / 2):
            break
        rows = max(1, round(rows * tokens / max(1, used)))
    return min(tried.values(), key=lambda attempt: attempt[0])[1]
