"""A recipe's `model` keys, applied to a config. transformers itself would ignore most of those that it can't use."""

import copy
import inspect
import math
from contextlib import suppress
from dataclasses import fields
from numbers import Real
from typing import Any

import torch
import transformers
from transformers import PretrainedConfig
from transformers.modeling_rope_utils import RopeParameters

from maskloom.errors import OptionError, suggest
from maskloom.models.loading import HEADS, language_model_kind, quietly

Settings = dict[str, Any]
"""A config's keys, as in its file."""

_SET_BY_THE_RUN = {"architectures", "dtype", "torch_dtype", "transformers_version", "return_dict", "self", "kwargs"}
_ROTARY = {
    "rope_theta": "full_attention",
    "global_rope_theta": "full_attention",
    "local_rope_theta": "sliding_attention",
}


def config_of_type(name: object) -> PretrainedConfig:
    if name not in list(transformers.CONFIG_MAPPING):
        hint = suggest(name, transformers.CONFIG_MAPPING).partition("Choose")[0]
        raise OptionError(
            f"model.type={name!r} is unknown. {hint}Give the `model_type` of a config.json, such as bert."
        )
    return transformers.AutoConfig.for_model(name)


def changed(config: PretrainedConfig, changes: Settings) -> PretrainedConfig:
    """A new config with these keys. What followed from their old values, such as `layer_types`, follows the new."""
    kind, before = type(config), config.to_dict()
    known = {field.name for field in fields(config)} | set(inspect.signature(kind.__init__).parameters)
    known = {key for key in known | set(kind.attribute_map) if key[0] != "_"} - _SET_BY_THE_RUN
    follows = [key for key in before if getattr(kind, key, None) is None and _follows(kind, before, key)]
    settings = {key: value for key, value in before.items() if key not in follows}
    wanted: Settings = {}
    for given, value in changes.items():
        key, value = _spelled_as_today(config, given, value)
        if key in _SET_BY_THE_RUN or not (key in known or _acts(kind, settings, key, value)):
            raise _no_effect(config, given, suggest(given, sorted(known)))
        wanted[key] = _merged(config, key, wanted.get(key, before.get(key)), value)
    if len({changes[key] for key in ("rope_theta", "global_rope_theta") if isinstance(changes.get(key), Real)}) > 1:
        raise _no_effect(config, "rope_theta", "It is the same as global_rope_theta. Give only one.")
    heads, shared = ((settings | wanted).get(key) for key in ("num_attention_heads", "num_key_value_heads"))
    if isinstance(heads, int) and isinstance(shared, int) and shared > 0 and heads % shared:
        if "num_key_value_heads" in wanted:
            raise OptionError(f"model.num_key_value_heads={shared} must divide the {heads} attention heads.")
        settings["num_key_value_heads"] = math.gcd(heads, shared)
    _note_original_length(wanted.get("rope_parameters"), before.get("max_position_embeddings"))
    try:
        with quietly():
            new = kind(**copy.deepcopy(settings | wanted))
    except Exception as error:  # each config checks its values in its own way
        reason = " ".join(str(error).split())
        raise OptionError(f"the keys of `model` make no {config.model_type} config ({reason}). Change them.") from error
    for key, value in wanted.items():
        if isinstance(value, int | float | str) and getattr(new, key, value) != value:
            raise _no_effect(
                config, key, f"Its other keys make it {getattr(new, key)!r}. Change those, or leave it out."
            )
    return new


def _note_original_length(rotary: object, length: int | None) -> None:
    """Some scalings need the length that a model was trained at. transformers would take its new one."""
    if isinstance(rotary, dict):
        if rotary.get("rope_type") in ("yarn", "longrope", "llama3"):
            rotary.setdefault("original_max_position_embeddings", length)
        for of_some_layers in rotary.values():
            _note_original_length(of_some_layers, length)


def _made(kind: type[PretrainedConfig], settings: Settings) -> Settings | None:
    try:
        with quietly():
            return dict(kind(**copy.deepcopy(settings)).to_dict())
    except Exception:
        return None


