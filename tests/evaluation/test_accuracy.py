import json
import math
import statistics
from itertools import islice

import numpy as np
import pytest
import torch
import transformers

import maskloom as ml
from maskloom.evaluation import LastTokenLoader, evaluate
from tests.evaluation.tiny import KINDS, TEXTS, decoder_as_encoder, naive, tiny, tokenizer
from tests.support import BERT, GPT2, real_data


def assert_same(result, expected):
    assert [passage.passage for passage in result.passages] == list(range(len(expected)))
    assert [(passage.target, passage.predicted) for passage in result.passages] == [row[:2] for row in expected]
    scores = [row[2] for row in expected]
    assert [passage.log_probability for passage in result.passages] == pytest.approx(scores, rel=1e-3, abs=1e-3)
    assert result.correct == sum(target == predicted for target, predicted, _ in expected)
    assert math.log(result.perplexity) == pytest.approx(-statistics.mean(scores), rel=1e-3)


def assert_matches_the_naive_loop(model, name, texts, target, pad_to):
    expected = naive(model, name, texts, target)
    for batch_size in (1, 7):
        for width in (None, pad_to):
            result = evaluate(model, LastTokenLoader(texts, tokenizer(name), batch_size, target=target, pad_to=width))
            assert_same(result, expected)
    return result


@pytest.mark.parametrize("target", ["token", "word"])
@pytest.mark.parametrize("kind", [kind for kind in KINDS if kind != "mobilebert"])
def test_results_match_the_naive_loop_at_any_batch_size_padded_or_not(kind, target):
    assert_matches_the_naive_loop(*tiny(kind), TEXTS, target, 96)


def test_a_model_that_goes_around_its_head_is_scored_from_all_its_logits():
    model, name = tiny("mobilebert")
    loader = LastTokenLoader(TEXTS, tokenizer(name), 7, target="word")
    assert_same(evaluate(model, loader), naive(model, name, TEXTS, "word"))


def test_a_masked_model_of_the_users_own_kind_is_not_taken_for_a_causal_one():
    model, name = tiny("bert")
    model.config.model_type = "homemade"
    assert_same(evaluate(model, LastTokenLoader(TEXTS, tokenizer(name), 7)), naive(model, name, TEXTS, "token"))


def test_a_decoder_that_was_made_an_encoder_is_scored_from_the_place_before_each_mask():
    model, name = decoder_as_encoder(), BERT
    expected = naive(model, name, TEXTS, "word", early=1)
    assert_same(evaluate(model, LastTokenLoader(TEXTS, tokenizer(name), 7, target="word")), expected)
    with pytest.raises(ml.OptionError, match="masked=True"):
        evaluate(model, LastTokenLoader(TEXTS, tokenizer(name), masked=False))


@pytest.fixture(scope="module")
def trained():
    return transformers.AutoModelForCausalLM.from_pretrained("distilbert/distilgpt2", dtype=torch.float32)


@pytest.mark.parametrize("target", ["token", "word"])
def test_a_trained_model_matches_the_naive_loop(trained, target):
    texts = ["He flew to New York", "the United States of America", "one two three four", "I met Bartholomew"]
    texts += ["Thank you very much", "She ate a purple xylophone", "Los Angeles", "as a matter of soup"]
    assert 0 < assert_matches_the_naive_loop(trained, GPT2, texts, target, 9).correct < len(texts)


def test_a_slice_of_lambada_matches_the_naive_loop(trained):
    path = real_data("lambada/lambada_test.jsonl")
    with path.open(encoding="utf-8") as file:
        texts = [json.loads(line)["text"] for line in islice(file, 8)]
    loader = LastTokenLoader(path, tokenizer(GPT2), 7, target="word", limit=8)
    assert_same(evaluate(trained, loader), naive(trained, GPT2, texts, "word"))


def test_tuples_serve_an_existing_script():
    model, name = tiny("gpt2")
    found = []
    for ids, labels, indices in LastTokenLoader(TEXTS[:5], tokenizer(name), 3, pad_to=64).as_tuples():
        guesses = model(ids).logits[torch.arange(len(ids)), indices].argmax(-1)
        found += [((label,), (guess,)) for label, guess in zip(labels.tolist(), guesses.tolist(), strict=True)]
    assert found == [row[:2] for row in naive(model, name, TEXTS[:5], "token")]


def always(id):
    def model(batch):
        logits = np.zeros((*batch["input_ids"].shape, 50257), np.float32)
        logits[..., id] = 9
        return logits

    return model


def test_a_word_whose_first_piece_is_wrong_is_right_by_token_and_wrong_by_word():
    text = "She met Harlin"
    *_, first, second = tokenizer(GPT2).encode(text).tolist()
    token, word = (
        evaluate(always(second), LastTokenLoader([text], tokenizer(GPT2), target=target, framework="numpy"))
        for target in ("token", "word")
    )
    assert (token.accuracy, word.accuracy, word.passages[0].target) == (1, 0, (first, second))
    assert math.isnan(token.standard_error) and "100.00% (1 of 1)" in str(token)


