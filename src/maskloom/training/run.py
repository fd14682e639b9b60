"""A training run, top to bottom: prepare it, take its steps, and save the model."""

import logging
import math
import os
import signal
import threading
import time
import warnings
from collections.abc import Iterator
from contextlib import closing, contextmanager, nullcontext
from itertools import islice
from pathlib import Path
from typing import Any

import accelerate
import torch

from maskloom.errors import DataWarning, Error, OptionError, StateError
from maskloom.examples import Batch
from maskloom.hf.feeds import loss_size
from maskloom.hf.target_loss import unchecked_loss as batch_loss
from maskloom.kernels.randomness import root_key
from maskloom.progress import progress_bar
from maskloom.rows import Pairs
from maskloom.training import run_reports
from maskloom.training.run_data import RunData, open_run_data, parts_of, with_defaults
from maskloom.training.run_folder import RunFolder, RunState
from maskloom.training.run_model import RunModel
from maskloom.training.run_options import RunOptions, plan_run

log = logging.getLogger("maskloom")

SAVE_SECONDS = 900
"""Seconds between checkpoints, unless `save_every` is given."""


def carry_out(
    model: Any,
    tokenizer: Any,
    data: Any,
    output: Any,
    recipe: dict[str, Any],
    reading: dict[str, Any],
    options: RunOptions,
    progress: bool,
) -> "TrainingRun":
    accelerator = _accelerator(options, Path(output))
    folder, progress = RunFolder(output, accelerator), progress and accelerator.is_main_process
    with folder.held():
        source, saved = RunModel(model, tokenizer, options.from_scratch), folder.latest()
        opened = open_run_data(data, folder.path, source.tokenizer, reading, saved is not None, progress)
        source.adopt_tokenizer(parts_of(opened)[0].tokenizer)
        with closing(TrainingRun(accelerator, folder, source, opened, recipe, options, saved)) as run:
            if not run.is_finished:
                run.take_steps(progress)
                run.finish()
    return run


def _accelerator(options: RunOptions, output: Path) -> Any:
    precision: str | None = {"fp32": "no"}.get(options.precision, options.precision)
    if precision == "auto":  # a launcher's choice comes first
        has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 and "ACCELERATE_MIXED_PRECISION" not in os.environ else None
    trackers = [options.report_to] if isinstance(options.report_to, str) else list(options.report_to or ())
    try:
        accelerator = accelerate.Accelerator(
            mixed_precision=precision,
            cpu=not (torch.cuda.is_available() or torch.backends.mps.is_available()),
            log_with=trackers or None,
            project_dir=output.expanduser() / "logs",
        )
    except ValueError as error:
        raise OptionError(f"Accelerate can't start with these options: {error}") from error
    if len(accelerator.log_with) < len(set(trackers)):
        raise OptionError(f"report_to={trackers}, but not all of these are installed. Install them with pip.")
    return accelerator


