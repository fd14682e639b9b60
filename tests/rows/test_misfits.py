import json

import pytest

import maskloom as ml
from tests import toy
from tests.support import maskloom

pytestmark = pytest.mark.filterwarnings("ignore::maskloom.DataWarning")


@pytest.fixture(scope="module")
def corpus():
    records = [{"text": f"w5 w6 w{number + 5}", "lang": "en"} for number in range(200)]
    records += [{"text": "z y x w7", "lang": "am"}] * 20
    return ml.build(records, toy.new_folder(), tokenizer=toy.tokenizer(), keep=["lang"], progress=False)


def mix(corpus, **weights):
    return ml.Mix({lang: (corpus.where({"lang": lang}), weight) for lang, weight in weights.items()})


def test_a_part_that_is_mostly_unknown_is_refused_by_name_until_it_has_no_weight(corpus):
    with pytest.raises(ml.OptionError, match=r"of the Mix part 'am' are the unknown token.*weight of 0"):
        next(iter(ml.Loader(mix(corpus, en=1, am=1), 16, 4)))
    for data in (corpus, mix(corpus, en=1, am=0), mix(corpus, en=1)):
        assert toy.UNK not in ml.Loader(data, 16, 4, shuffle=False).batch_at(0)["input_ids"]


def test_a_later_stage_is_refused_at_the_first_batch(corpus):
    stages = [ml.Stage(tokens=200, weights={"en": 1}), ml.Stage(tokens=200, weights={"en": 1, "am": 1})]
    with pytest.raises(ml.OptionError, match="'am'"):
        ml.Loader(mix(corpus, en=1, am=1), 16, 4, stages=stages).batch_at(0)


def test_unknown_text_is_not_exported_as_rows(corpus, tmp_path):
    with pytest.raises(ml.OptionError, match="unknown token"):
        ml.export(ml.Loader(corpus.where({"lang": "am"}), 16, 4), tmp_path / "out", "tfrecord")


def state_at(loader, position):
    loader.seek(position)
    return json.loads(json.dumps(loader.state_dict()))


@pytest.mark.parametrize("stages", [None, [ml.Stage(tokens=200)] * 2])
def test_a_run_that_has_begun_on_such_text_goes_on(corpus, stages):
    for data in (corpus.where({"lang": "am"}), mix(corpus, en=1, am=9)):
        resumed = ml.Loader(data, 16, 4, stages=stages)
        resumed.load_state_dict(state_at(ml.Loader(data, 16, 4, stages=stages), 4))
        assert toy.UNK in next(iter(resumed))["input_ids"]


@pytest.mark.parametrize(("weights", "position"), [({"en": 1}, 4), ({"en": 1, "am": 1}, 0)])
def test_a_state_excuses_no_part_that_it_had_not_begun(corpus, weights, position):
    loader = ml.Loader(mix(corpus, en=1, am=1), 16, 4)
    loader.load_state_dict(state_at(ml.Loader(mix(corpus, **weights), 16, 4), position))
    with pytest.raises(ml.OptionError, match="'am'"):
        next(iter(loader))


@pytest.mark.parametrize(("command", "said"), [("show", "[UNK]"), ("stats", "unknown to the tokenizer")])
def test_show_and_stats_can_look_at_unknown_text(corpus, command, said):
    done = maskloom(command, corpus.path, "data.where.lang=am", "--seq-len", "16", "--batch-size", "4")
    assert said in " ".join(done.stdout.split())


@pytest.mark.parametrize("name", ["google-bert/bert-base-multilingual-cased", "FacebookAI/roberta-base"])
@pytest.mark.parametrize("options", [{"unit": "word"}, {"unit": "span"}, {"word_weights": {"the": 1}}])
def test_masks_that_need_words_are_refused_only_where_most_text_is_unspaced(name, options):
    texts = [
        "今天早上下了很大的雨，我们都没有出门。",
        "In the north, the word for rain is 雨, and it falls on most days.",
    ]
    corpus = ml.build([{"text": text} for text in texts], toy.new_folder(), tokenizer=name, progress=False)
    chinese, english = (ml.Loader(corpus.select([n]), 64, 1, objective=ml.MLM(**options)) for n in (0, 1))
    with pytest.raises(ml.OptionError, match="--words icu"):
        chinese.batch_at(0)
    assert (english.batch_at(0)["labels"] != -100).any()
