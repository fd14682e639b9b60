"""Refusing a Trainer's arguments that disagree with its loader."""

from collections.abc import Callable

import transformers

from maskloom.batch import Batch
from maskloom.errors import OptionError
from maskloom.loader import Loader
from maskloom.objectives import MLM, Causal


def check_tokenizer(given: transformers.PreTrainedTokenizerBase, loader: Loader) -> None:
    """The Trainer saves `given` with the model, so it must read text into the ids that the model was trained on."""
    given, own = getattr(given, "tokenizer", given), loader.tokenizer  # a processor holds one
    if own is None or not hasattr(given, "get_vocab"):
        return
    ids = given.get_vocab()
    for id, piece in enumerate(own.pieces(range(own.vocab_size))):
        # A vocabulary file may hold a piece twice.
        if piece and ids.get(piece) != id and ids.get(piece) != own.piece_ids([piece])[0]:
            raise OptionError(
                f"the Trainer's tokenizer is not the data's ({own.name}), in which id {id} is {piece!r}. Build the "
                "corpus with the Trainer's tokenizer, or give the Trainer none: it then saves the data's."
            )


def check_collator(collator: Callable[..., Batch], loader: Loader) -> None:
    """A loader's batches are complete, so a collator is never applied. Only one that would change nothing may stay."""
    if collator is transformers.default_data_collator:
        return
    if type(collator) in (transformers.DataCollatorWithPadding, transformers.DefaultDataCollator):
        return
    if type(collator) is transformers.DataCollatorForLanguageModeling and loader.objective == _objective_of(collator):
        return
    raise OptionError(
        "a loader's batches are complete, so data_collator would not be applied. Leave it out, and give its settings "
        "to the loader, as in ml.Loader(corpus, model=model, objective=ml.MLM(rate=0.3))."
    )


def _objective_of(collator: transformers.DataCollatorForLanguageModeling) -> MLM | Causal:
    if not collator.mlm:
        return Causal()
    shares = {"mask_share": collator.mask_replace_prob, "random_share": collator.random_replace_prob}
    return MLM(rate=collator.mlm_probability, unit="word" if collator.whole_word_mask else "token", **shares)
