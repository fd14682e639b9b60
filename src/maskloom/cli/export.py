"""`maskloom export`."""

from typing import Annotated, Any

from typer import Option

from maskloom.cli.counts import print_counts
from maskloom.cli.progress import progress_bar
from maskloom.cli.recipe import Config, Data, Format, Json, Overrides, TokenizerName, open_data, open_loader


def _option(name: str, metavar: str, help: str) -> Any:
    return Option(name, metavar=metavar, help=help)


def export(
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="A new folder, or an earlier export.")],
    data: Data = None,
    overrides: Overrides = None,
    format: Annotated[str, _option("--format", "NAME", "tfrecord, hdf5, jsonl, raw or megatron.")] = "tfrecord",
    epochs: Annotated[int, _option("--epochs", "N", "Each has its own order and masks.")] = 1,
    rows_per_file: Annotated[int | None, _option("--rows-per-file", "N", "[default: up to 2^26 tokens]")] = None,
    num_rows: Annotated[int | None, _option("--num-rows", "N", "Of a mix, which has no epochs.")] = None,
    masked: Annotated[bool, Option(help="raw: input, target and mask, or tokens alone.")] = True,
    sentences: Annotated[bool, Option(help="megatron: a sequence for each sentence, or each document.")] = True,
    append_eos: Annotated[bool, Option("--append-eos", help="megatron: end each document with EOS.")] = False,
    threads: Annotated[int | None, _option("--threads", "N", "[default: one a core, up to 8]")] = None,
    config: Config = None,
    tokenizer: TokenizerName = None,
    input_format: Format = None,
    json: Json = False,
) -> None:
    """Write rows, or documents, in another tool's format."""
    from maskloom.loader import export as export_data

    source = (open_data if format == "megatron" else open_loader)(data, config, overrides, tokenizer, input_format)
    with progress_bar("exporting") as progress:
        done = export_data(
            source,
            output,
            format,
            epochs=epochs,
            rows_per_file=rows_per_file,
            num_rows=num_rows,
            masked=masked,
            sentences=sentences,
            append_eos=append_eos,
            threads=threads,
            progress=progress,
        )
    print_counts(output, {"format": format, "files": len(done.files), "bytes": done.bytes, **done.counts}, json)