def _follows(kind: type[PretrainedConfig], settings: Settings, key: str) -> bool:
    """Whether the config works this key out from its others."""
    made = _made(kind, {name: value for name, value in settings.items() if name != key})
    return made is not None and key in made and made[key] == settings[key]


def _acts(kind: type[PretrainedConfig], settings: Settings, key: str, value: object) -> bool:
    """Whether a key that is no field, such as ModernBERT's `global_attn_every_n_layers`, can change one that is."""
    usual = _made(kind, settings) or {}
    trials = [value, value + 1] if isinstance(value, int | float) else [value]
    made = [_made(kind, {**settings, key: trial}) or usual for trial in trials]
    return any(each.get(name) != usual[name] for each in made for name in usual if name != key)


def _spelled_as_today(config: PretrainedConfig, key: str, value: object) -> tuple[str, object]:
    """Published configs name a rotary base by keys that transformers now reads only from their files."""
    rotary = getattr(config, "rope_parameters", None)
    if rotary and key in (*_ROTARY, "rope_scaling"):
        layers, own = _ROTARY.get(key, "full_attention"), {"rope_theta": value} if key in _ROTARY else value
        if layers in rotary:
            return "rope_parameters", {layers: own}
        if key in ("rope_theta", "rope_scaling"):
            return "rope_parameters", own
    return config.attribute_map.get(key, key), value


def _merged(config: PretrainedConfig, key: str, old: object, new: object) -> object:
    if key.endswith("rope_theta") and not (isinstance(new, int | float) and new > 1):
        raise OptionError(f"model.{key}={new!r} must be a number above 1, such as 160000.")
    if not (isinstance(old, dict) and isinstance(new, dict)) or key in ("id2label", "label2id"):
        return new
    if "rope_type" in old:  # published configs still spell it "type"
        new = {"rope_type" if name == "type" else name: value for name, value in new.items()}
    is_scaled = {**old, **new}.get("rope_type", "default") != "default"
    known = [*old, *RopeParameters.__annotations__] if is_scaled else list(old)
    for name in new.keys() - known:
        raise _no_effect(config, f"{key}.{name}", suggest(name, known))
    return old | {name: _merged(config, f"{key}.{name}", old.get(name), value) for name, value in new.items()}


def _no_effect(config: PretrainedConfig, key: str, remedy: str) -> OptionError:
    return OptionError(f"model.{key} would have no effect on this {config.model_type} model. {remedy}")


def without_weights(config: PretrainedConfig, trust_remote_code: bool) -> transformers.PreTrainedModel:
    """The model on the meta device, where its weights have shapes and no values."""
    head = getattr(transformers, HEADS[language_model_kind(config)])
    try:
        with quietly(), torch.device("meta"):
            return head.from_config(copy.deepcopy(config), dtype=torch.float32, trust_remote_code=trust_remote_code)
    except (AssertionError, ValueError, KeyError, RuntimeError, ZeroDivisionError) as error:
        raise OptionError(f"no model can be made from this config ({error}). Change the config.") from error


def check_weights_fit(config: PretrainedConfig, changes: Settings, trust_remote_code: bool) -> None:
    """Refuse a change after which pretrained weights would be missing, left over or misread."""

    def shapes(each: PretrainedConfig) -> object:
        weights = {name: values.shape for name, values in without_weights(each, trust_remote_code).named_parameters()}
        return weights, getattr(each, "num_attention_heads", None)  # other heads would cut the same matrices up

    usual, key = shapes(config), ""
    if shapes(changed(config, changes)) == usual:
        return
    for key, value in changes.items():
        with suppress(OptionError):  # it makes a config only together with the others
            if shapes(changed(config, {key: value})) == usual:
                continue
        break
    remedy = "Leave it out, or add --from-scratch to train a new model of that shape."
    if "position" in key:
        remedy = f"They have a row for each position, so only a rotary model's context can change. {remedy}"
    raise OptionError(f"the pretrained weights don't fit model.{key}={changes[key]!r}. {remedy}")
