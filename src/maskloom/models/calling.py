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
from maskloom.frameworks.convert import Array
from maskloom.models.kinds import Model, is_module, unwrapped

_INPUTS = {"attention_mask", "token_type_ids", "position_ids"}


@contextmanager
def inference(model: Model) -> Iterator[None]:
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


def on_device_of(model: Model, batch: Batch) -> Batch:
    """For a torch module, `batch` as tensors where its first weights are."""
    if not is_module(model):
        return batch
    import torch

    device = next((weight.device for weight in model.parameters() if weight.device.type != "meta"), None)
    tensors = {name: each if torch.is_tensor(each) else np.array(each, np.int64) for name, each in batch.items()}
    return {name: torch.as_tensor(each).to(device) for name, each in tensors.items()}


def bind(model: Model, batch: Any) -> Callable[[], Any]:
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


def argument_names(model: Model) -> set[str]:
    forward = unwrapped(model).forward
    if hasattr(forward, "schema"):
        return {argument.name for argument in forward.schema.arguments}
    parameters = inspect.signature(forward).parameters.values()
    return {"attention_mask" if each.kind is each.VAR_KEYWORD else each.name for each in parameters}


def scored_logits(model: Model, batch: Batch, rows: np.ndarray, places: np.ndarray) -> np.ndarray:
    """float32 [N, V]: the logits at each row and place. Where the model names its head, no others are computed."""
    shape = tuple(batch["input_ids"].shape)
    narrowed = False
    # A hook inside a compiled model would be ignored, or compiled anew for every batch.
    plain = is_module(model) and not hasattr(model, "_orig_mod") and hasattr(model, "get_output_embeddings")
    head: Model = model.get_output_embeddings() if plain else None

    def narrow(head: Model, arguments: tuple[Array, ...]) -> tuple[Array, ...] | None:
        nonlocal narrowed
        if not arguments or tuple(arguments[0].shape[:-1]) != shape:
            return None
        narrowed = True
        return arguments[0][rows.tolist(), places.tolist()][None], *arguments[1:]

    with ExitStack() as stack:
        # Narrowing the head's input keeps whatever the model does after it, such as scaling or capping.
        if is_module(head):
            stack.enter_context(head.register_forward_pre_hook(narrow))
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
