"""Other loaders, each in a process of its own, since they pin their own libraries. Ours can run in the same way.

python -m benchmarks.peer_process write KIND rows.npy FOLDER
python -m benchmarks.peer_process read KIND PLACE CACHE    # for each line of input, it works for so many seconds
"""

import json
import sys
import time
from importlib import import_module
from pathlib import Path
from types import SimpleNamespace

import numpy as np
import torch

from benchmarks.masks import numpy_masks

sys.modules["streaming.vision"] = SimpleNamespace()  # it needs torchvision

BATCH, LENGTH = 64, 512
BERT = SimpleNamespace(mask_id=103, vocab_size=30522)


def write_litdata(rows, folder):
    from litdata.streaming import Cache, TokensLoader

    cache = Cache(folder, chunk_bytes="64MB", item_loader=TokensLoader())
    for number, first in enumerate(range(0, len(rows), 1024)):
        cache[number] = np.ravel(rows[first : first + 1024]).copy()
    cache.done()
    cache.merge()


def write_mosaic(rows, folder):
    from streaming import MDSWriter

    with MDSWriter(out=folder, columns={"ids": f"ndarray:uint16:{LENGTH}"}) as writer:
        for row in np.asarray(rows):
            writer.write({"ids": row})


def masked(samples):
    """No DataLoader and no workers, which would only add to their CPU time."""
    rng = np.random.default_rng(0)
    while True:
        batch = []
        for row in samples():
            batch.append(row)
            if len(batch) == BATCH:
                numpy_masks(np.stack(batch), BERT, rng)
                batch.clear()
                yield BATCH * LENGTH


def litdata(place, cache):
    from litdata import StreamingDataset, TokensLoader
    from litdata.streaming import downloader

    downloader._OBSTORE_CLIENT_OPTIONS["allow_http"] = True  # the server is on this machine
    options = {"cache_dir": cache, "max_pre_download": 8} if "://" in place else {}
    dataset = StreamingDataset(place, item_loader=TokensLoader(LENGTH), shuffle=True, **options)
    return masked(lambda: iter(dataset))


def mosaic(place, cache):
    from streaming import StreamingDataset

    places = {"remote": place, "local": cache} if "://" in place else {"local": place}
    dataset = StreamingDataset(**places, shuffle=True, batch_size=BATCH)
    return masked(lambda: (sample["ids"] for sample in dataset))


def megatron(place, cache):
    """Its own sentence-order pairs and masks, which can't be had apart."""
    from megatron.core.datasets.bert_dataset import BERTMaskedWordPieceDataset, BERTMaskedWordPieceDatasetConfig
    from megatron.core.datasets.indexed_dataset import IndexedDataset
    from megatron.core.datasets.utils import Split

    torch.distributed.get_rank = lambda: 0  # all that it asks of a process group, which would listen on a port
    vocab = json.loads(Path(place).with_name("tokenizer.json").read_bytes())["model"]["vocab"]
    tokenizer = SimpleNamespace(
        inv_vocab={id: piece for piece, id in vocab.items()}, cls=101, sep=102, mask=103, pad=0, unique_identifiers={}
    )
    config = BERTMaskedWordPieceDatasetConfig(
        random_seed=0,
        sequence_length=LENGTH,
        blend=([place], None),
        split="1,0,0",
        path_to_cache=cache,
        tokenizer=tokenizer,
        masking_probability=0.15,
        short_sequence_probability=0.0,
        masking_max_ngram=1,
        masking_do_full_word=False,
        masking_do_permutation=False,
        masking_use_longer_ngrams=False,
        masking_use_geometric_distribution=False,
        classification_head=True,
    )
    indexed = IndexedDataset(place)
    documents = np.arange(len(indexed.document_indices) - 1)
    dataset = BERTMaskedWordPieceDataset(indexed, place, documents, 50_000, Split.train, config)
    while True:
        for index in range(len(dataset)):
            yield int(dataset[index]["padding_mask"].sum())


def maskloom(place, cache):
    import maskloom as ml

    rows = ml.Chunks(across_documents=True, tail="drop")
    return (BATCH * LENGTH for _ in ml.Loader(ml.open(place), LENGTH, BATCH, rows=rows, last="wrap"))


LIBRARIES = {
    "litdata": ["litdata", "boto3", "obstore"],
    "mosaic": ["streaming", "boto3"],
    "megatron": [],
    "maskloom": ["maskloom.loader", "maskloom.formats.opening", "s3fs"],
}


def read(kind, place, cache):
    for name in LIBRARIES[kind]:
        import_module(name)
    torch.set_num_threads(1)
    start = time.perf_counter()
    next(batches := globals()[kind](place, cache))
    print(f"result {time.perf_counter() - start}", flush=True)
    for line in sys.stdin:
        seconds, most = map(float, line.split())
        tokens, start, cpu = 0, time.perf_counter(), time.process_time()
        while time.perf_counter() < start + seconds and tokens < most:
            tokens += next(batches)
        print(f"result {tokens / 1e6} {time.perf_counter() - start} {time.process_time() - cpu}", flush=True)


if __name__ == "__main__":
    action, kind, source, target = sys.argv[1:]
    if action == "write":
        globals()[f"write_{kind}"](np.load(source, mmap_mode="r"), target)
    else:
        read(kind, source, target)
