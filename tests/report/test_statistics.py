import json

import numpy as np
import pytest

import maskloom as ml
from maskloom.report.findings import findings
from maskloom.report.page import page
from maskloom.report.statistics import measure
from tests import toy

PACKED = {"rows": ml.Chunks(pack=True), "layout": "segments", "last": "pad"}


def test_figures_equal_those_counted_from_the_batches():
    corpus = toy.sample()
    loader = ml.Loader(corpus, 64, 4096, rows=ml.Pairs(), last="short")
    statistics, (batch,) = json.loads(json.dumps(measure(loader), allow_nan=False)), list(loader)
    targets, lengths = batch["labels"] != -100, [len(tokens) for tokens in corpus]
    assert statistics["sample"]["padding_share"] == pytest.approx(1 - batch["attention_mask"].mean())
    assert statistics["targets"]["rate"] == targets.sum() / (batch["attention_mask"].sum() - 3 * len(targets))
    assert statistics["targets"]["mask_share"] == (batch["input_ids"][targets] == toy.MASK).mean()
    assert statistics["pairs"]["label_1_share"] == batch["next_sentence_label"].mean()
    assert statistics["data"]["document_lengths"]["median"] == np.median(lengths)
    for bin in statistics["data"]["document_lengths"]["histogram"]:
        assert bin["count"] == sum(bin["from"] <= length <= bin["to"] for length in lengths)
    assert sum(bin["count"] for bin in statistics["sample"]["sequence_lengths"]["histogram"]) == loader.num_rows
    packed = ml.Loader(corpus, 64, rows=ml.Pairs(pack=True), layout="segments")
    assert statistics["sample"]["packing_saves"] == pytest.approx(1 - packed.num_rows / loader.num_rows, abs=0.01)


def test_weights_show_in_the_mask_rate_by_frequency():
    corpus = toy.sample()
    objective = ml.MLM(word_weights=corpus.document_frequencies(), power=-2)
    rates = [bin["rate"] for bin in measure(ml.Loader(corpus, 64, objective=objective))["targets"]["by_word_frequency"]]
    assert rates == sorted(rates, reverse=True)
    assert rates[0] > 0.2 > 0.05 > rates[-1]


def test_sound_data_has_no_findings():
    loader = ml.Loader(toy.sample(), 128, **PACKED)
    assert findings(measure(loader)) == []
    assert "Nothing looks wrong" in page(loader, measure(loader))


@pytest.mark.filterwarnings("ignore::maskloom.DataWarning")
@pytest.mark.parametrize(
    ("documents", "options", "remedy"),
    [
        ([], {"rows": ml.Sentences()}, "rows.pack=true"),
        ([], {"rows": ml.Chunks(pack=True, max_per_row=1)}, "rows.max_per_row"),
        ([], {"rows": ml.Chunks(tail="drop")}, "rows.tail=drop"),
        ([], {"last": "drop"}, "last=pad"),
        ([], {"objective": ml.MLM(max_predictions=5)}, "objective.max_predictions"),
        ([], {"objective": ml.MLM(word_weights={"w5": 1})}, "--df"),
        (toy.documents(20), {}, "--dedupe"),
        ([[[toy.UNK] * 500]], {}, "--train-tokenizer"),
        ([[[first, second]] for first in range(5, 25) for second in range(5, 25)], {}, "--document-per"),
    ],
)
def test_a_fault_is_named_with_the_option_that_fixes_it(documents, options, remedy):
    loader = ml.Loader(toy.corpus(toy.documents(200) + documents), 128, **{**PACKED, **options})
    statistics = measure(loader)
    assert any(remedy in finding for finding in findings(statistics))
    assert remedy in page(loader, statistics)


def test_a_mix_has_a_report():
    loader = ml.Loader(ml.Mix({"x": (toy.sample(), 3), "y": (toy.sample(30), 1)}), 4096, **PACKED)
    statistics = measure(loader)
    assert statistics["data"]["shares"] == {"x": 0.75, "y": 0.25}
    assert "by part of the mix" in page(loader, statistics)
