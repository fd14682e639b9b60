import json

import pytest
import tokenizers
from transformers import AutoTokenizer

import maskloom as ml
from tests.support import GPT2, PROSE, ROBERTA
from tests.tokenizer.support import definition, load

TEXT = PROSE[0] + " naïve 好 😀 #version <mask> <|endoftext|>"


def trained(folder, kind=tokenizers.ByteLevelBPETokenizer, prefix=None, **options):
    live = kind()
    live.train_from_iterator(PROSE[:5], vocab_size=600, show_progress=False, **options)
    live.save_model(str(folder), prefix)
    return live


@pytest.mark.parametrize("name", [pytest.param(GPT2, marks=pytest.mark.interop), ROBERTA])
def test_the_two_files_give_the_ids_roles_and_framing_of_the_hubs_tokenizer(name, tmp_path):
    tokenizers.Tokenizer.from_str(definition(name)).model.save(str(tmp_path))
    found, hub = ml.Tokenizer(tmp_path), load(name)
    assert found.describe() | {"digest": None} == hub.describe() | {"digest": None}
    assert found.encode(TEXT).tolist() == hub.encode(TEXT).tolist()
    assert type(found._encoder("text").engine).__name__ == "ByteEngine"


def test_either_file_names_the_pair_whatever_their_prefix_and_line_ends(tmp_path):
    live = trained(tmp_path, prefix="mine")
    found = ml.Tokenizer(tmp_path / "mine-vocab.json")
    assert found.encode(TEXT).tolist() == live.encode(TEXT).ids
    merges = tmp_path / "mine-merges.txt"
    merges.write_bytes(merges.read_text("utf-8").replace("\n", " \r\n").encode("utf-8-sig"))
    assert ml.Tokenizer(merges) == found


@pytest.mark.parametrize(
    "config",
    [
        {"tokenizer_class": "GPT2Tokenizer", "add_prefix_space": True},
        {"tokenizer_class": "RobertaTokenizer"},
        {"tokenizer_class": "BartTokenizer"},
    ],
)
def test_the_config_beside_them_means_what_it_does_to_transformers(config, tmp_path):
    trained(tmp_path, special_tokens=["<s>", "<pad>", "</s>", "<unk>", "<mask>", "<|endoftext|>"])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    (tmp_path / "added_tokens.json").write_text('{"foo.bar": 600}')
    found, text = ml.Tokenizer(tmp_path), "The foo.bar statement"
    ids = [*found.template.prefix, *found.encode(text).tolist(), *found.template.suffix]
    assert ids == AutoTokenizer.from_pretrained(tmp_path).encode(text)


@pytest.mark.parametrize(
    "config", [{"tokenizer_class": "Qwen2Tokenizer"}, {"tokenizer_class": "GPT2Tokenizer", "add_bos_token": True}]
)
def test_a_config_with_other_rules_loads_as_the_advice_says(config, tmp_path):
    trained(tmp_path, special_tokens=["<|endoftext|>"])
    (tmp_path / "tokenizer_config.json").write_text(json.dumps(config))
    with pytest.raises(ml.InputError, match="AutoTokenizer"):
        ml.Tokenizer(tmp_path)
    live = AutoTokenizer.from_pretrained(tmp_path)
    assert ml.Tokenizer(live).encode(PROSE[0]).tolist() == live.encode(PROSE[0], add_special_tokens=False)


def like_llama_3():
    live = tokenizers.ByteLevelBPETokenizer()
    live.pre_tokenizer = tokenizers.Tokenizer.from_str(definition("llama 3")).pre_tokenizer
    return live


@pytest.mark.parametrize("kind", [tokenizers.CharBPETokenizer, tokenizers.SentencePieceBPETokenizer, like_llama_3])
def test_bpe_that_splits_otherwise_is_refused_and_loads_as_the_advice_says(kind, tmp_path):
    live = trained(tmp_path, kind)
    with pytest.raises(ml.InputError, match=r"Give the tokenizer\.json"):
        ml.Tokenizer(tmp_path)
    live.save(str(tmp_path / "tokenizer.json"))
    assert ml.Tokenizer(tmp_path).encode(PROSE[0]).tolist() == live.encode(PROSE[0]).ids


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("merges.txt", lambda text: "\n".join(text.split("\n")[:200]), "cut short"),
        ("merges.txt", lambda text: text + "nonsense here\n", r"merges.txt:\d+: 'nonsense here'"),
        ("merges.txt", None, "Put its merges.txt beside it"),
        ("vocab.json", lambda text: text[:500], "not valid JSON"),
        ("vocab.json", lambda text: '["a"]', "not a mapping of tokens to ids"),
    ],
)
def test_a_damaged_or_missing_file_is_named(name, change, message, tmp_path):
    trained(tmp_path)
    text = (tmp_path / name).read_text("utf-8")
    (tmp_path / name).write_text(change(text), "utf-8") if change else (tmp_path / name).unlink()
    with pytest.raises(ml.InputError, match=message):
        ml.Tokenizer(tmp_path)
