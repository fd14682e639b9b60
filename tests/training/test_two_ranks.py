import json
import shutil

import pytest
import torch

from tests.training import runs
from tests.training.processes import run_pair
from tests.training.runs import STEPS, STOP, in_steps, reference_steps

pytestmark = pytest.mark.interop

each_run = pytest.mark.parametrize(("name", "last"), [(name, last) for name in runs.RUNS for last in ("drop", "wrap")])


@pytest.fixture(scope="module")
def folder(tmp_path_factory):
    return tmp_path_factory.mktemp("pair")


@pytest.fixture(scope="module")
def ranks(folder):
    run_pair("tests.training.rank", folder)
    return [json.loads((folder / f"results{rank}.json").read_text()) for rank in range(2)]


@each_run
def test_ranks_take_equal_steps_on_disjoint_rows(ranks, name, last):
    seen = [rank[f"{name} {last} whole"]["seen"] for rank in ranks]
    assert [len(batches) for batches in seen] == [STEPS * runs.ACCUMULATION] * 2
    assert in_steps(*seen) == reference_steps(last=last)
    assert all(len(set(rows)) == runs.STEP_ROWS for rows in in_steps(*seen))


@each_run
def test_a_run_stopped_mid_epoch_and_resumed_ends_with_the_same_weights(ranks, name, last):
    for rank in ranks:
        whole, stopped, resumed = (rank[f"{name} {last} {phase}"] for phase in ("whole", "stopped", "resumed"))
        assert stopped["seen"] + resumed["seen"] == whole["seen"]
        assert stopped["weights"] != resumed["weights"] == whole["weights"]
        assert whole["weights"] == ranks[0][f"{name} {last} whole"]["weights"]


@each_run
def test_resumed_on_one_process_with_twice_the_batch_it_sees_the_same_rows(ranks, folder, tmp_path, name, last):
    shutil.copytree(folder / f"{name}-{last}", tmp_path / "run")
    model = runs.RUNS[name](tmp_path / "run", runs.make_loader(4, last=last), resume=True)
    assert in_steps(model.seen) == reference_steps(last=last)[STOP:]


@pytest.mark.parametrize("name", runs.RUNS)
def test_stages_go_on_with_the_same_rows_on_two_ranks_or_one(ranks, folder, tmp_path, name):
    stopped, resumed = ([rank[f"{name} staged {phase}"]["seen"] for rank in ranks] for phase in ("stopped", "resumed"))
    assert in_steps(*stopped) + in_steps(*resumed) == runs.staged_steps()[:STEPS]
    shutil.copytree(folder / f"{name}-staged", tmp_path / "run")
    assert in_steps(runs.RUNS[name](tmp_path / "run", runs.staged_loader(4), resume=True).seen) == in_steps(*resumed)


def test_the_trainers_gradient_is_that_of_one_batch_of_all_the_ranks_rows(ranks):
    model = runs.make_model()
    model(**runs.make_loader(5, runs.corpus(5)).batch_at(0)).loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    for rank in ranks:
        assert rank["sgd"] == pytest.approx(runs.weights(model), abs=1e-5)


def test_validation_gives_the_same_loss_twice_and_counts_no_filler(ranks):
    batch = runs.make_loader(13, runs.corpus(13)).batch_at(0)
    loss = runs.make_model(0.1).eval()(**batch).loss.item()
    for first, second in (rank["validation"] for rank in ranks):
        assert first == second == {"loss": pytest.approx(loss), "rows": 13, "targets": (batch["labels"] >= 0).sum()}


def test_a_loader_is_sharded_neither_twice_nor_not_at_all(ranks):
    for rank in ranks:
        assert "a second time" in rank["prepared"]
        assert "between 1 ranks, but this Trainer has 2" in rank["unsharded"]


def test_the_torchrun_example_resumes_exactly(ranks):
    stopped, resumed, unbroken = ranks[0]["example"]
    assert stopped != resumed == unbroken == ranks[1]["example"][1]


def test_these_ranks_listen_on_loopback_alone(ranks):
    assert [rank["listening"] for rank in ranks] == [["127.0.0.1"]] * 2
