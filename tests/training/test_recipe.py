"""The optimizer, the schedule and their defaults; longer runs and branches."""

import json
import logging
import shutil
from itertools import pairwise

import pytest
import torch
import transformers
from safetensors.torch import load_file
from torch.optim.optimizer import register_optimizer_step_pre_hook
from torch.profiler import profile

import maskloom as ml
from maskloom.training import watch
from maskloom.training.muon import hidden_matrices
from tests import toy
from tests.training.runs import SIZES
from tests.training.small_run import Interrupting, config, outcome, train
from tests.training.test_train import command

QUICK = {"grad_accum_steps": 1, "held_out_tokens": 0}
UNSET = {**QUICK, "steps": None, "batch_size": None, "learning_rate": None}


def modernbert():
    ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    return transformers.ModernBertConfig(vocab_size=256, max_position_embeddings=32, **SIZES, **ids)


def run(folder, model=None, **options):
    return train(folder, model, **QUICK | options)


def rates(folder):
    return [line["learning_rate"] for line in outcome(folder)[1] if "loss" in line]


def state(folder):
    return json.loads((max(folder.glob("checkpoints/*")) / "run.json").read_text())


def files(folder):
    return {path: path.read_bytes() for path in folder.rglob("*") if path.is_file()}


@pytest.fixture(scope="module")
def twenty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("twenty")
    run(folder, steps=20, warmup_steps=2)
    return folder


@pytest.fixture(scope="module")
def forty(tmp_path_factory):
    folder = tmp_path_factory.mktemp("forty")
    run(folder, steps=40, warmup_steps=2)
    return folder


def test_a_step_of_muon_is_torchs_on_each_projection_in_float32_and_adamws_on_the_rest(tmp_path, monkeypatch):
    model, began = transformers.ModernBertForMaskedLM(modernbert()), {}

    def note(*_):
        began.update({name: (each.detach().clone(), each.grad.clone()) for name, each in model.named_parameters()})

    with register_optimizer_step_pre_hook(note), profile(record_shapes=True) as trace:
        run(tmp_path, model, steps=1, weight_decay=0.5, betas=(0.5, 0.6))
    assert not any("BFloat16" in str(event.input_dtypes) for event in trace.events() if "mm" in event.name)
    monkeypatch.setattr(torch.Tensor, "bfloat16", torch.Tensor.clone)
    for name, (weights, gradient) in began.items():
        count = {"Wqkv": 3, "Wi": 2, "Wo": 1}.get(name.split(".")[-2], 0)
        pieces = [piece.clone() for piece in weights.chunk(count or 1)]
        for piece, own in zip(pieces, gradient.chunk(count or 1), strict=True):
            piece.grad = own
        if count:
            torch.optim.Muon(pieces, 0.01, weight_decay=0.5, adjust_lr_fn="match_rms_adamw").step()
        else:
            torch.optim.AdamW(pieces, 0.01, (0.5, 0.6), 1e-6, weight_decay=0.5 * (weights.ndim > 1)).step()
        change, expected = model.get_parameter(name) - weights, torch.cat(pieces) - weights
        assert (change - expected).norm() < 1e-3 * expected.norm(), name


@pytest.mark.parametrize(
    ("kind", "head", "count"),
    [("mpnet", "MaskedLM", 6), ("convbert", "MaskedLM", 8), ("llama", "CausalLM", 7), ("gpt2", "CausalLM", 4)],
)
def test_muon_gets_no_embedding_head_or_convolution(kind, head, count):
    settings = transformers.AutoConfig.for_model(kind, vocab_size=256, **SIZES | {"num_attention_heads": 2})
    model = getattr(transformers, f"AutoModelFor{head}").from_config(settings)
    cuts = hidden_matrices(model)
    found = {name: cuts[each] for name, each in model.named_parameters() if each in cuts}
    assert len(found) == count and all(".0." in name for name in found)
    assert kind != "gpt2" or found["transformer.h.0.attn.c_attn.weight"] == ([8, 8, 8], 1)


