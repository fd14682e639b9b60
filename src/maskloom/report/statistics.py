"""Statistics of data and a recipe, as plain values. They come from a sample, so they take seconds on any corpus."""

from collections.abc import Callable
from dataclasses import asdict, fields, replace
from itertools import combinations, pairwise
from typing import Any

import numpy as np

from maskloom.batch import IGNORE, Examples
from maskloom.corpus.columns import Column
from maskloom.corpus.corpus import Corpus
from maskloom.corpus.shard import bad_token
from maskloom.kernels import ORDINARY
from maskloom.kernels.randomness import draws
from maskloom.loader import Loader
from maskloom.objectives import MLM, Ramp
from maskloom.objectives.objective import word_ids
from maskloom.report.run_summary import parts_of_run, stages_of
from maskloom.rows import Chunks, Pairs, Rows, Sentences
from maskloom.rows.cutting import SEPARATOR
from maskloom.rows.packing import pack
from maskloom.scanning.cleaning import CLUSTER, COPY, conditions_for, drop_lines, failing
from maskloom.stream.choices import Options
from maskloom.stream.mix import Data, Mix, corpora_of
from maskloom.stream.readers import Selection
from maskloom.stream.row_maker import RowMaker
from maskloom.tokenizer import Tokenizer

SAMPLE_TOKENS = 1 << 21
SAMPLE_BLOCKS = 32
SAMPLE_HASHES = 1 << 22
FREQUENCY_EDGES = (1, 2, 5, 20, 100, 1000, 10_000)

MUCH_PADDING = 0.05
LOW_RATE = 0.9
"""A mask rate is reported as low when it is under this share of the rate asked for."""
MANY_WITHOUT_TARGETS = 0.01

_UNCAPPED: Options = {"max_predictions": None}
_UNWEIGHTED: Options = {"word_weights": None, "power": 1, "all_occurrences": False}

Statistics = dict[str, Any]


def measure(loader: Loader) -> Statistics:
    """The rows sampled are the first of the stream, or of the next batch's stage. Shuffled, they are a fair sample."""
    selection = loader.row_maker.stream.select(loader.row_maker.first_positions(SAMPLE_TOKENS))
    examples, count = loader.row_maker.make(selection), len(selection.positions)
    tokens, tokenizer = examples.tokens.astype(np.int32, copy=False), loader.tokenizer
    real = np.arange(loader.seq_len) < examples.lengths[:, None]
    highest = int(tokens[real].view(np.uint32).max(initial=0))
    if tokenizer is not None and highest >= tokenizer.vocab_size:
        raise bad_token(repr(loader.data), highest, tokenizer.vocab_size)
    ordinary = real if tokenizer is None else real & (tokenizer.token_flags.take(tokens, mode="clip") & ORDINARY != 0)
    unknown = None if tokenizer is None else _share(real & (tokens == tokenizer.unk_id), real)
    pair_labels = examples.pair_labels[examples.pair_labels != IGNORE]
    return {
        "data": _data(loader) | _measured_shares(loader, selection, examples),
        "columns": _columns(loader.data),
        "unclean": _scanned(loader.data),
        "stage": loader.stage,
        "stages": stages_of(loader),
        "parts": parts_of_run(loader),
        "recipe": {
            "seq_len": loader.seq_len,
            "rows": as_written(loader.rows),
            "objective": as_written(loader.objective),
        },
        "epoch": _epoch(loader),
        "sample": {"rows": count, "unknown_share": unknown, **_rows(examples, loader.rows)},
        "targets": None if loader.shape.causal or loader.shape.target_len else _targets(loader, examples, ordinary),
        "spans": _spans(examples, tokenizer) if tokenizer and loader.shape.target_len else None,
        "pairs": {"count": len(pair_labels), "label_1_share": float(pair_labels.mean())} if len(pair_labels) else None,
    }


def as_written(option: Any) -> str:
    """The option as Python source, such as `MLM(rate=0.3)`. Fields at their defaults are left out."""
    if option is None:
        return "as stored"
    changed = [field for field in fields(option) if getattr(option, field.name) != field.default]
    if isinstance(option, Rows):  # a loader fills these in, and they are of note only where they have an effect
        idle = {"max_per_row": not option.pack, "ends": option.ends == "sequence"}
        changed = [field for field in changed if not idle.get(field.name)]
    values = (f"{field.name}={repr(getattr(option, field.name)) if field.repr else '…'}" for field in changed)
    return f"{type(option).__name__}({', '.join(values)})"


