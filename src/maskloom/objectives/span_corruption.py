"""T5's objective: spans are cut out of the inputs, and a decoder writes them."""

from bisect import bisect_right
from dataclasses import dataclass, replace
from typing import NamedTuple

import numpy as np
from numba import uint64

from maskloom.batch import IGNORE, Examples, RowShape
from maskloom.errors import OptionError, check_number
from maskloom.kernels.buffers import aligned_empty
from maskloom.kernels.jit import fill, inline, kernel
from maskloom.kernels.randomness import below, draw
from maskloom.objectives.objective import Labeller, Objective, check_rate, needed_tokenizer
from maskloom.rows.cutter import RowText
from maskloom.rows.framing import Framing, append, frame_row
from maskloom.rows.row_kinds import Chunks, Pairs, Rows
from maskloom.tokenizer import Tokenizer


@dataclass(frozen=True, kw_only=True)
class SpanCorruption(Objective):
    """T5's objective. Random spans are cut out of the inputs, and span k is replaced by the sentinel `<extra_id_k>`.

    The labels are each sentinel followed by its span. Inputs and labels both end in `eos`.
    `seq_len` is the length of the inputs, so a row takes more text than that: 568 tokens for 512, with 114 labels.
    A lone token can't be divided, and is dropped.
    """

    model_kind = "encoder-decoder"
    default_rows = Chunks(across_documents=True)

    rate: float = 0.15
    """The share of the text that is cut out."""
    mean_span: float = 3.0
    """The mean length of a span, in tokens."""

    def __post_init__(self) -> None:
        check_rate("rate", check_number("rate", self.rate, 0, 0.99))
        check_number("mean_span", self.mean_span, 1)

    def row_text(self, rows: Rows, tokenizer: Tokenizer, seq_len: int) -> RowText:
        if rows.pack or isinstance(rows, Pairs) or not getattr(rows, "frame", True):
            raise OptionError(
                f"SpanCorruption takes one sequence in a row and ends it in eos, so it can't go with packing, pairs or "
                f"frame=False, as in {rows}. Leave rows out: by default they are full, with text across documents."
            )
        if rows.ends == "document":
            raise OptionError(
                'SpanCorruption ends every row in eos, so it can\'t have ends="document". Leave that out.'
            )
        return RowText(limit=self.most_text(seq_len), min_tokens=2, end=tokenizer.require("eos", "SpanCorruption"))

    def labeller(self, tokenizer: Tokenizer | None, shape: RowShape) -> Labeller:
        return _SpanLabeller(self, needed_tokenizer(tokenizer), shape)

    def counts(self, text: np.ndarray) -> tuple[np.ndarray, np.ndarray]:
        """For texts of these lengths: the tokens cut out, and the spans that they make."""
        noise = np.clip(np.rint(text * float(self.rate)), 1, text - 1).astype(np.int64)
        spans = np.clip(np.rint(noise / float(self.mean_span)), 1, np.minimum(noise, text - noise))
        return noise, spans.astype(np.int64)

    def most_text(self, seq_len: int) -> int:
        def inputs(text: int) -> int:
            noise, spans = self.counts(np.array(text))
            return int(text - noise + spans + 1)

        lengths = range(2, (1 << 24) + 1)
        fitting = bisect_right(lengths, seq_len, key=inputs)
        if not 0 < fitting < len(lengths):
            raise OptionError("SpanCorruption needs a seq_len of 3 or more, and under 2^24 tokens of text in a row.")
        return lengths[fitting - 1]


class _SpanRule(NamedTuple):
    noise: np.ndarray
    spans: np.ndarray
    """`noise` (tokens cut out) and `spans` are both indexed by the length of the text."""
    sentinels: np.ndarray


class _CorruptedRows(NamedTuple):
    inputs: np.ndarray
    token_mask: np.ndarray
    labels: np.ndarray


