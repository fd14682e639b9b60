import json
import random

import numpy as np
import pytest
import tokenizers
from tokenizers import models, normalizers, pre_tokenizers

import maskloom as ml
from maskloom.building import input_plan, tokenizer_fit, tokenizer_sample
from maskloom.corpus.manifest import read_manifest, seal
from tests import toy
from tests.array_corpora import write_corpus
from tests.support import PROSE

BERT, GPT2, ROBERTA = "google-bert/bert-base-uncased", "openai-community/gpt2", "FacebookAI/roberta-base"
KNOWN, UNKNOWN = "w5 w6 w7 w8 w9", "zz yy xx qq w5"

pytestmark = pytest.mark.filterwarnings("ignore::maskloom.DataWarning")


def build(inputs, tokenizer=None, **options):
    if isinstance(inputs, list):
        inputs = [{"text": each} if isinstance(each, str) else each for each in inputs]
    if "train_tokenizer" not in options:
        options["tokenizer"] = tokenizer or toy.tokenizer()
    return ml.build(inputs, options.pop("output", None) or toy.new_folder(), workers=1, progress=False, **options)


def write(path, texts):
    path.write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))


def bpe(letters, splitter=None, normalizer=None):
    """With no unknown token."""
    tokenizer = tokenizers.Tokenizer(models.BPE({letter: id for id, letter in enumerate(letters)}, []))
    tokenizer.pre_tokenizer, tokenizer.normalizer = splitter, normalizer
    return tokenizer


@pytest.mark.parametrize("text", [UNKNOWN, "w5 w6 w7 " + "สวัสดี" * 5, "w5 " * 80 + "ACGT" * 200])
def test_mostly_unknown_text_is_refused_however_few_tokens_stand_for_it(text, tmp_path):
    with pytest.raises(ml.InputError, match=r"unknown to the tokenizer.*--train-tokenizer bpe"):
        build([text] * 300, output=tmp_path / "out")
    assert not (tmp_path / "out").exists()
    assert build([text], output=tmp_path / "out", train_tokenizer="bpe", vocab_size=300).text(0) == text


def test_a_refused_append_leaves_the_corpus_as_it_was(tmp_path):
    before = build([KNOWN], output=tmp_path)
    with pytest.raises(ml.InputError, match="unknown"):
        build([UNKNOWN], output=tmp_path, append=True)
    assert ml.open(tmp_path).digest == before.digest


@pytest.fixture
def large(monkeypatch):
    monkeypatch.setattr(tokenizer_fit, "LARGE_INPUT", 1000)
    monkeypatch.setattr(input_plan, "BATCH_BYTES", 4096)


def test_an_endless_stream_of_unknown_text_is_refused_early(large):
    def endless():
        yield from [{"text": UNKNOWN}] * 50_000
        raise AssertionError("it was read too far")

    with pytest.raises(ml.InputError, match="a sample of the input"):
        build(endless())


def test_a_large_input_is_judged_by_all_its_files_and_not_its_first(large, tmp_path):
    for number in range(4):
        write(tmp_path / f"{number}.jsonl", [KNOWN if number else UNKNOWN] * 200)
    assert len(build(tmp_path)) == 800
    for number in (1, 2):
        write(tmp_path / f"{number}.jsonl", [UNKNOWN] * 200)
    with pytest.raises(ml.InputError, match=r"a sample of the input.*\.jsonl"):
        build(tmp_path)


def removing(pattern):
    tokenizer = tokenizers.Tokenizer(models.WordLevel({"?": 0, "ab": 1}, "?"))
    tokenizer.pre_tokenizer = pre_tokenizers.Split(tokenizers.Regex(pattern), "removed")
    return tokenizer


@pytest.mark.parametrize(
    ("tokenizer", "text", "lost"),
    [
        (bpe("ab", pre_tokenizers.Whitespace()), "ab " * 10 + "é", "'é'"),
        (bpe("ab"), "ab ab", "' '"),
        (bpe("abĠ", pre_tokenizers.ByteLevel()), "ab abc", "'c'"),
        (bpe("ab▁", pre_tokenizers.Metaspace()), "ab\nab", r"'\\n'"),
        (removing(r"\W"), "ab, ab", "','"),
    ],
)
@pytest.mark.parametrize("count", [1, 30_000])
def test_characters_that_the_tokenizer_drops_are_refused_and_named(tokenizer, text, lost, count):
    with pytest.raises(ml.InputError, match=f"drops .* such as {lost}"):
        build([text] * count, tokenizer)


def test_what_a_tokenizer_removes_by_design_or_rarely_is_no_loss():
    folding = normalizers.Sequence([normalizers.NFD(), normalizers.StripAccents(), normalizers.Lowercase()])
    with_added = bpe("ab")
    with_added.add_tokens(["[Zn]"])
    for tokenizer, text in (
        (bpe("ab", pre_tokenizers.Whitespace()), "a  b\n\ta"),
        (bpe("ab", pre_tokenizers.Whitespace(), folding), "Áb ä"),
        (bpe("ab▁", pre_tokenizers.Metaspace()), "ab  ab"),
        (bpe("ab"), "ab" * 60 + "’\n"),
        (with_added, "a[Zn]b"),
        (removing(r"\s"), "ab ab ab c"),
    ):
        assert len(build([text], tokenizer)) == 1


