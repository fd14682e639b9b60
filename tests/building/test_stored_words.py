"""`build(words=...)`, and masks that follow the stored words."""

import gzip
import json
import re
import warnings
from itertools import accumulate, pairwise

import numpy as np
import pytest
import tokenizers

import maskloom as ml
from maskloom.corpus.stored import verify_corpus
from maskloom.tokenizer.engines import encoder
from tests import toy
from tests.building.support import contents, small_batches  # noqa: F401
from tests.support import MBERT, ROBERTA, XLMR, real_data
from tests.tokenizer.support import load

breakers = pytest.importorskip("icu4py.breakers")

TEXTS = [
    "我们今天在图书馆学习历史。明天上午，老师带学生去博物馆参观 3 个小时。",
    "私たちは毎朝公園を散歩します。今日は図書館で歴史の本を読みました。",
    "วันนี้อากาศดีมาก นักเรียนไปโรงเรียนแต่เช้า และคุณครูสอนวิชาประวัติศาสตร์",
    "Don't split naïve words 🙂, even beside 中文.",
] * 8


def build(texts, folder, tokenizer=MBERT, **options):
    warnings.filterwarnings("ignore", ".*unknown token")
    options = {"words": "icu", "workers": 1, "progress": False, **options}
    return ml.build(texts, folder, tokenizer=load(tokenizer), **options)


def tokens_by_word(text, library):
    """For each of ICU's words, the tokens that hold any of it."""
    offsets = np.array(library.encode(text, add_special_tokens=False).offsets)
    edges = pairwise(accumulate(map(len, breakers.WordBreaker(text, "und")), initial=0))
    return [
        np.flatnonzero((offsets[:, 0] < end) & (offsets[:, 1] > start))
        for start, end in edges
        if text[start:end].strip()
    ]


def targets_by_document(corpus, loader):
    """1 on an epoch's targets, 0 on other ordinary tokens, and NaN on unknown ones."""
    found = [np.where(ids == corpus.tokenizer.unk_id, np.nan, 0) for ids in corpus]
    rows, frame = toy.rows(loader), corpus.tokenizer.template
    for labels, bounds, sources in zip(
        rows.labels, rows.bounds, loader.row_maker.sources(np.arange(len(rows))), strict=True
    ):
        for start, source in zip(bounds + len(frame.prefix), sources, strict=False):
            found[source.document][source.start : source.end] += labels[start:][: source.end - source.start] != -100
    return found


def assert_whole_words(texts, name, folder, seq_len, units=("word", "span", "weights")):
    """Returns the mask rates."""
    corpus, library, rates = build(texts, folder, name), tokenizers.Tokenizer.from_str(load(name).json), []
    words = [tokens_by_word(text, library) for text in texts]
    for unit in units:
        options = {"word_weights": corpus.document_frequencies()} if unit == "weights" else {"unit": unit}
        loader = ml.Loader(
            corpus, seq_len, rows=ml.Sentences(pack=True), objective=ml.MLM(**options), layout="segments"
        )
        found = targets_by_document(corpus, loader)
        for targets, own in zip(found, words, strict=True):
            assert [word for word in own if not np.isnan(total := targets[word].sum()) and 0 < total < len(word)] == []
        rates.append(np.nanmean(np.concatenate(found)))
    return rates


@pytest.mark.parametrize("name", [ROBERTA, *(pytest.param(name, marks=pytest.mark.interop) for name in (MBERT, XLMR))])
def test_no_word_is_masked_in_part(name, tmp_path, monkeypatch):
    monkeypatch.setattr(encoder, "SECTION_BYTES", 300)
    assert min(assert_whole_words([*TEXTS, " ".join(TEXTS)], name, tmp_path / "c", 128)) > 0.1


@pytest.mark.interop
@pytest.mark.parametrize("name", [MBERT, XLMR])
@pytest.mark.parametrize("language", ["cmn", "jpn", "tha"])
def test_so_it_is_in_the_udhr_at_the_rate_asked_for(name, language, tmp_path):
    records = map(json.loads, gzip.decompress(real_data("text/udhr.jsonl.gz").read_bytes()).splitlines())
    texts = [record["text"] for record in records if record["lang"] == language][:2]
    rates = assert_whole_words(texts, name, tmp_path / "c", 512)
    print(name, language, np.round(rates, 4))
    assert rates == pytest.approx([0.15] * 3, abs=0.015)


