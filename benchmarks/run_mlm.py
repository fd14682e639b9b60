"""The baseline for training: run_mlm.py's rows, collator and Trainer."""

from itertools import chain

import torch
import transformers

import maskloom as ml

LIKE_THEIRS = {
    "optimizer": "adamw",
    "schedule": "linear",
    "objective": ml.MLM(),
    "held_out_tokens": 0,
    "eval_every": 10**6,
}
"""Options with which a step of `ml.train` has the same work to do."""


def joined_rows(texts, tokenizer, length):
    """As run_mlm.py makes them: each text is framed, then all are joined and cut."""
    columns = tokenizer(texts, return_special_tokens_mask=True, verbose=False)
    joined = {name: list(chain.from_iterable(rows)) for name, rows in columns.items()}
    starts = range(0, len(joined["input_ids"]) - length + 1, length)
    return [{name: values[start : start + length] for name, values in joined.items()} for start in starts]


def run_mlm(model, rows, tokenizer, folder, **arguments):
    quiet = {"save_strategy": "no", "logging_strategy": "no", "report_to": "none", "disable_tqdm": True}
    settings = transformers.TrainingArguments(
        str(folder), dataloader_pin_memory=torch.cuda.is_available(), **quiet, **arguments
    )
    trainer = transformers.Trainer(model, settings, transformers.DataCollatorForLanguageModeling(tokenizer), rows)
    trainer.remove_callback(transformers.PrinterCallback)
    trainer.train()
