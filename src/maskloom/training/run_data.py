"""The data of a run: building text, holding some out, and making the loaders."""

import os
import warnings
from collections.abc import Generator, Iterator, Mapping
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskloom import formats, layouts
from maskloom.building.build import build
from maskloom.building.builder import OtherCorpusError
from maskloom.corpus import Corpus
from maskloom.errors import DataWarning, OptionError, StateError
from maskloom.evaluation.models import max_tokens
from maskloom.examples import IGNORE, Batch
from maskloom.formats.finding import kind_of_tokens
from maskloom.formats.records import Records
from maskloom.hf.attention import use_packed_attention
from maskloom.hf.replicas import PAIR_LOGITS
from maskloom.layouts import configs
from maskloom.loader import Loader
from maskloom.loader.config import open_data
from maskloom.objectives import MLM, Causal
from maskloom.rows import Chunks, Sentences
from maskloom.stream.mix import Mix
from maskloom.tokenizer import Tokenizer

HELD_OUT_TOKENS, HELD_OUT_SHARE = 200_000, 0.02
"""By default, the smaller of the two is held out."""

Data = Corpus | Records | Mix


def open_run_data(
    data: Any, folder: Path, tokenizer: Tokenizer | None, reading: Mapping[str, Any], begun: bool, progress: bool
) -> Data:
    """Text is built into the run's folder. Until the run has `begun`, it replaces other text that was built there."""
    if isinstance(data, Mapping) and data.keys() == {"path"}:
        data = data["path"]
    if isinstance(data, Corpus | Records | Mix):
        opened = data
    elif isinstance(data, Mapping) and data.keys() & {"path", "mix"}:
        opened = open_data(data)
    elif kind := kind_of_tokens(data):
        opened = formats.open(data, None if kind == "corpus" else tokenizer)
    else:
        return _build_text(data, folder, tokenizer, {"document_per": "auto", **reading}, begun, progress)
    if reading:
        raise OptionError(f"{next(iter(reading))} says how to read text, and this data is tokenized. Leave it out.")
    return opened


def _build_text(
    text: Any, folder: Path, tokenizer: Tokenizer | None, reading: dict[str, Any], begun: bool, progress: bool
) -> Corpus:
    if tokenizer is None:
        raise OptionError("this model has no tokenizer with which to read the text. Name one with --tokenizer.")
    for path in text[:1000] if isinstance(text, list) else [text]:
        if (
            isinstance(path, str | os.PathLike)
            and os.path.isdir(path)
            and Path(path).resolve() in folder.resolve().parents
        ):
            raise OptionError(
                f"{folder}: is inside {os.fspath(path)}, and would be read as text. Choose another folder."
            )
    try:
        return build(text, folder / "corpus", tokenizer=tokenizer, overwrite=not begun, progress=progress, **reading)
    except OtherCorpusError as error:
        raise StateError(
            f"{folder}: holds another run, whose corpus was {error.difference}. Give the same text and options to go "
            "on with it, or choose another folder."
        ) from None


def parts_of(data: Data) -> list[Corpus | Records]:
    return [part for part, _ in data.parts.values()] if isinstance(data, Mix) else [data]


