"""How many optimizer steps a run has left."""

import numbers
from collections.abc import Iterable, Mapping, Sized
from dataclasses import dataclass

from maskloom.batch import Batch
from maskloom.errors import OptionError, check_int
from maskloom.loader.loader import Loader


@dataclass(frozen=True, kw_only=True)
class StepPlan:
    """What `plan_steps` returns. A field is None if it can't be known."""

    steps: int
    """Optimizer steps to run now."""
    epochs: int | None
    """How many loops over the loader those steps take. The first and the last may be partial."""
    steps_per_epoch: int | None
    """Optimizer steps in a whole epoch."""
    dropped_batches: int | None
    """Batches left over at the end of each whole epoch, too few for another optimizer step."""
    rows: int | None
    """Rows in those steps, over all ranks, without filler."""
    tokens: int | None
    """`rows` × `seq_len`, so padding included."""


def plan_steps(
    loader_or_length: int | Sized | Iterable[Batch],
    initial_step: int = 0,
    num_steps: int | None = None,
    max_steps: int | None = None,
    num_epochs: int | None = None,
    steps_per_epoch: int | None = None,
    grad_accum_steps: int = 1,
) -> StepPlan:
    """Count the optimizer steps to run now: the least that `num_steps`, `num_epochs` and `max_steps` allow.

    `num_steps` and `num_epochs` count from now, and `max_steps` allows `max_steps - initial_step` more.
    `steps_per_epoch` is in batches, and defaults to the loader's length. An epoch has `batches // grad_accum_steps`
    steps. A loader with stages needs none of the limits, since the end of its last stage is one.
    """
    initial_step = check_int("initial_step", initial_step)
    grad_accum_steps = check_int("grad_accum_steps", grad_accum_steps, 1)
    length = _length(loader_or_length)
    batches = length if steps_per_epoch is None else check_int("steps_per_epoch", steps_per_epoch, 1)
    if batches and length and batches > length:
        raise OptionError(f"steps_per_epoch={batches} is more than the loader's {length:,} batches. Lower it.")
    if batches and batches < grad_accum_steps:
        raise OptionError(
            f"grad_accum_steps={grad_accum_steps} is more than the {batches:,} batches of an epoch, which would have "
            "no step. Lower it, or batch_size."
        )
    per_epoch, dropped = divmod(batches, grad_accum_steps) if batches else (None, None)

    candidates = loader_or_length, getattr(loader_or_length, "dataset", None)  # a torch DataLoader may hold ours
    loader = next((found for found in candidates if isinstance(found, Loader)), None)
    limits = []
    if loader is not None and not loader.run.repeats:
        limits.append(loader.rest_of_epoch().countdown // grad_accum_steps)
    if num_steps is not None:
        limits.append(check_int("num_steps", num_steps))
    if max_steps is not None:
        limits.append(max(0, check_int("max_steps", max_steps) - initial_step))
    if num_epochs is not None:
        num_epochs = check_int("num_epochs", num_epochs)
        if per_epoch is None:
            raise OptionError(f"num_epochs={num_epochs}, but this loader has no length. Give steps_per_epoch too.")
        limits.append(num_epochs * per_epoch)
    if not limits:
        raise OptionError("nothing ends this run. Give num_steps, max_steps or num_epochs.")
    steps = min(limits)

    epochs = None if per_epoch is None else -(-steps // per_epoch)
    rows = tokens = None
    if loader is not None and (length is None or batches == length or not loader.run.repeats):
        loops, rows, tokens = _amounts(loader, steps, grad_accum_steps)
        epochs = epochs if length is None else loops
    elif loader is not None and loader.last == "drop":  # else it depends on how the loop cuts its epochs short
        rows = steps * grad_accum_steps * loader.batch_size * loader.world_size
        tokens = rows * loader.seq_len
    return StepPlan(
        steps=steps, epochs=epochs, steps_per_epoch=per_epoch, dropped_batches=dropped, rows=rows, tokens=tokens
    )


def _length(loader: int | Sized | Iterable[Batch]) -> int | None:
    if isinstance(loader, numbers.Number):
        return check_int("loader_or_length", loader, 1)
    is_loader = isinstance(loader, Iterable) or hasattr(loader, "__len__")
    if not is_loader or isinstance(loader, str | bytes | Mapping):
        raise OptionError(f"loader_or_length must be a loader or its number of batches, not a {type(loader).__name__}.")
    try:
        length = len(loader) if isinstance(loader, Sized) else None
    except (TypeError, NotImplementedError):
        return None
    if length == 0:
        raise OptionError('loader_or_length is an empty loader. Lower the batch size, or give it last="pad".')
    return length


def _amounts(loader: Loader, steps: int, grad_accum_steps: int) -> tuple[int, int, int]:
    """The loops, rows and tokens that `steps` take, from the loader's position."""
    rest, epoch = loader.rest_of_epoch(), loader.schedule(0)
    first, per_epoch = min(steps, rest.countdown // grad_accum_steps), epoch.countdown // grad_accum_steps
    whole, last = divmod(steps - first, per_epoch)
    rows = tokens = 0
    for schedule, own_steps, times in ((rest, first, 1), (epoch, per_epoch * bool(whole), whole), (epoch, last, 1)):
        for step_range, batches in schedule.divide(range(own_steps * grad_accum_steps)):
            own_rows = times * step_range.rows(len(batches))
            rows, tokens = rows + own_rows, tokens + own_rows * loader.run.stages[step_range.stage].shape.seq_len
    return (steps > 0) + whole + (last > 0), rows, tokens