def framed(first, last, count=40):
    draw = random.Random(0)
    return [[*first, *draw.choices(range(2000, 9000), k=30), *last] for _ in range(count)]


def build_ids(records, tokenizer):
    return build([{"ids": ids} for ids in records], tokenizer, tokens_field="ids")


@pytest.mark.parametrize(
    ("first", "last", "tokenizer"),
    [
        ([101], [102], ROBERTA),
        ([101], [102, 0, 0, 0], GPT2),
        ([0], [2], BERT),
        ([1], [], GPT2),
        ([], [1], BERT),
        ([], [50256], ROBERTA),
        ([9500], [9501], GPT2),
    ],
)
def test_ids_with_another_tokenizers_framing_are_refused(first, last, tokenizer):
    with pytest.raises(ml.InputError, match="another tokenizer made"):
        build_ids(framed(first, last), tokenizer)


def test_refused_ids_build_with_their_own_tokenizer_or_with_their_markers_named():
    records = framed([101], [102])
    with pytest.raises(ml.InputError, match=r"ml.Tokenizer\(source, cls=101, sep=102\)"):
        build_ids(records, GPT2)
    for tokenizer in (BERT, ml.Tokenizer(GPT2, cls=101, sep=102)):
        assert build_ids(records, tokenizer)[0].tolist() == records[0][1:-1]


def test_texts_that_all_start_and_end_alike_show_no_framing():
    gpt2 = ml.Tokenizer(GPT2)
    for pattern in ("Question {}.", "# Title {}!", "{{ key {} }}", "[a {} b]", "(a {} b)", '"a {} b"', '"A {}." Anon'):
        assert len(build_ids([gpt2.encode(pattern.format(n)).tolist() for n in range(40)], gpt2)) == 40


def test_a_flat_file_with_another_tokenizers_framing_is_refused(tmp_path):
    np.save(tmp_path / "ids.npy", np.array(framed([101], [102]), np.uint16).ravel())
    with pytest.raises(ml.InputError, match=r"ids.npy: .*another tokenizer"):
        build(tmp_path / "ids.npy", GPT2, format="ids")
    assert len(build(tmp_path / "ids.npy", BERT, format="ids")) == 40


@pytest.mark.parametrize("format", ["tfrecord", "hdf5", "megatron"])
def test_other_tools_files_are_refused_with_a_tokenizer_that_frames_otherwise(format, tmp_path):
    if format == "megatron":
        data = write_corpus(tmp_path / "c", ml.Tokenizer(BERT), [toy.arrays([[ids] for ids in framed([101], [102])])])
    else:
        data = ml.Loader(build(PROSE[:20], BERT), 32, 4, rows=ml.Pairs())
    ml.export(data, tmp_path / "out", format)
    for own in (tmp_path / "out").glob("*.json"):
        own.unlink()
    with pytest.raises(ml.OptionError, match="another tokenizer made"):
        ml.open(tmp_path / "out", ROBERTA)
    assert len(ml.open(tmp_path / "out", BERT)) >= 40


def test_a_new_tokenizer_sees_every_file_of_a_large_input(tmp_path, monkeypatch):
    monkeypatch.setattr(tokenizer_sample, "SAMPLE_BYTES", 20_000)
    for number in range(100):
        write(tmp_path / f"{number:03}.jsonl", [chr(0xA000 + number) * 50] * 5)
    corpus = build(tmp_path, train_tokenizer="wordpiece", vocab_size=400)
    assert not any(corpus.tokenizer.unk_id in document for document in corpus)


@pytest.mark.parametrize(("capitals", "pieces"), [("ABCDEFGHIJKLMNOPQRSTUVWXYZ", ["A"]), ("AⅡⅢＡ", ["a"]), ("", ["a"])])
def test_case_is_judged_by_the_tokens_that_have_case(capitals, pieces, tmp_path):
    tokens = ["[UNK]", *map(chr, range(0x4E00, 0x4E00 + 20_000)), *"abcdefghijklmnopqrstuvwxyz", *capitals]
    (tmp_path / "vocab.txt").write_text("\n".join(tokens), "utf-8")
    tokenizer = ml.Tokenizer(tmp_path)
    assert tokenizer.pieces(tokenizer.encode("A")) == pieces


def test_a_corpus_that_an_earlier_release_lower_cased_by_its_guess_is_found_finished(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join(["[UNK]", *map(chr, range(0x4E00, 0x5600)), *"ABCabc"]), "utf-8")
    config, out = tmp_path / "tokenizer_config.json", tmp_path / "out"
    config.write_text('{"do_lower_case": true}')
    earlier = build(["A b"], tmp_path, output=out)
    manifest = read_manifest(out)
    del manifest["builds"][0]["rules"]
    (out / "manifest.json").write_bytes(seal(manifest))
    config.unlink()
    assert build(["A b"], tmp_path, output=out).digest == earlier.digest
    config.write_text('{"do_lower_case": false}')
    assert build(["A b"], tmp_path, output=out, overwrite=True).text(0) == "A b"
