"""What a run takes as its model, how it tells it from others, and what it saves."""

import copy
import json
import random
import shutil
import warnings

import peft
import pytest
import sentencepiece
import torch
import transformers as hf
from safetensors.torch import load_file, save_file

import maskloom as ml
from maskloom.training.model import ModelSource

WORDS = ["The", "the", "Gene", "gene", "BRCA", *(f"w{number}" for number in range(50))]
VOCAB = ["[PAD]", "[UNK]", "[CLS]", "[SEP]", "[MASK]", *WORDS]
TEXTS = [" ".join(random.Random(seed).choices(WORDS, k=20)) for seed in range(60)]
SIZES = {"hidden_size": 8, "intermediate_size": 16, "num_hidden_layers": 2, "num_attention_heads": 1}


@pytest.fixture(autouse=True)
def in_tmp_path(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)


def words(**options):
    return hf.BertTokenizer(vocab={word: id for id, word in enumerate(VOCAB)}, do_lower_case=False, **options)


def config(kind="bert", **changes):
    settings = {"vocab_size": len(VOCAB), "max_position_embeddings": 64, "pad_token_id": 0, **SIZES, **changes}
    return hf.AutoConfig.for_model(kind, **settings)


def stored(folder, kind="bert", head="AutoModelForMaskedLM", seed=0, **changes):
    torch.manual_seed(seed)
    getattr(hf, head).from_config(config(kind, **changes)).save_pretrained(folder)
    words().save_pretrained(folder)
    return folder


def edit(path, **changes):
    path.write_text(json.dumps({**json.loads(path.read_text()), **changes}))


def loaded(model, tokenizer=None, from_scratch=False, trust=False):
    source = ModelSource(model, tokenizer, from_scratch, trust)
    source.adopt_tokenizer(source.tokenizer)
    with warnings.catch_warnings():
        warnings.simplefilter("ignore", ml.DataWarning)
        source.load(False, 0)
    return source


def nudge(source):
    for weights in source.module.parameters():
        if weights.requires_grad:
            weights.data += torch.randn_like(weights) / 10


def shipped(source, folder, seq_len=32):
    """Saves changed weights, and checks that they can be restored exactly and that no path is given away."""
    nudge(source)
    folder.mkdir()
    before, state = copy.deepcopy(source.module.state_dict()), torch.get_rng_state()
    source.save(folder, seq_len)
    assert torch.get_rng_state().equal(state)
    source.check_saved(folder)
    nudge(source)
    source.load_weights(folder)
    assert all(values.equal(before[name]) for name, values in source.module.state_dict().items())
    for path in folder.rglob("*.*"):
        assert path.suffix not in (".md", ".bin")
        assert str(folder.parent).encode() not in path.read_bytes(), path
    return folder


@pytest.mark.parametrize("as_object", [False, True])
@pytest.mark.parametrize(
    ("kind", "head"),
    [
        ("bert", "AutoModel"),
        ("bert", "AutoModelForPreTraining"),
        ("roberta", "AutoModel"),
        ("roberta", "AutoModelForSequenceClassification"),
        ("electra", "AutoModelForPreTraining"),
        ("gpt2", "AutoModelForSequenceClassification"),
        ("llama", "AutoModelForSequenceClassification"),
    ],
)
@pytest.mark.interop
def test_weights_that_the_run_does_not_train_come_out_unchanged(tmp_path, kind, head, as_object):
    model = stored(tmp_path / "m", kind, head)
    if as_object:
        model = (hf.AutoModelForCausalLM if kind in ("gpt2", "llama") else hf.AutoModelForMaskedLM).from_pretrained(
            model
        )
    shipped(loaded(model), tmp_path / "first")
    shipped(loaded(tmp_path / "first"), tmp_path / "second")
    before = getattr(hf, head).from_pretrained(tmp_path / "m").state_dict()
    after, report = getattr(hf, head).from_pretrained(tmp_path / "second", output_loading_info=True)
    heads = ("pooler", "classifier", "seq_relationship", "discriminator", "score")
    untrained = [name for name in before if any(part in name for part in heads)]
    assert untrained and not report["missing_keys"]
    assert all(after.state_dict()[name].equal(before[name]) for name in untrained)


def test_an_old_pickle_with_old_names_leaves_no_stale_weights(tmp_path):
    model = stored(tmp_path / "m", head="AutoModelForPreTraining")
    weights = load_file(model / "model.safetensors")
    old = {
        name.replace("Norm.weight", "Norm.gamma").replace("Norm.bias", "Norm.beta"): weights[name] for name in weights
    }
    torch.save(old, model / "pytorch_model.bin")
    (model / "model.safetensors").unlink()
    assert len(load_file(shipped(loaded(model), tmp_path / "run") / "model.safetensors")) == len(weights)


