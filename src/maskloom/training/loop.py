"""The training loop: steps, evaluations and checkpoints, and the model that it keeps in the end."""

import json
import math
import shlex
import signal
import threading
import time
from collections.abc import Iterator
from contextlib import closing, contextmanager
from dataclasses import dataclass
from datetime import timedelta
from itertools import islice
from pathlib import Path

import torch
from accelerate import Accelerator
from safetensors.torch import load_file, save_file

from maskloom.errors import Error, log
from maskloom.kernels.randomness import root_key
from maskloom.progress import progress_bar
from maskloom.training import upgrade_run
from maskloom.training.data import TrainingBatches
from maskloom.training.folder import RunFolder, checked_checkpoint
from maskloom.training.held_out import HeldOut
from maskloom.training.model import ModelSource
from maskloom.training.optimizer import load_optimizer, new_optimizer, save_optimizer
from maskloom.training.options import TrainOptions
from maskloom.training.report import RunReport
from maskloom.training.run_state import Finished, Losses, RunState
from maskloom.training.saved_recipe import RECIPE
from maskloom.training.step import Stepper
from maskloom.training.watch import Watch

SAVE_SECONDS = 900
"""Seconds between checkpoints, unless `save_every` is given."""
EVALUATIONS = 10
"""In a run, unless `eval_every` is given."""
_SPEEDS = 100
_BEST = "best.safetensors"


