"""`ml.MLM`: its options, and the kernel that masks rows by them."""

import math
import os
from collections.abc import Callable, Mapping
from dataclasses import dataclass, field, replace

import numpy as np

from maskloom.batch import Examples, RowShape
from maskloom.errors import OptionError, check_choice, check_flag, check_int, check_number, warn
from maskloom.kernels.jit import inline, kernel
from maskloom.kernels.words import OrdinaryIds, count_ordinary, find_words, stored_words
from maskloom.objectives.masking.targets import MaskRows, MaskRule, Scratch, corrupt, sequence_of, set_budgets
from maskloom.objectives.masking.uniform import choose_spans, choose_tokens, choose_words
from maskloom.objectives.masking.weight_table import measure_coverage, weight_table
from maskloom.objectives.masking.weighted import WeightedSampler, choose_weighted, new_sampler
from maskloom.objectives.objective import Labeller, Objective, Ramp, check_rate, needed_tokenizer
from maskloom.rows.framing import Framing, frame_row
from maskloom.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class MLM(Objective):
    """Masked language modelling. Special tokens and padding are never targets or replacements."""

    rate: float | Ramp = 0.15
    """The share of tokens to predict. A sequence's budget of targets is `max(1, round(rate × ordinary tokens))`."""
    unit: str = "token"
    """What is masked as one. "token" meets the budget exactly; "word" and "span" stay within it unless nothing fits."""
    mask_share: float = 0.8
    random_share: float = 0.1
    """The shares of targets that become the mask token and a random token. The other targets keep their token."""
    max_predictions: int | None = None
    """The most targets in a row. None leaves room for every budget."""
    count: str = "exact"
    """"exact" uses the budget above. "bernoulli" counts each token with chance `rate`, so the budget may be 0."""
    word_weights: Mapping[str, float] | str | os.PathLike[str] | None = field(default=None, repr=False, hash=False)
    """Word → weight, or a JSON file of that. Whole words are drawn by weight^`power`; unlisted ones are not masked."""
    power: float = 1.0
    all_occurrences: bool = False
    """Mask a drawn word wherever it occurs in the sequence, as far as the budget holds."""
    span_p: float = 0.2
    max_span: int = 10
    """Span lengths, in words, are geometric with parameter `span_p`, up to `max_span`."""
    next_token: bool = False
    """Predict each target from the previous token's output, to turn a decoder into an encoder.

    The first token of a sequence is never a target.
    """

    def __post_init__(self) -> None:
        check_rate("rate", self.highest_rate)
        check_choice("unit", self.unit, ("token", "word", "span"))
        check_choice("count", self.count, ("exact", "bernoulli"))
        mask_share = check_number("mask_share", self.mask_share, 0, 1)
        random_share = check_number("random_share", self.random_share, 0, 1)
        if mask_share + random_share > 1 + 1e-9:
            raise OptionError(
                f"mask_share={self.mask_share} and random_share={self.random_share} add up to more than 1. Lower one."
            )
        if self.max_predictions is not None:
            check_int("max_predictions", self.max_predictions, 1, 1 << 24)
        check_number("power", self.power, -1000, 1000)
        check_flag("all_occurrences", self.all_occurrences)
        check_flag("next_token", self.next_token)
        check_number("span_p", self.span_p, 1e-6, 1)
        check_int("max_span", self.max_span, 1, 1 << 16)
        if self.word_weights is None:
            if self.power != 1 or self.all_occurrences:
                raise OptionError("power and all_occurrences apply to word_weights. Give word_weights too.")
        elif not isinstance(self.word_weights, Mapping | str | os.PathLike):
            raise OptionError("word_weights must be a mapping of words to weights, or the path of a JSON file of one.")
        elif self.unit == "span":
            raise OptionError('word_weights draws single words, so it can\'t go with unit="span". Use unit="word".')

    @property
    def highest_rate(self) -> float:
        return max(self.rate.start, self.rate.end) if isinstance(self.rate, Ramp) else self.rate

    def labeller(self, tokenizer: Tokenizer | None, shape: RowShape) -> Labeller:
        return _MaskLabeller(self, needed_tokenizer(tokenizer), shape)

    @property
    def model_kind(self) -> str:
        return "causal" if self.next_token else "masked"


def warn_if_unframed(tokenizer: Tokenizer) -> None:
    """Warn if the tokenizer has tokens such as [CLS] and [SEP], but no template that adds them.

    A tokenizer trained with `tokenizers` has no template until it is given one.
    """
    if tokenizer.template.ids:
        return
    specials = tokenizer.pieces(sorted(tokenizer.special_ids))
    roles = [tokenizer.pieces([id])[0] for id in (tokenizer.cls_id, tokenizer.sep_id) if id is not None]
    for ends in (roles, ["[CLS]", "[SEP]"], ["<s>", "</s>"], ["<cls>", "<eos>"]):
        if len(ends) == 2 and set(ends) <= set(specials):
            warn(
                f"masked rows get no {ends[0]} and {ends[1]}: the tokenizer has these tokens, but no template that "
                f"adds them. Pass tokenizer=ml.Tokenizer(source, cls={ends[0]!r}, sep={ends[1]!r}) to ml.build or "
                "ml.open. To go without them, use rows=ml.Chunks(frame=False)."
            )
            return


