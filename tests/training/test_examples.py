"""The examples run in this process, which has imported the frameworks already. The torchrun one runs on two ranks."""

import json
import math
import os
import re
import runpy
import sys
from unittest import mock

import paddle
import pytest

from tests.support import GPT2, ROOT
from tests.training.test_train import shrunk


@pytest.fixture
def run(tmp_path, monkeypatch):
    def run(name, steps):
        monkeypatch.setattr(sys, "argv", [name, str(tmp_path), "--steps", str(steps)])
        return runpy.run_path(str(ROOT / "examples" / f"with_{name}.py"))

    with mock.patch.dict(os.environ):  # Lightning keeps its seed there
        yield run
    paddle.disable_static()


def held_out_losses(capsys):
    return [float(loss) for loss in re.findall(r"held-out loss (\S+)", capsys.readouterr().out)]


@pytest.mark.interop
def test_trainer_learns_on_packed_rows_and_resumes(run, tmp_path, capsys):
    run("trainer", 2)
    assert run("trainer", 6)["trainer"].train_dataset.position == 24
    assert json.loads((tmp_path / "checkpoint-2" / "loader_state.json").read_text())["position"] == 8
    first, second = held_out_losses(capsys)
    assert second < first < math.inf


@pytest.mark.interop
def test_lightning_learns_and_resumes(run, capsys):
    run("lightning", 2)
    assert run("lightning", 6)["loader"].position == 48
    first, second = held_out_losses(capsys)
    assert second < first < math.inf


@pytest.mark.interop
def test_jax_learns_and_compiles_once(run):
    example = run("jax", 15)
    assert example["losses"][-1] < example["losses"][0] - 0.3
    assert example["step"]._cache_size() == 1


@pytest.mark.interop
def test_paddles_loss_falls_on_tfrecords(run):
    losses = run("paddle", 20)["losses"]
    assert losses[-1] < losses[0] - 1


@pytest.mark.interop
@pytest.mark.parametrize("pretrained", [False, True])
def test_a_decoder_becomes_an_encoder(pretrained, tmp_path, monkeypatch):
    model = [] if pretrained else ["--model", str(shrunk(GPT2, tmp_path))]
    monkeypatch.setattr(sys, "argv", ["", str(tmp_path / "run"), "--steps", "4", *model])
    example = runpy.run_path(str(ROOT / "examples" / "decoder_to_encoder.py"))
    assert example["result"].loss_after < example["result"].loss_before
    assert not example["river"].equal(example["money"])


@pytest.mark.interop
def test_both_of_electras_losses_fall(monkeypatch, capsys):
    monkeypatch.setattr(sys, "argv", ["", "--steps", "15"])
    runpy.run_path(str(ROOT / "examples" / "electra.py"))
    first, last = ([float(loss) for loss in line.split()[3::2]] for line in capsys.readouterr().out.splitlines())
    assert last[0] < first[0] - 0.1 and last[1] < first[1] - 0.1
