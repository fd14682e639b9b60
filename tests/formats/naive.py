"""Slow writers and readers of each format, which share no code with the package."""

import json
import random
import struct
from itertools import accumulate, pairwise

import numpy as np

from tests import toy


def bert_rows(count, seq_len=16, slots=4, seed=0):
    rng, rows = random.Random(seed), []
    for _ in range(count):
        first, second = (rng.choices(toy.WORDS, k=rng.randint(1, (seq_len - 3) // 2)) for _ in range(2))
        ids = [toy.CLS, *first, toy.SEP, *second, toy.SEP]
        ordinary = [place for place, id in enumerate(ids) if id in toy.WORDS]
        places = sorted(rng.sample(ordinary, rng.randint(1, min(slots, len(ordinary)))))
        padding, unused = [0] * (seq_len - len(ids)), [0] * (slots - len(places))
        rows.append(
            {
                "input_ids": [toy.MASK if place in places else id for place, id in enumerate(ids)] + padding,
                "input_mask": [1] * len(ids) + padding,
                "segment_ids": [0] * (len(first) + 2) + [1] * (len(second) + 1) + padding,
                "masked_lm_positions": places + unused,
                "masked_lm_ids": [ids[place] for place in places] + unused,
                "masked_lm_weights": [1.0] * len(places) + [0.0] * len(unused),
                "next_sentence_labels": [rng.randint(0, 1)],
            }
        )
    return rows


def masked_crc(data):
    crc = 0xFFFFFFFF
    for byte in data:
        crc ^= byte
        for _ in range(8):
            crc = crc >> 1 ^ (0x82F63B78 if crc & 1 else 0)
    crc ^= 0xFFFFFFFF
    return struct.pack("<I", ((crc >> 15 | crc << 17) + 0xA282EAD8) % 2**32)


def varint(value):
    value %= 2**64
    return bytes([value]) if value < 128 else bytes([value & 127 | 128]) + varint(value >> 7)


def field(number, content):
    return varint(number << 3 | 2) + varint(len(content)) + content


def example(features, packed=True, name_last=False):
    entries = b""
    for name, values in features.items():
        if values and isinstance(values[0], bytes):
            feature = field(1, b"".join(field(1, value) for value in values))
        else:
            floats = bool(values) and isinstance(values[0], float)
            items = [struct.pack("<f", value) if floats else varint(value) for value in values]
            tag = b"\x0d" if floats else b"\x08"
            feature = field(2 if floats else 3, field(1, b"".join(items)) if packed else tag + tag.join(items))
        parts = [field(1, name.encode()), field(2, feature)]
        entries += field(1, b"".join(parts[::-1] if name_last else parts))
    return field(1, entries)


def frame(data, length=None):
    header = struct.pack("<Q", len(data) if length is None else length)
    return header + masked_crc(header) + data + masked_crc(data)


def write_tfrecord(path, rows, **options):
    """Returns where each record starts, and the file's size."""
    records = [frame(example(row, **options)) for row in rows]
    path.write_bytes(b"".join(records))
    return [0, *accumulate(map(len, records))]


def write_hdf5(path, rows, **replaced):
    import h5py

    with h5py.File(path, "w") as file:
        for name in rows[0].keys() - {"masked_lm_weights"}:
            values = np.array([row[name] for row in rows], "i4" if name.startswith(("input_ids", "masked")) else "i1")
            values = replaced.get(name, values[:, 0] if name == "next_sentence_labels" else values)
            if values is not None:
                file.create_dataset(name, data=values, compression="gzip")


def epoch_row(row):
    length, targets = sum(row["input_mask"]), int(sum(row["masked_lm_weights"]))
    masked = [toy.VOCABULARY[id] for id in row["input_ids"][:length]]
    labels = {
        place: toy.VOCABULARY[id]
        for place, id in zip(row["masked_lm_positions"][:targets], row["masked_lm_ids"], strict=False)
    }
    return {
        "tokens_original": [labels.get(place, token) for place, token in enumerate(masked)],
        "tokens_masked": masked,
        "segment_ids": row["segment_ids"][:length],
        "masked_lm_positions": list(labels),
        "masked_lm_labels": list(labels.values()),
        "is_random_next": bool(row["next_sentence_labels"][0]),
    }


def write_jsonl(path, rows):
    path.write_text("".join(json.dumps(epoch_row(row)) + "\n" for row in rows))
    metrics = {"num_training_examples": len(rows), "max_seq_len": len(rows[0]["input_ids"])}
    path.with_name(f"{path.stem}_metrics.json").write_text(json.dumps(metrics))


WRITERS = {"a.tfrecord": write_tfrecord, "a.hdf5": write_hdf5, "epoch_0.json": write_jsonl}
_MEGATRON_TYPES = {1: "B", 3: "h", 4: "i", 5: "q", 8: "H"}


def megatron_index(lengths, firsts, code=8):
    pointers = [0, *accumulate(length * struct.calcsize(_MEGATRON_TYPES[code]) for length in lengths)][:-1]
    count = len(lengths)
    numbers = 1, code, count, len(firsts), *lengths, *pointers, *firsts
    return b"MMIDIDX\0\0" + struct.pack(f"<QBQQ{count}i{count}q{len(firsts)}q", *numbers)


def write_megatron(prefix, documents, code=8):
    sentences = [sentence for document in documents for sentence in document]
    ids = [id for sentence in sentences for id in sentence]
    firsts = [0, *accumulate(map(len, documents))]
    prefix.with_suffix(".bin").write_bytes(struct.pack(f"<{len(ids)}{_MEGATRON_TYPES[code]}", *ids))
    prefix.with_suffix(".idx").write_bytes(megatron_index(list(map(len, sentences)), firsts, code))


def read_megatron(index):
    """Documents of sequences of ids, found by their byte offsets as Megatron finds them."""
    data, ids = index.read_bytes(), index.with_suffix(".bin").read_bytes()
    magic, version, code, count, documents = struct.unpack_from("<9sQBQQ", data)
    assert (magic, version) == (b"MMIDIDX\0\0", 1)
    numbers = struct.unpack(f"<{count}i{count}q{documents}q", data[34:])
    extents = zip(numbers[:count], numbers[count : 2 * count], strict=True)
    sequences = [list(struct.unpack_from(f"<{length}{_MEGATRON_TYPES[code]}", ids, at)) for length, at in extents]
    return [sequences[first:end] for first, end in pairwise(numbers[2 * count :])]
