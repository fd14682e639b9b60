"""`ml.hf.loss` against each model's own loss."""

import pytest
import torch
import transformers as hf

import maskloom as ml
from maskloom.models.configs import packing_verdict
from tests import toy
from tests.layouts.test_models import packed, small_model
from tests.training import runs

FAMILIES = [
    "bert",
    "roberta",
    "xlm-roberta",
    "camembert",
    "distilbert",
    "albert",
    "electra",
    "deberta",
    "deberta-v2",
    "modernbert",
]


def masked_model(name, **options):
    return small_model(name, "eager" if "deberta" in name else "sdpa", hf.AutoModelForMaskedLM, **options)


def with_gradients(model, loss):
    model.zero_grad()
    loss.backward()
    return loss.item(), torch.cat(
        [weights.grad.flatten() for weights in model.parameters() if weights.grad is not None]
    )


def assert_same(model, batch, own=None, tolerance=1e-4):
    ours = with_gradients(model, ml.hf.loss(model, batch))
    theirs = with_gradients(model, own(model, batch) if own else model(**batch).loss)
    assert ours[0] == pytest.approx(theirs[0], abs=tolerance)
    assert theirs[1].abs().max() > 0.01
    torch.testing.assert_close(ours[1], theirs[1], atol=tolerance, rtol=0)


def plain_batch(model, **options):
    layout = ml.layouts.HuggingFace(model.config)
    return ml.Loader(toy.sample(), 64, 4, layout=layout, framework="torch", **options).batch_at(0)


def scored_places(model, batch):
    """How many places `ml.hf.loss` makes logits for."""
    shapes = []
    with model.get_output_embeddings().register_forward_hook(lambda *call: shapes.append(call[-1].shape)):
        ml.hf.loss(model, batch)
    return shapes[0][:-1].numel()


@pytest.mark.parametrize("name", FAMILIES)
def test_the_loss_and_gradients_are_the_models_own_from_the_targets_logits_alone(name):
    model = masked_model(name)
    batches = [plain_batch(model)]
    if packing_verdict(model.config, 64).status == "proven":
        batches.append(packed(model)[0])
    else:
        assert "deberta" in name
    for batch in batches:
        assert_same(model, batch)
        assert scored_places(model, batch) == (batch["labels"] != -100).sum()


@pytest.mark.parametrize("name", ["bert", "albert"])
def test_a_pair_head_adds_its_loss_packed_or_not(name):
    model = small_model(name, head=hf.AutoModelForPreTraining)
    assert_same(model, plain_batch(model, rows=ml.Pairs()))
    assert_same(model, packed(model, ml.Pairs(pack=True))[0], ml.layouts.packed_pretraining_loss)


@pytest.mark.parametrize("name", ["gpt2", "mpnet"])
def test_any_other_model_is_called(name):
    model = small_model("gpt2") if name == "gpt2" else small_model(name, "eager", hf.AutoModelForMaskedLM)
    batch = plain_batch(model, objective=ml.Causal() if name == "gpt2" else None)
    assert_same(model, batch)
    assert scored_places(model, batch) == 4 * 64


def test_a_subclass_keeps_its_own_loss():
    class Doubled(hf.BertForMaskedLM):
        def forward(self, **batch):
            return {"loss": 2 * super().forward(**batch).loss}

    model = runs.make_model(kind=Doubled).eval()
    assert_same(model, runs.make_loader(4).batch_at(0), lambda model, batch: model(**batch)["loss"])


@pytest.mark.parametrize("name", ["bert", "gpt2"])
def test_no_targets_give_a_loss_and_gradients_of_zero(name):
    model = small_model(name)
    batch = plain_batch(model, objective=ml.Causal() if name == "gpt2" else None)
    batch["labels"].fill_(-100)
    loss, gradients = with_gradients(model, ml.hf.loss(model, batch))
    assert (loss, gradients.abs().max()) == (0, 0)
    assert (batch["labels"] == -100).all()


def test_it_works_under_gradient_checkpointing_and_autocast():
    model = masked_model("modernbert").train()
    model.gradient_checkpointing_enable()
    assert_same(model, batch := packed(model)[0])
    with torch.autocast("cpu", torch.bfloat16):
        ours, own = ml.hf.loss(model, batch), model(**batch).loss
    assert (ours.dtype, ours.item()) == (torch.float32, pytest.approx(own.item(), abs=0.05))


def test_it_works_under_peft():
    import peft

    adapters = peft.LoraConfig(target_modules=["query", "value"], init_lora_weights=False)
    model = peft.get_peft_model(masked_model("bert"), adapters).eval()
    assert_same(model, batch := plain_batch(model))
    assert scored_places(model, batch) == (batch["labels"] != -100).sum()


def test_the_model_is_as_it_was_after_a_failure():
    model = masked_model("bert")
    batch = plain_batch(model)
    with pytest.raises(IndexError):
        ml.hf.loss(model, {**batch, "input_ids": batch["input_ids"] + 1000})
    assert model(**batch).logits.shape == (4, 64, 256)
    with pytest.raises(ml.OptionError, match='framework="torch"'):
        ml.hf.loss(model, ml.Loader(toy.sample(), 64, 4).batch_at(0))


def test_trainer_scores_targets_alone_and_takes_the_same_step(tmp_path):
    hooked, plain, places = runs.make_model(), runs.make_model(), []
    plain._forward_pre_hooks.clear()
    for model in (hooked, plain):
        model.get_output_embeddings().register_forward_hook(lambda *call: places.append(call[-1].shape[:-1].numel()))
    steps = [runs.one_sgd_step(tmp_path, runs.make_loader(4), model) for model in (hooked, plain)]
    assert steps[0] == pytest.approx(steps[1], abs=1e-5)
    assert places[:2] == [4 * 24] * 2
    assert max(places[2:]) < 24
