"""Other ways to get shuffled, masked int64 batches. Each is an endless iterator over the same rows as ours."""

import os
from collections import deque
from concurrent.futures import ThreadPoolExecutor

import numba
import numpy as np

from benchmarks.harness import BERT
from benchmarks.masks import numpy_masks


def shuffled_indices(count, batch_size):
    rng = np.random.default_rng(0)
    while True:
        yield from rng.permutation(count)[: count // batch_size * batch_size].reshape(-1, batch_size)


@numba.njit(nogil=True)
def _gather(rows, indices, inputs, mask, labels):
    for row in range(len(indices)):
        source = rows[indices[row]]
        for place in range(len(source)):
            inputs[row, place] = source[place]
            mask[row, place] = 1
            labels[row, place] = -100


def copy_limit(rows, batch_size):
    """Only gathers the rows and fills three fresh arrays: what any loader of this layout must do."""
    rows = np.asarray(rows)
    for indices in shuffled_indices(len(rows), batch_size):
        arrays = [np.empty((batch_size, rows.shape[1]), np.int64) for _ in range(3)]
        _gather(rows, indices, *arrays)
        yield arrays


def copy_on_threads(rows, batch_size, batches, threads):
    """The copy kernel on threads that share nothing and hand nothing over: the most that threads can gain here."""

    def copy(share):
        deque(zip(range(share), copy_limit(rows, batch_size), strict=False), maxlen=0)

    with ThreadPoolExecutor(threads) as pool:
        list(pool.map(copy, [batches // threads] * threads))


def numpy_batches(rows, batch_size, tokenizer):
    rng, rows = np.random.default_rng(0), np.asarray(rows)
    return (numpy_masks(rows[indices], tokenizer, rng) for indices in shuffled_indices(len(rows), batch_size))


def grain_batches(rows, batch_size, tokenizer):
    import grain

    dataset = grain.MapDataset.source(np.asarray(rows)).seed(0).shuffle().repeat().batch(batch_size)
    dataset = dataset.random_map(lambda batch, rng: numpy_masks(batch, tokenizer, rng))
    # Grain's advice for data in memory: its reader threads would only contend for the GIL.
    return iter(dataset.to_iter_dataset(grain.ReadOptions(num_threads=0, prefetch_buffer_size=0)))


def collator_batches(rows, batch_size, folder, whole_word):
    """`datasets` and `DataCollatorForLanguageModeling` behind a DataLoader, as run_mlm.py has them."""
    os.environ["TOKENIZERS_PARALLELISM"] = "false"
    import datasets
    import torch
    import transformers

    datasets.disable_progress_bars()
    torch.set_num_threads(1)
    tokenizer, rows = transformers.AutoTokenizer.from_pretrained(BERT), np.asarray(rows[:4096], np.int32)
    special = np.isin(rows, tokenizer.all_special_ids)
    columns = {
        "input_ids": rows,
        "attention_mask": np.ones_like(rows, np.int8),
        "special_tokens_mask": special.astype(np.int8),
    }
    if whole_word:  # this collator tells words by the gaps between character offsets
        pieces = tokenizer.convert_ids_to_tokens(list(range(len(tokenizer))))
        ends = np.cumsum(2 - np.array([piece.startswith("##") for piece in pieces])[rows], axis=1)
        columns["offset_mapping"] = np.where(special[..., None], 0, np.stack([ends - 1, ends], axis=-1)).tolist()
    datasets.Dataset.from_dict(columns).save_to_disk(folder)
    shares = {"mask_replace_prob": 1, "random_replace_prob": 0} if whole_word else {}  # all that it supports
    collator = transformers.DataCollatorForLanguageModeling(tokenizer, whole_word_mask=whole_word, **shares)
    loader = torch.utils.data.DataLoader(datasets.load_from_disk(folder), batch_size, shuffle=True, collate_fn=collator)
    while True:
        yield from loader
