"""Settling a loader's options. Those given come first, then those of a loaded state, and then the defaults."""

from collections.abc import Sequence
from dataclasses import asdict, dataclass, field, replace

from maskloom.corpus.corpus import Corpus
from maskloom.objectives import MLM
from maskloom.recipe import Options, Recipe
from maskloom.rows.cutter import fitted_rows
from maskloom.rows.row_kinds import Pairs
from maskloom.stream.mix import Data, Mix, corpora_of

_OF_A_STAGE = ("seq_len", "rows", "objective")


@dataclass(frozen=True, kw_only=True)
class Choices:
    """What a saved state says of the options that decide its rows. By default, nothing."""

    order: Options = field(default_factory=dict)
    """`seed`, `shuffle` and `shuffle_window`."""
    cuts: Sequence[Options] = ()
    """The `seq_len` and `rows` of a plain loader, or of each stage that has begun."""
    later_rows: Options = field(default_factory=dict)
    """For the rows of the other stages: the values of the options that they leave open."""
    by: str | None = None
    """What a Mix's weights are shares of."""


def settled(data: Data, given: Options, saved: Choices, defaults: Options) -> tuple[Data, Recipe]:
    """The data and the recipe, with no choice left open that decides a row."""
    options = {**defaults, **saved.order, **given}
    if "epoch" in options:  # validation must see every row
        options.setdefault("last", "pad")
    recipe = Recipe(**options)
    if isinstance(data, Mix):
        data = data.by_default(saved.by)
        if recipe.stages is None:
            recipe = replace(recipe, last="wrap")
    corpora = list(corpora_of(data).values())
    if not corpora:  # records keep the length, rows and targets that they store
        return data, recipe
    sequence_tokens = min(map(_mean_length, corpora))

    def cut(number: int, own: Options) -> Options:
        begun = saved.cuts[number] if number < len(saved.cuts) else {}
        chosen = {**defaults, **begun, **given, **own}
        plain = Recipe(**{name: chosen[name] for name in _OF_A_STAGE if name in chosen})
        objective, tokenizer = plain.objective or MLM(), corpora[0].tokenizer
        seq_len, rows = plain.seq_len or 512, plain.rows or objective.default_rows
        known = asdict(begun["rows"]) if type(begun.get("rows")) is type(rows) else saved.later_rows
        rows = replace(rows, **{name: value for name, value in known.items() if getattr(rows, name) is None})
        if rows.ends is None:
            rows = replace(rows, ends="sequence" if isinstance(rows, Pairs) else objective.ends(tokenizer))
        rows = fitted_rows(rows, tokenizer, seq_len, sequence_tokens)
        return {"seq_len": seq_len, "rows": rows, "objective": objective}

    if recipe.stages is None:
        return data, replace(recipe, **cut(0, {}))
    stages = []
    for number, stage in enumerate(recipe.stages):
        own = {name: getattr(stage, name) for name in _OF_A_STAGE if getattr(stage, name) is not None}
        stages.append(replace(stage, **cut(number, own)))
    return data, replace(recipe, stages=tuple(stages))


def _mean_length(corpus: Corpus) -> float:
    """Of its documents. A side of a split is taken for the whole, which spares a pass over it."""
    whole = corpus.stored if corpus.selected is None else corpus
    return max(1, whole.num_tokens) / max(1, len(whole))