def test_new_weights_get_muon_and_a_rate_that_suits_their_norms_and_pretrained_ones_keep_adamw(tmp_path):
    models = {"pre": transformers.ModernBertForMaskedLM(modernbert()), "post": config(), "old": tmp_path / "pre"}
    for name, model in models.items():
        run(tmp_path / name, model, **UNSET | {"tokens": 900})
    pre, post, old = (state(tmp_path / name)["method"] for name in models)
    assert [each["optimizer"] for each in (pre, post, old)] == ["muon", "muon", "adamw"]
    assert max(rates(tmp_path / "pre")) > max(rates(tmp_path / "post")) > max(rates(tmp_path / "old")) == 1.8e-5
    assert (pre["mask_rate"], old["mask_rate"], len(rates(tmp_path / "pre"))) == (0.3, None, 3)
    cards = [(tmp_path / name / "README.md").read_text() for name in ("pre", "old")]
    assert ["Muon" in card for card in cards] == [True, False] and "(wsd)" in cards[0]


@pytest.mark.parametrize(
    ("sizes", "rate"),
    [
        ({"tokens": 900}, 1.8e-5),
        ({"steps": 1}, 5e-5),
        ({"steps": 1, "step_tokens": "1K"}, 2.5e-5),
        ({"steps": 1, "batch_size": 16, "grad_accum_steps": 2}, 2.5e-5),
        ({"steps": 1, "batch_size": 256}, 5e-5),
        ({"tokens": 9000, "grad_accum_steps": 2}, 5e-5),
    ],
)
def test_pretrained_weights_get_a_lower_rate_in_small_steps(sizes, rate, tmp_path):
    transformers.BertForMaskedLM(config()).save_pretrained(tmp_path / "old")
    run(tmp_path / "run", tmp_path / "old", **UNSET | {"seq_len": 32} | sizes)
    assert state(tmp_path / "run")["method"]["learning_rate"] == [rate]


def test_the_default_masks_are_scored_at_15_percent_like_any_other_runs(tmp_path):
    default, usual = train(tmp_path / "a", steps=1), train(tmp_path / "b", steps=1, objective=ml.MLM())
    assert default.loss_before == usual.loss_before and default.loss_after != usual.loss_after


def test_a_new_models_usual_dropout_is_off_in_the_run_and_stays_in_the_model(tmp_path):
    results = {
        name: run(tmp_path / name, config(rate), steps=2, dropout=given)
        for name, rate, given in [("usual", 0.1, None), ("none", 0, None), ("own", 0.2, None), ("given", 0.1, 0.2)]
    }
    assert outcome(tmp_path / "usual") == outcome(tmp_path / "none") != outcome(tmp_path / "own")
    assert outcome(tmp_path / "own") == outcome(tmp_path / "given")
    assert results["usual"].model.bert.embeddings.dropout.p == 0.1
    assert transformers.AutoConfig.from_pretrained(tmp_path / "usual").hidden_dropout_prob == 0.1


def test_step_tokens_sets_the_batch_or_else_the_accumulation(tmp_path):
    for size in (None, 2):
        run(tmp_path / f"{size}", steps=2, batch_size=size, step_tokens=192)
        assert [line["position"] for line in outcome(tmp_path / f"{size}")[1]] == [6, 12]


def test_a_rerun_keeps_the_step_and_the_rate_that_were_chosen_for_a_shorter_run(tmp_path):
    run(tmp_path, **UNSET | {"tokens": 900})
    first = state(tmp_path)
    with Interrupting(1), pytest.raises(SystemExit):
        run(tmp_path, **UNSET | {"tokens": "5B"})
    assert state(tmp_path)["method"] == first["method"] and state(tmp_path)["loader"]["position"] < 64


