"""`maskloom stats`: counts, lengths, padding and measured mask shares."""

import json
import sys
from contextlib import nullcontext
from pathlib import Path
from typing import Annotated

import typer

from maskloom.cli.recipe import ANY_ROWS, Config, Data, Format, Json, Overrides, TokenizerName, open_data, open_loader
from maskloom.errors import DataError, OptionError
from maskloom.markup import printable


def stats(
    data: Data = None,
    overrides: Overrides = None,
    config: Config = None,
    tokenizer: TokenizerName = None,
    format: Format = None,
    as_json: Json = False,
    html: Annotated[Path | None, typer.Option(help="Also write a report, as one self-contained page.")] = None,
    df: Annotated[Path | None, typer.Option(help="Write each word's document frequency as JSON, instead.")] = None,
) -> None:
    """Measure data under a recipe, and say what looks wrong."""
    from maskloom.corpus import Corpus
    from maskloom.report.findings import findings, summary
    from maskloom.report.page import page
    from maskloom.report.statistics import measure

    if df is not None:
        corpus = open_data(data, config, overrides, tokenizer, format)
        if not isinstance(corpus, Corpus):
            raise OptionError("--df counts documents, so it needs one corpus, not records or a mix.")
        _write(df, json.dumps(corpus.document_frequencies(), ensure_ascii=False, indent=0))
        if not as_json and html is None:
            return
    loader = open_loader(data, config, [*(overrides or ()), "shuffle=true", ANY_ROWS], tokenizer, format)
    statistics = measure(loader)
    if html is not None:
        _write(html, page(loader, statistics))
    if as_json:
        print(json.dumps({**statistics, "findings": findings(statistics)}))
        return
    for name, value in summary(statistics):
        print(f"{name:<26}{printable(value)}")
    for finding in findings(statistics):
        print(f"\n! {finding}")


def _write(path: Path, text: str) -> None:
    from maskloom.files import atomic_path

    try:
        # A pipe or a device is written to, and a link is followed; neither is replaced.
        with nullcontext(path) if path.exists() and not path.is_file() else atomic_path(path.resolve()) as target:
            target.write_text(text, encoding="utf-8")
    except (OSError, ValueError) as error:
        raise DataError(
            f"{path}: can't be written ({getattr(error, 'strerror', error)}). Choose another file."
        ) from error
    print(f"wrote {printable(str(path))}", file=sys.stderr)
