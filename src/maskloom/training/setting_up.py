"""A training run, top to bottom: the model, the data, the plan, and then the loop."""

import os
from typing import NamedTuple

import accelerate
import msgspec
import torch

from maskloom.errors import OptionError, StateError, log, warn
from maskloom.markup import printable
from maskloom.models.bases import remember_base
from maskloom.objectives import MLM
from maskloom.recipe import Options
from maskloom.rows import Pairs
from maskloom.stream.mix import Data
from maskloom.training import held_out, upgrade_run
from maskloom.training.branch import branch_start
from maskloom.training.data import TrainingBatches, first_part, training_loader
from maskloom.training.defaults import apply_method, choose_method, dropping
from maskloom.training.device import check_shared_disk, new_accelerator, restoring
from maskloom.training.folder import Checkpoint, RunFolder
from maskloom.training.loop import Loop
from maskloom.training.materials import Materials, gather
from maskloom.training.model import ModelSource
from maskloom.training.model_card import leak_count
from maskloom.training.options import TrainOptions
from maskloom.training.outline import outline
from maskloom.training.plan import RunPlan
from maskloom.training.planning import first_step_rows, plan_training
from maskloom.training.run_file import RunRequest
from maskloom.training.run_identity import check_branch, check_same_run, identity_of
from maskloom.training.run_state import FORMAT, Finished, Losses, Method, RunState
from maskloom.training.saved_recipe import RECIPE, write_recipe
from maskloom.training.watch import flushing_denormals


def carry_out(
    request: RunRequest, output: str | os.PathLike[str], progress: bool
) -> tuple[torch.nn.Module, RunState, Losses, bool]:
    """Returns the kept model, the last state, the kept losses, and whether this is the main process."""
    options = request.options
    accelerator = new_accelerator(options, output)
    folder, progress = RunFolder(output, accelerator), progress and accelerator.is_main_process
    with folder.held(), flushing_denormals():
        check_shared_disk(accelerator, folder.path)
        checkpoint, finished = folder.latest(), folder.finished()
        own = checkpoint or finished
        branch = branch_start(options.branch_from, folder.path, own.state if own else None)
        earlier = own or branch
        saved = earlier.state if earlier else None
        lacks_files = finished is not None and folder.lacks(finished)

        found = gather(request, folder.path, saved, own is not None, progress)
        source = found.source
        source.load(_has_pairs(found.training, found.recipe), found.recipe.get("seed") or 0).to(accelerator.device)
        with restoring(source.module, accelerator) as restore:
            loop, start = _set_up(accelerator, folder, found, options, saved, checkpoint or branch)
            state, loader = loop.state, loop.loader
            with loader:
                done = finished if finished and _is_done(folder, finished, checkpoint, state, options) else None
                if not (done and (folder.path / RECIPE).exists()):
                    folder.write_files(lambda staged: write_recipe(staged, found, loop.options, loader, state))
                if done:
                    _refuse_new_sets(loop, done)
                    with folder.checked_model(done) as path:
                        source.load_weights(path)
                    state = loop.state = loop.report.state = done.state
                    log.info("%s already holds this run, finished", folder.path)
                else:
                    _check_length(folder, state, saved, finished)
                    if progress:
                        for line in outline(found, loop.options, state.method, state.plan, loop.batches)[1]:
                            log.info("%s", printable(line))
                        if state.leaked_documents:
                            log.info("not scored: %s", leak_count(state))
                    with loop.stepper.running():
                        _train(loop, start, finished, progress)
                restore()
                if loader.shape.next_token:  # it is an encoder now
                    source.module.config.is_causal = False
                kept = done.kept if done and not lacks_files else loop.save_model(finished, done is not None)
                if accelerator.is_main_process and not source.is_new:
                    remember_base(folder.path, source.name)
    return source.module.eval(), state, kept, accelerator.is_main_process


def _has_pairs(data: Data, recipe: Options) -> bool:
    kinds = [recipe.get("rows"), *(getattr(stage, "rows", None) for stage in recipe.get("stages") or ())]
    stored = getattr(first_part(data), "shape", None)
    return any(isinstance(rows, Pairs) for rows in kinds) or bool(stored and stored.pair_task)


class Planned(NamedTuple):
    options: TrainOptions
    """With the accumulation that `step_tokens` needs."""
    method: Method
    batches: TrainingBatches
    plan: RunPlan


def plan_run(
    source: ModelSource, data: Data, recipe: Options, options: TrainOptions, ranks: int, saved: RunState | None
) -> Planned:
    """All that a run on this training data will use. The module may be on the meta device."""
    method = choose_method(options, source, data, recipe, ranks, saved.method if saved else None)
    options, recipe = apply_method(method, options, source, data, recipe, ranks)
    loader = training_loader(data, recipe, source.module, saved.loader if saved else None)
    assert source.tokenizer is not None
    batches = TrainingBatches(loader, source.tokenizer)
    step_rows = first_step_rows(loader, options, ranks)
    plan = plan_training(options, method, step_rows, loader, batches.text_per_row, saved)
    return Planned(options, method, batches, plan)


