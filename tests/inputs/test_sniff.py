import gzip
import json

import numpy as np
import pytest

import maskloom as ml
from tests.inputs.formats import COMPRESSORS, jsonl
from tests.inputs.reading import read, saved

POEM = ["Text, like rain", "comes down, softly", "and stops, at last"]
POINTER = "version https://git-lfs.github.com/spec/v1\noid sha256:" + "0" * 64 + "\nsize 12345\n"


def test_what_the_options_imply_outranks_a_guess(tmp_path):
    path = saved(tmp_path, "poem.txt", "\n".join(POEM))
    assert read(path, document_per="line").texts == POEM
    titled = saved(tmp_path, "export", "A title\n\nid|body\n1|one\n2|two\n")
    assert read(titled, text_field="body").texts == ["one", "two"]


@pytest.mark.parametrize("lines", [['{"a": 1} is JSON.', "It is."], ['{"text": "a"}', "b", "c"]])
def test_lines_that_only_resemble_records_are_text_when_the_options_say_so(tmp_path, lines):
    assert read(saved(tmp_path, "a.txt", "\n".join(lines)), document_per="line").texts == lines


def test_records_stay_records_beside_text_that_is_cut_into_lines(tmp_path):
    saved(tmp_path, "1.csv", "id,text\n1,one\n")
    saved(tmp_path, "2", jsonl([{"text": "two"}]))
    saved(tmp_path, "3.txt", "three\nfour\n")
    assert read(tmp_path, document_per="line").texts == ["one", "two", "three", "four"]


@pytest.mark.parametrize(
    ("content", "options", "way_on", "texts"),
    [
        ("\n".join(POEM), {}, {"format": "csv"}, ["comes down", "and stops"]),
        ("id,text\n1,one\n2,two\n", {"document_per": "line"}, {"format": "csv"}, ["one", "two"]),
        ("Export\nid,text\n1,one\n2,two\n", {}, {"format": "csv"}, ["one", "two"]),
        ("id\tbody\n1\tone\n2\ttwo\n", {}, {"text_field": "body"}, ["one", "two"]),
        ("id\tbody\n1\tone\n2\ttwo\n", {"document_per": "line"}, {"text_field": "body"}, ["one", "two"]),
        ("en\tfr\n" + "I am here\tJe suis là\n" * 3, {}, {"text_field": "en"}, ["I am here"] * 3),
        ("ham\tSee you at six.\n" * 5, {}, {"text_field": "2"}, ["See you at six."] * 5),
        ('{"a": "one"}\n{"a": "two"}\n', {"document_per": "line"}, {"text_field": "a"}, ["one", "two"]),
    ],
)
def test_a_file_that_reads_two_ways_is_refused_and_both_ways_on_work(tmp_path, content, options, way_on, texts):
    path = saved(tmp_path, "a.txt", content)
    with pytest.raises(ml.InputError, match=f"--{next(iter(way_on)).replace('_', '-')}.*--format text"):
        read(path, on_error="skip", **options)
    assert read(path, **options, **way_on).texts == texts
    assert read(path, format="text").texts == read(path, document_per="file").texts == [content]


@pytest.mark.parametrize(
    "content",
    [
        "Well, it rained.\nThen, it stopped.\nSo, we left.\n" * 3,
        "Text, like rain\n" + "comes down, softly\n" * 7 + "and stops\nat last\nfor good\n",
        "\tChapter one\n" + "\tIt was a dark night.\n" * 9,
        "2024-01-01 10:00:00,123 the job has begun\n" * 9,
        "A table looks like this:\n\nid,text\n" + "1,one\n" * 7 + "\nThat is all.\nGo and try it.\n",
        "1,2,3\n" * 9,
        "the\t120\nof\t80\nand\t70\nto\t60\nin\t50\n",
    ],
)
def test_text_that_is_somewhat_like_a_table_is_text(tmp_path, content):
    assert read(saved(tmp_path, "a.txt", content)).texts == [content]


def test_source_code_with_a_list_on_every_line_is_text(tmp_path):
    content = "MEAN_OF_ALL = [0.4, 0.5, 0.6]\n" * 6
    assert read(saved(tmp_path, "a.py", content)).texts == [content]


@pytest.mark.parametrize("options", [{}, {"document_per": "line"}, {"document_per": "auto"}])
@pytest.mark.parametrize("title", ["", "Export\n\n", "Tickets, March\n"])
@pytest.mark.parametrize("field", ["text", "body"])
def test_a_text_field_that_is_given_is_obeyed(tmp_path, field, title, options):
    path = saved(tmp_path, "export.txt", f"{title}id,{field}\n1,one\n2,two\n")
    assert read(path, text_field=field, **options).texts == ["one", "two"]


def test_a_text_field_that_is_given_is_not_ignored_for_prose(tmp_path):
    markdown = "| text | size |\n|---|---|\n| a | 1 |\n| b | 2 |\n"
    assert read(saved(tmp_path, "a.md", markdown), text_field="text", document_per="file").texts == [markdown]
    path = saved(tmp_path, "a.txt", "It rained.")
    with pytest.raises(ml.InputError, match=r"no field 'text'.*--document-per file"):
        read(path, text_field="text")
    assert read(path, text_field="text", document_per="file").texts == ["It rained."]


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
