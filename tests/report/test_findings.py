"""Each piece of advice is provoked and then followed as it is worded, and its finding must go away."""

import json
import random
import re

import pytest
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from maskloom.report.findings import findings
from maskloom.report.statistics import measure
from tests import toy
from tests.support import ROBERTA
from tests.tokenizer.support import load

pytestmark = pytest.mark.filterwarnings("ignore::maskloom.DataWarning")

PADDING, RATE, NO_TARGET = "is padding", "The mask rate", "have no target"


def finding(data, about, *overrides):
    loader = ml.Loader.from_config({"seq_len": 128, "last": "pad"}, [*overrides, "layout=segments"], data=data)
    return next((found for found in findings(measure(loader)) if about in found), None)


def on_records(data, about, *overrides):
    return finding(data, about, "seq_len=null", *overrides)


def settings(advice):
    """The overrides that follow the advice's last verb."""
    return re.findall(r"[\w.]+=\w+", re.split(r"\b[Ss]et | with ", advice)[-1])


def follow(data, about, *overrides):
    advice = finding(data, about, *overrides)
    assert finding(data, about, *overrides, *settings(advice)) is None, advice
    return " ".join(settings(advice))


def of_lengths(*lengths, count=300):
    """Documents with these lengths in turn. A second sentence starts at the fiftieth token."""
    rng = random.Random(0)
    texts = [rng.choices(toy.WORDS, k=lengths[number % len(lengths)]) for number in range(count)]
    return toy.corpus([[text[:50], text[50:]] if text[50:] else [text] for text in texts])


def build(inputs, **options):
    return ml.build(inputs, toy.new_folder() / "corpus", workers=1, progress=False, **options)


def words(count, seed):
    return " ".join(random.Random(seed).choices(toy.VOCABULARY[5:205], k=count))


def records(corpus, **options):
    ml.export(ml.Loader(corpus, 128), folder := toy.new_folder() / "records", "raw", **options)
    return ml.open(folder, tokenizer=corpus.tokenizer)


@pytest.mark.parametrize("about", ["are unknown", NO_TARGET])
def test_text_that_the_tokenizer_does_not_know_needs_another_tokenizer(about):
    texts = [words(40, seed) for seed in range(20)] + ["Каждый человек имеет право на образование"] * 5
    assert "--train-tokenizer" in finding(build(texts, tokenizer=toy.tokenizer()), about)
    assert finding(build(texts, train_tokenizer="wordpiece", vocab_size=300), about) is None
    assert finding(build(texts, tokenizer=load(ROBERTA)), about) is None
    assert finding(build(texts[:20], tokenizer=toy.tokenizer()), about) is None


def test_copies_go_with_dedupe():
    texts = [words(40, seed % 30) for seed in range(40)]
    assert "--dedupe" in finding(build(texts, tokenizer=toy.tokenizer()), "are copies")
    assert finding(build(texts, tokenizer=toy.tokenizer(), dedupe=True), "are copies") is None


def test_lines_and_titles_that_were_read_as_documents_need_other_options(tmp_path):
    (tmp_path / "a.txt").write_text("".join(words(10, seed) + "\n" * (1 + (seed % 5 == 4)) for seed in range(50)))
    pages = [{"title": words(2, seed), "body": words(50, seed)} for seed in range(10)]
    for inputs, option, wrong, right in [
        (tmp_path / "a.txt", "document_per", "line", "paragraph"),
        (pages, "text_field", "title", "body"),
    ]:
        before, after = (build(inputs, tokenizer=toy.tokenizer(), **{option: value}) for value in (wrong, right))
        assert "--" + option.replace("_", "-") in finding(before, "Half the documents")
        assert finding(after, "Half the documents") is None


def test_short_sequences_are_packed():
    assert follow(toy.sample(), PADDING) == "rows.pack=true"
    assert follow(of_lengths(1, 2, count=3000), PADDING) == "rows.pack=true"


def test_padding_that_packing_leaves_is_foretold():
    assert "14% padding stays" in finding(of_lengths(20), PADDING)
    assert finding(of_lengths(20), PADDING, "rows.pack=true").startswith("14% of every batch")
    assert follow(of_lengths(20), PADDING) == "rows.kind=chunks rows.across_documents=true"


@pytest.mark.parametrize("limit", [1, 2])
def test_the_limit_of_sequences_is_raised_where_rows_reach_it(limit):
    assert "rows.max_per_row=" in follow(toy.sample(), PADDING, "rows.pack=true", f"rows.max_per_row={limit}")


@pytest.mark.parametrize("rows", ["sentences", "chunks", "pairs"])
@pytest.mark.parametrize("limit", [1, 32])
def test_at_one_sequence_a_row_the_limit_is_not_blamed(rows, limit):
    recipe = f"rows.kind={rows}", "rows.pack=true", f"rows.max_per_row={limit}"
    assert follow(of_lengths(70, 90), PADDING, *recipe) == "rows.kind=chunks rows.across_documents=true"


