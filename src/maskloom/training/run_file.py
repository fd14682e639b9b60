"""All that a run is asked to do, from a recipe's `model`, `train`, `data` and loader keys, and from keywords."""

import os
from collections.abc import Mapping
from typing import Any, NamedTuple

from omegaconf import OmegaConf

from maskloom.building.settings import TextSettings
from maskloom.declared import names_of
from maskloom.errors import OptionError, warn
from maskloom.loader.config import Config, check_not_in_every_stage, loader_arguments, read_config, with_paths
from maskloom.loader.config_keys import check_keys, field_names
from maskloom.loader.loader import Loader
from maskloom.recipe import Options, Recipe
from maskloom.training.options import TrainOptions

LENGTHS = ("tokens", "epochs", "steps")


class RunRequest(NamedTuple):
    model: Any
    data: Any
    options: TrainOptions
    recipe: Options
    """The Loader's arguments."""
    text_options: Options


def read_run(model: Any, data: Any, config: Config, keywords: Options) -> RunRequest:
    """The arguments win over what the recipe `config` says."""
    written, own = read_config(config, ()), [*names_of(TrainOptions), *names_of(TextSettings)]
    section = _train_section(written, own)
    if any(keywords.get(name) is not None for name in LENGTHS):
        section = {name: value for name, value in section.items() if name not in LENGTHS}
    _check_needs(written, keywords)
    if "stages" not in keywords:
        check_not_in_every_stage(written, [name for name, value in keywords.items() if value is not None])
    if (written.get("as_trained") or {}).get("changed"):
        warn("the run that saved this recipe changed its step or its rates on the way, so this one will differ.")
    given = {**section, **keywords}
    options = TrainOptions(**{name: given.pop(name) for name in names_of(TrainOptions) if name in given})
    text_options = {name: given.pop(name) for name in names_of(TextSettings) if name in given}
    recipe = loader_arguments(Loader, {**written, **dict.fromkeys(given)}, {**given, "data": None})
    del recipe["data"]
    return RunRequest(_model(model, written.get("model")), _data(data, written), options, recipe, text_options)


def _train_section(written: Options, own: list[str]) -> Options:
    for name in written.keys() & own:
        raise OptionError(f"the recipe has an unknown key, '{name}'. Did you mean 'train.{name}'?")
    section = written.get("train") or {}
    if not isinstance(section, Mapping):
        raise OptionError("a recipe's `train` is a mapping, such as `train: {tokens: 50M}`.")
    for name in section.keys() & set(field_names(Recipe)):
        raise OptionError(f"the recipe has an unknown key, 'train.{name}'. Did you mean '{name}', outside `train`?")
    check_keys(section, own, "train.")
    if section.get("trust_remote_code"):
        raise OptionError(
            "a recipe may be anyone's, so it can't trust code. Leave that out, and add --trust-remote-code."
        )
    return {name: value for name, value in section.items() if value is not None}


def _check_needs(written: Options, keywords: Options) -> None:
    """A saved recipe lists what it could not hold. Without that, it would make another run."""
    for key in written.get("needs") or ():
        keyword = str(key).removeprefix("train.").partition(".")[0]
        if keywords.get(keyword) is None and OmegaConf.select(OmegaConf.create(dict(written)), str(key)) is None:
            raise OptionError(
                f"the run that saved this recipe had `{key}`, which a shared file can't hold. Give it again, as "
                f"{key}=... or a keyword of ml.train. To train without it, add needs=null."
            )


def _model(given: Any, written: Any) -> Any:
    """A model that is given takes the place of the recipe's, and gets its keys."""
    if given is None and not written:
        raise OptionError("no model given. Name one, or a recipe that has `model`.")
    if not isinstance(written, Mapping):
        return written if given is None else given
    if given is None:
        return written
    keys = {key: value for key, value in written.items() if key not in ("name", "type", "digest")}
    return {**keys, **given} if isinstance(given, Mapping) else {**keys, "name": given}


def _data(given: Any, written: Options) -> Any:
    if given is None and written.get("data") is None:
        raise OptionError("no data given. Name text, a corpus or record files, or a recipe that has `data`.")
    if given is None:
        return written["data"]
    is_path = isinstance(given, str | os.PathLike)
    return with_paths(written["data"], [given]) if is_path and "as_trained" in written else given
