"""Turn a decoder into an encoder by masked next-token prediction, as LLM2Vec does.

python examples/decoder_to_encoder.py OUTPUT [TEXT_FILES...]    # without files, the prose that ships inside Python
"""

import argparse
from pydoc_data.topics import topics

import torch
from transformers import AutoModel, AutoTokenizer

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("output")
parser.add_argument("files", nargs="*")
parser.add_argument("--model", default="distilbert/distilgpt2")
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()

result = ml.train(
    options.model,
    options.files or [{"text": text} for text in topics.values()],
    options.output,
    tokenizer=ml.Tokenizer(options.model, mask="_"),  # a decoder has no mask token, so it borrows one
    objective=ml.MLM(rate=0.2, next_token=True),
    seq_len=64,
    batch_size=4,
    steps=options.steps,
    held_out_tokens=500,
)
print(f"held-out loss {result.loss_before:.3f} before, {result.loss_after:.3f} after")

# The saved config says that attention goes both ways, so a first token's state now depends on what follows it.
tokenizer, encoder = AutoTokenizer.from_pretrained(options.output), AutoModel.from_pretrained(options.output)
with torch.no_grad():
    river, money = (
        encoder(**tokenizer(text, return_tensors="pt")).last_hidden_state[0, 1]
        for text in ("The bank of the river", "The bank raised its rates")
    )
print(f"similarity of 'bank' in two senses: {torch.cosine_similarity(river, money, dim=0):.4f}")
