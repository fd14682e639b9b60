"""Graphcore's packed records, which keep each sequence's CLS at the far end of the row."""

import numpy as np

from maskloom.batch import IGNORE, Examples, RowShape
from maskloom.formats.records import refuse


def widths(shape: RowShape) -> dict[str, int]:
    """Masks hold the sequence's number, from 1."""
    tokens = dict.fromkeys(("input_ids", "input_mask", "segment_ids", "position_ids"), shape.seq_len)
    targets = dict.fromkeys(("masked_lm_positions", "masked_lm_ids", "masked_lm_mask"), shape.max_predictions)
    sequences = dict.fromkeys(("next_sentence_labels", "next_sentence_mask"), shape.max_per_row)
    return {f"packed_{name}": width for name, width in (tokens | targets | sequences).items()}


def to_examples(features: dict[str, np.ndarray], shape: RowShape) -> Examples:
    """Sequences back to back, each with its CLS first."""
    packs = {name.removeprefix("packed_"): values for name, values in features.items()}
    rows, most = np.arange(len(packs["input_ids"]))[:, None], shape.max_per_row
    places, stored_numbers = np.arange(shape.seq_len), packs["input_mask"]
    refuse((stored_numbers < 0) | (stored_numbers > most), f"its input mask is not from 0 to {most}")
    sequences = np.where(stored_numbers > 0, stored_numbers - 1, most).astype(np.int64)
    order = np.argsort((sequences << 32) + packs["position_ids"] * (stored_numbers > 0), axis=1, kind="stable")
    sequences, types = sequences[rows, order], packs["segment_ids"][rows, order]
    real = sequences < most

    def count(chosen: np.ndarray) -> np.ndarray:
        numbers = (rows * (most + 1) + sequences)[chosen]
        return np.bincount(numbers, minlength=len(rows) * (most + 1)).reshape(len(rows), -1)[:, :most]

    examples, sizes = Examples.filler(shape, len(rows)), count(real)
    refuse((sizes[:, :-1] == 0) & (sizes[:, 1:] > 0), "its input mask skips a sequence")
    examples.bounds[:, 1:] = np.cumsum(sizes, axis=1)
    positions = places - examples.bounds[rows, sequences]
    refuse(real & (packs["position_ids"][rows, order] != positions), "its positions don't count through each sequence")
    examples.second_starts[:] = examples.bounds[:, 1:] - count(types == 1)
    seconds = places >= examples.second_starts[rows, np.minimum(sequences, most - 1)]
    refuse(real & (types != seconds), "its segment ids are not 0s and then 1s in each sequence")
    examples.inputs[real] = packs["input_ids"][rows, order][real]
    refuse(examples.inputs < 0, "it has a negative token id")

    used = packs["masked_lm_mask"] != 0
    targets = np.where(used, packs["masked_lm_positions"], 0)
    refuse((targets < 0) | (targets >= shape.seq_len), "it has a target outside the row")
    refuse(used & (stored_numbers[rows, targets] != packs["masked_lm_mask"]), "it has a target outside its sequence")
    refuse(used & (packs["masked_lm_ids"] < 0), "it has a negative target id")
    labels = np.full_like(examples.labels, IGNORE)
    labels[np.nonzero(used)[0], targets[used]] = packs["masked_lm_ids"][used]
    refuse(used & (labels[rows, targets] != packs["masked_lm_ids"]), "it has two targets at one position")
    examples.labels[:] = labels[rows, order]

    pair_labels, scored = packs["next_sentence_labels"][:, ::-1], packs["next_sentence_mask"][:, ::-1] != 0
    refuse(scored & ((sizes == 0) | (pair_labels >> 1 != 0)), "its next-sentence labels don't fit its sequences")
    examples.pair_labels[scored] = pair_labels[scored]
    return examples
