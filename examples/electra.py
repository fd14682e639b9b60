"""Pretrain ELECTRA: a small generator fills in masked tokens, and the discriminator tells which it replaced.

python examples/electra.py [TEXT_FILES...]    # without files, the prose that ships inside Python
"""

import argparse
import tempfile
from itertools import islice
from pydoc_data.topics import topics

import torch
from transformers import ElectraConfig, ElectraForMaskedLM, ElectraForPreTraining

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("files", nargs="*")
parser.add_argument("--steps", type=int, default=300)
options = parser.parse_args()

folder = tempfile.TemporaryDirectory()
text = options.files or ({"text": text} for text in topics.values())
corpus = ml.build(text, f"{folder.name}/corpus", tokenizer="google-bert/bert-base-uncased")

torch.manual_seed(0)
shared = {"vocab_size": corpus.tokenizer.vocab_size, "embedding_size": 32, "num_hidden_layers": 2}
generator = ElectraForMaskedLM(ElectraConfig(hidden_size=32, intermediate_size=128, **shared))
discriminator = ElectraForPreTraining(ElectraConfig(hidden_size=128, intermediate_size=512, **shared))
discriminator.electra.embeddings = generator.electra.embeddings
optimizer = torch.optim.AdamW(torch.nn.ModuleList([generator, discriminator]).parameters(), lr=1e-3)

# ELECTRA puts in no random tokens: the generator's guesses take their place.
objective = ml.MLM(mask_share=0.85, random_share=0)
layout = ml.layouts.HuggingFace(generator.config)
loader = ml.Loader(
    corpus, 64, 16, rows=ml.Sentences(pack=True), objective=objective, layout=layout, framework="torch", last="wrap"
)

for step, batch in enumerate(islice(loader, options.steps), 1):
    inputs, labels = batch.pop("input_ids"), batch.pop("labels")
    targets = labels != -100
    hidden = generator.electra(inputs, **batch).last_hidden_state
    logits = generator.generator_lm_head(generator.generator_predictions(hidden[targets]))
    generator_loss = torch.nn.functional.cross_entropy(logits, labels[targets])

    original = torch.where(targets, labels, inputs)
    filled = inputs.masked_scatter(targets, torch.multinomial(logits.detach().softmax(-1), 1))
    # The discriminator's own loss can't take a packed mask, so score its logits here. A right guess is no replacement.
    real, replaced = original != corpus.tokenizer.pad_id, (filled != original).float()
    guesses = discriminator(filled, **batch).logits
    discriminator_loss = torch.nn.functional.binary_cross_entropy_with_logits(guesses[real], replaced[real])

    (generator_loss + 50 * discriminator_loss).backward()
    optimizer.step()
    optimizer.zero_grad()
    if step == 1 or step % 50 == 0 or step == options.steps:
        print(f"step {step:4}  generator {generator_loss:.3f}  discriminator {discriminator_loss:.3f}", flush=True)
folder.cleanup()
