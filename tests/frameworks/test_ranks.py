import pytest
import torch

import maskloom as ml
from tests import toy

SEVERAL = [
    {"SLURM_STEP_NUM_TASKS": "4", "SLURM_PROCID": "0"},
    {"SLURM_NTASKS": "4", "SLURM_PROCID": "1"},
    {"OMPI_COMM_WORLD_SIZE": "2"},
    {"PMI_SIZE": "2"},
    {"PMIX_RANK": "1"},
]


def make(**options):
    return ml.Loader(toy.sample(12), 32, 2, **options)


def first(loader):
    return next(iter(loader))["input_ids"].tolist()


def set_all(monkeypatch, variables):
    for name, value in variables.items():
        monkeypatch.setenv(name, value)


@pytest.mark.parametrize("variables", SEVERAL)
def test_tasks_that_would_get_the_same_rows_are_refused_until_they_have_ranks(monkeypatch, variables):
    alone, second = first(make()), first(make(rank=1, world_size=2))
    set_all(monkeypatch, variables)
    loader = make()
    assert len(loader)
    for use in (first, lambda loader: loader.batch_at(0)):
        with pytest.raises(ml.OptionError, match="rank= and world_size="):
            use(loader)
    assert first(make(world_size=1)) == alone
    assert first(make(rank=1, world_size=2)) == second
    set_all(monkeypatch, {"RANK": "1", "WORLD_SIZE": "2"})
    assert first(loader) == second
    set_all(monkeypatch, {"RANK": "0", "WORLD_SIZE": "1"})
    assert first(make()) == alone


@pytest.mark.parametrize(
    "variables",
    [{"SLURM_NTASKS": "4", "SLURM_PROCID": "0"}, {"SLURM_STEP_NUM_TASKS": "1"}, {"PMI_SIZE": "1", "PMI_RANK": "0"}],
)
def test_a_batch_script_or_a_lone_task_needs_no_rank(monkeypatch, variables):
    alone = first(make())
    set_all(monkeypatch, variables)
    assert first(make()) == alone


def test_a_process_group_may_start_after_the_loader_is_made(monkeypatch):
    alone = first(make())
    set_all(monkeypatch, {**SEVERAL[0], "GLOO_SOCKET_IFNAME": "lo"})
    loader = make()
    torch.distributed.init_process_group("gloo", store=torch.distributed.HashStore(), rank=0, world_size=1)
    try:
        assert first(loader) == alone
    finally:
        torch.distributed.destroy_process_group()
