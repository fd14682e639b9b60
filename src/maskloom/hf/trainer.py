"""A Trainer that leaves sharding and position to the loader, and weighs losses by their targets."""

import copy
import math
from collections.abc import Callable, Iterable, Iterator, Mapping
from contextlib import contextmanager
from pathlib import Path
from typing import Any, TypeGuard

import torch
import transformers
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from transformers.trainer import TRAINER_STATE_NAME
from transformers.trainer_utils import PREFIX_CHECKPOINT_DIR, EvalLoopOutput, TrainOutput

from maskloom.batch import Batch
from maskloom.errors import MissingExtraError, OptionError
from maskloom.hf import checkpoints
from maskloom.hf.feeds import CountedBatch, EvaluationFeed, Feed, TrainingFeed
from maskloom.hf.trainer_checks import check_collator, check_tokenizer
from maskloom.layouts.huggingface import sets_attention
from maskloom.loader import Loader
from maskloom.models import target_loss
from maskloom.models.kinds import PAIR_LOGITS, Model
from maskloom.models.packing_trial import cast_masks
from maskloom.models.replicas import whole_batch_loss
from maskloom.models.saved_tokenizer import save_tokenizer
from maskloom.stream.mix import Data
from maskloom.stream.state import State

Batches = Iterable[Batch]