class _MaskLabeller(Labeller):
    def __init__(self, options: MLM, tokenizer: Tokenizer, shape: RowShape) -> None:
        self._rate, self._all_occurrences = options.rate, options.all_occurrences
        most, next_token = _max_predictions(options, shape), bool(options.next_token)
        self.shape = replace(shape, max_predictions=most, causal=False, next_token=next_token)
        if not len(tokenizer.replacement_ids):
            raise OptionError("this tokenizer has only special tokens, so nothing can be masked.")
        purpose = "masked language modelling, unlike a decoder's objective=ml.Causal(),"
        mask_id = tokenizer.require("mask", purpose) if options.mask_share else 0
        self._rule = MaskRule(
            ids=OrdinaryIds.of(tokenizer.token_flags),
            stand_ins=np.concatenate([[0, mask_id], tokenizer.replacement_ids]).astype(np.int32),
            mask_below=round(options.mask_share * 2**32),
            random_below=round((options.mask_share + options.random_share) * 2**32),
            max_predictions=self.shape.max_predictions,
            bernoulli=options.count == "bernoulli",
        )
        self.uses_words = options.unit != "token" or options.word_weights is not None
        self._span_shares: np.ndarray | None = None
        if options.unit == "span":
            chances = np.cumprod(np.where(np.arange(options.max_span) == 0, 1.0, 1 - options.span_p))
            self._span_shares = np.cumsum(chances) / math.fsum(chances)
        weights = options.word_weights
        self._weights = None if weights is None else weight_table(weights, options.power, tokenizer)

    def word_coverage(self, sample: Callable[[], Examples]) -> float | None:
        return None if self._weights is None else measure_coverage(self._weights, sample(), self._rule.ids.flags)

    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        rates = self._rate(positions) if isinstance(self._rate, Ramp) else np.full(len(keys), self._rate, np.float64)
        token_mask = examples.labels if examples.token_mask is None else examples.token_mask
        rows = MaskRows(examples.inputs, examples.labels, token_mask, examples.bounds, keys, rates)
        scratch = Scratch.of(self.shape.seq_len, self.shape.max_per_row)
        sampler = (
            None if self._weights is None else new_sampler(self._weights, self._all_occurrences, self.shape.seq_len)
        )
        by_word, starts = (True, examples.word_starts) if self.uses_words else (None, None)
        skips = np.empty(self.shape.max_per_row, np.int32) if self.shape.next_token else None
        return mask_rows(framing, rows, self._rule, scratch, by_word, starts, self._span_shares, sampler, skips)


def _max_predictions(options: MLM, shape: RowShape) -> int:
    if options.max_predictions is not None:
        return int(options.max_predictions)
    if options.count == "bernoulli":
        return shape.seq_len
    # Rounded first, because 0.07 × 100 is 7.000000000000001.
    unpacked = max(1, math.ceil(round(options.highest_rate * shape.seq_len, 9)))
    return unpacked + (shape.max_per_row if shape.packed else 0)


@inline
def _words(
    tokens: np.ndarray,
    starts: np.ndarray | None,
    row: int,
    start: int,
    rule: MaskRule,
    scratch: Scratch,
    ahead: tuple[int, ...] | None = None,
) -> int:
    """Fills `scratch.edges` for tokens that begin at this place of a row."""
    if starts is not None:
        return stored_words(tokens, starts[row, start:], rule.ids.flags, scratch.edges)
    return find_words(tokens, rule.ids.flags, scratch.edges, ahead)


@kernel
def mask_rows(
    framing: Framing | None,
    rows: MaskRows,
    rule: MaskRule,
    scratch: Scratch,
    by_word: bool | None,
    starts: np.ndarray | None,
    span_shares: np.ndarray | None,
    sampler: WeightedSampler | None,
    skips: np.ndarray | None,
) -> bool:
    """Returns False, with the work undone, at a row that can't be framed.

    `starts` are the stored words. With `skips`, which is work space, each sequence's first token or word is left alone.
    Numba compiles only the branches that its arguments, being None or not, can reach.
    """
    for row in range(len(rows.inputs)):
        if framing is not None:
            if not frame_row(framing, row):
                return False
            candidates = framing.ordinary
        else:
            candidates = scratch.budgets
            for number in range(rows.bounds.shape[1] - 1):
                start, end = rows.bounds[row, number], rows.bounds[row, number + 1]
                candidates[number] = count_ordinary(rule.ids.flags, rows.inputs[row, start:end])
        if skips is not None:
            for number in range(len(skips)):
                start, end = rows.bounds[row, number], rows.bounds[row, number + 1]
                skips[number] = min(1, end - start)
                if by_word is not None and _words(rows.inputs[row, start:end], starts, row, start, rule, scratch):
                    skips[number] = scratch.edges[1]
                candidates[number] -= count_ordinary(rule.ids.flags, rows.inputs[row, start : start + skips[number]])
        count, spare = set_budgets(rows, row, rule, candidates, scratch.budgets)
        for number in range(count):
            start = rows.bounds[row, number]
            if skips is not None:
                start += skips[number]
            sequence = sequence_of(rows, row, number, start, scratch.budgets)
            if by_word is not None:
                words = _words(sequence.tokens, starts, row, start, rule, scratch, sequence.next_row)
                if sampler is not None:
                    chosen = choose_weighted(sequence, words, spare, scratch, sampler)
                elif span_shares is not None:
                    chosen = choose_spans(sequence, words, spare, rule, scratch, span_shares)
                else:
                    chosen = choose_words(sequence, words, spare, rule, scratch)
            else:
                chosen = choose_tokens(sequence, rule, scratch)
            if span_shares is not None:
                corrupt(sequence, chosen, rule, scratch, scratch.leaders)
            else:
                corrupt(sequence, chosen, rule, scratch, None)
            spare += sequence.budget - chosen
    return True
