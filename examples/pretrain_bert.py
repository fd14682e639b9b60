"""Pretrain a small BERT on a CPU, in about two minutes.

python examples/pretrain_bert.py [TEXT_FILES...]    # without files, the prose that ships inside Python
"""

import argparse
import tempfile
from itertools import islice
from pydoc_data.topics import topics

import torch
from transformers import BertConfig, BertForMaskedLM

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*")
parser.add_argument("--steps", type=int, default=900)
options = parser.parse_args()

folder = tempfile.TemporaryDirectory()
text = options.files or ({"text": text} for text in topics.values())
corpus = ml.build(text, f"{folder.name}/corpus", tokenizer="google-bert/bert-base-uncased")
train, held_out = corpus.split(0.1)

recipe = {"seq_len": 64, "batch_size": 32, "framework": "torch"}
loader = ml.Loader(train, **recipe, last="wrap")
validation = ml.Loader(held_out, **recipe, epoch=0)  # the same rows and masks on every loop

torch.manual_seed(0)
sizes = {"hidden_size": 128, "intermediate_size": 512, "num_hidden_layers": 2, "num_attention_heads": 2}
dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = BertForMaskedLM(BertConfig(vocab_size=corpus.tokenizer.vocab_size, **sizes, **dropout))
optimizer = torch.optim.AdamW(model.parameters(), lr=1e-3, fused=True)


@torch.no_grad()
def report(step):
    losses = [(ml.hf.loss(model, batch), (batch["labels"] != -100).sum()) for batch in islice(validation, 8)]
    loss = sum(loss * targets for loss, targets in losses) / sum(targets for _, targets in losses)
    print(f"step {step:4}  epoch {loader.epoch:3}  held-out loss {loss:.3f}", flush=True)


report(0)
for step, batch in enumerate(islice(loader, options.steps), 1):
    ml.hf.loss(model, batch).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step % 100 == 0 or step == options.steps:
        report(step)
folder.cleanup()
