"""A loader for a model, and batches that a model would misread."""

import copy
import gc
import json
import weakref

import peft
import pytest
import torch
import transformers as hf

import maskloom as ml
from maskloom.models import configs
from tests import toy
from tests.support import GPT2, PROSE, T5

pytestmark = pytest.mark.filterwarnings("error::maskloom.DataWarning")

SIZES = {"vocab_size": 256, "hidden_size": 16, "intermediate_size": 16, "num_hidden_layers": 1, "pad_token_id": 0}
CAUSAL = {"gpt2", "llama", "mistral", "bloom"}


@pytest.fixture(autouse=True)
def nothing_tried(monkeypatch):
    monkeypatch.setattr(configs, "_checked", set())


def new(kind, **changes):
    torch.manual_seed(0)
    sizes = {**SIZES, "num_attention_heads": 2, "max_position_embeddings": 48, "initializer_range": 0.3, **changes}
    head = hf.AutoModelForCausalLM if kind in CAUSAL else hf.AutoModelForMaskedLM
    return head.from_config(hf.AutoConfig.for_model(kind, **sizes)).eval()


class OwnConfig(hf.BertConfig):
    model_type = "own"


class OwnForMaskedLM(hf.BertForMaskedLM):
    config_class = OwnConfig


class DeafForMaskedLM(OwnForMaskedLM):
    def forward(self, input_ids, attention_mask=None, position_ids=None, **others):
        return super().forward(input_ids, **others)


def own(kind=OwnForMaskedLM):
    return kind(OwnConfig(**SIZES, num_attention_heads=2, max_position_embeddings=48, initializer_range=0.3)).eval()


def tokenizer(vocabulary=toy.VOCABULARY):
    return hf.BertTokenizer(vocab={piece: id for id, piece in enumerate(vocabulary)})


@pytest.mark.parametrize(
    ("kind", "seq_len", "packed"),
    [("bert", 48, True), ("roberta", 47, True), ("deberta-v2", 48, False), ("gpt2", 48, True), ("bloom", 48, False)],
)
def test_a_model_chooses_its_rows_and_takes_them(kind, seq_len, packed):
    model = new(kind)
    loader = ml.Loader(toy.sample(), batch_size=2, model=model)
    assert (loader.seq_len, loader.shape.packed, loader.shape.causal) == (seq_len, packed, kind in CAUSAL)
    batch = next(iter(loader))
    torch.testing.assert_close(ml.hf.loss(model, batch), model(**batch).loss)


def test_t5_gets_spans(tmp_path):
    model = hf.T5ForConditionalGeneration(hf.T5Config(d_model=8, d_ff=8, num_layers=1, decoder_start_token_id=0))
    batch = ml.Loader(ml.build(PROSE[:2], tmp_path / "c", tokenizer=T5), 64, 2, model=model).batch_at(0)
    assert batch["labels"].shape == (2, 14) and ml.hf.loss(model, batch) > 0


def test_what_is_given_stays_and_masks_take_the_models_real_dtype():
    model = torch.compile(new("bert").to(torch.bfloat16))
    loader = ml.Loader(toy.sample(), 16, 2, model=model, objective=ml.MLM(rate=0.5))
    assert loader.seq_len == 16 and loader.objective.rate == 0.5
    assert loader.batch_at(0)["attention_mask"].dtype == torch.bfloat16
    with pytest.raises(ml.OptionError, match="only 48 positions"):
        ml.Loader(toy.sample(), model=model, stages=[ml.Stage(tokens=99), ml.Stage(tokens=99, seq_len=49)])


def test_a_new_type_is_tried_and_neither_changed_nor_kept():
    model = own().train()
    config, seed, alive = copy.deepcopy(model.config), torch.get_rng_state(), weakref.ref(model)
    loader = ml.Loader(toy.sample(), batch_size=2, model=model)
    assert model.training and model.config == config and torch.get_rng_state().equal(seed)
    del model
    gc.collect()
    assert alive() is None and loader.batch_at(0)["attention_mask"].ndim == 4


def test_a_new_type_that_leaks_is_not_packed():
    assert not ml.Loader(toy.sample(), model=own(DeafForMaskedLM)).shape.packed
    with pytest.raises(ml.OptionError, match="can't keep sequences apart"):
        ml.Loader(toy.sample(), model=own(DeafForMaskedLM), rows=ml.Sentences(pack=True))


