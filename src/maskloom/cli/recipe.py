"""The arguments of every command that takes data and a recipe."""

import os
import re
from pathlib import Path
from typing import TYPE_CHECKING, Annotated, Any

import typer

from maskloom.errors import OptionError

if TYPE_CHECKING:
    from maskloom.loader import Loader

Data = Annotated[str | None, typer.Argument(help="A corpus folder, record files or a glob.", show_default=False)]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="The recipe, by its Python names: seq_len=128 rows.kind=pairs."),
]
Config = Annotated[Path | None, typer.Option("--config", help="A recipe in YAML. KEY=VALUE overrides it.")]
TokenizerName = Annotated[str | None, typer.Option("--tokenizer", help="For files that store no tokenizer.")]
Format = Annotated[str | None, typer.Option("--input-format", help="For files whose content does not tell.")]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]


def open_loader(
    data: str | None,
    config: Path | None,
    overrides: list[str] | None,
    tokenizer: str | None,
    format: str | None,
    **defaults: Any,
) -> "Loader":
    """`defaults` apply where the recipe is silent. Batches are NumPy, whatever framework the recipe names."""
    from maskloom.loader import Loader
    from maskloom.loader.config import loader_arguments, read_config

    words = [word for word in (data, *(overrides or ())) if word is not None]
    paths = [word for word in words if not _is_override(word)]
    recipe = read_config(config, [word for word in words if _is_override(word)])
    source = recipe.get("data") or {}
    if paths:
        source = {**source, "path": paths if len(paths) > 1 else paths[0]}
        source.pop("mix", None)
    if not source:
        raise OptionError("no data given. Name a corpus folder or record files, or a --config that has `data`.")
    options = {name: value for name, value in (("tokenizer", tokenizer), ("format", format)) if value is not None}
    recipe = {**defaults, **recipe, "data": {**source, **options}}
    recipe.setdefault("layout", "segments")  # the one layout that takes every kind of row
    if recipe.get("rank") is None and recipe.get("world_size") is None:
        recipe.update(rank=0, world_size=1)
    return Loader(**loader_arguments(Loader, recipe, {"framework": "numpy", "device": None}))


def _is_override(word: str) -> bool:
    return bool(re.match(r"[\w.-]+=", word)) and not os.path.exists(word)
