"""A run's data: opening or building it, and the loader that trains on it."""

import os
from collections.abc import Generator, Mapping
from contextlib import closing, suppress
from dataclasses import replace
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np

from maskloom import formats
from maskloom.batch import IGNORE, Batch, Examples, RowShape
from maskloom.building.account import BuildAccount, total_account
from maskloom.building.build import build
from maskloom.building.builder import OtherCorpusError
from maskloom.corpus import Corpus
from maskloom.errors import OptionError, StateError
from maskloom.formats.finding import kind_of_tokens
from maskloom.formats.records import Records
from maskloom.layouts import Layout
from maskloom.loader import Loader
from maskloom.loader.config_data import VIEW_KEYS, apply_views, columns_named, open_data
from maskloom.loader.known_data import built_in_cache, is_tokenized
from maskloom.models.attention import use_packed_attention
from maskloom.recipe import Options
from maskloom.rows.cutter import end_of_text
from maskloom.storage.files import checksum
from maskloom.stream.mix import Data, Mix, parts_of
from maskloom.stream.schedule import Schedule
from maskloom.tokenizer import Tokenizer
from maskloom.training import upgrade_run
from maskloom.training.passes import blanked


class TextBuilder:
    """Opens what is tokenized, and builds text outside the run's folder."""

    def __init__(self, folder: Path, options: Options, has_begun: bool, progress: bool) -> None:
        self._folder, self._options, self._has_begun, self._progress = folder, options, has_begun, progress
        self.built_with: Options | None = None
        """The options that the training text was built with. None if the data was tokenized."""
        self.accounts: dict[str, BuildAccount] = {}
        """Of each text that was built: "text", and "eval-NAME"."""
        self._earlier = upgrade_run.corpus_in(folder)

    def training_data(self, data: Any, tokenizer: Tokenizer | None) -> Data:
        views = {}
        if isinstance(data, Mapping) and data.keys() - set(VIEW_KEYS) == {"path"}:
            data, views = data["path"], {key: data[key] for key in VIEW_KEYS if data.get(key) is not None}
        opened = self._opened(data, tokenizer)
        if opened is None:
            keep = self._options.get("keep") or ()
            keep = dict.fromkeys([*([keep] if isinstance(keep, str) else keep), *columns_named(views)])
            self.built_with = {"document_per": "auto", **self._options, "keep": list(keep)}
            opened = self._built(data, tokenizer, self.built_with, "text", self._earlier)
        return apply_views(opened, views, "data")

    def evaluation_data(self, name: str, data: Any, tokenizer: Tokenizer) -> Corpus | Records:
        opened = self._opened(data, tokenizer)
        if opened is None:
            options = {option: value for option, value in self._options.items() if option not in ("keep", "id_field")}
            _refuse_splits(data, options)
            opened = self._built(data, tokenizer, {"document_per": "auto", **options}, f"eval-{name}", None)
        if isinstance(opened, Mix):
            raise OptionError(f"eval_data {name!r} is a Mix, which never ends. Give each of its parts a name.")
        return opened

    def check_options_were_used(self) -> None:
        for name in self._options.keys() - {"workers"} if not self.accounts else ():
            raise OptionError(f"{name} says how to read text, and this data is tokenized. Leave it out.")

    def _opened(self, data: Any, tokenizer: Tokenizer | None) -> Data | None:
        """None for text."""
        if isinstance(data, Corpus | Records | Mix):
            return data
        if isinstance(data, Mapping) and data.keys() & {"path", "mix", "digest"}:
            return open_data(data)
        if is_tokenized(data, self._options):
            return formats.open(data, None if kind_of_tokens(data) == "corpus" else tokenizer)
        return None

    def _built(self, text: Any, tokenizer: Tokenizer | None, options: Options, name: str, place: Path | None) -> Corpus:
        if tokenizer is None:
            raise OptionError("this model has no tokenizer with which to read the text. Name one with --tokenizer.")
        self._refuse_reading_itself(text)
        corpus = None if place else built_in_cache(text, tokenizer, options, self._progress)
        if corpus is None:
            corpus = self._built_beside(text, tokenizer, options, name, place)
        self.accounts[name] = total_account(corpus.manifest)
        return corpus

    def _built_beside(self, text: Any, tokenizer: Tokenizer, options: Options, name: str, place: Path | None) -> Corpus:
        replaces = place is None and not self._has_begun
        place = place or self._folder.with_name(f"{self._folder.name}.{name}.corpus")
        try:
            built: Corpus = build(
                text, place, tokenizer=tokenizer, overwrite=replaces, progress=self._progress, **options
            )
        except OtherCorpusError as error:
            raise StateError(
                f"{self._folder}: holds another run, whose corpus was {error.difference}. Give the same text and "
                f"options, or {place} as the data, to go on with it. Or choose another folder."
            ) from None
        return built

    def _refuse_reading_itself(self, text: Any) -> None:
        for path in text[:1000] if isinstance(text, list) else [text]:
            is_folder = isinstance(path, str | os.PathLike) and os.path.isdir(path)
            if is_folder and Path(path).resolve() in self._folder.resolve().parents:
                raise OptionError(
                    f"{self._folder}: is inside {os.fspath(path)}, and would be read as text. Choose another folder."
                )


