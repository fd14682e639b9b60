"""The text that a run is scored on: what it holds out of its data, and the sets that the user names."""

import warnings
from collections.abc import Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import fields, replace

import numpy as np

from maskloom.batch import Examples
from maskloom.corpus import Corpus
from maskloom.errors import DataWarning, OptionError, log
from maskloom.formats.records import Records
from maskloom.loader import Loader
from maskloom.models.kinds import Model
from maskloom.objectives import Objective
from maskloom.storage.files import checksum
from maskloom.stream.mix import Data, Mix, corpora_of, untrained
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary
from maskloom.training.data import rows_of
from maskloom.training.leaks import find_leaks
from maskloom.training.run_state import Leaks

MOST_TOKENS, SHARE_OF_DATA = 200_000, 0.02
"""By default, this many tokens or this share of the data is held out, whichever is less."""
LEAST_TOKENS, SHARE_OF_RUN = 10_000, 0.012
"""By default, an evaluation scores this share of the run's tokens, or this many if that is more.

A token costs about a third as much to score as to train on, so eleven evaluations take under 5% of a long run.
"""


def tokens_to_split(data: Data, held_out_tokens: int | None) -> int:
    """How many tokens to hold out of each part. Records give none, since each row's text is in several others."""
    corpora = corpora_of(data).values()
    if held_out_tokens == 0 or not corpora:
        return 0
    total = held_out_tokens or min(MOST_TOKENS, int(SHARE_OF_DATA * sum(each.num_tokens for each in corpora)))
    return max(1, total // len(corpora))


def tokens_to_score(run_tokens: float, sets: int) -> int:
    return int(min(MOST_TOKENS, max(LEAST_TOKENS, SHARE_OF_RUN * run_tokens / max(1, sets))))


def split(data: Data, tokens: int) -> tuple[Data, dict[str, Corpus]]:
    """The data to train on, and what is held out of each part."""
    if tokens and isinstance(data, Mix):
        return data.split(tokens=tokens)
    if tokens and isinstance(data, Corpus) and len(data) > 1:
        rest, held_out = data.split(tokens=tokens)
        return rest, {"": held_out}
    return data, {}


class HeldOut:
    """Loaders of the scored text. They follow the first stage's recipe, so that all of a run's losses compare."""

    def __init__(
        self,
        training: Loader,
        model: Model,
        parts: Mapping[str, Corpus],
        named: Mapping[str, Corpus | Records],
        objective: Objective | None,
        end: int,
        known_leaks: Mapping[str, Leaks],
    ) -> None:
        """`objective` takes the place of the first stage's. The run ends at the position `end`."""
        named = {name: _checked(name, data, training) for name, data in named.items()}
        texts = {name: data for name, data in {**parts, **named}.items() if isinstance(data, Corpus)}
        self.leaks = find_leaks(texts, training, end, known_leaks)
        for name, found in self.leaks.items():
            if len(found.documents) == found.among:
                if name in named:
                    raise _all_trained_on(name)
                del texts[name]
            elif found.documents:
                texts[name] = texts[name].select(np.delete(np.arange(found.among), found.documents))
        stage = training.run.stages[0]
        first = replace(stage.recipe, seq_len=stage.shape.seq_len, batch_size=stage.first_batch_size)
        first = replace(first, last="pad", stages=None, objective=objective or first.objective)
        options = {field.name: getattr(first, field.name) for field in fields(first)}
        self.loaders: dict[str, Loader] = {}
        with warnings.catch_warnings():
            warnings.simplefilter("ignore", DataWarning)  # the training loader has given them
            for name in filter(texts.__contains__, parts):
                with suppress(OptionError):  # too little text for these rows
                    self.loaders[name] = Loader(texts[name], **options)
            own = list(self.loaders)
            for name, data in named.items():
                as_stored = {"seq_len": None, "rows": None} if isinstance(data, Records) else {}
                self.loaders[name] = Loader(texts.get(name, data), **{**options, **as_stored, "model": model})
        lengths = [(self.loaders[name].num_rows or 0) * stage.shape.seq_len for name in own]
        self.longest_part = max(lengths, default=0)
        """The tokens, with padding, of the part that holds out most."""
        self.overall = own if corpora_of(training.data) else list(named)
        """The sets whose mean is the run's held-out loss. For records, these are the named ones."""
        digests = [(name, getattr(loader.data, "digest", None)) for name, loader in self.loaders.items()]
        self.digest = checksum(ascii(digests).encode())

    def batches(self, name: str, tokens: int | None) -> Iterator[Examples]:
        """A set's first rows, for about so many tokens: this rank's share, and the same every time."""
        loader = self.loaders[name]
        rows = loader.num_rows or 0
        if tokens is not None:
            rows = min(rows, -(-tokens // loader.seq_len))
        schedule = loader.schedule(0)
        steps = range(-(-rows // schedule.ranges[0].stride))
        with closing(rows_of(loader, schedule, steps)) as batches:
            yield from (batch.rows[positions < rows] for positions, batch in batches if positions[0] < rows)


def _checked(name: str, data: Corpus | Records, training: Loader) -> Corpus | Records:
    """A named set, without the documents that the run trains on."""
    if isinstance(training.data, Mix) and name in training.data.parts:
        raise OptionError(f"{name!r} names both eval_data and a part of the Mix. Give the eval_data another name.")
    if data.tokenizer and training.tokenizer and not _agree(data.tokenizer, training.tokenizer):
        raise OptionError(f"eval_data {name!r} has another tokenizer than the run. Give the text itself.")
    if isinstance(data, Records):
        return data
    kept = untrained({name: data}, corpora_of(training.data).values()).get(name)
    if kept is None:
        raise _all_trained_on(name)
    if len(kept) < len(data):
        log.info("%s: %s of its documents are trained on, and so are not scored", name, f"{len(data) - len(kept):,}")
    return kept


def _all_trained_on(name: str) -> OptionError:
    return OptionError(f"the run trains on every document of eval_data {name!r}. Give text that it does not.")


def _agree(first: Tokenizer, second: Tokenizer) -> bool:
    return same_vocabulary(first, second, may_add=True) or same_vocabulary(second, first, may_add=True)
