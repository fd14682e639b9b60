import json
import random
import warnings

import pytest
import tokenizers
import transformers

import maskloom as ml
from maskloom.tokenizer.vocab_file import SPECIALS
from tests.support import BERT
from tests.tokenizer.support import load

pytestmark = pytest.mark.filterwarnings("error::maskloom.DataWarning")

MARKED = [
    "がっこう で パン",
    "한국어 학교",
    "น้ำ ที่ ดี",
    "हिंदी में क्या",
    "كَتَبَ أحمد آمن",
    "שָׁלוֹם",
    "café tiếng việt",
    "ёж мой",
    "ελληνικά",
]
ESM = ["<cls>", "<pad>", "<eos>", "<unk>", *"LAGVSERTIDPKQNFYMHWCXBUZO.-", "<null_1>", "<mask>"]
JAPANESE = [*SPECIALS, "東京", "大学", "##大学", "が", "##が", "で", "学", "##ぶ", "。", "Tokyo", "tokyo"]


def write(folder, pieces, **config):
    (folder / "vocab.txt").write_text("\n".join(pieces), "utf-8")
    if config:
        (folder / "tokenizer_config.json").write_text(json.dumps(config))
    return folder / "vocab.txt"


def english():
    return load(BERT).pieces(range(load(BERT).vocab_size))


def framed(tokenizer, text):
    return [*tokenizer.template.prefix, *tokenizer.encode(text).tolist(), *tokenizer.template.suffix]


@pytest.mark.parametrize("text", MARKED)
@pytest.mark.parametrize("strips", [False, True])
def test_a_bare_vocabulary_reads_text_as_its_trainer_did(text, strips, tmp_path):
    trained = tokenizers.BertWordPieceTokenizer(lowercase=True, strip_accents=strips)
    trained.train_from_iterator([f"The word {text}"] * 3, show_progress=False)
    trained.save_model(str(tmp_path))
    expected = trained.encode(f"THE {text}", add_special_tokens=False)
    assert ml.Tokenizer(tmp_path).encode(f"THE {text}").tolist() == expected.ids
    assert "[UNK]" not in expected.tokens


def test_a_few_marked_letters_in_a_large_vocabulary_are_kept(tmp_path):
    tokenizer = ml.Tokenizer(write(tmp_path, [*english(), "é", "##é"]))
    assert tokenizer.pieces(tokenizer.encode("Olé")) == ["ol", "##é"]


def test_stray_marks_in_a_stripped_vocabulary_draw_a_warning_whose_advice_works(tmp_path):
    pieces = [*english(), "café", "\ufe0f"]
    with pytest.warns(ml.DataWarning, match="2 of its tokens, such as 'café'.*\"strip_accents\": false"):
        stripping = ml.Tokenizer(write(tmp_path, pieces))
    assert stripping.pieces(stripping.encode("naïve café")) == ["naive", "cafe"]
    assert json.loads(stripping.json)["normalizer"] == json.loads(load(BERT).json)["normalizer"]
    for strips, piece in ((False, "café"), (True, "cafe")):
        tokenizer = ml.Tokenizer(write(tmp_path, pieces, strip_accents=strips))
        assert tokenizer.pieces(tokenizer.encode("Café")) == [piece]


def test_a_config_that_strips_the_vocabularys_marks_is_obeyed_with_a_warning(tmp_path):
    with pytest.warns(ml.DataWarning, match="such as 'が'"):
        tokenizer = ml.Tokenizer(write(tmp_path, [*SPECIALS, "か", "が"], do_lower_case=True))
    assert tokenizer.pieces(tokenizer.encode("が")) == ["か"]


@pytest.mark.interop
@pytest.mark.parametrize("name", ["google-bert/bert-base-multilingual-uncased", "google-bert/bert-base-chinese"])
def test_googles_stripped_vocabularies_still_strip(name, tmp_path):
    tokenizer = ml.Tokenizer(name)
    bare = ml.Tokenizer(write(tmp_path, tokenizer.pieces(range(tokenizer.vocab_size))))
    assert json.loads(bare.json)["normalizer"] == json.loads(load(BERT).json)["normalizer"]


def test_words_of_chinese_characters_that_can_never_occur_draw_a_warning_whose_advice_works(tmp_path):
    with pytest.warns(ml.DataWarning, match="such as '東京'.*\"tokenize_chinese_chars\": false"):
        ml.Tokenizer(write(tmp_path, JAPANESE))
    tokenizer = ml.Tokenizer(write(tmp_path, JAPANESE, tokenize_chinese_chars=False))
    assert tokenizer.pieces(tokenizer.encode("東京 が")) == ["東京", "が"]


