import json
import math
import runpy
import sys
import warnings
from types import SimpleNamespace

import pytest
import torch
import transformers
from accelerate.utils.deepspeed import HfDeepSpeedConfig
from transformers.integrations import deepspeed

import maskloom as ml
from tests import toy
from tests.models import proof
from tests.models.test_configs import new_model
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


def test_a_mix_for_validation_and_a_collator_are_refused(tmp_path):
    with pytest.raises(ml.OptionError, match="never ends"):
        make_trainer(tmp_path, make_model(), None).evaluate(make_loader(4, mix()))
    with pytest.raises(ml.OptionError, match="data_collator would not be applied"):
        train(tmp_path, make_loader(4), max_steps=1, extras={"data_collator": list})


# nn.DataParallel


class CpuDataParallel(torch.nn.DataParallel):
    """Torch's own forward, scatter and gather. Only the copies between devices are replaced."""

    replicas = 4

    def __init__(self, module):
        torch.nn.Module.__init__(self)
        self.module, self.dim, self.device_ids = module, 0, list(range(self.replicas))
        self.output_device = self.src_device_obj = torch.device("cpu")

    def replicate(self, module, device_ids):
        return [module] * len(device_ids)

    def parallel_apply(self, replicas, inputs, kwargs):
        return [replica(*own, **named) for replica, own, named in zip(replicas, inputs, kwargs, strict=True)]


@pytest.fixture
def four_gpus(monkeypatch):
    scatter = SimpleNamespace(apply=lambda devices, _, dim, array: array.chunk(len(devices), dim))
    gather = SimpleNamespace(apply=lambda _, dim, *arrays: torch.cat(torch.atleast_1d(arrays), dim))
    monkeypatch.setattr("torch.nn.parallel.scatter_gather.Scatter", scatter)
    monkeypatch.setattr("torch.nn.parallel.scatter_gather.Gather", gather)
    monkeypatch.setattr(torch.nn, "DataParallel", CpuDataParallel)
    monkeypatch.setattr(transformers.TrainingArguments, "n_gpu", CpuDataParallel.replicas)


def bert_pairs():
    return make_model(kind=transformers.BertForPreTraining), {"rows": ml.Pairs()}


def albert_pairs():
    config = transformers.AlbertConfig(vocab_size=256, embedding_size=8, classifier_dropout_prob=0.0, **runs.SIZES)
    return transformers.AlbertForPreTraining(config), {"rows": ml.Pairs(), "layout": ml.layouts.HuggingFace(config)}


def packed_bert():
    model = make_model()
    return model, {"rows": ml.Sentences(pack=True), "layout": ml.layouts.HuggingFace(model.config)}


def check_against_one_device(folder, make, filler, **options):
    """One batch of all the rows, and `filler` more."""

    def fresh():
        torch.manual_seed(0)
        return make()

    model, recipe = fresh()
    data = toy.sample(3) if "pairs" in make.__name__ else corpus(9)
    rows = make_loader(1, data, **recipe).num_rows
    loss = model(**make_loader(rows, data, **{**recipe, "framework": "torch"}).batch_at(0)).loss
    loss.backward()
    torch.optim.SGD(model.parameters(), lr=1.0).step()
    loader, ours = make_loader(rows + filler, data, last="pad", **recipe), fresh()[0]
    plain = {"optim": "sgd", "learning_rate": 1.0, "max_grad_norm": 0, "gradient_accumulation_steps": 1}
    trainer = make_trainer(folder, ours, loader, max_steps=1, **plain, **options)
    assert trainer.evaluate(loader)["eval_loss"] == pytest.approx(loss.item(), rel=1e-5)
    assert trainer.train().training_loss == pytest.approx(loss.item(), rel=1e-5)
    assert isinstance(trainer.model_wrapped, torch.nn.DataParallel)
    assert weights(ours) == pytest.approx(weights(model), abs=1e-4)


REPLICATED = [bert, bert_pairs, albert_pairs, packed_bert, packed_modernbert, packed_gpt2, plain_gpt2]


@pytest.mark.parametrize("filler", [0, 13])
@pytest.mark.parametrize("make", REPLICATED)
def test_replicas_give_the_loss_and_gradients_of_one_device(tmp_path, four_gpus, make, filler):
    check_against_one_device(tmp_path, make, filler)


