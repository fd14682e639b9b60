"""A Mix: several corpora, or sets of records, in fixed shares."""

import copy
from collections.abc import Callable, Iterable, Mapping

import numpy as np

from maskloom.corpus.corpus import Corpus, checked_split
from maskloom.corpus.splitting import fraction_for, sides_taken
from maskloom.errors import OptionError, check_choice, check_number
from maskloom.formats.records import Records

MAX_PARTS = 1 << 16
_PARTS_SHOWN = 8


class Mix:
    """Several corpora, or sets of records, read in fixed shares: `Mix({"wiki": (a, 0.7), "code": (b, 0.3)})`.

    A Mix never ends: each part starts its next epoch when it runs out. The weights of corpora are shares of their
    text, or with `by="rows"` of the rows. Records mix by rows. A saved state holds each part's position by name, so on
    resuming you may change the weights, and add or remove parts.
    """

    def __init__(self, parts: Mapping[str, tuple[Corpus | Records, float]], *, by: str | None = None) -> None:
        if by is not None:
            check_choice("by", by, ("rows", "tokens"))
        self._given_by = by
        example = 'as in ml.Mix({"wiki": (a, 0.7), "code": (b, 0.3)})'
        if not isinstance(parts, Mapping) or not parts:
            raise OptionError(f"Mix takes a mapping of names to data and a weight, {example}.")
        for name, part in parts.items():
            is_pair = isinstance(part, tuple | list) and len(part) == 2
            if not (isinstance(name, str) and name and is_pair and isinstance(part[0], Corpus | Records)):
                raise OptionError(f"the Mix part {name!r} must be a name with opened data and a weight, {example}.")
        self.parts = {
            name: (parts[name][0], check_number(f"{name}'s weight", parts[name][1], 0)) for name in sorted(parts)
        }
        if not any(weights_of(self)):
            raise OptionError("every weight of this Mix is 0. Give one part a weight above 0.")
        self.of_documents = all(isinstance(data, Corpus) for data, _ in self.parts.values())
        if not self.of_documents and any(isinstance(data, Corpus) for data, _ in self.parts.values()):
            raise OptionError("a Mix takes corpora or records, not both. Export the corpora as records first.")
        tokenizers = {data.tokenizer.digest: name for name, (data, _) in self.parts.items() if data.tokenizer}
        if len(tokenizers) > 1:
            names = " and ".join(map(repr, tokenizers.values()))
            raise OptionError(f"the Mix parts {names} have different tokenizers. Build them with the same one.")
        if by == "tokens" and not self.of_documents:
            raise OptionError('by="tokens" needs corpora, since records are not counted. Mix records by="rows".')
        self.by = by or ("tokens" if self.of_documents else "rows")

    def by_default(self, by: str | None) -> "Mix":
        """This Mix weighed by `by`, unless it was given a measure of its own."""
        if self._given_by or by is None or by == self.by or not self.of_documents:
            return self
        other = copy.copy(self)
        other.by = by
        return other

    @classmethod
    def from_column(cls, corpus: Corpus, column: str, *, exponent: float = 1.0) -> "Mix":
        """A Mix with a part for each value of a column. A part's share of tokens is proportional to size ** `exponent`.

        Size is in tokens. 1 keeps the natural shares and 0 makes them equal. Documents with no value form part "none".
        """
        if not isinstance(corpus, Corpus):
            raise OptionError(f"from_column takes a corpus, not a {type(corpus).__name__}.")
        values, indices = corpus.read_column(column).distinct()
        names, numbers = np.unique(np.array(list(map(_part_name, values)), object), return_inverse=True)
        part_of = numbers[indices]
        counts = np.bincount(part_of)
        if np.count_nonzero(counts) > MAX_PARTS:
            raise OptionError(
                f"{column!r} has {np.count_nonzero(counts):,} values, and a Mix from a column takes {MAX_PARTS:,}. "
                "Make its parts with corpus.where and ranges of values."
            )
        members = np.split(np.argsort(part_of, kind="stable"), np.cumsum(counts)[:-1])
        views = {name: corpus.select(own) for name, own in zip(names, members, strict=False) if len(own)}
        weights = by_exponent(views, exponent)
        return cls({name: (view, weights[name]) for name, view in views.items()}, by="tokens")

    def split(
        self, fraction: float | None = None, seed: int = 0, *, tokens: int | str | None = None
    ) -> tuple["Mix", dict[str, Corpus]]:
        """Split each part as `Corpus.split` does. Returns a Mix of what remains, and the held-out corpora by name.

        `tokens` is for each part. A part loses at most a tenth of its tokens, so one that is too small stays whole.
        Where parts overlap, a held-out corpus loses the documents that another part keeps.
        """
        fraction, seed, tokens = checked_split(fraction, seed, tokens)
        if not self.of_documents:
            raise OptionError("a Mix of records can't be split. Hold out some of their files.")
        rest, held_out = copy.copy(self), {}
        rest.parts = dict(self.parts)
        for name, corpus in self.corpora.items():
            tenth = corpus.num_tokens // 10
            own = min(fraction or 1, fraction_for(corpus.draws(seed), min(tokens or tenth, tenth) or 1, tenth))
            if own and len(sides_taken(corpus.draws(seed), own)) == 2:
                kept, held_out[name] = corpus.split(own, seed)
                rest.parts[name] = kept, self.parts[name][1]
        return rest, untrained(held_out, rest.corpora.values())

    @property
    def corpora(self) -> dict[str, Corpus]:
        return corpora_of(self)

    @property
    def shares(self) -> dict[str, float]:
        """Each part's share of the rows or of the tokens, as `by` says. They add up to 1."""
        total = sum(weights_of(self))
        return {name: weight / total for name, (_, weight) in self.parts.items()}

    def __repr__(self) -> str:
        shares = list(self.shares.items())
        if len(shares) > 2 * _PARTS_SHOWN:
            shares = sorted(shares, key=lambda part: -part[1])[:_PARTS_SHOWN]
        listed = [f"{name} {share:.1%}" for name, share in shares]
        if len(shares) < len(self.parts):
            listed.append(f"and {len(self.parts) - len(shares):,} more")
        if self.by == "tokens":
            listed.append("by tokens")
        return f"Mix({', '.join(listed)})"


