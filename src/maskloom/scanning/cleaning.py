"""What a scanned corpus is better without: the conditions, what each drops, and a summary in words."""

import shlex
from collections.abc import Iterator
from typing import Any

import numpy as np

from maskloom.building.account import counted
from maskloom.corpus import Corpus
from maskloom.inputs.reading import place

CLUSTER, COPY, OVERLAP, TOKENS_PER_CHAR = "scan.cluster", "scan.copy", "scan.overlap.", "scan.tokens_per_char"
_LIMITS = {COPY: False, "scan.repetition": {"max": 0.3}, "scan.unknown": {"max": 0.2}}
_CLUSTERS_SHOWN, _MEMBERS_SHOWN = 5, 3


def conditions_for(corpus: Corpus) -> dict[str, Any]:
    """For `where`. `scan.tokens_per_char` has none, since good text in another script scores as high as noise."""
    return _LIMITS | {name: {"max": 0} for name in corpus.added.names if name.startswith(OVERLAP)}


def failing(corpus: Corpus, conditions: dict[str, Any]) -> dict[str, np.ndarray]:
    """For each condition, bool: the documents that fail it. A view keeps its own first document of each cluster."""
    found = {name: ~corpus.read_column(name).matches(name, condition) for name, condition in conditions.items()}
    if corpus.digest != corpus.stored.digest:
        found[COPY][np.unique(corpus.column(CLUSTER), return_index=True)[1]] = False
    return found


def drop_lines(corpus: Corpus, failed: dict[str, np.ndarray]) -> list[tuple[str, str]]:
    """How many documents and tokens fail each condition, and any."""
    lengths = corpus.read_column("tokens").values
    failed = {**failed, "in all": np.logical_or.reduce(list(failed.values()))}
    return [(name, _amount(lengths, chosen)) for name, chosen in failed.items()]


def _amount(lengths: np.ndarray, chosen: np.ndarray) -> str:
    documents, tokens = int(chosen.sum()), int(lengths[chosen].sum())
    share = tokens / lengths.sum()
    return f"{counted(documents, 'document')} ({chosen.mean():.2%}), {counted(tokens, 'token')} ({share:.2%})"


def scan_summary(corpus: Corpus) -> Iterator[str]:
    """Of a whole corpus that has been scanned."""
    notes, conditions = corpus.manifest["scanned"], conditions_for(corpus)
    yield f"{counted(len(corpus), 'document')}, {counted(corpus.num_tokens, 'token')}"
    yield f"copies have a similarity of {notes[COPY]['similarity']:g} or more, over runs of {notes[COPY]['run']} tokens"
    yield "\nthe `where` below drops:"
    limits = {name: f"{name} over {limit['max']:g}" for name, limit in conditions.items() if name != COPY}
    for name, amount in drop_lines(corpus, failing(corpus, conditions)):
        yield f"  {limits.get(name, name):<32} {amount}"
    fit = corpus.column(TOKENS_PER_CHAR)
    limit = round(2 * float(np.median(fit)), 2)
    yield "it keeps these, which may be noise, or good text in another script:"
    yield f"  {f'{TOKENS_PER_CHAR} over {limit:g}':<32} {_amount(corpus.stored.lengths, fit > limit)}"
    yield from _largest_clusters(corpus)
    for name in (name for name in conditions if name.startswith(OVERLAP)):
        own = notes[name]
        short = f"{own['too_short']:,} too short to look for (under {own['shortest']} tokens)"
        if own["unknown"]:
            short += f", {own['unknown']:,} that can't be found since the tokenizer knows too little of them"
        skipped = f", and {counted(own['skipped'], 'bad record')} skipped" if own["skipped"] else ""
        yield f"\n{name.removeprefix(OVERLAP)}: {counted(own['items'], 'item')}, {short}{skipped}"
        for item in own["most_found"]:
            yield f"  in {counted(item['documents'], 'document')}: {item['place']} {item['starts']!r}"
    overrides = [f"data.where.{COPY}=false", *(f"data.where.{name}.max={conditions[name]['max']}" for name in limits)]
    yield "\nto train on the rest, give `maskloom train` the option --clean, or select it yourself:"
    yield f"  corpus.where({conditions!r})".replace("'", '"')
    yield f"  {' '.join(overrides)}"


def _largest_clusters(corpus: Corpus) -> Iterator[str]:
    clusters = corpus.column(CLUSTER).astype(np.int64)
    sizes = np.bincount(clusters)
    shared = np.flatnonzero(sizes > 1)
    largest = shared[np.argsort(-sizes[shared], kind="stable")[:_CLUSTERS_SHOWN]].tolist()
    if largest:
        command = f"maskloom show {shlex.quote(str(corpus.location))} --cluster {largest[0]}"
        yield f"\nthe largest of {counted(len(shared), 'cluster')} (to see one: {command}):"
    for first in largest:
        members = np.flatnonzero(clusters == first)[:_MEMBERS_SHOWN].tolist()
        more = ", …" if sizes[first] > len(members) else ""
        yield f"  cluster {first}, {sizes[first]:,} documents: {corpus.tokenizer.decode(corpus[first][:12])[:60]!r}"
        yield f"    {', '.join(_place_of(corpus, member) for member in members)}{more}"


def _place_of(corpus: Corpus, document: int) -> str:
    origin = corpus.origin(document)
    return place(origin.file, origin.line) if origin.line else f"document {document}"


def cluster_lines(corpus: Corpus, document: int, count: int) -> Iterator[str]:
    """The first `count` documents of this one's cluster. Each copy is shown from near where it first differs."""
    clusters = corpus.column(CLUSTER)
    members = np.flatnonzero(clusters == clusters[document]).tolist()
    yield f"cluster {clusters[document]:.0f}: {counted(len(members), 'document')}"
    original = corpus[members[0]]
    for member in members[:count]:
        ids = corpus[member]
        same = min(len(ids), len(original))
        same = int(np.append(ids[:same] != original[:same], True).argmax())
        start, note = max(0, same - 16), f", differs from token {same:,} on"
        if same == len(ids) == len(original):
            start, note = 0, "" if member == members[0] else ", equal"
        yield f"\ndocument {member}, {_place_of(corpus, member)}, {counted(len(ids), 'token')}{note}"
        yield (
            ("…" if start else "")
            + corpus.tokenizer.decode(ids[start : start + 96])
            + ("…" if len(ids) > start + 96 else "")
        )
    if len(members) > count:
        yield f"\nand {len(members) - count:,} more; --count shows them"