@dataclass(kw_only=True)
class Loop:
    accelerator: Accelerator
    folder: RunFolder
    source: ModelSource
    batches: TrainingBatches
    held_out: HeldOut
    options: TrainOptions
    state: RunState
    given_sizes: list[bool]

    def __post_init__(self) -> None:
        self.loader, self.module = self.batches.loader, self.source.module
        self.report = RunReport(self.source, self.loader, self.options, self.state)
        self.optimizer = new_optimizer(self.module, self.state.method)
        run_tokens = self.state.plan.progress[-1] * self.loader.run.stages[0].shape.seq_len
        self.stepper = Stepper(
            self.accelerator, self.module, self.optimizer, self.loader, self.options, self.given_sizes, run_tokens
        )
        self._best_weights: dict[str, torch.Tensor] = {}
        """Those of `state.best`, on the CPU."""
        self._last_rows = range(self.state.plan.step_rows)

    # Starting

    def score_starting_weights(self) -> None:
        """Call this before loading a checkpoint. If other text is scored now, the earlier losses no longer compare."""
        state = self.state
        if state.before is None or state.scored not in (None, self.held_out.digest):
            state.before, state.latest, state.best = self._losses(step=0, position=0), None, None
        state.scored = self.held_out.digest

    def load_checkpoint(self, path: Path) -> None:
        state = self.state
        if state.best is not None and state.best.position <= state.plan.positions[-2]:  # a stage was added
            state.best = None
        with checked_checkpoint(path):
            if upgrade_run.is_earlier(path):
                state.scaler = upgrade_run.load_checkpoint(path, self.module, self.optimizer)
            else:
                self.source.load_weights(path)
                load_optimizer(path, self.optimizer, self.module)
            if state.best is not None:
                self._best_weights = self._weights() if state.best.step == state.step else load_file(path / _BEST)
        if state.scaler and self.stepper.scaler:
            self.stepper.scaler.load_state_dict(state.scaler)

    # Steps

    def take_steps(self, shows_progress: bool) -> None:
        state, plan, loader, options = self.state, self.state.plan, self.loader, self.options
        state.skipped = sorted({*state.skipped, *((rows.start, rows.stop) for rows in options.skip)})
        self.accelerator.init_trackers(self.folder.path.name)
        if not state.step and state.before is not None:
            self._record_losses(state.before)
        watch = Watch(state, loader, self.source.is_untrained)
        pace, saved_at = _Pace(state, loader.position), time.monotonic()
        with (
            _catching_signals() as signals,
            progress_bar("training", status=pace.status, say=log.info, enabled=shows_progress) as show,
            closing(self.batches.until(plan.end, options.skip)) as stream,
        ):
            while (start := self._past_skipped_rows()) < plan.end:
                self._keep_if_decay_begins(start)
                batches = list(islice(stream, options.grad_accum_steps))
                is_late = options.save_every is None and time.monotonic() - saved_at > SAVE_SECONDS
                tokens = sum(self.batches.count_text(batch.rows) for batch in batches)
                # Seeding dropout by position means that a resumed run needs no saved random state.
                self.stepper.backward(batches, root_key(loader.recipe.seed, f"dropout/{start}/{loader.rank}"))
                # These are summed over the ranks, so that all make the same decisions.
                loss, norm, targets, (all_tokens, is_due, stops) = self.stepper.totals(tokens, is_late, len(signals))
                if targets:
                    self._update(loss, norm, start)
                    pace.loss = loss
                    state.step, state.tokens = state.step + 1, state.tokens + int(all_tokens)
                    state.step_start = start
                    watch.note(pace.loss)
                    self._record(loss=pace.loss, learning_rate=plan.rate_at(start), grad_norm=norm)
                    is_due = is_due or bool(options.save_every and state.step % options.save_every == 0)
                self.optimizer.zero_grad()
                pace.move_to(self._position)
                if targets and loader.position < plan.end and self._is_time_to_evaluate(start):
                    with pace.paused():
                        self.evaluate()
                show(round(plan.progress_at(pace.position)), round(plan.progress[-1]))
                if loader.world_size == 1:  # several ranks hear of a late signal with the next step's totals
                    stops = len(signals)
                if stops or (is_due and loader.position < plan.end):
                    with pace.paused():
                        self._save_checkpoint()
                    saved_at = time.monotonic()
                if stops:
                    log.info("stopped and saved at step %s. Rerun the command to go on.", f"{state.step:,}")
                    raise KeyboardInterrupt if signal.SIGINT in signals else SystemExit(128 + signal.SIGTERM)
            self._check_weights()
            if state.latest is None or state.latest.step != state.step:
                self.evaluate()
            self._save_checkpoint()

    def _update(self, loss: float, norm: float, start: int) -> None:
        """The optimizer's step, unless the gradients would spoil the weights."""
        scaler = self.stepper.scaler
        self._last_rows = range(start, self.loader.position)
        if not math.isfinite(loss):
            raise self._divergence(f"the loss is {loss}")
        if not (math.isfinite(norm) or scaler):  # under fp16, such a step is skipped, and the scale lowered
            raise self._divergence("the gradient is not finite")
        for group in self.optimizer.param_groups:
            group["lr"] = self.state.plan.rate_at(start)
        if math.isfinite(norm):
            self.optimizer.step()

    def _keep_if_decay_begins(self, start: int) -> None:
        state, plan = self.state, self.state.plan
        begins = plan.schedule == "wsd" and plan.decays_at(start) and not plan.decays_at(state.step_start)
        if begins and state.step and state.held_step != state.step:
            state.held_step = state.step
            self._save_checkpoint()

    def _past_skipped_rows(self) -> int:
        """Seek past steps whose rows are all skipped. In other steps, the skipped rows become padding."""
        loader = self.loader
        while loader.position < self.state.plan.end:
            after = loader.rest_of_epoch().position_after(self.options.grad_accum_steps)
            if not any(rows.start <= loader.position and after <= rows.stop for rows in self.options.skip):
                break
            loader.seek(after)
        return loader.position

    def _divergence(self, what: str) -> Error:
        rows, recipe = self._last_rows, shlex.quote(str(self.folder.path / RECIPE))
        return Error(
            f"{what} in the step at position {rows.start:,}, so the run stops. Nothing of that step was saved.\n"
            f"See the rows: maskloom show --config {recipe} --position {rows.start} --count {len(rows)}\n"
            f"Pass over them: rerun with --skip {rows.start}:{rows.stop}\n"
            "If it happens again, start a run with a lower --learning-rate, or with --precision fp32."
        )

    @property
    def _position(self) -> int:
        return min(self.loader.position, self.state.plan.end)

    def _record(self, **values: float) -> None:
        values = {name: value for name, value in values.items() if math.isfinite(value)}  # JSON has no others
        values = {"position": self._position, "tokens": self.state.tokens, **values}
        self.folder.log({"step": self.state.step, **values})
        self.accelerator.log(values, step=self.state.step)

    # Evaluations

    def _is_time_to_evaluate(self, start: int) -> bool:
        if self.options.eval_every:
            return self.state.step % self.options.eval_every == 0
        before, after = (int(EVALUATIONS * self.state.plan.share_at(place) + 1e-9) for place in (start, self._position))
        return after > before

    def evaluate(self) -> None:
        state = self.state
        state.latest = latest = self._losses(state.step, self._position)
        is_in_last_stage = latest.position > state.plan.positions[-2]
        lowest = state.best.overall if state.best and state.best.overall is not None else math.inf
        if is_in_last_stage and latest.overall is not None and latest.overall < lowest:
            state.best, self._best_weights = latest, self._weights()
        self._record_losses(latest)

    def _losses(self, step: int, position: int) -> Losses:
        tokens = self.state.sizes.scored_tokens
        sums = {name: self.stepper.score(self.held_out.batches(name, tokens)) for name in self.held_out.loaders}
        overall = [sum(sums[name][index] for name in self.held_out.overall) for index in range(2)]
        means = {name: total / count for name, (total, count) in {**sums, "": overall}.items() if count}
        means = {name: mean for name, mean in means.items() if math.isfinite(mean)}
        return Losses(step=step, position=position, overall=means.pop("", None), parts=means)

    def _record_losses(self, losses: Losses) -> None:
        values = {} if losses.overall is None else {"held_out_loss": losses.overall}
        values |= {f"held_out_loss/{name}": loss for name, loss in losses.parts.items()}
        if values:
            self._record(**values)
        self.folder.write_files(lambda staged: self.report.write_page(staged, self.folder.new_metrics(), None))

    # Saving

    def _weights(self) -> dict[str, torch.Tensor]:
        """A copy on the CPU of all that training changes. Tied weights come once."""
        trained = {name: values for name, values in self.module.named_parameters() if values.requires_grad}
        stored = self.module.state_dict()
        trained |= {name: values for name, values in self.module.named_buffers() if name in stored}
        return {name: values.detach().to("cpu", copy=True).contiguous() for name, values in trained.items()}

    def _check_weights(self) -> None:
        (broken,) = self.stepper.sums([sum(~weights.isfinite().all() for weights in self.module.parameters())])
        if broken:
            raise self._divergence("the weights are not finite")

    def _save_checkpoint(self) -> None:
        self._check_weights()
        state, scaler = self.state, self.stepper.scaler
        # The last step's rows past the end were blanked. Seek back, so that a longer run trains on them.
        self.loader.seek(min(self.loader.position, max(state.plan.end, state.position)))
        state.loader, state.scaler = self.loader.state_dict(), scaler.state_dict() if scaler else {}

        def write(staged: Path) -> None:
            self._write_model(staged)
            save_optimizer(staged, self.optimizer, self.module)
            if state.best is not None and state.best.step != state.step:
                save_file(self._best_weights, staged / _BEST)

        self.folder.save_checkpoint(state, write)

    def _write_model(self, folder: Path) -> None:
        self.source.save(folder, max(stage.shape.seq_len for stage in self.loader.run.stages))
        if self.loader.shape.next_token:  # so that whoever loads the model gets the encoder that it now is
            config = folder / "config.json"
            config.write_text(json.dumps({**json.loads(config.read_bytes()), "is_causal": False}, indent=2) + "\n")

    def save_model(self, earlier: Finished | None, has_its_weights: bool) -> Losses:
        """Save the model to keep, and return its losses. The module must be unwrapped, and gets those weights."""
        state = self.state
        kept = state.kept(self.options.keep_model)
        assert kept is not None
        if kept.step != state.step and not has_its_weights:
            self.module.load_state_dict(self._best_weights, strict=False)

        def write(staged: Path) -> None:
            self._write_model(staged)
            self.source.check_saved(staged)
            self.report.write_page(staged, self.folder.new_metrics(), kept)
            self.report.write_card(staged, kept)

        self.folder.save_model(state, kept, write, earlier)
        return kept


