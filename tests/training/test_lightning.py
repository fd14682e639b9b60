import pytest

import maskloom as ml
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
