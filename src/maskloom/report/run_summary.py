"""How much of each stage and each part a whole run reads, as plain values and as tables."""

from collections.abc import Iterator, Sequence
from typing import Any

from maskloom.loader import Loader
from maskloom.rows.token_account import MixAccount
from maskloom.stream.mix import Mix

Entry = dict[str, Any]
Table = list[Sequence[str]]
"""Its first row is the heading."""


def stages_of(loader: Loader, grad_accum_steps: int = 1) -> list[Entry]:
    """Each stage's steps, rows and tokens, for the loader's number of ranks.

    A step counts in the stage of its last batch. `tokens` counts text, including rows that `last` drops.
    """
    ranges, entries, batches = loader.schedule(0).ranges, [], 0
    for number, stage in enumerate(loader.run.stages[: len(loader.recipe.stages or ())]):
        own, before, stream = [each for each in ranges if each.stage == number], batches, stage.stream
        batches += sum(each.steps for each in own)
        entries.append(
            {
                "position": stream.start,
                "steps": batches // grad_accum_steps - before // grad_accum_steps,
                "rows": stream.num_rows,
                "rows_dropped_by_last": (stream.num_rows or 0) - sum(each.rows(each.steps) for each in own),
                "tokens": sum(account.used for account in stream.accounts.values()),
                "shapes": [[each.batch_size, stage.recipe.seq_len] for each in own],
            }
        )
    return entries


def parts_of_run(loader: Loader, rows: int | None = None) -> dict[str, Entry]:
    """Each part's tokens, and how many times its text is gone through.

    Exact for stages. For an endless Mix of corpora, from each part's mean row, over the first `rows`.
    """
    data, account, stream = loader.data, loader.account, loader.row_maker.stream
    if account and not loader.run.repeats:
        corpora = data.corpora if isinstance(data, Mix) else {"all": data}
        accounts = account.parts if isinstance(account, MixAccount) else {"all": account}
        sizes = {name: getattr(corpus, "num_tokens", 0) for name, corpus in corpora.items()}
        return {
            name: {"tokens": own.used, "repeats": (own.used + own.dropped) / max(1, sizes[name])}
            for name, own in accounts.items()
        }
    if not (isinstance(account, MixAccount) and rows):
        return {}
    drawn = dict(zip(stream.reader.names, stream.drawn(rows).tolist(), strict=True))
    return {
        name: {"tokens": drawn[name] * own.used // own.rows, "repeats": drawn[name] / own.rows}
        for name, own in account.parts.items()
    }


def stage_table(stages: list[Entry]) -> Table:
    def shapes(entry: Entry) -> str:
        if not entry["shapes"]:
            return "no whole batch"
        (first, seq_len), (last, _) = entry["shapes"][0], entry["shapes"][-1]
        return f"{first} × {seq_len:,}" if first == last else f"{first} to {last} × {seq_len:,}"

    figures = ("position", "steps", "rows", "rows_dropped_by_last", "tokens")
    rows = [
        (str(number), *(f"{entry[name]:,}" for name in figures), shapes(entry)) for number, entry in enumerate(stages)
    ]
    return [("stage", "starts at", "steps", "rows", "left out", "tokens", "batches"), *rows]


def part_table(parts: dict[str, Entry]) -> Table:
    total = sum(entry["tokens"] for entry in parts.values()) or 1
    rows = [
        (name, f"{entry['tokens']:,}", f"{entry['tokens'] / total:.2%}", f"{entry['repeats']:,.2f}")
        for name, entry in sorted(parts.items(), key=lambda part: -part[1]["tokens"])
    ]
    return [("part", "tokens", "share", "times through"), *rows]


def table_lines(table: Table) -> Iterator[str]:
    widths = [max(map(len, column)) for column in zip(*table, strict=True)]
    for first, *others in table:
        yield "  ".join([first.ljust(widths[0]), *map(str.rjust, others, widths[1:])])
