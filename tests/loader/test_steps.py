import json
from itertools import count, islice

import pytest
from hypothesis import assume, given
from hypothesis import strategies as st
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from tests import toy

limits = st.none() | st.integers(0, 25)


def make(batch_size=2, **options):
    return ml.Loader(toy.sample(8), 32, batch_size, threads=0, **options)


def test_seventeen_batches_in_pairs_are_eight_steps_and_one_dropped():
    plan = ml.plan_steps(17, num_epochs=1, grad_accum_steps=2)
    assert (plan.steps, plan.epochs, plan.steps_per_epoch, plan.dropped_batches) == (8, 1, 8, 1)
    assert (plan.rows, plan.tokens) == (None, None)


@given(
    last=st.sampled_from(["drop", "pad", "short"]),
    batch_size=st.integers(1, 5),
    world_size=st.integers(1, 3),
    accumulation=st.integers(1, 3),
    start=st.just(0) | st.integers(0, 99),
    initial_step=st.integers(0, 12),
    num_steps=limits,
    max_steps=limits,
    num_epochs=st.none() | st.integers(0, 3),
)
def test_planned_steps_and_rows_are_those_really_taken(
    last, batch_size, world_size, accumulation, start, initial_step, num_steps, max_steps, num_epochs
):
    assume((num_steps, max_steps, num_epochs) != (None, None, None))
    world_size = 1 if last == "short" else world_size
    ranks = [make(batch_size, last=last, rank=rank, world_size=world_size) for rank in range(world_size)]
    assume(len(ranks[0]) >= accumulation)
    start = start if num_epochs is None else 0
    for loader in ranks:
        loader.seek(start)
    plan = ml.plan_steps(ranks[0], initial_step, num_steps, max_steps, num_epochs, grad_accum_steps=accumulation)

    def finished():
        return steps == num_steps or (max_steps is not None and initial_step + steps >= max_steps)

    steps = rows = loops = 0
    while loops != num_epochs and not finished():
        loops, held = loops + 1, []
        for number, shares in enumerate(zip(*ranks, strict=True), 1):
            held += shares
            if number % accumulation == 0:
                steps, rows, held = steps + 1, rows + len(toy.fingerprints(held)), []
                if finished():
                    break
    assert (plan.steps, plan.epochs, plan.rows, plan.tokens) == (steps, loops, rows, rows * 32)


def test_epochs_count_from_now_so_a_loader_partway_through_one_needs_another_loop():
    loader = make()
    next(iter(loader))
    plan = ml.plan_steps(loader, initial_step=1, num_epochs=2)
    assert (plan.steps, plan.epochs) == (2 * len(loader), 3)


def test_a_finished_run_has_no_steps():
    plan = ml.plan_steps(make(), initial_step=12, max_steps=10, num_epochs=4)
    assert (plan.steps, plan.epochs, plan.rows) == (0, 0, 0)


def test_any_loader_will_do_and_none_is_read():
    batches = count()
    assert ml.plan_steps(batches, num_steps=5).epochs is None
    assert ml.plan_steps(batches, num_epochs=3, steps_per_epoch=5, grad_accum_steps=2).steps == 6
    assert next(batches) == 0
    assert ml.plan_steps([None] * 7, num_epochs=2, steps_per_epoch=4).steps == 8
    endless = make(3, last="wrap", rank=1, world_size=2)
    assert ml.plan_steps(endless, num_steps=50).rows == 2 * len(toy.fingerprints(islice(endless, 50)))


@pytest.mark.parametrize(
    ("loader", "options", "named"),
    [
        (5, {}, "num_steps, max_steps or num_epochs"),
        (count(), {"num_epochs": 1, "num_steps": 4}, "num_epochs=1"),
        ([], {"num_steps": 1}, "loader_or_length is an empty"),
        *((wrong, {"num_steps": 1}, "loader_or_length") for wrong in (0, -1, 2.5, True, "corpus", None, {"a": 1})),
        (5, {"num_steps": 1, "steps_per_epoch": 6}, "steps_per_epoch=6"),
        (5, {"num_steps": 1, "steps_per_epoch": 0}, "steps_per_epoch=0"),
        (5, {"num_steps": 1, "grad_accum_steps": 6}, "grad_accum_steps=6"),
        (5, {"num_steps": 1, "grad_accum_steps": 0}, "grad_accum_steps=0"),
        *(
            (5, {"num_steps": 1, name: wrong}, f"{name}={wrong}")
            for name in ("initial_step", "num_steps", "max_steps", "num_epochs", "steps_per_epoch", "grad_accum_steps")
            for wrong in (-1, 1.5)
        ),
    ],
)
def test_a_wrong_argument_is_named(loader, options, named):
    with pytest.raises(ml.Error, match=named):
        ml.plan_steps(loader, **options)


def test_a_loader_with_less_than_one_batch_is_empty():
    with pytest.raises(ml.Error, match="empty"):
        ml.plan_steps(make(1000), num_steps=1)


def test_the_command_prints_the_plan_of_a_recipe():
    plan = ml.plan_steps(make(rank=0, world_size=2), num_epochs=3, grad_accum_steps=2)
    words = ["plan", str(toy.sample(8).path), "seq_len=32", "batch_size=2", "world_size=2"]
    words += ["--num-epochs", "3", "--grad-accum-steps", "2"]
    assert json.loads(CliRunner().invoke(app, [*words, "--json"]).output) == vars(plan)
    lines = CliRunner().invoke(app, words).output.splitlines()
    assert lines[0].startswith("a step is 8 rows of 32 tokens")
    assert lines[1].split() == ["steps", str(plan.steps)]