def test_the_schedules_have_their_shapes_and_the_card_names_them(twenty, tmp_path):
    assert rates(twenty) == pytest.approx(
        [0.01 * share for share in (1 / 3, 2 / 3, *[1] * 13, *(n / 6 for n in range(5, 0, -1)))]
    )
    config().save_pretrained(tmp_path / "shape")
    options = "--from-scratch --steps 3 --batch-size 2 --held-out-tokens 0 --learning-rate 0.1 --optimizer adamw"
    for name, expected in {"linear": [0.1, 0.2 / 3, 0.1 / 3], "cosine": [0.1, 0.075, 0.025]}.items():
        arguments = "-o", tmp_path / name, "--schedule", name, "--betas", "0.8,0.9", *options.split()
        command("train", tmp_path / "shape", toy.sample().path, *arguments)
        assert rates(tmp_path / name) == pytest.approx(expected)
        card = (tmp_path / name / "README.md").read_text()
        assert name in card and "AdamW, with betas 0.8 and 0.9" in card


def test_each_stage_has_its_rate_and_the_change_is_gradual(tmp_path):
    stages = [ml.Stage(tokens=600), ml.Stage(tokens=800), ml.Stage(tokens=800)]
    options = {"steps": None, "stages": stages, "warmup_steps": 3, "decay_share": 0}
    run(tmp_path, learning_rate="0.01,0.04,0.02", **options)
    found = rates(tmp_path)
    assert (found[3], max(found), found[-1]) == pytest.approx((0.01, 0.04, 0.02))
    assert max(abs(after - before) for before, after in pairwise(found)) < 0.011
    with pytest.raises(ml.StateError, match=r"learning rate of stage 1 was 0\.04"):
        run(tmp_path, learning_rate=0.01, **options)


def test_twenty_steps_made_forty_end_as_forty_that_were_planned_even_if_stopped(twenty, forty, tmp_path):
    shutil.copytree(twenty, tmp_path, dirs_exist_ok=True)
    with Interrupting(2), pytest.raises(SystemExit):
        run(tmp_path, steps=40)
    run(tmp_path, steps=40)
    assert (tmp_path / "model.safetensors").read_bytes() == (forty / "model.safetensors").read_bytes()
    assert outcome(tmp_path) == outcome(forty)


@pytest.mark.parametrize("schedule", ["linear", "wsd"])
def test_a_longer_run_that_cannot_go_back_warms_up_again(schedule, tmp_path):
    run(tmp_path, steps=10, warmup_steps=4, schedule=schedule)
    for checkpoint in sorted(tmp_path.glob("checkpoints/*"))[:-1]:
        shutil.rmtree(checkpoint)
    with Interrupting(2), pytest.raises(SystemExit):
        run(tmp_path, steps=30)
    run(tmp_path, steps=30)
    found = rates(tmp_path)
    assert len(found) == 30 and max(found[10:]) > 1.5 * found[9] and found[-1] < 0.002
    assert max(after - before for before, after in pairwise(found)) < 0.00201


def test_a_branch_ends_as_a_planned_run_and_leaves_the_first_untouched(twenty, forty, tmp_path):
    first = shutil.copytree(twenty, tmp_path / "first")
    before, options = files(first), {"steps": 40, "branch_from": first / "checkpoints/step-00000015"}
    with Interrupting(2), pytest.raises(SystemExit):
        run(tmp_path / "branch", **options)
    assert files(first) == before
    with pytest.raises(ml.StateError, match="branch_from was step 15"):
        run(tmp_path / "branch", steps=40, branch_from=first / "checkpoints/step-00000020")
    shutil.rmtree(first)
    run(tmp_path / "branch", **options)
    weights, metrics = outcome(forty)
    assert outcome(tmp_path / "branch") == (weights, metrics[15:])
    assert "step 15 of run" in (tmp_path / "branch/README.md").read_text()


def test_a_branch_has_its_own_rate_masks_and_ending(twenty, tmp_path):
    start = twenty / "checkpoints/step-00000015"
    run(tmp_path / "short", steps=18, branch_from=start, objective=ml.MLM())
    assert rates(tmp_path / "short") == pytest.approx([0.0075, 0.005, 0.0025])
    run(tmp_path / "higher", start, steps=20, branch_from=start, learning_rate=0.04, decay_share=0)
    assert rates(tmp_path / "higher") == pytest.approx([0.02, 0.03, 0.04, 0.04, 0.04])
    assert (
        load_file(tmp_path / "higher/checkpoints/step-00000020/optimizer.safetensors")["cls.predictions.bias/step"]
        == 20
    )


