"""`maskloom export` and `maskloom verify`."""

import json
from typing import TYPE_CHECKING, Annotated, Any

from typer import Option

from maskloom.cli.arguments import Json, RecipeArguments, takes_recipe
from maskloom.declared import parameters_of, show_options
from maskloom.errors import OptionError
from maskloom.markup import printable
from maskloom.progress import progress_bar

if TYPE_CHECKING:
    from maskloom.recipe import Options


@takes_recipe
def export(
    output: Annotated[str, Option("--output", "-o", metavar="DIR", help="A new folder, or an earlier export.")],
    format: Annotated[str, Option(metavar="NAME", help="tfrecord, hdf5, jsonl, raw, megatron or mds.")] = "tfrecord",
    epochs: Annotated[int, Option(metavar="N", help="How many epochs to write. Each has its own order and masks.")] = 1,
    rows_per_file: Annotated[int | None, Option(metavar="N", help="[default: up to 2^26 tokens]")] = None,
    num_rows: Annotated[int | None, Option(metavar="N", help="How many rows of a mix count as an epoch.")] = None,
    masked: Annotated[bool, Option(help="For raw: write input, target and mask, or tokens alone.")] = True,
    sentences: Annotated[
        bool, Option(help="For megatron: write a sequence for each sentence, or for each document.")
    ] = True,
    documents: Annotated[bool, Option("--documents", help="For mds: write whole documents instead of rows.")] = False,
    append_eos: Annotated[bool, Option("--append-eos", help="When writing documents, end each with EOS.")] = False,
    threads: Annotated[int | None, Option(metavar="N", help="[default: one a core, up to 8]")] = None,
    json: Json = False,
    **recipe: Any,
) -> None:
    """Write rows, or documents, in another tool's format."""
    from maskloom.loader import export as export_data

    if documents and format not in ("mds", "megatron"):
        raise OptionError(f"--documents applies to mds, and {format} holds only rows. Leave it out.")
    given = RecipeArguments(**recipe)
    source = given.open_data() if documents or format == "megatron" else given.loader()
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


def verify(
    json: Json = False,
    add_checksums: Annotated[
        bool, Option("--add-checksums", help="Give an older corpus the checksums that loaders test as they read.")
    ] = False,
    **recipe: Any,
) -> None:
    """Read all of the data, and check its checksums and value ranges."""
    from maskloom.formats.verify import verify as verify_data
    from maskloom.loader.config_data import data_parts

    for part in data_parts(RecipeArguments(**recipe).read()["data"]).values():
        added = _add_checksums(part.arguments) if add_checksums else {}
        with progress_bar("verifying") as progress:
            facts = verify_data(**part.arguments, progress=progress)
        print_counts("no faults", facts | added, json)


show_options(verify, [each for each in parameters_of(RecipeArguments) if each.name not in ("seq_len", "batch_size")])


def _add_checksums(arguments: "Options") -> dict[str, int]:
    from maskloom.building.merge import add_checksums
    from maskloom.formats.finding import find_data

    found = find_data(arguments["path"], arguments.get("format"))
    for path, kind in found.items():
        if kind != "corpus":
            raise OptionError(f"{path}: is {kind}, and only a corpus folder can take checksums. Drop --add-checksums.")
    return {"shards_given_checksums": sum(map(add_checksums, found))}


def print_counts(title: str, facts: dict[str, Any], as_json: bool) -> None:
    if as_json:
        print(json.dumps(facts))
        return
    counts = {name.replace("_", " "): count for name, count in facts.items() if isinstance(count, int)}
    words = [f"{count:,} {name.removesuffix('s') if count == 1 else name}" for name, count in counts.items()]
    print(printable(f"{title}: {', '.join([facts['format'], *words])}"))
    for note in facts.get("unchecked", ()):
        print(f"note: {note}")
