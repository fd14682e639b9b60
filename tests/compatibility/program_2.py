"""A user's program that takes every default. Release 2 ran it to make v2/defaults, which is never made again.

The tests rerun its functions under today's code, in a copy of that folder.
"""

import hashlib
import json
import random
import shutil
import signal
from contextlib import suppress
from itertools import islice
from pathlib import Path

import maskloom as ml

WORDS = [f"w{number}" for number in range(40)]


def mix():
    return ml.Mix({"long": (ml.open("long"), 1), "short": (ml.open("short"), 1)})


def stages():
    return [ml.Stage(tokens=900, seq_len=32), ml.Stage(tokens=3000, seq_len=512, batch_size=1)]


PACKED = {"rows": ml.Sentences(pack=True), "layout": "segments"}
ACROSS = {"rows": ml.Chunks(across_documents=True)}
LOADERS = {
    "mix": lambda: ml.Loader(mix(), 32, 4),
    "mix with a rare part": lambda: ml.Loader(
        ml.Mix({"long": (ml.open("long"), 1), "short": (ml.open("short"), 1), "rare": (ml.open("ended"), 1e-6)}), 32, 4
    ),
    "causal": lambda: ml.Loader(ml.open("long"), 32, 4, objective=ml.Causal()),
    "causal chunks": lambda: ml.Loader(ml.open("long"), 32, 4, rows=ml.Chunks(), objective=ml.Causal()),
    "causal across documents": lambda: ml.Loader(ml.open("short"), 32, 4, **ACROSS, objective=ml.Causal()),
    "stored separators": lambda: ml.Loader(ml.open("ended"), 32, 4, **ACROSS),
    "diffusion": lambda: ml.Loader(ml.open("short"), 32, 4, **ACROSS, objective=ml.Diffusion()),
    "long packed rows": lambda: ml.Loader(ml.open("short"), 512, 1, **PACKED),
    "stages": lambda: ml.Loader(mix(), batch_size=4, **PACKED, objective=ml.Causal(), stages=stages()),
    "epoch": lambda: ml.Loader(ml.open("long"), 32, 7, epoch=1),
    "tfrecord": lambda: ml.Loader(ml.open("tfrecord"), batch_size=4),
}
CHECKPOINTED = ("mix", "causal", "stages")


def next_batches(loader, count):
    arrays = [(name, array.tolist()) for batch in islice(loader, count) for name, array in batch.items()]
    return hashlib.sha256(repr(arrays).encode()).hexdigest()[:16]


def finished_run(**changes):
    return ml.train("encoder", "long.jsonl", "finished", **{"steps": 4, "batch_size": 2, "progress": False, **changes})


def stopped_run(output="stopped"):
    return ml.train("decoder", mix(), output, steps=6, batch_size=2, learning_rate=1e-2, progress=False)


def write_inputs():
    rng = random.Random(0)

    def text(sentences, words):
        return " ".join(" ".join(rng.choices(WORDS, k=rng.randint(1, words))).upper() + "." for _ in range(sentences))

    Path("vocab.txt").write_text("\n".join(["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *WORDS]))
    Path("long.jsonl").write_text("\n".join(json.dumps({"text": text(6, 12)}) for _ in range(60)))
    ml.build("long.jsonl", "long", tokenizer="vocab.txt", workers=1)
    ml.build([text(1, 5) for _ in range(400)], "short", tokenizer="vocab.txt", workers=1)
    ended = [text(2, 5) + "[SEP]" for _ in range(100)]
    ml.build(ended, "ended", tokenizer="vocab.txt", special_tokens="keep", workers=1)
    ml.export(ml.Loader(ml.open("long").split(0.3)[1], 32, rows=ml.Pairs()), "tfrecord")


def write_models():
    import transformers as hf

    tokenizer = hf.BertTokenizer(vocab={word: id for id, word in enumerate(Path("vocab.txt").read_text().split())})
    sizes = {"vocab_size": 46, "hidden_size": 8, "num_hidden_layers": 1, "num_attention_heads": 2}
    models = {
        "encoder": hf.BertForMaskedLM(hf.BertConfig(**sizes, intermediate_size=8, max_position_embeddings=32)),
        "decoder": hf.GPT2LMHeadModel(hf.GPT2Config(**sizes, n_positions=32, bos_token_id=2, eos_token_id=3)),
    }
    for name, model in models.items():
        model.save_pretrained(name)
        tokenizer.save_pretrained(name)


def stop_half_way():
    from torch.optim.optimizer import register_optimizer_step_post_hook

    steps = []

    def count(*_):
        steps.append(None)
        if len(steps) == 3:
            signal.raise_signal(signal.SIGINT)

    with register_optimizer_step_post_hook(count), suppress(KeyboardInterrupt):
        stopped_run()


def main():
    import torch.distributed.checkpoint as dcp

    write_inputs()
    saved = {}
    for name, make in LOADERS.items():
        loader = make()
        list(islice(loader, 3))
        if name in CHECKPOINTED:
            dcp.save({"loader": loader}, checkpoint_id=f"checkpoints/{name}")
        state = loader.state_dict()
        count = min(40, loader.rest_of_epoch().countdown)
        saved[name] = {"state": state, "count": count, "batches": next_batches(loader, count)}
    write_models()
    saved["finished run"] = {"loss_after": finished_run().loss_after}
    stop_half_way()
    unbroken = stopped_run("unbroken")
    saved["stopped run"] = {"loss_after": unbroken.loss_after, "tokens": unbroken.tokens}
    shutil.move("unbroken/model.safetensors", "unbroken.safetensors")
    shutil.rmtree("unbroken")
    Path("saved.json").write_text(json.dumps(saved, indent=1))


if __name__ == "__main__":
    main()
