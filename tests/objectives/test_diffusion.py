import math

import numpy as np
import pytest
import torch
import transformers

import maskloom as ml
from tests import toy
from tests.training import runs


def make(batch_size, layout="segments", pack=True, **options):
    options = {"objective": ml.Diffusion(), "last": "wrap", **options}
    return ml.Loader(toy.sample(), 32, batch_size, rows=ml.Sentences(pack=pack), layout=layout, **options)


def test_each_sequence_draws_a_uniform_rate_and_masks_its_ordinary_tokens_at_that_rate():
    loader = make(6000, objective=ml.Diffusion(min_rate=0.2), check=True)
    batch = loader.batch_at(0)
    targets, weights = batch["labels"] != -100, batch["loss_weights"]
    original = np.where(targets, batch["labels"], batch["input_ids"])
    assert np.array_equal(original, toy.rows(make(6000, objective=ml.MLM()), 6000).tokens)
    may_hide = (original > toy.MASK) | (original == toy.SEP)
    assert (batch["input_ids"][targets] == toy.MASK).all() and may_hide[targets].all()
    assert weights.dtype == np.float32 and np.array_equal(weights > 0, targets)
    assert batch["loss_denominator"].shape == () and batch["loss_denominator"] == may_hide.sum()
    rates, shares = [], []
    for row, segments in enumerate(batch["segment_ids"]):
        for own in (segments == number for number in range(1, segments.max() + 1)):
            if own.sum() >= 26 and targets[row, own].any():
                (weight,) = set(weights[row, own & targets[row]])
                rates.append(1 / weight)
                shares.append(targets[row, own].sum() / (own.sum() - 1))
    assert np.quantile(rates, [0, 0.25, 0.5, 0.75, 1]) == pytest.approx([0.2, 0.4, 0.6, 0.8, 1], abs=0.02)
    assert np.polyfit(rates, shares, 1) == pytest.approx([1, 0], abs=0.02)


class Uniform(torch.nn.Module):
    def forward(self, input_ids, **_):
        return torch.zeros(*input_ids.shape, 256)


@pytest.mark.parametrize("layout", ["segments", "varlen"])
def test_uniform_logits_have_a_mean_loss_of_the_log_of_the_vocabulary(layout):
    loader = make(2000, layout, framework="torch")
    losses = [ml.hf.loss(Uniform(), loader.batch_at(2000 * step)).item() for step in range(10)]
    assert np.mean(losses) == pytest.approx(math.log(256), rel=0.01)


@pytest.mark.parametrize("unknown", [False, True])
def test_the_loss_is_the_same_however_a_step_is_cut(unknown):
    class Unknown(transformers.BertForMaskedLM):
        def forward(self, **inputs):
            return super().forward(**inputs)

    model = runs.make_model(kind=Unknown if unknown else transformers.BertForMaskedLM).eval()
    options = {"layout": ml.layouts.HuggingFace(model.config), "framework": "torch"}
    whole = make(12, **options).batch_at(0)
    logits = model(**{name: whole[name] for name in ("input_ids", "attention_mask", "position_ids")}).logits
    losses = torch.nn.functional.cross_entropy(logits.transpose(1, 2), whole["labels"], reduction="none")
    expected = ((losses * whole["loss_weights"]).sum() / whole["loss_denominator"]).item()
    assert ml.hf.loss(model, whole).item() == pytest.approx(expected)
    parts = [make(2, rank=rank, world_size=3, **options).batch_at(start) for rank in range(3) for start in (0, 6)]
    total = sum(ml.hf.loss(model, part) * part["loss_denominator"] for part in parts)
    assert (total / sum(part["loss_denominator"] for part in parts)).item() == pytest.approx(expected)


@pytest.mark.parametrize("framework", ["numpy", "torch", "jax", "paddle"])
def test_the_denominator_is_one_number_in_every_framework_and_filler_adds_nothing(framework):
    loader = make(10_000, "hf", pack=False, last="pad", framework=framework)
    (batch,) = loader
    assert ml.frameworks.to_numpy(batch["loss_denominator"]).tolist() == toy.sample().num_tokens + loader.num_rows
    assert ml.frameworks.infer_batch_size(batch) == 10_000


def test_the_trainer_weighs_a_step_and_an_evaluation_by_the_denominators(tmp_path):
    def loader(batch_size):
        return runs.make_loader(batch_size, runs.corpus(8), objective=ml.Diffusion())

    model = runs.make_model()
    (loss := ml.hf.loss(model, loader(8).batch_at(0))).backward()
    trainer = runs.make_trainer(tmp_path, runs.make_model(), None, validation=loader(3))
    assert trainer.evaluate()["eval_loss"] == pytest.approx(loss.item())
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    assert runs.one_sgd_step(tmp_path, loader(4), runs.make_model()) == pytest.approx(runs.weights(model), abs=1e-5)
    with pytest.raises(ml.OptionError, match="would ignore"):
        runs.make_trainer(tmp_path, model, loader(4), label_smoothing_factor=0.1).train()
