"""Calling users' models. Nothing here imports torch unless the user has."""

import inspect
import sys
from collections.abc import Callable, Iterator, Mapping
from contextlib import ExitStack, contextmanager
from functools import partial
from typing import Any

import numpy as np

from maskloom.batch import Batch
from maskloom.errors import OptionError
from maskloom.evaluation.last_token import LastTokenLoader
from maskloom.models.kinds import is_masked, is_module, max_tokens, unwrapped

_INPUTS = {"attention_mask", "token_type_ids", "position_ids"}


@contextmanager
def inference(model: Any) -> Iterator[None]:
    """No gradients and no dropout. Each submodule gets its own mode back."""
    with ExitStack() as stack:
        if "torch" in sys.modules:
            stack.enter_context(sys.modules["torch"].no_grad())
        # Exported graphs refuse `eval()`, so set the flag directly. Frozen TorchScript has no such flag.
        for module in model.modules() if is_module(model) else ():
            if getattr(module, "training", False):
                module.training = False
                stack.callback(setattr, module, "training", True)
        yield


def on_device_of(model: Any, batch: Batch) -> Batch:
    """For a torch module, `batch` as tensors where its first weights are."""
    if not is_module(model):
        return batch
    import torch

    def tensor(array: Any) -> Any:
        return array if torch.is_tensor(array) else torch.from_numpy(np.array(array, np.int64))

    device = next((weight.device for weight in model.parameters() if weight.device.type != "meta"), None)
    return {name: tensor(array).to(device) for name, array in batch.items()}


def bind(model: Any, batch: Any) -> Callable[[], Any]:
    """A function that calls the model. A torch module gets the inputs that it accepts; a function gets the batch."""
    if not is_module(model):
        return partial(model, batch)
    if not isinstance(batch, Mapping):
        first = batch[0] if isinstance(batch, tuple | list) else batch
        if not isinstance(first, Mapping):
            return bind(model, {"input_ids": first})
        batch = first
    if "input_ids" not in batch:
        raise OptionError(f"this batch has {list(batch)} and no input_ids. Give a function that calls the model on it.")
    names = argument_names(model)
    inputs = on_device_of(model, {name: batch[name] for name in ("input_ids", *(names & _INPUTS)) if name in batch})
    options = {"use_cache": False} if "use_cache" in names else {}
    return partial(model, inputs.pop("input_ids"), **inputs, **options)


def argument_names(model: Any) -> set[str]:
    forward = unwrapped(model).forward
    if hasattr(forward, "schema"):
        return {argument.name for argument in forward.schema.arguments}
    parameters = inspect.signature(forward).parameters.values()
    return {"attention_mask" if each.kind is each.VAR_KEYWORD else each.name for each in parameters}


def scored_logits(model: Any, batch: Batch, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """float32 [N, V]: the logits at each row and place. Where the model names its head, no others are computed."""
    shape = tuple(batch["input_ids"].shape)
    narrowed = False

    def narrow(head: Any, arguments: tuple[Any, ...]) -> tuple[Any, ...] | None:
        nonlocal narrowed
        if not arguments or tuple(arguments[0].shape[:-1]) != shape:
            return None
        narrowed = True
        return arguments[0][rows.tolist(), places.tolist()][None], *arguments[1:]

    with ExitStack() as stack:
        # Narrowing the head's input keeps whatever the model does after it, such as scaling or capping.
        if is_module(head := _head(model)):
            stack.callback(head.register_forward_pre_hook(narrow).remove)
        logits = _logits_of(bind(model, batch)())
    found = tuple(logits.shape)
    if narrowed and found[:-1] == (1, len(rows)):
        return _floats(logits[0])
    if len(found) == 3 and found[:2] == shape:
        return _floats(
            logits[rows, places] if isinstance(logits, np.ndarray) else logits[rows.tolist(), places.tolist()]
        )
    if found[:-1] == tuple(batch["labels"].shape) == shape[:1]:
        return _floats(logits)[rows]
    raise OptionError(
        f"the model gave an array of shape {list(found)} for ids of shape {list(shape)}. "
        f"It must give logits of shape [{shape[0]}, {shape[1]}, vocabulary]."
    )


def _head(model: Any) -> Any:
    # A hook inside a compiled model would be ignored, or compiled anew for every batch.
    plain = is_module(model) and not hasattr(model, "_orig_mod") and hasattr(model, "get_output_embeddings")
    return model.get_output_embeddings() if plain else None


def _logits_of(output: Any) -> Any:
    if isinstance(output, Mapping):
        logits = output.get("logits", output.get("prediction_logits"))
    else:
        logits = output[0] if isinstance(output, tuple | list) and output else getattr(output, "logits", output)
    if not hasattr(logits, "shape"):
        raise OptionError(
            f"the model gave a {type(output).__name__} with no logits. Give a model with a language-model head, "
            "as from AutoModelForCausalLM or AutoModelForMaskedLM, or a function that returns its logits."
        )
    return logits


def _floats(logits: Any) -> np.ndarray:
    return np.asarray(logits.detach().float().cpu() if hasattr(logits, "float") else logits, np.float32)


def check_fit(model: Any, loader: LastTokenLoader) -> None:
    """Refuse rows on which a torch module would crash, or get a score that means nothing."""
    inner = unwrapped(model)
    if hasattr(getattr(inner, "config", None), "model_type"):
        _check_config(inner, loader)
    if loader.masked and "attention_mask" not in argument_names(model) and loader._has_padding():
        raise OptionError(
            f"{type(model).__name__} takes no attention_mask, so it would attend to padding. "
            "Use batch_size=1 without pad_to, or give a function that passes the mask on."
        )


def _check_config(model: Any, loader: LastTokenLoader) -> None:
    config, name = model.config, type(model).__name__
    if getattr(config, "is_encoder_decoder", False):
        raise OptionError(f"{name} is an encoder-decoder. Give a causal or a masked language model.")
    masked = is_masked(config)
    if masked is not None and masked != loader.masked:
        kinds = ("causal", "masked")
        raise OptionError(
            f"{name} is a {kinds[masked]} model, and this loader makes {kinds[loader.masked]} rows. "
            f"Give the loader masked={masked} and the model's own tokenizer."
        )
    limit, width = max_tokens(model), loader.pad_to or loader.longest
    if limit and width > limit:
        raise OptionError(f"{name} takes {limit} tokens, and rows have {width}. Set seq_len and pad_to to {limit}.")
    size = getattr(config, "vocab_size", None)
    if size and (highest := max(int(loader._batch(n)["input_ids"].max()) for n in range(len(loader)))) >= size:
        raise OptionError(
            f"{name} knows {size:,} tokens, and a row has id {highest}. Use the model's own tokenizer and pad_id."
        )
