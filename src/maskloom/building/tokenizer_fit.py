"""Refusing input that the tokenizer does not fit."""

from collections.abc import Callable, Iterator, Sequence

import msgspec
import numpy as np

from maskloom.building.input_plan import InputPlan, TextBatch
from maskloom.errors import InputError
from maskloom.inputs.documents import Documents
from maskloom.inputs.ready_ids import MASKED_OUT
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.foreign_framing import foreign_framing

MOST_UNKNOWN, MOST_DROPPED = 0.5, 0.01
LARGE_INPUT = 1 << 28
_PLACES_SURVEYED, _BATCHES_SURVEYED = 16, 32


class Fit(msgspec.Struct):
    """Of one batch, in characters. Ready ids count as one each."""

    size: int = 0
    unknown: float = 0
    dropped: float = 0
    examples: str = ""
    """Some of the characters dropped."""
    file: str | None = None


def fit_of(
    batch: TextBatch, parsed: list[Documents], tokens: np.ndarray, tokenizer: Tokenizer, special_tokens: str
) -> Fit:
    """`tokens` are the whole batch's. Ids with another tokenizer's framing are refused here and now."""
    for chunk, found in zip(batch.chunks, parsed, strict=True):
        if found.tokens is not None and found.ends is not None:
            ids, ends = found.tokens, found.ends
            if ids.dtype.itemsize > 2 and ids.max(initial=0) == MASKED_OUT:
                ids, ends = ids[ids != MASKED_OUT], ends - np.searchsorted(np.flatnonzero(ids == MASKED_OUT), ends)
            problem = foreign_framing(ids, ends, tokenizer, flat=chunk.layout == "ids")
            if problem:
                raise InputError(f"{chunk.file or 'the input'}: {problem}")
    texts, file = [text for found in parsed for text in found.texts], batch.chunks[0].file
    if not texts:
        return Fit(len(tokens), tokenizer.count_unknown(tokens), file=file)
    size = sum(map(len, texts))
    unknown, dropped, examples = tokenizer.losses(texts, tokens, special_tokens=special_tokens)
    return Fit(size, unknown * size, dropped * size, examples, file)


def misfit(fits: Sequence[Fit], what: str = "the input") -> InputError | None:
    size = sum(fit.size for fit in fits)
    unknown, dropped = sum(fit.unknown for fit in fits), sum(fit.dropped for fit in fits)
    if unknown > MOST_UNKNOWN * size:
        worst = max(fits, key=lambda fit: fit.unknown)
        problem = f"{unknown / size:.0%} of {what} is unknown to the tokenizer"
    elif dropped > MOST_DROPPED * size:
        worst = max(fits, key=lambda fit: fit.dropped)
        problem = (
            f"the tokenizer drops {dropped / size:.1%} of the characters of {what}, such as "
            f"{', '.join(map(repr, worst.examples))}, with no unknown token in their place"
        )
    else:
        return None
    where = f" (see {worst.file})" if worst.file else ""
    return InputError(
        f"{problem}{where}, so that text would be lost. Give a --tokenizer that knows it, or learn one with "
        "--train-tokenizer bpe. If the text is not what you meant, check --encoding and --text-field, or leave it out."
    )


def survey(plan: InputPlan, measure: Callable[[TextBatch], Fit]) -> None:
    """Refuse large files before the work starts. This costs one batch if the first one fits."""
    if not plan.stamp or (plan.size or 0) <= LARGE_INPUT or not misfit([*map(measure, plan.groups[0].preview(1))]):
        return
    ends = np.cumsum([group.size for group in plan.groups])
    places = np.searchsorted(ends, (np.arange(_PLACES_SURVEYED) + 0.5) * ends[-1] / _PLACES_SURVEYED)
    fits: list[Fit] = []
    for number, share in zip(*np.unique(places, return_counts=True), strict=True):
        size = share * _BATCHES_SURVEYED // _PLACES_SURVEYED * plan.batch_bytes
        fits += map(measure, plan.groups[number].preview(size))
    if error := misfit(fits, "a sample of the input"):
        raise error


def surveyed(stream: Iterator[TextBatch], measure: Callable[[TextBatch], Fit]) -> Iterator[TextBatch]:
    """The same batches. A stream may be endless, so it is judged once it has proved to be large."""
    sample, size = [], 0
    for number, batch in enumerate(stream):
        yield batch
        if number % 32 == 0:
            sample.append(batch)
        size += batch.size
        if size > LARGE_INPUT:
            if error := misfit([*map(measure, sample)], "a sample of the input"):
                raise error
            break
    del sample
    yield from stream