@pytest.mark.skipif(torch.cuda.device_count() < 2, reason="needs two GPUs")
@pytest.mark.parametrize("make", REPLICATED)
def test_replicas_on_gpus_give_the_loss_and_gradients_of_one_device(tmp_path, make):
    check_against_one_device(tmp_path, make, 13, use_cpu=False)


@pytest.mark.parametrize("batch_size", [2, 5, 12])
def test_replicas_evaluate_every_row_when_there_are_fewer_rows_than_replicas(tmp_path, four_gpus, batch_size):
    whole = make_loader(13, corpus(13)).batch_at(0)
    expected = {"loss": make_model()(**whole).loss.item(), "rows": 13, "targets": (whole["labels"] >= 0).sum().item()}
    assert runs.validate(tmp_path, batch_size)[0] == pytest.approx(expected)


def test_replicas_weigh_accumulated_batches_and_a_users_own_loss(tmp_path, request):
    def function(outputs, labels, num_items_in_batch):
        logits = outputs.logits.flatten(0, 1)
        return torch.nn.functional.cross_entropy(logits, labels.flatten(), reduction="sum") / num_items_in_batch

    class Own(ml.hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, return_dict=False)[0]

    def step(**options):
        torch.manual_seed(0)
        model = transformers.BertForMaskedLM(make_model().config)
        return runs.one_sgd_step(tmp_path, make_loader(6), model, **options)

    plain, smoothed = step(), step(label_smoothing_factor=0.1)
    request.getfixturevalue("four_gpus")
    for options in ({}, {"kind": Own}, {"extras": {"compute_loss_func": function}}):
        assert step(**options) == pytest.approx(plain, abs=1e-5)
    assert step(label_smoothing_factor=0.1) == pytest.approx(smoothed, abs=1e-5)


def test_replicas_share_the_loaders_batch_in_logs_and_metrics(tmp_path, four_gpus):
    extras = {"compute_metrics": lambda prediction: {"losses": len(prediction.losses)}}
    _, trainer = train(tmp_path, make_loader(8), max_steps=1, extras=extras, include_for_metrics=["loss"])
    args = trainer.args
    assert (args.per_device_train_batch_size, args.train_batch_size, trainer.state.train_batch_size) == (2, 8, 8)
    assert trainer.get_total_train_batch_size(args) == 16
    with pytest.raises(ml.OptionError, match="multiple of the 4 GPUs"):
        trainer.evaluate(make_loader(5, corpus(13)))
    metrics = trainer.evaluate(make_loader(4, corpus(13)))
    assert (metrics["eval_losses"], args.eval_batch_size) == (13, 4)
    assert metrics["eval_samples_per_second"] / metrics["eval_steps_per_second"] == pytest.approx(13 / 4, rel=0.02)


def test_batches_that_replicas_cannot_split_are_refused_with_how_to_launch(tmp_path, four_gpus):
    model = proof.small_model("bert", False, "lengths")
    for layout in ("varlen", proof.layout_for(model)):
        loader = make_loader(4, rows=ml.Sentences(pack=True), layout=layout)
        trainer = make_trainer(tmp_path, model, loader, validation=loader)
        for run in (trainer.train, trainer.evaluate):
            with pytest.raises(ml.OptionError, match=r"cu_seq_lens_q.*torchrun.*CUDA_VISIBLE_DEVICES"):
                run()


def test_losses_that_replicas_cannot_weigh_are_refused(tmp_path, four_gpus):
    class Tuples(ml.hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, return_dict=False)[0]

    class Scaled(ml.hf.Trainer):
        loss_is_scaled_for_ga = True

    model, recipe = bert_pairs()
    with pytest.raises(ml.OptionError, match=r"seq_relationship_logits.*torchrun"):
        make_trainer(tmp_path, model, make_loader(4, toy.sample(8), **recipe), kind=Tuples).train()
    with pytest.raises(ml.OptionError, match=r"num_items_in_batch.*torchrun"):
        train(tmp_path, make_loader(4), kind=Scaled)


# Packed rows and the real model


def train_packed(folder, model, layout=None, pack=True, **options):
    objective = ml.Causal() if model.can_generate() else ml.MLM()
    recipe = {"rows": ml.Sentences(pack=pack), "objective": objective}
    loader = make_loader(2, layout=layout or ml.layouts.HuggingFace(model.config), **recipe)
    return make_trainer(folder, model, loader, max_steps=1, **options).train().global_step


