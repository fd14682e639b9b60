"""`make gpu`: real tokens a second of `ml.train` and of run_mlm.py, in bf16. It needs no network and no data.

python -m benchmarks.gpu FIGURES.jsonl [--tiny]    # each figure is written as soon as it is known
"""

import argparse
import json
import tempfile
import time
from pathlib import Path

import numpy as np
import torch
import transformers
from accelerate.utils.memory import clear_device_cache
from torch.optim.optimizer import register_optimizer_step_post_hook

import maskloom as ml
from benchmarks.run_mlm import LIKE_THEIRS, joined_rows, run_mlm

WARM_STEPS = 3
AGAINST_RUN_MLM, MODERNBERT_TOKENS = 1.4, 350_000
"""The targets on an H100."""
TINY = {"num_hidden_layers": 1, "hidden_size": 16, "num_attention_heads": 2, "intermediate_size": 16}


def random_text(words, tokens):
    """Documents of one-token words, in sentences of 25. Their lengths spread as articles' do, around 300 tokens."""
    random, texts = np.random.default_rng(0), []
    while tokens > 0:
        sentences = random.choice(words, (int(random.lognormal(2, 1)) + 1, 24)).tolist()
        texts.append(" ".join(f"{' '.join(sentence).capitalize()}." for sentence in sentences))
        tokens -= 25 * len(sentences)
    return texts


def seconds_after_warming_up(train):
    """On a GPU it is timed by events, so that timing adds no wait."""
    ends = []

    def note(*_):
        ends.append(torch.cuda.Event(enable_timing=True) if torch.cuda.is_available() else time.perf_counter())
        if torch.cuda.is_available():
            ends[-1].record()

    with register_optimizer_step_post_hook(note):
        train()
    if not torch.cuda.is_available():
        return ends[-1] - ends[WARM_STEPS - 1]
    torch.cuda.synchronize()
    return ends[WARM_STEPS - 1].elapsed_time(ends[-1]) / 1000


class GpuBench:
    def __init__(self, figures, scratch, is_tiny):
        self.figures, self.scratch, self.is_tiny = figures, scratch, is_tiny
        self.steps = WARM_STEPS + (1 if is_tiny else 20)
        words = np.array([f"w{number}" for number in range(200 if is_tiny else 30_516)])
        pieces = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", ".", *words.tolist()]
        vocabulary = {piece: id for id, piece in enumerate(pieces)}
        self.tokenizer = transformers.BertTokenizerFast(vocab=vocabulary, model_input_names=["input_ids"])
        self.texts = random_text(words, 20_000 if is_tiny else 2_000_000)
        self.corpus = ml.build(self.texts, scratch / "corpus", tokenizer=self.tokenizer, workers=1, progress=False)

    def note(self, **figure):
        print(figure, flush=True)
        with self.figures.open("a") as file:
            print(json.dumps(figure), file=file)

    def model(self, kind):
        """Of the base size. ModernBERT's table of tokens is larger than this vocabulary, and stays so."""
        ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
        sizes = {**TINY, "vocab_size": 256} if self.is_tiny else {}
        clear_device_cache(garbage_collection=True)
        torch.compiler.reset()
        return transformers.AutoModelForMaskedLM.from_config(transformers.AutoConfig.for_model(kind, **sizes, **ids))

    def ours(self, kind, length, compile):
        model, folder = self.model(kind), Path(tempfile.mkdtemp(dir=self.scratch))
        options = {**LIKE_THEIRS, "dropout": 0.1 if kind == "bert" else 0, "progress": False}
        options |= {"seq_len": length, "step_tokens": 2 * length if self.is_tiny else 65_536, "compile": compile}
        seconds = seconds_after_warming_up(lambda: ml.train(model, self.corpus, folder, steps=self.steps, **options))
        tokens = [json.loads(line)["tokens"] for line in (folder / "metrics.jsonl").read_text().splitlines()]
        speed = (tokens[-1] - tokens[WARM_STEPS - 1]) / seconds
        self.note(trainer="maskloom", model=kind, length=length, compiled=compile, tokens_per_second=round(speed))
        return speed

    def theirs(self, rows, batch_size, compile):
        options = {"per_device_train_batch_size": batch_size, "dataloader_drop_last": True, "max_steps": self.steps}
        options |= {"torch_compile": compile, "bf16": torch.cuda.is_available()}
        options |= {"dataloader_num_workers": 0 if self.is_tiny else 4}
        model, folder = self.model("bert"), self.scratch / "theirs"
        try:
            seconds = seconds_after_warming_up(lambda: run_mlm(model, rows, self.tokenizer, folder, **options))
        except torch.OutOfMemoryError:
            return 0
        text_per_row = np.mean([row["special_tokens_mask"].count(0) for row in rows])
        speed = (self.steps - WARM_STEPS) * batch_size * text_per_row / seconds
        self.note(trainer="run_mlm.py", batch_size=batch_size, compiled=compile, tokens_per_second=round(speed))
        return speed

    def run(self):
        device = torch.cuda.get_device_name() if torch.cuda.is_available() else "CPU"
        self.note(device=device, torch=torch.__version__, transformers=transformers.__version__)
        length, compiles = (64, False) if self.is_tiny else (512, True)
        rows = joined_rows(self.texts, self.tokenizer, length)
        theirs = {size: self.theirs(rows, size, False) for size in ((2,) if self.is_tiny else (32, 64, 128))}
        ours = max(self.ours("bert", length, compile) for compile in sorted({False, compiles}))
        self.note(target="BERT against run_mlm.py", found=float(ours / max(theirs.values())), at_least=AGAINST_RUN_MLM)
        modern = self.ours("modernbert", 2 * length, compiles)
        self.note(target="ModernBERT's tokens a second", found=modern, at_least=MODERNBERT_TOKENS)
        if compiles:  # last, since it takes longest
            self.theirs(rows, max(theirs, key=theirs.get), True)


def main(arguments=None):
    parser = argparse.ArgumentParser(prog="python -m benchmarks.gpu")
    parser.add_argument("figures", type=Path)
    parser.add_argument("--tiny", action="store_true", help="only show that it runs, on any device")
    options = parser.parse_args(arguments)
    if not (options.tiny or torch.cuda.is_available()):
        parser.error("torch finds no CUDA GPU")
    with tempfile.TemporaryDirectory() as scratch:
        GpuBench(options.figures, Path(scratch), options.tiny).run()


if __name__ == "__main__":
    main()