def with_defaults(recipe: Mapping[str, Any], data: Data, model: Any, masked: bool, device: Any) -> dict[str, Any]:
    """The Loader's arguments for training this model. Switches the model's attention where rows are packed."""
    for name in ("epoch", "rank", "world_size"):
        if recipe.get(name) is not None:
            raise OptionError(f"a training run sets {name} itself. Leave it out of the recipe.")
    options, first = {name: value for name, value in recipe.items() if value is not None}, parts_of(data)[0]
    positions = max_tokens(model)
    if isinstance(first, Corpus):
        seq_len = options.setdefault("seq_len", min(512, positions or 512))
        packs = isinstance(seq_len, int) and configs.packing_verdict(model.config, seq_len).status == "proven"
        rows = Sentences(pack=True, max_per_row=max(32, seq_len // 8)) if packs else Chunks(across_documents=True)
        packed = getattr(options.setdefault("rows", rows), "pack", False)
        options.setdefault("objective", MLM() if masked else Causal())
    else:
        seq_len, packed = first.shape.seq_len, first.shape.packed
        if not (masked and first.shape.max_predictions):
            options.setdefault("objective", MLM() if masked else Causal())
    if isinstance(seq_len, int):
        if positions and seq_len > positions:
            raise OptionError(f"seq_len={seq_len}, but the model has only {positions} positions. Lower seq_len.")
        options.setdefault("batch_size", max(1, (4096 if device.type == "cpu" else 16_384) // max(1, seq_len)))
    if isinstance(options.get("objective"), MLM if not masked else Causal):
        kind = "a masked model, which needs ml.MLM" if masked else "a causal model, which needs ml.Causal"
        raise OptionError(f"{model.config.model_type} is {kind}. Leave the objective out.")
    if packed:
        use_packed_attention(model)
    return options | {
        "layout": layouts.HuggingFace(model.config),
        "framework": "torch",
        "device": device,
        "last": "wrap",
    }


class RunData:
    """The loader for training, and the rows that are held out from it."""

    def __init__(self, data: Data, options: dict[str, Any], held_out_tokens: int | None) -> None:
        self._held_out: list[tuple[Loader, int]] = []
        """Loaders, and how many of each one's first rows count."""
        self._held_records: set[tuple[str | None, int]] = set()
        if held_out_tokens != 0 and isinstance(parts_of(data)[0], Corpus):
            data = self._split_documents(data, options, held_out_tokens)
        self.loader = loader = Loader(data, **options)
        if held_out_tokens != 0 and not self._held_out:
            self._hold_records(
                Loader(data, **dict(options, seed=loader.recipe.seed + 1, shuffle=True)), held_out_tokens
            )
        assert loader.tokenizer is not None
        self._not_text = [*loader.tokenizer.template.ids, loader.shape.pad_id]

    def _split_documents(self, data: Data, options: dict[str, Any], tokens: int | None) -> Data:
        parts: Any = data.parts if isinstance(data, Mix) else {"": (data, 1)}
        kept, total_weight = {}, sum(weight for _, weight in parts.values())
        for name, (corpus, weight) in parts.items():
            wanted = (tokens or HELD_OUT_TOKENS) * weight / total_weight
            wanted = wanted if tokens else min(wanted, HELD_OUT_SHARE * corpus.num_tokens)
            if weight and len(corpus) > 1:
                corpus, held_out = corpus.split(tokens=max(1, round(wanted)))
                with warnings.catch_warnings():
                    warnings.simplefilter("ignore", DataWarning)  # the training loader says the same
                    loader = Loader(held_out, **dict(options, last="pad"))
                self._held_out.append((loader, loader.num_rows or 0))
            kept[name] = corpus, weight
        if not self._held_out:
            raise OptionError(
                "the data is one document, so none can be held out. Give more text, cut it up with --document-per "
                "paragraph or line, or do without by --held-out-tokens 0."
            )
        return Mix(kept) if isinstance(data, Mix) else kept[""][0]

    def _hold_records(self, loader: Loader, tokens: int | None) -> None:
        """Records have no split. The first ones in another order are held out, and training blanks them."""
        total = sum(map(len, parts_of(loader.data)))
        rows = (
            -(-tokens // loader.seq_len) if tokens else min(HELD_OUT_TOKENS // loader.seq_len, HELD_OUT_SHARE * total)
        )
        rows = max(1, min(int(rows), total // 2))
        self._held_records = {(row[0].part, row[0].document) for row in loader.row_maker.sources(np.arange(rows))}
        self._held_out.append((loader, rows))

    @property
    def text_per_row(self) -> float:
        """Exact for a corpus, and else the mean of the first rows."""
        if account := self.loader.account:
            return account.used / account.rows
        examples = self.loader.row_maker.at(np.arange(max(8, (1 << 20) // self.loader.seq_len)))
        return max(1, int(self.count_text({"input_ids": examples.inputs, "labels": examples.labels}))) / len(examples)

    def count_text(self, batch: Batch) -> torch.Tensor:
        """The batch's tokens, without padding and the template's tokens."""
        inputs, labels = torch.as_tensor(batch["input_ids"]), torch.as_tensor(batch["labels"])
        tokens = torch.where(labels == IGNORE, inputs, labels)
        return (~torch.isin(tokens, torch.tensor(self._not_text, device=tokens.device))).sum()

    def training_batches(self, end: int, skipped: tuple[range, ...]) -> Generator[Batch, None, None]:
        """From the loader's position on. Rows that are skipped, held out or past the end are blank."""
        loader = self.loader
        for batch in loader:
            start = loader.position - loader.batch_size * loader.world_size
            positions = start + loader.rank * loader.batch_size + np.arange(loader.batch_size)
            blank = positions >= end
            for rows in skipped:
                blank |= (rows.start <= positions) & (positions < rows.stop)
            if self._held_records:
                blank |= [(row[0].part, row[0].document) in self._held_records for row in loader.sources(start)]
            yield _blanked(batch, blank, loader.shape.pad_id)

    def held_out_batches(self) -> Iterator[Batch]:
        """The same rows and masks every time, and equally many batches on every rank."""
        for loader, rows in self._held_out:
            stride, own = loader.batch_size * loader.world_size, loader.rank * loader.batch_size
            loader.seek(0)
            for number, batch in enumerate(islice(loader, -(-rows // stride))):
                yield _blanked(batch, number * stride + own + np.arange(loader.batch_size) >= rows, loader.shape.pad_id)


def _blanked(batch: Batch, rows: np.ndarray, pad_id: int) -> Batch:
    """Their tokens go too: a row that makes NaNs would spoil the gradient even with no targets."""
    if rows.any():
        for name in {"input_ids", "labels", *PAIR_LOGITS} & batch.keys():
            chosen = torch.from_numpy(rows).to(batch[name].device)
            batch[name].view(len(rows), -1)[chosen] = pad_id if name == "input_ids" else IGNORE
    return batch
