"""The files of a saved model beside its trained weights: what came with the base model, and the tokenizer."""

import json
import re
import tempfile
from pathlib import Path

import safetensors.torch
import tokenizers
import torch
import transformers
from transformers import PreTrainedModel
from transformers.core_model_loading import revert_weight_conversion
from transformers.modeling_utils import load_state_dict

from maskloom.errors import OptionError
from maskloom.models.kinds import unwrapped
from maskloom.models.loading import find_file
from maskloom.models.saved_tokenizer import tokenizer_settings
from maskloom.tokenizer.tokenizer import Tokenizer

Weights = dict[str, torch.Tensor]
_MODULE_FILES = ("config.json", "model.safetensors", "pytorch_model.bin")
TRIAL_TEXT = "The Café in Zürich opened at 9:30,  and it's NEW.\nWe met there again: 東京, naïve, e.g. x_1."


def read_weights(folder: Path) -> Weights:
    """A model's weights, under the names in its files. They are mapped into memory, not copied."""
    files = [path for path in folder.glob("model*.safetensors") if path.stem.count(".") == 0]
    files = files or list(folder.glob("pytorch_model*.bin"))
    return {name: values for path in sorted(files) for name, values in load_state_dict(path).items()}


def unused_weights(name: str, model: PreTrainedModel) -> Weights:
    """What the base model's files hold and `model` has no place for, such as a pooler or a classifier."""
    config = find_file(name, "config.json")
    stored = read_weights(config.parent) if config else {}
    prefix, used = f"{model.base_model_prefix}.", model.state_dict()
    used = {key.removeprefix(prefix) for key in [*used, *revert_weight_conversion(model, used)]}
    added = "" if any(key.startswith(prefix) for key in stored) else prefix  # a bare body's names have no prefix
    body, unused = dict(model.base_model.named_children()), {}
    for key, values in stored.items():
        short = key.removeprefix(prefix)
        # What is left over in a numbered layer is an old buffer, or a layer that the user removed.
        in_layer = short.partition(".")[0] in body and re.search(r"\.\d+\.", short)
        if short not in used and not in_layer and values.is_floating_point():
            unused[added + key] = values.to(torch.float32, copy=True)
    return unused


def base_weights(model: PreTrainedModel) -> Weights:
    """The weights under a PEFT adapter, by the names that they had without it."""
    weights = unwrapped(model).state_dict()
    names = [name for name in weights if not set(name.split(".")) & set(model.peft_config)]
    return {re.sub(r"\.(base_layer|original_module)\b", "", name): weights[name] for name in names}


def save_adapter(model: PreTrainedModel, folder: Path, unused: Weights) -> None:
    """Its base goes beside it, since that may be a local folder, or have been changed in Python."""
    model.save_pretrained(folder, save_embedding_layers=False)
    (folder / "README.md").unlink(missing_ok=True)
    model.config.save_pretrained(folder)
    if model.can_generate():
        model.generation_config.to_json_file(folder / "generation_config.json")
    weights = {name: values.to("cpu", copy=True) for name, values in base_weights(model).items()}
    safetensors.torch.save_file(unused | weights, folder / "model.safetensors", {"format": "pt"})


def load_adapter(model: PreTrainedModel, folder: Path, base: Weights) -> None:
    import peft

    for name, values in base_weights(model).items():
        values.copy_(base.get(name, values))
    prefix = "" if isinstance(model, peft.PeftModel) else "base_model.model."
    adapter = safetensors.torch.load_file(folder / "adapter_model.safetensors")
    peft.set_peft_model_state_dict(model, {name.removeprefix(prefix): values for name, values in adapter.items()})