def test_packed_rows_wait_until_a_new_type_has_been_tried():
    model, options = own(), {"rows": ml.Sentences(pack=True), "batch_size": 2}
    with pytest.raises(ml.OptionError, match="model=model"):
        ml.Loader(toy.sample(), 32, layout=ml.layouts.HuggingFace(model.config), **options).batch_at(0)
    assert model(**ml.Loader(toy.sample(), 32, model=model, **options).batch_at(0)).loss > 0


@pytest.mark.parametrize(("kind", "objective"), [("bert", ml.Causal()), ("gpt2", ml.MLM()), ("llama", ml.Diffusion())])
def test_an_objective_that_does_not_suit_is_refused_wherever_the_model_is_known(kind, objective):
    model, options = new(kind), {"objective": objective, "framework": "torch"}
    for known in ({"model": model}, {"layout": ml.layouts.HuggingFace(model.config)}):
        with pytest.raises(ml.OptionError, match="the objective is"):
            ml.Loader(toy.sample(), 32, 2, **known, **options)
    with pytest.raises(ml.OptionError, match="the objective is"):
        ml.hf.loss(model, ml.Loader(toy.sample(), 32, 2, **options).batch_at(0))


def test_an_objective_of_the_users_own_may_train_a_decoder():
    model, objective = new("gpt2"), ml.Custom(lambda tokens, *_: (tokens, tokens))
    assert ml.hf.loss(
        model, ml.Loader(toy.sample(), 32, 2, model=model, rows=ml.Chunks(), objective=objective).batch_at(0)
    )


@pytest.mark.parametrize("layout", ["varlen", "segments"])
@pytest.mark.parametrize("kind", ["distilbert", "roberta", "deberta-v2"])
def test_the_loss_refuses_a_batch_that_would_leak(kind, layout):
    loader = ml.Loader(toy.sample(), 16, 2, rows=ml.Sentences(pack=True), layout=layout, framework="torch")
    with pytest.raises(ml.OptionError, match="can't keep sequences apart"):
        ml.hf.loss(new(kind), loader.batch_at(0))


def test_the_loss_refuses_masks_that_were_made_for_another_model():
    batch = ml.Loader(toy.sample(), 32, 2, model=new("bert")).batch_at(0)
    with pytest.raises(ml.OptionError, match="can't keep sequences apart"):
        ml.hf.loss(own(DeafForMaskedLM), batch)


LAYERS = {"num_hidden_layers": 2}


@pytest.mark.parametrize(
    ("made_for", "given_to", "fault"),
    [
        (("bert", {}), ("roberta", {}), "positions"),
        (("roberta", {}), ("bert", {}), "positions"),
        (("bert", {}), ("modernbert", {"local_attention": 4, **LAYERS}), "sliding_attention"),
        (("modernbert", {"local_attention": 4, **LAYERS}), ("bert", {}), "no such masks"),
        (("modernbert", {"local_attention": 8, **LAYERS}), ("modernbert", {"local_attention": 4, **LAYERS}), "reach"),
        (("mistral", {"sliding_window": 4, "num_key_value_heads": 2}), ("llama", {}), "full_attention"),
        (("llama", {}), ("mistral", {"sliding_window": 4, "num_key_value_heads": 2}), "sliding_attention"),
    ],
)
def test_the_loss_refuses_a_packed_batch_of_another_proven_model_even_after_its_own(made_for, given_to, fault):
    other, model = (new(kind, **changes) for kind, changes in (made_for, given_to))
    for batch in ml.Loader(toy.sample(), 32, 64, model=model, last="pad"):
        torch.testing.assert_close(ml.hf.loss(model, batch), model(**batch).loss)
    with pytest.raises(ml.OptionError, match=f"not made for this.*{fault}.*model=model"):
        ml.hf.loss(model, ml.Loader(toy.sample(), 32, 2, model=other).batch_at(0))


def test_the_loss_takes_another_models_packed_batch_that_suits_and_a_mask_that_shows_a_prefix():
    batch = ml.Loader(toy.sample(), 32, 2, model=new("bert")).batch_at(0)
    assert ml.hf.loss(new("distilbert"), batch) > 0
    batch = ml.Loader(toy.sample(), 32, 2, model=new("llama")).batch_at(0)
    batch["attention_mask"][:, :, :2, :2] = 0
    assert ml.hf.loss(new("llama"), batch) > 0


def end_to_end(batch_size=2, **options):
    return ml.Loader(toy.sample(), 16, batch_size, layout="varlen", framework="torch", **options)


