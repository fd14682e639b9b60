"""`maskloom bench`: a recipe's speed on this machine."""

import json
from typing import TYPE_CHECKING, Annotated

import typer

from maskloom.cli.recipe import Config, Data, Format, Json, Overrides, TokenizerName, open_loader
from maskloom.errors import check_number

if TYPE_CHECKING:
    from maskloom.loader import Loader


def bench(
    data: Data = None,
    overrides: Overrides = None,
    seconds: Annotated[float, typer.Option(help="How long to measure.")] = 3.0,
    config: Config = None,
    tokenizer: TokenizerName = None,
    format: Format = None,
    as_json: Json = False,
) -> None:
    """Measure how fast this recipe's NumPy batches come on this machine."""
    seconds = check_number("--seconds", seconds, 0)
    loader = open_loader(data, config, [*(overrides or ()), "epoch=null"], tokenizer, format, last="wrap")
    print_speed(loader, seconds, as_json)


def print_speed(loader: "Loader", seconds: float, as_json: bool = False) -> None:
    from maskloom.report.speed import measure_speed

    speed = measure_speed(loader, seconds)
    if as_json:
        print(json.dumps(speed))
        return
    print(
        f"batches of {loader.batch_size} × {loader.seq_len}, {speed['real_token_share']:.1%} real tokens, "
        f"in the {type(loader.layout).__name__} layout\n"
        f"first batch   {speed['first_batch_seconds']:.2f} s\n"
        f"batches       {speed['batches_per_second']:,.0f} a second (±{speed['spread']:.0%})\n"
        f"rows          {speed['rows_per_second']:,.0f} a second\n"
        f"tokens        {speed['tokens_per_second'] / 1e6:,.1f} M a second, "
        f"{speed['tokens_per_cpu_second'] / 1e6:,.1f} M per CPU-second, padding included"
    )
