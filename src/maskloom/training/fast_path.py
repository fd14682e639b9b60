"""How a run calls its model: the attention, checkpointing and compiling. Each is undone when the run ends."""

import os
from collections.abc import Callable, Iterator
from contextlib import AbstractContextManager, ExitStack, nullcontext

import torch

from maskloom.batch import Examples
from maskloom.errors import OptionError, log, warn
from maskloom.models import attention
from maskloom.models.configs import PACKED_ATTENTION, PACKED_ATTENTION_TYPES, uses_flash
from maskloom.models.kinds import Config, Model, has_own_forward
from maskloom.training.device import PRECISIONS, device_name
from maskloom.training.options import TrainOptions
from maskloom.training.passes import Passes
from maskloom.training.self_check import SelfCheck, failure_of

LONG_RUN = 50_000_000
"""Tokens for each rank, from which compiling is the default on CUDA."""
_MOST_GRAPHS = 256
"""Each stage and size takes a graph for each kind of layer. After its usual 8, torch would quietly stop compiling."""


class FastPath:
    def __init__(self, passes: Passes, options: TrainOptions, rank_tokens: float) -> None:
        self._passes, self._module, self._options = passes, passes.module, options
        backend = os.environ.get("ACCELERATE_DYNAMO_BACKEND", "no").lower()
        self._backend = "inductor" if backend == "no" else backend
        is_worthwhile = backend != "no" or (passes.device.type == "cuda" and rank_tokens >= LONG_RUN)
        self.is_compiled = is_worthwhile if options.compile is None else options.compile
        config = self._module.config
        self._has_flash = config.model_type in PACKED_ATTENTION_TYPES and attention.has_flash(
            passes.device, passes.dtype, _head_width(config)
        )
        passes.has_fixed_shapes = passes.device.type != "cpu" or self._has_flash or self.is_compiled

    def take(self, undoing: ExitStack, rows: Callable[[], Examples]) -> None:
        """Choose the fastest path that gives the plain one's results on a few `rows`."""
        module = self._module
        for each in module.modules():  # a whole model that was compiled in place would lose the targets-only head
            if each._compiled_call_impl:
                undoing.callback(setattr, each, "_compiled_call_impl", each._compiled_call_impl)
                each._compiled_call_impl = None
                self.is_compiled = self._passes.has_fixed_shapes = self._options.compile is not False
        is_checkpointing = any(getattr(each, "gradient_checkpointing", False) for each in module.modules())
        if self._options.gradient_checkpointing and not is_checkpointing:
            _enable_checkpointing(module, undoing)
        choices, checks = self._attentions(), []
        if len(choices) > 1 or self.is_compiled:
            failure = failure_of(lambda: checks.append(SelfCheck(self._passes, rows())))
            if failure:
                warn(f"the model's plain path fails on a small batch ({failure}), so no faster one is tried.")
                choices = choices[-2:][:1]
        for choice, following in zip(choices, [*choices[1:], None], strict=True):
            if choice != module.config._attn_implementation:
                module.set_attn_implementation(choice)
            fault = following and failure_of(checks[0].fault)
            if not fault:
                break
            warn(f"{self._name(choice)} fails the self-check ({fault}). The run uses {self._name(following)} instead.")
        if self.is_compiled:
            undoing.callback(self._uncompile)
            self.try_compiled(lambda: self._compile(undoing) or (checks[0].fault() if checks else None))
        passes, compiled = self._passes, ", compiled" if self.is_compiled else ""
        precision = next(name for name, dtype in PRECISIONS.items() if dtype == passes.dtype)
        path = self._name(module.config._attn_implementation) + compiled
        log.info("training on %s in %s, with %s", device_name(passes.device), precision, path)

    def _attentions(self) -> list[str]:
        """The fastest first. The last is the plain one."""
        config = self._module.config
        own = config._attn_implementation
        can_switch = own == PACKED_ATTENTION or not has_own_forward(self._module)
        if not (self._passes.has_fixed_shapes and config.model_type in PACKED_ATTENTION_TYPES and can_switch):
            return [own]
        flash = [own] if uses_flash(config) else []
        return [*flash, *([PACKED_ATTENTION] if self._has_flash else []), "sdpa", "eager"]

    def _name(self, choice: str | None) -> str:
        if choice != PACKED_ATTENTION:
            return f"{choice} attention"
        return "torch's flash attention" if self._has_flash else "sdpa attention for each sequence"

    def _compile(self, undoing: ExitStack) -> str | None:
        """Each layer by itself, in place. So the weights keep their names, and the head can be given targets alone."""
        layers = list(_layers(self._module))
        undoing.enter_context(torch._dynamo.config.patch(recompile_limit=_MOST_GRAPHS))
        for layer in layers:
            # Code that breaks its graph seldom gains, so it is compiled only on request.
            layer.compile(backend=self._backend, dynamic=False, fullgraph=not self._options.compile)
        return None if layers else "it has no list of layers"

    def try_compiled(self, attempt: Callable[[], str | None]) -> None:
        """If this finds a fault in the compiled model, the run goes on eagerly, unless compiling was asked for."""
        fault = failure_of(attempt)
        if fault and self._options.compile:
            raise OptionError(f"this model can't be compiled here ({fault}). Give --no-compile, or leave compile out.")
        if fault:
            warn(f"this model can't be compiled here ({fault}). The run goes on without compiling.")
            self._uncompile()

    def _uncompile(self) -> None:
        self.is_compiled = False
        for layer in _layers(self._module):
            layer._compiled_call_impl = None

    def eagerly(self) -> AbstractContextManager[object]:
        """For work that is too short to be worth a graph."""
        return torch.compiler.set_stance("force_eager") if self.is_compiled else nullcontext()


def _head_width(config: Config) -> int:
    return int(getattr(config, "head_dim", None) or config.hidden_size // config.num_attention_heads)


def _layers(module: Model) -> Iterator[Model]:
    """The members of the outermost lists of modules."""
    for child in module.children():
        is_layer = isinstance(module, torch.nn.ModuleList) and not isinstance(child, torch.nn.ModuleList)
        yield from [child] if is_layer else _layers(child)


def _enable_checkpointing(module: Model, undoing: ExitStack) -> None:
    if not module.supports_gradient_checkpointing:
        raise OptionError(f"{type(module).__name__} has no gradient checkpointing. Leave that option out.")
    prefix = "activation" if hasattr(module, "activation_checkpointing_enable") else "gradient"  # its earlier name
    getattr(module, f"{prefix}_checkpointing_enable")({"use_reentrant": False})
    undoing.callback(module.disable_input_require_grads)
    undoing.callback(getattr(module, f"{prefix}_checkpointing_disable"))
