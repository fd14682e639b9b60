"""Statistics in words: the figures, and what looks wrong in them with the option that fixes it."""

import json
from collections.abc import Iterator

from maskloom.recipe import Options
from maskloom.report.statistics import LOW_RATE, MANY_WITHOUT_TARGETS, MUCH_PADDING, Statistics

_SPREAD = "median {median:,.0f}, mean {mean:,.1f}, from {min:,} to {max:,}"
_ACROSS = "rows.kind=chunks rows.across_documents=true"
_KEEP_ALL = {
    "rows.tail": "rows.tail=pad rows.pack=true",
    "rows.min_tokens": "rows.min_tokens=1 rows.pack=true",
    "rows.kind": "rows.kind=sentences",
    "the objective (lone tokens)": _ACROSS,
}
"""The option that drops tokens → what to set instead."""


def summary(statistics: Statistics) -> Iterator[tuple[str, str]]:
    data, epoch, sample, targets, pairs = (statistics[name] for name in ("data", "epoch", "sample", "targets", "pairs"))
    yield "data", data["name"]
    if data["kind"] == "corpus":
        yield "documents", f"{data['documents']:,}, of which {data['duplicate_share']:.2%} are exact copies"
        yield "tokens", f"{data['tokens']:,}"
        yield "document length", _SPREAD.format(**data["document_lengths"])
    for name, column in statistics["columns"].items():
        yield f"column {name}", f"{column['kind'] or 'missing value'}s, {column['summary']}"
    for name, amount in statistics["unclean"].items():
        yield "train --clean drops", f"{name}: {amount}"
    if statistics["stages"]:
        stage, count = statistics["stage"], len(statistics["stages"])
        yield "stage", f"{stage}, of the {count} from 0; the figures below are its own"
    for name, value in statistics["recipe"].items():
        yield name, str(value)
    if epoch:
        yield "rows in an epoch", f"{epoch['rows']:,}"
    if epoch and "used" in epoch:
        yield "tokens used", "{used:,}, with {framing:,} of framing and {padding:,} of padding".format(**epoch)
        yield "tokens dropped", f"{epoch['dropped']:,}" + (f", by {epoch['dropped_by']}" if epoch["dropped"] else "")
        if epoch["rows_dropped_by_last"]:
            yield "rows left out", f"{epoch['rows_dropped_by_last']:,} in each epoch, by last=drop"
    yield "rows sampled", f"{sample['rows']:,}; the figures below are theirs"
    shares = largest(data.get("token_shares", {}))
    if shares:
        yield "shares by tokens", ", ".join(f"{name} {share:.1%}" for name, share in shares.items())
    yield "sequence length", _SPREAD.format(**sample["sequence_lengths"])
    saving = "" if sample["packed"] else f"; packing would save {sample['packing_saves']:.1%} of the rows"
    yield "padding", f"{sample['padding_share']:.2%}{saving}"
    yield "repeated rows", f"{sample['duplicate_row_share']:.2%}"
    if sample["unknown_share"] is not None:
        yield "unknown tokens", f"{sample['unknown_share']:.3%}"
    if targets:
        yield "mask rate", f"{targets['rate']:.2%}, at most {targets['max_predictions']} targets in a row"
        fates = (f"{targets[f'{name}_share']:.1%}" for name in ("mask", "random", "kept"))
        yield "masked / replaced / kept", " / ".join(fates)
        if targets["word_coverage"] is not None:
            yield "word_weights covers", f"{targets['word_coverage']:.1%} of the text"
        if targets["mean_weight"] is not None:
            yield "loss weight", f"{targets['mean_weight']:.3f} for each token that could be masked, on average"
    spans = statistics["spans"]
    if spans:
        yield "cut out", f"{spans['rate']:.2%} of the text, in spans of {spans['mean_span']:.2f} tokens on average"
        yield "targets in a row", f"at most {spans['target_len']:,}"
    if pairs:
        yield "pair labels", f"{pairs['label_1_share']:.1%} are 1 (random or swapped)"


def largest(shares: dict[str, float], most: int = 12) -> dict[str, float]:
    """The `most` largest shares, and the sum of the others."""
    ranked = sorted(shares.items(), key=lambda part: -part[1])
    if len(ranked) <= most + 1:
        return dict(ranked)
    return {**dict(ranked[:most]), f"{len(ranked) - most:,} others": sum(share for _, share in ranked[most:])}


def findings(statistics: Statistics) -> list[str]:
    return [*_data_findings(statistics), *_row_findings(statistics), *_target_findings(statistics)]


def _data_findings(statistics: Statistics) -> Iterator[str]:
    data, unknown = statistics["data"], statistics["sample"]["unknown_share"]
    if (unknown or 0) > 0.01:
        yield (
            f"{unknown:.1%} of tokens are unknown to the tokenizer, so that text is lost. Build with a --tokenizer "
            "that knows its language, or with --train-tokenizer."
        )
    if data.get("by") == "rows" and not statistics["stages"]:
        name = max(data["shares"], key=lambda name: data["token_shares"][name] - data["shares"][name])
        if data["token_shares"][name] - data["shares"][name] > 0.1:
            remedy = "mix corpora, and set data.by=tokens" if data["of_records"] else "set data.by=tokens"
            yield (
                f"{name} has {data['shares'][name]:.0%} of the rows but {data['token_shares'][name]:.0%} of the "
                f"tokens. If the weights are meant as shares of text, {remedy}."
            )
    if data.get("duplicate_share", 0) > 0.01:
        yield f"{data['duplicate_share']:.1%} of documents are copies of others. Build with --dedupe."
    if data["kind"] == "corpus" and data["document_lengths"]["median"] < 32:
        yield (
            f"Half the documents have {data['document_lengths']['median']:.0f} tokens or fewer. If lines or titles "
            "were read as documents, build with another --document-per or --text-field."
        )


