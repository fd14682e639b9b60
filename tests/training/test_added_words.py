"""`add_words`."""

import gzip
import json
from functools import cache
from itertools import islice

import numpy as np
import pytest
import tokenizers
import torch
import transformers
from tokenizers import decoders, models, normalizers, pre_tokenizers, trainers

import maskloom as ml
from maskloom.corpus.respelling import Respeller
from maskloom.tokenizer.new_words import Spelling, with_merges
from maskloom.training.model import ModelSource
from tests import toy
from tests.support import BERT, PROSE, move_cache, real_data
from tests.training.runs import SIZES
from tests.training.small_run import Interrupting, config, outcome, train
from tests.training.test_train import command

TEXTS = list(dict.fromkeys(text for page in PROSE[:25] for text in page.split("\n\n") if len(text) > 150))[:150]
ODD = ["Größe  and\tgröße\n\n naïve 東京 classes, classes' <mask> [UNK] it'some ☃ attribute"] * 3
SHORT = {"steps": 4, "grad_accum_steps": 1, "add_words": 60}


@cache
def small(kind):
    if kind in ("wordpiece", "bpe"):
        return ml.build(
            TEXTS, toy.new_folder(), train_tokenizer=kind, vocab_size=350, workers=1, progress=False
        ).tokenizer
    learner, marks = tokenizers.Tokenizer(models.BPE(unk_token="<unk>")), {}
    if kind == "suffix":
        learner.pre_tokenizer, marks = pre_tokenizers.Whitespace(), {"end_of_word_suffix": "</w>"}
    else:
        learner.pre_tokenizer, learner.decoder = pre_tokenizers.Metaspace(), decoders.Metaspace()
    learner.train_from_iterator(
        TEXTS, trainers.BpeTrainer(vocab_size=350, special_tokens=["<unk>"], show_progress=False, **marks)
    )
    if kind == "unsplit":  # as Llama 2's
        learner.pre_tokenizer = None
        learner.normalizer = normalizers.Sequence([normalizers.Prepend("▁"), normalizers.Replace(" ", "▁")])
    learner.add_special_tokens(["<pad>", "<mask>"])  # these lie outside the model's vocabulary
    return ml.Tokenizer(learner)


def built(texts, tokenizer, **options):
    return ml.build(texts, toy.new_folder(), tokenizer=tokenizer, workers=1, progress=False, **options)


@cache
def corpus(kind="wordpiece"):
    return built(TEXTS, small(kind))


def larger(data, count):
    spelling = Spelling(data.tokenizer)
    return with_merges(spelling, spelling.learn(spelling.count(data), count))


@pytest.mark.parametrize("kind", ["wordpiece", "bpe", "metaspace", "unsplit", "suffix"])
def test_old_ids_stay_and_a_corpus_gets_the_ids_that_its_text_would(kind):
    old = built(TEXTS + ODD, small(kind), words="spaces")
    new, pieces = larger(old, 100)
    plain = tokenizers.Tokenizer.from_str(new.json)
    assert plain.get_vocab().items() > tokenizers.Tokenizer.from_str(old.tokenizer.json).get_vocab().items()
    assert plain.get_vocab_size() == old.tokenizer.vocab_size + 100
    assert [b"".join(new.spellings[id] for id in ids) for ids in pieces] == new.spellings[-100:]
    found, expected = Respeller(new)(old), built(TEXTS + ODD, new, words="spaces")
    assert found.num_tokens < 0.95 * old.num_tokens
    for name in ("tokens", "sentences", "documents", "words"):
        assert np.array_equal(found.shards[0].array(name), expected.shards[0].array(name)), name


def test_no_known_word_becomes_unknown(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*toy.VOCABULARY[:5], "ab", "##c", "##cd", "##b"]))
    old = ml.Tokenizer(tmp_path / "vocab.txt")
    new, _ = larger(built(["abc"], old), 5)
    assert new.pieces(new.encode("abc abcd")) == ["abc", "abc", "##d"]


FAMILIES = [
    "bert",
    "roberta",
    "albert",
    "deberta",
    "mpnet",
    "esm",
    "distilbert",
    "electra",
    "modernbert",
    "gpt2",
    "llama",
    "t5",
]
OFTEN_BROKEN = [("bert", False), ("esm", True), ("modernbert", True), ("gpt2", True)]