class _Pace:
    """Speed and time left, since this process began training. It also keeps the state's list of speeds."""

    def __init__(self, state: RunState, position: int) -> None:
        self.position, self.loss = position, math.nan
        self._state, self._began, self._first, self._first_tokens = state, time.monotonic(), position, state.tokens
        self._since, self._tokens_then = self._began, state.tokens

    def move_to(self, position: int) -> None:
        state, now = self._state, time.monotonic()
        before, after = (int(_SPEEDS * state.plan.share_at(place)) for place in (self.position, position))
        if after > before and state.tokens > self._tokens_then:
            state.speeds.append((state.tokens, round((state.tokens - self._tokens_then) / (now - self._since), 1)))
            self._since, self._tokens_then = now, state.tokens
        self.position = position

    @contextmanager
    def paused(self) -> Iterator[None]:
        """For work that is no step, and so is left out of the listed speeds."""
        began = time.monotonic()
        yield
        self._since += time.monotonic() - began

    def status(self) -> str:
        seconds, state = time.monotonic() - self._began, self._state
        first, now, end = map(state.plan.progress_at, (self._first, self.position, state.plan.end))
        left = timedelta(seconds=round(seconds * (end - now) / max(1, now - first)))
        speed = (state.tokens - self._first_tokens) / seconds
        return f"step {state.step:,}, loss {self.loss:.3f}, {speed:,.0f} tokens/s, {left} left"


@contextmanager
def _catching_signals() -> Iterator[list[int]]:
    """Ctrl-C and SIGTERM are only noted, so that the step can end and be saved."""
    caught: list[int] = []
    numbers = (signal.SIGINT, signal.SIGTERM) if threading.current_thread() is threading.main_thread() else ()
    earlier = {number: signal.signal(number, lambda number, _: caught.append(number)) for number in numbers}
    try:
        yield caught
    finally:
        for number, handler in earlier.items():
            signal.signal(number, handler)
