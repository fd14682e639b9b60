"""Hugging Face's Trainer on a small ModernBERT, with packed rows. Run it again to resume.

python examples/with_trainer.py FOLDER [--steps N]
"""

import argparse
from pathlib import Path
from pydoc_data.topics import topics

from transformers import AutoConfig, ModernBertForMaskedLM, TrainingArguments, set_seed
from transformers.trainer_utils import get_last_checkpoint

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__)
parser.add_argument("folder", type=Path)
parser.add_argument("--steps", type=int, default=100)
options = parser.parse_args()
NAME = "answerdotai/ModernBERT-base"

corpus = ml.build(list(topics.values()), options.folder / "corpus", tokenizer=NAME)
train, held_out = corpus.split(0.05)

set_seed(0)
layers = {"num_hidden_layers": 2, "layer_types": ["full_attention", "sliding_attention"], "local_attention": 16}
config = AutoConfig.from_pretrained(NAME, hidden_size=32, intermediate_size=64, num_attention_heads=2, **layers)
config.sparse_prediction = True  # logits for the targets alone
model = ModernBertForMaskedLM(config)

sizes = {"per_device_train_batch_size": 4, "per_device_eval_batch_size": 16}
trainer = ml.hf.Trainer(
    model,
    TrainingArguments(str(options.folder), max_steps=options.steps, learning_rate=3e-3, save_steps=50, **sizes),
    train_dataset=ml.Loader(train, seq_len=128, model=model),
    eval_dataset=held_out,
)
trainer.train(resume_from_checkpoint=get_last_checkpoint(options.folder))
print(f"step {trainer.state.global_step}: held-out loss {trainer.evaluate()['eval_loss']:.3f}")
