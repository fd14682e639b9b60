import copy
import json
import multiprocessing
import pickle
from itertools import islice

import pytest
import torch
from accelerate.data_loader import prepare_data_loader
from torch.utils.data import DataLoader, IterableDataset
from torchdata.stateful_dataloader import StatefulDataLoader

import maskloom as ml
from tests import toy

pytestmark = pytest.mark.filterwarnings("ignore:This DataLoader will create", "ignore:os.fork", "ignore:.set_vital")
WAYS = [(0, False), (1, False), (2, False), (3, False), (1, True), (3, True)]
each_way = pytest.mark.parametrize(("workers", "persistent"), WAYS)


def make(data=None, batch_size=4, **options):
    return ml.Loader(data or toy.sample(12), 32, batch_size, **options)


def around(loader, workers, persistent=False, **options):
    return DataLoader(loader, batch_size=None, num_workers=workers, persistent_workers=persistent, **options)


def take(source, count=None):
    return [(batch["input_ids"].tolist(), batch["labels"].tolist()) for batch in islice(source, count)]


def journey(loader, source):
    """What a loop sees through whole epochs, breaks and moves."""
    length, seen = len(source), []
    for count in (None, None, 3, 2, None, length, length - 1, None):
        seen += [take(source, count), loader.state_dict()]
    for epoch in (7, 7, 1):
        loader.set_epoch(epoch)
        seen += [take(source, 2), loader.position]
    loader.seek(4 * loader.num_rows - 1)
    return [*seen, take(source), take(source, 1), loader.position]


@each_way
def test_any_workers_give_the_batches_and_positions_of_the_loader_alone(workers, persistent):
    alone, inside = make(), make(framework="torch")
    assert len(alone) > 6
    assert journey(inside, around(inside, workers, persistent)) == journey(alone, alone)


@pytest.mark.parametrize("options", [{"last": "pad", "rank": 1, "world_size": 2}, {"last": "short", "batch_size": 30}])
def test_so_it_is_with_a_last_batch_and_with_more_workers_than_batches(options):
    alone, inside = make(**options), make(**options)
    assert journey(inside, around(inside, 3, True)) == journey(alone, alone)


def test_spawned_workers_follow_too_and_learn_the_rank_of_the_process_group(monkeypatch):
    # Stands in for the group alone: the tests under training/ use real ones, with forked workers.
    for module in ("frameworks.ranks", "integrations.link"):
        monkeypatch.setattr(f"maskloom.{module}.framework_ranks", lambda: (1, 2))
    alone, inside = make(batch_size=2, rank=1, world_size=2), make(batch_size=2)
    assert journey(inside, around(inside, 2, True, multiprocessing_context="spawn")) == journey(alone, alone)


def test_a_state_saved_at_any_step_resumes_under_other_workers():
    whole, loader, resumed = make(), make(), make()
    expected, source = take(whole) + take(whole), around(resumed, 2, True)
    for step, _ in enumerate(around(loader, 3), 1):
        resumed.load_state_dict(json.loads(json.dumps(loader.state_dict())))
        assert take(source, 1) == expected[step : step + 1]
    assert step == len(loader)


def test_persistent_workers_follow_a_mix_whose_weights_changed():
    def mixed(weight):
        return make(ml.Mix({"a": (toy.sample(12), weight), "b": (toy.sample(9, seed=1), 1)}))

    earlier, alone, inside = mixed(5), mixed(1), mixed(1)
    take(earlier, 7)
    source = around(inside, 2, True)
    assert take(source, 3) == take(alone, 3)
    for loader in (alone, inside):
        loader.load_state_dict(earlier.state_dict())
    assert take(source, 5) + take(source, 4) == take(alone, 9)
    assert inside.state_dict() == alone.state_dict()


@pytest.mark.parametrize("persistent", [False, True])
def test_a_fixed_epoch_is_replayed(persistent):
    source, expected = around(make(epoch=2), 2, persistent), take(make(epoch=2))
    assert [take(source, 3), take(source), take(source)] == [expected[:3], expected, expected]


def test_values_that_are_not_arrays_arrive_as_they_are():
    options = {"rows": ml.Sentences(pack=True), "layout": "varlen"}
    batch, expected = next(iter(around(make(**options), 1))), make(**options).batch_at(0)
    assert batch["max_length_q"] == expected["max_length_q"]
    assert batch["cu_seq_lens_q"].tolist() == expected["cu_seq_lens_q"].tolist()


