"""A run's device, precision and processes."""

import os
import secrets
import time
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path

import accelerate
import torch
from accelerate.utils import broadcast_object_list, gather_object

from maskloom.errors import OptionError
from maskloom.models.kinds import Model
from maskloom.training.options import TrainOptions
from maskloom.training.self_check import attending

PRECISIONS = {"fp32": torch.float32, "bf16": torch.bfloat16, "fp16": torch.float16}
_SECONDS_TO_SEE = 5
"""How long a network's disk may take to show another machine's file."""


def new_accelerator(options: TrainOptions, output: str | os.PathLike[str]) -> accelerate.Accelerator:
    """For the processes, the device and the trackers. The model is not given to it, so it sets no precision."""
    for name in ("FSDP", "DeepSpeed", "Megatron_LM", "parallelism_config"):
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise OptionError(
                f"the launcher asks for {name}, and a run's checkpoints need the whole model on each process. "
                "Launch without it, or use ml.hf.Trainer."
            )
    trackers = [options.report_to] if isinstance(options.report_to, str) else list(options.report_to or ())
    try:
        accelerator = accelerate.Accelerator(
            cpu=not (torch.cuda.is_available() or torch.backends.mps.is_available()),
            log_with=trackers or None,
            project_dir=Path(output).expanduser() / "logs",
        )
    except ValueError as error:
        raise OptionError(f"Accelerate can't start with these options: {error}") from error
    if len(accelerator.log_with) < len(set(trackers)):
        raise OptionError(f"report_to={trackers}, but not all of these are installed. Install them with pip.")
    return accelerator


def precision_of(options: TrainOptions, device: torch.device) -> torch.dtype:
    # A launcher says "no" where nobody chose, so that is no choice of float32.
    asked = os.environ.get("ACCELERATE_MIXED_PRECISION", "no").lower().replace("no", "auto")
    asked = asked if options.precision == "auto" else options.precision
    has_bf16 = device.type == "cuda" and torch.cuda.is_bf16_supported(including_emulation=False)
    if asked == "auto":
        return torch.bfloat16 if has_bf16 else torch.float32
    if asked not in PRECISIONS:
        raise OptionError(f"the launcher asks for {asked}, which a run does not have. Give --precision bf16 or fp32.")
    can_cast = device.type != "mps" or torch.backends.mps.is_macos_or_newer(14, 0)
    if asked == "bf16" and not (has_bf16 if device.type == "cuda" else can_cast):
        raise OptionError(f"{device_name(device)} has no bf16. Give --precision fp16 or fp32.")
    return PRECISIONS[asked]


def device_name(device: torch.device) -> str:
    return torch.cuda.get_device_name(device) if device.type == "cuda" else f"the {device.type.upper()}"


@contextmanager
def using_tf32(is_wanted: bool) -> Iterator[None]:
    """By the older flag, which sets the newer one too. torch raises an error where it finds them at odds."""
    matmul = torch.backends.cuda.matmul
    changes = is_wanted and matmul.fp32_precision != "tf32"
    if changes:
        matmul.allow_tf32 = True
    try:
        yield
    finally:
        if changes:
            matmul.allow_tf32 = False


def check_shared_disk(accelerator: accelerate.Accelerator, folder: Path) -> None:
    """Only the main process writes the run's folder, and all must read its checkpoints. Every rank calls this."""
    if accelerator.num_processes == 1:
        return
    mark = folder / f".{secrets.token_hex(8)}"
    with ExitStack() as stack:
        if accelerator.is_main_process:
            mark.touch()
            stack.callback(mark.unlink)
        (name,) = broadcast_object_list([mark.name])
        deadline = time.monotonic() + _SECONDS_TO_SEE
        while not (folder / name).exists() and time.monotonic() < deadline:
            time.sleep(0.2)
            for path in (folder.parent, folder):  # listing refreshes what NFS remembers of a folder
                with suppress(OSError):
                    os.listdir(path)
        sees = gather_object([(folder / name).exists()])
    if not all(sees):
        raise OptionError(
            f"{folder}: rank {sees.index(False)} does not see the folder that rank 0 writes, so it could not resume. "
            "Give an output on a disk that all the machines share."
        )


@contextmanager
def restoring(module: Model, accelerator: accelerate.Accelerator) -> Iterator[Callable[[], None]]:
    """Yields a function that gives the module its own attention back. It is also called on leaving."""
    with ExitStack() as stack:
        stack.enter_context(attending(module, module.config._attn_implementation))
        try:
            yield stack.close
        finally:
            for tracker in accelerator.trackers:
                tracker.finish()
