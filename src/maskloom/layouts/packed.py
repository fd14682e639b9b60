"""Layouts that keep packed sequences apart without a dense mask."""

from dataclasses import dataclass

import numpy as np

from maskloom.batch import IGNORE, Batch, Examples
from maskloom.layouts.layout import Layout, first_places, loss_arrays, numbered_columns, token_types


@dataclass(frozen=True)
class Segments(Layout):
    """int32 [B, L] `input_ids`, `labels`, `segment_ids` (1, 2, … per sequence; 0 on padding) and `position_ids`.

    Pairs add `token_type_ids`, and [B, K] `cls_positions` and `next_sentence_label`.
    """

    holds = frozenset({"next_token", "weighted"})

    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        segments, positions = numbered_columns(examples)
        arrays = {
            "input_ids": examples.inputs,
            "labels": examples.labels,
            "segment_ids": segments,
            "position_ids": positions,
            **loss_arrays(examples),
        }
        if examples.shape.pair_task:
            arrays["token_type_ids"] = token_types(examples, np.int32)
            arrays["cls_positions"] = first_places(examples)
            arrays["next_sentence_label"] = examples.pair_labels
        return arrays


@dataclass(frozen=True)
class Varlen(Layout):
    """For flash attention: int64 [1, B·L] `input_ids`, `labels` and `position_ids`; int32 `cu_seq_lens_q` and
    `cu_seq_lens_k`, in which each row's padding is a segment; `max_length_q` and `max_length_k` as ints.

    Pairs add `token_type_ids`, and [1, B·K] `cls_positions` and `next_sentence_label`.
    """

    holds = Segments.holds

    def arrays(self, examples: Examples, batch_size: int) -> dict[str, np.ndarray]:
        _, positions = numbered_columns(examples)
        labels = examples.labels.astype(np.int64)
        if examples.shape.causal:  # end to end, even unpacked rows follow another sequence
            labels[positions == 0] = IGNORE
        arrays = {"input_ids": examples.inputs, "labels": labels, "position_ids": positions}
        if examples.shape.pair_task:
            arrays["token_type_ids"] = token_types(examples, np.int64)
            arrays["cls_positions"] = first_places(examples) + _row_starts(examples, batch_size)
            arrays["next_sentence_label"] = examples.pair_labels
        count = len(examples) // batch_size
        arrays = {name: array.astype(np.int64, copy=False) for name, array in arrays.items()} | loss_arrays(examples)
        return {name: array.reshape(count, -1) for name, array in arrays.items()}

    def batches(self, examples: Examples, batch_size: int) -> list[Batch]:
        batches = super().batches(examples, batch_size)
        edges = (examples.bounds + _row_starts(examples, batch_size)).reshape(len(batches), -1)
        for batch, own in zip(batches, edges, strict=True):
            cumulative = np.unique(np.append(own, batch_size * examples.shape.seq_len)).astype(np.int32)
            longest = int(np.diff(cumulative).max())
            batch.update(
                cu_seq_lens_q=cumulative, cu_seq_lens_k=cumulative.copy(), max_length_q=longest, max_length_k=longest
            )
        return batches


def _row_starts(examples: Examples, batch_size: int) -> np.ndarray:
    """[rows, 1]: where each row starts when its batch is laid end to end."""
    return np.arange(len(examples))[:, None] % batch_size * examples.shape.seq_len