def test_a_model_of_an_unknown_type_is_tried_before_it_is_trained(tmp_path):
    assert train_packed(tmp_path, new_model()) == 1
    with pytest.raises(ml.OptionError, match=r"change with its neighbours.*pack=False"):
        train_packed(tmp_path, new_model(leaky=True))
    assert train_packed(tmp_path, new_model(leaky=True), "hf", pack=False) == 1


@pytest.mark.parametrize(("layout", "pack"), [("varlen", True), ("varlen", False), ("segments", True)])
def test_boundaries_that_the_model_ignores_are_refused(tmp_path, layout, pack):
    model = proof.small_model("llama", True)
    with pytest.raises(ml.OptionError, match=r"change with its neighbours.*HuggingFace\(model.config\)"):
        train_packed(tmp_path, model, layout, pack, use_cache=True)
    assert train_packed(tmp_path, model, None, pack, use_cache=True) == 1


def test_varlen_trains_where_the_model_keeps_its_sequences_apart(tmp_path):
    assert train_packed(tmp_path, proof.small_model("llama", True, "lengths"), "varlen", use_cache=True) == 1
    assert train_packed(tmp_path, proof.small_model("llama", True), "varlen") == 1  # by its position_ids


def test_a_trainer_that_calls_the_model_in_its_own_way_is_only_warned(tmp_path):
    class Own(ml.hf.Trainer):
        def compute_loss(self, model, inputs, **_):
            return model(**inputs, use_cache=False).loss

    with pytest.warns(ml.DataWarning, match="may not keep sequences apart"):
        assert train_packed(tmp_path, proof.small_model("llama", True), "varlen", use_cache=True, kind=Own) == 1


def test_a_layout_made_for_another_model_is_held_to_the_real_one(tmp_path):
    with pytest.raises(ml.OptionError, match=r"other logits than it does alone.*model\.config"):
        train_packed(tmp_path, proof.small_model("mistral", True), ml.layouts.HuggingFace(transformers.LlamaConfig()))
    loader = make_loader(2, objective=ml.Causal())
    with pytest.raises(ml.OptionError, match="an encoder's"):
        make_trainer(tmp_path, make_model(), loader).get_train_dataloader()


@pytest.mark.parametrize("pack", [False, True])
def test_electras_discriminator_is_not_trained_on_token_ids(tmp_path, pack):
    generator = proof.small_model("electra", False)
    with pytest.raises(ml.OptionError, match="ElectraForMaskedLM"):
        train_packed(tmp_path, transformers.ElectraForPreTraining(generator.config), pack=pack)
    assert train_packed(tmp_path, generator, pack=pack) == 1


@pytest.mark.parametrize(("options", "dtype"), [({}, torch.float64), ({"dtype": "float32"}, torch.float32)])
def test_masks_follow_a_model_that_was_cast_unless_a_dtype_was_given(tmp_path, options, dtype):
    model, seen = proof.small_model("modernbert", False).double(), set()
    model.register_forward_pre_hook(
        lambda module, _, batch: seen.update(mask.dtype for mask in batch["attention_mask"].values()), with_kwargs=True
    )
    train_packed(tmp_path, model, ml.layouts.HuggingFace(model.config, **options))
    assert seen == {dtype}


# Versions of transformers


def test_transformers_4_is_refused_by_its_version(monkeypatch):
    monkeypatch.setattr("transformers.__version__", "4.57.1")
    monkeypatch.setitem(sys.modules, "maskloom.hf.trainer", None)  # importing it would fail in another way
    with pytest.raises(ml.Error, match=r"needs transformers 5, and 4\.57\.1 is installed"):
        runpy.run_path(ml.hf.__file__)


def test_an_overridden_method_that_has_gone_is_an_error(tmp_path, monkeypatch):
    base = ml.hf.Trainer.__base__
    overridden = {name for name in vars(ml.hf.Trainer) if name in vars(base) and not name.startswith("__")}
    assert {"compute_loss", "_inner_training_loop"} < overridden
    for name in overridden:
        with monkeypatch.context() as patch:
            patch.delattr(base, name)
            with pytest.raises(ml.Error, match=f"has no {name},"):
                ml.hf.Trainer()


# DeepSpeed


@pytest.fixture
def deepspeed_config(monkeypatch):
    class Config(deepspeed.HfTrainerDeepSpeedConfig, HfDeepSpeedConfig):
        """Transformers gives its class this base only where DeepSpeed is installed."""

    monkeypatch.setattr(deepspeed, "dep_version_check", lambda _: None)
    yield Config
    deepspeed.unset_hf_deepspeed_config()


