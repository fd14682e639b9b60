"""The model of a run, with its tokenizer: loading it, fitting it to the data, and saving it."""

import copy
import os
import warnings
from contextlib import suppress
from pathlib import Path
from typing import Any

import torch
import transformers

from maskloom.errors import DataWarning, InputError, OptionError
from maskloom.hf.saved_tokenizer import save_tokenizer
from maskloom.models.kinds import is_masked
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

_HAVE_PAIR_HEADS = ("albert", "bert")
_HEADS = {
    "masked": "AutoModelForMaskedLM",
    "causal": "AutoModelForCausalLM",
    "encoder-decoder": "AutoModelForSeq2SeqLM",
}


class RunModel:
    """The constructor reads only a config and a tokenizer, so mistakes are found before weights are fetched."""

    def __init__(self, model: Any, tokenizer: Any, from_scratch: bool) -> None:
        self.is_new, self._given = from_scratch, None
        if isinstance(model, str | os.PathLike):
            self.name = os.fspath(model) if os.path.lexists(model) else os.path.expanduser(model)
            self.config = self._loaded(transformers.AutoConfig)
        elif isinstance(model, transformers.PretrainedConfig):
            self.name, self.config, self.is_new = model.name_or_path, copy.deepcopy(model), True
        elif isinstance(model, torch.nn.Module) and hasattr(model, "save_pretrained"):
            self.name, self.config = model.config.name_or_path, model.config
            self._given = None if from_scratch else model
        else:
            raise OptionError(f"the model must be a hub name, a folder, a model or a config, not {model!r:.80}.")
        self.kind = _kind_of(self.config)
        self._tokenizer_source = tokenizer
        self.tokenizer: Tokenizer | None = None if tokenizer is None else Tokenizer(tokenizer)
        """The one given, or else the model's own. None if neither is known."""
        self._own: Tokenizer | None = None
        if self.name and not (os.path.isdir(self.name) and not _has_tokenizer(Path(self.name))):
            self._own = Tokenizer(self.name)
        if self.tokenizer is None and self._own is not None:
            self.tokenizer, self._tokenizer_source = self._own, self.name

    @property
    def identity(self) -> str:
        """The model's type, sizes and starting weights. Only a folder's name counts, so its path may change."""
        text = self.config.get_text_config()
        sizes = " × ".join(str(getattr(text, name, "?")) for name in ("num_hidden_layers", "hidden_size"))
        origin = (
            "" if self.is_new else f" from {os.path.basename(os.path.realpath(self.name)) if self.name else 'Python'}"
        )
        return f"{self.config.model_type} {sizes}{origin}"

    @property
    def default_rate(self) -> float:
        """The default learning rate. It is higher for a new model, and higher still for a narrow one."""
        width = getattr(self.config.get_text_config(), "hidden_size", None) or 768
        return min(1e-3, 0.2 / width) if self.is_new else 5e-5

    def adopt_tokenizer(self, tokenizer: Tokenizer | None) -> None:
        """Choose the run's tokenizer. The data's is refused if its ids or special tokens differ from the model's."""
        for expected in (self.tokenizer, None if self.is_new else self._own):
            if tokenizer is None or expected is None:
                continue
            if not (same_vocabulary(tokenizer, expected, may_add=True) and tokenizer.template == expected.template):
                raise OptionError(
                    f"the data's tokenizer ({tokenizer.name}) is not the model's ({expected.name}). Give the text "
                    "itself, or build the corpus with the model's tokenizer. To train a new model with the corpus's "
                    "tokenizer, add --from-scratch and name the corpus as --tokenizer."
                )
        self.tokenizer = tokenizer = self.tokenizer or tokenizer
        if tokenizer is None:
            raise OptionError("these records store no tokenizer, and the model has none. Name theirs with --tokenizer.")
        text = self.config.get_text_config()
        if self.is_new and (self._own is None or not same_vocabulary(tokenizer, self._own)):
            self.config = copy.deepcopy(self.config)
            text = self.config.get_text_config()
            if not 0 <= text.vocab_size - tokenizer.vocab_size < 256:  # a size may be rounded up on purpose
                text.vocab_size = tokenizer.vocab_size
            eos = tokenizer.sep_id if tokenizer.eos_id is None else tokenizer.eos_id
            roles = {"pad": tokenizer.pad_id, "bos": tokenizer.cls_id, "cls": tokenizer.cls_id, "sep": tokenizer.sep_id}
            for role, id in {**roles, "eos": eos}.items():
                if hasattr(text, f"{role}_token_id"):
                    setattr(text, f"{role}_token_id", id)
        if self.is_new and self.kind == "encoder-decoder":  # as in T5; a config made in Python has no start token
            self.config.decoder_start_token_id = tokenizer.pad_id
        if tokenizer.vocab_size > text.vocab_size:
            raise OptionError(
                f"the tokenizer has {tokenizer.vocab_size:,} tokens, and the model only {text.vocab_size:,}. Use the "
                "model's own tokenizer, or resize its embeddings first."
            )

    def load(self, with_pairs: bool, seed: int) -> Any:
        """Load or create the model in float32, which is how mixed precision keeps its weights."""
        kind: Any = getattr(transformers, _HEADS[self.kind])
        if with_pairs and self.config.model_type in _HAVE_PAIR_HEADS:
            kind = transformers.AutoModelForPreTraining
        if self._given is not None:
            return self._given
        torch.manual_seed(seed % 2**63)
        if self.is_new:
            self.config.name_or_path = ""  # it may have another tokenizer than the model whose shape it takes
            return kind.from_config(self.config, dtype=torch.float32, trust_remote_code=False)
        model, report = self._loaded(kind, dtype=torch.float32, output_loading_info=True)
        if missing := sorted(report["missing_keys"]):
            message = f"{self.name}: has no weights for {', '.join(missing[:3])}, so these start at random."
            warnings.warn(message, DataWarning, stacklevel=2)
        return model

    def save_tokenizer(self, folder: Path, model: Any, seq_len: int) -> None:
        """Save the model's own tokenizer files if possible, to keep `model_max_length` and any chat template."""
        assert self.tokenizer is not None
        if hasattr(self._tokenizer_source, "save_pretrained"):
            self._tokenizer_source.save_pretrained(folder)
        elif self._own is not None and self.tokenizer == self._own:
            with suppress(OSError, ValueError):  # maskloom reads some files that AutoTokenizer can't
                transformers.AutoTokenizer.from_pretrained(self.name, trust_remote_code=False).save_pretrained(folder)
        save_tokenizer(folder, self.tokenizer, model, seq_len)

    def _loaded(self, kind: Any, **options: Any) -> Any:
        try:
            return kind.from_pretrained(self.name, trust_remote_code=False, **options)
        except Exception as error:  # each library that reads a part of a model has error types of its own
            reason = str(error).strip().partition("\n")[0]
            raise InputError(
                f"{self.name}: can't be loaded as a language model ({reason}). "
                "Give a hub name, or a folder made by save_pretrained."
            ) from error


def _kind_of(config: Any) -> str:
    if config.is_encoder_decoder and type(config) in transformers.MODEL_FOR_SEQ_TO_SEQ_CAUSAL_LM_MAPPING:
        return "encoder-decoder"
    if config.is_encoder_decoder or (masked := is_masked(config)) is None:
        raise OptionError(f"{config.model_type} models are not masked, causal or encoder-decoder language models.")
    return "masked" if masked else "causal"


def _has_tokenizer(folder: Path) -> bool:
    return any((folder / name).exists() for name in ("tokenizer.json", "vocab.txt", "vocab.json"))