@pytest.mark.parametrize(("dtype", "spread"), [(torch.bfloat16, 0.02), (torch.float32, 1e-6)])
def test_rows_end_to_end_are_refused_for_a_new_model_whose_leak_is_still_too_small_to_see(dtype, spread, tmp_path):
    model = new("distilbert", initializer_range=spread).to(dtype)
    with pytest.raises(ml.OptionError, match=r"keep sequences apart.*HuggingFace"):
        ml.hf.loss(model, end_to_end().batch_at(0))
    with pytest.raises(ml.OptionError, match=r"keep sequences apart.*HuggingFace"):
        trainer(tmp_path, end_to_end(), model).train()
    layout = ml.layouts.HuggingFace(model.config)
    assert ml.hf.loss(model, ml.Loader(toy.sample(), 16, 2, layout=layout, framework="torch").batch_at(0)) > 0


def test_a_first_batch_of_one_sequence_does_not_vouch_for_rows_end_to_end(tmp_path):
    model, options = new("llama"), {"objective": ml.Causal(), "rows": ml.Chunks(across_documents=True)}
    batch = end_to_end(1, **options).batch_at(0)
    edges = torch.tensor([0, 8, 16], dtype=torch.int32)
    assert len(batch["cu_seq_lens_q"]) == 2 and ml.hf.loss(model, batch) > 0
    with pytest.raises(ml.OptionError, match="keep sequences apart"):
        ml.hf.loss(model, {**batch, "cu_seq_lens_q": edges, "cu_seq_lens_k": edges})
    training = trainer(tmp_path, end_to_end(1, **options), model, use_cache=True)
    training.get_train_dataloader()
    with pytest.raises(ml.OptionError, match="keep sequences apart"):
        training.evaluate(end_to_end(2, **options))


def test_rows_end_to_end_are_tried_on_a_module_that_has_no_config():
    class Holder(torch.nn.Module):
        def __init__(self, inner):
            super().__init__()
            self.inner = inner

        def forward(self, **batch):
            return self.inner(**batch)

    model = Holder(new("distilbert"))
    with pytest.raises(ml.OptionError, match="can't keep sequences apart"):
        ml.hf.loss(model, end_to_end().batch_at(0))
    ml.hf.use_packed_attention(model.inner)
    assert ml.hf.loss(model, end_to_end().batch_at(0)) > 0


def test_the_loss_takes_rows_end_to_end_under_an_attention_that_reads_their_lengths():
    model = new("bert")
    ml.hf.use_packed_attention(model)
    batches = [ml.Loader(toy.sample(), 16, 2, layout=name, framework="torch").batch_at(0) for name in ("varlen", "hf")]
    torch.testing.assert_close(*(ml.hf.loss(model, batch) for batch in batches))


def test_a_corpus_of_another_tokenizer_than_the_models_is_refused(tmp_path):
    with pytest.raises(ml.OptionError, match="resize its embeddings"):
        ml.Loader(toy.sample(), model=new("bert", vocab_size=100))
    new("bert").save_pretrained(tmp_path)
    tokenizer([*toy.VOCABULARY[:5], *toy.VOCABULARY[:4:-1]]).save_pretrained(tmp_path)
    model = hf.AutoModelForMaskedLM.from_pretrained(tmp_path)
    with pytest.raises(ml.OptionError, match='name_or_path = ""'):
        ml.Loader(toy.sample(), model=model)
    model.config.name_or_path = ""
    assert ml.Loader(toy.sample(), model=model).seq_len == 48


def trainer(folder, data, model=None, options=None, **arguments):
    arguments = {"max_steps": 2, "per_device_train_batch_size": 4, "per_device_eval_batch_size": 5, **arguments}
    arguments = hf.TrainingArguments(folder, report_to=[], disable_tqdm=True, use_cpu=True, save_steps=1, **arguments)
    return ml.hf.Trainer(model or new("bert"), arguments, train_dataset=data, **(options or {}))


def inputs_of(trainer, **options):
    seen = []
    trainer.model.get_input_embeddings().register_forward_hook(lambda _, given, __: seen.append(given[0].tolist()))
    trainer.train(**options)
    return seen


def test_a_trainer_takes_a_mix_and_its_held_out_corpora_and_resumes(tmp_path):
    mix, held_out = ml.Mix({"a": (toy.sample(), 1), "b": (toy.sample(seed=1), 1)}).split(tokens=300)
    first = trainer(tmp_path, mix, options={"eval_dataset": held_out})
    seen = inputs_of(first)
    assert [(len(rows), len(rows[0])) for rows in seen] == [(4, 48)] * 2
    assert {"eval_a_loss", "eval_b_loss"} <= first.evaluate().keys()
    assert inputs_of(trainer(tmp_path, mix), resume_from_checkpoint=str(tmp_path / "checkpoint-1")) == seen[1:2]


