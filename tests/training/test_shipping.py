"""Real models train a few steps, and then work as their users would use them."""

import pytest
import torch
import transformers as hf

import maskloom as ml
from tests.support import PROSE

pytestmark = pytest.mark.interop
SENTENCE = "Paris is the capital of France."
TEXTS = [text[:600] for text in PROSE]  # whole documents are held out, and long ones take minutes to score


def trained(name, tmp_path):
    run = tmp_path / "run"
    ml.train(name, TEXTS, run, steps=3, seq_len=64, batch_size=2, held_out_tokens=256, progress=False)
    before, after = (hf.AutoTokenizer.from_pretrained(source) for source in (name, run))
    assert (type(after), after.model_max_length) == (type(before), before.model_max_length)
    assert after(SENTENCE, "And Rome?") == before(SENTENCE, "And Rome?")
    before, after = (hf.AutoModel.from_pretrained(source).get_input_embeddings().weight for source in (name, run))
    assert not after.equal(before)
    return str(run)


@pytest.mark.parametrize("name", ["distilbert/distilbert-base-uncased", "google-bert/bert-base-cased"])
def test_a_masked_model_fills_masks_and_makes_a_classifier(tmp_path, name):
    run = trained(name, tmp_path)
    best = hf.pipeline("fill-mask", run)("Paris is the [MASK] of France.")[0]
    assert best["token_str"] == "capital"
    (before, new_before), (after, new_after) = (
        hf.AutoModelForSequenceClassification.from_pretrained(source, output_loading_info=True)
        for source in (name, run)
    )
    assert new_after["missing_keys"] == new_before["missing_keys"]
    if name.endswith("bert-base-cased"):
        assert after.bert.pooler.dense.weight.equal(before.bert.pooler.dense.weight)
    batch = hf.AutoTokenizer.from_pretrained(run)([SENTENCE, "No."], padding=True, return_tensors="pt")
    assert after(**batch, labels=torch.tensor([0, 1])).loss.isfinite()


def test_an_embedding_model_still_embeds(tmp_path):
    from sentence_transformers import SentenceTransformer

    name = "sentence-transformers/all-MiniLM-L6-v2"
    with pytest.warns(ml.DataWarning, match="has no weights for this head"):
        run = trained(name, tmp_path)
    before, after = SentenceTransformer(name), SentenceTransformer(run)
    assert [type(module) for module in after] == [type(module) for module in before]
    assert after.max_seq_length == before.max_seq_length
    old, new = before.encode(SENTENCE), after.encode(SENTENCE)
    assert new @ new == pytest.approx(1, abs=1e-4)
    assert old @ new > 0.9 and (old != new).any()
    assert not list((tmp_path / "run").rglob("*.onnx"))


def test_a_causal_model_still_generates(tmp_path):
    generate = hf.pipeline("text-generation", trained("distilbert/distilgpt2", tmp_path))
    text = generate("The President of the United", max_new_tokens=2, do_sample=False)[0]["generated_text"]
    assert text.startswith("The President of the United States")
