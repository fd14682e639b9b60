"""The data of a run: building text, holding some out, and making the loaders."""

import os
import warnings
from collections.abc import Generator, Iterator, Mapping
from contextlib import closing, suppress
from dataclasses import fields, replace
from itertools import islice
from pathlib import Path
from typing import Any

import numpy as np
import torch

from maskloom import formats
from maskloom.building.build import build
from maskloom.building.builder import OtherCorpusError
from maskloom.corpus import Corpus
from maskloom.errors import DataWarning, OptionError, StateError
from maskloom.examples import IGNORE, Batch
from maskloom.formats.finding import kind_of_tokens
from maskloom.formats.records import Records
from maskloom.hf.attention import use_packed_attention
from maskloom.hf.replicas import PAIR_LOGITS
from maskloom.loader import Loader
from maskloom.loader.config_data import VIEW_KEYS, apply_views, columns_named, open_data
from maskloom.loader.for_model import USUAL_LENGTH
from maskloom.models.kinds import max_tokens
from maskloom.recipe import Recipe, batch_sizes
from maskloom.rows.cutter import end_of_text
from maskloom.rows.token_account import MixAccount
from maskloom.stream.choices import Data, corpora_of
from maskloom.stream.mix import Mix
from maskloom.stream.row_maker import RowMaker
from maskloom.tokenizer import Tokenizer

HELD_OUT_TOKENS, HELD_OUT_SHARE = 200_000, 0.02
"""By default, this many tokens or this share of them is held out, whichever is less."""


def open_run_data(
    data: Any, folder: Path, tokenizer: Tokenizer | None, reading: Mapping[str, Any], begun: bool, progress: bool
) -> Data:
    """Open the data, building text into the run's folder. Until the run has `begun`, that replaces an earlier build."""
    views = {}
    if isinstance(data, Mapping) and data.keys() - set(VIEW_KEYS) == {"path"}:
        data, views = data["path"], {key: data[key] for key in VIEW_KEYS if data.get(key) is not None}
    if isinstance(data, Corpus | Records | Mix):
        opened = data
    elif isinstance(data, Mapping) and data.keys() & {"path", "mix"}:
        opened = open_data(data)
    elif "dtype" not in reading and reading.get("format") != "ids" and (kind := kind_of_tokens(data)):
        opened = formats.open(data, None if kind == "corpus" else tokenizer)
    else:
        reading = {"document_per": "auto", "keep": columns_named(views), **reading}
        opened, reading = _build_text(data, folder, tokenizer, reading, begun, progress), {}
    if reading:
        raise OptionError(f"{next(iter(reading))} says how to read text, and this data is tokenized. Leave it out.")
    return apply_views(opened, views, "data")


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


def with_defaults(recipe: Mapping[str, Any], model: Any, device: Any) -> dict[str, Any]:
    """The Loader's arguments for training this model."""
    for name in ("epoch", "rank", "world_size"):
        if recipe.get(name) is not None:
            raise OptionError(f"a training run sets {name} itself. Leave it out of the recipe.")
    given = {name: value for name, value in recipe.items() if value is not None}
    last = "pad" if "stages" in given else "wrap"
    return given | {"last": last, "layout": "hf", "framework": "torch", "device": device, "model": model}


