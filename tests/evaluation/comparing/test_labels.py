import json

import pytest
import torch
from sklearn.metrics import f1_score

import maskloom as ml
from maskloom.evaluation.comparing import classifiers
from tests.evaluation.comparing.small import changed, compare, examples, model

TRAIN, TEST = examples(range(100, 164)), examples(range(200, 240))


def probe(labels=TRAIN, test_labels=TEST, **options):
    return compare([model("bytes")], labels=labels, test_labels=test_labels, frozen=True, **options).scores["labels"]


def written(path, records):
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_fine_tuning_learns_repeats_itself_and_flags_a_seed_with_one_class():
    learner = model("bytes", num_hidden_layers=1, initializer_range=0.02, hidden_dropout_prob=0.01)
    before, state = {name: each.clone() for name, each in learner[0].state_dict().items()}, torch.get_rng_state()
    dead = changed(learner, torch.Tensor.zero_)
    torch.set_rng_state(state)
    models = {"a": learner, "b": learner, "dead": dead}
    score = compare(models, labels=TRAIN, test_labels=TEST, epochs=8, learning_rate=0.02, seeds=2).scores["labels"]
    assert score.by_seed[0] == score.by_seed[1]
    assert score.values[0] > 0.9
    assert (score.values[2], score.accuracies[2]) == (pytest.approx(1 / 3), 0.5)
    assert score.verdicts == [None, "no clear difference", "worse"]
    assert score.one_class_seeds == [[], [], [0, 1]]
    assert "dead predicted only one class with seed 1" in score.notes
    assert all(each.equal(before[name]) for name, each in learner[0].state_dict().items())
    assert torch.get_rng_state().equal(state)
    one = compare([learner, dead], labels=TRAIN, test_labels=TEST, epochs=8, learning_rate=0.02, seeds=1).scores[
        "labels"
    ]
    assert (one.values[0], one.verdicts[1]) == (score.by_seed[0][0], "no verdict")


def test_the_score_is_macro_f1_and_the_test_labels_decide_nothing(monkeypatch):
    predictions, probed = [], classifiers.probed
    monkeypatch.setattr(classifiers, "probed", lambda *given: predictions.append(probed(*given)) or predictions[-1])
    probe()
    test = [{**each, "label": "plant" if number % 7 == 0 else each["label"]} for number, each in enumerate(TEST)]
    score = probe(test_labels=test)
    assert predictions[0].tolist() == predictions[1].tolist()
    truth, predicted = [each["label"] for each in test], [("animal", "tool")[each] for each in predictions[1]]
    assert score.values == pytest.approx([f1_score(truth, predicted, average="macro")])
    assert score.accuracies == pytest.approx([f1_score(truth, predicted, average="micro")])
    assert score.counts["classes only in test"] == 1


@pytest.mark.parametrize(
    "architecture", ["BertModel", "BertForSequenceClassification", "LlamaForCausalLM", "T5ForConditionalGeneration"]
)
def test_labels_need_no_masked_head(architecture):
    pair = model("bytes", architecture, **({"d_ff": 16, "d_kv": 8} if "T5" in architecture else {}))
    assert compare([pair], labels=TRAIN[:16], test_labels=TEST, epochs=1, seeds=1).scores["labels"].values[0] > 0
    if "Llama" not in architecture:
        with pytest.raises(ml.Error, match="--labels alone"):
            compare([pair], text=["the cat"])


def test_a_fifth_is_held_out_with_its_copies():
    marked = [{**each, "text": f"[[ {each['text']} ]]"} for each in TRAIN[:50]]
    counts = probe(TRAIN[:50] * 2 + marked, None).counts
    assert (counts["test examples"], counts["training examples"], counts["test texts in training"]) == (30, 120, 0)
    assert probe(test_labels=TEST + TRAIN[:3]).notes == ["test texts in training: 3"]


