"""One file for a run: its sections, overrides, `maskloom plan`, and the recipe that a run saves."""

import json
import re
import shutil
from pathlib import Path

import pytest
import transformers
import yaml
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from tests import toy
from tests.support import MODERNBERT, ROOT, move_cache
from tests.training.runs import SIZES
from tests.training.small_run import outcome, train
from tests.training.test_added_words import TEXTS, built, corpus
from tests.training.test_folder import files_with
from tests.training.test_train import command

SAVED = "run/recipe/recipe.yaml"


@pytest.fixture(autouse=True)
def with_a_file(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    model = {"type": "bert", **SIZES, "max_position_embeddings": 32}
    train = {"tokens": "9K", "learning_rate": 0.01, "keep_model": "last", "held_out_tokens": 300}
    Path("run.yaml").write_text(yaml.dump({"model": model, "train": train, "data": str(toy.sample().path)}))


def planned(*arguments):
    return json.loads(command("plan", "--config", *arguments, "--json"))


def test_overrides_win_over_the_file_and_flags_over_both():
    words = "train.steps=2", "train.learning_rate=2e-3", "model.hidden_size=4", "train.weight_decay=0.5"
    command("train", "--config", "run.yaml", "-o", "run", *words, "--weight-decay", 0.25, "--keep-model", "best")
    saved = yaml.safe_load(Path(SAVED).read_text())["train"]
    assert (saved["steps"], saved["learning_rate"], saved["weight_decay"]) == (2, 2e-3, 0.25)
    assert "keep_model" not in saved and "tokens" not in saved and saved["held_out_tokens"] == 300
    assert json.loads(Path("run/config.json").read_text())["hidden_size"] == 4

    # A first word is the model if it is one, and else the data.
    Path("keys.yaml").write_text("model: {name: nowhere, hidden_dropout_prob: 0.2}\ntrain: {steps: 1}")
    command("train", "run", toy.sample().path, "--config", "keys.yaml", "-o", "next")
    command("train", toy.sample().path, "model=run", "--config", "keys.yaml", "-o", "same")
    assert outcome(Path("next")) == outcome(Path("same"))
    assert json.loads(Path("next/config.json").read_text())["hidden_dropout_prob"] == 0.2


@pytest.mark.parametrize(
    ("word", "message"),
    [
        ("train.learning_rat=1", "Did you mean 'learning_rate'"),
        ("learning_rate=1", "Did you mean 'train.learning_rate'"),
        ("train.seq_len=8", "Did you mean 'seq_len'"),
        ("train=3", "mapping"),
        ("train.trust_remote_code=true", "--trust-remote-code"),
        ("model.type=modern-bert", "Did you mean 'modernbert'"),
        ("model=null", "no model"),
    ],
)
def test_plan_and_train_refuse_the_same_mistakes(word, message):
    for arguments in (["plan"], ["train", "-o", "run"]):
        with pytest.raises(ml.OptionError, match=message):
            command(*arguments, "--config", "run.yaml", word)


def test_plan_reads_no_weights_and_counts_what_the_run_then_does():
    result = ml.train(None, None, "run", config="run.yaml", tokens="2K", step_tokens=256, progress=False)
    plan = planned("run.yaml", "train.tokens=2K", "train.step_tokens=256")
    assert plan["steps"] == result.steps and plan["tokens"] == pytest.approx(result.tokens, rel=0.05)
    assert planned("run.yaml", "train.tokens=2K", "batch_size=1", "world_size=8")["steps"] == result.steps
    Path("run/model.safetensors").unlink()
    assert planned("run.yaml", "model=run")["weights"] == sum(each.numel() for each in result.model.bert.parameters())
    assert ml.Loader.from_config("run.yaml", seq_len=16).num_rows


def test_the_toy_phases_train_as_they_were_planned():
    shutil.copytree(corpus("bpe").path, "web.corpus")
    recipe = str(ROOT / "examples" / "modernbert-toy.yaml")
    said = CliRunner().invoke(app, ["train", "--config", recipe, "-o", "run"], catch_exceptions=False)
    assert command("plan", "--config", recipe) in said.output
    _, metrics = outcome(Path("run"))
    plan, steps = planned(recipe), [line for line in metrics if "loss" in line]
    assert len(steps) == plan["steps"] and steps[-1]["tokens"] == plan["tokens"]
    rates = [line["learning_rate"] for line in steps]
    assert max(rates) == pytest.approx(8e-3) and rates[-plan["stages"][2]["steps"] - 1] == pytest.approx(3e-3)
    assert rates[-1] < 1e-3 and metrics[-1]["held_out_loss"] < metrics[0]["held_out_loss"]


@pytest.mark.interop
def test_the_full_phases_plan_as_published():
    shutil.copytree(built(TEXTS * 30, MODERNBERT).path, "web.corpus")
    plan = planned(ROOT / "examples" / "modernbert.yaml", "world_size=8")
    assert round(plan["weights"], -6) == 149e6 and plan["tokens"] == pytest.approx(2019e9)
    assert [stage["shapes"][-1] for stage in plan["stages"]] == [[96, 1024], [12, 8192], [12, 8192]]


def test_a_saved_recipe_repeats_a_run_on_text_with_new_words_on_another_machine(tmp_path, monkeypatch):
    Path("private.jsonl").write_text("".join(json.dumps({"body": text}) + "\n" for text in TEXTS))
    train(Path("private-model"), data=corpus(), steps=1)
    options = {"text_field": "body", "add_words": 40, "seed": 3, "skip": "8:12", "workers": 1}
    train(Path("run"), {"name": "private-model", "hidden_dropout_prob": 0.3}, "private.jsonl", steps=4, **options)
    assert files_with("run", "private", str(tmp_path)) == []
    command("train", "--config", SAVED, "-o", "again")
    assert outcome(Path("again")) == outcome(Path("run"))
    assert Path("again/recipe/recipe.yaml").read_text() == Path(SAVED).read_text()

    train(Path("private-model"), data=corpus(), steps=2)
    with pytest.raises(ml.OptionError, match="no longer has the weights"):
        command("train", "--config", SAVED, "-o", "third")
    for kind in ("places", "model-places"):
        move_cache(monkeypatch, kind, None)
    with pytest.raises(ml.OptionError, match="Give the model as an argument"):
        command("train", "--config", SAVED, "-o", "third")
    command("train", "private-model/checkpoints/step-00000001", "private.jsonl", "--config", SAVED, "-o", "third")
    assert outcome(Path("third")) == outcome(Path("run"))


@pytest.mark.parametrize("staged", [False, True])
def test_a_saved_recipe_repeats_a_run_of_defaults_on_views(staged):
    rest = toy.sample().split(0.1)[0]
    data = ml.Mix({"a": (rest.where({"tokens": {"min": 20}}), 1), "b": (toy.sample(seed=1), 3)})
    length = {"stages": [ml.Stage(tokens=900, seq_len=16), ml.Stage(tokens=900)]} if staged else {"tokens": 1800}
    ml.train(transformers.BertConfig(**SIZES, max_position_embeddings=32), data, "run", progress=False, **length)
    ml.train(None, None, "again", config=SAVED, progress=False)
    assert outcome(Path("again")) == outcome(Path("run"))


def test_a_saved_recipe_asks_for_what_it_could_not_hold():
    Path("words.json").write_text(json.dumps({word: len(word) ** 4 for word in toy.VOCABULARY[5:]}))
    train(Path("run"), steps=2, objective=ml.MLM(word_weights="words.json"))
    with pytest.raises(ml.OptionError, match=r"objective\.word_weights=\.\.\."):
        command("train", "--config", SAVED, "-o", "again")
    command("train", "--config", SAVED, "-o", "again", "objective.word_weights=words.json")
    assert outcome(Path("again")) == outcome(Path("run"))


def test_a_key_that_every_stage_would_overrule_is_refused():
    recipe = str(ROOT / "examples/mmbert.yaml")
    with pytest.raises(ml.OptionError, match=r"no effect.*stages\.0\.objective\.rate="):
        planned(recipe, "objective.rate=0.5")
    with pytest.raises(ml.OptionError, match="seq_len would have no effect"):
        ml.train(None, None, "run", config=recipe, seq_len=32)


def test_a_recipe_says_when_its_run_changed_on_the_way():
    for steps in (4, 8):
        train(Path("run"), steps=steps, schedule="cosine")
    with pytest.warns(UserWarning, match="will differ"):
        planned(SAVED)


def test_a_run_on_a_folder_says_what_it_read_and_left_out(caplog):
    Path("notes").mkdir()
    lines = [json.dumps({"text": text}) + "\n" for text in TEXTS]
    Path("notes/train.jsonl").write_text("".join([*lines, '{"text": ""}\n']))
    Path("notes/test.jsonl").write_text(lines[0])
    Path("notes/\x1b[2J.txt.bak").write_text("An old note.")
    train(Path("base"), data=corpus(), steps=1)
    with caplog.at_level("INFO", "maskloom"):
        ml.train("base", "notes", "run", steps=1, workers=1)
    assert f"{len(lines) + 1:,} documents read = {len(lines):,} kept + 1 skipped" in caplog.text
    assert re.search(r"left out \(test split\): \S*test.jsonl", caplog.text)
    said = "".join(caplog.messages)
    assert "[2J.txt.bak" in said and "\x1b" not in said
    assert files_with("run", "test.jsonl") == []
