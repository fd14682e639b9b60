import json
import math

import pytest
import torch
import transformers

import maskloom as ml
from tests import toy
from tests.training import runs
from tests.training.runs import STEPS, StopAt, corpus, in_steps, make_loader, make_model, make_trainer, weights

EVERY_STEP = {"save_strategy": "steps", "save_steps": 1}


def mix():
    return ml.Mix({"a": (corpus(20, 1), 2), "b": (corpus(9, 2), 1)})


def train(folder, loader, checkpoint=None, callbacks=None, **options):
    model = make_model(dropout=0.1)
    trainer = make_trainer(folder, model, loader, callbacks, **options)
    trainer.train(resume_from_checkpoint=checkpoint and str(folder / f"checkpoint-{checkpoint}"))
    return model, trainer


@pytest.mark.parametrize(
    ("data", "limit", "steps"),
    [(lambda: corpus(30), {"max_steps": 7}, 7), (lambda: corpus(30), {"max_steps": -1}, 9), (mix, {"max_steps": 4}, 4)],
    ids=["steps", "epochs", "mix"],
)
def test_every_checkpoint_resumes_to_the_same_weights(tmp_path, data, limit, steps):
    whole, trainer = train(tmp_path, make_loader(4, data()), **limit, **EVERY_STEP)
    assert in_steps(whole.seen) == runs.reference_steps(steps, data=data())
    for step in range(1, steps + 1):
        resumed, again = train(tmp_path, make_loader(4, data()), step, **limit)
        assert resumed.seen == whole.seen[2 * step :]
        assert weights(resumed) == weights(whole)
        assert (again.state.global_step, again.state.epoch) == (steps, trainer.state.epoch)


@pytest.mark.parametrize(("rows", "accumulation", "epochs"), [(17, 2, 1), (17, 3, 2), (6, 6, 3)])
def test_it_takes_the_planned_steps(tmp_path, rows, accumulation, epochs):
    loader = make_loader(1, corpus(rows), framework="numpy")
    plan = ml.plan_steps(loader, num_epochs=epochs, grad_accum_steps=accumulation)
    options = {"max_steps": -1, "num_train_epochs": epochs, "gradient_accumulation_steps": accumulation}
    model, trainer = train(tmp_path, loader, **options)
    assert (trainer.state.global_step, len(model.seen), loader.epoch) == (plan.steps, plan.rows, epochs)


@pytest.mark.parametrize(("batch_size", "steps"), [(1, 3 + 9 + 21), (7, 3 + 1 + 3), (10, 3 + 0 + 2)])
def test_with_another_step_size_it_finishes_its_epochs_from_the_position(tmp_path, batch_size, steps):
    limit = {"max_steps": -1, "num_train_epochs": 2}
    train(tmp_path, make_loader(4), callbacks=[StopAt(3)], **limit)
    loader = make_loader(batch_size)
    model, trainer = train(tmp_path, loader, 3, **limit)
    every = make_loader(84, last="wrap").batch_at(0)
    every, size = runs.row_names(every["input_ids"], every["labels"]), 2 * batch_size
    assert [row for batch in model.seen for row in batch] == every[24:][: 18 // size * size] + every[42:][
        : 42 // size * size
    ]
    assert (trainer.state.global_step, trainer.state.epoch, loader.position) == (steps, 2, 84)


def test_it_starts_where_the_loader_stands(tmp_path):
    loader = make_loader(4)
    loader.seek(5 * 42 + 16)
    whole, _ = train(tmp_path, loader, max_steps=-1, num_train_epochs=2, **EVERY_STEP)
    assert in_steps(whole.seen) == runs.reference_steps(35)[27:]
    resumed, _ = train(tmp_path, make_loader(4), 3, max_steps=-1, num_train_epochs=2)
    assert weights(resumed) == weights(whole)


def test_a_checkpoint_saved_within_a_step_holds_the_position_before_it(tmp_path):
    class Interrupt(transformers.TrainerCallback):
        def on_pre_optimizer_step(self, args, state, control, **_):
            if state.global_step == 2:
                trainer._save_checkpoint(trainer.model, None)  # what enable_jit_checkpoint does on SIGTERM

    trainer = make_trainer(tmp_path, make_model(), make_loader(4), [Interrupt()], max_steps=3)
    trainer.train()
    assert json.loads((tmp_path / "checkpoint-2" / "loader_state.json").read_text())["position"] == 16


def test_a_checkpoint_without_this_loaders_position_is_refused_unless_told(tmp_path):
    train(tmp_path, make_loader(4), callbacks=[StopAt(3)])
    with pytest.raises(ml.StateError, match=r"loader_state.json: .*seed was 0 and is now 1.*ignore_data_skip"):
        train(tmp_path, make_loader(4, seed=1), 3)
    path = tmp_path / "checkpoint-3" / "loader_state.json"
    for content in (path.read_bytes()[:-9], b"[]", b"\xff\xfe\x00", b"", b"[" * 100_000, None):
        path.unlink() if content is None else path.write_bytes(content)
        with pytest.raises(ml.StateError, match=r"loader_state.json.*ignore_data_skip"):
            train(tmp_path, make_loader(4), 3)
    model, _ = train(tmp_path, make_loader(4, seed=1), 3, ignore_data_skip=True)
    assert in_steps(model.seen) == runs.reference_steps(STEPS - 3, seed=1)


def bert():
    return make_model(), {}


def packed_modernbert():
    sizes = {**runs.SIZES, "num_hidden_layers": 2, "local_attention": 4, "global_attn_every_n_layers": 2}
    ids = {f"{role}_token_id": 0 for role in ("pad", "bos", "eos", "cls", "sep")}
    model = transformers.ModernBertForMaskedLM(transformers.ModernBertConfig(vocab_size=256, **sizes, **ids))
    return model, {"rows": ml.Sentences(pack=True), "layout": ml.layouts.HuggingFace(model.config)}


