import gzip
import json
import math

import pytest
import torch
import transformers

import maskloom as ml
from maskloom.evaluation.comparing import word_scores
from tests.evaluation.comparing import small
from tests.evaluation.comparing.small import PAIRS, TEXTS, changed, compare, model, trained
from tests.support import BERT, ROBERTA, XLMR, real_data

SOME = [*TEXTS[:4], "A [MASK] is text, as [SEP] is."]
CHINESE = ["我们喜欢吃中国菜。今天天气很好。", "今天我们吃中国菜。"]


def text_score(models, text=TEXTS, **options):
    return compare(models, text=text, **options).scores["text"]


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "unigram"])
def test_a_text_scores_as_with_one_mask_at_a_time_batched_or_not(kind, monkeypatch):
    pair, texts = model(kind), SOME if kind != "unigram" else TEXTS[:4]  # transformers' Unigram finds [MASK] in text
    expected = pytest.approx([small.naive_bits_per_byte(pair, texts)], rel=1e-5)
    assert text_score([pair], texts).values == expected
    monkeypatch.setattr(word_scores, "batch_tokens", lambda model: 1)
    assert text_score([pair], texts).values == expected


@pytest.mark.parametrize("kind", ["wordpiece", "bytes", "unigram"])
def test_a_mask_in_the_text_stays_text(kind):
    pair, seen = model(kind), []
    pair[0].bert.embeddings.word_embeddings.register_forward_pre_hook(lambda _, given: seen.append(given[0]))
    assert text_score([pair], ["the [MASK] cat"]).counts == {"words": 3, "left_out": 0, "documents": 1}
    assert any("the [ MASK ] [MASK]".replace(" ", "") in pair[1].decode(row).replace(" ", "") for row in seen[0])
    assert not (seen[0] == pair[1].mask_token_id).all(0).any()


@pytest.mark.parametrize(
    ("architecture", "sizes"),
    [
        ("RobertaForMaskedLM", {}),
        ("XLMRobertaForMaskedLM", {}),
        ("CamembertForMaskedLM", {}),
        ("ElectraForMaskedLM", {}),
        ("DistilBertForMaskedLM", {"hidden_dim": 16}),
        ("ModernBertForMaskedLM", {}),
        ("MobileBertForMaskedLM", {"embedding_size": 8, "intra_bottleneck_size": 8}),
        ("LlamaForCausalLM", {"is_causal": False}),
    ],
)
def test_other_types_score_as_with_one_mask_at_a_time(architecture, sizes):
    pair = model("bytes", architecture, **sizes)
    expected = small.naive_bits_per_byte(pair, SOME[:1], early=int("Causal" in architecture))
    assert text_score([pair], SOME[:1]).values == pytest.approx([expected], rel=1e-5)


@pytest.mark.interop
@pytest.mark.parametrize("name", [BERT, ROBERTA, XLMR])
def test_published_vocabularies_score_as_with_one_mask_at_a_time(name):
    pair = model(tokenizer=transformers.AutoTokenizer.from_pretrained(name), num_hidden_layers=1)
    texts = ["bartholomew can't, won't (in 1987) unfold", "a [mask] costs 5€, not ±7"]
    assert text_score([pair], texts).values == pytest.approx([small.naive_bits_per_byte(pair, texts)], rel=1e-5)


def test_logits_are_made_only_at_the_scored_places():
    pair, places = model(), []
    pair[0].get_output_embeddings().register_forward_hook(
        lambda _, given, logits: places.append(logits[..., 0].numel())
    )
    text_score([pair], TEXTS[:3])
    assert sum(places) == sum(len(pair[1].tokenize(text)) for text in TEXTS[:3])


def test_a_causal_model_gets_plain_bits_per_byte_and_only_its_own_kind():
    network, tokenizer = pair = model("bytes", "LlamaForCausalLM")
    texts = [*SOME[:3], "Two\n\n  lines, ±"]
    rows = [torch.tensor([tokenizer.encode(text)[:-1]]) for text in texts]
    nats = sum(network(row, labels=row).loss.item() * (row.shape[1] - 1) for row in rows)
    assert text_score([pair], texts).values == pytest.approx([nats / math.log(2) / len("".join(texts).encode())])
    with pytest.raises(ml.OptionError, match="is masked and LlamaForCausalLM is causal"):
        text_score([model(), pair])
    assert compare([model(), pair], pairs=PAIRS).scores["pairs"].intervals[1]


def test_a_model_is_level_with_itself_and_better_than_a_noisy_copy():
    noisy = changed(trained(), lambda weights: weights.add_(torch.randn_like(weights)))
    score = text_score([trained(), trained(), noisy])
    assert score.verdicts == [None, "no clear difference", "worse"]
    assert score.intervals[:2] == [None, (0, 0)]
    assert 0 < score.intervals[2][0] < score.values[2] - score.values[0] < score.intervals[2][1]
    assert text_score([noisy, trained()]).verdicts == [None, "better"]


def test_the_sample_depends_on_the_text_and_the_seed_alone():
    alone = text_score([model()], words=50)
    assert alone.counts["words"] == 50
    assert alone.intervals == alone.verdicts == [None]
    assert text_score([model("bytes"), model(), model("unigram")], words=50).values[1] == pytest.approx(alone.values[0])
    assert text_score([model()], words=50, seed=1).values != alone.values


