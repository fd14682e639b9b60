import pytest
import torch
from lightning.pytorch.loops import fetchers
from torch.utils.data import DataLoader
from torchdata.stateful_dataloader import StatefulDataLoader

import maskloom as ml
from tests.integrations.test_dataloader import Wrapper
from tests.training import runs
from tests.training.runs import Module, corpus, in_steps, make_lightning, make_loader, weights

STEPS = {"every_n_train_steps": 1}
EPOCHS = {"save_on_train_epoch_end": True}
AFTER_VALIDATION = {"save_on_train_epoch_end": False}


def finite():
    return corpus(18)


def mix():
    return ml.Mix({"a": (corpus(20, 1), 2), "b": (corpus(9, 2), 1)})


@pytest.mark.parametrize("asks_for_steps", [False, True])
@pytest.mark.parametrize(
    ("data", "saving", "limits"),
    [
        (finite, STEPS, {"max_steps": 6}),
        (finite, STEPS, {"max_epochs": 3}),
        (finite, EPOCHS, {"max_steps": 6}),
        (finite, EPOCHS, {"max_epochs": 3}),
        (finite, AFTER_VALIDATION, {"max_epochs": 3}),
        (finite, AFTER_VALIDATION, {"max_epochs": 3, "val_check_interval": 2}),
        (mix, STEPS, {"max_steps": 6}),
        (mix, AFTER_VALIDATION, {"max_steps": 6, "val_check_interval": 4}),
        (mix, EPOCHS, {"max_epochs": 3, "limit_train_batches": 4}),
    ],
)
def test_every_checkpoint_resumes_to_the_same_weights(tmp_path, data, saving, limits, asks_for_steps):
    def fit(saving, checkpoint=None):
        module, validation = Module(asks_for_steps), make_loader(4, corpus(4), epoch=0)
        trainer = make_lightning(tmp_path, saving, num_sanity_val_steps=0, **limits)
        trainer.fit(module, make_loader(4, data()), validation if saving_validates else None, ckpt_path=checkpoint)
        return module.model

    saving_validates = saving is AFTER_VALIDATION
    whole = fit(saving)
    assert in_steps(whole.seen) == runs.reference_steps(6, data=data())
    checkpoints = {int(path.stem.removeprefix("step=")): path for path in tmp_path.glob("*.ckpt")}
    assert len(checkpoints) >= 3
    for step in sorted(checkpoints)[:-1]:
        resumed = fit(None, checkpoints[step])
        assert resumed.seen == whole.seen[2 * step :], step
        assert weights(resumed) == weights(whole)


@pytest.mark.parametrize("data", [finite, mix])
def test_a_checkpoint_saved_after_fitting_holds_the_rows_really_used(tmp_path, data):
    loader, first, second = make_loader(4, data()), Module(), Module()
    trainer = make_lightning(tmp_path, max_steps=1)
    trainer.fit(first, loader)
    trainer.save_checkpoint(tmp_path / "last.ckpt")
    assert loader.position == 8
    make_lightning(tmp_path, max_steps=5).fit(second, make_loader(4, data()), ckpt_path=tmp_path / "last.ckpt")
    assert in_steps(first.model.seen + second.model.seen) == runs.reference_steps(5, data=data())


def test_epochs_cut_short_each_start_a_new_epoch_of_the_loader(tmp_path):
    module = Module()
    make_lightning(tmp_path, max_epochs=3, limit_train_batches=2).fit(module, make_loader(4, finite()))
    assert in_steps(module.model.seen) == runs.reference_steps(6, data=finite())[::2]


def test_the_sanity_check_takes_no_batches_from_the_first_validation(tmp_path):
    class Counting(Module):
        def validation_step(self, batch):
            checking.append(self.trainer.sanity_checking)

    checking, validation = [], make_loader(4)
    make_lightning(tmp_path, max_epochs=1).fit(Counting(), make_loader(4, finite()), validation)
    assert checking == [True] * 2 + [False] * len(validation)


