"""What a Trainer iterates over in place of a DataLoader."""

from collections.abc import Iterator
from contextlib import closing
from itertools import islice

import torch

from maskloom.batch import Batch
from maskloom.errors import OptionError
from maskloom.frameworks import from_numpy
from maskloom.integrations.accelerate_state import announce_end
from maskloom.layouts import HuggingFace
from maskloom.loader import Loader
from maskloom.loader.steps import plan_steps
from maskloom.models.target_loss import loss_size


class CountedBatch(Batch):
    targets: torch.Tensor
    """How many tokens the loss is a mean over."""
    causal: bool
    follows_model: bool
    """Whether its dense attention masks should be cast to the model's dtype."""
    share: torch.Tensor
    """The weight of this batch's loss within its optimizer step."""


class Feed:
    def __init__(self, loader: Loader) -> None:
        if loader.framework not in ("numpy", "torch"):
            raise OptionError(f'Trainer runs torch, but the loader has framework="{loader.framework}". Use "torch".')
        self.loader = loader

    def _counted(self) -> Iterator[CountedBatch]:
        with closing(iter(self.loader)) as batches:  # type: ignore[type-var]
            shape, layout = self.loader.shape, self.loader.layout
            for arrays in batches:
                batch = CountedBatch(from_numpy(arrays) if self.loader.framework == "numpy" else arrays)
                if "labels" not in batch:
                    raise OptionError(f'Trainer needs `labels`, and these batches have {list(batch)}. Use layout="hf".')
                batch.causal, shape = shape.causal, self.loader.shape  # the next batch may be of another stage
                batch.follows_model = isinstance(layout, HuggingFace) and layout.dtype is None
                batch.targets = loss_size(batch, batch.causal)
                yield batch


class TrainingFeed(Feed):
    """Yields only batches that make up whole optimizer steps, as `plan_steps` counts them."""

    def __init__(self, loader: Loader, grad_accum_steps: int, epochs_done: int, kept_size: int | None = None) -> None:
        super().__init__(loader)
        self.kept_batch_size = kept_size  # of a run that began before a Trainer gave loaders its own
        if loader.recipe.epoch is not None:
            raise OptionError("a loader with epoch= keeps no position, so training could not resume. Leave it out.")
        self._accumulation = grad_accum_steps
        self.steps_per_epoch = plan_steps(loader, num_steps=0, grad_accum_steps=grad_accum_steps).steps_per_epoch
        if self.steps_per_epoch:  # resumed elsewhere, a run with a growing batch may need one more step
            self.steps_per_epoch = max(self.steps_per_epoch, self.steps_left)
        self.first_epoch = loader.epoch - epochs_done if loader.run.repeats else 0
        """The loader's epoch in the Trainer's epoch 0."""
        if self.steps_per_epoch and not self.steps_left:
            loader.set_epoch(loader.epoch + 1)

    @property
    def steps_left(self) -> int:
        """Optimizer steps left in this epoch, if the loader has epochs."""
        return self.loader.rest_of_epoch().countdown // self._accumulation

    def __len__(self) -> int:
        return (self.steps_per_epoch or len(self.loader)) * self._accumulation

    def set_epoch(self, epoch: int) -> None:
        if self.steps_per_epoch:
            self.loader.set_epoch(self.first_epoch + epoch)

    def __iter__(self) -> Iterator[CountedBatch]:
        if not self.steps_per_epoch:
            yield from self._counted()
            return
        epoch, count = self.loader.epoch, self.steps_left * self._accumulation
        for number, batch in enumerate(islice(self._counted(), count), 1):
            if number == count:
                self.loader.close()
                self.loader.set_epoch(epoch + 1)
            yield batch


class EvaluationFeed(Feed):
    """Every row of the loader's epoch, whatever its `last`. The loader does not move, so results can be compared."""

    def __init__(self, loader: Loader) -> None:
        if loader.num_rows is None:
            raise OptionError("a Mix never ends. To evaluate on each part, pass a dict of loaders as eval_dataset.")
        super().__init__(loader.replaying(loader.epoch, "pad"))

    def __len__(self) -> int:
        return len(self.loader)

    def __iter__(self) -> Iterator[Batch]:
        loader = self.loader
        last_rows = (loader.num_rows or 0) % (loader.batch_size * loader.world_size)
        return announce_end(self._counted(), len(self), loader.batch_size, last_rows)
