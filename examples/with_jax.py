"""A one-layer masked model in plain JAX, on packed rows that are spread over every device.

python examples/with_jax.py FOLDER [--steps N]
"""

import argparse
from itertools import islice
from pathlib import Path
from pydoc_data.topics import topics

import jax
import jax.numpy as jnp
from jax.sharding import Mesh, NamedSharding, PartitionSpec

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()
SEQ_LEN, WIDTH = 64, 16

corpus = ml.build(list(topics.values()), options.folder / "corpus", tokenizer="google-bert/bert-base-uncased")
mesh = Mesh(jax.devices(), ("data",))
loader = ml.Loader(
    corpus,
    seq_len=SEQ_LEN,
    batch_size=4 * jax.local_device_count(),
    rows=ml.Sentences(pack=True),
    layout="segments",
    last="wrap",
    framework="jax",
    device=NamedSharding(mesh, PartitionSpec("data")),
)


def loss_of(weights, batch):
    hidden = weights["tokens"][batch["input_ids"]] + weights["positions"][batch["position_ids"]]
    together = batch["segment_ids"][:, :, None] == batch["segment_ids"][:, None, :]
    scores = jnp.where(together, hidden @ weights["query"] @ hidden.mT, -jnp.inf)
    hidden += jax.nn.softmax(scores) @ hidden
    log_probabilities = jax.nn.log_softmax(hidden @ weights["tokens"].T + weights["bias"])
    targets = batch["labels"] != -100
    right = jnp.take_along_axis(log_probabilities, (batch["labels"] * targets)[..., None], axis=-1)[..., 0]
    return -(right * targets).sum() / targets.sum()


@jax.jit  # every batch has the same shapes, so this compiles once
def step(weights, batch):
    loss, gradients = jax.value_and_grad(loss_of)(weights, batch)
    return jax.tree.map(lambda weight, gradient: weight - 0.03 * jnp.sign(gradient), weights, gradients), loss


vocab_size = corpus.tokenizer.vocab_size
shapes = {"tokens": (vocab_size, WIDTH), "positions": (SEQ_LEN, WIDTH), "query": (WIDTH, WIDTH), "bias": (vocab_size,)}
weights = {name: 0.1 * jax.random.normal(jax.random.key(n), shape) for n, (name, shape) in enumerate(shapes.items())}
weights = jax.device_put(weights, NamedSharding(mesh, PartitionSpec()))

losses = []
for batch in islice(loader, options.steps):
    weights, loss = step(weights, batch)
    losses.append(loss)
print(f"loss {losses[0]:.3f} at first, and {losses[-1]:.3f} after {len(losses)} steps")