def test_a_trainers_batch_size_and_seed_apply_only_where_the_loader_has_none(tmp_path):
    def first_batch(options, **arguments):
        return inputs_of(trainer(tmp_path, ml.Loader(toy.sample(), 16, **options), max_steps=1, **arguments))[0]

    def expected(batch_size, seed):
        return ml.Loader(toy.sample(), 16, batch_size, seed=seed).batch_at(0)["input_ids"].tolist()

    assert first_batch({}, seed=1) == expected(4, 1)
    assert first_batch({}, seed=1, data_seed=2) == expected(4, 2)
    assert first_batch({"batch_size": 3, "seed": 0}, seed=1) == expected(3, 0)


def test_a_trainer_keeps_the_seed_of_a_loader_that_has_begun(tmp_path):
    loader = ml.Loader(toy.sample(), 16, 4)
    next(iter(loader))
    expected = loader.batch_at(4)["input_ids"].tolist()
    assert inputs_of(trainer(tmp_path, loader, seed=7))[0] == expected
    assert json.loads((tmp_path / "checkpoint-1" / "loader_state.json").read_text())["settings"]["seed"] == 0
    resumed = trainer(tmp_path, ml.Loader(toy.sample(), 16), seed=7)
    expected = loader.batch_at(8)["input_ids"].tolist()
    assert inputs_of(resumed, resume_from_checkpoint=str(tmp_path / "checkpoint-1")) == [expected]


def test_a_trainer_refuses_another_tokenizer_and_a_collator_that_it_would_ignore(tmp_path):
    def train(**options):
        return trainer(tmp_path, ml.Loader(toy.sample(), 16), options=options, max_steps=1).train().global_step

    other = tokenizer([*toy.VOCABULARY[:5], *toy.VOCABULARY[:4:-1]])
    for options in ({"processing_class": other}, {"data_collator": hf.DataCollatorForLanguageModeling(other)}):
        with pytest.raises(ml.OptionError, match="tokenizer is not the data's"):
            train(**options)
    with pytest.raises(ml.OptionError, match="data_collator would not be applied"):
        train(data_collator=hf.DataCollatorForLanguageModeling(tokenizer(), mlm_probability=0.3))
    assert train(processing_class=tokenizer(), data_collator=hf.DataCollatorForLanguageModeling(tokenizer())) == 1


class Forgetful(hf.BertForMaskedLM):
    def forward(self, input_ids, position_ids=None, **others):
        return super().forward(input_ids, **others)


class Narrow(hf.BertForMaskedLM):
    def forward(self, input_ids, attention_mask=None, labels=None):
        return super().forward(input_ids, attention_mask, labels=labels)


class Wrapper(torch.nn.Module):
    def __init__(self, config):
        super().__init__()
        self.inner, self.config = hf.BertForMaskedLM(config), config

    def forward(self, **batch):
        return self.inner(**batch)


@pytest.mark.parametrize(("kind", "packed"), [(Forgetful, False), (Narrow, False), (Wrapper, True)])
def test_a_proven_type_behind_your_own_forward_is_packed_only_if_it_passes_the_trial(kind, packed):
    model = kind(new("bert").config).eval()
    loader = ml.Loader(toy.sample(), batch_size=2, model=model)
    assert loader.shape.packed == packed and ml.hf.loss(model, loader.batch_at(0)) > 0


def test_packed_rows_are_refused_for_a_forward_that_loses_their_positions_but_not_for_one_that_cant_be_tried():
    class NeedsLabels(hf.BertForMaskedLM):
        def forward(self, labels, **others):
            return super().forward(labels=labels, **others)

    stock, rows = new("bert"), ml.Sentences(pack=True)
    batch = ml.Loader(toy.sample(), batch_size=2, model=stock).batch_at(0)
    with pytest.raises(ml.OptionError, match="pack=False"):
        ml.Loader(toy.sample(), model=Forgetful(stock.config), rows=rows)
    with pytest.raises(ml.OptionError, match="pack=False"):
        ml.hf.loss(Forgetful(stock.config), batch)
    assert ml.Loader(toy.sample(), model=NeedsLabels(stock.config), rows=rows).shape.packed


