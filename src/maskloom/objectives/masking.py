"""The masking kernel. Numba compiles only the branches that its arguments, being None or not, can reach."""

import numpy as np

from maskloom.kernel import kernel
from maskloom.objectives.targets import MaskRows, MaskRule, Scratch, corrupt, count_candidates, sequence_of, set_budgets
from maskloom.objectives.uniform import choose_spans, choose_tokens, choose_words
from maskloom.objectives.weighted import Urn, choose_weighted
from maskloom.rows.framing import Framing, frame_row


@kernel
def mask_rows(
    framing: Framing | None,
    rows: MaskRows,
    rule: MaskRule,
    scratch: Scratch,
    words: bool | None,
    span_shares: np.ndarray | None,
    urn: Urn | None,
) -> int:
    """Returns how many rows were done before the first with an id outside the vocabulary."""
    for row in range(len(rows.inputs)):
        if framing is not None:
            if not frame_row(framing, row):
                return row
            candidates = framing.ordinary
        else:
            candidates = scratch.budgets
            count_candidates(rows, row, rule, candidates)
        count, spare = set_budgets(rows, row, rule, candidates, scratch.budgets)
        for number in range(count):
            sequence = sequence_of(rows, row, number, scratch.budgets)
            if urn is not None:
                chosen = choose_weighted(sequence, spare, rule, scratch, urn)
            elif span_shares is not None:
                chosen = choose_spans(sequence, spare, rule, scratch, span_shares)
            elif words is not None:
                chosen = choose_words(sequence, spare, rule, scratch)
            else:
                chosen = choose_tokens(sequence, rule, scratch)
            if span_shares is not None:
                corrupt(sequence, chosen, rule, scratch, scratch.leaders)
            else:
                corrupt(sequence, chosen, rule, scratch, None)
            spare += sequence.budget - chosen
    return len(rows.inputs)