class Trainer(transformers.Trainer):
    """`transformers.Trainer`, whose `train_dataset` and `eval_dataset` may be corpora, records, a Mix or loaders.

    A loader's own `batch_size` and `seed` come before the Trainer's. Checkpoints hold its state, and resume by
    position on any number of ranks. Other datasets are treated as they are by the base class.
    """

    _feed: TrainingFeed | None = None
    _state_before_trials: State | None = None
    _step_begun: tuple[int, State] | None = None
    _loss_sums: torch.Tensor = 0

    def __init__(
        self,
        model: "Model | None" = None,
        args: transformers.TrainingArguments | None = None,
        data_collator: Callable[..., Batch] | None = None,
        train_dataset: Any = None,
        *arguments: Any,
        **options: Any,
    ) -> None:
        # Each method without a double underscore is an override. If the base class dropped one, ours would never be
        # called, and training would silently go wrong.
        overrides = [name for name, value in vars(Trainer).items() if callable(value) and "__" not in name]
        missing = [name for name in overrides if not hasattr(transformers.Trainer, name)]
        if missing:
            raise MissingExtraError(
                f"the Trainer of transformers {transformers.__version__} has no {', '.join(missing)}, which "
                'ml.hf.Trainer relies on. Install a version that it knows: pip install "transformers==5.27.*"'
            )
        self._suited: list[tuple[Any, ...]] = []
        self.train_dataset = train_dataset  # the base class sets it only after it has made the accelerator
        super().__init__(model, args, data_collator, train_dataset, *arguments, **options)
        self._eval_rows = self.args.eval_batch_size
        """As it was given. Evaluating a loader that has a size of its own overwrites the argument."""
        if isinstance(train_dataset, Data):
            self.train_dataset = self.__loader_of(train_dataset, self.args.train_batch_size)

    # Taking loaders

    def create_accelerator_and_postprocess(self) -> None:
        # Under `accelerate launch`, this is where DeepSpeed's "auto" sizes are resolved.
        if isinstance(self.train_dataset, Loader):
            self.__take_batch_size(self.__loader_of(self.train_dataset, self.args.train_batch_size))
        super().create_accelerator_and_postprocess()

    def __loader_of(self, data: Data | Loader, batch_size: int, **options: Any) -> Loader:
        loader = data if isinstance(data, Loader) else Loader(data, model=self.model, **options)
        seed = self.args.seed if self.args.data_seed is None else self.args.data_seed
        loader.take_defaults(batch_size=batch_size, seed=int(seed))
        return loader

    def __evaluation_loader(self, data: Data | Loader) -> Loader:
        if isinstance(data, Loader):
            return self.__loader_of(copy.copy(data), self._eval_rows)
        if isinstance(self.train_dataset, Loader):  # the same rows as in training, so that the losses compare
            first = self.train_dataset.run.stages[0].recipe
            options = {name: getattr(first, name) for name in ("seq_len", "rows", "objective", "layout")}
            return self.__loader_of(data, self._eval_rows, **options)
        return self.__loader_of(data, self._eval_rows)

    def __rows_per_device(self, loader: Loader) -> int:
        return math.ceil(loader.batch_size / max(self.args.n_gpu, 1))

    def __take_batch_size(self, loader: Loader) -> None:
        args = self.args
        self._train_batch_size = loader.batch_size
        args.per_device_train_batch_size = rows = self.__rows_per_device(loader)
        if args.deepspeed:  # TrainingArguments has already filled in and checked these, with its own batch size
            written, resolved = HfDeepSpeedConfig(args.deepspeed).config, args.hf_deepspeed_config
            resolved.mismatches = [line for line in resolved.mismatches if "batch_size" not in line]
            step_rows = rows * args.world_size * args.gradient_accumulation_steps
            for key, size in {"train_micro_batch_size_per_gpu": rows, "train_batch_size": step_rows}.items():
                if key in written:
                    resolved.config[key] = written[key]
                    resolved.fill_match(key, size, "(from the loader's batch_size)")

    def _get_dataloader(self, dataset: Any, description: str, *arguments: Any, **options: Any) -> Batches:
        if not isinstance(dataset, Data | Loader):
            return super()._get_dataloader(dataset, description, *arguments, **options)
        if not options.get("is_training"):
            dataset = self.__evaluation_loader(dataset)
        assert isinstance(dataset, Loader)
        self.__check_loader(dataset)
        if options.get("is_training"):
            accumulation = self.args.gradient_accumulation_steps
            return TrainingFeed(dataset, accumulation, 0) if self._feed is None else self._feed
        self.args.per_device_eval_batch_size = self.__rows_per_device(dataset)
        if "loss" in self.args.include_for_metrics and self.args.eval_batch_size != dataset.batch_size:
            raise OptionError(
                f"include_for_metrics would give {self.args.eval_batch_size} losses for a batch of "
                f"{dataset.batch_size} rows. Make the loader's batch_size a multiple of the {self.args.n_gpu} GPUs."
            )
        return EvaluationFeed(dataset)

    def __check_loader(self, loader: Loader) -> None:
        ranks = self.args.world_size // (self.get_tp_size() * self.get_cp_size() * self.get_sp_size())
        if loader.world_size != ranks:
            raise OptionError(
                f"the loader divides its rows between {loader.world_size} ranks, but this Trainer has {ranks} "
                "data-parallel ranks. Leave out the loader's rank= and world_size=, or, where the model is split "
                "over processes, give those of the data-parallel group."
            )
        shapes = [stage.shape for stage in loader.run.stages]
        if any(shape.packed and shape.pair_task for shape in shapes) and PAIR_LOGITS.keys() & set(self.label_names):
            raise OptionError(
                "this model's pair head reads one pair in a row. Use pack=False, or a loop of your own with "
                "ml.layouts.packed_pretraining_loss."
            )
        if any(shape.weighted for shape in shapes) and (self.label_smoother or self.compute_loss_func):
            raise OptionError(
                "label smoothing and a compute_loss_func would ignore the batches' loss_weights. Leave them out, or "
                "override compute_loss."
            )
        if any(map(sets_attention, shapes)) and self.args.include_num_input_tokens_seen == "non_padding":
            raise OptionError('these rows have no mask to count: use include_num_input_tokens_seen="all".')
        check_collator(self.data_collator, loader)
        key = id(self.model), loader.layout, loader.tokenizer, loader.batch_size == 1, *shapes
        if key not in self._suited:
            tokenizers = [self.processing_class, getattr(self.data_collator, "tokenizer", None)]
            for tokenizer in tokenizers:
                check_tokenizer(tokenizer, loader)
            own_call = type(self).compute_loss is not Trainer.compute_loss
            own_loss = own_call or self.compute_loss_func is not None
            loader.check_model(self.model, own_call, own_loss, trusts_ids=tokenizers != [None, None])
            self._suited.append(key)

    def num_examples(self, dataloader: Batches) -> int:
        return (dataloader.loader.num_rows or 0) if isinstance(dataloader, Feed) else super().num_examples(dataloader)

    # Starting and resuming

    def _inner_training_loop(self, batch_size: int | None = None, **options: Any) -> TrainOutput:
        if isinstance(self.train_dataset, Data | Loader):  # it may have been set after the Trainer was made
            self.train_dataset = self.__loader_of(self.train_dataset, self.args.train_batch_size)
        loader = self.train_dataset
        if not isinstance(loader, Loader):
            return super()._inner_training_loop(batch_size, **options)
        if self.args.auto_find_batch_size:
            raise OptionError("auto_find_batch_size can't change a loader's batch_size. Leave it out.")
        self.__check_loader(loader)
        if options.get("trial") is not None:  # trials are compared, so each gets the same rows
            self._state_before_trials = self._state_before_trials or loader.state_dict()
            loader.load_state_dict(self._state_before_trials)
        global_step, epochs_done, kept_size = 0, 0, None
        checkpoint = options.get("resume_from_checkpoint")
        if checkpoint:
            saved = transformers.TrainerState.load_from_json(Path(checkpoint, TRAINER_STATE_NAME))
            global_step, epochs_done = saved.global_step, int(saved.epoch or 0)
            if not self.args.ignore_data_skip:
                epochs_done, kept_size = checkpoints.load_state(Path(checkpoint), loader)
        if kept_size:
            loader.take_defaults(batch_size=kept_size)
        self.__take_batch_size(loader)
        self._feed = feed = TrainingFeed(loader, self.args.gradient_accumulation_steps, epochs_done, kept_size)
        self._course = checkpoints.find_course(feed, global_step, self.args.max_steps, self.args.num_train_epochs)
        self._step_begun = None
        try:
            return super()._inner_training_loop(batch_size, **options)
        finally:
            self._feed = None
            loader.close()

    def set_initial_training_values(self, args: transformers.TrainingArguments, dataloader: Batches) -> tuple[int, ...]:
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

    def get_resumed_dataloader(self, dataloader: Batches, num_batches: int) -> Batches:
        return dataloader if self._feed is not None else super().get_resumed_dataloader(dataloader, num_batches)

    def _save_checkpoint(self, model: Model, trial: Any) -> None:
        # Write the loader's state first, so that any checkpoint with a trainer_state.json also has it.
        if self._feed is not None and self.args.should_save:
            step, begun = self.state.global_step, self._step_begun
            # A step's batches are all fetched before it runs, and a signal can ask for a checkpoint in between.
            state = begun[1] if begun is not None and begun[0] == step else checkpoints.snapshot(self._feed)
            checkpoints.write_state(Path(self._get_output_dir(trial), f"{PREFIX_CHECKPOINT_DIR}-{step}"), state)
        super()._save_checkpoint(model, trial)

    def save_model(self, output_dir: str | None = None, *arguments: Any, **options: Any) -> None:
        # We don't set `processing_class`, since that would choose the collator and rewrite special token ids.
        given = self.processing_class is not None or getattr(self.data_collator, "tokenizer", None) is not None
        loader = self.train_dataset if self.train_dataset is not None else self.eval_dataset
        if isinstance(loader, Loader) and loader.tokenizer is not None and not given and self.args.should_save:
            folder = self.args.output_dir if output_dir is None else output_dir
            save_tokenizer(Path(folder), loader.tokenizer, self.model, loader.seq_len)
        super().save_model(output_dir, *arguments, **options)  # last, since it may push the folder to the Hub

    # Weighing losses. Many models, BERT among them, accept num_items_in_batch and ignore it. So we ask each model
    # for its plain mean, and weigh that.

    def __weighs(self, batch: Batch) -> TypeGuard[CountedBatch]:
        scaled_by_user = self.compute_loss_func is not None or self.loss_is_scaled_for_ga
        return isinstance(batch, CountedBatch) and not scaled_by_user and self.get_cp_size() * self.get_sp_size() == 1

    def _get_num_items_in_batch(self, batch_samples: list[CountedBatch], device: torch.device) -> torch.Tensor | None:
        if batch_samples and self.__weighs(batch_samples[0]):
            return None
        if batch_samples and isinstance(batch_samples[0], CountedBatch) and self.args.n_gpu > 1:
            # The base class gives a count for each replica, but the loss is of the whole batch.
            return torch.stack([batch.targets for batch in batch_samples]).sum().to(device)
        return super()._get_num_items_in_batch(batch_samples, device)

    @contextmanager
    def __running(self, model: Model, batch: Batch) -> Iterator[None]:
        """The batch's masks get the model's dtype, and its loss is what one device would give."""
        if isinstance(batch, CountedBatch) and batch.follows_model:
            cast_masks(batch, self.model)
        if not (isinstance(batch, CountedBatch) and isinstance(model, torch.nn.DataParallel) and model.device_ids[1:]):
            yield
            return
        # With this on, the base class multiplies a compute_loss_func's result by the number of replicas.
        averages, self.args.average_tokens_across_devices = self.args.average_tokens_across_devices, False
        try:
            with whole_batch_loss(model, batch.causal, self.label_names):
                yield
        finally:
            self.args.average_tokens_across_devices = averages

    def get_batch_samples(
        self, epoch_iterator: Iterator[Batch], num_batches: int, device: torch.device
    ) -> tuple[list[Batch], torch.Tensor | None]:
        if self._feed is not None:
            self._step_begun = self.state.global_step, checkpoints.snapshot(self._feed)
        batches, count = super().get_batch_samples(epoch_iterator, num_batches, device)
        if batches and self.__weighs(batches[0]):
            targets = torch.stack([batch.targets for batch in batches]).to(device)
            # Gradients are averaged over the ranks, so shares are of a rank's mean number of targets.
            mean = self.accelerator.gather(targets).sum().clamp(min=1) / self.accelerator.num_processes
            for batch, share in zip(batches, targets / mean, strict=True):
                batch.share = share
        return batches, count

    def training_step(
        self, model: Model, inputs: Batch, num_items_in_batch: torch.Tensor | None = None
    ) -> torch.Tensor:
        if self.__weighs(inputs):
            self.current_gradient_accumulation_steps = 1 / inputs.share  # what the base class divides the loss by
            # A mean over no targets is NaN, even at weight 0, so such a batch gets a dummy target.
            for name in {"labels", *PAIR_LOGITS} & inputs.keys():
                last = inputs[name].view(-1)[-1:]
                last.masked_fill_(inputs.targets == 0, 0)
        with self.__running(model, inputs):
            return super().training_step(model, inputs, num_items_in_batch)

    def compute_loss(
        self, model: Model, inputs: Batch, return_outputs: bool = False, *others: Any, **options: Any
    ) -> Any:
        if not return_outputs and self.label_smoother is None and self.__weighs(inputs) and "labels" in inputs:
            inner = target_loss.known_model(model)
            # A hook on the model expects its labels and all its logits.
            if inner is not None and not (inner._forward_hooks or inner._forward_pre_hooks):
                return target_loss.unchecked_loss(model, inputs)
        if "loss_weights" in inputs:
            loss, output = target_loss.weighted_loss(model, inputs)
            if not return_outputs:
                return loss
            return loss, output if isinstance(output, Mapping) else (loss, *output)
        return super().compute_loss(model, inputs, return_outputs, *others, **options)

    def prediction_step(self, model: Model, inputs: Batch, *arguments: Any, **options: Any) -> Any:
        with self.__running(model, inputs):
            loss, logits, labels = super().prediction_step(model, inputs, *arguments, **options)
            if loss is None and self.__weighs(inputs) and target_loss.known_model(model):  # a pair head, and no pairs
                with torch.no_grad(), self.compute_loss_context_manager():
                    loss = target_loss.unchecked_loss(model, self._prepare_inputs(inputs))
        if isinstance(inputs, CountedBatch) and loss is not None:
            targets = inputs.targets.to(loss.device).float()
            if not self.__weighs(inputs):  # then the loss is a share of all the ranks' mean
                targets = self.accelerator.gather(targets).mean()
            self._loss_sums += torch.stack([torch.where(targets > 0, loss * targets, 0), targets]).cpu()
        return loss, logits, labels

    def evaluation_loop(
        self,
        dataloader: Batches,
        description: str,
        prediction_loss_only: bool | None = None,
        ignore_keys: list[str] | None = None,
        metric_key_prefix: str = "eval",
    ) -> EvalLoopOutput:
        self._loss_sums = torch.zeros(2, dtype=torch.float64)
        output = super().evaluation_loop(dataloader, description, prediction_loss_only, ignore_keys, metric_key_prefix)
        if isinstance(dataloader, Feed) and f"{metric_key_prefix}_loss" in output.metrics:
            sums = self.accelerator.gather(self._loss_sums[None].float().to(self.args.device))
            loss, targets = sums.sum(dim=0).tolist()
            output.metrics[f"{metric_key_prefix}_loss"] = loss / targets if targets else math.nan
        return output
