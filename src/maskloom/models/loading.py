"""Loads a Hugging Face config or model from a hub name or a folder, and finds the files that came with it."""

import os
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

import torch
import transformers
from transformers import PretrainedConfig, PreTrainedModel

from maskloom.errors import InputError, OptionError
from maskloom.models.kinds import kind_of
from maskloom.tokenizer.hub import HubRepository
from maskloom.tokenizer.tokenizer import Tokenizer

HEADS = {
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
}


def load_config(name: str, trust_remote_code: bool) -> PretrainedConfig:
    if (name.startswith((".", "/")) or name.count("/") > 1) and not os.path.lexists(name):  # no hub name looks so
        raise InputError(f"{name}: can't be loaded as a language model, as there is no such folder. Check the path.")
    with explained(name):
        settings, _ = PretrainedConfig.get_config_dict(name)
    check_code(name, settings.get("auto_map"), trust_remote_code)
    with explained(name):
        return transformers.AutoConfig.from_pretrained(name, trust_remote_code=trust_remote_code)


def check_code(name: str, auto_map: dict[str, str] | None, trust_remote_code: bool) -> None:
    """Without trust, transformers would load a model that names its own code as the built-in type that it resembles."""
    if auto_map and not trust_remote_code:
        raise OptionError(f"{name}: runs its own code (auto_map). If you trust that code, add --trust-remote-code.")


def language_model_kind(config: PretrainedConfig, model: torch.nn.Module | None = None) -> str:
    """A key of `HEADS`. Of the encoder-decoders, only T5's family was made to fill in spans."""
    code = getattr(config, "auto_map", None) or {}
    offered = [kind for kind, head in HEADS.items() if head in code]
    kind = offered[0] if len(offered) == 1 else kind_of(config, model)
    if model is None and "AutoModel" in code and not offered:
        raise OptionError(f"{config.name_or_path}: its own code has no language-model head. Give a model that has one.")
    like_t5 = "t5" in config.model_type or hasattr(config, "relative_attention_num_buckets")
    if kind is None or (kind == "encoder-decoder" and not like_t5):
        raise OptionError(f"{config.model_type} models are not masked, causal or T5 language models. Give one that is.")
    return kind


def load_model(
    name: str, head: str, dtype: str, trust_remote_code: bool, config: PretrainedConfig | None = None
) -> tuple[PreTrainedModel, list[str]]:
    """The model, and the weights of its head that start at random. A body that would do so is refused."""
    with explained(name):
        model, report = getattr(transformers, head).from_pretrained(
            name, config=config, dtype=dtype, trust_remote_code=trust_remote_code, output_loading_info=True
        )
    missing = sorted(report["missing_keys"])
    for key in missing:
        if key.startswith(f"{model.base_model_prefix}.") and key.split(".")[1] not in ("pooler", "contact_head"):
            raise InputError(
                f"{name}: has no weights for {key}, so its body would be random. Give a folder whose weights fit its "
                "config.json. To train a new model of this shape, use `maskloom train --from-scratch`."
            )
    return model, missing


def load_tokenizer(source: object, trust_remote_code: bool) -> Tokenizer:
    """As `Tokenizer(source)`, but transformers converts a model that has only a SentencePiece file."""
    try:
        return Tokenizer(source)
    except InputError:
        name = os.fspath(source) if isinstance(source, str | os.PathLike) else ""
        if not any(find_file(name, f"{stem}.model") for stem in ("spm", "spiece", "sentencepiece.bpe", "tokenizer")):
            raise
    with explained(name, 'A SentencePiece file needs the extra: pip install ".[hf]"'):
        converted = transformers.AutoTokenizer.from_pretrained(name, trust_remote_code=trust_remote_code)
    return Tokenizer(converted)


def usable_device(device: str | None) -> str:
    """The one that is named, or else a CUDA GPU if there is one."""
    device = device or ("cuda" if torch.cuda.is_available() else "cpu")
    try:
        torch.zeros(1, device=device).item()
    except Exception as error:  # each backend has an error type of its own
        reason = str(error).strip().partition("\n")[0]
        raise OptionError(f"--device {device} can't be used ({reason}). Try cpu.") from error
    return device


def find_file(name: str, file: str) -> Path | None:
    """A file of a model. None if it has none, or if the hub is out of reach and its cache has none."""
    if os.path.isdir(name):
        return Path(name, file) if Path(name, file).is_file() else None
    with suppress(InputError):
        return HubRepository(name).find(file) if name else None
    return None


@contextmanager
def quietly() -> Iterator[None]:
    """Without transformers' progress bars and load reports, and without a change to torch's random state."""
    verbosity = transformers.logging.get_verbosity()
    hook = transformers.logging.set_tqdm_hook(lambda bar, args, options: bar(*args, **{**options, "disable": True}))
    transformers.logging.set_verbosity_error()
    try:
        with torch.random.fork_rng(devices=[]):
            yield
    finally:
        transformers.logging.set_verbosity(verbosity)
        transformers.logging.set_tqdm_hook(hook)


@contextmanager
def explained(name: object, remedy: str = "Give a hub name, or a folder made by save_pretrained.") -> Iterator[None]:
    try:
        with quietly():
            yield
    except Exception as error:  # each library that reads a part of a model has error types of its own
        reason = str(error).strip().partition("\n")[0]
        raise InputError(f"{name}: can't be loaded as a language model ({reason}). {remedy}") from error
