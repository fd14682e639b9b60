"""`recipe/recipe.yaml`: a run's exact rows, for `maskloom show --config`. It names data by digest, and no file."""

import dataclasses
from collections.abc import Mapping
from pathlib import Path
from typing import Any

import msgspec
import numpy as np
import yaml

from maskloom.corpus import Corpus
from maskloom.formats.records import Records
from maskloom.loader import Loader
from maskloom.loader.config import HERE
from maskloom.loader.known_data import digest_of, remember
from maskloom.objectives import Ramp
from maskloom.recipe import KINDS, STREAM_OPTIONS, Options, Stage
from maskloom.stream.mix import Mix, parts_of
from maskloom.tokenizer import Tokenizer

RECIPE = Path("recipe", "recipe.yaml")


def write_recipe(folder: Path, loader: Loader, tokenizer: Tokenizer, built_with: Options | None) -> None:
    """A custom objective is left out, and so are word weights, which come from the text. That changes only targets."""
    beside = folder / RECIPE.parent
    (beside / "tokenizer").mkdir(parents=True)
    (beside / "tokenizer" / "tokenizer.json").write_text(tokenizer.json, "utf-8")
    (beside / "tokenizer" / "tokenizer_config.json").write_bytes(msgspec.json.encode(tokenizer.config()))
    opening: dict[str, Any] = {"tokenizer": f"{HERE}tokenizer"}
    if built_with is not None:
        opening["build"] = {name: _plain(value) for name, value in built_with.items() if name != "workers"}
    data, specs = loader.data, {}
    for number, (name, part) in enumerate(parts_of(data).items()):
        specs[name] = {"digest": digest_of(part), **opening, **_views(part, beside / f"part-{number}.npy")}
    for part in {digest_of(part): part for part in parts_of(data).values()}.values():
        remember(part)
    recipe = {name: _plain(getattr(loader.recipe, name)) for name in (*STREAM_OPTIONS, "objective", "stages")}
    if isinstance(data, Mix):
        recipe["data"] = {
            "mix": {name: {**specs[name], "weight": data.parts[name][1]} for name in specs},
            "by": data.by,
        }
    else:
        recipe["data"] = specs[""]
    text = yaml.dump(recipe, Dumper=_WithoutAliases)
    (folder / RECIPE).write_text(text.replace("${", "\\${"), "utf-8")  # or "${" would start a reference


class _WithoutAliases(yaml.SafeDumper):
    def ignore_aliases(self, data: object) -> bool:
        return True


def _views(data: Corpus | Records, file: Path) -> dict[str, Any]:
    if not isinstance(data, Corpus):
        return {}
    if data.selected is not None:
        np.save(file, data.selected)
        return {"select": f"{HERE}{file.name}"}
    sides = {False: "train", True: "held_out"}
    return {"split": [{"fraction": share, "seed": seed, "side": sides[held]} for seed, share, held in data.splits]}


def _plain(value: Any) -> Any:
    if dataclasses.is_dataclass(value):
        kinds = [kind for named in KINDS.values() for kind, options in named.items() if type(value) is options]
        if not (kinds or isinstance(value, Ramp | Stage)):
            return None
        names = [field.name for field in dataclasses.fields(value)]
        if getattr(value, "word_weights", None) is not None:
            names = [name for name in names if name not in ("word_weights", "power", "all_occurrences")]
        plain = {name: _plain(getattr(value, name)) for name in names}
        return {"kind": kinds[0], **plain} if kinds else plain
    if isinstance(value, Mapping):
        return {name: _plain(inner) for name, inner in value.items()}
    if isinstance(value, tuple | list):
        return list(map(_plain, value))
    return value.item() if isinstance(value, np.generic) else value
