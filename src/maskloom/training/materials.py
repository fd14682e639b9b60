"""A run's model and data, as far as they are known before any weights are read."""

from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path

import msgspec

from maskloom.building.account import BuildAccount
from maskloom.corpus import Corpus
from maskloom.corpus.respelling import Respeller
from maskloom.formats.records import Records
from maskloom.loader.config_data import data_parts
from maskloom.recipe import Options
from maskloom.stream.mix import Data, corpora_of, with_corpora
from maskloom.tokenizer.new_words import has_more_words
from maskloom.tokenizer.tokenizer import Tokenizer
from maskloom.training import held_out
from maskloom.training.added_words import add_words
from maskloom.training.clean_data import cleaned
from maskloom.training.data import TextBuilder, first_part, without_file_names
from maskloom.training.folder import check_if_checkpoint
from maskloom.training.model import ModelSource
from maskloom.training.run_file import RunRequest
from maskloom.training.run_state import AddedWords, Conditions, HeldOutSizes, RunState


@dataclass(kw_only=True)
class Materials:
    source: ModelSource
    tokenizer: Tokenizer
    """The model's, before any words were added."""
    given: Data
    """All the data, in its own ids."""
    built_with: Options | None
    accounts: dict[str, BuildAccount]
    recipe: Options
    sizes: HeldOutSizes
    training: Data
    held_out: dict[str, Corpus]
    named: dict[str, Corpus | Records]
    cleaned: Conditions
    words: AddedWords | None = None
    """Set if `training`, `held_out` and `named` are in other ids than the data's own."""


def gather(request: RunRequest, folder: Path, saved: RunState | None, has_begun: bool, progress: bool) -> Materials:
    options = request.options
    source = ModelSource(request.model, options.tokenizer, options.from_scratch, options.trust_remote_code)
    check_if_checkpoint(source.name)
    text = TextBuilder(folder, request.text_options, has_begun, progress)
    data = text.training_data(request.data, source.tokenizer)
    data, recipe = without_file_names(data, request.recipe, saved.loader if saved else None)
    source.adopt_tokenizer(first_part(data).tokenizer)
    assert source.tokenizer is not None
    named = {name: text.evaluation_data(name, each, source.tokenizer) for name, each in options.eval_data.items()}
    text.check_options_were_used()
    conditions = saved.cleaned if saved else {}
    if options.clean or conditions:
        data, conditions = cleaned(data, conditions, progress)

    sizes, asked = msgspec.structs.replace(saved.sizes) if saved else HeldOutSizes(), options.held_out_tokens
    if sizes.split_tokens is None:
        sizes.split_tokens = held_out.tokens_to_split(data, None if asked is None else int(asked))
    training, parts = held_out.split(data, sizes.split_tokens)
    found = Materials(
        source=source,
        tokenizer=source.tokenizer,
        given=data,
        built_with=text.built_with or _build_in(request.data),
        accounts=text.accounts,
        recipe=recipe,
        sizes=sizes,
        training=training,
        held_out=parts,
        named=named,
        cleaned=conditions,
    )
    if options.add_words:
        found.words = add_words(source, training, int(options.add_words), saved.words if saved else None)
    elif (saved is None or saved.words) and any(_lacks_words(each, source) for each in corpora_of(data).values()):
        found.words = AddedWords()  # as when a run that added words is trained further, on the same corpus
    if found.words:
        _respell(found)
    return found


def _build_in(data: object) -> Options | None:
    """The options with which a saved recipe makes its data from text."""
    parts = data_parts(data).values() if isinstance(data, Mapping) and data.keys() & {"digest", "mix"} else ()
    return next((part.arguments.get("build") for part in parts), None)


def _lacks_words(corpus: Corpus, source: ModelSource) -> bool:
    return source.tokenizer is not None and has_more_words(source.tokenizer, corpus.tokenizer)


def _respell(found: Materials) -> None:
    """After the split, so that no held-out document can move to the side that words were learned from."""
    assert found.source.tokenizer is not None
    respell = Respeller(found.source.tokenizer)
    found.training = with_corpora(found.training, respell)
    found.held_out = {name: respell(corpus) for name, corpus in found.held_out.items()}
    found.named = {name: respell(data) if isinstance(data, Corpus) else data for name, data in found.named.items()}