@pytest.mark.parametrize(
    ("pieces", "options"), [(ESM, {}), ([*ESM[:4], "<mask>", "AAC", "ACG", "GT", *"ACGTN"], {"eos_token": None})]
)
def test_esm_gives_the_ids_of_transformers_as_an_object_and_as_a_folder(pieces, options, tmp_path):
    live = transformers.EsmTokenizer(write(tmp_path, pieces), **options)
    live.save_pretrained(tmp_path / "saved")
    tokenizer, rng = ml.Tokenizer(live), random.Random(0)
    assert tokenizer == ml.Tokenizer(tmp_path / "saved")
    assert (tokenizer.mask_id, tokenizer.pad_id, tokenizer.vocab_size) == (live.mask_token_id, 1, len(pieces))
    for _ in range(200):
        text = "".join(rng.choices("AAACCGGTLMK.-Jj* \n", k=rng.randint(0, 40)))
        assert framed(tokenizer, text) == live.encode(text), text


def test_a_bare_esm_vocabulary_is_known_and_its_corpus_masks_and_saves(tmp_path):
    live = transformers.EsmTokenizer(write(tmp_path, ESM))
    assert ml.Tokenizer(tmp_path / "vocab.txt") == ml.Tokenizer(live)
    corpus = ml.build(["MKTAYIAKQRQISFVKSHFS"], tmp_path / "corpus", tokenizer=live, progress=False)
    batch = ml.Loader(corpus, 22, 1, objective=ml.MLM(unit="word")).batch_at(0)
    assert (batch["labels"] != -100).sum() == 3
    saved = transformers.AutoTokenizer.from_pretrained(corpus.path)
    assert saved.encode("MKT<mask>A", "LL") == live.encode("MKT<mask>A", "LL")


@pytest.mark.parametrize("options", [{}, {"do_lower_case": True}, {"do_word_tokenize": False}])
def test_japanese_bert_without_an_analyser_gives_the_ids_of_transformers(options, tmp_path):
    live = transformers.BertJapaneseTokenizer(write(tmp_path, JAPANESE), **options)
    for text in ("東京大学が 学ぶ。 Tokyo で", "東京\u3000大学 か\u3099 学ぶ 。"):
        assert framed(ml.Tokenizer(live), text) == live.encode(text)


def test_japanese_bert_with_mecab_gets_advice_that_works(tmp_path):
    write(tmp_path, JAPANESE, tokenizer_class="BertJapaneseTokenizer", word_tokenizer_type="mecab")
    with pytest.raises(ml.InputError, match=r"words with mecab.*word_tokenizer\.tokenize.*do_word_tokenize=False"):
        ml.Tokenizer(tmp_path)
    tokenizer = ml.Tokenizer(transformers.AutoTokenizer.from_pretrained(tmp_path, do_word_tokenize=False))
    assert tokenizer.pieces(tokenizer.encode("東京大学 で 学ぶ 。")) == ["東京", "##大学", "で", "学", "##ぶ", "。"]


def test_other_python_tokenizers_are_refused_without_advice_that_goes_in_a_circle(tmp_path):
    class Mine(transformers.EsmTokenizer):
        def _tokenize(self, text):
            return list(text[::-1])

    by_character = transformers.BertJapaneseTokenizer(write(tmp_path, JAPANESE), subword_tokenizer_type="character")
    for live in (transformers.ByT5Tokenizer(), by_character, Mine(write(tmp_path, ESM))):
        with pytest.raises(ml.InputError, match=r"only as Python code.*--train-tokenizer") as raised:
            ml.Tokenizer(live)
        assert "AutoTokenizer" not in str(raised.value)


def test_a_class_with_rules_of_its_own_loads_as_the_advice_says(tmp_path):
    write(tmp_path, ["<s>", "<pad>", "</s>", "[UNK]", "<mask>", "one"], tokenizer_class="MPNetTokenizer")
    with pytest.raises(ml.InputError, match=r"MPNetTokenizer.*AutoTokenizer.*is_fast"):
        ml.Tokenizer(tmp_path)
    assert framed(ml.Tokenizer(transformers.AutoTokenizer.from_pretrained(tmp_path)), "One") == [0, 5, 2]


@pytest.mark.parametrize("ends", [("[CLS]", "[SEP]"), ("<s>", "</s>")])
def test_masked_rows_without_the_framing_that_the_vocabulary_has_draw_a_warning_whose_advice_works(ends, tmp_path):
    trained, texts = tokenizers.BertWordPieceTokenizer(), ["The cat sat down."] * 4
    trained.train_from_iterator(texts, special_tokens=["[PAD]", "[UNK]", "[MASK]", *ends], show_progress=False)
    corpus = ml.build(texts, tmp_path / "corpus", tokenizer=trained, progress=False)
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ml.Loader(corpus, 16, 1)
    assert f"ml.Tokenizer(source, cls={ends[0]!r}, sep={ends[1]!r})" in str(caught[0].message)
    assert caught[0].filename == __file__

    tokenizer = ml.Tokenizer(trained, cls=ends[0], sep=ends[1])
    rebuilt = ml.build(texts, tmp_path / "again", tokenizer=tokenizer, progress=False)
    for mended in (ml.open(corpus.path, tokenizer=tokenizer), rebuilt):
        row = ml.Loader(mended, 7, 1).batch_at(0)["input_ids"][0]
        assert tokenizer.pieces(row[[0, -1]]) == list(ends)
    ml.Loader(corpus, 16, 1, rows=ml.Chunks(frame=False))
    ml.Loader(corpus, 16, 1, objective=ml.Causal())