def _refuse_splits(text: Any, options: Options) -> None:
    """A build would take a folder's train split, which is not what is meant by text to evaluate on."""
    from maskloom.inputs.find_inputs import find_inputs
    from maskloom.inputs.reading import Reading

    if isinstance(text, str | os.PathLike | list | tuple):
        reading = Reading(**{name: value for name, value in options.items() if name in Reading.__dataclass_fields__})
        find_inputs(text, reading, splits="refuse")


def first_part(data: Data) -> Corpus | Records:
    return next(iter(parts_of(data).values()))


def without_file_names(data: Data, recipe: Options, state: Mapping[str, Any] | None) -> tuple[Data, Options]:
    """The run's folder names every part, so those named after files get numbers, unless `state` has the names."""
    corpora = data.corpora if isinstance(data, Mix) else {}
    named = [name for name, corpus in corpora.items() if corpus.selected is not None and corpus.origin(0).file == name]
    paths = [name for name in parts_of(data) if os.path.isabs(name) and os.path.exists(name)]
    numbers = {name: f"part {checksum(os.fsencode(name))[:8]}" for name in paths}  # the same when parts are added
    numbers |= {name: f"file {number}" for number, name in enumerate(named, 1)}
    if not (isinstance(data, Mix) and numbers) or repr(min(numbers)) in repr(state):
        return data, recipe

    def renamed(values: Mapping[str, Any]) -> dict[str, Any]:
        return {numbers.get(name, name): value for name, value in values.items()}

    stages = [replace(each, weights=each.weights and renamed(each.weights)) for each in recipe.get("stages") or ()]
    return Mix(renamed(data.parts), by=data.by), {**recipe, "stages": stages or None}


def training_loader(data: Data, recipe: Options, model: Any, state: Mapping[str, Any] | None) -> Loader:
    """The loader for this model, with the choices of any saved `state`. Where rows are packed, the model's attention is
    switched to suit them."""
    for name in ("epoch", "rank", "world_size"):
        if recipe.get(name) is not None:
            raise OptionError(f"a training run sets {name} itself. Leave it out of the recipe.")
    options = {name: value for name, value in recipe.items() if value is not None}
    options |= {"last": "pad" if "stages" in options else "wrap", "layout": "hf", "framework": "torch"}
    options |= {"model": model, "device": "cpu"}
    loader = Loader(data, **options)
    if state is not None:
        with suppress(StateError):  # the run names all that differs, once it knows its other settings
            loader.load_state_dict(state)
    if any(stage.shape.packed for stage in loader.run.stages) and use_packed_attention(model):
        loader.check_model(model, trusts_ids=True)
    return loader


class StageBatch(NamedTuple):
    stage: int
    rows: Examples


class TrainingBatches:
    """The loader's batches, and the text that they hold."""

    def __init__(self, loader: Loader, tokenizer: Tokenizer) -> None:
        self.loader = loader
        self._not_text = [*tokenizer.template.ids, loader.shape.pad_id]
        if any(stage.recipe.rows and stage.recipe.rows.ends == "document" for stage in loader.run.stages):
            self._not_text.append(end_of_text(tokenizer) or 0)
        if loader.shape.target_len:
            self._not_text += [IGNORE, *tokenizer.sentinel_ids]

    @property
    def text_per_row(self) -> float:
        """Mean tokens of text in a row. Exact for corpora; for records, estimated from the first rows."""
        stream = self.loader.row_maker.stream
        if stream.portions:
            shares = [stream.interleaver.shares.weights[portion.part] for portion in stream.portions]
            means = [portion.plan.account.used / portion.plan.account.rows for portion in stream.portions]
            return float(np.average(means, weights=np.array(shares, float)))
        examples = self.loader.row_maker.at(np.arange(max(8, (1 << 20) // self.loader.seq_len)))
        return max(1, self.count_text(examples)) / len(examples)

    def count_text(self, rows: Examples) -> int:
        """Count the rows' tokens, without padding and special tokens such as `[CLS]` and `[SEP]`."""
        tokens = np.hstack([rows.inputs, rows.labels]) if rows.shape.target_len else rows.tokens
        return int(np.count_nonzero(~np.isin(tokens, self._not_text)))

    def until(self, end: int, skipped: tuple[range, ...]) -> Generator[StageBatch, None, None]:
        """Batches from the loader's position on, wherever it moves. Skipped rows, and those past `end`, are blank."""
        loader = self.loader
        while (schedule := loader.begin_loop()).ranges:
            with closing(rows_of(loader, schedule, range(schedule.countdown))) as batches:
                for (positions, batch), after in zip(batches, schedule.positions_after(), strict=False):
                    blank = positions >= end
                    for rows in skipped:
                        blank |= (rows.start <= positions) & (positions < rows.stop)
                    loader.seek(after)
                    yield batch._replace(rows=blanked(batch.rows, blank))
                    if loader.position != after:
                        break


def rows_of(loader: Loader, schedule: Schedule, steps: range) -> Generator[tuple[np.ndarray, StageBatch], None, None]:
    """These steps' positions and rows. They are laid out only once it is known how many fit the device."""
    with closing(loader.batches(schedule, steps, _AsRows())) as batches:
        for step_range, own in schedule.divide(steps):
            for step in own:
                yield step_range.positions(range(step, step + 1)), StageBatch(step_range.stage, next(batches)["rows"])


class _AsRows(Layout):
    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        return {}

    def batches(self, examples: Examples, batch_size: int) -> list[Batch]:
        return [{"rows": examples[start : start + batch_size]} for start in range(0, len(examples), batch_size)]

    def finishes(self, shape: RowShape) -> bool:
        return False