@pytest.mark.parametrize(("micro", "step"), [("auto", "auto"), (3, "auto"), (3, 6), (8, "auto")])
def test_deepspeeds_sizes_are_the_loaders(tmp_path, deepspeed_config, micro, step):
    args = transformers.TrainingArguments(tmp_path, gradient_accumulation_steps=2, use_cpu=True, report_to="none")
    # What TrainingArguments does with deepspeed=, short of the plugin that needs DeepSpeed itself.
    args.deepspeed = {"train_micro_batch_size_per_gpu": micro, "train_batch_size": step}
    args.hf_deepspeed_config = config = deepspeed_config(args.deepspeed)
    config.trainer_config_process(args)
    model = ml.hf.Trainer(make_model(), args, train_dataset=make_loader(3)).model
    if micro == 8:
        with pytest.raises(ValueError, match=r"per_gpu=8 vs .*loader's batch_size\)=3"):
            config.trainer_config_finalize(args, model, 1)
    else:
        config.trainer_config_finalize(args, model, 1)
        assert (config.config["train_micro_batch_size_per_gpu"], config.config["train_batch_size"]) == (3, 6)


def test_a_launchers_deepspeed_config_is_resolved_with_the_loaders_size(tmp_path, deepspeed_config, monkeypatch):
    config = deepspeed_config({"train_micro_batch_size_per_gpu": "auto", "train_batch_size": "auto"})
    create = transformers.Trainer.create_accelerator_and_postprocess

    def create_and_resolve(trainer):
        create(trainer)
        config.trainer_config_process(trainer.args)

    monkeypatch.setattr(transformers.Trainer, "create_accelerator_and_postprocess", create_and_resolve)
    make_trainer(tmp_path, make_model(), make_loader(3))
    assert (config.config["train_micro_batch_size_per_gpu"], config.config["train_batch_size"]) == (3, 6)


# The saved tokenizer


def test_checkpoints_and_saved_models_fill_masks_in_a_pipeline(tmp_path):
    with warnings.catch_warnings():
        warnings.simplefilter("error", ml.DataWarning)
        model, trainer = train(tmp_path, make_loader(4), max_steps=1, **EVERY_STEP)
    trainer.save_model()
    assert trainer.data_collator is transformers.default_data_collator
    ids = torch.tensor([[toy.CLS, 7, 205, toy.MASK, toy.SEP]])
    model = transformers.BertForMaskedLM.from_pretrained(tmp_path)
    best = model(ids).logits[0, 3].topk(5).indices.tolist()
    for folder in (tmp_path, tmp_path / "checkpoint-1"):
        answers = transformers.pipeline("fill-mask", str(folder), device="cpu")("w7p205 [MASK]")
        assert [(answer["token"], answer["token_str"]) for answer in answers] == [
            (id, toy.VOCABULARY[id]) for id in best
        ]
        assert ml.Tokenizer(folder) == toy.tokenizer()


def roberta():
    config = transformers.RobertaConfig(vocab_size=256, max_position_embeddings=34, pad_token_id=1, **runs.SIZES)
    return transformers.RobertaForMaskedLM(config), {}


@pytest.mark.parametrize(("make", "longest"), [(bert, 32), (roberta, 32), (plain_gpt2, 1024)])
def test_the_saved_tokenizer_cuts_text_to_what_the_model_takes(tmp_path, make, longest):
    model, recipe = make()
    make_trainer(tmp_path, model, make_loader(4, **recipe)).save_model()
    inputs = transformers.AutoTokenizer.from_pretrained(tmp_path)("w9 " * 2000, truncation=True, return_tensors="pt")
    assert model.eval()(**inputs).logits.shape[1] == longest
    assert ("token_type_ids" in inputs) == (make is not plain_gpt2)


def test_a_users_tokenizer_is_kept_and_one_of_another_vocabulary_is_replaced(tmp_path):
    def save(folder, **extras):
        make_trainer(tmp_path, make_model(), make_loader(4), extras=extras).save_model(tmp_path / folder)
        return transformers.AutoTokenizer.from_pretrained(tmp_path / folder)

    own = save("first")
    own.model_max_length = 7
    assert save("given", processing_class=own).model_max_length == 7
    own.save_pretrained(tmp_path / "there")
    assert save("there").model_max_length == 7
    path = tmp_path / "there" / "tokenizer.json"
    path.write_text(path.read_text().replace('"w9"', '"other"'))
    assert save("there").tokenize("w9") == ["w9"]