def test_words_are_as_fine_as_the_tokens_allow_and_the_ids_stay(tmp_path):
    corpus, plain = build(TEXTS[:4], tmp_path / "icu"), build(TEXTS[:4], tmp_path / "plain", words=None)
    assert {"图书馆", "我们", "歴史", "Don't", "naïve"} & corpus.document_frequencies().keys() >= {
        "我们",
        "歴史",
        "Don't",
    }
    assert [ids.tolist() for ids in corpus] == [ids.tolist() for ids in plain] and corpus.digest != plain.digest
    assert (corpus.manifest["required_features"], plain.manifest["required_features"]) == (["words"], [])
    spaced = build(["我们 今天 在图书馆 学习。\n好"], tmp_path / "spaces", words="spaces")
    assert spaced.document_frequencies().keys() == {"我们", "今天", "在图书馆", "学习。", "好"}


def test_the_bits_survive_workers_shards_dedupe_append_and_merge(tmp_path):
    def words(corpus):
        return [np.concatenate([shard.word_starts(0, shard.num_tokens) for shard in corpus.shards]).tolist()]

    texts = [f"{number} {text}" for number, text in enumerate(TEXTS * 4)]
    whole = build(texts, tmp_path / "whole")
    for workers in (1, 2):
        cut = build(iter(texts + texts[:9]), tmp_path / f"{workers}", workers=workers, shard_tokens=999, dedupe=True)
    assert contents(tmp_path / "1") == contents(tmp_path / "2") and words(cut) == words(whole)
    halves = [build(half, tmp_path / name) for name, half in (("a", texts[:51]), ("b", texts[51:]))]
    assert (
        words(ml.merge(halves, tmp_path / "merged"))
        == words(build(texts[51:], tmp_path / "a", append=True))
        == words(whole)
    )
    plain = build(texts[:3], tmp_path / "plain", words=None)
    with pytest.raises(ml.OptionError, match="built with words=None, not 'icu'"):
        ml.merge([whole, plain], tmp_path / "no")
    with pytest.raises(ml.OptionError, match="built with words='icu', not None"):
        build(["more"], tmp_path / "a", append=True, words=None)


def test_damaged_bits_are_never_served(tmp_path):
    (path,) = build(TEXTS, tmp_path / "c").path.glob("shards/*/words.npy")
    path.write_bytes(path.read_bytes()[:-9] + bytes([path.read_bytes()[-9] ^ 4]) + path.read_bytes()[-8:])
    for use in (verify_corpus, lambda folder: ml.Loader(ml.open(folder), objective=ml.MLM(unit="word")).batch_at(0)):
        with pytest.raises(ml.DataError, match=r"words\.npy"):
            use(tmp_path / "c")


@pytest.mark.parametrize("rows", [ml.Pairs(pack=True), ml.Chunks(across_documents=True)])
def test_pairs_rows_across_documents_and_parts_without_stored_words_keep_their_words_apart(rows, tmp_path):
    stored = build(["我们 喜欢 学习。 " * 9] * 9, tmp_path / "a", words="spaces", split="sentence")
    plain = build(["Unbelievably so. " * 9] * 9, tmp_path / "b", words=None)
    seen = set()

    def note(tokens, word_ids, *_):
        seen.update("".join(stored.tokenizer.pieces(tokens[word_ids == word])) for word in range(1, word_ids.max()))
        return tokens, tokens

    mix = ml.Mix({"a": (stored, 1), "b": (plain, 1)})
    ml.Loader(mix, 48, 20, rows=rows, objective=ml.Custom(note), layout="segments").batch_at(0)
    assert {word.replace("#", "") for word in seen} == {"我们", "喜欢", "学习。", "Unbelievably", "so", "."}


def test_word_masks_on_unspaced_text_are_refused_with_advice_that_works(tmp_path):
    plain, by_word = build(TEXTS, tmp_path / "plain", words=None), ml.MLM(unit="word")
    chinese, english = (plain.select(np.arange(len(plain)) % 4 == number) for number in (0, 3))
    with pytest.raises(ml.OptionError, match="without spaces") as caught:
        ml.Loader(chinese, objective=by_word).batch_at(0)
    advised = build(TEXTS[::4], tmp_path / "advised", words=re.search(r'words="(\w+)"', str(caught.value))[1])
    for corpus, objective in ((advised, by_word), (chinese, ml.MLM()), (english, by_word)):
        assert (ml.Loader(corpus, objective=objective).batch_at(0)["labels"] != -100).any()


@pytest.mark.parametrize("options", [{"unit": "word"}, {"unit": "span"}, {"word_weights": {"w5" + "p205" * 19: 1}}])
def test_a_sequence_of_long_stored_words_still_gets_its_shortest(options, tmp_path):
    corpus = ml.build(
        [{"text": ("w5" + "p205" * 19 + " ") * 3}], tmp_path / "c", tokenizer=toy.tokenizer(), words="spaces"
    )
    batch = ml.Loader(corpus, 64, 1, objective=ml.MLM(max_predictions=30, **options)).batch_at(0)
    assert (batch["labels"] != -100).sum() == 20
