"""Packing is right or refused, whatever the model's type and settings."""

import copy
import pickle

import pytest
import torch
import transformers as hf

import maskloom as ml
from maskloom.models import configs, model_types
from maskloom.models.packing_trial import try_packing
from tests import toy
from tests.layouts.test_models import largest_difference, packed
from tests.models import proof

pytestmark = pytest.mark.filterwarnings("error::maskloom.DataWarning")
COMMON = ["bert", "modernbert", "llama", "gemma3", "falcon", "jamba", "deberta-v2", "nystromformer"]


@pytest.fixture(autouse=True)
def nothing_checked(monkeypatch):
    monkeypatch.setattr(configs, "_checked", set())


def loader(config, seq_len=64, pack=True, causal=True):
    recipe = {"rows": ml.Sentences(pack=pack), "objective": ml.Causal() if causal else ml.MLM()}
    return ml.Loader(toy.sample(), seq_len, 2, layout=ml.layouts.HuggingFace(config), framework="torch", **recipe)


def first_batch(config):
    return loader(config).batch_at(0)


def test_the_lists_agree_with_the_proof_for_common_types():
    for name, found in proof.results(COMMON).items():
        listed = getattr(model_types, name)
        assert set(found) == set(listed) & set(COMMON), name
        assert isinstance(found, set) or found.items() <= listed.items(), name


@pytest.mark.interop
def test_the_lists_agree_with_the_proof_for_every_type():
    """If they don't, run `python -m tests.models.proof` and read the difference."""
    found = proof.results(proof.ENCODERS | proof.DECODERS)
    assert found == {name: getattr(model_types, name) for name in found}


def test_the_proof_builds_no_large_model():
    with pytest.raises(MemoryError, match="parameters"):
        proof.small_model("llama", True, vocab_size=10**10)


@pytest.mark.parametrize(
    ("kind", "changes"),
    [
        ("gemma3", {}),
        ("llama4_text", {"attention_chunk_size": 5}),
        ("llama", {"sliding_window": 3}),
        ("moshi", {}),
    ],
)
def test_nested_windows_chunks_and_windows_that_a_model_ignores_are_right(kind, changes):
    model = proof.small_model(kind, True, **changes)
    assert largest_difference(model, *packed(model)) < 1e-4


@pytest.mark.parametrize(("kind", "value"), [("gemma3_text", True), ("gemma4_text", "all")])
def test_a_decoder_made_bidirectional_keeps_its_window(kind, value):
    model = proof.small_model(kind, True, use_bidirectional_attention=value, sliding_window=10)
    ml.hf.check_packing(model)
    with pytest.raises(ml.OptionError, match="scores each label one place early"):
        loader(model.config, causal=False)


@pytest.mark.parametrize("config", [hf.Gemma3Config, hf.Llama4TextConfig])
def test_nested_windows_and_chunks_wider_than_the_row_need_only_one_mask(config):
    assert loader(config()).batch_at(0)["attention_mask"].shape == (2, 1, 64, 64)


@pytest.mark.parametrize(
    ("kind", "changes", "reason"),
    [
        ("jamba", {"attn_layer_period": 2, "attn_layer_offset": 1}, "linear_attention layers"),
        ("lfm2", {"layer_types": ["conv", "full_attention"] * 2}, "conv layers"),
        ("falcon", {"alibi": True}, "alibi=True"),
        ("llama4_text", {"floor_scale": 8}, "seq_len of 8"),
        ("big_bird", {"attention_type": "block_sparse", "num_random_blocks": 1}, "block-sparse"),
        ("rwkv", {}, "change with its neighbours"),
    ],
)
def test_what_leaks_is_refused_with_the_reason_and_works_unpacked(kind, changes, reason):
    causal = kind != "big_bird"
    model = proof.small_model(kind, causal, "eager", **changes)
    for attempt in (lambda: loader(model.config, causal=causal), lambda: ml.hf.check_packing(model)):
        with pytest.raises(ml.OptionError, match=f"{reason}.*pack=False"):
            attempt()
    assert model(**loader(model.config, pack=False, causal=causal).batch_at(0)).loss.isfinite()
    if causal:  # BigBird gives up its blocks for good when it meets a short sequence
        assert try_packing(model, ml.layouts.HuggingFace(model.config), 48).fault


class NewConfig(hf.LlamaConfig):
    model_type = "new"


