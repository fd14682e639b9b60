"""A training run, top to bottom: the model, the data, the plan, and then the loop."""

import logging
import os
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Any

import accelerate
import msgspec
import torch

from maskloom.errors import OptionError, StateError, warn
from maskloom.recipe import Options
from maskloom.rows import Pairs
from maskloom.stream.mix import Data
from maskloom.training import held_out, upgrade_run
from maskloom.training.data import TextBuilder, TrainingBatches, first_part, training_loader, without_file_names
from maskloom.training.folder import RunFolder, check_if_checkpoint
from maskloom.training.loop import Loop
from maskloom.training.model import ModelSource
from maskloom.training.options import TrainOptions
from maskloom.training.plan import plan_training
from maskloom.training.run_identity import check_same_run, identity_of
from maskloom.training.run_state import FORMAT, Finished, HeldOutSizes, Losses, RunState
from maskloom.training.saved_recipe import RECIPE, write_recipe

log = logging.getLogger("maskloom")


def carry_out(
    model: Any,
    data: Any,
    output: str | os.PathLike[str],
    options: TrainOptions,
    recipe: Options,
    text_options: Options,
    progress: bool,
) -> tuple[torch.nn.Module, RunState, Losses, bool]:
    """Returns the kept model, the last state, the kept losses, and whether this is the main process."""
    accelerator = _accelerator(options, output)
    folder, progress = RunFolder(output, accelerator), progress and accelerator.is_main_process
    with folder.held():
        checkpoint, finished = folder.latest(), folder.finished()
        saved = checkpoint or (finished.state if finished else None)
        lacks_files = finished is not None and folder.lacks(finished)

        source = ModelSource(model, options.tokenizer, options.from_scratch, options.trust_remote_code)
        check_if_checkpoint(source.name)
        text = TextBuilder(folder.path, text_options, saved is not None, progress)
        data, recipe = without_file_names(
            text.training_data(data, source.tokenizer), recipe, saved.loader if saved else None
        )
        source.adopt_tokenizer(first_part(data).tokenizer)
        tokenizer = source.tokenizer
        assert tokenizer is not None
        named = {name: text.evaluation_data(name, each, tokenizer) for name, each in options.eval_data.items()}
        text.check_options_were_used()

        source.load(_has_pairs(data, recipe), recipe.get("seed") or 0).to(accelerator.device)
        with _restoring(source.module, accelerator) as restore:
            loop = _set_up(accelerator, folder, source, data, named, recipe, options, saved)
            state, loader = loop.state, loop.loader
            with loader:
                done = finished if finished and _is_done(folder, finished, checkpoint, state, options) else None
                if not (done and (folder.path / RECIPE).exists()):
                    folder.write_files(lambda staged: write_recipe(staged, loader, tokenizer, text.built_with))
                if done:
                    _refuse_new_sets(loop, done)
                    with folder.checked_model(done) as path:
                        source.load_weights(path)
                    state = loop.state = loop.report.state = done.state
                    log.info("%s already holds this run, finished", folder.path)
                else:
                    _train(loop, checkpoint is not None, finished, progress)
                restore()
                if loader.shape.next_token:  # it is an encoder now
                    source.module.config.is_causal = False
                kept = done.kept if done and not lacks_files else loop.save_model(finished, done is not None)
    return source.module.eval(), state, kept, accelerator.is_main_process


def _accelerator(options: TrainOptions, output: str | os.PathLike[str]) -> accelerate.Accelerator:
    precision: str | None = {"fp32": "no"}.get(options.precision, options.precision)
    if precision == "auto":  # a launcher's choice comes first
        has_bf16 = torch.cuda.is_available() and torch.cuda.is_bf16_supported(including_emulation=False)
        precision = "bf16" if has_bf16 and "ACCELERATE_MIXED_PRECISION" not in os.environ else None
    for name in ("FSDP", "DeepSpeed"):
        if os.environ.get(f"ACCELERATE_USE_{name.upper()}", "").lower() == "true":
            raise OptionError(
                f"the launcher asks for {name}, and a run's checkpoints need the whole model on each process. "
                "Launch without it, or use ml.hf.Trainer."
            )
    trackers = [options.report_to] if isinstance(options.report_to, str) else list(options.report_to or ())
    try:
        accelerator = accelerate.Accelerator(
            mixed_precision=precision,
            cpu=not (torch.cuda.is_available() or torch.backends.mps.is_available()),
            log_with=trackers or None,
            project_dir=Path(output).expanduser() / "logs",
        )
    except ValueError as error:
        raise OptionError(f"Accelerate can't start with these options: {error}") from error
    if len(accelerator.log_with) < len(set(trackers)):
        raise OptionError(f"report_to={trackers}, but not all of these are installed. Install them with pip.")
    return accelerator


def _has_pairs(data: Data, recipe: Options) -> bool:
    kinds = [recipe.get("rows"), *(getattr(stage, "rows", None) for stage in recipe.get("stages") or ())]
    stored = getattr(first_part(data), "shape", None)
    return any(isinstance(rows, Pairs) for rows in kinds) or bool(stored and stored.pair_task)


