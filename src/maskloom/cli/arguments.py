"""The arguments of every command that takes data and a recipe."""

import os
import re
from collections.abc import Callable
from dataclasses import dataclass
from pathlib import Path
from typing import TYPE_CHECKING, Annotated

import typer

from maskloom.declared import parameters_of, show_options
from maskloom.errors import OptionError

if TYPE_CHECKING:
    from maskloom.corpus import Corpus
    from maskloom.formats.records import Records
    from maskloom.loader import Loader
    from maskloom.recipe import Options
    from maskloom.stream.mix import Mix


Data = Annotated[str | None, typer.Argument(metavar="[DATA]", help="A corpus folder or URL, record files, or a glob.")]
Overrides = Annotated[
    list[str] | None,
    typer.Argument(metavar="[KEY=VALUE]...", help="Recipe keys, such as rows.pack=true objective.rate=0.3."),
]
Config = Annotated[
    Path | None, typer.Option("--config", metavar="FILE", help="A recipe in YAML. KEY=VALUE overrides it.")
]
TokenizerName = Annotated[
    str | None, typer.Option("--tokenizer", metavar="NAME_OR_PATH", help="The tokenizer, if the files store none.")
]
Format = Annotated[
    str | None, typer.Option("--input-format", metavar="NAME", help="The data's format, if it can't be detected.")
]
SeqLen = Annotated[int | None, typer.Option("--seq-len", metavar="N", help="Tokens in a row. The same as seq_len=N.")]
BatchSize = Annotated[
    int | None, typer.Option("--batch-size", metavar="N", help="Rows in each rank's batch. The same as batch_size=N.")
]
Json = Annotated[bool, typer.Option("--json", help="Print JSON.")]

ANY_ROWS = "layout=null"
"""An override for commands that make no batches, so that the recipe's layout can't refuse their rows."""


def with_sizes(overrides: list[str] | None, seq_len: int | None, batch_size: int | None) -> list[str]:
    """The overrides, with `--seq-len` and `--batch-size` among them."""
    sizes = {"seq_len": seq_len, "batch_size": batch_size}
    return [*(overrides or ()), *(f"{key}={size}" for key, size in sizes.items() if size is not None)]


@dataclass
class RecipeArguments:
    """What a command line says of the data and the recipe. `takes_recipe` gives these to a command."""

    data: Data = None
    overrides: Overrides = None
    seq_len: SeqLen = None
    batch_size: BatchSize = None
    config: Config = None
    tokenizer: TokenizerName = None
    input_format: Format = None

    def loader(self, *overrides: str, **defaults: str) -> "Loader":
        """`defaults` apply where the recipe is silent. Batches are NumPy, whatever framework the recipe names."""
        from maskloom.loader import Loader
        from maskloom.loader.config import loader_arguments

        recipe = {**defaults, **self.read(*overrides)}
        if recipe.get("stages") and defaults.get("last") == recipe.get("last") == "wrap":
            del recipe["last"]
        arguments = loader_arguments(Loader, recipe, {"framework": "numpy", "device": None})
        # On a command line, world_size alone means the first of that many ranks.
        arguments = {"rank": 0, "world_size": 1, **arguments}
        if "layout" not in arguments and _needs_a_model(arguments):
            arguments["layout"] = "segments"
        return Loader(**arguments)

    def open_data(self) -> "Corpus | Records | Mix":
        from maskloom.loader import Loader
        from maskloom.loader.config import loader_arguments

        return loader_arguments(Loader, self.read(), {})["data"]

    def read(self, *overrides: str) -> "Options":
        from maskloom.loader.config import read_config, with_paths

        words = [*with_sizes(self.overrides, self.seq_len, self.batch_size), *overrides]
        if self.data is not None:
            words.insert(0, self.data)
        paths = [word for word in words if not is_override(word)]
        recipe = read_config(self.config, [word for word in words if is_override(word)])
        source = recipe["data"] if isinstance(recipe.get("data"), dict) else {}
        if paths:
            source = dict(with_paths(source, paths))
        if not source:
            raise OptionError("no data given. Name a corpus folder or record files, or a --config that has `data`.")
        named = {"tokenizer": self.tokenizer, "format": self.input_format}
        options = {name: value for name, value in named.items() if value is not None}
        return {**recipe, "data": {**source, **options}}


def takes_recipe(command: Callable[..., None]) -> Callable[..., None]:
    show_options(command, parameters_of(RecipeArguments))
    return command


def _needs_a_model(arguments: "Options") -> bool:
    """Whether the "hf" layout would need a model's config for these rows."""
    from maskloom.stream.mix import parts_of

    stored = any(hasattr(part, "shape") and part.shape.packed for part in parts_of(arguments["data"]).values())
    kinds = [arguments.get("rows"), *(stage.rows for stage in arguments.get("stages", ()))]
    objectives = [arguments.get("objective"), *(stage.objective for stage in arguments.get("stages", ()))]
    return stored or any(
        getattr(each, "pack", False) or getattr(each, "next_token", False) for each in kinds + objectives
    )


def is_override(word: str) -> bool:
    return bool(re.match(r"[\w.-]+=", word)) and not os.path.exists(word)
