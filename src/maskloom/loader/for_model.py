"""What a Loader chooses for a model. `ml.hf.Trainer` and `maskloom train` choose by this too."""

from dataclasses import replace
from typing import Any

from maskloom.errors import OptionError
from maskloom.formats.records import Records
from maskloom.layouts import HuggingFace, Layout, as_layout
from maskloom.models import configs, kinds
from maskloom.models.kinds import Model, config_of, kind_of, max_tokens
from maskloom.objectives import MLM, Causal, Objective, SpanCorruption
from maskloom.recipe import Options, Recipe
from maskloom.rows import Chunks, Sentences
from maskloom.stream.mix import Data, corpora_of, parts_of

USUAL_LENGTH = 512

_OBJECTIVES: dict[str, Objective] = {"masked": MLM(), "causal": Causal(), "encoder-decoder": SpanCorruption()}


def inner_model(model: Model) -> Model:
    """The Hugging Face model inside any wrappers that only pass a call on."""
    inner = kinds.unwrapped(model) if kinds.is_module(model) and not kinds.prompt_length(model) else model
    if not (kinds.is_module(inner) and config_of(inner)):
        raise OptionError(
            f"model= takes a Hugging Face model, such as AutoModelForMaskedLM.from_pretrained gives, and this is a "
            f"{type(model).__name__}. For any other, leave it out and give seq_len, objective and layout yourself."
        )
    return inner


def layout_for(model: Model, given: str | Layout) -> Layout:
    """The `hf` layout gets the model's config, and its real dtype where the config names another."""
    layout = as_layout(given)
    if not isinstance(layout, HuggingFace) or layout.config is not None:
        return layout
    layout = replace(layout, config=model.config)
    dtype = getattr(model, "dtype", None) or next(model.parameters()).dtype
    if layout.dtype is None and f"torch.{layout.dtype_name}" != str(dtype) and dtype.itemsize > 1:
        layout = replace(layout, dtype=dtype)
    return layout


def defaults_for(model: Model, data: Data, given: Options) -> Options:
    """The options that suit the model, for those that neither `given` nor a loaded state sets."""
    recipe, kind = Recipe(**given), kind_of(model.config, model)
    defaults: dict[str, Any] = {"framework": "torch"}
    device = next(model.parameters()).device
    if given.get("framework", "torch") == "torch" and device.type not in ("cpu", "meta"):
        defaults["device"] = device
    first = next(iter(parts_of(data).values()))
    has_masks = isinstance(first, Records) and first.shape.max_predictions and not first.shape.causal
    stages = [recipe.in_stage(stage) for stage in recipe.stages or ()] or [recipe]
    if any(stage.objective is None for stage in stages) and not (has_masks and kind == "masked"):
        defaults["objective"] = _usual_objective(model, kind)
    if corpora_of(data):
        defaults["seq_len"] = min(USUAL_LENGTH, max_tokens(model) or USUAL_LENGTH)
        lengths = [stage.seq_len or defaults["seq_len"] for stage in stages if stage.rows is None]
        if lengths:
            packs = kind != "encoder-decoder" and _can_pack(model, max(lengths))
            defaults["rows"] = Sentences(pack=True) if packs else Chunks(across_documents=True)
    return defaults


def _usual_objective(model: Model, kind: str | None) -> Objective:
    if kind is None:
        raise OptionError(
            f"nothing tells whether {type(model).__name__} is a masked or a causal language model. "
            "Give objective=ml.MLM() or objective=ml.Causal()."
        )
    if kind == "causal" and kinds.is_causal(model.config) is False:  # a decoder that was made an encoder
        return MLM(next_token=True)
    return _OBJECTIVES[kind]


def _can_pack(model: Model, seq_len: int) -> bool:
    from maskloom.models.packing_trial import CHECK_LENGTH, Finding, try_packing

    status = configs.packing_verdict(model.config, seq_len, by_type=True).status
    if status == "leaks" or (status == "proven" and not kinds.has_own_forward(model)):
        return status == "proven"
    if try_packing(model, HuggingFace(model.config), CHECK_LENGTH) != Finding():
        return False
    configs.record_check(model.config)
    return True
