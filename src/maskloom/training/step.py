"""A step's gradients, and the loss on held-out text. Batches are cut into passes that fit the device's memory."""

import math
import re
import warnings
from collections.abc import Callable, Iterable, Iterator, Sequence
from contextlib import ExitStack, contextmanager, nullcontext
from functools import partial
from typing import NamedTuple

import numpy as np
import torch
from accelerate import Accelerator
from accelerate.utils.memory import clear_device_cache
from torch.nn.parallel import DistributedDataParallel

from maskloom.batch import Examples
from maskloom.errors import OptionError, log
from maskloom.loader import Loader
from maskloom.models.configs import PACKED_ATTENTION_TYPES
from maskloom.models.kinds import Model, has_own_forward
from maskloom.training.data import StageBatch
from maskloom.training.device import precision_of, using_tf32
from maskloom.training.fast_path import FastPath
from maskloom.training.options import TrainOptions
from maskloom.training.passes import Passes, targets_in, to_device

PASS_TOKENS = {"cpu": 4096, "mps": 16_384, "cuda": 32_768}
"""The most tokens in a pass, where the user gave no batch size."""
_OUT_OF_MEMORY = re.compile("out of memory|can't allocate memory|_ALLOC_FAILED")


class Totals(NamedTuple):
    """Of a step, over all ranks."""

    loss: float
    norm: float
    """Of the gradient, before clipping."""
    targets: int
    sums: list[float]


