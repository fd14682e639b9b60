"""Quantize a model's weights to 4 bits with Neural Compressor's GPTQ, and see what it does to accuracy and latency.

pip install ".[hf]" neural-compressor-pt
python examples/quantize.py [--calibration FILE] [--passages FILE]    # without files, prose that ships inside Python
"""

import argparse
import os
from pydoc_data.topics import topics

os.environ.setdefault("LOGLEVEL", "ERROR")  # Neural Compressor reads it on import

import torch
from neural_compressor.torch.algorithms.weight_only.modules import WeightOnlyLinear
from neural_compressor.torch.quantization import GPTQConfig, convert, prepare
from transformers import AutoModelForCausalLM

import maskloom as ml

parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawDescriptionHelpFormatter)
parser.add_argument("--model", default="HuggingFaceTB/SmolLM2-135M-Instruct")
parser.add_argument("--calibration", help="text for the quantizer to observe")
parser.add_argument("--passages", help="passages whose last token is predicted, such as LAMBADA's")
parser.add_argument("--samples", type=int, default=16, help="calibration rows")
parser.add_argument("--limit", type=int, default=200, help="passages")
options = parser.parse_args()

# Calibrating on the text that is scored would flatter the result, so each gets every other topic.
prose = list(dict.fromkeys(topics.values()))
paragraphs = (" ".join(paragraph.split()) for text in prose[1::2] for paragraph in text.split("\n\n"))
endings = (paragraph[:-1] for paragraph in paragraphs if len(paragraph) > 150 and paragraph.endswith("."))

calibration = ml.evaluation.CalibrationLoader(
    options.calibration or prose[::2], options.model, samples=options.samples, seq_len=256
)
passages = ml.evaluation.LastTokenLoader(options.passages or endings, options.model, batch_size=8, limit=options.limit)
timed = ml.evaluation.CalibrationLoader(prose, options.model, samples=20, seq_len=64)


def report(title, model):
    result = ml.evaluation.evaluate(model, passages)
    print(f"{title}\n{result}\n{ml.evaluation.measure(model, timed)}\n", flush=True)
    return result


device = "cuda" if torch.cuda.is_available() else "cpu"
model = AutoModelForCausalLM.from_pretrained(options.model, dtype=torch.float32).to(device)
# GPTQ takes the torch.nn.Linear layers inside the blocks. GPT-2's blocks have layers of another class.
if not any(isinstance(layer, torch.nn.Linear) for layer in model.base_model.modules()):
    parser.error(f"{options.model} has no linear layers that GPTQ can quantize. Choose a model such as Llama or Qwen.")
before = report("float32", model)

model = prepare(model, GPTQConfig(bits=4, group_size=32, use_sym=False), example_inputs=calibration.example_inputs)
calibration.run_fn(model)
model = convert(model).to(device)
if not any(isinstance(layer, WeightOnlyLinear) for layer in model.modules()):
    parser.error(f"GPTQ quantized no layer of {options.model}. Choose a model such as Llama or Qwen.")
# Neural Compressor's own layers unpack their weights to floats. Speed comes with a runtime that has 4-bit kernels.
after = report("4-bit GPTQ", model)

pairs = [(old.correct, new.correct) for old, new in zip(before.passages, after.passages, strict=True)]
print(f"passages lost: {pairs.count((True, False))}, gained: {pairs.count((False, True))}")
