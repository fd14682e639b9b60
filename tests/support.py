"""What tests share: names of real tokenizers, real text, and the command line as a user runs it."""

import os
import subprocess
import sys
from pathlib import Path
from pydoc_data.topics import topics

import pytest

from maskloom.storage import cache

ROOT = Path(__file__).parent.parent
DATA = Path(os.environ.get("MASKLOOM_DATA", ROOT.parent / "shared" / "data"))

BERT = "google-bert/bert-base-uncased"
MBERT = "google-bert/bert-base-multilingual-cased"
ROBERTA = "FacebookAI/roberta-base"
XLMR = "FacebookAI/xlm-roberta-base"
T5 = "google-t5/t5-small"
MODERNBERT = "answerdotai/ModernBERT-base"
GPT2 = "openai-community/gpt2"
SMOLLM = "HuggingFaceTB/SmolLM2-135M-Instruct"

PROSE = [topics[name] for name in sorted(topics)]
"""Real English that ships with Python. It differs between versions, so pin no digest to it."""


def real_data(name):
    """The path of a file of real data, or a skip where that data is not on this machine."""
    if not (DATA / name).exists():
        pytest.skip(f"needs {name}; set MASKLOOM_DATA to the folder of real data")
    return DATA / name


def maskloom(*arguments, **options):
    command = [sys.executable, "-m", "maskloom", *map(str, arguments)]
    return subprocess.run(command, capture_output=True, text=True, timeout=300, **options)


def move_cache(monkeypatch, kind, folder):
    """One kind of entry goes to this folder, or nowhere. Setting MASKLOOM_CACHE would move the compiled kernels too."""
    others = cache.cache_folder
    monkeypatch.setattr(cache, "cache_folder", lambda name: folder if name == kind else others(name))