def test_workers_end_with_their_loop_and_the_loader_goes_on_without_them():
    before, loader, expected = set(multiprocessing.active_children()), make(), take(make())
    assert take(around(loader, 2), 2) == expected[:2]
    assert set(multiprocessing.active_children()) <= before
    assert take(pickle.loads(pickle.dumps(loader))) == take(loader) == expected[2:]


def test_a_move_in_the_middle_of_the_workers_loop_is_an_error_and_not_ignored():
    loader = make()
    batches = iter(around(loader, 1))
    next(batches)
    loader.set_epoch(3)
    with pytest.raises(ml.StateError, match="Start a new loop"):
        next(batches)
    batches._shutdown_workers()
    assert loader.position == 3 * loader.num_rows


def test_a_worker_reports_its_error_and_no_batch_is_skipped():
    def fragile(tokens, *_):
        return tokens, tokens + 0 // int(tokens[1] - 8)

    loader = make(toy.corpus([[[id]] for id in range(5, 15)]), 1, objective=ml.Custom(fragile), shuffle=False)
    batches = iter(around(loader, 2))
    with pytest.raises(ZeroDivisionError):
        list(batches)
    batches._shutdown_workers()  # left to the garbage collector, this waits five seconds for each
    assert loader.position <= 3


class Wrapper(IterableDataset):
    def __init__(self, loader):
        self.loader = loader

    def __iter__(self):
        return iter(self.loader)


def test_inside_another_dataset_workers_are_refused_unless_there_is_no_position_to_lose():
    batches = iter(around(Wrapper(make()), 1))
    with pytest.raises(ml.StateError, match="position would be lost"):
        next(batches)
    batches._shutdown_workers()
    alone, inside = make(), make()
    assert take(around(Wrapper(inside), 0), 3) == take(alone, 3)
    assert inside.state_dict() == alone.state_dict()
    source = around(Wrapper(make(epoch=1)), 2, True)
    assert take(source) == take(source) == take(make(epoch=1))


def test_accelerate_may_not_prepare_a_loader_inside_another_dataset():
    for loader in (make(framework="torch"), make(framework="torch", epoch=0, rank=0, world_size=2)):
        with pytest.raises(ml.OptionError, match="register_for_checkpointing"):
            take(prepare_data_loader(around(Wrapper(loader), 0), num_processes=1, process_index=0), 1)
    replaying = around(Wrapper(make(framework="torch", epoch=0)), 0)
    assert take(prepare_data_loader(replaying, num_processes=1, process_index=0)) == take(make(epoch=0))


def test_a_plain_dataloader_saves_and_loads_its_loaders_state():
    first, second = around(make(), 1), around(make(), 0)
    take(first, 2)
    second.load_state_dict(first.state_dict())
    assert take(second) == take(make())[2:]
    assert not hasattr(DataLoader, "state_dict")


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ({}, {"batch_size": 8}, "batch_size=None"),
        ({}, {"batch_size": None, "num_workers": 2, "in_order": False}, "in_order"),
        ({"framework": "torch", "device": "meta"}, {"batch_size": None, "num_workers": 1}, "num_workers=0"),
    ],
)
def test_a_dataloader_that_would_be_wrong_is_refused(recipe, options, message):
    with pytest.raises(ml.OptionError, match=message):
        DataLoader(make(**recipe), **options)


def test_loops_written_for_a_dataloader_find_a_sampler_and_a_length():
    loader = make()
    loader.sampler.set_epoch(2)
    assert loader.epoch == 2
    assert isinstance(loader, torch.utils.data.IterableDataset)
    assert ml.plan_steps(around(loader, 0), num_epochs=1) == ml.plan_steps(loader, num_epochs=1)


def test_paddles_launcher_names_the_rank_unless_torchs_does(monkeypatch):
    monkeypatch.setenv("PADDLE_TRAINER_ID", "2")
    monkeypatch.setenv("PADDLE_TRAINERS_NUM", "3")
    assert (make().rank, make().world_size) == (2, 3)
    monkeypatch.setenv("RANK", "1")
    monkeypatch.setenv("WORLD_SIZE", "2")
    assert (make().rank, make().world_size) == (1, 2)


def stateful(loader, workers, persistent=False, **options):
    return StatefulDataLoader(loader, batch_size=None, num_workers=workers, persistent_workers=persistent, **options)


def take_across_epochs(source, count):
    seen = []
    while len(seen) < count:
        seen += take(source, count - len(seen))
    return seen


