import numpy as np

import maskloom as ml


def whole(records, layout="bert", **options):
    """Every record in order, as one batch."""
    return ml.Loader(records, batch_size=len(records), layout=layout, shuffle=False, **options).batch_at(0)


def as_rows(records):
    batch = whole(records)
    return [{name: values[row].tolist() for name, values in batch.items()} for row in range(len(records))]


def read_all(path, *arguments, **options):
    records = ml.open(path, *arguments, **options)
    return records.read(np.arange(len(records)))


def documents_of(corpus):
    return [[sentence.tolist() for sentence in corpus.sentences(index)] for index in range(len(corpus))]


def flip(path, at, bits=1):
    data = bytearray(path.read_bytes())
    data[at] ^= bits
    path.write_bytes(data)
