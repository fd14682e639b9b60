"""A plain DDP loop with gradient accumulation. Run it again to resume, on any number of processes.

torchrun --standalone --nproc-per-node 2 examples/with_torchrun.py FOLDER
"""

import argparse
import os
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import torch
import torch.distributed as dist
from transformers import BertConfig, BertForMaskedLM

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=50)
parser.add_argument("--rendezvous", default="env://", help="as init_process_group's init_method")
options = parser.parse_args()
ACCUMULATION = 2

rank, world_size = int(os.environ["RANK"]), int(os.environ["WORLD_SIZE"])
dist.init_process_group("gloo", options.rendezvous, rank=rank, world_size=world_size)

# One rank builds the corpus, and the others wait for it.
corpus = ml.build(list(topics.values()), options.folder / "corpus", tokenizer="google-bert/bert-base-uncased")
loader = ml.Loader(corpus, seq_len=32, batch_size=4, framework="torch", last="wrap")

torch.manual_seed(0)
sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
dropout = {"hidden_dropout_prob": 0.0, "attention_probs_dropout_prob": 0.0}
model = BertForMaskedLM(BertConfig(vocab_size=corpus.tokenizer.vocab_size, **sizes, **dropout))
optimizer = torch.optim.AdamW(model.parameters(), lr=3e-3)

parts, checkpoint, step = {"model": model, "optimizer": optimizer, "loader": loader}, options.folder / "last.pt", 0
if checkpoint.exists():
    saved = torch.load(checkpoint, weights_only=True)
    step = saved["step"]
    for name, part in parts.items():
        part.load_state_dict(saved[name])

parallel, stream = torch.nn.parallel.DistributedDataParallel(model), iter(loader)
for _ in range(ml.plan_steps(loader, initial_step=step, max_steps=options.steps).steps):
    batches = list(islice(stream, ACCUMULATION))
    targets = torch.stack([(batch["labels"] != -100).sum() for batch in batches])
    total = targets.sum()
    dist.all_reduce(total)
    for batch, count in zip(batches, targets, strict=True):
        loss = parallel(**batch).loss
        (loss * count / total * world_size).backward()  # every target counts alike; DDP divides by world_size
    optimizer.step()
    optimizer.zero_grad()
    step += 1
    if rank == 0:
        print(f"step {step}: loss {loss.item():.3f}")

if rank == 0:
    torch.save({"step": step, **{name: part.state_dict() for name, part in parts.items()}}, checkpoint)
dist.barrier()
dist.destroy_process_group()
