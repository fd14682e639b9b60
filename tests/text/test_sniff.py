import gzip
import json
import warnings

import numpy as np
import pytest

import maskloom as ml
from tests import toy
from tests.text.formats import COMPRESSORS, jsonl
from tests.text.reading import doubts, read, saved

POEM = ["Text, like rain", "comes down, softly", "and stops, at last"]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


def test_what_the_options_imply_outranks_a_guess(tmp_path):
    path = saved(tmp_path, "poem.txt", "\n".join(POEM))
    assert read(path, document_per="line").texts == POEM
    titled = saved(tmp_path, "export", "A title\n\nid|body\n1|one\n2|two\n")
    assert (read(titled, text_field="body").texts, doubts(titled, text_field="body")) == (["one", "two"], "")


@pytest.mark.parametrize(
    "lines", [['{"a": 1} is JSON.', "It is."], ['{"a": 1}', '{"a": 2}'], ['{"text": "a"}', "b", "c"]]
)
def test_lines_that_only_resemble_records_are_text_when_the_options_say_so(tmp_path, lines):
    assert read(saved(tmp_path, "a.txt", "\n".join(lines)), document_per="line").texts == lines


def test_records_stay_records_beside_text_that_is_cut_into_lines(tmp_path):
    saved(tmp_path, "1.csv", "id,text\n1,one\n")
    saved(tmp_path, "2", jsonl([{"text": "two"}]))
    saved(tmp_path, "3.txt", "three\nfour\n")
    assert read(tmp_path, document_per="line").texts == ["one", "two", "three", "four"]


@pytest.mark.parametrize("content", ["\n".join(POEM), "id\tbody\n1\tone\n2\ttwo\n"])
@pytest.mark.parametrize("options", [{}, {"document_per": "line"}])
def test_prose_or_table_draws_a_warning_that_the_format_ends(tmp_path, content, options):
    path = saved(tmp_path, "a.txt", content)
    assert "--format text or --format csv" in doubts(path, **options)
    assert doubts(path, format="text", **options) == ""
    assert read(path, format="text").texts == [content]


def test_ordinary_prose_draws_no_warning(tmp_path):
    assert doubts(saved(tmp_path, "a.txt", "Well, it rained.\nThen, it stopped.\nSo, we left.\n")) == ""


def test_a_build_warns_of_the_first_few_files_in_doubt(tmp_path):
    for number in range(9):
        saved(tmp_path, f"in/{number}.txt", "\n".join(POEM))
    with warnings.catch_warnings(record=True) as caught:
        warnings.simplefilter("always")
        ml.build(tmp_path / "in", tmp_path / "corpus", tokenizer=toy.tokenizer(), workers=1, progress=False)
    said = [str(each.message) for each in caught if "--format" in str(each.message)]
    assert (len(said), "0.txt: read as a table" in said[0], "more files" in said[-1]) == (6, True, True)


@pytest.mark.parametrize("row", ["{}\t{}\t2", "{}\t2\t{}"])
@pytest.mark.parametrize("texts", [['"We go.', "Pack.", 'Now."', "Gone."], ['"Go"', 'He said "go".']])
def test_tsv_quotes_that_seem_to_be_text_draw_the_option_that_reads_them(tmp_path, row, texts):
    rows = [row.format("id", "text"), *(row.format(*cells) for cells in enumerate(texts))]
    path = saved(tmp_path, "a.tsv", "\n".join(rows))
    assert f"{path}:2: " in doubts(path) and "--format tsv-unquoted" in doubts(path)
    assert read(path, format="tsv-unquoted").texts == texts
    assert doubts(path, format="tsv") == doubts(path, format="tsv-unquoted") == ""


def test_a_tsv_that_is_quoted_properly_draws_no_warning(tmp_path):
    assert doubts(saved(tmp_path, "a.tsv", 'id\ttext\n1\t"two\nlines"\n2\t"a ""b"""\n3\tplain\n')) == ""


@pytest.mark.parametrize(
    ("name", "content", "called"),
    [
        ("a.txt", POINTER, "Git LFS pointer"),
        ("a.parquet", POINTER, "Git LFS pointer"),
        ("a.jsonl.gz", POINTER.replace("\n", "\r\n"), "Git LFS pointer"),
        ("a.txt", "/annex/objects/SHA256E-s5--00.txt\n", "git-annex pointer"),
        ("a.txt.dvc", "outs:\n- md5: 00\n  path: a.txt\n", "DVC pointer"),
        ("a.wet.gz", gzip.compress(b"WARC/1.0\r\nWARC-Type: conversion\r\n\r\nA page.\r\n"), "web archive"),
        ("a.csv", "<!DOCTYPE html>\n<p>Sign in", "web page"),
        ("a.7z", b"7z\xbc\xaf\x27\x1c\0", "7z archive"),
        ("a.db", b"SQLite format 3\0", "SQLite"),
    ],
)
@pytest.mark.parametrize("format", [None, "text", "jsonl"])
def test_what_stands_in_for_data_is_refused_by_name_and_never_skipped(tmp_path, name, content, called, format):
    with pytest.raises(ml.InputError, match=called) as caught:
        read(saved(tmp_path, name, content), format=format, on_error="skip")
    assert "--on-error" not in str(caught.value)


@pytest.mark.parametrize(
    ("name", "content", "options"),
    [
        ("a.parquet", b"\0\1\2\xff" * 50 + b"\xfe" * 200, {}),
        ("export", "id,content\n1,one\n2,two\n", {"text_field": "body"}),
        ("a.txt", "line\n" * 100, {"max_document_bytes": 99}),
        ("a.json", json.dumps({"data": [{"text": "one"}] * 999}), {"max_line_bytes": 99}),
        ("cut.json", json.dumps({"data": [{"text": "one"}] * 9})[:-9], {}),
        ("dump.xml", '<mediawiki version="0.11">\n', {}),
    ],
    ids=range(6),
)
@pytest.mark.parametrize("size", [16, 1 << 20])
def test_a_file_of_many_records_is_never_skipped_as_one(tmp_path, name, content, options, size):
    with pytest.raises(ml.InputError, match=name):
        read(saved(tmp_path, name, content), size, on_error="skip", **options)


def test_unmarked_utf16_may_start_with_any_character_and_token_ids_are_not_utf16(tmp_path):
    for encoding in ("utf-16-le", "utf-16-be"):
        assert read(saved(tmp_path, "a.txt", "“Quoted,” she said.".encode(encoding))).texts == ["“Quoted,” she said."]
    with pytest.raises(ml.InputError, match="binary"):
        read(saved(tmp_path, "ids", np.array([101, 2023, 2003, 7953, 3231] * 50, "<u2").tobytes()))


def test_zstd_may_start_with_a_skippable_frame(tmp_path):
    assert read(saved(tmp_path, "a", b"\x50\x2a\x4d\x18\4\0\0\0size" + COMPRESSORS["zst"](b"text"))).texts == ["text"]


def test_wikiextractors_entities_become_characters_once(tmp_path):
    escaped, plain = "R&amp;D &lt;b&gt; &amp;lt; ?a=1&copy=2", "R&D <b> &lt; ?a=1&copy=2"
    page = f'<doc id="1" url="u" title="T">\n{escaped}\n</doc>\n'
    record = {"id": "1", "revid": "2", "url": "u", "title": "T", "text": escaped}
    assert read(saved(tmp_path, "wiki_00", page)).texts == [plain]
    assert read(saved(tmp_path, "wiki_01", jsonl([record, {"text": escaped}]))).texts == [plain, escaped]
