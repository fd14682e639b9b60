"""Training the tokenizer on a sample of the inputs."""

import logging
from pathlib import Path

import msgspec

from maskloom.building.folder import writing
from maskloom.building.input_plan import InputPlan, TextBatch
from maskloom.storage.files import checksum, write_file
from maskloom.text.documents import parse
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.training import train_tokenizer

log = logging.getLogger("maskloom")

SAMPLE_BYTES = 1 << 28
_PLACES_SAMPLED = 64


def trained_tokenizer(plan: InputPlan, kind: str, vocab_size: int, work: Path) -> Tokenizer:
    """Train a tokenizer, or load the one that an earlier run or another part saved in `work`. Needs the lock."""
    sample = None if plan.stamp else _sample(plan)
    identity = plan.stamp if sample is None else (plan.reading, [batch.name for batch in sample])
    path = work / f"trained-{checksum(ascii((identity, kind, vocab_size)).encode())}.json"
    described = path.with_suffix(".description")
    if described.exists():
        return Tokenizer.restore(path, msgspec.json.decode(described.read_bytes()))
    sample = _sample(plan) if sample is None else sample
    log.info("training a tokenizer on %.0f MB of the input", sum(batch.size for batch in sample) / 1e6)
    texts = (text for batch in sample for excerpt in batch.excerpts for text in parse(excerpt, plan.reading).texts)
    tokenizer = train_tokenizer(texts, kind, vocab_size)
    with writing(work):
        write_file(path, tokenizer.json.encode())
        write_file(described, msgspec.json.encode(tokenizer.describe()))
    return tokenizer


def _sample(plan: InputPlan) -> list[TextBatch]:
    """All of a small input. Of a large one, the beginnings of files from all over it."""
    groups = plan.groups
    if sum(group.size for group in groups) > SAMPLE_BYTES:
        groups = groups[:: -(-len(groups) // _PLACES_SAMPLED)]
    sample: list[TextBatch] = []
    room = SAMPLE_BYTES
    # Smallest first, so that what they leave of their share goes to the others.
    for number, group in enumerate(sorted(groups, key=lambda group: group.size)):
        batches = group.preview(room // (len(groups) - number))
        room -= sum(batch.size for batch in batches)
        sample += batches
    return sample
