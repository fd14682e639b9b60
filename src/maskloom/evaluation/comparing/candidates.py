"""A model that is to be compared: what is known of it without its weights, and how it spells a text."""

import copy
import os
import unicodedata
from typing import NamedTuple

import numpy as np
import torch
from transformers import PreTrainedModel

from maskloom.errors import InputError, OptionError
from maskloom.models import loading
from maskloom.models.kinds import first_position, is_causal, prompt_length, text_config, unwrapped
from maskloom.tokenizer.engines.reference import Reference

_SPACES = ("▁", "Ġ")
"""How SentencePiece and byte-level BPE write a space."""


class SpelledText(NamedTuple):
    """A text's tokens. Offsets are in characters, and leave out the space around a token."""

    ids: np.ndarray
    starts: np.ndarray
    ends: np.ndarray
    is_gap: np.ndarray
    """Tokens of white space alone, other than the one space that begins a word."""
    lost: np.ndarray
    """The offsets of unknown tokens, and of characters that were dropped."""


class Candidate:
    def __init__(self, model: object, tokenizer: object, device: str, trust_remote_code: bool) -> None:
        self._device, self._trusted = device, trust_remote_code
        self._given: PreTrainedModel | None = None
        if isinstance(model, str | os.PathLike):
            self.name = os.path.expanduser(model)
            config = loading.load_config(self.name, trust_remote_code)
        elif isinstance(model, torch.nn.Module) and isinstance(unwrapped(model), PreTrainedModel):
            if prompt_length(model):
                raise OptionError("a model with a learned prompt can't be compared. Give its base, or a LoRA model.")
            self._given = unwrapped(model)
            config = self._given.config
            self.name = config.name_or_path or type(self._given).__name__
            if tokenizer is None and not config.name_or_path:
                raise OptionError(f"this {self.name} names no tokenizer. Give one as tokenizer=.")
        else:
            raise OptionError(f"a model must be a hub name, a folder or a transformers model, not {model!r:.80}.")
        self.kind = loading.language_model_kind(config, self._given)
        self.is_masked = self.kind == "masked" or is_causal(config) is False
        """A decoder that was made an encoder is masked, though its `kind` is still causal."""
        self.tokenizer = loading.load_tokenizer(self.name if tokenizer is None else tokenizer, trust_remote_code)
        self._library = Reference(self.tokenizer.json).library
        text = text_config(config)
        self.vocab_size: int = text.vocab_size
        if self.tokenizer.vocab_size > self.vocab_size:
            raise OptionError(
                f"{self.name}: has {self.vocab_size:,} tokens, and its tokenizer {self.tokenizer.vocab_size:,}. "
                "Give the model's own tokenizer."
            )
        self.prefix, self.suffix = self.tokenizer.template.prefix, self.tokenizer.template.suffix
        if self.kind == "causal" and not self.prefix:  # or nothing would predict the first token
            self.prefix = (self.tokenizer.require("eos", "scoring a causal model"),)
        positions = max(getattr(text, "max_position_embeddings", None) or 0, 0) or 512
        self.most_tokens: int = positions - first_position(config) - len(self.prefix) - len(self.suffix)
        self.cost: int = getattr(text, "num_hidden_layers", 12) * getattr(text, "hidden_size", 768) ** 2 // 1000 + 1
        """In proportion to the time that a token takes."""

    def load(self, needs_head: bool) -> PreTrainedModel:
        """In float32, on the device. An object is copied, so the user's stays as it is."""
        if self._given is None:
            model, missing = loading.load_model(self.name, loading.HEADS[self.kind], "float32", self._trusted)
        else:
            model = copy.deepcopy(self._given)
            missing = ["its head"] if model.get_output_embeddings() is None else []
        if needs_head and missing:
            raise InputError(
                f"{self.name}: has no weights for {missing[0]}, so it can't predict words. Compare it on --labels "
                "alone, or give a model that has a language-model head."
            )
        if not all(weights.sum().isfinite() for weights in model.float().parameters()):
            name = self.name if self._given is None else f"the {type(model).__name__} object from {self.name}"
            raise InputError(f"{name}: has weights that are NaN or infinite. Give an earlier checkpoint.")
        model.config.use_cache = False
        return model.to(self._device).eval()

    def folds(self, one: str, other: str) -> bool:
        """Whether the tokenizer makes these two the same."""
        normalizer = self._library.normalizer
        return normalizer is not None and normalizer.normalize_str(one) == normalizer.normalize_str(other)

    def framed(self, ids: np.ndarray) -> np.ndarray:
        return np.array([*self.prefix, *ids, *self.suffix] or [0], np.int64)  # an empty text still needs a row

    def spell(self, text: str) -> SpelledText:
        """Text that looks like a special token stays text."""
        encoding = self._library.encode(text, add_special_tokens=False)
        pieces, spans, gaps, lost = [*encoding.tokens, _SPACES[0]], [], [], []
        is_covered = np.zeros(len(text), bool)
        for number, (id, (start, end)) in enumerate(zip(encoding.ids, encoding.offsets, strict=True)):
            core = text[start:end].strip()
            start = text.find(core, start)
            spans.append((start, start + len(core)))
            begins_word = pieces[number] in _SPACES and not pieces[number + 1].startswith(_SPACES)
            gaps.append(not core and not begins_word)
            is_covered[start:end] = True
            if core and (id == self.tokenizer.unk_id or id in self.tokenizer.special_ids):
                lost.append(start)
        # Normalizers drop spaces and control characters, and join marks to their letters.
        lost += [int(at) for at in np.flatnonzero(~is_covered) if unicodedata.category(text[at])[0] not in "ZCM"]
        starts, ends = np.array(spans, np.int64).reshape(-1, 2).T
        return SpelledText(
            np.array(encoding.ids, np.int64), starts, ends, np.array(gaps, bool), np.array(lost, np.int64)
        )
