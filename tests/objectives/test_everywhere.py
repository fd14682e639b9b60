"""Each objective in recipes, commands, layouts, exports and training."""

import json
import re
from dataclasses import dataclass, replace

import numpy as np
import pytest
import torch
import transformers

import maskloom as ml
from maskloom import objectives
from maskloom.objectives.objective import Labeller, Objective, finish_framing
from tests import toy
from tests.training import runs, small_run
from tests.training.test_train import command

NEW = {
    "span_corruption": ("objective=span_corruption", "SpanCorruption has targets that are a text"),
    "next_token": ("objective.next_token=true", "MLM has targets that are scored one place early"),
    "diffusion": ("objective=diffusion", "Diffusion has weights"),
}
each = pytest.mark.parametrize("name", NEW)


@pytest.fixture(scope="module")
def corpus():
    """Few words, so that a few steps teach something."""
    library = transformers.AutoTokenizer.from_pretrained(toy.sample().path)
    library.add_special_tokens({"eos_token": "[SEP]", "extra_special_tokens": [f"<extra_id_{n}>" for n in range(9)]})
    documents = [[[5 + id % 20 for id in sentence] for sentence in document] for document in toy.documents(150)]
    return toy.corpus(documents, with_tokenizer=ml.Tokenizer(library))


def config_for(name):
    if name == "span_corruption":
        return transformers.T5Config(
            vocab_size=265, d_model=16, d_ff=16, d_kv=8, num_layers=1, num_heads=1, eos_token_id=3
        )
    if name == "next_token":
        return transformers.LlamaConfig(vocab_size=265, **runs.SIZES)
    return transformers.BertConfig(vocab_size=265, **runs.SIZES)


@each
def test_train_lowers_the_held_out_loss_and_resumes(name, corpus, tmp_path):
    config_for(name).save_pretrained(tmp_path / "model")
    recipe = [NEW[name][0]] * (name != "span_corruption")  # which a T5 gets by itself
    options = "--from-scratch --steps 12 --learning-rate 0.02 --held-out-tokens 900 seq_len=32 batch_size=8".split()  # noqa: SIM905
    train = ["train", tmp_path / "model", corpus.path, "--tokenizer", corpus.path, *options, *recipe, "-o"]
    said = command(*train, tmp_path / "run")
    before, after = map(float, re.search(r"held-out loss (\S+) before, (\S+) after", said).groups())
    assert after < before - 0.5
    with small_run.Interrupting(5), pytest.raises(AssertionError):
        command(*train, tmp_path / "stopped")
    command(*train, tmp_path / "stopped")
    assert small_run.outcome(tmp_path / "stopped") == small_run.outcome(tmp_path / "run")
    if name == "next_token":
        model = transformers.AutoModel.from_pretrained(tmp_path / "run")
        first, second = model(torch.tensor([[5, 6], [5, 7]])).last_hidden_state[:, 0]
        assert not torch.allclose(first, second)


@each
def test_train_takes_the_same_steps_however_they_are_cut_and_counts_the_text(name, corpus, tmp_path):
    config = config_for(name)
    config.update(dict.fromkeys(("dropout_rate", "hidden_dropout_prob", "attention_probs_dropout_prob"), 0))
    objective = ml.Loader.from_config(
        {}, [NEW[name][0]], data=corpus, seq_len=32, layout="hf" if "span" in name else "segments"
    ).objective
    results = [
        small_run.train(
            tmp_path / str(size),
            config,
            corpus,
            objective=objective,
            seq_len=32,
            batch_size=size,
            grad_accum_steps=64 // size,
            steps=None,
            held_out_tokens=0,
        )
        for size in (64, 16)
    ]
    assert [result.tokens for result in results] == [corpus.num_tokens] * 2
    whole, cut = (small_run.outcome(tmp_path / str(size))[1] for size in (64, 16))
    assert cut == [pytest.approx(line, abs=1e-3) for line in whole]


