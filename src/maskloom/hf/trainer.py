"""A Trainer that leaves sharding and position to the loader, and weighs losses by their targets."""

import math
import warnings
from collections.abc import Iterator
from pathlib import Path
from typing import Any

import torch
import transformers
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR

from maskloom.errors import DataWarning, OptionError
from maskloom.hf import checkpoints
from maskloom.hf.feeds import CountedBatch, EvaluationFeed, Feed, TrainingFeed
from maskloom.loader import Loader

_PAIR_LABELS = {"next_sentence_label", "sentence_order_label"}


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` may be loaders.

    The loader's `batch_size` applies. Checkpoints hold its state, and resume by position on any number of ranks.
    Other datasets are treated as they are by the base class.
    """

    _feed: TrainingFeed | None = None
    _state_before_trials: dict[str, Any] | None = None
    _step_begun: tuple[int, dict[str, Any]] | None = None
    _loss_sums: Any = 0

    # Taking loaders

    def _get_dataloader(self, dataset: Any, description: str, *arguments: Any, **options: Any) -> Any:
        if not isinstance(dataset, Loader):
            return super()._get_dataloader(dataset, description, *arguments, **options)
        self._check_loader(dataset)
        if options.get("is_training"):
            accumulation = self.args.gradient_accumulation_steps
            return TrainingFeed(dataset, accumulation, 0) if self._feed is None else self._feed
        self.args.per_device_eval_batch_size = dataset.batch_size
        return EvaluationFeed(dataset)

    def _check_loader(self, loader: Loader) -> None:
        ranks = self.args.world_size // (self.get_tp_size() * self.get_cp_size() * self.get_sp_size())
        if loader.world_size != ranks:
            raise OptionError(
                f"the loader divides its rows between {loader.world_size} ranks, but this Trainer has {ranks} "
                "data-parallel ranks. Leave out the loader's rank= and world_size=, or, where the model is split "
                "over processes, give those of the data-parallel group."
            )
        if loader.shape.packed and loader.shape.pair_task and _PAIR_LABELS & set(self.label_names):
            raise OptionError(
                "this model's pair head reads one pair in a row. Use pack=False, or a loop of your own with "
                "ml.layouts.packed_pretraining_loss."
            )
        if loader.shape.packed and self.args.include_num_input_tokens_seen == "non_padding":
            raise OptionError('packed rows have no mask to count: use include_num_input_tokens_seen="all".')
        collator = self.data_collator
        if collator is not transformers.default_data_collator and type(collator).__name__ != "DataCollatorWithPadding":
            warnings.warn("a loader's batches are complete, so data_collator is not applied.", DataWarning, 2)

    def num_examples(self, dataloader: Any) -> int:
        return (dataloader.loader.num_rows or 0) if isinstance(dataloader, Feed) else super().num_examples(dataloader)

    # Starting and resuming

    def _inner_training_loop(self, batch_size: int | None = None, **options: Any) -> Any:
        loader: Any = self.train_dataset
        if not isinstance(loader, Loader):
            return super()._inner_training_loop(batch_size, **options)
        if self.args.auto_find_batch_size:
            raise OptionError("auto_find_batch_size can't change a loader's batch_size. Leave it out.")
        self._check_loader(loader)
        self._train_batch_size = self.args.per_device_train_batch_size = loader.batch_size
        if options.get("trial") is not None:  # trials are compared, so each gets the same rows
            self._state_before_trials = self._state_before_trials or loader.state_dict()
            loader.load_state_dict(self._state_before_trials)
        global_step = epochs_done = 0
        if checkpoint := options.get("resume_from_checkpoint"):
            saved = transformers.TrainerState.load_from_json(Path(checkpoint, TRAINER_STATE_NAME))
            global_step, epochs_done = saved.global_step, int(saved.epoch or 0)
            if not self.args.ignore_data_skip:
                epochs_done = checkpoints.load_state(Path(checkpoint), loader)
        self._feed = feed = TrainingFeed(loader, self.args.gradient_accumulation_steps, epochs_done)
        self._course = checkpoints.find_course(feed, global_step, self.args.max_steps, self.args.num_train_epochs)
        self._step_begun = None
        try:
            return super()._inner_training_loop(batch_size, **options)
        finally:
            self._feed = None
            loader.close()

    def set_initial_training_values(self, args: Any, dataloader: Any) -> tuple[Any, ...]:
        values = super().set_initial_training_values(args, dataloader)
        if self._feed is None:
            return values
        _, per_epoch, rows, _, step_rows, batches, _ = values
        course = self._course
        return course.end_epoch, per_epoch, rows, course.max_steps * step_rows, step_rows, batches, course.max_steps

    def _init_training_state(self, *arguments: Any, **options: Any) -> tuple[int, int]:
        start = super()._init_training_state(*arguments, **options)
        if self._feed is None:
            return start
        skipped = 0 if self.args.ignore_data_skip else self._course.steps_into_epoch
        return self._course.epoch, skipped * self.args.gradient_accumulation_steps

    def get_resumed_dataloader(self, dataloader: Any, num_batches: int) -> Any:
        return dataloader if self._feed is not None else super().get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, model: Any, trial: Any) -> None:
        # First, so that a checkpoint that has its trainer_state.json has this too.
        if self._feed is not None and self.args.should_save:
            step, begun = self.state.global_step, self._step_begun
            # A step's batches are all fetched before it runs, and a signal can ask for a checkpoint in between.
            state = begun[1] if begun is not None and begun[0] == step else checkpoints.snapshot(self._feed)
            checkpoints.write_state(Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}"), state)
        super()._save_checkpoint(model, trial)

    # Weighing losses. Many models, BERT among them, accept num_items_in_batch and ignore it. So we ask each model
    # for its plain mean, and weigh that.

    def _weighs(self, batch: Any) -> bool:
        scaled_by_user = self.compute_loss_func is not None or self.loss_is_scaled_for_ga
        return isinstance(batch, CountedBatch) and not scaled_by_user and self.get_cp_size() * self.get_sp_size() == 1

    def _get_num_items_in_batch(self, batch_samples: list[Any], device: Any) -> Any:
        if batch_samples and self._weighs(batch_samples[0]):
            return None
        return super()._get_num_items_in_batch(batch_samples, device)

    def get_batch_samples(self, epoch_iterator: Iterator[Any], num_batches: int, device: Any) -> tuple[list[Any], Any]:
        if self._feed is not None:
            self._step_begun = self.state.global_step, checkpoints.snapshot(self._feed)
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and self._weighs(batches[0]):
            targets = torch.stack([batch.targets for batch in batches]).to(device)
            # Gradients are averaged over the ranks, so shares are of a rank's mean number of targets.
            mean = self.accelerator.gather(targets).sum().clamp(min=1) / self.accelerator.num_processes
            for batch, share in zip(batches, targets / mean, strict=True):
                batch.share = share
        return batches, count

    def training_step(self, model: Any, inputs: Any, num_items_in_batch: Any = None) -> Any:
        if self._weighs(inputs):
            self.current_gradient_accumulation_steps = 1 / inputs.share  # what the base class divides the loss by
            # A mean over no targets is NaN, even at no weight, so such a batch is lent one.
            for name in {"labels", *_PAIR_LABELS} & inputs.keys():
                last = inputs[name].view(-1)[-1:]
                last.masked_fill_(inputs.targets == 0, 0)
        return super().training_step(model, inputs, num_items_in_batch)

    def prediction_step(self, model: Any, inputs: Any, *arguments: Any, **options: Any) -> Any:
        loss, logits, labels = super().prediction_step(model, inputs, *arguments, **options)
        if isinstance(inputs, CountedBatch) and loss is not None:
            targets = inputs.targets.to(loss.device).float()
            if not self._weighs(inputs):  # then the loss is a share of all the ranks' mean
                targets = self.accelerator.gather(targets).mean()
            self._loss_sums += torch.stack([torch.where(targets > 0, loss * targets, 0), targets]).cpu()
        return loss, logits, labels

    def evaluation_loop(
        self,
        dataloader: Any,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> Any:
        self._loss_sums = torch.zeros(2, dtype=torch.float64)
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if isinstance(dataloader, Feed) and f"{metric_key_prefix}_loss" in output.metrics:
            sums = self.accelerator.gather(self._loss_sums[None].float().to(self.args.device))
            loss, targets = sums.sum(dim=0).tolist()
            output.metrics[f"{metric_key_prefix}_loss"] = loss / targets if targets else math.nan
        return output
