"""One small run under each framework. Each takes `STEP_ROWS` rows in a step, on however many ranks."""

import json
import warnings
from contextlib import nullcontext
from itertools import islice

import accelerate
import lightning
import torch
import torch.distributed as dist
import transformers
from lightning.pytorch.callbacks import ModelCheckpoint
from lightning.pytorch.strategies import DDPStrategy

import maskloom as ml
from tests import toy

STEP_ROWS, ACCUMULATION, STEPS, STOP = 8, 2, 9, 3
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 1, "num_attention_heads": 1}


def corpus(rows=42, seed=0):
    """Each document is one row, and they differ much in length."""
    documents = toy.documents(rows, seed, sentences=1, words=12)
    return toy.corpus([[[5 + row, *document[0][:20]]] for row, document in enumerate(documents)])


def make_loader(batch_size, data=None, **options):
    return ml.Loader(data or corpus(), 24, batch_size, **{"framework": "torch", "seed": 0, **options})


def staged_loader(batch_size, **options):
    """Stages of 23, 15 and 46 rows, so that each ends within a batch, and an optimizer step spans the first two."""
    rows = ml.Chunks(across_documents=True, tail="drop")
    stages = [
        ml.Stage(tokens=21 * 10, seq_len=12, objective=ml.MLM(rate=0.4)),
        ml.Stage(tokens=14 * 22),
        ml.Stage(tokens=42 * 6, seq_len=8),
    ]
    return make_loader(batch_size, rows=rows, stages=stages, **options)


def row_names(input_ids, labels):
    return [str(row) for row in torch.cat([input_ids, labels], dim=1).tolist()]


def reference_steps(steps=STEPS, **options):
    """The rows of each step, from a plain loader."""
    loader, found = make_loader(STEP_ROWS, **options), []
    while len(found) < steps:
        found += [sorted(row_names(batch["input_ids"], batch["labels"])) for batch in islice(loader, steps)]
    return found[:steps]