def new_model(leaky=False):
    torch.manual_seed(0)
    model = hf.LlamaForCausalLM(NewConfig(**proof.small_settings(hf.LlamaConfig(), True)))
    if leaky:  # a little of each token goes to the next
        model.model.embed_tokens.register_forward_hook(lambda module, ids, output: output + output.roll(1, 1) / 100)
    return model


@pytest.mark.parametrize(
    "make",
    [
        new_model,
        lambda: proof.small_model("granitemoehybrid", True, layer_types=["full_attention"] * 4),
        lambda: proof.small_model("llama", True, auto_map={"AutoModel": "modeling.Own"}),
    ],
)
def test_an_unproven_model_gets_no_batch_until_it_has_passed_the_check(make):
    model = make().train()
    with pytest.raises(ml.OptionError, match="model=model"):
        first_batch(model.config)
    seed = torch.get_rng_state()
    ml.hf.check_packing(model)
    assert all(module.training for module in model.modules())
    assert torch.equal(seed, torch.get_rng_state())
    first_batch(copy.deepcopy(model.config))
    model.config.hidden_act = "relu"
    with pytest.raises(ml.OptionError, match="model=model"):
        first_batch(model.config)


def test_the_check_fails_a_faint_leak_and_passes_nothing_that_it_cannot_see():
    leaky, blind = new_model(leaky=True), new_model()
    with pytest.raises(ml.OptionError, match="change with its neighbours"):
        ml.hf.check_packing(leaky)
    for layer in blind.model.layers:
        torch.nn.init.zeros_(layer.self_attn.o_proj.weight)
    with pytest.raises(ml.OptionError, match="a leak would not show"):
        ml.hf.check_packing(blind)
    with pytest.raises(ml.OptionError, match="takes a Hugging Face model, not a NewConfig"):
        ml.hf.check_packing(blind.config)
    with pytest.raises(ml.OptionError, match="model=model"):
        first_batch(leaky.config)


def test_the_check_allows_for_half_precision():
    with torch.autocast("cpu", torch.bfloat16):
        assert ml.hf.check_packing(new_model(), seq_len=24) is None
    assert ml.hf.check_packing(new_model().bfloat16(), seq_len=24) is None


def test_flash_attention_is_refused_for_a_type_that_drops_the_lengths():
    first_batch(hf.LlamaConfig(attn_implementation="flash_attention_2"))
    with pytest.raises(ml.OptionError, match="under flash_attention_2"):
        first_batch(hf.FalconConfig(attn_implementation="flash_attention_2"))


@pytest.mark.parametrize("pack", [False, True])
@pytest.mark.parametrize(
    ("config", "causal"),
    [
        (hf.BertConfig(), False),
        (hf.BertConfig(is_decoder=True), True),
        (hf.LlamaConfig(), True),
        (hf.Gemma3Config(), True),
    ],
)
def test_an_objective_that_goes_against_the_models_attention_is_refused(config, causal, pack):
    loader(config, pack=pack, causal=causal)
    with pytest.raises(ml.OptionError, match="a decoder's: " if causal else "an encoder's: "):
        loader(config, pack=pack, causal=not causal)


def test_masks_take_the_configs_dtype_unless_one_is_given():
    model = hf.AutoModelForCausalLM.from_config(proof.small_model("llama", True).config, dtype=torch.bfloat16)
    layout = pickle.loads(pickle.dumps(ml.layouts.HuggingFace(model.config)))
    batch, _ = packed(model, layout=layout)
    assert batch["attention_mask"].dtype == torch.bfloat16
    assert model(**batch).loss.isfinite()
    given = ml.layouts.HuggingFace(model.config, dtype="float32")
    assert packed(model, layout=given)[0]["attention_mask"].dtype == torch.float32
    assert loader(hf.LlamaConfig()).batch_at(0)["attention_mask"].dtype == torch.float32


def test_electras_own_loss_is_refused_and_its_packed_logits_are_right():
    model = hf.ElectraForPreTraining(proof.small_model("electra", False).config).eval()
    batch, spans = packed(model)
    with pytest.raises(ml.OptionError, match="without labels"):
        ml.layouts.packed_pretraining_loss(model, batch)
    del batch["labels"]
    logits = model(**batch).logits
    for row, start, end in spans:
        alone = model(batch["input_ids"][None, row, start:end]).logits[0]
        assert torch.allclose(logits[row, start:end], alone, atol=1e-6)
    with pytest.warns(ml.DataWarning, match="without labels"):
        loader(hf.ElectraConfig(architectures=["ElectraForPreTraining"]), causal=False)
