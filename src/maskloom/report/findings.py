"""Statistics in words: the figures, and what looks wrong in them with the option that fixes it."""

from collections.abc import Iterator

from maskloom.report.statistics import Statistics


def summary(statistics: Statistics) -> Iterator[tuple[str, str]]:
    data, epoch, sample, targets, pairs = (statistics[name] for name in ("data", "epoch", "sample", "targets", "pairs"))
    yield "data", data["name"]
    if data["kind"] == "corpus":
        yield "documents", f"{data['documents']:,}, of which {data['duplicate_share']:.2%} are copies"
        yield "tokens", f"{data['tokens']:,}"
        yield "document length", _spread(data["document_lengths"])
    for name, value in statistics["recipe"].items():
        yield name, str(value)
    if epoch:
        yield "rows in an epoch", f"{epoch['rows']:,}"
    if epoch and "used" in epoch:
        yield (
            "tokens used",
            f"{epoch['used']:,}, with {epoch['framing']:,} of framing and {epoch['padding']:,} of padding",
        )
        yield "tokens dropped", f"{epoch['dropped']:,}" + (f", by {epoch['dropped_by']}" if epoch["dropped"] else "")
        if epoch["rows_dropped_by_last"]:
            yield "rows left out", f"{epoch['rows_dropped_by_last']:,} in each epoch, by last=drop"
    yield "rows sampled", f"{sample['rows']:,}; the figures below are theirs"
    yield "sequence length", _spread(sample["sequence_lengths"])
    saving = "" if sample["packed"] else f"; packing would save {sample['packing_saves']:.1%} of the rows"
    yield "padding", f"{sample['padding_share']:.2%}{saving}"
    yield "repeated rows", f"{sample['duplicate_row_share']:.2%}"
    if sample["unknown_share"] is not None:
        yield "unknown tokens", f"{sample['unknown_share']:.3%}"
    if targets:
        yield "mask rate", f"{targets['rate']:.2%}, at most {targets['max_predictions']} targets in a row"
        shares = (f"{targets[f'{name}_share']:.1%}" for name in ("mask", "random", "kept"))
        yield "masked / replaced / kept", " / ".join(shares)
        if targets["word_coverage"] is not None:
            yield "word_weights covers", f"{targets['word_coverage']:.1%} of the text"
    if pairs:
        yield "pair labels", f"{pairs['label_1_share']:.1%} are 1 (random or swapped)"


def _spread(lengths: Statistics) -> str:
    return (
        f"median {lengths['median']:,.0f}, mean {lengths['mean']:,.1f}, from {lengths['min']:,} to {lengths['max']:,}"
    )


def findings(statistics: Statistics) -> list[str]:
    return [*_data_findings(statistics), *_row_findings(statistics), *_target_findings(statistics)]


def _data_findings(statistics: Statistics) -> Iterator[str]:
    data, unknown = statistics["data"], statistics["sample"]["unknown_share"]
    if (unknown or 0) > 0.01:
        yield (
            f"{unknown:.1%} of tokens are unknown to the tokenizer, so that text is lost. Use a --tokenizer that "
            "knows its language, or with --train-tokenizer."
        )
    if data.get("duplicate_share", 0) > 0.01:
        yield f"{data['duplicate_share']:.1%} of documents are copies of others. Build with --dedupe."
    if data["kind"] == "corpus" and data["document_lengths"]["median"] < 32:
        yield (
            f"Half the documents have {data['document_lengths']['median']:.0f} tokens or fewer. If lines or titles "
            "were read as documents, build with another --document-per or --text-field."
        )


def _row_findings(statistics: Statistics) -> Iterator[str]:
    epoch, sample, pairs = statistics["epoch"] or {}, statistics["sample"], statistics["pairs"]
    padding = f"{sample['padding_share']:.0%} of every batch is padding."
    if sample["packed"] and sample["padding_share"] > 0.05:
        yield f"{padding} Raise rows.max_per_row, or let rows.kind=chunks cut inside sentences."
    elif sample["packing_saves"] > 0.15:
        remedy = "Rebuild from text with" if statistics["data"]["kind"] == "records" else "Set"
        yield f"{padding} {remedy} rows.pack=true: the same text then takes {sample['packing_saves']:.0%} fewer steps."
    if epoch.get("dropped", 0) > 0.01 * epoch.get("used", 0):
        share = epoch["dropped"] / (epoch["used"] + epoch["dropped"])
        yield f"{share:.1%} of the tokens are never seen, because of {epoch['dropped_by']}. Relax it, and pack instead."
    if epoch.get("rows_dropped_by_last", 0) > 0.05 * epoch.get("rows", 0):
        yield (
            f"Each epoch leaves out {epoch['rows_dropped_by_last']:,} of its {epoch['rows']:,} rows, which don't fill "
            "a batch. Set last=pad, or lower batch_size."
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
        yield f"objective.word_weights covers {coverage:.0%} of the text. Make a table that fits with --df FILE."
    if wanted and targets["rate"] < 0.9 * wanted:
        remedy = (
            "Raise objective.max_predictions."
            if targets["rows_at_cap_share"] > 0.05
            else "Too few words fit or qualify."
        )
        yield f"The mask rate is {targets['rate']:.1%}, not the {wanted:.1%} asked for. {remedy}"
    if targets["rows_without_share"] > 0.01:
        remedy = "Mask them anew with objective.kind=mlm." if wanted is None else "Raise rows.min_tokens, or pack them."
        yield f"{targets['rows_without_share']:.1%} of rows have no target, and teach nothing. {remedy}"
