"""Our batches in real Hugging Face models."""

from itertools import islice, pairwise

import numpy as np
import pytest
import torch
import transformers as hf

import maskloom as ml
from tests import toy
from tests.support import BERT, real_data

SMALL = {
    "vocab_size": 256,
    "hidden_size": 32,
    "num_hidden_layers": 3,
    "num_attention_heads": 2,
    "initializer_range": 0.2,
    "pad_token_id": 0,
    "bos_token_id": 2,
    "eos_token_id": 3,
}
WIDE = {**SMALL, "intermediate_size": 64}
DECODER = {**WIDE, "num_key_value_heads": 2}
MODELS = {
    "bert": (hf.AutoModelForMaskedLM, WIDE),
    "roberta": (hf.AutoModelForMaskedLM, {**WIDE, "pad_token_id": 1}),
    "distilbert": (hf.AutoModelForMaskedLM, {**SMALL, "hidden_dim": 64}),
    "modernbert": (hf.AutoModelForMaskedLM, {**WIDE, "local_attention": 8, "cls_token_id": 2, "sep_token_id": 3}),
    "gpt2": (hf.AutoModelForCausalLM, SMALL),
    "llama": (hf.AutoModelForCausalLM, DECODER),
    "mistral": (hf.AutoModelForCausalLM, {**DECODER, "sliding_window": 6}),
    "qwen2": (
        hf.AutoModelForCausalLM,
        {**DECODER, "use_sliding_window": True, "sliding_window": 6, "max_window_layers": 1},
    ),
}


def small_model(name, attention="sdpa", head=None, **changes):
    kind, options = MODELS.get(name, (None, WIDE))
    options = {**options, **changes}
    torch.manual_seed(0)
    return (head or kind).from_config(hf.AutoConfig.for_model(name, **options), attn_implementation=attention).eval()


def packed(model, rows=None, **options):
    """A batch whose last row is filler, and the row, start and end of each of its sequences."""
    objective = ml.Causal() if model.can_generate() else ml.MLM()
    options = {"layout": ml.layouts.HuggingFace(model.config), "framework": "torch", "last": "pad", **options}
    loader = ml.Loader(
        toy.corpus(toy.documents(9, sentences=3, words=9)),
        64,
        5,
        rows=rows or ml.Sentences(pack=True),
        objective=objective,
        **options,
    )
    bounds = toy.rows(loader).bounds.tolist()
    spans = [(row, start, end) for row, own in enumerate(bounds) for start, end in pairwise(own) if end > start]
    assert len(bounds) < 5 < len(spans)
    assert max(end - start for _, start, end in spans) > 16
    return loader.batch_at(0), spans


@torch.no_grad()
def largest_difference(model, batch, spans):
    output = model(**batch)
    assert torch.isfinite(output.logits).all()
    assert torch.isfinite(output.loss)
    alone = [model(batch["input_ids"][None, row, start:end]).logits[0] for row, start, end in spans]
    return max(
        (output.logits[row, start:end] - own).abs().max() for (row, start, end), own in zip(spans, alone, strict=True)
    )


@pytest.mark.parametrize("attention", ["eager", "sdpa"])
@pytest.mark.parametrize("name", MODELS)
def test_packed_equals_unpacked_and_only_thanks_to_the_isolation(name, attention):
    model = small_model(name, attention)
    batch, spans = packed(model)
    assert largest_difference(model, batch, spans) < 1e-4
    assert largest_difference(model, {**batch, "attention_mask": torch.ones_like(batch["input_ids"])}, spans) > 1e-2


def test_modernbert_needs_its_second_mask_and_roberta_its_offset():
    model = small_model("modernbert")
    batch, spans = packed(model)
    assert (
        largest_difference(model, {**batch, "attention_mask": batch["attention_mask"]["full_attention"]}, spans) > 1e-2
    )
    model = small_model("roberta")
    batch, spans = packed(model)
    assert largest_difference(model, {**batch, "position_ids": (batch["position_ids"] - 2).clamp(0)}, spans) > 1e-2


@torch.no_grad()
def test_a_packed_causal_loss_is_that_of_the_sequences_alone():
    model = small_model("gpt2")
    batch, spans = packed(model)
    alone = [batch["input_ids"][None, row, start:end] for row, start, end in spans]
    losses = [model(ids, labels=ids).loss for ids in alone]
    assert model(**batch).loss == pytest.approx(
        np.average(losses, weights=[ids.numel() - 1 for ids in alone]), abs=1e-4
    )


