"""Runs in stages under each training loop. test_two_ranks.py changes their ranks."""

import json
import re
import shlex
from dataclasses import replace

import pytest
import torch
import transformers
from torch.utils.data import DataLoader

import maskloom as ml
from tests import toy
from tests.support import ROOT
from tests.training import runs
from tests.training.small_run import Interrupting, config, outcome, train
from tests.training.test_train import command

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:os.fork")
RAMP = ml.Ramp(2, 7, over_rows=12)


def names(batches):
    return [runs.row_names(batch["input_ids"], batch["labels"]) for batch in batches]


@pytest.mark.parametrize(("size", "last", "accumulation"), [(RAMP, "drop", 1), (8, "pad", 2)])
def test_trainer_takes_the_planned_steps_once_and_every_checkpoint_resumes(tmp_path, size, last, accumulation):
    def run(checkpoint=None, **options):
        model, limits = runs.make_model(0.1), {"max_steps": -1, "gradient_accumulation_steps": accumulation}
        trainer = runs.make_trainer(tmp_path, model, runs.staged_loader(size, last=last), **limits, **options)
        trainer.train(resume_from_checkpoint=checkpoint)
        assert trainer.state.global_step == steps
        return model

    steps = ml.plan_steps(runs.staged_loader(size, last=last), grad_accum_steps=accumulation).steps
    whole = run(save_strategy="steps", save_steps=1)
    assert whole.seen == names(runs.staged_loader(size, last=last))[: steps * accumulation]
    for step in range(1, steps + 1):
        resumed = run(str(tmp_path / f"checkpoint-{step}"))
        assert (resumed.seen, runs.weights(resumed)) == (whole.seen[step * accumulation :], runs.weights(whole))


@pytest.mark.parametrize("limits", [{"max_epochs": 1}, {"max_epochs": 3}, {"max_steps": 99}])
def test_so_does_lightning(tmp_path, limits):
    def fit(saving, checkpoint=None):
        module = runs.Module(asks_for_steps=True)
        trainer = runs.make_lightning(tmp_path, saving, accumulate_grad_batches=1, **limits)
        trainer.fit(module, runs.staged_loader(RAMP), ckpt_path=checkpoint)
        assert trainer.global_step == steps
        return module.model

    steps = ml.plan_steps(runs.staged_loader(RAMP)).steps
    whole = fit({"every_n_train_steps": 1})
    assert whole.seen == names(runs.staged_loader(RAMP))
    for step in range(1, steps):
        resumed = fit(None, tmp_path / f"step={step}.ckpt")
        assert (resumed.seen, runs.weights(resumed)) == (whole.seen[step:], runs.weights(whole))


def test_a_state_saved_at_any_step_resumes_under_a_dataloaders_workers():
    whole, loader, resumed = names(runs.staged_loader(RAMP)), runs.staged_loader(RAMP), runs.staged_loader(RAMP)
    source = DataLoader(resumed, batch_size=None, num_workers=2, persistent_workers=True)
    for step, _ in enumerate(DataLoader(loader, batch_size=None, num_workers=3), 1):
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert names(source) == whole[step:]
    assert step == len(whole) == len(source)


STAGES = [
    ml.Stage(tokens=900, seq_len=16, batch_size=RAMP, objective=ml.MLM(rate=0.4)),
    ml.Stage(tokens=1200, weights={"narrow": 1}),
]


def train_in_stages(folder, stages=STAGES, model=None, **options):
    narrow = [[[5 + id % 9 for id in sentence] for sentence in document] for document in toy.documents(200)]
    mix = ml.Mix({"wide": (toy.sample(), 1), "narrow": (toy.corpus(narrow), 1)}, by="tokens")
    return train(folder, model, mix, **{"steps": None, "stages": stages, **options})


def test_train_runs_the_stages_reports_each_part_and_resumes(tmp_path):
    result = train_in_stages(tmp_path / "whole")
    assert result.tokens == pytest.approx(2100, abs=3 * 32)
    falls = {name: before - after for name, (before, after) in result.part_losses.items()}
    assert falls["narrow"] > max(0, falls["wide"]) + 0.3
    with Interrupting(3), pytest.raises(SystemExit):
        train_in_stages(tmp_path / "stopped")
    train_in_stages(tmp_path / "stopped")
    assert outcome(tmp_path / "stopped") == outcome(tmp_path / "whole")

    with pytest.raises(ml.StateError, match="stage 1 has begun, but its tokens was 1200"):
        train_in_stages(tmp_path / "whole", [STAGES[0], replace(STAGES[1], tokens=2000)])
    with pytest.raises(ml.StateError, match="objective of stage 0"):
        train_in_stages(tmp_path / "whole", [replace(STAGES[0], objective=ml.MLM()), STAGES[1]])
    longer = train_in_stages(tmp_path / "whole", [*STAGES, ml.Stage(tokens=500)])
    assert longer.tokens - result.tokens == pytest.approx(500, abs=2 * 32)


def test_the_advice_for_a_loss_that_is_not_finite_shows_a_later_stages_row(tmp_path):
    rare = toy.corpus([[[255] * 9]])

    def run(**options):
        torch.manual_seed(0)
        model = transformers.BertForMaskedLM(config())
        model.get_input_embeddings().register_forward_hook(
            lambda _, ids, found: found.masked_fill(ids[0][..., None] == 255, torch.nan)
        )
        mix = ml.Mix({"usual": (toy.sample().where({"tokens": {"min": 20}}), 99), "rare": (rare, 1)}, by="tokens")
        stages = [ml.Stage(tokens=500, seq_len=16, weights={"usual": 1}), ml.Stage(tokens=900)]
        return train(tmp_path, model, mix, steps=None, stages=stages, **options)

    with pytest.raises(ml.Error, match="the loss is nan") as stopped:
        run()
    show, skip = re.search(r"maskloom (show .*)\n.*--skip (\S+)", str(stopped.value)).groups()
    assert "[unused0]" in (shown := command(*shlex.split(show))) and "stage 1" in shown
    assert run(skip=[skip]).loss_after > 0


def test_the_mmbert_recipe_is_planned_and_trained(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    sizes, words = {"en": 600, "de": 150, "mt": 40}, {"en": 5, "de": 25, "mt": 45}
    records = [
        {"lang": lang, "text": ". ".join(" ".join(f"w{words[lang] + id % 20}" for id in ids) for ids in document)}
        for lang, size in sizes.items()
        for document in toy.documents(size)
    ]
    ml.build(records, "web.corpus", tokenizer=toy.tokenizer(), keep=["lang"])
    recipe = "--config", ROOT / "examples" / "mmbert.yaml"
    plan = json.loads(command("plan", *recipe, "--json"))
    assert [stage["shapes"][-1] for stage in plan["stages"]] == [[16, 64], [16, 64], [4, 256]]
    assert plan["parts"]["mt"]["repeats"] > 2 * plan["parts"]["en"]["repeats"]
    model = config()
    model.max_position_embeddings = 256
    model.save_pretrained("model")
    method = "--learning-rate", 0.02, "--optimizer", "adamw", "--schedule", "linear"
    said = command("train", "model", "--from-scratch", "--tokenizer", "web.corpus", *recipe, "-o", "run", *method)
    losses = re.findall(r"^ *(en|de|mt)\b\D*([\d.]+)\D+([\d.]+)", said, re.M)
    assert sorted(name for name, before, after in losses if float(after) < float(before)) == ["de", "en", "mt"]