def _sized(data: Data, options: dict[str, Any], state: Mapping[str, Any] | None) -> Loader:
    """A loader whose batches, unless their size is given, hold a number of tokens that suits the device."""
    model, tokens = options["model"], 4096 if options["device"].type == "cpu" else 16_384
    first = parts_of(data)[0]
    usual = first.shape.seq_len if isinstance(first, Records) else min(USUAL_LENGTH, max_tokens(model) or USUAL_LENGTH)
    recipe = Recipe(seq_len=options.get("seq_len", usual), stages=options.get("stages"))
    if "batch_size" not in options and recipe.stages:
        sizes = [each.batch_size or max(1, tokens // (each.seq_len or recipe.seq_len or 1)) for each in recipe.stages]
        options = options | {"stages": [replace(s, batch_size=n) for s, n in zip(recipe.stages, sizes, strict=True)]}
    loader = Loader(data, **{"batch_size": max(1, tokens // (recipe.seq_len or 1)), **options})
    if state is not None:
        with suppress(StateError):  # the run names all that differs
            loader.load_state_dict(state)
    if any(maker.shape.packed for _, maker in loader.stage_makers()):
        use_packed_attention(model)
    return loader


class RunData:
    """The loader for training, and the rows that are held out from it."""

    def __init__(
        self, data: Data, options: dict[str, Any], held_out_tokens: int | None, state: Mapping[str, Any] | None
    ) -> None:
        self._held_out: dict[str, tuple[Loader, int]] = {}
        """Part name ("" without a Mix) → a loader, and how many of its first rows are held-out rows."""
        self._held_records: set[tuple[str | None, int]] = set()
        held_out: dict[str, Corpus] = {}
        holds_documents = held_out_tokens != 0 and isinstance(parts_of(data)[0], Corpus)
        if holds_documents:
            data, held_out = self._split_documents(data, held_out_tokens)
        self.loader = loader = _sized(data, options, state)
        if holds_documents:
            self._hold_documents(held_out)
        elif held_out_tokens != 0:
            reordered = {**options, "seed": loader.recipe.seed + 1, "shuffle": True}
            self._hold_records(_sized(data, reordered, None), held_out_tokens)
        assert loader.tokenizer is not None
        self._not_text = [*loader.tokenizer.template.ids, loader.shape.pad_id]
        if any(getattr(recipe.rows, "ends", None) == "document" for recipe, _ in loader.stage_makers()):
            self._not_text.append(end_of_text(loader.tokenizer) or 0)
        if loader.shape.target_len:
            self._not_text += [IGNORE, *loader.tokenizer.sentinel_ids]

    def _split_documents(self, data: Any, tokens: int | None) -> tuple[Data, dict[str, Corpus]]:
        """The rest, and the documents held out, equally from each part of a Mix."""
        corpora = corpora_of(data)
        tokens = tokens or min(HELD_OUT_TOKENS, int(HELD_OUT_SHARE * sum(each.num_tokens for each in corpora)))
        if isinstance(data, Mix):
            return data.split(tokens=max(1, tokens // len(corpora)))
        if len(data) < 2:
            return data, {}
        rest, held_out = data.split(tokens=max(1, tokens))
        return rest, {"": held_out}

    def _hold_documents(self, held_out: Mapping[str, Corpus]) -> None:
        """Held-out rows follow the first stage's recipe, so that losses can be compared."""
        first, _ = self.loader.stage_makers()[0]
        recipe = replace(first, last="pad", stages=None, batch_size=batch_sizes(first.batch_size)[0][1])
        options = {field.name: getattr(recipe, field.name) for field in fields(recipe)}
        for name, corpus in held_out.items():
            # Too little text is handled below. The training loader has shown any other error, and the warnings.
            with warnings.catch_warnings(), suppress(OptionError):
                warnings.simplefilter("ignore", DataWarning)
                self._held_out[name] = (loader := Loader(corpus, **options)), loader.num_rows or 0
        if not self._held_out:
            raise OptionError(
                "too few documents can be held out of this data. Give more text, cut it up with --document-per "
                "paragraph or line, raise --held-out-tokens, or do without by --held-out-tokens 0."
            )

    @property
    def held_out_parts(self) -> list[str]:
        return list(self._held_out)

    def _hold_records(self, loader: Loader, tokens: int | None) -> None:
        """Records can't be split, so hold out the first ones of another shuffle. Training blanks those rows."""
        total = sum(map(len, parts_of(loader.data)))
        rows = (
            -(-tokens // loader.seq_len) if tokens else min(HELD_OUT_TOKENS // loader.seq_len, HELD_OUT_SHARE * total)
        )
        rows = max(1, min(int(rows), total // 2))
        self._held_records = {(row[0].part, row[0].document) for row in loader.row_maker.sources(np.arange(rows))}
        self._held_out[""] = loader, rows

    @property
    def text_per_row(self) -> float:
        """Mean tokens of text in a row. Exact for corpora; for records, estimated from the first rows."""
        data, account = self.loader.data, self.loader.account
        if isinstance(data, Mix) and isinstance(account, MixAccount):
            shares, means = zip(
                *((data.shares[name], own.used / own.rows) for name, own in account.parts.items()), strict=True
            )
            return float(np.dot(shares, means) if data.by == "rows" else 1 / np.divide(shares, means).sum())
        if account:
            return account.used / account.rows
        examples = self.loader.row_maker.at(np.arange(max(8, (1 << 20) // self.loader.seq_len)))
        return max(1, int(self.count_text({"input_ids": examples.inputs, "labels": examples.labels}))) / len(examples)

    def count_text(self, batch: Batch) -> torch.Tensor:
        """Count the batch's tokens, without padding and special tokens such as `[CLS]` and `[SEP]`."""
        inputs, labels = torch.as_tensor(batch["input_ids"]), torch.as_tensor(batch["labels"])
        apart = self.loader.shape.target_len
        tokens = torch.cat([inputs, labels], 1) if apart else torch.where(labels == IGNORE, inputs, labels)
        return (~torch.isin(tokens, torch.tensor(self._not_text, device=tokens.device))).sum()

    def training_batches(self, end: int, skipped: tuple[range, ...]) -> Generator[Batch, None, None]:
        """Batches from the loader's position on. Rows that are skipped, held out or past the end become padding."""
        loader = self.loader
        with closing(loader.loop()) as batches:
            while leg := next(loader.rest_of_epoch().legs(range(1)), None):
                positions = leg.schedule.positions(range(1))
                blank = positions >= end
                for rows in skipped:
                    blank |= (rows.start <= positions) & (positions < rows.stop)
                if self._held_records:
                    found = loader.sources(leg.schedule.start)
                    blank |= [(row[0].part, row[0].document) in self._held_records for row in found]
                yield _blanked(next(batches), blank, loader.maker_of(leg.stage), positions)

    def held_out_batches(self, part: str) -> Iterator[Batch]:
        """The same rows and masks every time, and equally many batches on every rank."""
        loader, rows = self._held_out[part]
        stride, own = loader.batch_size * loader.world_size, loader.rank * loader.batch_size
        loader.seek(0)
        for number, batch in enumerate(islice(loader, -(-rows // stride))):
            positions = number * stride + own + np.arange(loader.batch_size)
            yield _blanked(batch, positions >= rows, loader.row_maker, positions)


def _blanked(batch: Batch, rows: np.ndarray, maker: RowMaker, positions: np.ndarray) -> Batch:
    """Turn these rows into padding. Inputs are cleared too: NaNs would spoil the gradient even with no targets."""
    if rows.any():
        for name in {"input_ids", "labels", *PAIR_LOGITS} & batch.keys():
            chosen = torch.from_numpy(rows).to(batch[name].device)
            batch[name].view(len(rows), -1)[chosen] = maker.shape.pad_id if name == "input_ids" else IGNORE
        if "loss_denominator" in batch:
            counts = maker.at(positions).loss_counts
            assert counts is not None
            batch["loss_denominator"].fill_(int(counts[~rows].sum()))
    return batch