@torch.no_grad()
@pytest.mark.parametrize(("name", "label"), [("bert", "next_sentence_label"), ("albert", "sentence_order_label")])
def test_packed_pair_heads_equal_the_models_own(name, label):
    model = small_model(name, head=hf.AutoModelForPreTraining)
    batch, spans = packed(model, ml.Pairs(pack=True, short_prob=0))
    alone = [
        model(**{key: batch[key][None, row, start:end] for key in ("input_ids", "token_type_ids")})
        for row, start, end in spans
    ]
    labels = torch.cat([batch["labels"][row, start:end] for row, start, end in spans])
    cross_entropy = torch.nn.functional.cross_entropy
    expected = cross_entropy(torch.cat([output[0][0] for output in alone]), labels)
    expected += cross_entropy(torch.cat([output[1] for output in alone]), batch[label][batch[label] != -100])
    assert ml.layouts.packed_pretraining_loss(model, batch).item() == pytest.approx(expected.item(), abs=1e-4)
    layout = ml.layouts.HuggingFace(model.config)
    unpacked = ml.Loader(toy.sample(), 32, 2, rows=ml.Pairs(), layout=layout, framework="torch").batch_at(0)
    assert torch.isfinite(model(**unpacked).loss)


@pytest.mark.parametrize("dtype", [torch.bfloat16, "float16", np.float32])
def test_masks_have_the_dtype_asked_for_in_torch_and_numpy(dtype):
    model = small_model("bert")
    layout = ml.layouts.HuggingFace(model.config, dtype=dtype)
    tensor, array = (packed(model, layout=layout, framework=name)[0]["attention_mask"] for name in ("torch", "numpy"))
    assert str(tensor.dtype) == f"torch.{array.dtype}"
    assert str(array.dtype) in str(dtype)
    assert np.array_equal(tensor.float().numpy(), array.astype(np.float32))
    assert np.array_equal(array[-1, 0] == 0, np.eye(64))


def test_masks_are_made_on_the_device_and_not_at_all_under_flash_attention():
    model = small_model("roberta")
    assert packed(model, device="meta")[0]["attention_mask"].device.type == "meta"
    dense, _ = packed(model)
    model.config._attn_implementation_internal = "flash_attention_2"
    batch, spans = packed(model)
    assert "attention_mask" not in batch
    assert {64 * row + end for row, _, end in spans} <= set(batch["cu_seq_lens_q"].tolist())
    assert all(torch.equal(batch[name], dense[name].reshape(1, -1)) for name in ("input_ids", "labels", "position_ids"))


def test_a_model_that_cannot_keep_sequences_apart_is_refused():
    with pytest.raises(ml.Error, match="deberta-v2"):
        ml.Loader(toy.sample(), rows=ml.Sentences(pack=True), layout=ml.layouts.HuggingFace(hf.DebertaV2Config()))


@torch.no_grad()
def accuracies(loader, steps):
    """Pretrained BERT's share of right targets, and of right pair labels."""
    model, targets, pairs = hf.BertForPreTraining.from_pretrained(BERT).eval(), [], []
    for batch in islice(loader, steps):
        output, scored = model(**batch), batch["labels"] != -100
        targets.append(output.prediction_logits[scored].argmax(-1) == batch["labels"][scored])
        pairs.append(output.seq_relationship_logits.argmax(-1) == batch.get("next_sentence_label", -1))
    found = [torch.cat(right).float().mean().item() for right in (targets, pairs)]
    print(f"{len(torch.cat(targets))} targets: {found[0]:.1%}; {len(torch.cat(pairs))} pairs: {found[1]:.1%}")
    return found


@pytest.mark.interop
def test_pretrained_bert_predicts_our_targets_on_wikipedia(tmp_path):
    corpus = ml.build(real_data("text/wikipedia.jsonl.gz"), tmp_path / "c", tokenizer=BERT)
    assert 0.55 < accuracies(ml.Loader(corpus, 128, 16, framework="torch"), 8)[0] < 0.75


@pytest.mark.interop
def test_pretrained_bert_does_on_our_pairs_as_on_googles(tmp_path):
    text = real_data("text/sentence-per-line.txt")
    corpus = ml.build(text, tmp_path / "c", tokenizer=BERT, split="line", document_per="paragraph")
    targets, pairs = accuracies(ml.Loader(corpus, 128, 16, rows=ml.Pairs(), framework="torch"), 32)
    assert targets == pytest.approx(0.632, abs=0.04)
    assert pairs >= 0.95
