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

from tests.support import ROOT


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


def test_trainer_learns_on_packed_rows_and_resumes(run, tmp_path, capsys):
    run("trainer", 2)
    assert run("trainer", 6)["trainer"].train_dataset.position == 24
    assert json.loads((tmp_path / "checkpoint-2" / "loader_state.json").read_text())["position"] == 8
    first, second = held_out_losses(capsys)
    assert second < first < math.inf


def test_lightning_learns_and_resumes(run, capsys):
    run("lightning", 2)
    assert run("lightning", 6)["loader"].position == 48
    first, second = held_out_losses(capsys)
    assert second < first < math.inf


def test_jax_learns_and_compiles_once(run):
    example = run("jax", 15)
    assert example["losses"][-1] < example["losses"][0] - 0.3
    assert example["step"]._cache_size() == 1


def test_paddles_loss_falls_on_tfrecords(run):
    losses = run("paddle", 20)["losses"]
    assert losses[-1] < losses[0] - 1