def test_the_summary_counts_neither_filler_nor_passages_left_out():
    with pytest.warns(ml.DataWarning):
        loader = LastTokenLoader([[1, 7], [7], [1, 2, 3, 7], [1, 8]], tokenizer(GPT2), 2, pad_to=2, framework="numpy")
    steps = []
    result = evaluate(always(7), loader, progress=steps.append)
    assert (result.correct, result.count, result.skipped, result.truncated, steps) == (2, 3, 1, 1, [2, 1])
    assert [passage.passage for passage in result.passages] == [0, 2, 3]
    assert result.standard_error == pytest.approx(statistics.stdev([1, 1, 0]) / 3**0.5)
    assert result.perplexity == pytest.approx((50256 + math.exp(9)) / math.exp(6))


@pytest.mark.parametrize(("name", "masked"), [(GPT2, False), (BERT, True)])
def test_the_last_token_is_nowhere_in_what_the_model_sees(name, masked):
    loader = LastTokenLoader([[2000, 2001, 2002], [2000, 2003]], tokenizer(name), 2)
    [batch] = loader
    assert loader.masked == masked and not torch.isin(batch["labels"], batch["input_ids"]).any()


def test_only_scored_logits_are_computed_and_the_model_is_left_as_it_was():
    model, name = tiny("gpt2")
    expected, shapes = naive(model, name, TEXTS, "token"), []
    model.train().transformer.ln_f.eval()
    model.lm_head.register_forward_hook(lambda module, inputs, output: shapes.append(output.shape[:2].numel()))
    assert_same(evaluate(model, LastTokenLoader(TEXTS, tokenizer(name), 7)), expected)
    assert shapes == [7, 7, 2]
    assert model.training and model.transformer.drop.training and not model.transformer.ln_f.training
    assert model(torch.ones(2, 5, dtype=torch.long)).logits.shape[:2] == (2, 5)


class IdsOnly(torch.nn.Module):
    def __init__(self, inner):
        super().__init__()
        self.inner = inner

    def forward(self, tokens):
        return self.inner(tokens, use_cache=False).logits


@pytest.mark.filterwarnings("ignore")
def test_plain_modules_traces_and_functions_of_any_framework_are_scored_alike():
    import jax.numpy as jnp

    model, name = tiny("gpt2")
    plain, texts = IdsOnly(model), TEXTS[-3:]
    expected = naive(model, name, texts, "token")
    for each in [
        plain,
        torch.jit.trace(plain, torch.ones(2, 16, dtype=torch.long), check_trace=False),
        torch.nn.DataParallel(model),
        lambda batch: model(batch.pop("input_ids")),
        lambda batch: model(batch["input_ids"], return_dict=False),
        lambda batch: plain(batch["input_ids"])[[0, 1], batch["label_indices"]],
        lambda batch: jnp.asarray(plain(batch["input_ids"]).numpy()),
    ]:
        assert_same(evaluate(each, LastTokenLoader(texts, tokenizer(name), 2, pad_to=64)), expected)


def test_a_bfloat16_model_is_scored_on_numpy_batches():
    model, name = tiny("llama")
    model = model.to(torch.bfloat16)
    result = evaluate(model, LastTokenLoader(TEXTS, tokenizer(name), framework="numpy"))
    expected = [score for *_, score in naive(model, name, TEXTS, "token")]
    assert [passage.log_probability for passage in result.passages] == pytest.approx(expected, abs=0.3)


@pytest.mark.parametrize(
    ("make", "options", "message"),
    [
        (lambda: tiny("bert")[0], {}, "masked=True"),
        (lambda: tiny("gpt2")[0], {"tokenizer": BERT}, "masked=False"),
        (lambda: tiny("gpt2")[0], {"pad_to": 129}, "takes 128 tokens"),
        (lambda: tiny("roberta")[0], {"tokenizer": BERT, "pad_to": 129}, "takes 128 tokens"),
        (lambda: tiny("gpt2")[0], {"pad_to": 8, "pad_id": 60_000}, "has id 60000"),
        (lambda: tiny("gpt2")[0].transformer, {}, "no logits"),
        (lambda: IdsOnly(tiny("bert")[0]), {"tokenizer": BERT, "pad_to": 8}, "attend to padding"),
        (lambda: "gpt2", {}, "can't be called"),
        (lambda: lambda batch: torch.zeros(1, 9, 4000), {}, r"shape \[1, 9, 4000\]"),
        (lambda: lambda batch: torch.zeros(1, 2, 10), {}, "scores 10 tokens"),
        (lambda: lambda batch: torch.full((1, 2, 4000), torch.nan), {}, "passage 0 are NaN"),
    ],
)
def test_a_model_that_does_not_fit_the_rows_is_refused(make, options, message):
    options = {**options, "tokenizer": tokenizer(options.get("tokenizer", GPT2))}
    with pytest.raises(ml.Error, match=message):
        evaluate(make(), LastTokenLoader([[2000, 2001, 2002]], **options))
