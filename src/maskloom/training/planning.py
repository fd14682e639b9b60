"""Making a run's plan from its options, so that it goes on smoothly from any plan that the run had before."""

import math
from dataclasses import replace

import numpy as np

from maskloom.errors import OptionError, check_int
from maskloom.loader.loader import Loader
from maskloom.training.options import TrainOptions
from maskloom.training.plan import RunPlan, Turn
from maskloom.training.run_state import Method, RunState

WARMUP_SHARE = 0.06


def plan_training(
    options: TrainOptions,
    method: Method,
    step_rows: int,
    loader: Loader,
    text_per_row: float,
    saved: RunState | None,
) -> RunPlan:
    """`saved` is the state that the run goes on from, if there is one. A longer run keeps its warm-up."""
    begun = saved.plan if saved else None
    step_rows = begun.step_rows if begun else step_rows
    if loader.stage_positions:
        if options.steps or options.tokens or options.epochs:
            raise OptionError("the recipe's stages set the run's length. Leave out tokens, epochs and steps.")
        positions = loader.stage_positions
        tokens = [sum(account.used for account in stage.stream.accounts.values()) for stage in loader.run.stages]
        progress = (np.cumsum([0, *tokens]) * positions[1] / tokens[0]).tolist()
    else:
        positions = [0, check_int("the run's rows", _rows(options, step_rows, loader.num_rows, text_per_row), 1, 2**61)]
        progress = list(map(float, positions))
    if options.warmup_steps is not None:
        warmup = options.warmup_steps * step_rows
    else:
        warmup = begun.warmup if begun else round(WARMUP_SHARE * progress[-1] / step_rows) * step_rows
    plan = RunPlan(
        step_rows=step_rows,
        warmup=warmup,
        rates=_stage_rates(options, method, len(positions) - 1),
        schedule=method.schedule,
        decay_start=max(warmup, round((1 - method.decay_share) * progress[-1]) if method.schedule == "wsd" else 0),
        positions=positions,
        progress=progress,
    )
    return _joined(plan, saved) if saved and saved.step else plan


def first_step_rows(loader: Loader, options: TrainOptions, ranks: int) -> int:
    return loader.run.stages[0].first_batch_size * ranks * options.grad_accum_steps


def _stage_rates(options: TrainOptions, method: Method, stages: int) -> list[float]:
    rates = method.learning_rate
    if options.learning_rate is not None and len(rates) not in (1, stages):
        raise OptionError(f"learning_rate has {len(rates)} rates for {stages} stage(s). Give one, or one for each.")
    return [rates[min(stage, len(rates) - 1)] for stage in range(stages)]


def _joined(plan: RunPlan, saved: RunState) -> RunPlan:
    """The plan, changed so that its rate goes on from that of the last step."""
    begun, here = saved.plan, saved.plan.progress_at(saved.position)
    plan, left = replace(plan, turn=begun.turn), plan.progress[-1] - here
    if plan.schedule == begun.schedule == "wsd":  # steps that were taken at the peak can't be part of the decay
        held_until = min(math.ceil(begun.progress_at(saved.step_start)), begun.decay_start)
        plan = replace(plan, decay_start=max(plan.decay_start, held_until))
    rate = begun.rate_at(saved.step_start)
    if left <= 0 or math.isclose(rate, plan.rate_at(saved.step_start)):
        return plan
    return replace(plan, turn=Turn(here, min(plan.warmup, left / 2), rate))


def _rows(options: TrainOptions, step_rows: int, epoch_rows: int | None, text_per_row: float) -> int:
    if options.steps:
        return int(options.steps * step_rows)
    if options.tokens:
        return math.ceil(int(options.tokens) / text_per_row)
    if epoch_rows is None:
        raise OptionError("a Mix has no epochs. Give the length as tokens or steps, as in --tokens 50M.")
    return math.ceil((options.epochs or 1) * epoch_rows)