def test_the_same_weights_are_saved_as_the_same_bytes(tmp_path):
    source = loaded(stored(tmp_path / "m", head="AutoModelForPreTraining"))
    first = shipped(source, tmp_path / "first")
    again = loaded(shutil.move(tmp_path / "m", tmp_path / "moved"))
    again.load_weights(first)
    again.save(tmp_path / "second", 32)
    assert all(path.read_bytes() == (tmp_path / "second" / path.name).read_bytes() for path in first.iterdir())


def test_a_cased_vocabulary_with_no_config_is_saved_cased(tmp_path):
    hf.AutoModelForMaskedLM.from_config(config()).save_pretrained("m")
    (tmp_path / "m/vocab.txt").write_text("\n".join(VOCAB))
    saved = hf.AutoTokenizer.from_pretrained(shipped(loaded("m"), tmp_path / "run"))
    assert saved.tokenize("The BRCA Gene") == ["The", "BRCA", "Gene"]


@pytest.mark.parametrize("given", [lambda folder: None, str, ml.Tokenizer, hf.AutoTokenizer.from_pretrained])
def test_a_chat_template_is_kept_and_the_length_limit_rises_to_the_runs(tmp_path, given):
    model = stored(tmp_path / "m", teacher="/home/someone/teacher")
    words(model_max_length=16, chat_template="{{ messages[0].content }} w1").save_pretrained(model)
    run = shipped(loaded(model, given(model)), tmp_path / "run", seq_len=48)
    saved = hf.AutoTokenizer.from_pretrained(run)
    assert saved.apply_chat_template([{"role": "user", "content": "w2"}], tokenize=False) == "w2 w1"
    assert (saved.model_max_length, type(saved)) == (48, hf.BertTokenizer)
    assert "someone" not in (run / "config.json").read_text()


def test_sentence_transformers_modules_are_kept_and_old_exports_are_not(tmp_path):
    model = stored(tmp_path / "m", head="AutoModel")
    files = {
        "modules.json": [{"path": path} for path in ("", "1_Pooling", "2_Dense", "3_Normalize")],
        "1_Pooling/config.json": {"pooling_mode_cls_token": True},
        "2_Dense/config.json": {"in_features": 8},
        "config_sentence_transformers.json": {"prompts": {"query": "query: "}},
        "sentence_bert_config.json": {"max_seq_length": 16},
        "onnx/model.onnx": "stale",
    }
    for name, content in files.items():
        (model / name).parent.mkdir(exist_ok=True)
        (model / name).write_text(json.dumps(content))
    torch.save({"linear.weight": torch.eye(8)}, model / "2_Dense/pytorch_model.bin")
    run = shipped(loaded(model), tmp_path / "run")
    assert all(json.loads((run / name).read_text()) == files[name] for name in list(files)[:4])
    assert json.loads((run / "sentence_bert_config.json").read_text()) == {"max_seq_length": 32}
    assert load_file(run / "2_Dense/model.safetensors")["linear.weight"].equal(torch.eye(8))
    assert not (run / "onnx").exists()


class OwnConfig(hf.BertConfig):
    model_type = "ownbert"


class OwnForMaskedLM(hf.BertForMaskedLM):
    config_class = OwnConfig


def own_class(folder):
    return OwnForMaskedLM(OwnConfig(vocab_size=len(VOCAB), **SIZES)), words()


def fresh(folder):
    return hf.BertForMaskedLM(config()), words()


def plain(folder, **options):
    return hf.AutoModelForMaskedLM.from_pretrained(folder, **options), None


def bfloat16(folder):
    return plain(folder, dtype=torch.bfloat16)


def resized(folder):
    model, tokenizer = plain(folder)[0], words()
    tokenizer.add_tokens(["stenosis"])
    model.resize_token_embeddings(len(tokenizer))
    return model, tokenizer


def compiled(folder):
    model = plain(folder)[0]
    model.bert.encoder = torch.compile(model.bert.encoder)
    return torch.compile(model), None


def compiled_in_place(folder):
    model = plain(folder)[0]
    model.compile()
    return model, None


def with_lora(folder):
    return peft.get_peft_model(plain(folder)[0], peft.LoraConfig(target_modules=["query", "value"], r=2)), None


def with_added_adapter(folder):
    model = plain(folder)[0]
    model.add_adapter(peft.LoraConfig(target_modules=["query", "value"], r=2))
    return model, None


OBJECTS = [own_class, fresh, plain, bfloat16, resized, compiled, compiled_in_place, with_lora, with_added_adapter]


