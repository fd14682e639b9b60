"""Slow twins of the scan's measures, which share no code with it."""

import os
import random

import pytest

import maskloom as ml
from tests import toy


@pytest.fixture(autouse=True)
def no_syncing(monkeypatch):
    monkeypatch.setattr(os, "fsync", lambda descriptor: None)  # slow on some disks, and of use only in a power cut


def words(count, seed):
    return random.Random(seed).choices(toy.WORDS, k=count)


def edited(ids, count, seed):
    ids, rng = list(ids), random.Random(seed)
    for place in rng.sample(range(len(ids)), count):
        ids[place] = rng.choice(toy.WORDS)
    return ids


def corpus_of(documents, shards=1):
    return toy.corpus([[ids] for ids in documents], shards)


def scanned(documents, shards=1, **options):
    return ml.scan(corpus_of(documents, shards), **options)


def clusters(corpus):
    return corpus.column("scan.cluster").astype(int).tolist()


def runs(ids, size, unknown=toy.UNK):
    """A run that holds the unknown token is an object of its own."""
    ids = list(map(int, ids))
    found = (tuple(ids[start : start + size]) for start in range(len(ids) - size + 1))
    return [object() if unknown in run else run for run in found]


def jaccard(first, second):
    shared = len(first & second)
    return shared / (len(first) + len(second) - shared)


def spelled(ids):
    return toy.tokenizer().decode(ids)