class TrainingRun:
    def __init__(
        self,
        accelerator: Any,
        folder: RunFolder,
        source: RunModel,
        data: Any,
        recipe: dict[str, Any],
        options: RunOptions,
        saved: RunState | None,
    ) -> None:
        self.accelerator, self.folder, self.source, self.options = accelerator, folder, source, options
        stored_shape = getattr(parts_of(data)[0], "shape", None)
        kinds = [recipe.get("rows"), *(getattr(stage, "rows", None) for stage in recipe.get("stages") or ())]
        with_pairs = any(isinstance(rows, Pairs) for rows in kinds) or bool(stored_shape and stored_shape.pair_task)
        self.bare = source.load(with_pairs, recipe.get("seed") or 0)
        self._attention = self.bare.config._attn_implementation
        recipe = with_defaults(recipe, self.bare.to(accelerator.device), accelerator.device)
        self.data = RunData(data, recipe, options.held_out_tokens, saved.loader if saved else None)
        self.loader = loader = self.data.loader
        loader.check_model(self.bare, trusts_ids=True)  # its attention may have changed

        self.step_rows = loader.batch_size * loader.world_size * options.grad_accum_steps
        self._last_step, begun = range(self.step_rows), saved.plan if saved else None
        plan = plan_run(options, source.default_rate, self.step_rows, loader, self.data.text_per_row, begun)
        self.state = RunState(
            identity=run_reports.identity(source, loader, options, plan), loader=loader.state_dict(), plan=plan
        )
        if saved is not None:
            self._go_on_from(saved)
        finished = folder.finished()
        if finished is not None and saved is not None and saved.position < finished.position:
            finished = None  # its later checkpoints were deleted, to take those steps again
        self.is_finished = finished is not None and finished.position >= max(plan.end, self.state.position)

        decayed = [weights for weights in self.bare.parameters() if weights.requires_grad and weights.ndim > 1]
        others = [weights for weights in self.bare.parameters() if weights.requires_grad and weights.ndim < 2]
        groups = [{"params": decayed, "weight_decay": 0.01}, {"params": others, "weight_decay": 0.0}]
        optimizer = torch.optim.AdamW(groups, betas=(0.9, 0.98), eps=1e-6, fused=True)
        self.model, self.optimizer = accelerator.prepare(self.bare, optimizer)
        if saved is not None:
            folder.load_latest()
        if finished is not None and self.is_finished:
            self.state = finished
            log.info("%s already holds this run, finished", folder.path)

    def _go_on_from(self, saved: RunState) -> None:
        now = self.state.identity
        later = {
            f"the objective of stage {number}"
            for number, start in enumerate(saved.plan.positions)
            if start >= saved.position
        }
        differences = [
            f"{name} was {was} and is now {now.get(name)}"
            for name, was in saved.identity.items()
            if was != now.get(name) and name not in later
        ]
        try:
            self.loader.load_state_dict(saved.loader)
        except StateError as error:
            differences.append(str(error).partition(". ")[0])
        if differences:
            raise StateError(
                f"{self.folder.path}: holds another run: {'; '.join(differences)}. Give the same options to go on with "
                "it, or choose another folder."
            )
        if self.step_rows != saved.plan.step_rows and saved.position < self.state.plan.end:
            message = (
                f"a step had {saved.plan.step_rows:,} rows and now has {self.step_rows:,}. The rows and the learning "
                "rate go on as they were. To keep the step too, change batch_size or grad_accum_steps."
            )
            warnings.warn(message, DataWarning, stacklevel=4)
        saved.identity, saved.plan, self.state = now, self.state.plan, saved

    def close(self) -> None:
        """Unwrap the model and restore its attention, so that it takes ordinary batches again."""
        self.loader.close()
        for tracker in self.accelerator.trackers:
            tracker.finish()
        self.bare = self.accelerator.unwrap_model(self.model, keep_fp32_wrapper=False)
        self.bare.set_attn_implementation(self._attention)

    def take_steps(self, shows_progress: bool) -> None:
        state, plan, loader, options = self.state, self.state.plan, self.loader, self.options
        self.folder.begin_steps(state)
        self._recipe_file = run_reports.write_recipe(self.folder, loader)
        self.accelerator.init_trackers(self.folder.path.name)
        if not state.step:
            state.loss_before, state.parts_before = self._evaluate()
        pace, saved_at = run_reports.Pace(state, loader.position), time.monotonic()
        with (
            _catching_signals() as signals,
            progress_bar("training", status=pace.status, say=log.info, enabled=shows_progress) as show,
            closing(self.data.training_batches(plan.end, options.skip)) as stream,
        ):
            while (start := self._past_skipped_rows()) < plan.end:
                batches = list(islice(stream, options.grad_accum_steps))
                # Sum these over the ranks, so that all make the same decisions.
                is_late = options.save_every is None and time.monotonic() - saved_at > SAVE_SECONDS
                counts = (sum(map(self._targets, batches)), sum(map(self.data.count_text, batches)))
                targets, tokens, is_due = self._sums(*counts, is_late)
                if targets:
                    pace.loss = self._step(batches, targets, start)
                    state.step, state.tokens = state.step + 1, state.tokens + int(tokens)
                    self._record(loss=pace.loss, learning_rate=plan.rate_at(start))
                    is_due = is_due or bool(options.save_every and state.step % options.save_every == 0)
                    if options.eval_every and state.step % options.eval_every == 0 and loader.position < plan.end:
                        self._evaluate()
                pace.position = min(loader.position, plan.end)
                show(round(plan.progress_at(pace.position)), round(plan.progress[-1]))
                (stops,) = self._sums(len(signals))
                if stops or (is_due and loader.position < plan.end):
                    self._save()
                    saved_at = time.monotonic()
                if stops:
                    log.info("stopped and saved at step %s. Rerun the command to go on.", f"{state.step:,}")
                    raise KeyboardInterrupt if signal.SIGINT in signals else SystemExit(128 + signal.SIGTERM)
            self._save()

    def _step(self, batches: list[Batch], targets: float, start: int) -> float:
        """One optimizer step on the mean loss over all ranks' targets."""
        accelerator, total = self.accelerator, 0.0
        # Seeding dropout by position means that a resumed run needs no saved random state.
        torch.manual_seed(root_key(self.loader.recipe.seed, f"dropout/{start}/{self.loader.rank}"))
        self.model.train()
        for batch in batches:
            with nullcontext() if batch is batches[-1] else accelerator.no_sync(self.model):
                share = batch_loss(self.model, batch) * (self._targets(batch) / targets)
                accelerator.backward(share * accelerator.num_processes)  # the ranks' gradients are averaged
            total += share.detach()
        norm = accelerator.clip_grad_norm_(self.model.parameters(), 1.0)
        # Under fp16, an infinite gradient only makes the scaler skip the step.
        loss, norm = self._sums(total, 0 if norm is None or accelerator.scaler else norm)
        self._last_step = range(start, self.loader.position)
        if not (math.isfinite(loss) and math.isfinite(norm)):
            raise Error(run_reports.divergence(self._recipe_file, self.loader, self._last_step, loss))
        for group in self.optimizer.param_groups:
            group["lr"] = self.state.plan.rate_at(start)
        self.optimizer.step()
        self.optimizer.zero_grad()
        return loss

    def _past_skipped_rows(self) -> int:
        """Seek past steps whose rows are all skipped. `training_batches` blanks the skipped rows of other steps."""
        loader = self.loader
        while loader.position < self.state.plan.end:
            after = loader.rest_of_epoch().position_after(self.options.grad_accum_steps)
            if not any(rows.start <= loader.position and after <= rows.stop for rows in self.options.skip):
                break
            loader.seek(after)
        return loader.position

    def _evaluate(self) -> tuple[float | None, dict[str, float]]:
        """The mean loss over all held-out targets, and over those of each part of a Mix."""
        self.model.eval()
        sums = {}
        for part in self.data.held_out_parts:
            total = targets = 0.0
            with torch.no_grad():
                for batch in self.data.held_out_batches(part):
                    count = self._targets(batch)
                    total, targets = total + batch_loss(self.model, batch) * count, targets + count
            sums[part] = self._sums(total, targets)
        if not (targets := sum(count for _, count in sums.values())):
            return None, {}
        loss = sum(total for total, _ in sums.values()) / targets
        by_part = {part: total / count for part, (total, count) in sums.items() if part and count}
        self._record(held_out_loss=loss, **{f"held_out_loss/{part}": own for part, own in by_part.items()})
        return loss, by_part

    def _targets(self, batch: Batch) -> Any:
        return loss_size(batch, self.loader.shape.causal)

    def _sums(self, *values: Any) -> list[float]:
        """Sum each value over the ranks."""
        own = torch.stack([torch.as_tensor(value, device=self.accelerator.device).float() for value in values])
        return list(self.accelerator.gather(own[None]).cpu().double().sum(0).tolist())

    def _record(self, **values: float) -> None:
        state = self.state
        values = {"position": min(self.loader.position, state.plan.end), "tokens": state.tokens, **values}
        self.folder.log({"step": state.step, **values})
        self.accelerator.log(values, step=state.step)

    def _save(self) -> None:
        (broken,) = self._sums(sum(not weights.isfinite().all() for weights in self.model.parameters()))
        if broken:
            raise Error(run_reports.divergence(self._recipe_file, self.loader, self._last_step, 0.0))
        # The last step's rows past the end were blanked. Seek back, so that a longer run trains on them.
        self.loader.seek(min(self.loader.position, max(self.state.plan.end, self.state.position)))
        self.state.loader = self.loader.state_dict()
        self.folder.save(self.state)

    def finish(self) -> None:
        self.state.loss_after, self.state.parts_after = self._evaluate()
        if self.loader.shape.next_token:  # so that whoever loads the model gets the encoder that it now is
            self.bare.config.is_causal = False
        weights = self.accelerator.get_state_dict(self.model)  # under FSDP, all ranks take part

        def write(staged: Path) -> None:
            self.bare.save_pretrained(staged, state_dict=weights)
            self.source.save_tokenizer(staged, self.bare, self.loader.seq_len)
            page = run_reports.loss_page(
                self.source.name, self.loader, self.options.grad_accum_steps, self.state, self.folder.metrics()
            )
            (staged / "report.html").write_text(page, "utf-8")

        self.folder.finish(self.state, write)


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