def test_the_sample_is_drawn_from_all_of_the_text():
    texts = ["± ± ± ± ± ± ± ± ±"] * 300 + ["horse"] * 900  # the first 75% of the words are unknown
    assert 260 < text_score([model()], texts, words=400).counts["left_out"] < 340


def test_if_one_model_folds_the_text_it_is_folded_for_all():
    score = text_score([model(), model("uncased")], [*SOME, TEXTS[0].replace("the", "café")])
    assert score.values[0] == score.values[1]
    assert "case and accents were folded" in score.notes[0]


def test_a_word_that_one_model_cannot_spell_is_left_out_for_all():
    score = text_score([model("bytes"), model()], [*TEXTS[:9], "the ± day"])
    assert score.counts["left_out"] == 1
    assert score.verdicts[1] != "no verdict"
    assert "±" not in [example.answer for example in score.examples]


@pytest.mark.parametrize("kind", ["wordpiece", "unigram", "dropping"])
def test_a_tokenizer_that_knows_none_of_the_words_wins_nothing(kind):
    ignorant = model(tokenizer=small.vocabulary(kind, ("ξ ψ ω",)))
    result = compare([trained(), ignorant], text=TEXTS, pairs=PAIRS)
    assert [score.verdicts[1] for score in result.scores.values()] == ["no verdict"] * 2
    assert "Past a tenth" in str(result)
    assert json.loads(result.to_json())["scores"]["pairs"]["values"] == [None, None]


def test_past_a_tenth_of_the_words_there_is_no_verdict():
    score = text_score([trained(), model()], [f"{text} ± ±" for text in TEXTS[:8]])
    assert (score.verdicts[1], score.intervals[1]) == ("no verdict", None)
    assert score.values[0] < score.values[1]


def test_all_see_the_context_that_the_shortest_can():
    short, long, widths = model(max_position_embeddings=24), model(), []
    long[0].bert.embeddings.word_embeddings.register_forward_pre_hook(lambda _, given: widths.append(given[0].shape[1]))
    score = text_score([short, long], [" ".join(TEXTS[:20])])
    assert max(widths) <= 24
    assert score.counts["words"] == len(" ".join(TEXTS[:20]).split())
    assert "by passage" in score.notes[0]


def test_one_short_text_has_no_verdict():
    assert text_score([trained(), model()], [TEXTS[0]] * 9).verdicts[1] == "no verdict"


def test_text_without_spaces_has_icus_words_and_no_token_is_cut():
    breakers = pytest.importorskip("icu4py.breakers")
    words = [list(breakers.WordBreaker(text, "und")) for text in CHINESE]
    numbers = [[number for number, word in enumerate(each) for _ in word] for each in words]
    nats = sum(small.naive_nats(model(), text, each) for text, each in zip(CHINESE, numbers, strict=True))
    assert text_score([model()], CHINESE).values == pytest.approx([nats / math.log(2) / len("".join(CHINESE).encode())])
    joined = text_score([model(), model("bytes")], CHINESE)
    assert joined.counts["left_out"] == 0
    assert "我们喜欢吃中国菜" in [example.answer for example in joined.examples]  # one token of the second model


@pytest.mark.parametrize("kind", ["wordpiece", "bytes"])
def test_pairs_score_as_with_one_mask_at_a_time(kind):
    pair, pairs = model(kind), PAIRS[:6]
    margins = [
        small.naive_nats(pair, each["sentence_bad"]) - small.naive_nats(pair, each["sentence_good"]) for each in pairs
    ]
    score = compare([pair, changed(pair, torch.Tensor.zero_)], pairs=pairs).scores["pairs"]
    assert score.values[0] == sum(margin > 0 for margin in margins) / len(pairs)
    assert sorted(example.values[0] for example in score.examples) == pytest.approx(sorted(margins), abs=1e-3)


def test_a_model_with_constant_logits_wins_no_pair():
    flat, by_frequency = changed(trained(), torch.Tensor.zero_), changed(trained(), torch.Tensor.zero_)
    by_frequency[0].cls.predictions.bias.data.normal_()
    assert compare([flat, by_frequency], pairs=PAIRS).scores["pairs"].values == [0, 0]
    shorter = [{"sentence_good": text, "sentence_bad": f"{text} the"} for text in TEXTS[:5]]
    assert compare([flat], pairs=shorter).scores["pairs"].values == [0]


def test_a_pair_that_folding_makes_equal_is_a_tie():
    pairs = [{"sentence_good": text, "sentence_bad": text.upper()} for text in TEXTS[:8]]
    assert compare([model("uncased")], pairs=pairs).scores["pairs"].values == [0]


@pytest.mark.interop
def test_bert_gets_the_published_share_of_blimp():
    """On a fifth of a file, whose 1,000 pairs give 99.0%."""
    lines = gzip.decompress(real_data("blimp/anaphor_gender_agreement.jsonl.gz").read_bytes()).splitlines()
    result = compare("google-bert/bert-base-cased", pairs=list(map(json.loads, lines[:200])))
    assert result.scores["pairs"].values[0] == pytest.approx(0.99, abs=0.0101)


def test_a_pair_with_an_empty_or_overlong_sentence_is_left_out():
    odd = [{"sentence_good": good, "sentence_bad": "the"} for good in ("", " ", "cat " * 200)]
    assert compare([model()], pairs=PAIRS[:2] + odd).scores["pairs"].counts == {"pairs": 2, "left_out": 3}


def test_an_unknown_mark_leaves_its_word_out():
    assert text_score([model("unigram")], ["the cat\u0301 sees"]).counts["left_out"] == 1