def staged_steps(**options):
    batches = staged_loader(STEP_ROWS // ACCUMULATION, **options)
    return in_steps([row_names(batch["input_ids"], batch["labels"]) for batch in batches])


def in_steps(*ranks):
    """The rows of each step, from the batches that each rank saw."""
    firsts = range(0, len(ranks[0]), ACCUMULATION)
    return [sorted(row for seen in ranks for batch in seen[at : at + ACCUMULATION] for row in batch) for at in firsts]


def make_model(dropout=0.0, kind=transformers.BertForMaskedLM):
    """`model.seen` lists the rows of each batch that it is trained on."""
    torch.manual_seed(0)
    drops = {"hidden_dropout_prob": dropout, "attention_probs_dropout_prob": dropout}
    model = kind(transformers.BertConfig(vocab_size=256, max_position_embeddings=32, **SIZES, **drops))
    model.seen = []

    def record(module, _, batch):
        if module.training and "labels" in batch:
            module.seen.append(row_names(batch["input_ids"], batch["labels"]))

    model.register_forward_pre_hook(record, with_kwargs=True)
    return model


def weights(model):
    return torch.nn.utils.parameters_to_vector(model.parameters()).tolist()


def make_trainer(folder, model, loader, callbacks=None, validation=None, kind=None, extras=None, **options):
    defaults = {"max_steps": STEPS, "gradient_accumulation_steps": ACCUMULATION, "save_strategy": "no"}
    quiet = {"use_cpu": True, "disable_tqdm": True, "logging_strategy": "no", "report_to": "none"}
    arguments = transformers.TrainingArguments(str(folder), **{**defaults, "learning_rate": 0.01, **quiet, **options})
    parts = {"train_dataset": loader, "eval_dataset": validation, "callbacks": callbacks, **(extras or {})}
    return (kind or ml.hf.Trainer)(model, arguments, **parts)


class StopAt(transformers.TrainerCallback):
    def __init__(self, step):
        self.step = step

    def on_step_end(self, args, state, control, **_):
        if state.global_step == self.step:
            control.should_save = control.should_training_stop = True


def with_trainer(folder, loader, stop=None, resume=False):
    model = make_model(dropout=0.1)
    trainer = make_trainer(folder, model, loader, [StopAt(stop)], ddp_backend="gloo" if dist.is_initialized() else None)
    trainer.train(resume_from_checkpoint=resume or None)
    return model


class Module(lightning.LightningModule):
    def __init__(self, asks_for_steps=False):
        super().__init__()
        self.model, self.asks_for_steps = make_model(), asks_for_steps

    def training_step(self, batch):
        return self.model(**batch).loss

    def validation_step(self, batch):
        self.log("loss", self.model(**batch).loss, batch_size=1)

    def configure_optimizers(self):
        if self.asks_for_steps:
            assert self.trainer.estimated_stepping_batches > 0
        return torch.optim.AdamW(self.parameters(), lr=0.01)


def make_lightning(folder, saving=None, **options):
    warnings.filterwarnings("ignore", module="lightning")
    quiet = {"logger": False, "enable_progress_bar": False, "enable_model_summary": False, "accelerator": "cpu"}
    callbacks = [ModelCheckpoint(folder, "{step}", save_top_k=-1, **saving)] if saving else []
    options = {"accumulate_grad_batches": ACCUMULATION, "enable_checkpointing": bool(saving), **options}
    return lightning.Trainer(default_root_dir=folder, callbacks=callbacks, **quiet, **options)


def with_lightning(folder, loader, stop=None, resume=False):
    module = Module()
    ranks = {"devices": 2, "strategy": DDPStrategy(process_group_backend="gloo")} if dist.is_initialized() else {}
    trainer = make_lightning(folder, stop and {"every_n_train_steps": stop}, max_steps=stop or STEPS, **ranks)
    trainer.fit(module, loader, ckpt_path=folder / f"step={STOP}.ckpt" if resume else None)
    return module.model


def steps_of(loader, count):
    """Lists of `ACCUMULATION` batches."""
    while count:
        for batches in islice(zip(*[iter(loader)] * ACCUMULATION, strict=False), count):
            count -= 1
            yield batches


def with_accelerate(folder, loader, stop=None, resume=False):
    accelerator, plain = accelerate.Accelerator(cpu=True), make_model(dropout=0.1)
    model, optimizer, loader = accelerator.prepare(plain, torch.optim.AdamW(plain.parameters(), lr=0.01), loader)
    accelerator.register_for_checkpointing(loader)
    if resume:
        accelerator.load_state(folder)
    for batches in steps_of(loader, ml.plan_steps(loader, STOP * resume, stop, STEPS).steps):
        for batch in batches:
            accelerator.backward(model(**batch).loss)
        optimizer.step()
        optimizer.zero_grad()
    if stop:
        accelerator.save_state(folder, safe_serialization=False)
    return plain


def with_ddp(folder, loader, stop=None, resume=False, workers=None):
    plain = make_model()
    optimizer = torch.optim.AdamW(plain.parameters(), lr=0.01)
    if resume:
        for part, state in zip((plain, optimizer), torch.load(folder / "model.pt"), strict=True):
            part.load_state_dict(state)
        loader.load_state_dict(json.loads((folder / "loader.json").read_text()))
    model = torch.nn.parallel.DistributedDataParallel(plain) if dist.is_initialized() else plain
    source = loader if workers is None else torch.utils.data.DataLoader(loader, batch_size=None, num_workers=workers)
    for batches in steps_of(source, ml.plan_steps(source, STOP * resume, stop, STEPS).steps):
        for batch in batches:
            with model.no_sync() if model is not plain and batch is not batches[-1] else nullcontext():
                model(**batch).loss.backward()
        optimizer.step()
        optimizer.zero_grad()
    if stop and loader.rank == 0:
        folder.mkdir()
        torch.save([plain.state_dict(), optimizer.state_dict()], folder / "model.pt")
        (folder / "loader.json").write_text(json.dumps(loader.state_dict()))
    return plain


def with_ddp_and_workers(*arguments, **options):
    return with_ddp(*arguments, **options, workers=2)


RUNS = {
    "lightning": with_lightning,
    "trainer": with_trainer,
    "accelerate": with_accelerate,
    "ddp": with_ddp,
    "ddp_and_workers": with_ddp_and_workers,
}


def one_sgd_step(folder, loader, model, **options):
    """The weights after a step that subtracts the gradient."""
    plain = {"optim": "sgd", "learning_rate": 1.0, "lr_scheduler_type": "constant", "max_grad_norm": 0}
    make_trainer(folder, model, loader, max_steps=1, **plain, **options).train()
    return weights(model)


def validate(folder, batch_size, **options):
    """Two evaluations, of 13 rows."""

    def count(prediction):
        return {"rows": len(prediction.label_ids), "targets": int((prediction.label_ids != -100).sum())}

    validation, extras = make_loader(batch_size, corpus(13)), {"compute_metrics": count}
    trainer = make_trainer(folder, make_model(0.1), None, validation=validation, extras=extras, **options)
    results = [trainer.evaluate() for _ in range(2)]
    return [{name: result[f"eval_{name}"] for name in ("loss", "rows", "targets")} for result in results]