@pytest.mark.parametrize(
    ("change", "said"),
    [
        ({"steps": 5}, "counts from the start of the first run"),
        ({"optimizer": "adamw"}, "optimizer was muon.*give the checkpoint as the model"),
        ({"data": toy.sample(seed=1)}, "other data"),
        ({"model": modernbert()}, "model_type was 'bert'"),
        ({"held_out_tokens": 400}, "held_out_tokens was 0"),
    ],
)
def test_a_branch_that_does_not_suit_its_checkpoint_is_refused(twenty, change, said, tmp_path):
    with pytest.raises(ml.Error, match=said):
        run(tmp_path / "branch", **{"steps": 30, "branch_from": twenty / "checkpoints/step-00000015", **change})
    assert not (tmp_path / "branch").exists()


def test_a_branch_needs_a_checkpoint_and_a_folder_of_its_own(twenty, tmp_path):
    with pytest.raises(ml.OptionError, match=r"no checkpoint.*step-00000015"):
        run(tmp_path / "branch", steps=30, branch_from=twenty)
    with pytest.raises(ml.OptionError, match="a folder of its own"):
        run(twenty, steps=30, branch_from=twenty / "checkpoints/step-00000015")


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"optimizer": "moun"}, "muon"),
        ({"betas": 0.9}, "two numbers"),
        ({"learning_rate": [0.1, 0.2]}, "2 rates for 1 stage"),
        ({"learning_rate": "fast"}, "must be a number"),
        ({"schedule": "linear", "decay_share": 0.2}, "no effect"),
        ({"step_tokens": 32}, "can't be met"),
    ],
)
def test_a_mistake_in_the_method_is_named(options, said, tmp_path):
    with pytest.raises(ml.OptionError, match=said):
        run(tmp_path / "run", **options)


def notices(caplog):
    return [
        record.getMessage()
        for record in caplog.records
        if (record.name, record.levelno) == ("maskloom", logging.WARNING)
    ]


def test_a_run_that_diverges_says_so_once_and_goes_on_and_a_sound_one_says_nothing(caplog, tmp_path):
    run(tmp_path / "sound", steps=20)
    assert not notices(caplog)
    assert run(tmp_path / "wild", steps=20, learning_rate=3.0, optimizer="adamw").steps == 20
    (said,) = notices(caplog)
    assert "diverging" in said and "--learning-rate" in said


@pytest.mark.parametrize("has_pattern", [True, False])
def test_a_run_that_learns_only_frequencies_says_so(has_pattern, caplog, monkeypatch, tmp_path):
    monkeypatch.setattr(watch, "PATIENCE", (25, 25))
    data = toy.corpus([[list(range(5, 35))]] * 50) if has_pattern else toy.sample()
    model = transformers.GPT2Config(vocab_size=256, n_positions=32, n_embd=16, n_layer=1, n_head=1)
    run(tmp_path, model, data=data, steps=30, learning_rate=0.03)
    assert ["plateau" in said for said in notices(caplog)] == ([] if has_pattern else [True])


def test_denormal_numbers_are_flushed_only_while_a_run_lasts(tmp_path):
    def is_flushed():
        return bool(torch.tensor(1e-30) * 1e-10 == 0)

    seen = []
    with register_optimizer_step_pre_hook(lambda *_: seen.append(is_flushed())):
        run(tmp_path, steps=1)
    assert seen == [True] and not is_flushed()


def test_a_stopped_longer_run_never_replaces_the_finished_model_with_a_half_trained_one(twenty, forty, tmp_path):
    shutil.copytree(twenty, tmp_path, dirs_exist_ok=True)
    with Interrupting(8), pytest.raises(SystemExit):
        run(tmp_path, steps=40)
    with pytest.raises(ml.StateError, match=r"at step 23 .* still that of step 20"):
        run(tmp_path, steps=20)
    assert outcome(tmp_path)[0] == outcome(twenty)[0]
    run(tmp_path, steps=40)
    assert outcome(tmp_path) == outcome(forty)