def _set(statistics: Statistics, row_options: str) -> str:
    """The advice to set these options. They apply only to a corpus, so for records it says to build one first."""
    is_stored = statistics["data"]["kind"] == "records"
    return f"{'Build a corpus from their text, and set' if is_stored else 'Set'} {row_options}"


def _padding_remedy(statistics: Statistics) -> str | None:
    sample, limit = statistics["sample"], statistics["sample"]["better_max_per_row"]
    price = "makes no pairs" if statistics["pairs"] else "lets a sequence run on into the next document"
    fill = f"{_ACROSS}, which fills rows but {price}"
    if statistics["spans"] and not sample["across_documents"]:
        return f"{_set(statistics, fill)}." if sample["padding_share"] > MUCH_PADDING else None
    if not sample["packed"]:
        saves = sample["packing_saves"]
        if saves <= 0.15:
            return None
        options = f"rows.pack=true rows.max_per_row={limit}" if limit else "rows.pack=true"
        packing = f"{_set(statistics, options)}: the same text then takes {saves:.0%} fewer steps."
        left = 1 - (1 - sample["padding_share"]) / (1 - saves)
        if limit or left <= MUCH_PADDING:
            return packing
        return f"{packing} {left:.0%} padding stays, unless you set {fill}."
    if sample["padding_share"] <= MUCH_PADDING:
        return None
    if limit:
        return f"Rows reach their limit of sequences. {_set(statistics, f'rows.max_per_row={limit}')}."
    if sample["across_documents"]:
        return "There is too little text to fill rows this long. Lower seq_len."
    return f"These sequences don't fit together. {_set(statistics, fill)}."


def _row_findings(statistics: Statistics) -> Iterator[str]:
    epoch, sample, pairs = statistics["epoch"] or {}, statistics["sample"], statistics["pairs"]
    remedy = _padding_remedy(statistics)
    if remedy:
        yield f"{sample['padding_share']:.0%} of every batch is padding. {remedy}"
    if epoch.get("dropped", 0) > 0.01 * epoch.get("used", 0):
        share, cause = epoch["dropped"] / (epoch["used"] + epoch["dropped"]), epoch["dropped_by"]
        yield f"{share:.1%} of the tokens are never seen, because of {cause}. Set {_KEEP_ALL[cause.split('=')[0]]}."
    if epoch.get("rows_dropped_by_last", 0) > 0.05 * epoch.get("rows", 0):
        size = epoch["rows"] // 20 // epoch["world_size"]
        remedy = f"last=pad, or batch_size={size}" if size else "last=pad"
        yield (
            f"Each epoch leaves out {epoch['rows_dropped_by_last']:,} of its {epoch['rows']:,} rows, which don't fill "
            f"a batch. Set {remedy}."
        )
    if pairs and abs(pairs["label_1_share"] - 0.5) > 0.1 + 2 / pairs["count"] ** 0.5:
        yield (
            f"{pairs['label_1_share']:.0%} of pair labels are 1, so a model scores well by guessing. "
            "Make pairs from text with rows.kind=pairs, which draws them evenly."
        )


def _target_findings(statistics: Statistics) -> Iterator[str]:
    targets = statistics["targets"]
    if not targets:
        return
    coverage, wanted = targets["word_coverage"], targets["wanted_rate"]
    if coverage is not None and coverage < 0.5:
        yield (
            f"objective.word_weights covers {coverage:.0%} of the text. Make a table that fits with "
            "`maskloom stats CORPUS --df FILE`, and set objective.word_weights=FILE."
        )
    if wanted and targets["count"] and targets["rate"] < LOW_RATE * wanted:
        remedy = _set_objective(targets["rate_remedy"]) or (
            f"Sequences are so short that rounding their budgets loses the rest. {_set(statistics, _ACROSS)}."
        )
        yield f"The mask rate is {targets['rate']:.1%}, not the {wanted:.1%} asked for. {remedy}"
    if targets["rows_without_share"] > MANY_WITHOUT_TARGETS and targets["mean_weight"] is None:
        remedy = "Set objective.kind=mlm, which masks them anew."
        if wanted is not None:
            remedy = _set_objective(targets["rows_without_remedy"]) or (
                "They hold only unknown or special tokens. Build without such documents, or with --train-tokenizer."
            )
        yield f"{targets['rows_without_share']:.1%} of rows have no target, and teach nothing. {remedy}"


def _set_objective(options: Options | None) -> str | None:
    if not options:
        return None
    words = {key: value if isinstance(value, str) else json.dumps(value) for key, value in options.items()}
    reasons = {
        "max_predictions": "Rows reach their limit of targets. ",
        "unit": "Words are too long for the budget, as in text without spaces. ",
        "word_weights": "Too few words with a weight fit. ",
        "count": "Short sequences often draw none. ",
    }
    settings = " ".join(f"objective.{key}={word}" for key, word in words.items())
    return "".join(reasons.get(key, "") for key in options) + f"Set {settings}."