@pytest.mark.parametrize(
    ("family", "tied"),
    [
        pytest.param(family, tied, marks=[] if (family, tied) in OFTEN_BROKEN else pytest.mark.interop)
        for family in FAMILIES
        for tied in (True, False)
    ],
)
def test_old_logits_are_unchanged_and_new_ones_start_at_their_pieces_mean(family, tied, tmp_path):
    old = small("bpe")
    size = old.vocab_size + (100 if family in ("modernbert", "llama") else 0)  # a padded table
    sizes = {
        **SIZES,
        "vocab_size": size,
        "max_position_embeddings": size,
        "pad_token_id": 1,
        "tie_word_embeddings": tied,
    }
    settings = transformers.AutoConfig.for_model(family, **sizes, **{"esm": {"mask_token_id": 4}}.get(family, {}))
    head = {"gpt2": "CausalLM", "llama": "CausalLM", "t5": "Seq2SeqLM"}.get(family, "MaskedLM")
    head = getattr(transformers, f"AutoModelFor{head}")
    model = head.from_config(settings)
    for weights in model.parameters():
        torch.nn.init.normal_(weights, std=0.3)
    model.save_pretrained(tmp_path / "old")
    source = ModelSource(tmp_path / "old", old, False, False)
    source.adopt_tokenizer(old)
    new, pieces = larger(corpus("bpe"), 40)
    source.add_words(new, pieces)
    source.load(False, 0)
    source.save(tmp_path / "new", 16)

    ids = dict.fromkeys(["input_ids", "decoder_input_ids"][: 1 + (family == "t5")], torch.arange(5, 25)[None])
    before, after = (head.from_pretrained(tmp_path / name)(**ids).logits[0] for name in ("old", "new"))
    assert after.shape[1] == max(size, new.vocab_size)
    torch.testing.assert_close(after[:, : old.vocab_size], before[:, : old.vocab_size])
    means = torch.stack([before[:, each].mean(1) for each in pieces], 1)
    torch.testing.assert_close(after[:, old.vocab_size : new.vocab_size], means)
    assert transformers.AutoTokenizer.from_pretrained(tmp_path / "new")(TEXTS[0]).input_ids[1:-1] == list(
        new.encode(TEXTS[0])
    )


def test_words_come_from_the_training_side_alone_and_never_from_one_record(tmp_path):
    secrets = [f"{text} zyxxyz" for text in TEXTS[:8]]
    rare = [f"{TEXTS[0]} " + "qqqkkk " * 50] * 4 + [f"{text} 4155550199" for text in TEXTS[:40]]
    data = built([*TEXTS, *secrets, *rare], small("wordpiece"))
    _, held_out = data.split(tokens=3000)
    held = {held_out.text(number) for number in range(len(held_out))}
    kept = [text for text in secrets if data.tokenizer.decode(data.tokenizer.encode(text)) not in held]
    assert len(kept) >= 3
    with pytest.warns(match="has only"):
        train(tmp_path / "all", data=data, **SHORT | {"add_words": 9000, "held_out_tokens": 3000})
    vocabulary = transformers.AutoTokenizer.from_pretrained(tmp_path / "all").get_vocab()
    assert "zyxxyz" in vocabulary and not [piece for piece in vocabulary if "qqq" in piece or "555" in piece]

    # The same, with a word that only held-out documents have.
    marked = built([f"{text} jjvvjj" for text in TEXTS], small("wordpiece"))
    _, held_out = marked.split(fraction=0.1)
    texts = [held_out.text(number) for number in range(len(held_out))]
    clean = [text for text in TEXTS if not any(text[:20] in each for each in texts)]
    data = built(clean, small("wordpiece"))
    limit = marked.split(fraction=0.1)[1].splits[0][1]
    rest = data.split(fraction=limit)[0]
    data = built([*texts, *(rest.text(number) for number in range(len(rest)))], small("wordpiece"))
    tokens = data.split(fraction=limit)[1].num_tokens
    assert len(texts) > 5 and len(data.split(tokens=tokens)[1]) == len(texts)
    with pytest.warns(match="has only"):
        train(tmp_path / "run", data=data, **SHORT | {"add_words": 9000, "held_out_tokens": tokens})
    assert not [
        piece for piece in transformers.AutoTokenizer.from_pretrained(tmp_path / "run").get_vocab() if "jv" in piece
    ]
    shown = json.loads(command("show", "--config", tmp_path / "run/recipe/recipe.yaml", "-n", 400, "--json"))
    assert {source["line"] for row in shown for source in row["sources"]} == set(range(len(texts) + 1, len(data) + 1))