@pytest.mark.parametrize("tuning", [peft.PromptTuningConfig, peft.PrefixTuningConfig])
def test_a_learned_prompt_gets_unpacked_rows_that_leave_room_for_it(tuning, tmp_path):
    model = peft.get_peft_model(new("gpt2"), tuning(task_type="CAUSAL_LM", num_virtual_tokens=4))
    loader = ml.Loader(toy.sample(), batch_size=2, model=model)
    assert loader.seq_len == 44 and ml.hf.loss(model, loader.batch_at(0)) > 0
    assert trainer(tmp_path, toy.sample(), model, max_steps=1).train().training_loss > 0


@pytest.mark.parametrize("kind", ["bert", "roberta"])
@pytest.mark.parametrize("is_decoder", [False, True])
def test_a_head_must_shift_labels_as_its_config_attends(kind, is_decoder):
    config, heads = new(kind, is_decoder=is_decoder).config, [hf.AutoModelForMaskedLM, hf.AutoModelForCausalLM]
    right, wrong = heads[is_decoder].from_config(config), heads[not is_decoder].from_config(config)
    batch = ml.Loader(toy.sample(), batch_size=2, model=right).batch_at(0)
    assert ml.hf.loss(right, batch) > 0
    with pytest.raises(ml.OptionError, match=heads[is_decoder].__name__):
        ml.Loader(toy.sample(), model=wrong)
    with pytest.raises(ml.OptionError, match=heads[is_decoder].__name__):
        ml.hf.loss(wrong, batch)


def test_a_model_without_a_head_is_told_to_get_one():
    model = new("bert").bert
    with pytest.raises(ml.OptionError, match="AutoModelForMaskedLM"):
        ml.hf.loss(model, ml.Loader(toy.sample(), batch_size=2, model=model).batch_at(0))


def test_a_decoders_corpus_under_the_default_objective_is_told_of_causal(tmp_path):
    corpus = ml.build(PROSE[:2], tmp_path / "c", tokenizer=GPT2)
    with pytest.raises(ml.OptionError, match=r"objective=ml\.Causal\(\)"):
        ml.Loader(corpus, 16, 1)
    assert ml.Loader(corpus, 16, 1, objective=ml.Causal()).shape.causal


def test_a_trainer_takes_records(tmp_path):
    ml.export(ml.Loader(toy.sample().split(tokens=300)[1], 16), tmp_path / "records")
    records = ml.open(tmp_path / "records")
    run = trainer(tmp_path / "run", records, options={"eval_dataset": records}, max_steps=1)
    assert inputs_of(run)[0] == ml.Loader(records, batch_size=4, seed=42).batch_at(0)["input_ids"].tolist()
    assert run.evaluate()["eval_loss"] > 0


def test_a_pair_head_without_pairs_is_evaluated_by_its_masked_loss(tmp_path):
    masked, data = new("bert"), {"eval_dataset": toy.sample().split(tokens=300)[1]}
    model = hf.BertForPreTraining(masked.config)
    model.load_state_dict(masked.state_dict(), strict=False)
    expected = trainer(tmp_path, None, masked, data).evaluate()["eval_loss"]
    assert trainer(tmp_path, None, model, data).evaluate()["eval_loss"] == pytest.approx(expected)


def test_a_trainer_with_less_than_a_batch_names_ways_on(tmp_path):
    few = toy.sample().split(tokens=100)[1]
    with pytest.raises(ml.OptionError, match='last="pad"'):
        trainer(tmp_path, few, per_device_train_batch_size=64).train()
    assert trainer(tmp_path, ml.Loader(few, 48, last="pad"), per_device_train_batch_size=64).train().global_step == 2


def test_a_run_from_before_trainers_gave_a_batch_size_keeps_its_own_through_later_checkpoints(tmp_path):
    def run(loader, step=0):
        resumed = {"resume_from_checkpoint": str(tmp_path / f"checkpoint-{step}")} if step else {}
        return inputs_of(trainer(tmp_path, loader, max_steps=3), **resumed)

    unbroken = run(ml.Loader(toy.sample(), 8, 64, seed=0))
    assert len(run(ml.Loader(toy.sample(), 8), 2)[0]) == 4  # a checkpoint of today follows the Trainer
    path = tmp_path / "checkpoint-1" / "loader_state.json"
    state = json.loads(path.read_text())
    del state["kept_batch_size"]
    path.write_text(json.dumps(state))
    assert run(ml.Loader(toy.sample(), 8), 1) == unbroken[1:]
    assert run(ml.Loader(toy.sample(), 8), 2) == unbroken[2:]
    assert len(run(ml.Loader(toy.sample(), 8, 3), 2)[0]) == 3
