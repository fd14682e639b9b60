"""The masks that every baseline and peer is given."""

import numpy as np


def numpy_masks(rows, tokenizer, rng):
    """Vectorised coin flips. One float32 draw for each token decides both whether it is a target and its fate."""
    inputs = rows.astype(np.int64)
    coins = rng.random(inputs.shape, np.float32)
    targets = (coins < 0.15) & (inputs > tokenizer.mask_id)  # BERT's special ids end with its mask
    labels = np.where(targets, inputs, -100)
    inputs[targets & (coins < 0.12)] = tokenizer.mask_id
    replaced = targets & (coins >= 0.135)
    inputs[replaced] = rng.integers(tokenizer.vocab_size, size=np.count_nonzero(replaced))
    return {"input_ids": inputs, "attention_mask": np.ones_like(inputs), "labels": labels}
