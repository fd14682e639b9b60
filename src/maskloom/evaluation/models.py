"""Calling users' models. Nothing here imports torch unless the user has."""

import inspect
import sys
from collections.abc import Iterator, Mapping
from contextlib import ExitStack, contextmanager
from typing import Any

import numpy as np

from maskloom.errors import OptionError
from maskloom.evaluation.batches import Batch


def is_module(model: Any) -> bool:
    return "torch" in sys.modules and isinstance(model, sys.modules["torch"].nn.Module)


@contextmanager
def inference(model: Any) -> Iterator[None]:
    """No gradients and no dropout. Each submodule gets its own mode back."""
    with ExitStack() as stack:
        if "torch" in sys.modules:
            stack.enter_context(sys.modules["torch"].no_grad())
        # Not by `eval()`, which exported graphs refuse. A frozen script has no mode.
        for module in model.modules() if is_module(model) else ():
            if getattr(module, "training", False):
                module.training = False
                stack.callback(setattr, module, "training", True)
        yield


def unwrapped(model: Any) -> Any:
    """The model inside torch.compile, DataParallel or a PEFT adapter."""
    for name in ("_orig_mod", "module"):
        if is_module(inner := getattr(model, name, None)) and len(list(model.children())) == 1:
            return unwrapped(inner)
    return model.get_base_model() if hasattr(model, "get_base_model") else model


def call(model: Any, batch: Batch) -> Any:
    """A torch module gets the ids, on its device, and the mask if it takes one. Any other callable gets the batch."""
    if not is_module(model):
        return model(batch)
    import torch

    device = next((weight.device for weight in model.parameters() if weight.device.type != "meta"), None)
    ids, mask = (_tensor(torch, batch[name]).to(device) for name in ("input_ids", "attention_mask"))
    forward = unwrapped(model).forward
    if hasattr(forward, "schema"):
        names = [argument.name for argument in forward.schema.arguments]
    else:
        parameters = inspect.signature(forward).parameters.values()
        names = ["attention_mask" if each.kind is each.VAR_KEYWORD else each.name for each in parameters]
    return model(ids, **{key: value for key, value in [("attention_mask", mask), ("use_cache", False)] if key in names})


def _tensor(torch: Any, array: Any) -> Any:
    return array if torch.is_tensor(array) else torch.from_numpy(np.array(array, np.int64))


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
        logits = _logits_of(call(model, batch))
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