@pytest.mark.parametrize("make", OBJECTS)
def test_an_object_is_saved_whole_and_is_the_same_model_in_a_rerun(tmp_path, make):
    folder = stored(tmp_path / "m", head="AutoModel")  # so each object gets another random head
    if make in (with_lora, with_added_adapter):
        stored(folder)
    given = make(folder)
    source = loaded(*given)
    assert {weights.dtype for weights in source.module.parameters()} == {torch.float32}
    with torch.compiler.set_stance("force_eager"):
        run = shipped(source, tmp_path / "run")
    assert loaded(*given).differences(source.identity()) == []
    torch.manual_seed(1)
    assert loaded(*make(folder)).differences(source.identity()) == []
    if make in (with_lora, with_added_adapter):
        shutil.rmtree(folder)
        further = loaded(run)
        assert {"lora" in name for name, values in further.module.named_parameters() if values.requires_grad} == {True}
        shipped(further, tmp_path / "further")
    if make is resized:
        assert hf.AutoTokenizer.from_pretrained(run).tokenize("stenosis") == ["stenosis"]


def test_a_model_with_only_a_sentencepiece_file_is_taken(tmp_path):
    hf.AutoModelForMaskedLM.from_config(config("deberta-v2", vocab_size=64)).save_pretrained("m")
    ids = {"pad_id": 0, "bos_id": 1, "eos_id": 2, "unk_id": 3}
    pieces = {"pad_piece": "[PAD]", "bos_piece": "[CLS]", "eos_piece": "[SEP]", "unk_piece": "[UNK]"}
    sentencepiece.SentencePieceTrainer.train(
        sentence_iterator=iter(TEXTS), model_prefix="m/spm", vocab_size=40, minloglevel=2, **ids, **pieces
    )
    saved = hf.AutoTokenizer.from_pretrained(shipped(loaded(tmp_path / "m"), tmp_path / "run"))
    assert saved(TEXTS[0]) == hf.AutoTokenizer.from_pretrained("m")(TEXTS[0])


