"""Refusing an objective or a vocabulary that does not fit a model."""

from contextlib import suppress

from maskloom.batch import RowShape
from maskloom.errors import Error, OptionError
from maskloom.kernels import ORDINARY
from maskloom.models.kinds import Config, Model, is_causal, kind_of, stock_class, text_config, unwrapped
from maskloom.tokenizer.tokenizer import Tokenizer, same_vocabulary

_ROUNDING = 256
"""A model's vocabulary may be rounded up by less than this."""


def _is_encoder(config: Config) -> bool:
    return is_causal(config) is False and kind_of(config) in ("masked", None)


def check_direction(config: Config, shape: RowShape) -> None:
    """Refuse an objective that the model does not suit."""
    has_decoder = kind_of(config) == "encoder-decoder"
    if shape.target_len and not has_decoder:
        raise OptionError(
            f"these targets are for a decoder to write, but this {config.model_type} config is not an "
            "encoder-decoder's. Use a model such as T5, or another objective."
        )
    if has_decoder and not shape.target_len:
        raise OptionError(
            f"this {config.model_type} config is an encoder-decoder's, whose labels are a text for its decoder to "
            "write, and these are not. Use objective=ml.SpanCorruption()."
        )
    if shape.next_token and _is_encoder(config):
        raise OptionError(
            f"next_token=True is for a decoder, but this {config.model_type} config is an encoder's, which scores "
            "each label in its own place. Leave next_token out."
        )
    if shape.next_token or has_decoder:
        return
    if shape.causal and is_causal(config) is False:
        raise OptionError(
            f"the objective is Causal, but this {config.model_type} config is an encoder's: unless rows are packed, "
            "each token sees the one that it is to predict. Use ml.MLM(), or a decoder's config (is_decoder=True)."
        )
    if kind_of(config) == "causal" and not shape.causal:
        raise OptionError(
            f"the objective is not Causal, but this {config.model_type} config is a decoder's: it scores each label "
            "one place early, and sees later tokens only if rows are packed. Use objective=ml.Causal(), or "
            "ml.MLM(next_token=True)."
        )


def check_objective(model: Model, shape: RowShape) -> None:
    """BERT and its kin have a head for each objective, and transformers builds either one on either config."""
    check_direction(model.config, shape)
    name = stock_class(unwrapped(model))
    if shape.causal and name.endswith("ForMaskedLM"):
        raise OptionError(f"{name} does not shift labels, so it would learn to copy. Use AutoModelForCausalLM.")
    if name.endswith(("ForCausalLM", "BertLMHeadModel")) and _is_encoder(model.config):
        raise OptionError(f"{name} shifts labels, but sees ahead. Give is_decoder=True, or use AutoModelForMaskedLM.")


def check_vocabulary(model: Model, tokenizer: Tokenizer, trusts_ids: bool = False) -> None:
    """Refuse ids that the model has no place for, or that mean other tokens to it, unless the caller `trusts_ids`."""
    config: Config = getattr(model, "config", None)
    size = getattr(text_config(config), "vocab_size", None)
    if not isinstance(size, int):
        return
    if (tokenizer.token_flags[size:] & ORDINARY).any():
        raise OptionError(
            f"the data's tokenizer ({tokenizer.name}) has {tokenizer.vocab_size:,} tokens, and the model only "
            f"{size:,}. Build the corpus with the model's own tokenizer, or resize its embeddings first."
        )
    own = None
    if getattr(config, "name_or_path", "") and not trusts_ids:
        with suppress(Error):  # many folders hold weights alone
            own = Tokenizer(config.name_or_path)
    # If the sizes differ, the model was fitted to another tokenizer on purpose.
    if own is not None and abs(size - own.vocab_size) < _ROUNDING:
        smaller, larger = sorted((own, tokenizer), key=lambda each: each.vocab_size)
        if not same_vocabulary(smaller, larger, may_add=True):
            raise OptionError(
                f"the data's tokenizer ({tokenizer.name}) is not that of {config.name_or_path}, so its ids mean other "
                "tokens to the model. Build the corpus with the model's tokenizer. If the model is to learn this one "
                'anew, set model.config.name_or_path = "".'
            )
