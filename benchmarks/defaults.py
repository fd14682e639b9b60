"""The experiments behind a run's defaults: held-out loss under each recipe, for three seeds.

python -m benchmarks.defaults DATA_FOLDER    # about 40 minutes on one core
"""

import sys
import tempfile
from pathlib import Path

import torch
import transformers

import maskloom as ml
from benchmarks.curve import LENGTH, SEEDS, held_out_loss, new_config, prepare, scored_batches

MODELS = {
    # layers, width, tokens
    "ModernBERT": ("modernbert", 3, 128, "1M"),
    "wider ModernBERT": ("modernbert", 2, 256, "500K"),
    "post-norm BERT": ("bert", 2, 128, "500K"),
    "Llama": ("llama", 2, 128, "500K"),
}
PRETRAINED, PRETRAINED_TOKENS = "distilbert/distilbert-base-uncased", "20K"


def classic(config, is_new):
    """AdamW, a linear decay, the config's dropout, masks of 15%, and 4,096 tokens in a step."""
    rate = min(1e-3, 0.2 / config.hidden_size) if is_new else 5e-5
    options = {"optimizer": "adamw", "schedule": "linear", "learning_rate": rate, "step_tokens": 4096}
    if config.model_type == "llama":
        return options
    return options | {"objective": ml.MLM(), "dropout": getattr(config, "hidden_dropout_prob", None)}


def loss_after(model, corpus, batches, **options):
    with tempfile.TemporaryDirectory() as folder:
        result = ml.train(model, corpus, folder, seq_len=LENGTH, held_out_tokens=0, progress=False, **options)
    return held_out_loss(result.model, batches)


def cases(data, scratch):
    """Each one's name, model, config, corpus, scored batches and length."""
    *_, corpus, held_out = prepare(data / "text/wikipedia.jsonl.gz", scratch)
    for name, (*shape, tokens) in MODELS.items():
        config = new_config(*shape)
        batches = scored_batches(held_out, ml.Causal() if config.model_type == "llama" else ml.MLM())
        yield name, config, config, corpus, batches, tokens
    corpus, held_out = (
        ml.build(data / f"labelled/chemprot-{side}.jsonl.gz", scratch / f"chemprot-{side}", tokenizer=PRETRAINED)
        for side in ("train", "test")
    )
    config, batches = transformers.AutoConfig.from_pretrained(PRETRAINED), scored_batches(held_out, ml.MLM())[:6]
    yield "DistilBERT", PRETRAINED, config, corpus, batches, PRETRAINED_TOKENS


def main(data):
    torch.set_num_threads(1)
    with tempfile.TemporaryDirectory() as scratch:
        for name, model, config, corpus, batches, tokens in cases(Path(data), Path(scratch)):
            for recipe, options in {"defaults": {}, "classic": classic(config, model is config)}.items():
                losses = [loss_after(model, corpus, batches, tokens=tokens, seed=seed, **options) for seed in SEEDS]
                print(f"{name}, {tokens} tokens, {recipe}:", *(f"{loss:.3f}" for loss in losses), flush=True)


if __name__ == "__main__":
    main(*sys.argv[1:])