@pytest.mark.parametrize(
    ("workers", "persistent", "every"),
    [(0, False, 1), (1, False, 1), (2, True, 1), (2, False, 3), pytest.param(3, False, 1, marks=pytest.mark.interop)],
)
def test_a_stateful_dataloader_resumes_at_every_step_of_two_epochs(workers, persistent, every):
    def source(loader):
        return stateful(loader, workers, persistent, snapshot_every_n_steps=every)

    length, unbroken, states = len(make(batch_size=8)), source(make(batch_size=8)), []
    expected = take_across_epochs(make(batch_size=8), 4 * length)
    states.append((0, copy.deepcopy(unbroken.state_dict())))
    for epoch in range(2):
        for step, batch in enumerate(unbroken, epoch * length + 1):
            assert take([batch]) == expected[step - 1 : step]
            states.append((step, copy.deepcopy(unbroken.state_dict())))
        states.append((step, copy.deepcopy(unbroken.state_dict())))
    for step, state in states:
        loader, alone = make(batch_size=8), make(batch_size=8)
        (resumed := source(loader)).load_state_dict(state)
        assert take_across_epochs(resumed, length + 1) == expected[step:][: length + 1], step
        take_across_epochs(alone, step + length + 1)
        assert loader.state_dict() == alone.state_dict()


def test_a_stateful_dataloader_resumes_again_and_again_with_other_batch_sizes_and_weights():
    state, own_state = {}, None
    for weight, batch_size, steps in ((1, 4, 4), (5, 2, 0), (5, 3, 1), (2, 4, 5)):
        mix = ml.Mix({"a": (toy.sample(12), weight), "b": (toy.sample(9, seed=1), 1)})
        source, alone = stateful(make(mix, batch_size), 3), make(mix, batch_size)
        source.load_state_dict(state)
        alone.load_state_dict(own_state or alone.state_dict())
        assert take(source, steps) == take(alone, steps)
        state, own_state = copy.deepcopy(source.state_dict()), alone.state_dict()


def test_a_stateful_dataloaders_state_that_holds_no_position_is_refused():
    in_main = stateful(make(), 0)
    take(in_main, 2)
    (source := stateful(make(), 2)).load_state_dict(in_main.state_dict())
    with pytest.raises(ml.StateError, match="loader's own state_dict"):
        take(source, 1)


class StatefulWrapper(Wrapper):
    def state_dict(self):
        return self.loader.state_dict()

    def load_state_dict(self, state):
        self.loader.load_state_dict(state)


def test_workers_that_are_resumed_behind_the_loaders_back_refuse():
    first, second = (stateful(StatefulWrapper(make(epoch=0)), 1, True) for _ in range(2))
    take(first, 3)
    second.load_state_dict(first.state_dict())
    with pytest.raises(ml.StateError, match="the loader itself"):
        take(second, 1)
    second._iterator._shutdown_workers()


class PassingOn(DataLoader):
    def __iter__(self):
        yield from super().__iter__()


class HoldingBack(DataLoader):
    def __iter__(self):
        batches = super().__iter__()
        held = next(batches)
        for batch in batches:
            yield held
            held = batch
        yield held


@pytest.mark.parametrize("workers", [0, 2])
def test_a_subclass_is_followed_or_refused(workers):
    alone, inside = make(), make()
    assert journey(inside, PassingOn(inside, None, num_workers=workers)) == journey(alone, alone)
    with pytest.raises(ml.OptionError, match=r"HoldingBack.*one for one"):
        take(HoldingBack(make(), None, num_workers=workers), 1)
    assert list(HoldingBack(range(3), None)) == [0, 1, 2]


def test_a_subclass_is_left_as_it_was_and_its_copies_are_followed_too():
    before, source = dict(vars(HoldingBack)), HoldingBack(make(), None)
    assert dict(vars(HoldingBack)) == before and HoldingBack.__iter__.__module__ == __name__
    for copied in (pickle.loads(pickle.dumps(source)), copy.copy(source)):
        assert isinstance(copied, HoldingBack)
        with pytest.raises(ml.OptionError, match="one for one"):
            take(copied, 1)


def test_workers_refuse_a_loop_that_the_loader_did_not_hear_of(monkeypatch):
    def refused(batches):
        with pytest.raises(ml.StateError, match="can't follow"):
            next(batches)
        batches._shutdown_workers()

    loader = make()
    take(source := around(loader, 1, True))
    monkeypatch.delattr(type(source._iterator), "_reset")  # as if torch had renamed it
    refused(iter(source))
    monkeypatch.setattr("maskloom.integrations.dataloader.frames_in", lambda *packages: [])
    refused(iter(around(loader, 1)))
    refused(iter(around(make(), 1)))