def _set_up(
    accelerator: accelerate.Accelerator,
    folder: RunFolder,
    found: Materials,
    options: TrainOptions,
    saved: RunState | None,
    start: Checkpoint | None,
) -> tuple[Loop, Checkpoint | None]:
    """The loop of this run, and the checkpoint that it goes on from. The model still has its starting weights."""
    source, data, recipe, sizes = found.source, found.training, found.recipe, found.sizes
    model, asked = source.identity(), options.held_out_tokens
    planned = plan_run(source, data, recipe, options, accelerator.num_processes, saved)
    is_longer = saved and planned.plan.progress[-1] > saved.plan.progress[-1] and planned.plan.end > saved.position
    held = folder.before_decay(start.state) if start and is_longer else None
    if held:
        start, saved = held, held.state
        planned = plan_run(source, data, recipe, options, accelerator.num_processes, saved)
    options, method, batches, plan = planned
    loader, first = batches.loader, batches.loader.run.stages[0]
    # The run's own masks are scored at the usual rate, so that its losses compare with other runs'.
    objectives = [recipe.get("objective"), *(stage.objective for stage in loader.recipe.stages or ())]
    usual = MLM() if method.mask_rate and not any(objectives[:2]) else None
    known_leaks = saved.leaks if saved else {}
    scored = held_out.HeldOut(loader, source.module, found.held_out, found.named, usual, plan.end, known_leaks)
    has_leaks = any(each.documents for each in scored.leaks.values())
    if sizes.split_tokens and not (scored.longest_part or has_leaks) and saved is None:
        raise OptionError(
            "too few documents can be held out of this data. Give more text, cut it up with --document-per "
            "paragraph or line, raise --held-out-tokens, or do without by --held-out-tokens 0."
        )
    if saved is None:
        run_tokens = plan.progress[-1] * first.shape.seq_len
        sizes.scored_tokens = held_out.tokens_to_score(run_tokens, len(scored.loaders))
        if asked:  # then all of it is scored
            sizes.scored_tokens = max(sizes.scored_tokens, scored.longest_part)
    identity = identity_of(source, loader, options, plan)
    state = RunState(
        format=FORMAT, model=model, identity=identity, loader=loader.state_dict(), method=method, plan=plan, sizes=sizes
    )
    if saved is not None:
        is_new_branch = start is not None and start.state is saved and not folder.checkpoints()
        if is_new_branch:
            check_branch(saved, state, source, loader)
        else:
            check_same_run(folder.path, saved, state, source, loader)
        step_rows = first_step_rows(loader, options, loader.world_size)
        if step_rows != plan.step_rows and saved.position < plan.end and not saved.branch:
            message = (
                f"a step had {plan.step_rows:,} rows and now has {step_rows:,}. The rows and the learning rate "
                "go on as they were. To keep the step too, change batch_size or grad_accum_steps."
            )
            warn(message)
        state.branch = saved.branch
        if start:
            if start.state.trained_on(options.skip):
                raise StateError(
                    f"{folder.path}: has already trained on positions that are to be skipped, and is at "
                    f"{saved.position}. Delete the checkpoints from after them, or leave them out of --skip."
                )
            state = msgspec.structs.replace(start.state, identity=identity, method=method, plan=plan, sizes=sizes)
            loader.load_state_dict(state.loader)
            if is_new_branch or upgrade_run.model_differences(saved.model, source) is not None:
                state.model = model
        else:  # it can only begin again
            loader.seek(0)
            state.loader = loader.state_dict()
    state.words, state.cleaned, state.leaks = found.words, found.cleaned, scored.leaks
    loop = Loop(
        accelerator=accelerator,
        folder=folder,
        source=source,
        batches=batches,
        held_out=scored,
        options=options,
        state=state,
        given_sizes=_given_sizes(recipe),
    )
    return loop, start


def _given_sizes(recipe: Options) -> list[bool]:
    """For each stage, whether its batch size is the user's."""
    is_given = recipe.get("batch_size") is not None
    return [is_given or stage.batch_size is not None for stage in recipe.get("stages") or ()] or [is_given]


def _is_done(
    folder: RunFolder, finished: Finished, checkpoint: Checkpoint | None, state: RunState, options: TrainOptions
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
    return (
        is_long_enough and is_the_one and (checkpoint is None or checkpoint.state.position == finished.state.position)
    )


def _check_length(folder: RunFolder, state: RunState, saved: RunState | None, finished: Finished | None) -> None:
    plan = state.plan
    if saved and plan.end <= state.position < saved.plan.end:
        past = f"is at step {state.step:,} on its way to a greater length, and so past this one"
        if finished and not folder.lacks(finished):
            raise StateError(
                f"{folder.path}: {past}. Its model is still that of step {finished.kept.step:,}. Leave it so, or give "
                "the greater length to go on."
            )
        warn(f"the run {past}. It ends here, before its learning rate has decayed.")
    elif plan.warmup >= plan.progress[-1]:
        warn("the warm-up is as long as the run, so the learning rate never reaches its peak, and never decays.")


def _refuse_new_sets(loop: Loop, done: Finished) -> None:
    unscored = loop.options.eval_data.keys() - done.kept.parts.keys()
    if unscored and done.state.scored != loop.held_out.digest:
        raise StateError(
            f"{loop.folder.path}: has finished without eval_data {min(unscored)!r}. Leave that out, make the run "
            "longer, or train in another folder."
        )


def _train(loop: Loop, start: Checkpoint | None, finished: Finished | None, progress: bool) -> None:
    state = loop.state
    loop.score_starting_weights()
    if start:
        loop.load_checkpoint(start.path)
        log.info("going on from step %s", f"{state.step:,}")
    elif state.branch:
        raise StateError(f"{loop.folder.path}: has no checkpoint to go on from. Give its --branch-from again.")
    if state.position < state.plan.end or state.latest is None or state.latest.step != state.step:
        loop.folder.begin_steps(state, finished)
        with dropping(loop.module, state.method.dropout):
            loop.take_steps(progress)
