"""Inputs that release 0.2 took otherwise than today's rules do. Run with that release, this wrote v2/builds.json."""

import gzip
import io
import json
import sys
import tarfile
import tempfile
import warnings
from pathlib import Path

import maskloom as ml
from tests import toy

RECORDS = b'{"text": "w11 w12."}\n{"text": "w13."}\n'
SPLITS = {"train.jsonl": RECORDS, "test.jsonl": b'{"text": "w14."}\n', "prod.env": b"KEY=w15\n", ".hidden": b"w16"}
TABLE = b"id,text\n1,w11\n2,w12\n3,w13\n"


def tar(files):
    sink = io.BytesIO()
    with tarfile.open(fileobj=sink, mode="w", format=tarfile.USTAR_FORMAT) as archive:
        for name, content in files.items():
            entry = tarfile.TarInfo(name)
            entry.size = len(content)
            archive.addfile(entry, io.BytesIO(content))
    return sink.getvalue()


CASES = {
    "splits and a key": (SPLITS, {}),
    "in an archive": ({"all.tar": tar(SPLITS)}, {}),
    "no train split": ({"dev.jsonl": RECORDS, "test.jsonl": RECORDS}, {}),
    "a copy": ({"a.jsonl": RECORDS, "a.jsonl.gz": gzip.compress(RECORDS, 0, mtime=0)}, {"dedupe": True}),
    "markup": ({"a.xml": b'<?xml version="1.0"?>\n<a>w11</a>'}, {}),
    "fasta among tables": ({"a.fasta": b">w11\nACGT\n>w12\nTTGA\n", "b.txt": TABLE, "c.csv": TABLE}, {}),
    "prose with commas": ({"a.txt": b"text, and more\n" + b"w11 w12, w13 w14.\n" * 9}, {}),
    "a table by line": ({"a.txt": TABLE, "b.txt": b'{"w11": 1}\n{"w12": 2}\n'}, {"document_per": "line"}),
    "the default field": ({"a.txt": b"w11\nid\ttext\n1\tw12\n", "b.txt": b"w13"}, {"text_field": "text"}),
    "quotes that join rows": ({"a.tsv": b'id\ttext\n1\t"w11\n2\tw12\n3\tw13\n4\tw14"\n5\tw15\n'}, {}),
    "a number in the first row": ({"a.csv": b"2,w11\nw12,w13\nw14,w15\n"}, {"text_field": "2"}),
    "the word text in the first row": ({"a.csv": b"1,text,w11\n2,w12,w13\n3,text,w14\n"}, {}),
    "end markers": ({"a.txt": b"w11 w12.\n<|endoftext|>\n" * 9}, {}),
    "skipped files": (
        {"a.txt": b"w11", "b.txt": b"w12\n" + TABLE, "c.png": b"\0\0\0\0\xff", "d.csv": TABLE + b"4,\xff\n"},
        {"on_error": "skip", "id_field": "id", "keep": ["id"]},
    ),
}


def write(case, folder):
    folder.mkdir()
    for name, content in CASES[case][0].items():
        (folder / name).write_bytes(content)
    return folder


def build(case, inputs, output, **more):
    return ml.build(inputs, output, tokenizer=toy.tokenizer(), workers=1, progress=False, **CASES[case][1] | more)


if __name__ == "__main__":
    warnings.simplefilter("ignore")
    builds = {}
    for case in CASES:
        with tempfile.TemporaryDirectory() as folder:
            [made] = build(case, write(case, Path(folder, "in")), Path(folder, "out")).manifest["builds"]
        builds[case] = made | {"account": made["account"] | {"doubts": []}}  # which name the temporary folder
    sys.stdout.write("{\n" + ",\n".join(f"{json.dumps(case)}: {json.dumps(builds[case])}" for case in CASES) + "\n}\n")
