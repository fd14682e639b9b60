"""The step that is made for a GPU. `make gpu` runs this file, so it imports little."""

import json
import logging
import warnings
from collections import Counter
from contextlib import ExitStack, nullcontext

import pytest
import torch
import transformers
from torch.optim.optimizer import register_optimizer_step_post_hook, register_optimizer_step_pre_hook
from torch.overrides import TorchFunctionMode
from torch.utils._python_dispatch import TorchDispatchMode

import maskloom as ml
from benchmarks import gpu
from maskloom.models.configs import PACKED_ATTENTION, PACKED_ATTENTION_TYPES
from maskloom.training.passes import Passes, targets_in
from tests import toy
from tests.training import flash_stand_in
from tests.training.flash_stand_in import flash_on_the_cpu

NO_GPU = pytest.mark.skipif(not torch.cuda.is_available(), reason="needs a CUDA GPU")
ON_THE_CPU = pytest.mark.skipif(torch.cuda.is_available(), reason="a run would take the GPU")
CUDA = pytest.param("cuda", marks=[pytest.mark.gpu, NO_GPU])
DECODERS = ("gpt2", "llama", "mistral", "qwen2", "qwen3")
OWN_SETTINGS = {
    "distilbert": {"hidden_dim": 32},
    "modernbert": {"local_attention": 8, "global_attn_every_n_layers": 2},
    "mistral": {"sliding_window": 6, "num_key_value_heads": 1, "head_dim": 8},
    "qwen2": {"num_key_value_heads": 1},
    "qwen3": {"num_key_value_heads": 2, "head_dim": 8},
}


