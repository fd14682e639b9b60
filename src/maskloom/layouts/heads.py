"""Next-sentence heads for packed pairs. A model's own pooler reads only the first token of a row."""

from typing import Any

from maskloom.batch import IGNORE, Batch
from maskloom.errors import OptionError
from maskloom.layouts.huggingface import ELECTRA_REMEDY

_PAIR_LABELS = ("next_sentence_label", "sentence_order_label")


def packed_pair_logits(model: Any, hidden_states: Any, cls_positions: Any) -> Any:
    """[B, K, 2] from the last hidden states [B, L, H] of a `BertForPreTraining` or `AlbertForPreTraining`."""
    firsts = hidden_states.gather(1, cls_positions[..., None].expand(-1, -1, hidden_states.shape[-1]))
    encoder = model.base_model
    if hasattr(model, "sop_classifier"):
        return model.sop_classifier(encoder.pooler_activation(encoder.pooler(firsts)))
    if not hasattr(getattr(model, "cls", None), "seq_relationship"):
        raise OptionError(f"{type(model).__name__} has no pair head. Use BertForPreTraining or AlbertForPreTraining.")
    pooled = encoder.pooler(firsts.flatten(0, 1)[:, None])
    return model.cls.seq_relationship(pooled).unflatten(0, cls_positions.shape)


def packed_pretraining_loss(model: Any, batch: Batch) -> Any:
    """The masked-token loss plus the pair loss of one batch of packed pairs in the `HuggingFace` layout."""
    from torch.nn.functional import cross_entropy

    if hasattr(model, "discriminator_predictions"):
        raise OptionError(ELECTRA_REMEDY)
    if "cls_positions" not in batch:
        raise OptionError("this batch has no packed pairs. For other rows, use model(**batch).loss.")
    inputs = {name: value for name, value in batch.items() if name not in ("labels", "cls_positions", *_PAIR_LABELS)}
    hidden_states = model.base_model(**inputs).last_hidden_state
    pair_logits = packed_pair_logits(model, hidden_states, batch["cls_positions"])
    pair_labels = next(batch[name] for name in _PAIR_LABELS if name in batch)
    token_head = model.predictions if hasattr(model, "predictions") else model.cls.predictions
    targets = batch["labels"] != IGNORE
    token_loss = cross_entropy(token_head(hidden_states[targets]), batch["labels"][targets])
    return token_loss + cross_entropy(pair_logits.flatten(0, 1), pair_labels.flatten(), ignore_index=IGNORE)