def test_a_stopped_run_resumes_exactly_though_its_cache_is_damaged(tmp_path, monkeypatch):
    move_cache(monkeypatch, "respelled", tmp_path)
    train(tmp_path / "unbroken", data=corpus(), **SHORT)
    with Interrupting(2), pytest.raises(SystemExit):
        train(tmp_path / "run", data=corpus(), **SHORT)
    (tokens,) = tmp_path.glob("*.tokens")
    tokens.write_bytes(tokens.read_bytes()[::-1])
    train(tmp_path / "run", data=corpus(), **SHORT)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "unbroken")
    for other in (61, None):
        with pytest.raises(ml.StateError, match="add_words was 60"):
            train(tmp_path / "run", data=corpus(), **SHORT | {"add_words": other})


def test_a_run_keeps_its_words_when_a_later_stage_brings_other_text(tmp_path):
    parts = {"a": (corpus(), 1), "b": (built([f"{text} zyxxyz" * 3 for text in TEXTS], small("wordpiece")), 9)}
    stages, options = [ml.Stage(tokens=300, weights={"a": 1}), ml.Stage(tokens=300)], SHORT | {"steps": None}
    train(tmp_path, data=ml.Mix({"a": parts["a"]}), stages=stages[:1], **options)
    words = (tmp_path / "tokenizer.json").read_text()
    assert train(tmp_path, data=ml.Mix(parts), stages=stages, **options).tokens > 500
    assert (tmp_path / "tokenizer.json").read_text() == words


def test_a_model_with_added_words_reads_its_first_corpus_as_it_would_the_text(tmp_path):
    train(tmp_path / "first", data=corpus(), **SHORT)
    for name, data in (("corpus", corpus()), ("text", TEXTS)):
        train(tmp_path / name, tmp_path / "first", data, steps=2, held_out_tokens=0, shuffle=False)
    assert outcome(tmp_path / "corpus")[1][-1]["tokens"] == outcome(tmp_path / "text")[1][-1]["tokens"]
    rows = [
        command("show", "--config", tmp_path / name / "recipe/recipe.yaml", "--json") for name in ("corpus", "text")
    ]
    assert json.loads(rows[0])[0]["text"] and json.loads(rows[0])[0]["input_ids"] == json.loads(rows[1])[0]["input_ids"]


def test_what_cannot_take_words_is_refused_with_a_way_on(tmp_path):
    pieces = [(piece, -1.0) for piece in ["<unk>", "<mask>", "<pad>", "▁", *set("".join(TEXTS))]]
    unigram = tokenizers.Tokenizer(models.Unigram(pieces, 0))
    unigram.pre_tokenizer = pre_tokenizers.Metaspace()
    with pytest.raises(ml.OptionError, match=r"is Unigram\. Leave it out"):
        train(tmp_path / "run", data=built(TEXTS, unigram), **SHORT)
    with pytest.raises(ml.OptionError, match="nothing to add"):
        train(tmp_path / "run", **SHORT)
    assert train(tmp_path / "run", steps=1).steps == 1


@pytest.mark.interop
def test_words_from_chemprot_shorten_its_test_text_and_spare_wikipedia(tmp_path):
    def texts(name):
        with gzip.open(real_data(name), "rt") as file:
            return [json.loads(line)["text"] for line in islice(file, 5000)]

    options = {"steps": 1, "held_out_tokens": None, "add_words": 2000}
    train(tmp_path, config(), texts("labelled/chemprot-train.jsonl.gz"), tokenizer=BERT, **options)
    old, new = (transformers.AutoTokenizer.from_pretrained(name) for name in (BERT, tmp_path))
    assert len(new) == len(old) + 2000
    for name, most in (("labelled/chemprot-test.jsonl.gz", 0.92), ("text/wikipedia.jsonl.gz", 1.002)):
        before, after = (np.concatenate(each(texts(name)).input_ids) for each in (old, new))
        assert (
            len(after) <= most * len(before) and (after == old.unk_token_id).sum() <= (before == old.unk_token_id).sum()
        )


def test_a_name_that_one_of_many_text_files_holds_gets_no_token(tmp_path):
    (notes := tmp_path / "notes").mkdir()
    for number, text in enumerate(TEXTS[:25]):
        (notes / f"{number}.txt").write_text(text, "utf-8")
    (notes / "patient.txt").write_text("".join(f"Zbigniewa was seen on day {day}.\n\n" for day in range(3000)))
    with pytest.warns(UserWarning, match="has only"):
        train(tmp_path / "run", data=notes, tokenizer=small("wordpiece"), **SHORT | {"add_words": 9000})
    assert "Zbig" not in (tmp_path / "run/tokenizer.json").read_text("utf-8")