def new_model(kind="bert", **changes):
    sizes = {"hidden_size": 16, "intermediate_size": 32, "num_hidden_layers": 2, "num_attention_heads": 2}
    sizes |= {"vocab_size": 256, "max_position_embeddings": 514, "initializer_range": 0.2}
    sizes |= {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    config = transformers.AutoConfig.for_model(kind, **sizes | OWN_SETTINGS.get(kind, {}) | changes)
    torch.manual_seed(0)
    head = transformers.AutoModelForCausalLM if kind in DECODERS else transformers.AutoModelForMaskedLM
    return head.from_config(config)


def train(folder, model=None, **options):
    usual = {"steps": 3, "seq_len": 64, "batch_size": 4, "held_out_tokens": 400, "learning_rate": 0.003}
    return ml.train(model or new_model(), toy.sample(), folder, progress=False, **usual | options)


def weights(result):
    return torch.nn.utils.parameters_to_vector(result.model.parameters())


def gradients(model, loss):
    return torch.nn.utils.parameters_to_vector(
        torch.autograd.grad(loss, list(model.parameters()), materialize_grads=True)
    )


@pytest.mark.parametrize("device", ["cpu", CUDA])
@pytest.mark.parametrize("kind", sorted(PACKED_ATTENTION_TYPES))
def test_each_path_gives_the_plain_models_loss_and_gradients(kind, device):
    model = new_model(kind).to(device).eval()
    model.set_attn_implementation("eager")
    loader = ml.Loader(toy.sample(), 64, 3, model=model)
    rows, loss = toy.rows(loader, 3), model(**loader.batch_at(0)).loss
    expected = gradients(model, loss)
    assert (rows.bounds[:, 2] > rows.bounds[:, 1]).any() and (rows.lengths < 64).any()
    paths = [("sdpa", False), (PACKED_ATTENTION, False), (PACKED_ATTENTION, True)]
    for attention, has_flash in paths:
        model.set_attn_implementation(attention)
        dtype, tolerance = (torch.bfloat16, 0.15) if has_flash and device == "cuda" else (torch.float32, 1e-4)
        layout = ml.layouts.HuggingFace(model.config)
        passes = Passes(module=model, layout=layout, device=model.device, dtype=dtype, has_fixed_shapes=True)
        with flash_on_the_cpu() if has_flash and device == "cpu" else nullcontext():
            found = sum(passes.summed_loss(model, part) for part in passes.cut(rows, 2)) / targets_in(rows)
            assert found.item() == pytest.approx(loss.item(), abs=tolerance), attention
            assert (gradients(model, found) - expected).norm() < tolerance * expected.norm(), attention


class Operators(TorchDispatchMode):
    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_dispatch__(self, operator, types, args=(), kwargs=None):
        self.counts[operator.overloadpacket.__name__] += 1
        self.counts["waits"] += bool(
            {torch.Tag.data_dependent_output, torch.Tag.dynamic_output_shape} & {*operator.tags}
        )
        if operator.overloadpacket.__name__ == "index":  # it has that tag, but waits only for a mask
            self.counts["waits"] -= not any(each is not None and each.dtype == torch.bool for each in args[1])
        return operator(*args, **(kwargs or {}))


class Copies(TorchFunctionMode):
    """On a CPU these reach no operator."""

    def __init__(self, counts):
        super().__init__()
        self.counts = counts

    def __torch_function__(self, function, types, args=(), kwargs=None):
        self.counts["waits"] += function.__name__ in ("tolist", "numpy", "cpu", "__array__")
        return function(*args, **(kwargs or {}))


def counts_of_a_step(folder, model, **options):
    """From the end of the first step to the end of the second."""
    counts, ends = Counter(), []
    with ExitStack() as modes:

        def after_step(*_):
            ends.append(counts.copy())

        modes.enter_context(register_optimizer_step_post_hook(after_step))
        modes.enter_context(Operators(counts))
        modes.enter_context(Copies(counts))
        train(folder, model, steps=2, held_out_tokens=0, eval_every=9, decay_share=0, **options)
    return ends[1] - ends[0]


@ON_THE_CPU
@pytest.mark.parametrize(
    ("kind", "layers", "options"),
    [
        ("bert", 12, {"seq_len": 512, "batch_size": 32, "optimizer": "adamw", "dropout": 0.1}),
        ("modernbert", 2, {}),
        ("mistral", 2, {}),
        ("roberta", 2, {"objective": ml.Diffusion()}),
    ],
)
def test_a_step_has_one_attention_call_for_each_layer_and_one_wait(kind, layers, options, tmp_path):
    with flash_on_the_cpu():
        counts = counts_of_a_step(tmp_path, new_model(kind, num_hidden_layers=layers, num_attention_heads=1), **options)
    calls = {name: count for name, count in counts.items() if "attention" in name}
    assert calls == {"_flash_attention_forward": layers, "_flash_attention_backward": layers}
    assert counts["waits"] == 1


@pytest.mark.gpu
@NO_GPU
@pytest.mark.parametrize("kind", ["bert", "modernbert"])
def test_on_a_gpu_the_fast_path_passes_its_check_and_a_step_waits_once(kind, tmp_path, caplog):
    waits = []

    def after_step(*_):
        waits.append(sum("synchronizing" in str(each.message) for each in said))

    with warnings.catch_warnings(record=True) as said, register_optimizer_step_post_hook(after_step):
        warnings.simplefilter("always")
        torch.cuda.set_sync_debug_mode("warn")
        try:
            with caplog.at_level(logging.INFO, "maskloom"):
                result = train(tmp_path, new_model(kind), steps=30, eval_every=99, decay_share=0, dropout=0.1)
        finally:
            torch.cuda.set_sync_debug_mode("default")
    assert not [each for each in said if "self-check" in str(each.message)]
    assert ("in bf16, with torch's flash attention" in caplog.text) == (torch.cuda.get_device_capability()[0] >= 8)
    assert waits[-1] - waits[-2] == 1 and result.loss_after < result.loss_before


def wrong_output(*arguments, **options):
    output, *others = flash_stand_in.forward(*arguments, **options)
    return 1.1 * output, *others


def no_window(*arguments, scale=None, **_):
    return flash_stand_in.forward(*arguments, scale=scale)


def wrong_gradient(*arguments, **options):
    query, key, value = flash_stand_in.backward(*arguments, **options)
    return query, torch.zeros_like(key), value


def failing(*_, **__):
    raise RuntimeError("no kernel image")


@ON_THE_CPU
def test_the_self_check_passes_over_a_kernel_that_is_wrong_or_raises_and_changes_no_result(tmp_path, caplog):
    caplog.set_level(logging.INFO, "maskloom")
    with flash_on_the_cpu(), warnings.catch_warnings():
        warnings.simplefilter("error", ml.DataWarning)
        sound = train(tmp_path / "sound", new_model("modernbert"), optimizer="adamw")
    assert "training on the CPU in fp32, with torch's flash attention" in caplog.text
    broken = [{"forward": wrong_output}, {"forward": no_window}, {"backward": wrong_gradient}, {"forward": failing}]
    for number, kernels in enumerate(broken):
        reason = "no kernel image" if failing in kernels.values() else "off the plain path's"
        with flash_on_the_cpu(**kernels), pytest.warns(UserWarning, match=f"self-check .*{reason}.* uses sdpa"):
            result = train(tmp_path / f"{number}", new_model("modernbert"), optimizer="adamw")
        assert result.loss_after == pytest.approx(sound.loss_after, abs=1e-4)
    unchecked = train(tmp_path / "plain", new_model("modernbert"), optimizer="adamw")
    assert torch.allclose(weights(unchecked), weights(sound), atol=1e-3)


@pytest.mark.parametrize(
    "backend",
    [
        pytest.param("aot_eager", marks=ON_THE_CPU),
        pytest.param("inductor", marks=[pytest.mark.interop, ON_THE_CPU]),
        pytest.param("no", marks=[pytest.mark.gpu, NO_GPU]),
    ],
)
def test_compiling_makes_as_many_graphs_in_30_steps_as_in_3_and_reaches_the_eager_loss(backend, tmp_path, monkeypatch):
    eager = train(tmp_path / "eager", steps=30, compile=False)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", backend)
    counters, graphs, logits = torch._dynamo.utils.counters, [], set()
    model, before = new_model(), counters["stats"]["unique_graphs"]
    model.cls.register_forward_hook(lambda head, _, out: logits.add(out.shape[:-1].numel()) if head.training else None)
    with register_optimizer_step_pre_hook(lambda *_: graphs.append(counters["stats"]["unique_graphs"] - before)):
        compiled = train(tmp_path / "compiled", model, steps=30, compile=True)
    assert 0 < graphs[2] == graphs[-1] == counters["stats"]["unique_graphs"] - before
    assert compiled.loss_after == pytest.approx(eager.loss_after, abs=0.02)
    assert compiled.loss_after < compiled.loss_before - 0.1 and len(logits) == 1 and max(logits) < 4 * 64 / 2
    _, report = transformers.AutoModelForMaskedLM.from_pretrained(tmp_path / "compiled", output_loading_info=True)
    assert not report["missing_keys"] and not report["unexpected_keys"]


def test_a_compiler_that_fails_is_passed_over_unless_it_was_asked_for(tmp_path, monkeypatch):
    monkeypatch.setattr(torch.nn.Module, "compile", failing)
    with pytest.raises(ml.OptionError, match=r"no kernel image.*--no-compile"):
        train(tmp_path / "asked", compile=True)
    monkeypatch.setenv("ACCELERATE_DYNAMO_BACKEND", "INDUCTOR")
    with pytest.warns(UserWarning, match="goes on without compiling"):
        assert train(tmp_path / "default").steps == 3


@ON_THE_CPU
def test_checkpointing_runs_each_layer_twice_and_changes_no_weight(tmp_path):
    results, calls = [], []
    for is_on in (False, True):
        model = new_model()
        layer = model.bert.encoder.layer[0].intermediate
        layer.register_forward_hook(lambda layer, *_, is_on=is_on: calls.append(is_on) if layer.training else None)
        results.append(train(tmp_path / f"{is_on}", model, gradient_checkpointing=is_on, dropout=0.1))
    assert calls.count(True) == 2 * calls.count(False) and weights(results[0]).equal(weights(results[1]))
    assert not results[1].model.is_gradient_checkpointing


@ON_THE_CPU
@pytest.mark.parametrize(
    ("launcher", "asked", "expected"),
    [("no", "auto", torch.float32), ("bf16", "auto", torch.bfloat16), ("no", "fp16", torch.float16)],
)
def test_the_precision_that_is_asked_for_is_used(launcher, asked, expected, tmp_path, monkeypatch):
    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", launcher)
    model, seen = new_model(), set()
    model.cls.register_forward_hook(lambda head, _, output: seen.add(output.dtype) if head.training else None)
    assert train(tmp_path, model, precision=asked).model.dtype == torch.float32 and seen == {expected}


def test_a_launcher_that_chose_no_precision_leaves_a_gpu_its_bf16(monkeypatch):
    from maskloom.training.device import precision_of
    from maskloom.training.options import TrainOptions

    monkeypatch.setenv("ACCELERATE_MIXED_PRECISION", "no")
    monkeypatch.setattr(torch.cuda, "get_device_name", lambda _: "a T4")
    for has_bf16, expected in ((True, torch.bfloat16), (False, torch.float32)):
        monkeypatch.setattr(torch.cuda, "is_bf16_supported", lambda has_bf16=has_bf16, **_: has_bf16)
        assert precision_of(TrainOptions(), torch.device("cuda")) == expected
    with pytest.raises(ml.OptionError, match="a T4 has no bf16"):
        precision_of(TrainOptions(precision="bf16"), torch.device("cuda"))


def with_room_for(tokens, model):
    def check(_, given):
        if given[0].numel() > tokens:
            raise torch.OutOfMemoryError("CUDA out of memory")

    model.get_input_embeddings().register_forward_pre_hook(check)
    return model


@ON_THE_CPU
@pytest.mark.parametrize("has_flash", [False, True])
def test_running_out_of_memory_makes_smaller_batches_of_the_same_step(has_flash, tmp_path):
    options = {"batch_size": None, "step_tokens": 1024, "optimizer": "adamw"}
    whole = train(tmp_path / "whole", **options)
    with flash_on_the_cpu() if has_flash else nullcontext():
        cut = train(tmp_path / "cut", with_room_for(520, new_model()), **options)
    assert (cut.steps, cut.tokens) == (whole.steps, whole.tokens)
    assert cut.loss_after == pytest.approx(whole.loss_after, abs=1e-4)


@ON_THE_CPU
def test_a_batch_size_that_was_given_and_does_not_fit_is_refused_with_a_way_on(tmp_path):
    with pytest.raises(ml.OptionError, match=r"out of memory on 4 × 64 tokens.*--step-tokens"):
        train(tmp_path, with_room_for(200, new_model()))
    assert train(tmp_path, with_room_for(200, new_model()), batch_size=None, step_tokens=256).steps == 3


@pytest.mark.parametrize("name", ["FSDP", "DeepSpeed"])
def test_sharded_training_is_refused_by_name(name, tmp_path, monkeypatch):
    monkeypatch.setenv(f"ACCELERATE_USE_{name.upper()}", "true")
    with pytest.raises(ml.OptionError, match=name):
        train(tmp_path)


@ON_THE_CPU
def test_the_benchmark_of_make_gpu_writes_its_figures(tmp_path):
    gpu.main([str(tmp_path / "figures.jsonl"), "--tiny"])
    figures = [json.loads(line) for line in (tmp_path / "figures.jsonl").read_text().splitlines()]
    speeds = [(each["trainer"], each["tokens_per_second"] > 0) for each in figures if "trainer" in each]
    assert speeds == [("run_mlm.py", True), ("maskloom", True), ("maskloom", True)]
    assert sum("target" in each for each in figures) == 2