Data = Corpus | Records | Mix


def parts_of(data: Data) -> dict[str, Corpus | Records]:
    """Data that is not a Mix has one part, named ""."""
    return {name: part for name, (part, _) in data.parts.items()} if isinstance(data, Mix) else {"": data}


def weights_of(data: Data) -> list[float]:
    return [weight for _, weight in data.parts.values()] if isinstance(data, Mix) else [1.0]


def corpora_of(data: Data) -> dict[str, Corpus]:
    return {name: part for name, part in parts_of(data).items() if isinstance(part, Corpus)}


def with_corpora(data: Data, change: Callable[[Corpus], Corpus]) -> Data:
    """The data, with what `change` makes of each corpus in it."""
    if not isinstance(data, Mix):
        return change(data) if isinstance(data, Corpus) else data
    other = copy.copy(data)
    other.parts = {name: (change(corpus), data.parts[name][1]) for name, corpus in data.corpora.items()} or data.parts
    return other


def untrained(held_out: Mapping[str, Corpus], training: Iterable[Corpus]) -> dict[str, Corpus]:
    """Each held-out corpus without the documents that have a copy in `training`. One that has none left is left out."""
    own = {name: np.concatenate(list(corpus.hashes())) for name, corpus in held_out.items()}
    held = np.unique(np.concatenate([np.empty(0, np.uint64), *own.values()]))
    is_trained = np.zeros(len(held), bool)
    for corpus in training if len(held) else ():
        for hashes in corpus.hashes():
            places = np.searchsorted(held, hashes).clip(max=len(held) - 1)
            is_trained[places[held[places] == hashes]] = True
    kept = {name: ~is_trained[np.searchsorted(held, hashes)] for name, hashes in own.items()}
    return {
        name: corpus if kept[name].all() else corpus.select(kept[name])
        for name, corpus in held_out.items()
        if kept[name].any()
    }


def by_exponent(corpora: Mapping[str, Corpus], exponent: float) -> dict[str, float]:
    """Shares proportional to each corpus's token count to the power `exponent`."""
    exponent, most = check_number("exponent", exponent, 0, 16), max(1, *(each.num_tokens for each in corpora.values()))
    weights = {name: (each.num_tokens / most) ** exponent if each.num_tokens else 0.0 for name, each in corpora.items()}
    total = sum(weights.values()) or 1
    return {name: weight / total for name, weight in weights.items()}


def _part_name(value: object) -> str:
    if value is None or value == "":
        return "none"
    return str(value).lower() if isinstance(value, bool) else str(value)