@contextmanager
def _restoring(module: Any, accelerator: accelerate.Accelerator) -> Iterator[Any]:
    """Yields a function that undoes a run's changes to how the module is called. It is also called on leaving."""
    attention = module.config._attn_implementation

    def restore() -> None:
        accelerator.unwrap_model(module, keep_fp32_wrapper=False)
        if module.config._attn_implementation != attention:
            module.set_attn_implementation(attention)

    try:
        yield restore
    finally:
        restore()
        for tracker in accelerator.trackers:
            tracker.finish()


def _set_up(
    accelerator: accelerate.Accelerator,
    folder: RunFolder,
    source: ModelSource,
    data: Data,
    named: dict[str, Any],
    recipe: Options,
    options: TrainOptions,
    saved: RunState | None,
) -> Loop:
    """The loop of this run, with the `saved` state if there is one. The model still has its starting weights."""
    model, asked = source.identity(), options.held_out_tokens
    sizes = msgspec.structs.replace(saved.sizes) if saved else HeldOutSizes()
    if sizes.split_tokens is None:
        sizes.split_tokens = held_out.tokens_to_split(data, None if asked is None else int(asked))
    data, parts = held_out.split(data, sizes.split_tokens)
    loader = training_loader(data, recipe, source.module, saved.loader if saved else None)
    scored = held_out.HeldOut(loader, source.module, parts, named)
    if sizes.split_tokens and not scored.longest_part and saved is None:
        raise OptionError(
            "too few documents can be held out of this data. Give more text, cut it up with --document-per "
            "paragraph or line, raise --held-out-tokens, or do without by --held-out-tokens 0."
        )
    assert source.tokenizer is not None
    batches = TrainingBatches(loader, source.tokenizer)
    first = loader.run.stages[0]
    step_rows = first.first_batch_size * loader.world_size * options.grad_accum_steps
    plan = plan_training(
        options, source.default_rate, step_rows, loader, batches.text_per_row, saved.plan if saved else None
    )
    if saved is None:
        run_tokens = plan.progress[-1] * first.shape.seq_len
        sizes.scored_tokens = held_out.tokens_to_score(run_tokens, len(scored.loaders))
        if asked:  # then all of it is scored
            sizes.scored_tokens = max(sizes.scored_tokens, scored.longest_part)
    identity = identity_of(source, loader, options, plan)
    state = RunState(format=FORMAT, model=model, identity=identity, loader=loader.state_dict(), plan=plan, sizes=sizes)
    if saved is not None:
        check_same_run(folder.path, saved, state, source, loader)
        if step_rows != saved.plan.step_rows and saved.position < plan.end:
            message = (
                f"a step had {saved.plan.step_rows:,} rows and now has {step_rows:,}. The rows and the learning rate "
                "go on as they were. To keep the step too, change batch_size or grad_accum_steps."
            )
            warn(message)
        if folder.checkpoints():
            if saved.trained_on(options.skip):
                raise StateError(
                    f"{folder.path}: has already trained on positions that are to be skipped, and is at "
                    f"{saved.position}. Delete the checkpoints from after them, or leave them out of --skip."
                )
            state = msgspec.structs.replace(saved, identity=identity, plan=plan, sizes=sizes)
            if upgrade_run.model_differences(saved.model, source) is not None:
                state.model = model
        else:  # it can only begin again
            loader.seek(0)
            state.loader = loader.state_dict()
    return Loop(
        accelerator=accelerator,
        folder=folder,
        source=source,
        batches=batches,
        held_out=scored,
        options=options,
        state=state,
    )


def _is_done(
    folder: RunFolder, finished: Finished, checkpoint: RunState | None, state: RunState, options: TrainOptions
) -> bool:
    """Whether the folder's model is the one that this run would end with."""
    needed = "" if checkpoint else ".safetensors"  # no other file is worth training all over again for
    if finished.is_outdated or folder.lacks(finished, needed) or finished.state.trained_on(options.skip):
        return False
    is_long_enough = finished.state.position >= state.plan.end
    is_the_one = finished.state.kept(options.keep_model) == finished.kept
    if checkpoint is None and not is_long_enough:
        raise StateError(
            f"{folder.path}: holds this run at a shorter length, and no checkpoint to go on from. To train its model "
            "further, give this folder as the model, and another as the output."
        )
    if checkpoint is None and not is_the_one:
        raise StateError(f"{folder.path}: has only the other --keep-model. Give that, or train in another folder.")
    # If its later checkpoints were deleted, those steps are to be taken again.
    return is_long_enough and is_the_one and (checkpoint is None or checkpoint.position == finished.state.position)


def _refuse_new_sets(loop: Loop, done: Finished) -> None:
    unscored = loop.options.eval_data.keys() - done.kept.parts.keys()
    if unscored and done.state.scored != loop.held_out.digest:
        raise StateError(
            f"{loop.folder.path}: has finished without eval_data {min(unscored)!r}. Leave that out, make the run "
            "longer, or train in another folder."
        )


def _train(loop: Loop, has_checkpoint: bool, finished: Finished | None, progress: bool) -> None:
    state = loop.state
    loop.score_starting_weights()
    if has_checkpoint:
        loop.load_checkpoint()
    if state.position < state.plan.end or state.latest is None or state.latest.step != state.step:
        loop.folder.begin_steps(state, finished)
        loop.take_steps(progress)