class _SpanLabeller(Labeller):
    def __init__(self, options: SpanCorruption, tokenizer: Tokenizer, shape: RowShape) -> None:
        noise, spans = options.counts(np.arange(options.most_text(shape.seq_len) + 1))
        sentinels = tokenizer.sentinel_ids
        if not sentinels:
            raise OptionError(
                f"SpanCorruption needs the sentinels <extra_id_0>, <extra_id_1>…, and the tokenizer {tokenizer.name!r} "
                "has none. Build with a tokenizer such as google-t5/t5-small's, or add them to yours."
            )
        if spans[-1] > len(sentinels):
            raise OptionError(
                f"at seq_len={shape.seq_len} a row has {spans[-1]} spans, and the tokenizer only {len(sentinels)} "
                "sentinels. Lower seq_len or rate, or raise mean_span."
            )
        width = int(noise[-1] + spans[-1] + 1)
        self.shape = replace(shape, max_predictions=width, target_len=width, causal=False)
        self._rule = _SpanRule(noise, spans, np.array(sentinels))

    def label(self, examples: Examples, framing: Framing | None, keys: np.ndarray, positions: np.ndarray) -> bool:
        assert framing is not None, "records are refused"
        widths = self.shape.seq_len, self.shape.seq_len, self.shape.target_len
        out = _CorruptedRows(*(aligned_empty((len(keys), width), np.int64) for width in widths))
        scratch = np.zeros((3, len(self._rule.noise)), np.int32)
        if not _corrupt_rows(framing, keys, self._rule, scratch, out):
            return False
        examples.inputs, examples.token_mask, examples.labels = out
        examples.word_starts = None
        return True


@inline
def _divide(total: int, parts: int, key: int, is_cut: np.ndarray, ends: np.ndarray) -> None:
    """Divide `total` into `parts` positive lengths, uniformly at random, and write where each ends to `ends`.

    `is_cut` is work space, all 0 before and after.
    """
    for highest in range(total - parts + 1, total):  # Floyd's way to choose `parts - 1` of the places between tokens
        place = 1 + below(draw(key, highest), highest)
        is_cut[highest if is_cut[place] else place] = 1
    count = uint64(0)
    for place in range(1, total):
        ends[count] = place
        count += uint64(is_cut[uint64(place)])
    ends[count] = total
    for part in range(parts):
        is_cut[ends[part]] = 0


@kernel
def _corrupt_rows(
    framing: Framing, keys: np.ndarray, rule: _SpanRule, scratch: np.ndarray, out: _CorruptedRows
) -> bool:
    is_cut, kept_ends, noise_ends = scratch[0], scratch[1], scratch[2]
    for row in range(len(keys)):
        if not frame_row(framing, row):
            return False
        tokens, inputs, labels = framing.out.inputs[row], out.inputs[row], out.labels[row]
        text, shown, hidden = framing.out.bounds[row, 1] - 1, 0, 0
        if text > 0:  # else it is filler
            noise, spans = rule.noise[text], rule.spans[text]
            _divide(text - noise, spans, draw(keys[row], 0), is_cut, kept_ends)
            _divide(noise, spans, draw(keys[row], 1), is_cut, noise_ends)
            start = noise_before = 0
            for span in range(spans):
                middle, end = kept_ends[span] + noise_before, kept_ends[span] + noise_ends[span]
                shown = append(inputs, shown, tokens[start:middle])
                inputs[shown] = labels[hidden] = rule.sentinels[span]
                shown, hidden = shown + 1, append(labels, hidden + 1, tokens[middle:end])
                start, noise_before = end, noise_ends[span]
            inputs[shown] = labels[hidden] = tokens[text]
            shown, hidden = shown + 1, hidden + 1
        framing.out.bounds[row, 1] = framing.out.second_starts[row, 0] = shown
        fill(inputs[shown:], framing.pad_id)
        fill(labels[hidden:], IGNORE)
        fill(out.token_mask[row, :shown], 1)
        fill(out.token_mask[row, shown:], 0)
    return True
