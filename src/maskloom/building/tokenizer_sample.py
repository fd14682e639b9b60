"""Training the tokenizer on a sample of the inputs."""

import math
from pathlib import Path

import msgspec

from maskloom.building.corpus_folder import writing
from maskloom.building.input_plan import InputGroup, InputPlan
from maskloom.errors import log
from maskloom.storage.files import checksum, write_file
from maskloom.tokenizer import Tokenizer
from maskloom.tokenizer.training import train_tokenizer

SAMPLE_BYTES = 1 << 28
_LEAST_READ = 1 << 16


def trained_tokenizer(plan: InputPlan, kind: str, vocab_size: int, work: Path) -> Tokenizer:
    """Train a tokenizer, or load the one that an earlier attempt or another part saved in `work`. Needs the lock."""
    sample = None if plan.stamp else _sample(plan)
    identity = plan.stamp if sample is None else (plan.reading, [checksum(text.encode()) for text in sample])
    path = work / f"trained-{checksum(ascii((identity, kind, vocab_size)).encode())}.json"
    described = path.with_suffix(".description")
    if described.exists():
        return Tokenizer.restore(path, msgspec.json.decode(described.read_bytes()))
    sample = _sample(plan) if sample is None else sample
    log.info("training a tokenizer on %s characters of the input", f"{sum(map(len, sample)):,}")
    tokenizer = train_tokenizer(sample, kind, vocab_size)
    with writing(work):
        write_file(path, tokenizer.json.encode())
        write_file(described, msgspec.json.encode(tokenizer.describe()))
    return tokenizer


def _sample(plan: InputPlan) -> list[str]:
    """All of a small input. Of a large one, the beginning of every file."""
    # What can be read only once keeps its group, which gives the previewed batches again.
    sources = [(each, group) for group in plan.groups for each in group.inputs[: None if group.stamp else 1]]
    # Smallest first, so that what they leave of their share goes to the others.
    sources.sort(key=lambda source: math.inf if source[0].size is None else source[0].size)
    sample: list[str] = []
    room = SAMPLE_BYTES
    for number, (each, group) in enumerate(sources):
        share = left = max(1, room // (len(sources) - number))
        if group.stamp:
            group = InputGroup([each], plan.reading, min(max(share, _LEAST_READ), plan.batch_bytes))
        batches = group.preview(share)
        room -= min(share, sum(batch.size for batch in batches))
        for text in (
            text for batch in batches for chunk in batch.chunks for text in chunk.documents(plan.reading).texts
        ):
            sample.append(text[:left])
            left -= len(text)
            if left <= 0:
                break
    return sample
