"""Samples of a corpus's text, to judge it by. They skip checksums, since no row is made of them.

A side of a split is sampled as if it were the whole corpus.
"""

from collections.abc import Callable, Iterator, Mapping
from functools import partial

import numpy as np

from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import Shard

_DOCUMENTS = 128
_NEIGHBOURS = 4
"""Documents sampled at one place, which share their pages and checksums."""
_PLACES = (np.arange(1024) * (5**0.5 - 1) / 2) % 1
"""Spread over [0, 1), however few of them are taken."""


def sample_documents(corpus: Corpus, wanted: int = _DOCUMENTS) -> list[np.ndarray]:
    """Documents from all over the corpus."""
    count = len(corpus.stored if corpus.selected is None else corpus.selected)
    places = np.linspace(0, count, wanted // _NEIGHBOURS, endpoint=False)
    sample = np.unique((places.astype(np.int64)[:, None] + np.arange(_NEIGHBOURS)) % max(1, count))[:count]
    documents = [(shard, number) for shard, _, numbers in _by_shard(corpus, sample) for number in numbers.tolist()]
    return [ids for ids in corpus.stored.each(_glance, documents) if len(ids)]


def _by_shard(corpus: Corpus, numbers: np.ndarray) -> Iterator[tuple[Shard, np.ndarray, np.ndarray]]:
    return corpus.stored.by_shard(numbers if corpus.selected is None else corpus.selected[numbers])


def _glance(place: tuple[Shard, int]) -> np.ndarray:
    shard, document = place
    return shard.glance(*shard.offsets(document, document + 1)[1][[0, -1]].tolist())


def part_samplers(parts: Mapping[str, Corpus]) -> Mapping[str, Callable[[], np.ndarray]]:
    """Functions that give some tokens of a part. Of many remote parts only some have one, to spare requests."""
    remote = [name for name, corpus in parts.items() if corpus.stored.is_remote]
    samplers = {name: partial(_sample, corpus) for name, corpus in parts.items() if not corpus.stored.is_remote}
    for name in remote[:: -(-len(remote) // _DOCUMENTS) or 1]:
        samplers[name] = partial(_first_tokens, parts[name], max(4, 32 // len(remote)))
    return samplers


def _first_tokens(corpus: Corpus, documents: int) -> np.ndarray:
    return np.concatenate([np.empty(0, np.int64), *(ids[:256] for ids in sample_documents(corpus, documents))])


def unknown_share(corpus: Corpus) -> float:
    """The build's count settles most cases. It is all that a remote corpus is judged by, to spare requests."""
    tokenizer, builds = corpus.tokenizer, corpus.manifest.get("builds", ())
    if not tokenizer.count_unknown(np.array([tokenizer.unk_id])):
        return 0
    unknown, total = (sum(build["account"][key] for build in builds) for key in ("unknown_tokens", "tokens"))
    if corpus.stored.is_remote or (total and (corpus.selected is None or not unknown)):
        return unknown / total if total and corpus.selected is None else 0
    tokens = _sample(corpus)
    return tokenizer.count_unknown(tokens) / max(1, len(tokens))


def _sample(corpus: Corpus) -> np.ndarray:
    """Some 1,000 tokens of a local corpus."""
    count = len(corpus.stored if corpus.selected is None else corpus.selected)
    numbers = np.arange(count) if count <= 64 else np.sort((_PLACES[:64] * count).astype(np.int64))
    by_shard = []
    for shard, _, documents in _by_shard(corpus, numbers):
        starts, ends = shard.sentences.take(shard.documents[[documents, documents + 1]], mode="clip")
        by_shard.append((shard.tokens, starts, np.clip(ends - starts, 0, shard.num_tokens)))
    total, found = sum(lengths.sum() for *_, lengths in by_shard), [np.empty(0, np.int64)]
    for tokens, starts, lengths in by_shard:
        if size := lengths.sum():
            places = (_PLACES[: len(_PLACES) * size // total] * size).astype(np.int64)
            owners = np.searchsorted(np.cumsum(lengths), places, "right")
            found.append(tokens.take(places + (starts + lengths - np.cumsum(lengths))[owners], mode="clip"))
    return np.concatenate(found)