def test_too_little_text_for_its_rows_needs_shorter_ones():
    recipe = "rows.kind=chunks", "rows.across_documents=true", "rows.pack=true"
    assert "Lower seq_len" in finding(of_lengths(70, count=8), PADDING, *recipe, "seq_len=512")
    assert finding(of_lengths(70, count=8), PADDING, *recipe, "seq_len=32") is None


@pytest.mark.parametrize(("about", "length"), [(PADDING, 20), (RATE, 9)])
def test_records_whose_rows_are_at_fault_give_way_to_a_corpus(about, length):
    corpus = of_lengths(length, count=600)
    advice = on_records(records(corpus), about, "objective.kind=mlm")
    assert "Build a corpus from their text" in advice
    assert finding(corpus, about, *settings(advice)) is None


@pytest.mark.parametrize(
    "recipe", [("rows.kind=chunks", "rows.tail=drop"), ("rows.min_tokens=5",), ("rows.kind=pairs",)]
)
def test_dropped_tokens_come_back(recipe):
    assert follow(of_lengths(1, 1, 1, 1, 140), "never seen", *recipe)


@pytest.mark.parametrize("ranks", [1, 3])
def test_rows_left_out_come_back_by_either_option(ranks):
    recipe = "last=drop", f"batch_size={180 // ranks}", "rank=0", f"world_size={ranks}"
    options = settings(finding(of_lengths(50), "leaves out", *recipe))
    assert options == ["last=pad", f"batch_size={15 // ranks}"]
    assert [finding(of_lengths(50), "leaves out", *recipe, option) for option in options] == [None, None]


def test_uneven_pairs_are_drawn_again(tmp_path):
    ml.export(ml.Loader(toy.sample(), 128, rows=ml.Pairs()), tmp_path / "even", "tfrecord")
    even = ml.open(tmp_path / "even", tokenizer=toy.tokenizer())

    class Uneven(type(even)):
        def read(self, rows):
            examples = super().read(rows)
            examples.pair_labels[:] = 1
            return examples

    even.__class__ = Uneven
    ml.export(ml.Loader(even), tmp_path / "uneven", "tfrecord")
    advice = on_records(ml.open(tmp_path / "uneven"), "pair labels")
    assert finding(toy.sample(), "pair labels", *settings(advice)) is None
    assert settings(advice) == ["rows.kind=pairs"]


def test_a_table_of_words_that_does_not_fit_is_made_anew(tmp_path):
    (tmp_path / "old.json").write_text(json.dumps({"w5": 1}))
    advice = finding(toy.sample(), "covers", f"objective.word_weights={tmp_path / 'old.json'}")
    names = {"CORPUS": str(toy.sample().path), "FILE": str(tmp_path / "new.json")}
    command = [names.get(word, word) for word in re.search("`maskloom (.*)`", advice)[1].split()]
    assert CliRunner().invoke(app, command).exit_code == 0
    assert finding(toy.sample(), "covers", settings(advice)[0].replace("FILE", names["FILE"])) is None


@pytest.mark.parametrize("unit", ["token", "word", "span"])
def test_the_limit_of_targets_is_lifted_where_it_lowers_the_rate(unit):
    recipe = f"objective.unit={unit}", "objective.max_predictions=5"
    assert follow(toy.sample(), RATE, *recipe) == "objective.max_predictions=null"


@pytest.fixture(scope="module")
def chinese():
    rng, letters = random.Random(0), "人人生而自由在尊严和权利上一律平等他们赋有理性良心并应以兄弟关系的精神相对待"
    texts = ["".join("".join(rng.choices(letters, k=rng.randint(5, 25))) + "。" for _ in range(30)) for _ in range(30)]
    return build(texts, tokenizer=load(ROBERTA))


@pytest.mark.parametrize("unit", ["word", "span"])
def test_words_of_chinese_that_are_too_long_do_not_get_the_limit_blamed(chinese, unit):
    recipe = "seq_len=96", f"objective.unit={unit}"
    assert follow(chinese, RATE, *recipe) == "objective.unit=token"
    both = follow(chinese, RATE, *recipe, "objective.max_predictions=5")
    assert both == "objective.max_predictions=null objective.unit=token"


@pytest.mark.parametrize("about", [RATE, NO_TARGET])
def test_weights_that_leave_too_little_to_mask_are_dropped(about, tmp_path):
    (tmp_path / "few.json").write_text(json.dumps({"w5": 1, "w6": 2}))
    recipe = f"objective.word_weights={tmp_path / 'few.json'}", "objective.power=2"
    assert follow(toy.sample(), about, *recipe) == "objective.word_weights=null objective.power=1"


def test_budgets_that_round_down_need_longer_sequences():
    assert follow(of_lengths(9), RATE) == "rows.kind=chunks rows.across_documents=true"


def test_coins_that_leave_rows_without_targets_give_way_to_an_exact_count():
    assert follow(of_lengths(5), NO_TARGET, "objective.count=bernoulli") == "objective.count=exact"


def test_records_without_targets_are_masked_anew():
    unmasked = records(toy.sample(), masked=False)
    assert on_records(unmasked, NO_TARGET, *settings(on_records(unmasked, NO_TARGET))) is None
