import json
import shutil

import pytest

from tests.training import small_run
from tests.training.processes import run_pair
from tests.training.test_fast_step import new_model, train
from tests.training.train_rank import CUT, with_unused_weights


@pytest.fixture(scope="module", params=["aot_eager", pytest.param("inductor", marks=pytest.mark.interop)])
def folder(request, tmp_path_factory):
    folder = tmp_path_factory.mktemp("pair")
    run_pair("tests.training.train_rank", folder, request.param)
    return folder


@pytest.fixture
def ranks(folder):
    return [json.loads((folder / f"results{rank}.json").read_text()) for rank in range(2)]


def test_two_ranks_or_one_that_goes_on_from_them_take_the_steps_of_one_process(folder, tmp_path):
    assert [path.name for path in (folder / "stopped" / "checkpoints").iterdir()] == ["step-00000006"]
    alone, resumed = tmp_path / "alone", shutil.copytree(folder / "stopped", tmp_path / "resumed")
    for run in (alone, resumed):
        small_run.train(run, small_run.config(0))
    weights, metrics = small_run.outcome(alone)
    for found in map(small_run.outcome, (folder / "whole", resumed)):
        assert found[0] == pytest.approx(weights, abs=1e-3)
        assert found[1] == [pytest.approx(line, abs=1e-4) for line in metrics]


def test_stopped_and_rerun_under_muon_two_ranks_end_with_an_unbroken_runs_weights(folder):
    assert "Muon" in (folder / "resumed/README.md").read_text()
    assert small_run.outcome(folder / "resumed") == small_run.outcome(folder / "whole")


def test_a_model_with_unused_weights_trains_as_on_one_process(ranks, tmp_path):
    alone = train(tmp_path, with_unused_weights(), optimizer="adamw")
    assert alone.loss_after < alone.loss_before
    assert [rank["unused"] for rank in ranks] == pytest.approx([alone.loss_after] * 2, abs=1e-3)


def test_all_ranks_take_the_size_that_fits_the_smallest_memory(ranks, tmp_path):
    assert [rank["pass tokens"] <= 256 for rank in ranks] == [True, True]
    assert ranks[0]["cut"] == pytest.approx(train(tmp_path, new_model(), **CUT).loss_after, abs=1e-3)


def test_a_step_has_one_exchange_besides_its_gradients(ranks):
    exchanges = {name: count for name, count in ranks[0]["step"].items() if "reduce_" in name or "gather" in name}
    assert sum(count for name, count in exchanges.items() if "allgather" in name) == 1, exchanges


def test_ranks_that_share_no_disk_are_all_refused(ranks):
    assert all("rank 1 does not see the folder" in rank["apart"] for rank in ranks)


def test_compiling_ddp_and_checkpointing_work_together_at_width_256(folder):
    eager, compiled = (small_run.outcome(folder / name)[1] for name in ("eager", "compiled"))
    assert sum("grad_norm" in line for line in eager) == 4
    assert compiled == [pytest.approx(line, abs=1e-3) for line in eager]


def test_these_ranks_listen_on_loopback_alone(ranks):
    assert [rank["listening"] for rank in ranks] == [["127.0.0.1"]] * 2
