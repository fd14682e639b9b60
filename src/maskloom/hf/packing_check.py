"""`ml.hf.check_packing`."""

from maskloom.errors import OptionError, check_int
from maskloom.layouts import HuggingFace
from maskloom.models import configs
from maskloom.models.kinds import Model, config_of, is_module
from maskloom.models.packing_trial import CHECK_LENGTH, SHORTEST, Finding, try_packing


def check_packing(model: Model, *, seq_len: int = CHECK_LENGTH) -> None:
    """Raise an `OptionError` unless the model gives packed sequences the logits that they get alone.

    After that, loaders in this process may pack for the model's config. The check sees no further than
    `seq_len`, so give your own if the model has windows or chunks that its config does not name in the usual way.
    """
    config = config_of(model)
    if config is None or not is_module(model):
        raise OptionError(f"check_packing takes a Hugging Face model, not a {type(model).__name__}.")
    seq_len = check_int("seq_len", seq_len, SHORTEST)
    feature = configs.leaky_feature(config, seq_len)
    finding = Finding(feature) if feature else try_packing(model, HuggingFace(config), seq_len)
    if finding.doubt:
        raise OptionError(f"{type(model).__name__} can't be checked: {finding}. Use pack=False.")
    if finding.fault:
        raise OptionError(f"{type(model).__name__} can't keep packed sequences apart: {finding}. Use pack=False.")
    configs.record_check(config)