class Stepper:
    def __init__(
        self,
        accelerator: Accelerator,
        module: Model,
        optimizer: torch.optim.Optimizer,
        loader: Loader,
        options: TrainOptions,
        given_sizes: Sequence[bool],
        run_tokens: float,
    ) -> None:
        """`given_sizes` tells for each stage whether its batch size is the user's, which is then never cut."""
        self._accelerator, self._optimizer, self._loader, self._options = accelerator, optimizer, loader, options
        self._device, self._ranks, self._given_sizes = accelerator.device, accelerator.num_processes, given_sizes
        self._model = self._module = module
        dtype = precision_of(options, self._device)
        self.scaler = torch.amp.GradScaler(self._device.type) if dtype == torch.float16 else None
        self._passes = Passes(module=module, layout=loader.layout, device=self._device, dtype=dtype)
        self._path = FastPath(self._passes, options, run_tokens / self._ranks)
        self._most_tokens = PASS_TOKENS.get(self._device.type, 16_384)
        self._sizes: dict[tuple[int, int], tuple[int, int]] = {}
        """For a stage and a batch size: the rows in a pass, and its room for sequences' edges."""
        self._has_unused_weights = has_own_forward(module) or module.config.model_type not in PACKED_ATTENTION_TYPES
        self._loss, self._targets, self._divisor = torch.zeros(()), 0, 1

    @contextmanager
    def running(self) -> Iterator[None]:
        with ExitStack() as undoing:
            undoing.enter_context(using_tf32(self._device.type == "cuda" and self._options.precision != "fp32"))
            for values in self._module.state_dict().values() if self._ranks > 1 else ():
                torch.distributed.broadcast(values, 0)  # each rank may have drawn its own
            with torch.random.fork_rng(devices=[]):
                self._path.take(undoing, partial(self._first_rows, 0, 16))
            if self._passes.has_fixed_shapes:
                self._loader.check_model(self._module, trusts_ids=True)
            yield

    # A step

    def backward(self, batches: list[StageBatch], seed: int) -> None:
        """Queue the work of a step's gradients. The ranks' targets are not yet known, so `totals` divides by those."""
        while _runs_out(partial(self._backward, batches, seed)):
            self._optimizer.zero_grad()
            stage = max(batches, key=lambda batch: len(batch.rows) * batch.rows.shape.seq_len)
            size = self._sizes.get((stage.stage, len(stage.rows)), (1,))[0]
            if self._ranks > 1 or self._given_sizes[stage.stage] or size == 1:  # other ranks await these gradients
                raise self._out_of_memory(size, stage.rows.shape.seq_len)
            self._most_tokens, self._sizes = size // 2 * stage.rows.shape.seq_len, {}

    def _backward(self, batches: list[StageBatch], seed: int) -> None:
        self._module.train()
        work = []
        for batch in batches:
            size, edges = self._size_of(batch)
            work += [(rows, batch.rows, edges) for rows in self._passes.cut(batch.rows, size)]
        if self._ranks > 1 and self._model is self._module:
            self._model = _in_parallel(self._module, self._has_unused_weights)
        # This is the same on all ranks, and near enough to the targets to keep half precision's range.
        self._divisor = sum(len(rows) * (rows.shape.max_predictions or rows.shape.seq_len) for _, rows in batches)
        self._targets = sum(targets_in(batch.rows) for batch in batches)
        self._loss = torch.zeros((), device=self._device)
        torch.manual_seed(seed)
        for each in work:
            with self._model.no_sync() if self._ranks > 1 and each is not work[-1] else nullcontext():
                loss = self._passes.summed_loss(self._model, *each)
                (self.scaler.scale(loss / self._divisor) if self.scaler else loss / self._divisor).backward()
            self._loss += loss.detach()

    def totals(self, *counts: float) -> Totals:
        """A step's one wait for the device, and its one exchange besides gradients. It sums `counts` over the ranks.

        The gradients are then those of the mean loss over all ranks' targets, clipped to a norm of 1.
        """
        if self.scaler:
            self.scaler.unscale_(self._optimizer)
        gradients = [weights.grad for weights in self._module.parameters() if weights.grad is not None]
        norm = torch.nn.utils.get_total_norm(gradients)
        loss, norm, targets, *sums = self.sums([self._loss, norm], [self._targets, *counts])
        factor = self._divisor * self._ranks / max(1, targets)  # the ranks' gradients were averaged
        norm = norm / self._ranks * factor
        if self.scaler:
            self.scaler.update()
        if math.isfinite(norm):
            torch._foreach_mul_(gradients, factor * min(1, 1 / (norm + 1e-6)))
        return Totals(loss / max(1, targets), norm, int(targets), sums)

    def sums(self, tensors: list[torch.Tensor], numbers: Sequence[float] = ()) -> list[float]:
        """Each of the device's `tensors` and the host's `numbers`, summed over the ranks."""
        return list(self._of_each_rank(tensors, numbers).sum(0).tolist())

    def _of_each_rank(self, tensors: list[torch.Tensor], numbers: Sequence[float]) -> np.ndarray:
        own = [*(each.float().reshape(1) for each in tensors), to_device(np.array(numbers, np.float32), self._device)]
        return np.array(self._accelerator.gather(torch.cat(own)[None]).tolist())

    # The size of a pass

    def _size_of(self, batch: StageBatch) -> tuple[int, int]:
        """A size is tried out first wherever a later change would cost a graph, or leave other ranks waiting."""
        stage, rows, seq_len = batch.stage, len(batch.rows), batch.rows.shape.seq_len
        if (stage, rows) in self._sizes:
            return self._sizes[stage, rows]
        may_cut, is_tried = not self._given_sizes[stage], self._passes.has_fixed_shapes or self._ranks > 1
        size = _evenly(rows, self._most_tokens // seq_len) if may_cut else rows
        with self._path.eagerly():
            while is_tried and _runs_out(partial(self._rehearse, stage, size, True)) and may_cut and size > 1:
                size = _evenly(rows, size // 2)
        if self._ranks > 1:
            size = int(self._of_each_rank([], [size]).min())
        if self._path.is_compiled:
            self._path.try_compiled(partial(self._rehearse, stage, size, False))
        if size < rows:
            log.info("each batch of %s × %s goes through the model %s rows at a time", rows, seq_len, size)
        self._sizes[stage, rows] = size, self._edges(stage, size) if self._passes.has_fixed_shapes else 1
        return self._sizes[stage, rows]

    def _rehearse(self, stage: int, size: int, reserves: bool) -> None:
        """A pass that leaves no trace. With `reserves`, it takes the memory too that later steps will need."""
        trained = [weights for weights in self._module.parameters() if weights.requires_grad]
        # Earlier passes' gradients, the optimizer's two moments, and DDP's buckets.
        copies = 1 + 2 * (not self._optimizer.state) + (self._ranks > 1 and self._model is self._module)
        reserve = [torch.empty_like(weights) for weights in trained * copies if reserves]
        if reserves and self._device.type == "cuda":  # against fragmentation
            reserve.append(trained[0].new_empty(torch.cuda.mem_get_info()[1] // 20, dtype=torch.uint8))
        buffers = [(values, values.clone()) for values in self._module.buffers()]
        try:
            rows = self._first_rows(stage, size)
            loss = self._passes.summed_loss(self._module, rows, edges=self._edges(stage, size))
            gradients = torch.autograd.grad(loss, trained, allow_unused=True)
            self._has_unused_weights |= any(each is None for each in gradients)
        finally:
            for values, before in buffers:
                values.data.copy_(before)

    def _first_rows(self, stage: int, count: int) -> Examples:
        run = self._loader.run
        start, end = [*run.starts, run.end][stage : stage + 2]
        rows = run.stages[stage].row_maker.at(np.arange(start, min(end, start + count)))
        return rows[np.arange(count) % len(rows)]

    def _edges(self, stage: int, size: int) -> int:
        """Ample, but not the most that rows can have: flash attention spends time and memory on empty sequences too."""
        rows = self._first_rows(stage, max(size, 64))
        counts = np.count_nonzero(np.diff(rows.bounds), axis=1) + 1  # a row's padding is one more
        ample = size * counts.mean() * 1.25 + 6 * math.sqrt(size) * counts.std() + 16
        return int(min(ample, size * (rows.shape.max_per_row + 1) + 1))

    def _out_of_memory(self, rows: int, seq_len: int) -> OptionError:
        ways = ["a lower --batch-size"] if rows > 1 else []
        if rows > 1 and any(self._given_sizes):
            ways = ["--step-tokens in place of --batch-size, so that the run finds a size that fits"]
        if not self._options.gradient_checkpointing:
            ways.append("--gradient-checkpointing")
        remedy = ", or ".join(ways) or "a lower --seq-len, or a smaller model"
        return OptionError(f"the device ran out of memory on {rows} × {seq_len} tokens. Rerun with {remedy}.")

    # Held-out text

    def score(self, batches: Iterable[Examples]) -> list[float]:
        """The summed loss and the number of targets, over all ranks."""
        self._module.eval()
        losses, targets = [torch.zeros((), device=self._device)], 0

        def add(batch: Examples, size: int) -> None:
            parts = self._passes.cut(batch, size)
            losses.append(sum(self._passes.summed_loss(self._module, rows, batch) for rows in parts))

        with torch.no_grad(), self._path.eagerly():
            for batch in batches:
                seq_len = batch.shape.seq_len
                size = _evenly(len(batch), self._most_tokens // seq_len)
                while _runs_out(partial(add, batch, size)):
                    if size == 1:
                        raise self._out_of_memory(size, seq_len)
                    size = _evenly(len(batch), size // 2)
                targets += targets_in(batch)
        return self.sums([torch.stack(losses).sum()], [targets])


def _evenly(rows: int, most: int) -> int:
    """The size of the fewest equal passes that have at most so many rows."""
    return math.ceil(rows / math.ceil(rows / max(1, most)))


def _runs_out(work: Callable[[], None]) -> bool:
    """Whether the work ran out of memory. What it had taken is then free again."""
    try:
        work()
        return False
    except RuntimeError as error:
        if not (isinstance(error, torch.OutOfMemoryError) or _OUT_OF_MEMORY.search(str(error))):
            raise
    clear_device_cache(garbage_collection=True)
    return True


def _in_parallel(module: Model, has_unused_weights: bool) -> DistributedDataParallel:
    """Looking for unused weights costs each step a wait, and so would sending the buffers."""
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", FutureWarning)  # the argument's new name is not in torch 2.11
        return DistributedDataParallel(module, broadcast_buffers=False, find_unused_parameters=has_unused_weights)
