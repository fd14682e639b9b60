import gzip
import json

import pytest

import maskloom as ml
from tests import toy
from tests.formats import naive
from tests.formats.support import as_rows, read_all, whole

ROWS = naive.bert_rows(12)


@pytest.fixture
def path(tmp_path):
    naive.write_jsonl(tmp_path / "epoch_0.json", ROWS)
    return tmp_path / "epoch_0.json"


@pytest.mark.parametrize(
    "save",
    [
        lambda text: text.replace("\n", "\r\n").encode("utf-8-sig"),
        lambda text: ("\n" + text.replace("\n", "\n \n")).encode(),
        lambda text: text.rstrip().encode(),
        lambda text: text.encode("utf-16"),
        lambda text: gzip.compress(text.encode()),
    ],
)
def test_a_file_saved_another_way_reads_the_same(path, save):
    path.write_bytes(save(path.read_text()))
    assert as_rows(ml.open(path.parent, toy.tokenizer())) == ROWS


def test_a_token_that_is_a_line_separator_stays_in_its_row(tmp_path):
    (tmp_path / "vocab.txt").write_text("\n".join([*toy.VOCABULARY[:5], "\u2028", "\x85", '"']), "utf-8")
    corpus = toy.corpus([[[5, 6, 7]]], with_tokenizer=ml.Tokenizer(tmp_path / "vocab.txt"))
    (path,) = ml.export(ml.Loader(corpus, 8), tmp_path / "out", "jsonl").files
    assert "\u2028".encode() in path.read_bytes()
    assert read_all(path).tokens.tolist() == [[2, 5, 6, 7, 3, 0, 0, 0]]


def test_single_sequences_have_no_pair_label_and_widths_need_no_metrics(tmp_path):
    row = {"tokens_original": ["[CLS]", "w5", "[SEP]"], "tokens_masked": ["[CLS]", "[MASK]", "[SEP]"]}
    row |= {"segment_ids": [0, 0, 0], "masked_lm_positions": [1], "masked_lm_labels": ["w5"]}
    (tmp_path / "a").write_text(json.dumps(row))
    records = ml.open(tmp_path / "a", toy.tokenizer())
    assert records[0] == row
    batch = {name: values.tolist() for name, values in whole(records, "hf").items()}
    assert batch == {"input_ids": [[2, 4, 3]], "attention_mask": [[1, 1, 1]], "labels": [[-100, 5, -100]]}
    wider = whole(ml.open(tmp_path / "a", toy.tokenizer(), seq_len=5, max_predictions=2))
    assert (wider["input_mask"].tolist(), wider["masked_lm_ids"].tolist()) == ([[1, 1, 1, 0, 0]], [[5, 0]])
    with pytest.raises(ml.OptionError, match="seq_len=2, but its records have 3"):
        ml.open(tmp_path / "a", toy.tokenizer(), seq_len=2)
    with pytest.raises(ml.OptionError, match="tokenizer="):
        ml.open(tmp_path / "a")


@pytest.mark.parametrize(
    ("name", "change", "message"),
    [
        ("tokens_masked", lambda values: ["zebra", *values[1:]], "'zebra' is not a token"),
        ("tokens_masked", lambda values: values[1:], "masked tokens"),
        ("tokens_original", lambda values: ["w9", *values[1:]], "don't add up"),
        ("masked_lm_positions", lambda values: [99, *values[1:]], "outside its tokens"),
        ("masked_lm_positions", lambda values: [2**70, *values[1:]], "not a row"),
        ("masked_lm_labels", lambda values: None, "not a row"),
    ],
)
def test_a_bad_row_is_named_by_its_line(path, name, change, message):
    rows = [naive.epoch_row(row) for row in ROWS]
    rows[2][name] = change(rows[2][name])
    path.write_text("\n\n".join(map(json.dumps, rows)))
    with pytest.raises(ml.DataError, match=f"epoch_0.json, line 5: .*{message}"):
        read_all(path, toy.tokenizer())


@pytest.mark.parametrize("before", ["# epoch 0\n", "[\n"])
def test_rows_after_a_line_that_is_none_are_not_taken_for_plain_text(path, before):
    path.write_text(before + path.read_text())
    with pytest.raises(ml.DataError, match="line 1: is not a row"):
        ml.open(path, toy.tokenizer())


def test_a_file_cut_between_lines_is_caught_by_its_metrics(path):
    path.write_text("".join(path.read_text().splitlines(True)[:7]))
    with pytest.raises(ml.DataError, match=r"has 7 rows, but epoch_0_metrics.json says 12"):
        ml.open(path, toy.tokenizer())


@pytest.mark.parametrize("suffix", [".gz", ".gzip", ".GZ"])
def test_a_compressed_file_is_held_to_its_metrics_too(path, suffix):
    compressed = path.with_name(path.name + suffix)
    compressed.write_bytes(gzip.compress(b"".join(path.read_bytes().splitlines(True)[:7])))
    with pytest.raises(ml.DataError, match=r"has 7 rows, but epoch_0_metrics.json says 12"):
        ml.open(compressed, toy.tokenizer())


def test_a_try_with_the_wrong_format_leaves_nothing_in_the_cache_that_spoils_the_right_one(path):
    path.write_bytes(gzip.compress(path.read_text().encode("utf-16")))
    with pytest.raises(ml.DataError):
        ml.open(path, format="tfrecord")
    assert as_rows(ml.open(path, toy.tokenizer())) == ROWS