@each
def test_the_trainer_lowers_the_loss(name, corpus, tmp_path):
    torch.manual_seed(0)
    config = config_for(name)
    config.decoder_start_token_id = 0
    heads = {"span_corruption": "Seq2SeqLM", "next_token": "CausalLM", "diffusion": "MaskedLM"}
    model = getattr(transformers, f"AutoModelFor{heads[name]}").from_config(config)
    options = {"seq_len": 32, "batch_size": 7, "layout": ml.layouts.HuggingFace(model.config)}
    train, held_out = (ml.Loader.from_config({}, [NEW[name][0]], data=side, **options) for side in corpus.split(0.1))
    trainer = runs.make_trainer(tmp_path, model, train, validation=held_out)
    before = trainer.evaluate()["eval_loss"]
    trainer.train()
    assert trainer.evaluate()["eval_loss"] < before - 0.2


@each
def test_a_layout_or_format_that_cannot_hold_it_refuses_it_by_name(name, corpus, tmp_path):
    def make(layout):
        return ml.Loader.from_config({}, [NEW[name][0]], data=corpus, seq_len=32, layout=layout)

    for layout in ("bert", "static", "triple"):
        with pytest.raises(ml.OptionError, match=f"{NEW[name][1]}.* the {layout.capitalize()} layout") as refusal:
            make(layout)
    loader = make(str(refusal.value).rstrip(".").split()[-1])
    for format in ("tfrecord", "hdf5", "jsonl", "raw"):
        with pytest.raises(ml.OptionError, match=f"{NEW[name][1]}.* the {format} format"):
            ml.export(loader, tmp_path / "out", format)


@pytest.mark.parametrize(
    ("name", "shown", "measured"),
    [
        ("span_corruption", r"<extra_id_0>.*‹targets› *<extra_id_0> ⟦w", r"cut out +1[45]\.\d\d% .* spans of [23]\."),
        ("next_token", "⟦w", r"mask rate +1[45]\."),
        ("diffusion", r"‹weight [\d.]+›.*⟦w", r"loss weight +(0\.9|1\.0)"),
    ],
)
def test_show_and_stats_describe_it(name, shown, measured, corpus, tmp_path):
    recipe = corpus.path, NEW[name][0], "seq_len=64", "batch_size=2", *["rows.pack=true"] * (name != "span_corruption")
    assert re.search(shown, command("show", *recipe))
    assert any(label > 0 for row in json.loads(command("show", *recipe, "--json")) for label in row["labels"])
    printed = command("stats", *recipe, "--html", tmp_path / "page.html")
    assert re.search(measured, printed) and "have no target" not in printed


@dataclass(frozen=True, kw_only=True)
class EverySecond(Objective):
    first: int = 1

    def labeller(self, tokenizer, shape):
        labeller = EverySecondLabeller()
        labeller.first, labeller.shape = self.first, replace(shape, max_predictions=shape.seq_len)
        return labeller


class EverySecondLabeller(Labeller):
    def label(self, examples, framing, keys, positions):
        sound = finish_framing(framing)
        chosen = (examples.inputs > toy.MASK) & (np.arange(self.shape.seq_len) % 2 == self.first)
        examples.labels[chosen], examples.inputs[chosen] = examples.inputs[chosen], toy.MASK
        return sound


def test_an_objective_needs_only_its_two_classes_and_a_name(corpus, tmp_path, monkeypatch):
    monkeypatch.setitem(objectives.BY_KIND, "every_second", EverySecond)
    recipe = ["objective=every_second", "objective.first=0", "seq_len=32"]
    assert "⟦w" in command("show", corpus.path, *recipe) and "EverySecond(first=0)" in command(
        "stats", corpus.path, *recipe
    )
    result = small_run.train(tmp_path, config_for("masked"), corpus, objective=EverySecond(), seq_len=32)
    assert result.loss_after < result.loss_before