def test_validation_gives_the_same_loss_twice_even_after_a_partial_loop(tmp_path):
    module, validation = Module(), make_loader(4, epoch=0)
    trainer = make_lightning(tmp_path)
    first = trainer.validate(module, validation, verbose=False)
    partial = make_lightning(tmp_path, limit_val_batches=2).validate(module, validation, verbose=False)
    assert trainer.validate(module, validation, verbose=False) == first != partial


@pytest.mark.parametrize("batch_size", [1, 6])
def test_with_another_global_batch_no_row_is_skipped_or_repeated(tmp_path, batch_size):
    first, second, options = Module(), Module(), {"accumulate_grad_batches": 1}
    make_lightning(tmp_path, STEPS, max_steps=4, **options).fit(first, make_loader(3, finite()))
    trainer = make_lightning(tmp_path, max_steps=4 + 30 // batch_size, **options)
    trainer.fit(second, make_loader(batch_size, finite()), ckpt_path=tmp_path / "step=4.ckpt")
    every = make_loader(42, finite(), last="wrap").batch_at(0)
    seen = [row for batch in first.model.seen + second.model.seen for row in batch]
    assert seen == runs.row_names(every["input_ids"], every["labels"])


class Reloading(Module):
    def __init__(self, make):
        super().__init__()
        self.make = make

    def train_dataloader(self):
        return self.make(self.current_epoch)


def in_dataloader(kind, workers):
    return lambda epoch: kind(make_loader(4, finite()), batch_size=None, num_workers=workers)


@pytest.mark.parametrize(
    ("make", "data", "options"),
    [
        (lambda epoch: make_loader(4, finite()), finite, {}),
        (lambda epoch: make_loader(4, finite()), finite, {"reload_dataloaders_every_n_epochs": 2}),
        (lambda epoch: make_loader(4, mix()), mix, {"limit_train_batches": 4}),
        (in_dataloader(DataLoader, 1), finite, {}),
        (in_dataloader(StatefulDataLoader, 0), finite, {}),
        (in_dataloader(StatefulDataLoader, 2), finite, {}),
        (in_dataloader(StatefulDataLoader, 2), finite, {"reload_dataloaders_every_n_epochs": 0}),
    ],
)
@pytest.mark.parametrize("saving", [STEPS, EPOCHS])
@pytest.mark.interop
def test_reloaded_and_stateful_loaders_go_on_and_resume(tmp_path, make, data, options, saving):
    def fit(saving, checkpoint=None):
        module, limits = Reloading(make), {"max_epochs": 3, "reload_dataloaders_every_n_epochs": 1, **options}
        make_lightning(tmp_path, saving, **limits).fit(module, ckpt_path=checkpoint)
        return module.model.seen

    whole = fit(saving)
    assert in_steps(whole) == runs.reference_steps(6, data=data())
    for step in (2, 3) if saving is STEPS else (2,):
        assert fit(None, tmp_path / f"step={step}.ckpt") == whole[2 * step :], step


def test_a_reloaded_loader_of_other_rows_starts_at_the_trainers_epoch(tmp_path):
    def fit(saving, checkpoint=None):
        module = Reloading(lambda epoch: make_loader(4, finite(), seed=epoch % 2))
        trainer = make_lightning(tmp_path, saving, max_epochs=3, reload_dataloaders_every_n_epochs=1)
        trainer.fit(module, ckpt_path=checkpoint)
        return in_steps(module.model.seen)

    even, odd = (runs.reference_steps(6, data=finite(), seed=seed) for seed in (0, 1))
    assert fit(EPOCHS) == even[:2] + odd[2:4] + even[4:]
    assert fit(None, tmp_path / "step=2.ckpt") == odd[2:4] + even[4:]


@pytest.mark.parametrize("asks_for_steps", [False, True])
@pytest.mark.parametrize(("data", "workers"), [(finite, 0), (finite, 1), (mix, 0), (mix, 1)])
def test_a_plain_dataloader_resumes(tmp_path, data, workers, asks_for_steps):
    def fit(saving, checkpoint=None):
        module, source = Module(asks_for_steps), DataLoader(make_loader(4, data()), None, num_workers=workers)
        make_lightning(tmp_path, saving, max_steps=5).fit(module, source, ckpt_path=checkpoint)
        return module.model.seen

    whole = fit(STEPS)
    assert in_steps(whole) == runs.reference_steps(5, data=data())
    for step in (2, 3):
        assert fit(None, tmp_path / f"step={step}.ckpt") == whole[2 * step :], step


def test_a_checkpoint_with_no_position_is_refused_until_the_loader_is_moved(tmp_path):
    def fit(loader, saving=None, checkpoint=None):
        module = Module()
        make_lightning(tmp_path, saving, max_steps=2).fit(module, DataLoader(loader, None), ckpt_path=checkpoint)
        return module.model.seen

    whole, path, loader = fit(make_loader(4, mix()), STEPS), tmp_path / "step=1.ckpt", make_loader(4, mix())
    checkpoint = torch.load(path)
    del checkpoint["loops"]["fit_loop"]["state_dict"]["combined_loader"]  # as version 0.2 left it
    torch.save(checkpoint, path)
    with pytest.raises(ml.StateError, match=r"loader\.seek"):
        fit(loader, None, path)
    loader.seek(8)
    assert fit(loader, None, path) == whole[2:]


def test_a_loader_inside_another_dataset_is_refused_if_checkpoints_are_saved(tmp_path):
    source, module = DataLoader(Wrapper(make_loader(4, finite())), None), Module()
    with pytest.raises(ml.StateError, match="enable_checkpointing=False"):
        make_lightning(tmp_path, STEPS, max_steps=1).fit(Module(), source)
    make_lightning(tmp_path, max_steps=1).fit(module, source)
    assert in_steps(module.model.seen) == runs.reference_steps(1, data=finite())


def test_other_loaders_may_be_wrapped_or_read_during_training(tmp_path):
    class Peeking(Module):
        def on_train_batch_start(self, *_):
            next(iter(other))

    other, validation = make_loader(4), Wrapper(make_loader(4, corpus(4)))
    make_lightning(tmp_path, STEPS, max_epochs=1).fit(Peeking(), make_loader(4, finite()), validation)
    assert other.position == 16


def test_a_batch_in_reserve_is_not_counted_through_workers_either(tmp_path):
    loader = make_loader(4, mix())
    make_lightning(tmp_path, max_steps=2).fit(Module(), DataLoader(loader, None, num_workers=2))
    assert loader.position == 16
    with pytest.raises(ml.OptionError, match="in reserve"):
        make_lightning(tmp_path, max_steps=2).fit(Module(), StatefulDataLoader(loader, None, num_workers=1))


def test_a_lightning_that_works_otherwise_inside_is_an_error(tmp_path, monkeypatch):
    make_lightning(tmp_path, EPOCHS, max_epochs=1).fit(Module(), make_loader(4, finite()))
    trainer = make_lightning(tmp_path, max_epochs=2)
    del trainer.fit_loop._combined_loader_states_to_load
    monkeypatch.setattr(trainer.fit_loop, "on_load_checkpoint", lambda state: None)
    with pytest.raises(ml.StateError, match="version of Lightning"):
        trainer.fit(Module(), make_loader(4, finite()), ckpt_path=tmp_path / "step=2.ckpt")
    monkeypatch.setattr(fetchers._PrefetchDataFetcher.__init__, "__defaults__", (2,))
    with pytest.raises(ml.StateError, match="fetching ahead"):
        make_lightning(tmp_path, max_steps=2).fit(Module(), make_loader(4, mix()))
