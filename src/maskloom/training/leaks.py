"""Held-out documents that mostly occur in the training text. Scoring them would flatter the model."""

from collections.abc import Iterable, Iterator, Mapping
from itertools import pairwise

import numpy as np

from maskloom.corpus import Corpus
from maskloom.errors import log
from maskloom.loader import Loader
from maskloom.scanning.token_runs import index_runs, joined, prefixes_of, run_sizes
from maskloom.storage.files import checksum
from maskloom.stream.mix import corpora_of
from maskloom.tokenizer import Tokenizer
from maskloom.training.run_state import Leaks

MOST_CHECKED = 10**9
"""Tokens of training text."""
_AT_ONCE = 1 << 17


def find_leaks(sets: Mapping[str, Corpus], training: Loader, end: int, known: Mapping[str, Leaks]) -> dict[str, Leaks]:
    """For a run that ends at the position `end`. What is `known` of the same text is not found again."""
    corpora = list(corpora_of(training.data).values())
    trained = sorted(corpus.digest for corpus in corpora)
    digests = {name: checksum(ascii((corpus.digest, trained)).encode()) for name, corpus in sets.items()}
    leaks = {name: known[name] for name in sets if name in known and known[name].digest == digests[name]}
    new = {name: corpus for name, corpus in sets.items() if name not in leaks}
    if not (new and corpora):
        return leaks
    is_remote = any(corpus.stored.is_remote for corpus in corpora)
    is_whole = not is_remote and sum(corpus.num_tokens for corpus in corpora) <= MOST_CHECKED
    documents = [ids for own in new.values() for ids in own.stored.each(own.__getitem__, range(len(own)))]
    tokenizer = max((corpus.tokenizer for corpus in (*corpora, *new.values())), key=lambda each: each.vocab_size)
    shares, checked = _shares_in(documents, _all_text(corpora) if is_whole else _rows(training, end), tokenizer)
    if not is_whole and training.rank == 0:
        reason = "is at a URL" if is_remote else f"has over {MOST_CHECKED:,} tokens"
        message = "the training text %s, so held-out text was checked only against the first %s tokens of this run"
        log.warning(message, reason, f"{checked:,}")
    edges = np.cumsum([0, *map(len, new.values())])
    for name, (first, last) in zip(new, pairwise(edges), strict=True):
        found = np.flatnonzero(shares[first:last] > 0.5).tolist()
        leaks[name] = Leaks(digest=digests[name], documents=found, among=int(last - first), is_whole=is_whole)
    return leaks


def _shares_in(documents: list[np.ndarray], text: Iterable[np.ndarray], tokenizer: Tokenizer) -> tuple[np.ndarray, int]:
    """The share of each document's tokens that lie in runs of `text`, and how many tokens that has.

    The text's parts are read as one, and spaces don't count. So it does not matter where either was cut or wrapped.
    """
    # The model sees the same unknown token in both, whatever it stands for. So here it matches itself.
    run = run_sizes(tokenizer, documents[:: 1 + len(documents) // 128])
    unknown, run = run.unknown, run._replace(unknown=-1)
    firsts = {b"": -1}
    plain = np.array([firsts.setdefault(piece.strip(), id) for id, piece in enumerate(tokenizer.spellings)], np.int32)
    if unknown >= 0:
        plain[unknown] = unknown

    def unspaced(ids: np.ndarray) -> np.ndarray:
        ids = plain.take(ids, mode="clip")
        return ids[ids >= 0]

    tokens, starts = joined(map(unspaced, documents))
    index, runs = index_runs(tokens, starts, np.diff(starts) >= run.short, run)
    is_seen, count, tail = np.zeros(len(index.keys), bool), 0, tokens[:0]
    for ids in map(unspaced, text):
        count, ids = count + len(ids), np.append(tail, ids)
        is_seen[index.find(prefixes_of(ids, run.unknown, 0)).keys] = True
        tail = ids[-run.long :]
    return runs.take(is_seen[runs.keys]).shares(starts), count


def _all_text(corpora: list[Corpus]) -> Iterator[np.ndarray]:
    """In the order in which it is stored, and once, however many parts of a Mix have it."""
    for stored in {corpus.stored.digest: corpus.stored for corpus in corpora}.values():
        is_used = np.zeros(len(stored), bool)
        for corpus in (corpus for corpus in corpora if corpus.stored.digest == stored.digest):
            is_used[corpus.members.at(np.arange(len(corpus)))] = True
        for number, first, end in stored.ranges():
            shard, own = stored.shards[number], is_used[stored.firsts[number] :][first:end]
            documents, sentences = shard.offsets(first, end)
            edges = sentences[documents - documents[0]][np.diff(own, prepend=False, append=False)]
            held: list[np.ndarray] = []
            size = 0
            for start, stop in edges.reshape(-1, 2).tolist():
                for place in range(start, stop, _AT_ONCE):
                    held.append(shard.read("tokens", place, min(stop, place + _AT_ONCE)))
                    size += len(held[-1])
                    if size >= _AT_ONCE:
                        yield np.concatenate(held)
                        held, size = [], 0
            if held:
                yield np.concatenate(held)


def _rows(loader: Loader, end: int) -> Iterator[np.ndarray]:
    """The run's first rows, within its first epoch."""
    run, left = loader.run, MOST_CHECKED
    for stage, (first, stop) in zip(run.stages, pairwise([*run.starts, run.num_rows or end]), strict=True):
        maker, seq_len = stage.row_maker, stage.shape.seq_len
        stop, step = min(stop, end, first + left // seq_len), max(1, 8 * _AT_ONCE // seq_len)
        for start in range(first, stop, step):
            tokens = maker.reader.read(maker.stream.select(np.arange(start, min(stop, start + step)))).inputs
            left -= tokens.size
            yield tokens.ravel()
