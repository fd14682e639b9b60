"""A program that took release 2's defaults is rerun unchanged, and goes on from what it stored."""

import json
import shutil
from pathlib import Path

import pytest
import torch
import torch.distributed.checkpoint as dcp
from safetensors.torch import load_file

import maskloom as ml
from tests.compatibility import program_2

STORED = Path(__file__).with_name("v2") / "defaults"
SAVED = json.loads((STORED / "saved.json").read_text())

pytestmark = pytest.mark.filterwarnings("ignore:torch.distributed is")


@pytest.fixture(autouse=True)
def in_a_copy(tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(STORED, tmp_path / "stored"))
    Path("stopped/.maskloom-run").mkdir(exist_ok=True)  # git keeps no empty folder


def goes_on(loader, name):
    return program_2.next_batches(loader, SAVED[name]["count"]) == SAVED[name]["batches"]


@pytest.mark.parametrize("name", program_2.LOADERS)
def test_a_state_goes_on_with_the_same_rows_however_often_it_is_saved_again(name):
    loader, later = program_2.LOADERS[name](), program_2.LOADERS[name]()
    loader.load_state_dict(SAVED[name]["state"])
    later.load_state_dict(json.loads(json.dumps(loader.state_dict())))
    assert goes_on(loader, name) and goes_on(later, name)


@pytest.mark.parametrize("name", program_2.CHECKPOINTED)
def test_a_distributed_checkpoint_goes_on_with_the_same_rows(name):
    loader = program_2.LOADERS[name]()
    dcp.load({"loader": loader}, checkpoint_id=f"checkpoints/{name}")
    assert goes_on(loader, name)


def test_a_finished_run_stays_finished():
    weights = Path("finished/model.safetensors").read_bytes()
    result = program_2.finished_run()
    assert (result.steps, result.loss_after) == (4, SAVED["finished run"]["loss_after"])
    assert Path("finished/model.safetensors").read_bytes() == weights
    assert len(ml.open("finished/corpus")) == 60


def test_a_stopped_run_ends_as_it_would_have():
    result = program_2.stopped_run()
    assert (result.steps, result.tokens) == (6, SAVED["stopped run"]["tokens"])
    assert result.loss_after == pytest.approx(SAVED["stopped run"]["loss_after"], abs=1e-4)
    torch.testing.assert_close(
        load_file("stopped/model.safetensors"), load_file("unbroken.safetensors"), atol=1e-4, rtol=0
    )