def test_a_models_own_code_needs_trust_and_is_saved_with_it(tmp_path, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model = stored(tmp_path / "m")
    (model / "own.py").write_text("import transformers\nclass Own(transformers.BertForMaskedLM):\n    pass\n")
    (model / "body.py").write_text("import transformers\nclass Body(transformers.BertModel):\n    pass\n")
    edit(model / "config.json", auto_map={"AutoModelForMaskedLM": "own.Own", "AutoModel": "body.Body"})
    for given in (model, hf.AutoConfig.from_pretrained(model)):
        with pytest.raises(ml.OptionError, match="--trust-remote-code"):
            loaded(given)
    run = shipped(loaded(model, trust=True), tmp_path / "run")
    shutil.rmtree(model)
    assert type(hf.AutoModelForMaskedLM.from_pretrained(run, trust_remote_code=True)).__name__ == "Own"
    assert type(hf.AutoModel.from_pretrained(run, trust_remote_code=True)).__name__ == "Body"


@pytest.mark.parametrize("lost", ["bert.", "layer.1."])
def test_a_body_that_would_start_at_random_is_refused(tmp_path, lost):
    path = stored(tmp_path / "m") / "model.safetensors"
    save_file({name.replace(lost, "x."): values.clone() for name, values in load_file(path).items()}, path)
    with pytest.raises(ml.InputError, match=r"body would be random.*--from-scratch"):
        loaded("m")
    assert loaded("m", from_scratch=True).identity()["weights"] == "new"


def test_a_missing_head_is_information(tmp_path):
    source = ModelSource(stored(tmp_path / "m", "electra", "AutoModelForPreTraining"), None, False, False)
    source.adopt_tokenizer(None)
    with pytest.warns(ml.DataWarning, match=r"has no weights for this head .*generator.*starts at random"):
        source.load(False, 0)


def test_bart_is_refused_and_t5_is_not(tmp_path):
    with pytest.raises(ml.OptionError, match="bart models are not masked, causal or T5"):
        loaded(hf.BartConfig(), words())
    shipped(loaded(hf.T5Config(d_model=8, d_kv=8, d_ff=8, num_layers=1, num_heads=1), words()), tmp_path / "run")


def test_a_pad_id_past_the_positions_is_refused():
    tokenizer = ml.Tokenizer(words(), pad="w49")
    for positions in (32, tokenizer.pad_id + 1):
        with pytest.raises(ml.OptionError, match="Add the pad id to max_position_embeddings"):
            loaded(config("roberta", max_position_embeddings=positions), tokenizer)
    loaded(config("roberta", max_position_embeddings=32 + tokenizer.pad_id), tokenizer)


def test_a_tokenizer_that_transformers_would_replace_is_refused_before_training(tmp_path):
    with pytest.raises(ml.OptionError, match="another type, such as llama"):
        loaded(config("qwen2"), words())
    shipped(loaded(config("llama"), words()), tmp_path / "run")


def test_other_weights_and_other_settings_are_named(tmp_path):
    first = loaded(stored(tmp_path / "a/final", seed=1)).identity()
    assert "final" not in json.dumps(first) and str(tmp_path) not in json.dumps(first)
    assert loaded(shutil.copytree("a/final", "elsewhere")).differences(first) == []
    (found,) = loaded(stored(tmp_path / "b/final", seed=2)).differences(first)
    assert found.startswith("the starting weights were")
    edit(tmp_path / "elsewhere/config.json", hidden_act="relu", own_key=1)
    assert loaded("elsewhere").differences(first) == [
        "the config's hidden_act was 'gelu' and is now 'relu'",
        "the config's own_key was not set and is now 1",
    ]


@pytest.mark.parametrize("make", [fresh, plain, with_lora])
def test_two_objects_that_were_trained_otherwise_differ(tmp_path, make):
    objects = [make(stored(tmp_path / "m")) for _ in range(2)]
    for model, _ in objects:
        for weights in model.parameters():
            weights.data += weights.requires_grad * torch.randn_like(weights)
        torch.manual_seed(5)
    assert loaded(*objects[0]).differences(loaded(*objects[1]).identity())


def test_a_key_that_an_upgrade_added_or_dropped_is_no_difference():
    source = loaded(config(), words())
    earlier = source.identity() | {"transformers_version": "'5.0.0'", "dropped": "1"}
    del earlier["classifier_dropout"]
    assert source.differences(earlier) == []


def test_a_folder_that_gives_other_logits_or_ids_is_refused(tmp_path):
    source = loaded(stored(tmp_path / "m"))
    run = shipped(source, tmp_path / "run")
    edit(run / "tokenizer_config.json", do_lower_case=True)
    with pytest.raises(ml.Error, match="other ids"):
        source.check_saved(run)
    source.save(run, 32)
    source.module.cls.predictions.bias.data += 1e-5
    with pytest.raises(ml.Error, match="other logits"):
        source.check_saved(run)


def test_saved_weights_that_lack_a_trained_one_are_not_loaded(tmp_path):
    source = loaded(stored(tmp_path / "m"))
    path = shipped(source, tmp_path / "run") / "model.safetensors"
    save_file({name: values.clone() for name, values in load_file(path).items() if "layer.1" not in name}, path)
    with pytest.raises(ml.Error, match="no weights for"):
        source.load_weights(tmp_path / "run")


def test_a_folder_is_named_in_public_only_by_its_card(tmp_path):
    model = stored(tmp_path / "m")
    assert (loaded("m").public_name, loaded("m").licence) == (None, None)
    (model / "README.md").write_text("---\nbase_model: someone/base\nlicense: mit\n---\n")
    assert (loaded("m").public_name, loaded("m").licence) == ("someone/base", "mit")


def train(model, tokenizer=None, output="run", **options):
    options = {"steps": 2, "seq_len": 32, "batch_size": 2, "progress": False, **options}
    return ml.train(model, TEXTS, output, tokenizer=tokenizer, **options)


@pytest.mark.parametrize("make", [fresh, resized, with_lora])
def test_a_rerun_takes_the_object_that_was_trained_or_one_made_again(tmp_path, make):
    folder = stored(tmp_path / "m")
    given = make(folder)
    train(*given)
    expected = copy.deepcopy(train(*given, steps=4).model.state_dict())
    torch.manual_seed(1)
    again = train(*make(folder), steps=4)
    assert again.steps == 4
    assert all(values.equal(expected[name]) for name, values in again.model.state_dict().items())


def test_a_checkpoint_and_a_finished_run_are_models_to_train(tmp_path):
    train(stored(tmp_path / "m", head="AutoModelForPreTraining"))
    train(max((tmp_path / "run/checkpoints").glob("step-*")), output="second")
    train("second", output="third")
    before, after = (hf.AutoModel.from_pretrained(folder).pooler.dense.weight for folder in ("m", "third"))
    assert before.equal(after)


def test_a_model_with_an_adapter_keeps_its_generation_settings(tmp_path):
    model = hf.AutoModelForCausalLM.from_pretrained(stored(tmp_path / "m", "llama", "AutoModelForCausalLM"))
    model.generation_config.repetition_penalty = 1.5
    train(peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2)))
    assert hf.GenerationConfig.from_pretrained("run").repetition_penalty == 1.5


@pytest.mark.parametrize("adapted", [False, True])
def test_a_decoder_that_became_an_encoder_is_saved_as_one(tmp_path, adapted):
    model = hf.AutoModelForCausalLM.from_pretrained(stored(tmp_path / "m", "llama", "AutoModelForCausalLM"))
    if adapted:
        model = peft.get_peft_model(model, peft.LoraConfig(task_type="CAUSAL_LM", r=2))
    for steps in (2, 3):
        train(model, steps=steps, objective=ml.MLM(next_token=True))
    assert hf.AutoConfig.from_pretrained("run").is_causal is False
