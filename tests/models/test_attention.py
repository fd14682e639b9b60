"""Packed attention without masks, against each model's own attention on each sequence alone."""

import json

import pytest
import torch
import transformers as hf

import maskloom as ml
from maskloom.models.configs import PACKED_ATTENTION_TYPES
from tests import toy
from tests.layouts.test_models import small_model
from tests.models.test_target_loss import with_gradients

DECODERS = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
DEVICES = ["cpu", pytest.param("cuda", marks=pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU"))]


def both_ways(name, **options):
    head = hf.AutoModelForCausalLM if name in DECODERS else hf.AutoModelForMaskedLM
    own, ours = (small_model(name, "eager", head, **options) for _ in range(2))
    assert ml.hf.use_packed_attention(ours)
    return own, ours


def batch_for(model, seq_len, device="cpu", pack=True):
    corpus = toy.corpus(toy.documents(12, sentences=seq_len // 12, words=9))
    objective = ml.Causal() if model.config.model_type in DECODERS else ml.MLM()
    options = {"layout": ml.layouts.HuggingFace(model.config), "framework": "torch", "device": device}
    return ml.Loader(corpus, seq_len, 2, rows=ml.Sentences(pack=pack), objective=objective, **options).batch_at(0)


def assert_as_with_dense_masks(own, ours, seq_len, device="cpu", pack=True):
    """tests/layouts holds dense masks to the logits that each sequence gets alone."""
    batches = [batch_for(model.to(device), seq_len, device, pack) for model in (own, ours)]
    assert ("attention_mask" in batches[1]) != pack
    expected, found = (
        with_gradients(model, model(**batch).loss) for model, batch in zip((own, ours), batches, strict=True)
    )
    assert found[0] == pytest.approx(expected[0], abs=1e-4)
    torch.testing.assert_close(found[1], expected[1], atol=1e-4, rtol=1e-3)
    assert ml.hf.loss(ours, batches[1]).item() == pytest.approx(expected[0], abs=1e-4)
    return batches[1]


@pytest.mark.parametrize("device", DEVICES)
@pytest.mark.parametrize("name", sorted(PACKED_ATTENTION_TYPES))
def test_it_gives_the_models_own_loss_and_gradients_packed_or_not(name, device):
    grouped = {"num_key_value_heads": 1} if name in DECODERS[1:] else {}
    own, ours = both_ways(name, max_position_embeddings=66, **grouped)
    assert_as_with_dense_masks(own, ours, 64, device)
    assert_as_with_dense_masks(own, ours, 64, device, pack=False)


@pytest.mark.parametrize(
    ("name", "window"),
    [
        ("modernbert", {"local_attention": 8}),
        ("modernbert", {"local_attention": 150}),
        ("mistral", {"sliding_window": 6}),
        ("mistral", {"sliding_window": 70}),
    ],
)
def test_sliding_windows_hold_in_sequences_far_longer_than_they_are(name, window):
    assert assert_as_with_dense_masks(*both_ways(name, **window), 501)["max_length_q"] > 3 * 75


@pytest.mark.parametrize("name", ["bert", "modernbert", "mistral"])
@pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a GPU")
def test_the_flash_kernels_agree_in_half_precision(name):
    own, ours = (model.cuda() for model in both_ways(name))
    with torch.autocast("cuda", torch.bfloat16):
        expected, found = (model(**batch_for(model, 256, "cuda")).loss.item() for model in (own, ours))
    assert found == pytest.approx(expected, abs=0.05)


@pytest.mark.parametrize("name", ["gpt2", "mistral"])
def test_a_decoder_still_generates(name):
    prompt = {"input_ids": torch.tensor([[0, 0, 7, 8], [9, 10, 11, 12]]), "max_new_tokens": 8}
    texts = [model.generate(**prompt, attention_mask=prompt["input_ids"] > 0).tolist() for model in both_ways(name)]
    assert texts[0] == texts[1]


@pytest.mark.interop
def test_a_saved_config_does_not_name_it(tmp_path):
    own, ours = both_ways("modernbert")
    for name, model in (("own", own), ("ours", ours)):
        model.save_pretrained(tmp_path / name)
    assert len({json.dumps(json.loads(path.read_text())) for path in tmp_path.glob("*/config.json")}) == 1


def test_a_type_that_it_is_not_tested_with_keeps_its_own_attention():
    model = small_model("gemma", head=hf.AutoModelForCausalLM, num_key_value_heads=2)
    assert not ml.hf.use_packed_attention(model)
    assert model.config._attn_implementation == "sdpa"
