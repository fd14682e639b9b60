"""A seeded sample of text for a quantizer to observe."""

from itertools import islice
from typing import Any

import numpy as np

from maskloom.batch import IGNORE, Batch
from maskloom.corpus import Corpus
from maskloom.errors import OptionError, check_flag, check_int
from maskloom.evaluation.batches import Batches, View
from maskloom.evaluation.passages import documents, encode, in_batches, opened, reading_of
from maskloom.frameworks.convert import Array, Device
from maskloom.kernels.randomness import permute, root_key
from maskloom.models.calling import inference, on_device_of
from maskloom.models.kinds import Model
from maskloom.tokenizer.engines.engine import offsets_of

TokenizedDocuments = Corpus | list[np.ndarray]


class CalibrationLoader(Batches):
    """Exactly `samples` rows, drawn without replacement, the same at any batch size. Raising it only adds rows.

    Rows are windows with no padding, cut from all documents laid end to end with a separator between them. With
    `pad=True` a row is the start of one document, padded on the right. Either is framed by the tokenizer's template.
    A batch has int64 `input_ids` and `attention_mask` [B, seq_len]; the last may be smaller.

    `data` is what `ml.build` takes, lists of ids, or a Corpus; `reading` is `build`'s options for reading it. All but
    a Corpus is tokenized in memory, as far as its first `limit` documents.
    """

    def __init__(
        self,
        data: Any,
        tokenizer: Any = None,
        samples: int = 128,
        seq_len: int = 512,
        batch_size: int = 1,
        seed: int = 0,
        *,
        pad: bool = False,
        pad_id: int | None = None,
        limit: int | None = None,
        framework: str = "torch",
        device: Device = None,
        **reading: Any,
    ) -> None:
        self.num_rows = check_int("samples", samples, 1)
        self.seed = check_int("seed", seed)
        check_flag("pad", pad)
        self.pad = pad
        limit = None if limit is None else check_int("limit", limit, 1)
        how = reading_of(reading)
        data, tokenizer = opened(data, tokenizer)
        super().__init__(tokenizer, batch_size, pad_id, framework, device)
        prefix, suffix = tokenizer.template.prefix, tokenizer.template.suffix
        self.seq_len = check_int("seq_len", seq_len, len(prefix) + len(suffix) + 1)

        if isinstance(data, Corpus):
            lengths = data.column("tokens")[:limit]
        else:
            groups = in_batches(islice(documents(data, tokenizer, how), limit))
            data = [ids for group in groups for ids in encode(group, tokenizer)]
            lengths = np.array([len(ids) for ids in data], np.int64)
        bodies = (self._starts if pad else self._windows)(data, lengths, self.seq_len - len(prefix) - len(suffix))
        self._rows = [np.array([*prefix, *body, *suffix], np.int32) for body in bodies]

    def as_tuples(self) -> View[tuple["Array | Batch", Array]]:
        """`(input, label)` for each batch, as Neural Compressor 2.x wants its `calib_dataloader`.

        The input is the ids or, with `pad`, the whole batch. The label is the ids, with -100 on padding.
        """
        return View(self, self._pair)

    @property
    def example_inputs(self) -> tuple[Array] | Batch:
        """The first batch, as `run_fn` passes it: `(input_ids,)` or, with `pad`, a dict of keyword arguments."""
        batch = next(iter(self))
        return batch if self.pad else (batch["input_ids"],)

    def run_fn(self, model: Model) -> None:
        """Run `model` on every batch, without dropout or gradients, as Neural Compressor 3.x wants."""
        with inference(model):
            for batch in self:
                batch = on_device_of(model, batch)
                model(**batch) if self.pad else model(batch["input_ids"])

    def _pair(self, number: int) -> tuple["Array | Batch", Array]:
        arrays = self._batch(number)
        batch = self._deliver({**arrays, "labels": np.where(arrays["attention_mask"], arrays["input_ids"], IGNORE)})
        labels = batch.pop("labels")
        return batch if self.pad else batch["input_ids"], labels

    def _batch(self, number: int) -> Batch:
        rows = self._rows[number * self.batch_size : (number + 1) * self.batch_size]
        return self._inputs(rows, (len(rows), self.seq_len))

    def _choose(self, available: int, what: str, remedy: str) -> list[int]:
        if available < self.num_rows:
            raise OptionError(f"samples={self.num_rows}, and this data has only {available:,} {what}. {remedy}")
        return list(permute(root_key(self.seed, "calibration"), np.arange(self.num_rows), available).tolist())

    def _starts(self, data: TokenizedDocuments, lengths: np.ndarray, width: int) -> list[list[int]]:
        filled = np.flatnonzero(lengths)
        remedy = "Give more, or lower samples. A plain text file is one document unless document_per= cuts it up."
        return [data[filled[index]][:width].tolist() for index in self._choose(len(filled), "documents", remedy)]

    def _windows(self, data: TokenizedDocuments, lengths: np.ndarray, width: int) -> list[list[int]]:
        separator = [id for id in (self.tokenizer.eos_id, self.tokenizer.sep_id) if id is not None][:1]
        filled = np.flatnonzero(lengths)
        offsets = offsets_of(lengths[filled] + len(separator))

        def window(start: int) -> list[int]:
            index = int(np.searchsorted(offsets, start, "right")) - 1
            skip = start - offsets[index]
            ids: list[int] = []
            while len(ids) < width:
                ids += data[filled[index]][skip : skip + width].tolist() + separator
                index, skip = index + 1, 0
            return ids[:width]

        available = max(0, int(offsets[-1]) - len(separator)) // width
        remedy = "Give more text, lower samples or seq_len, or set pad=True for a document a row."
        return [window(index * width) for index in self._choose(available, f"windows of {self.seq_len} tokens", remedy)]
