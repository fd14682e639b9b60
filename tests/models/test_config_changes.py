"""The keys of a recipe's `model`."""

import json

import pytest
import transformers

import maskloom as ml
from maskloom.models.config_changes import changed
from tests import toy
from tests.training.runs import SIZES
from tests.training.small_run import train

MODERNBERT = {"type": "modernbert", **SIZES, "num_hidden_layers": 2, "max_position_embeddings": 64}
SHORT = {"steps": 2, "held_out_tokens": 0, "grad_accum_steps": 1}


@pytest.fixture(scope="module")
def pretrained(tmp_path_factory):
    folder = tmp_path_factory.mktemp("pretrained")
    train(folder / "modernbert", MODERNBERT, **SHORT)
    train(folder / "bert", **SHORT)
    return folder


def test_a_lengthened_rotary_model_takes_long_rows_in_a_pipeline(pretrained, tmp_path):
    keys = {"name": pretrained / "modernbert", "max_position_embeddings": 256, "global_rope_theta": 640_000}
    with pytest.raises(ml.OptionError, match="64"):
        train(tmp_path / "short", pretrained / "modernbert", seq_len=128, **SHORT)
    result = train(tmp_path / "run", keys, seq_len=128, **SHORT)
    rotary = result.model.model.rotary_emb
    assert rotary.full_attention_inv_freq[1] == pytest.approx(640_000**-0.25)
    assert rotary.sliding_attention_inv_freq[1] == pytest.approx(10_000**-0.25)
    features = transformers.pipeline("feature-extraction", str(tmp_path / "run"))
    assert len(features("w5 " * 300, truncation=True)[0]) == 256
    assert transformers.pipeline("fill-mask", str(tmp_path / "run"))("w5 " * 253 + "[MASK]")[0]["token_str"]
    with pytest.raises(ml.StateError, match="rope_theta was 640000"):
        train(tmp_path / "run", {**keys, "global_rope_theta": 500}, seq_len=128, **SHORT)


@pytest.mark.parametrize(
    ("name", "keys", "message"),
    [
        ("modernbert", {"hiden_size": 16}, "no effect.*Did you mean 'hidden_size'"),
        ("modernbert", {"hidden_dropout_prob": 0.2}, "no effect"),
        ("modernbert", {"dtype": "bfloat16"}, "no effect"),
        ("modernbert", {"rope_parameters": {"rope_theta": 500}}, "no effect.*full_attention"),
        ("modernbert", {"rope_parameters": {"full_attention": {"factor": 2.0}}}, "no effect"),
        ("modernbert", {"rope_theta": "high"}, "must be a number"),
        ("modernbert", {"hidden_size": "wide"}, "make no modernbert config"),
        ("modernbert", {"type": "bert"}, "either"),
        ("bert", {"rope_theta": 500}, "no effect"),
        ("bert", {"position_embedding_type": "rotary"}, "no effect"),
    ],
)
def test_a_key_that_would_do_nothing_is_refused(name, keys, message, pretrained, tmp_path):
    with pytest.raises(ml.OptionError, match=message):
        train(tmp_path / "run", {"name": pretrained / name, **keys})
    assert not (tmp_path / "run").exists()


@pytest.mark.parametrize(
    ("name", "key", "value"),
    [
        ("modernbert", "num_hidden_layers", 1),
        ("modernbert", "num_attention_heads", 2),
        ("bert", "max_position_embeddings", 48),
    ],
)
def test_a_shape_that_the_weights_do_not_fit_needs_from_scratch(name, key, value, pretrained, tmp_path):
    model = {"name": pretrained / name, "initializer_range": 0.01, key: value}
    with pytest.raises(ml.OptionError, match=rf"don't fit model.{key}={value}.*--from-scratch"):
        train(tmp_path, model)
    train(tmp_path, model, from_scratch=True, **SHORT)
    assert json.loads((tmp_path / "config.json").read_text())[key] == value


def test_a_size_that_the_tokenizer_would_overrule_is_refused_and_a_rounded_one_is_kept(tmp_path):
    with pytest.raises(ml.OptionError, match="follows from the tokenizer, and is 256"):
        train(tmp_path, {**MODERNBERT, "vocab_size": 5000})
    assert train(tmp_path, {**MODERNBERT, "vocab_size": 320}, **SHORT).model.config.vocab_size == 320
    assert toy.tokenizer().vocab_size == 256


def test_what_followed_from_a_key_follows_its_new_value_and_the_rest_stays():
    layers = changed(transformers.ModernBertConfig(), {"num_hidden_layers": 3, "global_attn_every_n_layers": 2})
    assert layers.layer_types == ["full_attention", "sliding_attention", "full_attention"]
    llama = transformers.LlamaConfig(num_key_value_heads=4, rope_parameters={"rope_theta": 500.0})
    llama = changed(llama, {"hidden_size": 64, "rope_scaling": {"rope_type": "linear", "factor": 2.0}})
    assert (llama.head_dim, llama.num_key_value_heads) == (2, 4)
    assert llama.rope_parameters == {"rope_theta": 500.0, "rope_type": "linear", "factor": 2.0}
    assert changed(transformers.GPT2Config(), {"hidden_size": 24}).n_embd == 24


@pytest.mark.parametrize("kind", ["mistral", "qwen3", "gemma2"])
def test_fewer_heads_than_a_type_usually_shares_make_a_model_that_runs(kind, tmp_path):
    keys = {"type": kind, **SIZES, "num_attention_heads": 2, "head_dim": 4}
    assert train(tmp_path / "run", keys, seq_len=16, **SHORT).model.config.num_key_value_heads == 2
    with pytest.raises(ml.OptionError, match="must divide"):
        changed(transformers.AutoConfig.for_model(kind), {"num_attention_heads": 2, "num_key_value_heads": 4})


@pytest.mark.parametrize("key", ["rope_type", "type"])
def test_yarn_gets_the_length_that_the_model_was_trained_at(key):
    keys = {"max_position_embeddings": 256, "rope_scaling": {key: "yarn", "factor": 4.0}}
    rotary = changed(transformers.ModernBertConfig(max_position_embeddings=64), keys).rope_parameters
    assert rotary["full_attention"]["original_max_position_embeddings"] == 64
