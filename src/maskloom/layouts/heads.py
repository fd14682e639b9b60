"""Next-sentence heads for packed pairs. A model's own pooler reads only the first token of a row."""

from typing import TYPE_CHECKING

from maskloom.batch import IGNORE, Batch
from maskloom.errors import OptionError
from maskloom.layouts.huggingface import ELECTRA_REMEDY
from maskloom.models.kinds import PAIR_LOGITS, Model

if TYPE_CHECKING:
    from torch import Tensor


def packed_pair_logits(model: Model, hidden_states: "Tensor", cls_positions: "Tensor") -> "Tensor":
    """[B, K, 2] from the last hidden states [B, L, H] of a `BertForPreTraining` or `AlbertForPreTraining`."""
    from maskloom.models.target_loss import pooled

    head = getattr(model, "sop_classifier", None) or getattr(getattr(model, "cls", None), "seq_relationship", None)
    if head is None:
        raise OptionError(f"{type(model).__name__} has no pair head. Use BertForPreTraining or AlbertForPreTraining.")
    return head(pooled(model.base_model, hidden_states, cls_positions)).unflatten(0, cls_positions.shape)


def packed_pretraining_loss(model: Model, batch: Batch) -> "Tensor":
    """The masked-token loss plus the pair loss of one batch of packed pairs in the `HuggingFace` layout."""
    from maskloom.models.target_loss import inputs_of, mean_loss

    if hasattr(model, "discriminator_predictions"):
        raise OptionError(ELECTRA_REMEDY)
    if "cls_positions" not in batch:
        raise OptionError("this batch has no packed pairs. For other rows, use model(**batch).loss.")
    hidden_states = model.base_model(**inputs_of(batch)).last_hidden_state
    pair_logits = packed_pair_logits(model, hidden_states, batch["cls_positions"])
    pair_labels = next(batch[name] for name in PAIR_LOGITS if name in batch)
    token_head = model.predictions if hasattr(model, "predictions") else model.cls.predictions
    targets = batch["labels"] != IGNORE
    return mean_loss(token_head(hidden_states[targets]), batch["labels"][targets]) + mean_loss(pair_logits, pair_labels)
