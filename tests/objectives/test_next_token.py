"""`MLM(next_token=True)`."""

from itertools import pairwise

import numpy as np
import pytest
import torch
import transformers

import maskloom as ml
from maskloom.models import model_types
from tests import toy
from tests.models import proof
from tests.training import runs

UNFRAMED = ml.Chunks(frame=False, pack=True)


@pytest.mark.parametrize("options", [{}, {"unit": "word"}, {"unit": "span"}, {"word_weights": "all"}])
def test_a_first_token_is_never_a_target_and_its_word_is_not_masked_in_part(options):
    options = {**options, "word_weights": toy.sample().document_frequencies()} if "word_weights" in options else options
    objective = ml.MLM(rate=0.9, next_token=True, **options)
    rows = toy.rows(ml.Loader(toy.sample(), 24, rows=UNFRAMED, objective=objective, layout="segments", check=True))
    for tokens, labels, bounds in zip(rows.tokens, rows.labels, rows.bounds, strict=True):
        for start, end in pairwise(np.unique(bounds)):
            targets, continues = labels[start:end] != -100, tokens[start:end] >= toy.PIECES[0]
            assert not targets[0]
            if options:
                assert (targets[1:] == targets[:-1])[continues[1:]].all()
            else:
                assert targets.sum() == min(end - start - 1, max(1, round(0.9 * (end - start - 1))))
    assert (rows.labels != -100).sum() > 0.6 * rows.lengths.sum()


def small(kind, attention):
    model = proof.small_model(kind, True, "sdpa" if attention == "maskloom" else attention)
    assert attention != "maskloom" or ml.hf.use_packed_attention(model)
    return model


def make(data, model, batch_size, pack):
    options = {"layout": ml.layouts.HuggingFace(model.config), "framework": "torch", "last": "pad"}
    rows = ml.Chunks(frame=False, pack=pack)
    return ml.Loader(data, 24, batch_size, rows=rows, objective=ml.MLM(rate=0.4, next_token=True), **options)


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize("attention", ["eager", "sdpa", "maskloom"])
@pytest.mark.parametrize("kind", ["llama", "gpt2"])
@torch.no_grad()
def test_each_sequence_gets_the_logits_and_loss_that_it_gets_alone_with_attention_both_ways(kind, attention, pack):
    model, reference = small(kind, attention), small(kind, "eager")
    loader = make(toy.corpus(toy.documents(12, sentences=1, words=7)), model, 13, pack)
    batch, rows = loader.batch_at(0), toy.rows(loader)
    logits, losses = model(**batch).logits.reshape(13, 24, -1), []

    def alone(ids):
        return reference(ids[None], attention_mask=torch.zeros(1, 1, len(ids), len(ids))).logits[0]

    for row, bounds in enumerate(rows.bounds):
        for start, end in pairwise(np.unique(bounds)):
            ids, labels = (torch.tensor(array[row, start:end]).long() for array in (rows.inputs, rows.labels))
            assert torch.allclose(logits[row, start:end], alone(ids), atol=1e-4)
            if len(ids) > 1:
                assert not torch.allclose(logits[row, start], alone(torch.cat([ids[:-1], ids[-1:] + 1]))[0], atol=1e-4)
            own = torch.nn.functional.cross_entropy(alone(ids)[:-1], labels[1:], reduction="none")
            losses += own[labels[1:] != -100].tolist()
    assert len(losses) == (rows.labels != -100).sum()
    assert ml.hf.loss(model, batch).item() == pytest.approx(np.mean(losses), rel=1e-5)


def test_a_model_that_cannot_attend_both_ways_and_an_encoder_are_refused(tmp_path):
    def loader(config):
        layout = ml.layouts.HuggingFace(config)
        return ml.Loader(toy.sample(), 24, 4, objective=ml.MLM(next_token=True), layout=layout)

    with pytest.raises(ml.OptionError, match=r"HuggingFace\(model.config\)"):
        loader(None)
    for kind in ("mamba", min(model_types.ONE_WAY)):
        with pytest.raises(ml.OptionError, match="can't be made to attend both ways"):
            loader(transformers.AutoConfig.for_model(kind))
    with pytest.raises(ml.OptionError, match="Leave next_token out"):
        loader(transformers.BertConfig())
    model = small(min(model_types.ONE_WAY), "eager")
    model.config.model_type = "of its own"
    with pytest.raises(ml.OptionError, match="may not follow"):
        loader(model.config).batch_at(0)
    with pytest.raises(ml.OptionError, match="not see later"):
        runs.make_trainer(tmp_path, model, loader(model.config)).train()