def companion_files(name: str, config: transformers.PretrainedConfig) -> dict[str, bytes]:
    """The base model's licence, code and sentence-transformers modules. Exports of its old weights are left behind."""
    code = [target for target in getattr(config, "auto_map", {}).values() if "--" not in target]
    wanted = ["LICENSE", "NOTICE", *(target.partition(".")[0] + ".py" for target in code)]
    modules = find_file(name, "modules.json")
    if modules:
        wanted += ["modules.json", "sentence_bert_config.json", "config_sentence_transformers.json"]
        for module in json.loads(modules.read_bytes()):
            if re.fullmatch(r"[\w-]+", module["path"]):  # the transformer's own is empty
                wanted += [f"{module['path']}/{file}" for file in _MODULE_FILES]
    files: dict[str, bytes] = {}
    for file in wanted:
        path = find_file(name, file)
        if path and file.endswith(".bin"):
            weights = {key: values.clone() for key, values in load_state_dict(path).items()}
            files.setdefault(file.replace("pytorch_model.bin", "model.safetensors"), safetensors.torch.save(weights))
        elif path:
            files[file] = path.read_bytes()
    return files


def tokenizer_files(
    tokenizer: Tokenizer, original: object, model: PreTrainedModel, is_changed: bool
) -> dict[str, bytes]:
    """`original`'s files, for its class and chat template. Where they give other ids, `tokenizer` replaces them."""
    with tempfile.TemporaryDirectory() as temporary:
        folder, settings, kept = Path(temporary), tokenizer_settings(tokenizer, model), {}
        model.config.to_json_file(folder / "config.json")  # AutoTokenizer goes by the model's type too
        if isinstance(original, transformers.PreTrainedTokenizerBase):
            original.save_pretrained(folder)
            kept = json.loads((folder / "tokenizer_config.json").read_bytes())
        if kept and not kept.pop("auto_map", None) and gives_same_ids(folder, tokenizer):
            renewed = ("_token", "model_max_length") if is_changed else "_token"  # its context may have changed
            settings = {name: value for name, value in settings.items() if name.endswith(renewed)}
        else:
            (folder / "tokenizer.json").write_bytes(tokenizer.json.encode())
        (folder / "tokenizer_config.json").write_text(json.dumps(kept | settings, indent=2) + "\n")
        if not gives_same_ids(folder, tokenizer):
            raise OptionError(
                f"AutoTokenizer would give other ids than {tokenizer.name} does, once it is saved with a "
                f"{model.config.model_type} model. Use that type's own tokenizer, or another type, such as llama."
            )
        (folder / "config.json").unlink()
        return {path.relative_to(folder).as_posix(): path.read_bytes() for path in folder.rglob("*.*")}


def gives_same_ids(folder: Path, tokenizer: Tokenizer) -> bool:
    saved = transformers.AutoTokenizer.from_pretrained(folder, trust_remote_code=False)
    expected = tokenizers.Tokenizer.from_str(tokenizer.json)
    same_words = expected.get_vocab().items() <= saved.get_vocab().items()
    return bool(same_words and saved.encode(TRIAL_TEXT) == expected.encode(TRIAL_TEXT).ids)


def without_paths(settings: dict[str, object]) -> dict[str, object]:
    """An `object_hook` for JSON that leaves out where things were on this machine. Labels and tokens stay."""
    for key, value in list(settings.items()):
        if isinstance(value, str) and not key.isdigit() and not key.endswith(("content", "token", "template")):
            is_absolute = re.match(r"(~?/|\w:\\).+[/\\]", value)
            if is_absolute or key in ("_name_or_path", "name_or_path") or key.endswith("_file"):
                del settings[key]
    return settings


def tidy_settings(folder: Path, seq_len: int) -> None:
    """Remove paths from the saved settings, and raise their length limits to the run's."""
    for path in folder.rglob("*config*.json"):
        settings = json.loads(path.read_bytes(), object_hook=without_paths)
        for limit in ("model_max_length", "max_seq_length"):
            if limit in settings and (settings[limit] or seq_len) < seq_len:
                settings[limit] = seq_len
        if settings != json.loads(path.read_bytes()):
            path.write_text(json.dumps(settings, indent=2) + "\n")