def _share(part: np.ndarray, whole: np.ndarray) -> float:
    return float(part.sum(dtype=np.float64)) / max(int(whole.sum()), 1)


def _lengths(lengths: np.ndarray, edges: np.ndarray) -> Statistics:
    """The histogram's bins are `[from, to]`, both included."""
    lengths = lengths if len(lengths) else np.zeros(1, np.int64)
    counts, _ = np.histogram(lengths, edges)
    bins = zip(edges[:-1].tolist(), (edges[1:] - 1).tolist(), counts.tolist(), strict=True)
    return {
        "min": int(lengths.min()),
        "median": float(np.median(lengths)),
        "mean": float(lengths.mean()),
        "max": int(lengths.max()),
        "histogram": [{"from": low, "to": high, "count": count} for low, high, count in bins],
    }


def _data(loader: Loader) -> Statistics:
    data = loader.data
    if isinstance(data, Mix):
        return {
            "kind": "mix",
            "name": repr(data),
            "by": data.by,
            "of_records": not data.of_documents,
            "shares": data.shares,
        }
    if not isinstance(data, Corpus):
        return {"kind": "records", "name": repr(data), "records": len(data)}
    blocks = list(data.blocks())
    lengths = np.concatenate([data.lengths_in(*block) for block in blocks[:: -(-len(blocks) // SAMPLE_BLOCKS)]])
    shortest, longest = int(lengths.min(initial=1 << 30)), int(lengths.max(initial=1))
    edges = 1 << np.arange(max(shortest.bit_length() - 1, 0), longest.bit_length() + 1)
    account = loader.account
    return {
        "kind": "corpus",
        "name": data.location or "corpus",
        "documents": len(data),
        "tokens": account.used + account.dropped if account and loader.run.repeats else data.num_tokens,
        "vocab_size": data.tokenizer.vocab_size,
        "document_lengths": _lengths(lengths, edges if len(edges) > 1 else np.arange(2)),
        **_duplicates(data),
    }


def _measured_shares(loader: Loader, selection: Selection, examples: Examples) -> Statistics:
    """Each part's share of the sample's text."""
    if not isinstance(loader.data, Mix):
        return {}
    spans, tokens = selection.spans, examples.lengths
    if len(spans):
        ends = np.concatenate([[0], np.cumsum(spans["length"] * (spans["document"] != SEPARATOR))])
        tokens = np.diff(ends[selection.rows])[:, 0]
    shares = np.bincount(selection.parts, tokens, len(loader.data.parts)) / tokens.sum()
    return {"token_shares": dict(zip(loader.data.parts, shares.tolist(), strict=True))}


def _columns(data: Data) -> Statistics:
    """The kept fields, over a sample of the documents. For a Mix, only where all parts are of one corpus."""
    corpora = list(corpora_of(data).values())
    if len({corpus.stored.digest for corpus in corpora}) != 1 or not corpora[0].columns[:-2]:
        return {}
    step = -(-sum(map(len, corpora)) // SAMPLE_HASHES)
    sample = np.concatenate([corpus.members.at(np.arange(0, len(corpus), step)) for corpus in corpora])
    columns = {name: corpora[0].column_at(name, sample) for name in corpora[0].columns[:-2]}
    return {
        name: {
            "kind": column.kind,
            "missing_share": float(np.isnan(column.values).mean()),
            "summary": column.summary(),
            "commonest": column.commonest(12),
            "histogram": None if name == CLUSTER else _spread(column),
        }
        for name, column in columns.items()
    }


def _spread(column: Column) -> list[Statistics] | None:
    """For numbers that are too varied for the commonest to tell much. A bin is from `from` up to `to`."""
    values = column.values[np.isfinite(column.values)]
    if column.kind != "number" or len(np.unique(values)) <= 12:
        return None
    counts, edges = np.histogram(values.astype(np.float64), 10)
    return [
        {"from": low, "to": high, "count": int(n)}
        for (low, high), n in zip(pairwise(edges.tolist()), counts, strict=True)
    ]


def _scanned(data: Data) -> dict[str, str]:
    """What `train --clean` would leave out of a corpus that has been scanned, by column."""
    if not isinstance(data, Corpus) or COPY not in data.columns or len(data) > SAMPLE_HASHES:
        return {}
    return dict(drop_lines(data, failing(data, conditions_for(data))))


def _duplicates(corpus: Corpus) -> Statistics:
    """The share of documents that are copies. Only the first few million are compared."""
    parts, room = [], SAMPLE_HASHES
    for number, shard in enumerate(corpus.shards):
        if room > 0:
            parts.append(shard.read("hashes", 0, room)[corpus.kept(number, 0, min(shard.num_documents, room))])
            room -= shard.num_documents
    hashes = np.sort(np.concatenate(parts))
    return {"duplicate_share": int((hashes[1:] == hashes[:-1]).sum()) / max(len(hashes), 1), "compared": len(hashes)}


def _epoch(loader: Loader) -> Statistics | None:
    if not loader.run.repeats or loader.num_rows is None:
        return None
    if loader.account is None:
        return {"rows": loader.num_rows}
    stride = loader.batch_size * loader.world_size
    left_out = loader.account.rows % stride if loader.last == "drop" else 0
    return {
        **asdict(loader.account),
        "dropped_by": _dropper(loader.rows) or ("the objective (lone tokens)" if loader.shape.target_len else None),
        "rows_dropped_by_last": left_out,
        "world_size": loader.world_size,
    }


def _dropper(rows: Rows | None) -> str | None:
    if isinstance(rows, Chunks) and rows.tail == "drop":
        return "rows.tail=drop"
    if isinstance(rows, Sentences) and rows.min_tokens > 1:
        return f"rows.min_tokens={rows.min_tokens}"
    return "rows.kind=pairs (lone tokens)" if isinstance(rows, Pairs) else None


def _rows(examples: Examples, rows: Rows | None) -> Statistics:
    shape, sizes = examples.shape, np.diff(examples.bounds).reshape(-1)
    sizes = sizes[sizes > 0]
    per_row = shape.max_per_row if shape.packed else shape.seq_len  # by default, packed rows are filled
    across = isinstance(rows, Chunks) and rows.across_documents
    packable = not (across or shape.target_len)
    packed_rows = len(examples) if shape.packed or not packable else _packed_rows(sizes, shape.seq_len, per_row)
    edges = np.unique(np.linspace(1, shape.seq_len + 1, 17).round().astype(np.int64))
    return {
        "packed": shape.packed,
        "padding_share": 1 - int(sizes.sum()) / examples.inputs.size,
        "packing_saves": 1 - packed_rows / len(examples),
        "across_documents": across,
        "better_max_per_row": _better_max_per_row(sizes, shape.seq_len, per_row) if packable else None,
        "sequence_lengths": _lengths(sizes, edges),
        "duplicate_row_share": 1 - len({row.tobytes() for row in examples.tokens}) / len(examples),
    }


def _packed_rows(sizes: np.ndarray, seq_len: int, max_per_row: int) -> int:
    return len(pack(sizes, seq_len, max_per_row)[1]) - 1


def _better_max_per_row(sizes: np.ndarray, seq_len: int, max_per_row: int) -> int | None:
    """A higher `max_per_row` that leaves little padding. None if `max_per_row` is not what causes the padding."""

    def is_tight(limit: int) -> bool:
        return int(sizes.sum()) >= (1 - MUCH_PADDING) * seq_len * _packed_rows(sizes, seq_len, limit)

    if not len(sizes) or is_tight(max_per_row) or not is_tight(seq_len):
        return None
    limit = 2 * max_per_row
    # A corpus is packed block by block, so less tightly than this sample. Raise the limit until it has no effect.
    while _packed_rows(sizes, seq_len, limit) > _packed_rows(sizes, seq_len, seq_len):
        limit *= 2
    return limit


def _targets(loader: Loader, examples: Examples, ordinary: np.ndarray) -> Statistics:
    targets, tokenizer = examples.labels != IGNORE, loader.tokenizer
    shown, counts = examples.inputs[targets], targets.sum(axis=1)
    kept = shown == examples.labels[targets]
    if tokenizer is not None:
        masked = shown == tokenizer.mask_id
    else:  # take the commonest replacement to be the mask token
        ids, uses = np.unique(shown[~kept], return_counts=True)
        masked = ~kept & (shown == (ids[uses.argmax()] if len(ids) else -1))
    rate = loader.objective.rate if isinstance(loader.objective, MLM) else None
    wanted = float(rate(np.arange(len(examples))).mean()) if isinstance(rate, Ramp) else rate

    def has_rate(chosen: np.ndarray) -> bool:
        return _share(chosen, ordinary) >= LOW_RATE * (wanted or 0)

    def has_targets(chosen: np.ndarray) -> bool:
        return bool((~chosen.any(axis=1)).mean() <= MANY_WITHOUT_TARGETS)

    return {
        "count": len(shown),
        "rate": _share(targets, ordinary),
        "wanted_rate": wanted,
        "rate_remedy": _remedy(loader, targets, has_rate, [_UNCAPPED, {"unit": "token"}, _UNWEIGHTED]),
        "rows_without_remedy": _remedy(loader, targets, has_targets, [{"count": "exact"}, _UNWEIGHTED]),
        "mask_share": _share(masked, counts),
        "random_share": _share(~masked & ~kept, counts),
        "kept_share": _share(kept, counts),
        "max_predictions": loader.shape.max_predictions,
        "rows_at_cap_share": float((counts >= loader.shape.max_predictions).mean()),
        # Over the tokens that could be targets. Near 1 if the weights make up for unmasked ones.
        "mean_weight": None if examples.loss_weights is None else _share(examples.loss_weights, ordinary),
        "rows_without_share": float((counts == 0).mean()),
        "word_coverage": loader.word_coverage,
        "by_word_frequency": None if tokenizer is None else _by_frequency(examples, targets, tokenizer),
    }


def _spans(examples: Examples, tokenizer: Tokenizer) -> Statistics:
    labels = examples.labels
    spans = int(np.isin(labels, tokenizer.sentinel_ids).sum())
    noise = int((labels != IGNORE).sum()) - spans - len(examples)
    kept = int(examples.lengths.sum()) - spans - len(examples)
    return {"rate": noise / (noise + kept), "mean_span": noise / max(1, spans), "target_len": labels.shape[1]}


def _remedy(
    loader: Loader, targets: np.ndarray, is_sound: Callable[[np.ndarray], bool], changes: list[Options]
) -> Options | None:
    """The fewest `changes` to the objective that make the targets pass `is_sound`, found by masking again."""
    objective, stream = loader.objective, loader.row_maker.stream
    if not isinstance(objective, MLM) or is_sound(targets):
        return None
    new = [{key: value for key, value in change.items() if getattr(objective, key) != value} for change in changes]
    for count in range(1, len(changes) + 1):
        for some in combinations(filter(None, new), count):
            options = {key: value for change in some for key, value in change.items()}
            maker = RowMaker(stream, replace(stream.recipe, objective=replace(objective, **options)))
            if is_sound(maker.at(stream.start + np.arange(len(targets))).labels != IGNORE):
                return options
    return None


def _by_frequency(examples: Examples, targets: np.ndarray, tokenizer: Tokenizer) -> list[Statistics]:
    """The share of tokens that are targets, by how often their word occurs in the sample."""
    words = word_ids(examples, tokenizer.token_flags)
    starts = np.diff(words, axis=1, prepend=-1) != 0
    in_word = words >= 0
    firsts, tokens = np.flatnonzero(starts[in_word]), examples.tokens[in_word].astype(np.int64)
    if not len(tokens):
        return []
    sizes = np.diff(firsts, append=len(tokens))
    hashes = np.add.reduceat(draws(np.arange(len(tokens)) - np.repeat(firsts, sizes), tokens), firsts)
    _, inverse, occurrences = np.unique(hashes, return_inverse=True, return_counts=True)
    bins = np.repeat(np.searchsorted(FREQUENCY_EDGES, occurrences[inverse], "right") - 1, sizes)
    totals, chosen = np.bincount(bins), np.bincount(bins, targets[in_word])
    highs = [*(edge - 1 for edge in FREQUENCY_EDGES[1:]), None]
    return [
        {"from": FREQUENCY_EDGES[bin], "to": highs[bin], "tokens": int(total), "rate": float(chosen[bin] / total)}
        for bin, total in enumerate(totals)
        if total
    ]