def test_long_and_empty_texts_are_taken():
    odd = [{"text": "the cat " * 5000, "label": "animal"}, {"text": "", "label": "tool"}]
    assert probe(TRAIN + odd).counts["texts cut short"] == 1


@pytest.mark.parametrize(
    ("cells", "values"),
    [("01", (0, 1)), (("0.0", "1.0"), ("0", "1")), (("False", "True"), (False, True)), (("-1", "1"), (-1, 1.0))],
)
def test_a_class_is_the_same_in_every_format(cells, values, tmp_path):
    rows = "".join(f'{each["label"]},"{each["text"]}"\r\n' for each in examples(range(100, 164), cells))
    (tmp_path / "train.csv").write_text(f"Kind,Sentence\r\n{rows}", encoding="utf-8-sig")
    test = [{"sentence": each["text"], "kind": each["label"]} for each in examples(range(200, 240), values)]
    score = probe(
        tmp_path / "train.csv", written(tmp_path / "test.jsonl", test), text_field="sentence", label_field="kind"
    )
    assert (score.values, score.notes) == (probe().values, [])


def test_codes_with_a_point_are_classes():
    codes = ("250.01", "401.9")
    assert probe(examples(range(100, 164), codes), examples(range(200, 240), codes)).values == probe().values


@pytest.mark.parametrize(
    ("test", "message", "way_on"),
    [
        ([*TEST, {"text": "the cat"}], r"test.jsonl:41: 'label' is missing.*check --label-field", {"on_error": "skip"}),
        ([*TEST, {"text": "the cat", "label": " "}], "'label' is missing", {"on_error": "skip"}),
        ([*TEST, {"text": "the cat", "label": ["a"]}], "--label-field takes strings", {"on_error": "skip"}),
        ([{"body": "the cat", "label": "animal"}], "--example-field", {"test_labels": None}),
        ([*TEST, {"text": "the cat", "label": "#N/A"}], "missing in 1 of.*'#N/A'.*'the cat'", {"on_error": "skip"}),
        ([*TEST, {"text": "the cat", "label": "Tool"}], "'Tool' and 'tool' both occur", {"test_labels": TEST}),
        (examples(range(9), (-1, -1)), "every label is -1", {"test_labels": None}),
        (examples(range(9), (0, 1)), "are none of those in training", {"test_labels": None}),
        (examples(range(9), (3.8, 4)), "decimal scores, such as 3.8", {"test_labels": None}),
        ([{"text": "the cat", "label": f"0.{n}5"} for n in range(9)], "decimal scores", {"test_labels": None}),
    ],
)
def test_labels_that_cannot_be_scored_are_refused_with_the_cause(test, message, way_on, tmp_path):
    options = {"test_labels": written(tmp_path / "test.jsonl", test)}
    with pytest.raises(ml.InputError, match=message):
        probe(**options)
    assert probe(**options | way_on).values[0] > 0


def test_na_is_a_missing_number_but_a_class_among_names():
    numbered, unknown = examples(range(100, 164), (0, 1)), [{"text": "the cat", "label": "NA"}] * 2
    with pytest.raises(ml.InputError, match="missing in 2 of"):
        probe(numbered + unknown, None)
    score = probe(numbered + unknown, None, on_error="skip")
    assert score.values == probe(numbered, None).values and "bad records skipped: 2" in score.notes
    assert probe(TRAIN + unknown).counts["training examples"] == len(TRAIN) + 2
    with pytest.raises(ml.InputError, match="'1' and 'true' both occur"):
        probe([*numbered, {"text": "the cat", "label": True}], None)


def test_too_little_to_learn_from_is_refused():
    with pytest.raises(ml.InputError, match="only the class 'animal'"):
        probe(TRAIN[::2])
    with pytest.raises(ml.InputError, match="too few different texts"):
        probe(TRAIN[:4], None)
    assert probe(TRAIN[:4]).values[0] > 0
