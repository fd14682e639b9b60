"""Lightning on a small BERT. The loader's position is in Lightning's own checkpoints: run it again to resume.

python examples/with_lightning.py FOLDER [--steps N]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

import lightning
import torch
from transformers import BertConfig, BertForMaskedLM

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()


class MaskedModel(lightning.LightningModule):
    def __init__(self, vocab_size):
        super().__init__()
        sizes = {"hidden_size": 16, "intermediate_size": 64, "num_hidden_layers": 2, "num_attention_heads": 2}
        self.bert = BertForMaskedLM(BertConfig(vocab_size=vocab_size, **sizes))

    def training_step(self, batch):
        return self.bert(**batch).loss

    def validation_step(self, batch):
        # Weighted by targets, so filler rows count for nothing. A rank's batch may be all filler.
        targets = int((batch["labels"] != -100).sum())
        loss = self.bert(**batch).loss if targets else 0.0
        self.log("held_out_loss", loss, batch_size=targets, sync_dist=True)

    def configure_optimizers(self):
        return torch.optim.AdamW(self.parameters(), lr=3e-3)


corpus = ml.build(list(topics.values()), options.folder / "corpus", tokenizer="google-bert/bert-base-uncased")
train, held_out = corpus.split(0.02)
loader = ml.Loader(train, seq_len=32, batch_size=8, framework="torch")
validation = ml.Loader(held_out, seq_len=32, batch_size=8, framework="torch", epoch=0)

lightning.seed_everything(0)
model, checkpoint = MaskedModel(corpus.tokenizer.vocab_size), options.folder / "last.ckpt"
trainer = lightning.Trainer(max_steps=options.steps, logger=False, enable_checkpointing=False)
trainer.fit(model, loader, validation, ckpt_path=checkpoint if checkpoint.exists() else None)
trainer.save_checkpoint(checkpoint)
print(f"step {trainer.global_step}: held-out loss {trainer.validate(model, validation)[0]['held_out_loss']:.3f}")