def packed_gpt2():
    quiet = {"resid_pdrop": 0, "embd_pdrop": 0, "attn_pdrop": 0, "bos_token_id": 0, "eos_token_id": 0}
    model = transformers.GPT2LMHeadModel(
        transformers.GPT2Config(vocab_size=256, n_embd=8, n_layer=1, n_head=1, **quiet)
    )
    layout = ml.layouts.HuggingFace(model.config)
    return model, {"rows": ml.Chunks(pack=True), "objective": ml.Causal(), "layout": layout, "framework": "numpy"}


def plain_gpt2():
    return packed_gpt2()[0], {"objective": ml.Causal()}


@pytest.mark.parametrize("make", [bert, packed_modernbert, packed_gpt2, plain_gpt2])
def test_accumulation_and_validation_weigh_batches_by_their_targets(tmp_path, make):
    def fresh():
        torch.manual_seed(0)
        return make()

    model, recipe = fresh()
    loader = make_loader(1, corpus(9), **recipe)
    whole = make_loader(loader.num_rows, corpus(9), **{**recipe, "framework": "torch"}).batch_at(0)
    assert len(set((whole["labels"] != -100).sum(dim=1).tolist())) > 1
    loss = model(**whole).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    ours = runs.one_sgd_step(tmp_path, loader, fresh()[0], gradient_accumulation_steps=loader.num_rows)
    assert ours == pytest.approx(weights(model), abs=1e-5)
    metrics = make_trainer(tmp_path, fresh()[0], None).evaluate({"held": make_loader(4, corpus(9), **recipe)})
    assert metrics["eval_held_loss"] == pytest.approx(loss.item())


def test_a_subclass_or_function_that_computes_the_loss_is_weighed_alike(tmp_path):
    def summed(outputs, labels):
        return torch.nn.functional.cross_entropy(outputs.logits.flatten(0, 1), labels.flatten(), reduction="sum")

    class Own(ml.hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return summed(model(**inputs), inputs["labels"]) / (inputs["labels"] >= 0).sum()

    def function(outputs, labels, num_items_in_batch):
        return summed(outputs, labels) / num_items_in_batch

    def step(**options):
        model = transformers.BertForMaskedLM(make_model().config)
        return runs.one_sgd_step(tmp_path, make_loader(2), model, **options)

    assert step(kind=Own) == pytest.approx(step(), abs=1e-5)
    assert step(extras={"compute_loss_func": function}) == pytest.approx(step(), abs=1e-5)


def test_pairs_train_and_validate_with_both_heads(tmp_path):
    model = make_model(kind=transformers.BertForPreTraining)
    loader, validation = (make_loader(4, toy.sample(8), rows=ml.Pairs(), last="pad") for _ in range(2))
    trainer = make_trainer(tmp_path, model, loader, validation=validation, eval_strategy="steps", eval_steps=3)
    trainer.train()
    losses = [entry["eval_loss"] for entry in trainer.state.log_history if "eval_loss" in entry]
    assert math.inf > losses[0] > losses[1] > losses[2]


def test_predictions_are_of_every_row_and_no_filler(tmp_path):
    loader = make_loader(4, corpus(13), shuffle=False)
    labels = make_trainer(tmp_path, make_model(), None).predict(loader).label_ids
    assert labels.tolist() == make_loader(13, corpus(13), shuffle=False).batch_at(0)["labels"].tolist()
    assert (loader.position, loader.last) == (0, "drop")


def test_metrics_by_the_batch_learn_which_is_the_last(tmp_path):
    calls = []

    def metrics(prediction, compute_result):
        calls.append((len(prediction.label_ids), compute_result))
        return {}

    trainer = make_trainer(tmp_path, make_model(), None, extras={"compute_metrics": metrics}, batch_eval_metrics=True)
    trainer.evaluate(make_loader(4, corpus(9), epoch=3))
    assert calls == [(4, False), (4, False), (1, True)]


def test_other_datasets_train_as_under_the_base_class(tmp_path):
    batch = make_loader(20).batch_at(0)
    rows = [{name: array[row] for name, array in batch.items()} for row in range(20)]
    ours, theirs = (train(tmp_path, rows, kind=kind)[0] for kind in (ml.hf.Trainer, transformers.Trainer))
    assert weights(ours) == weights(theirs) != weights(make_model())


@pytest.mark.parametrize(
    ("recipe", "options", "message"),
    [
        ({}, {"kind": transformers.Trainer, "per_device_train_batch_size": 1}, "ml.hf.Trainer"),
        ({}, {"kind": transformers.Trainer}, "ml.hf.Trainer"),
        ({}, {"auto_find_batch_size": True}, "auto_find_batch_size"),
        ({}, {"gradient_accumulation_steps": 11}, "more than the 10 batches"),
        ({"epoch": 0}, {}, "epoch="),
        ({"layout": "bert"}, {}, 'layout="hf"'),
        ({"rank": 1, "world_size": 2}, {}, "between 2 ranks"),
    ],
)
def test_what_would_train_wrongly_is_refused(tmp_path, recipe, options, message):
    with pytest.raises(ml.OptionError, match=message):
        train(tmp_path, make_loader(4, **recipe), **options)


def test_a_mix_is_refused_for_validation_and_a_collator_is_reported(tmp_path):
    with pytest.raises(ml.OptionError, match="never ends"):
        make_trainer(tmp_path, make_model(), None).evaluate(make_loader(4, mix()))
    with pytest.warns(ml.DataWarning, match="data_collator is not applied"):
        train(tmp_path, make_loader(4), max_steps=1, extras={"data_collator": list})
