"""Small inputs that take many batches and several shards."""

import json
import os
import warnings
from functools import cache

import pytest

import maskloom as ml
from maskloom.building import input_plan
from tests.support import PROSE, move_cache

SMALL_BATCH = 4096
TEXTS = list(dict.fromkeys(part for page in PROSE for part in page.split("\n\n") if len(part) > 80))[:400]
RECORDS = [{"id": f"doc-{number}", "text": text} for number, text in enumerate(TEXTS)]


@cache
def tokenizer():
    """A small vocabulary, which loads in no time."""
    from maskloom.tokenizer.training import train_tokenizer

    trained = train_tokenizer(TEXTS, "wordpiece", 1000)
    trained.encode("Loads the engine. Copies share it.")
    return trained


@pytest.fixture(autouse=True)
def small_batches(monkeypatch, tmp_path):
    monkeypatch.setattr(input_plan, "BATCH_BYTES", SMALL_BATCH)
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # slow on some disks, and of use only in a power cut
    move_cache(monkeypatch, "inputs", tmp_path)


def build(inputs, output, **options):
    return ml.build(inputs, output, **{"tokenizer": tokenizer(), "workers": 1, "shard_tokens": 8000, **options})


def quietly(*arguments, **options):
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.DataWarning)
        return build(*arguments, **options)


def write_jsonl(path, records):
    path.parent.mkdir(parents=True, exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def write_inputs(folder):
    """One file so large that it is cut up, and many that workers read themselves."""
    write_jsonl(folder / "0.jsonl", RECORDS[:250])
    for first in range(250, len(RECORDS), 5):
        write_jsonl(folder / f"{first}.jsonl", RECORDS[first : first + 5])
    return folder


def contents(folder):
    """Every file's bytes, and every folder's name."""
    return {str(path.relative_to(folder)): path.is_file() and path.read_bytes() for path in folder.rglob("*")}


def ids(corpus):
    return [document.tolist() for document in corpus]


def encoded(texts):
    return [tokenizer().encode(text).tolist() for text in texts]
