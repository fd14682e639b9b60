"""The real Neural Compressor. Its 2.x and 3.x share a name, so with_neural_compressor.sh runs this twice."""

import copy
import re
import subprocess
import sys

import pytest

import maskloom as ml
from tests.support import PROSE, ROOT

pytestmark = pytest.mark.interop


@pytest.fixture
def llama():
    pytest.importorskip("neural_compressor")
    from tests.evaluation.tiny import tiny

    return tiny("llama")


@pytest.fixture
def version_3(llama):
    if hasattr(sys.modules["neural_compressor"], "PostTrainingQuantConfig"):
        pytest.skip("needs Neural Compressor 3.x")
    return pytest.importorskip("neural_compressor.torch.quantization")


@pytest.fixture
def version_2(llama):
    if not hasattr(sys.modules["neural_compressor"], "PostTrainingQuantConfig"):
        pytest.skip("needs Neural Compressor 2.x")
    return sys.modules["neural_compressor"]


def assert_depends_on_the_samples_alone(quantize, model, name, pad):
    from tests.evaluation.tiny import tokenizer

    def scores(seed):
        loader = ml.evaluation.CalibrationLoader(PROSE, tokenizer(name), 5, 32, 2, seed, pad=pad)
        quantized = quantize(copy.deepcopy(model), loader)
        return ml.evaluation.evaluate(
            quantized, ml.evaluation.LastTokenLoader(PROSE[:4], tokenizer(name), 2, 16)
        ).passages

    assert scores(0) == scores(0) != scores(1)


@pytest.mark.parametrize("pad", [False, True])
def test_version_3_calibrates_on_run_fn_and_example_inputs(version_3, llama, pad, tmp_path):
    def quantize(model, loader):
        config = version_3.GPTQConfig(bits=4, group_size=32, model_path=str(tmp_path))  # or it asks the hub
        return version_3.quantize(model, config, run_fn=loader.run_fn, example_inputs=loader.example_inputs)

    assert_depends_on_the_samples_alone(quantize, *llama, pad)


@pytest.mark.parametrize("pad", [False, True])
def test_version_2_calibrates_on_pairs(version_2, llama, pad, tmp_path, monkeypatch):
    import torch
    from neural_compressor.quantization import fit

    monkeypatch.chdir(tmp_path)

    class Bigram(torch.nn.Module):
        """Plain enough for torch.fx, with which 2.x traces it."""

        def __init__(self, size):
            super().__init__()
            self.embed, self.head = torch.nn.Embedding(size, 8), torch.nn.Linear(8, size)

        def forward(self, input_ids, attention_mask=None):
            return self.head(self.embed(input_ids))

    def quantize(model, loader):
        config = version_2.PostTrainingQuantConfig(approach="static", calibration_sampling_size=5)
        return fit(model, config, calib_dataloader=loader.as_tuples())

    model, name = llama
    assert_depends_on_the_samples_alone(quantize, Bigram(model.config.vocab_size).eval(), name, pad)


def test_the_example_prints_accuracy_and_latency_before_and_after(version_3, llama, tmp_path):
    from tests.evaluation.tiny import reference_tokenizer

    model, name = llama
    model.save_pretrained(tmp_path)
    reference_tokenizer(name).save_pretrained(tmp_path)
    command = [sys.executable, ROOT / "examples" / "quantize.py", "--model", tmp_path, "--limit", "20"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert done.returncode == 0, done.stderr
    before, after = re.findall(r"of 20\), perplexity (\S+)\nper batch +mean", done.stdout)
    assert before != after


def test_the_example_refuses_a_model_in_which_it_would_quantize_nothing(version_3, tmp_path):
    command = [sys.executable, ROOT / "examples" / "quantize.py", "--model", "distilbert/distilgpt2", "--limit", "5"]
    done = subprocess.run(command, capture_output=True, text=True, timeout=300, cwd=tmp_path)
    assert done.returncode and "no linear layers" in done.stderr and "4-bit" not in done.stdout
