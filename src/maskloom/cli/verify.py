"""`maskloom verify`."""

from maskloom.cli.counts import print_counts
from maskloom.cli.progress import progress_bar
from maskloom.cli.recipe import Config, Data, Format, Json, Overrides, TokenizerName, read_recipe
from maskloom.errors import OptionError


def verify(
    data: Data = None,
    overrides: Overrides = None,
    config: Config = None,
    tokenizer: TokenizerName = None,
    input_format: Format = None,
    json: Json = False,
) -> None:
    """Read all of the data, and check its checksums and value ranges."""
    import inspect

    from maskloom import formats
    from maskloom.formats.verify import verify as verify_data

    source = read_recipe(data, config, overrides, tokenizer, input_format)["data"]
    known = inspect.signature(formats.open).parameters
    for part in source["mix"].values() if isinstance(source.get("mix"), dict) else [source]:
        if not isinstance(part, dict) or "path" not in part or part.keys() - {*known, "split", "weight"}:
            raise OptionError(f"the data is given as {part!r}, but it takes these keys: {', '.join(known)}.")
        with progress_bar("verifying") as progress:
            facts = verify_data(**{name: part[name] for name in known if name in part}, progress=progress)
        print_counts("no faults", facts, json)
