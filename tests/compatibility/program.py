"""A user's program, in public names only. Run in a folder, it stores corpora, exports and states there.

The tests run it under an earlier release, and then use its functions under today's code.
"""

import csv
import gzip
import hashlib
import json
from itertools import islice
from pathlib import Path

import maskloom as ml

BUILDS = {
    "plain": ("records.jsonl.gz", {"id_field": "id", "shard_tokens": 2000}),
    "lines": ("texts", {"document_per": "line", "split": "none", "dedupe": True}),
    "pages": ("texts", {"split": "paragraph", "skip_title": True}),
    "skipping": ("flawed.jsonl", {"on_error": "skip", "text_field": "meta.body"}),
    "table": ("table.csv", {"id_field": "id"}),
    "array": ("array.json", {}),
    "trained": ("records.jsonl.gz", {"tokenizer": None, "train_tokenizer": "bpe", "vocab_size": 300}),
    "appended": ("records.jsonl.gz", {"append": True}),
}
EXPORTS = {"raw": {}, "megatron": {"sentences": False}}
RECIPES = {
    "default": lambda: ml.Loader(ml.open("plain"), 32, 4),
    "one rank of three": lambda: ml.Loader(ml.open("lines"), 32, 4, seed=3, rank=1, world_size=3, last="pad"),
    "packed words": lambda: ml.Loader(
        ml.open("merged").split(0.2)[0],
        48,
        rows=ml.Sentences(pack=True, short_prob=0.2),
        objective=ml.MLM(unit="word", rate=ml.Ramp(0.4, 0.1, over_rows=90)),
        layout="segments",
        batch_size=2,
        shuffle_window=2,
    ),
    "pairs": lambda: ml.Loader(ml.open("appended"), 32, 4, rows=ml.Pairs(), last="wrap"),
    "causal": lambda: ml.Loader.from_config(
        {"data": "trained", "seq_len": 32, "objective": "causal"},
        ["rows.kind=chunks", "rows.across_documents=true", "shuffle=false", "batch_size=4"],
    ),
    "mix": lambda: ml.Loader(ml.Mix({"a": (ml.open("table"), 2), "b.c": (ml.open("skipping"), 1)}), 32, 4),
    "records": lambda: ml.Loader(ml.open("raw"), batch_size=4),
    "megatron": lambda: ml.Loader(ml.open("megatron"), 32, 4),
}


def write_inputs():
    words = [f"w{number}" for number in range(100)]
    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", "##s", *words]))

    def sentence(seed):
        return " ".join(f"W{seed * step % 97}" + "s" * (step % 3 == 0) for step in range(1, 4 + seed % 11)) + "."

    texts = [" ".join(sentence(number * 7 + place) for place in range(2 + number % 5)) for number in range(120)]
    records = [{"id": number, "text": text} for number, text in enumerate(texts)]
    Path("records.jsonl.gz").write_bytes(gzip.compress("\n".join(map(json.dumps, records)).encode()))
    Path("flawed.jsonl").write_text("\n".join([*(json.dumps({"meta": {"body": text}}) for text in texts), "{"]))
    Path("array.json").write_text(json.dumps(records, indent=1))
    with open("table.csv", "w", newline="") as file:
        csv.writer(file, delimiter=";").writerows([("id", "text"), *enumerate(texts)])
    Path("texts").mkdir()
    for number, encoding in enumerate(["utf-8", "utf-16", "utf-8-sig"] * 4):
        Path(f"texts/{number}.txt").write_text("\n\n".join(texts[number * 9 :][:12]), encoding)


def build(name):
    inputs, options = BUILDS[name]
    return ml.build(inputs, name, **{"tokenizer": "vocab.txt", "workers": 1, **options})


def merge():
    return ml.merge(["plain", "table"], "merged")


def next_batches(loader):
    """A digest of the rest of this epoch and the start of the next."""
    batches = [*islice(loader, 60), *islice(loader, 3)]
    return hashlib.sha256(
        repr([[(n, a.dtype, a.tolist()) for n, a in b.items()] for b in batches]).encode()
    ).hexdigest()


def main():
    write_inputs()
    ml.build("table.csv", "appended", tokenizer="vocab.txt")
    saved = {"package": ml.__file__, "digests": {name: build(name).digest for name in BUILDS}, "runs": {}}
    merge()
    for format, options in EXPORTS.items():
        ml.export(RECIPES["default"](), format, format, **options)
    for name, make in RECIPES.items():
        loader = make()
        list(islice(loader, 5))
        saved["runs"][name] = {"state": loader.state_dict(), "batches": next_batches(loader)}
    Path("saved.json").write_text(json.dumps(saved))


if __name__ == "__main__":
    main()
