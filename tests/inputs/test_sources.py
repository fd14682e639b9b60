import io
import json
import random

import pyarrow as pa
import pyarrow.parquet as pq
import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from tests.inputs.formats import COMPRESSORS, TEXTUAL, WRITERS, jsonl, table, wiki_pages
from tests.inputs.reading import read, saved
from tests.support import real_data

TEXTS = ['Café, prices; rose.\n\nShe said "no"\tand left.', "a\u2028b\u0085c\x0cd", "北京 👩‍🔬 [SEP]", "Last one"]
RECORDS = [{"id": 10 + number, "text": text} for number, text in enumerate(TEXTS)]
every_format = pytest.mark.parametrize("name", WRITERS)


@every_format
@pytest.mark.parametrize("size", [1, 1 << 20])
def test_every_format_gives_the_same_documents_and_ids(tmp_path, name, size):
    found = read(saved(tmp_path, name, WRITERS[name](RECORDS)), size, id_field="id")
    assert found.texts == TEXTS
    assert [int(identity) for identity in found.ids] == [10, 11, 12, 13]


@every_format
@pytest.mark.parametrize("misleading", ["data", "data.txt"])
def test_content_tells_the_format_where_the_name_does_not(tmp_path, name, misleading):
    assert read(saved(tmp_path, misleading, WRITERS[name](RECORDS))).texts == TEXTS


@every_format
@pytest.mark.parametrize("compression", COMPRESSORS)
def test_compression_is_told_by_content_and_every_member_is_read(name, compression):
    data, compress = WRITERS[name](RECORDS), COMPRESSORS[compression]
    assert read(io.BytesIO(compress(data[:50]) + compress(data[50:]))).texts == TEXTS


@pytest.mark.parametrize("compression", COMPRESSORS)
@pytest.mark.parametrize("lost", [1, 5, 5000])
def test_a_compressed_file_cut_short_is_refused_even_when_skipping(tmp_path, compression, lost):
    records = [{"text": random.Random(number).randbytes(100).hex()} for number in range(1000)]
    path = saved(tmp_path, "cut", COMPRESSORS[compression](jsonl(records))[:-lost])
    with pytest.raises(ml.InputError, match="cut: can't be read to its end"):
        read(path, on_error="skip")


@pytest.mark.parametrize("name", ["indented.json", "one-line.json", "a.parquet", "file.arrow", "wiki_00", "a.jsonl"])
def test_a_file_cut_short_is_refused(tmp_path, name):
    for lost in (2, 12):
        with pytest.raises(ml.InputError, match=name):
            read(saved(tmp_path, name, WRITERS[name](RECORDS)[:-lost]))


@pytest.mark.parametrize("name", TEXTUAL)
@pytest.mark.parametrize("encoding", ["utf-8", "utf-8-sig", "utf-16", "utf-16-le", "utf-16-be", "utf-32"])
@pytest.mark.parametrize("newline", ["\n", "\r\n", "\r"])
def test_marks_encodings_and_line_ends_give_the_clean_file(tmp_path, name, encoding, newline):
    data = TEXTUAL[name](RECORDS).decode().replace("\n", newline).encode(encoding)
    assert read(saved(tmp_path, name, data), 16).texts == TEXTS


@pytest.mark.parametrize("name", ["a.jsonl", "indented.json", "a.csv", "wiki_00"])
def test_another_encoding_is_named_with_its_line_and_read_when_given(tmp_path, name):
    records = [{"id": 1, "text": "plain"}, {"id": 2, "text": "café"}]
    path = saved(tmp_path, name, WRITERS[name](records).decode().encode("cp1252"))
    with pytest.raises(ml.InputError, match=rf"{name}:[2-6]: .*iconv -f cp1252"):
        read(path)
    assert read(path, encoding="cp1252").texts == ["plain", "café"]
    assert read(path, on_error="skip").texts == ["plain"]


def test_bytes_that_the_given_encoding_lacks_are_not_replaced(tmp_path):
    with pytest.raises(ml.InputError, match=r"a.txt:2: this is not valid cp1252"):
        read(saved(tmp_path, "a.txt", b"fine\n\x81\n"), encoding="cp1252")


@pytest.mark.parametrize(
    ("line", "reason"),
    [
        (rb'{"text": "\ud800"}', "lone surrogate"),
        (b'{"body": "x"}', "missing field"),
        (b'{"text": null}', "null text"),
        (b'{"text": ["x"]}', "not text"),
        (b"17", "not text"),
        (b'{"text": "\xff"}', "bad encoding"),
        (b'{"text": "x"', "bad JSON"),
        (b'{"text": "x"} {"text": "y"}', "bad JSON"),
        (b'{"text": "x", "a": ' + b"[" * 100 + b"]" * 100 + b"}", "too deep"),
        pytest.param(b'{"text": "x", "a": ' + b"[" * 100_000, "too deep", id="bottomless"),
    ],
)
@pytest.mark.parametrize("size", [1, 1 << 20])
def test_a_bad_line_is_named_or_skipped_and_counted(tmp_path, line, reason, size):
    path = saved(tmp_path, "a.jsonl", b'{"text": "one"}\n\n' + line + b'\n{"text": "two"}')
    with pytest.raises(ml.InputError, match=r"a\.jsonl:3: .*--on-error skip"):
        read(path, size)
    found = read(path, size, on_error="skip")
    assert (found.texts, found.lines) == (["one", "two"], [1, 4])
    assert [(skip.line, skip.reason) for skip in found.skips] == [(3, reason)]


def test_faults_outside_the_text_do_not_cost_the_record(tmp_path):
    lines = ['{"text": "a", "score": NaN}', r'{"text": "b", "title": "\ud800"}', '\ufeff{"text": "c"}', '"d"']
    assert read(saved(tmp_path, "a.jsonl", "\n".join(lines))).texts == ["a", "b", "c", "d"]


@pytest.mark.parametrize("name", ["a.jsonl", "indented.json", "a.parquet", "file.arrow"])
def test_fields_may_be_nested_and_differ_in_case(tmp_path, name):
    path = saved(tmp_path, name, WRITERS[name]([{"Meta": {"Body": "x", "n": 2**32 + 5}}, {"Meta": None}]))
    found = read(path, text_field="meta.body", id_field="meta.n", on_error="skip")
    assert (found.texts, found.ids, len(found.skips)) == (["x"], [2**32 + 5], 1)
    with pytest.raises(ml.InputError, match=r"no field 'text'.*'Meta\.Body'.*--text-field"):
        read(path)


def test_an_exact_name_comes_before_another_case_and_before_nesting():
    assert read([{"Text": "no", "text": "yes"}]).texts == ["yes"]
    assert read([{"a": {"b": "no"}, "a.b": "yes"}], text_field="a.b").texts == ["yes"]
    with pytest.raises(ml.InputError, match="record 1: no field 'text'"):
        read([{"Text": "this", "TEXT": "or this"}])


@pytest.mark.parametrize("kind", [pa.large_string(), pa.dictionary(pa.int32(), pa.string()), pa.binary()], ids=str)
def test_every_kind_of_text_column_is_read(tmp_path, kind):
    pq.write_table(pa.table({"text": pa.array(TEXTS).cast(kind)}), tmp_path / "a.parquet")
    assert read(tmp_path / "a.parquet").texts == TEXTS


@pytest.mark.parametrize(
    "content",
    [
        "Exported 2024\n\nid,text\n1,one\n2,two\n",
        "Report;;\nid;Text ;\n1;one;\n;;\n\n2;two;\n",
        "sep=;\nid;text\n1;one\n2;two",
        'id, text\n1, "one"\n2, two\n',
        "text\none\ntwo\n",
        "id|text\n1|one\nid|text\n2|two\n",
        ",text\n0,one\n1,two\n",
    ],
)
def test_tables_as_spreadsheets_save_them_give_the_clean_file(tmp_path, content):
    assert read(saved(tmp_path, "a.csv", content)).texts == ["one", "two"]


@pytest.mark.parametrize(
    ("content", "message"),
    [
        ("id,text\n1,one, and more\n", r"a.csv:2: this row has 3 cells and the header 2"),
        ('id,text\n1,ok\n2,"never closed\n3,more\n', r"a.csv:3: the quotes"),
        ("id,body\n1,one\n", r"a.csv:1: no field 'text'; the header has \['id', 'body'\]"),
        ("1,one\n2,text\n3,three\n", r"a.csv:1: .*no header.*--text-field 2"),
        ("text,text\na,b\n", r"2 columns are called 'text'"),
    ],
)
def test_an_ambiguous_table_is_refused_with_its_cause(tmp_path, content, message):
    with pytest.raises(ml.InputError, match=message):
        read(saved(tmp_path, "a.csv", content))


def test_a_tsv_whose_quotes_are_text_gets_the_option_that_reads_it(tmp_path):
    path = saved(tmp_path, "a.tsv", 'id\ttext\n1\t"No," she said\n')
    with pytest.raises(ml.InputError, match="--format tsv-unquoted"):
        read(path)
    assert read(path, format="tsv-unquoted").texts == ['"No," she said']


@every_format
def test_a_very_long_text_is_read_whole(tmp_path, name):
    text = "word, " * 400_000 + "end"
    records = [{"id": 1, "text": text}, {"id": 2, "text": "next"}]
    assert read(saved(tmp_path, name, WRITERS[name](records))).texts == [text, "next"]


@pytest.mark.parametrize("newline", ["\n", "\r\n"])
def test_plain_text_is_a_document_per_file_line_or_paragraph(tmp_path, newline):
    text = "One, text, two.\nThree\u2028four.\n \n\nFive.\n"
    path = saved(tmp_path, "a.txt", text.replace("\n", newline))
    assert read(path).texts == [text]
    by_line, by_paragraph = read(path, document_per="line"), read(path, document_per="paragraph")
    assert (by_line.texts, by_line.lines) == (["One, text, two.", "Three\u2028four.", "Five."], [1, 2, 5])
    assert (by_paragraph.texts, by_paragraph.lines) == (["One, text, two.\nThree\u2028four.", "Five."], [1, 5])


@pytest.mark.parametrize(
    "text",
    [
        "[1] A footnote.",
        '["Hi," he said] and left',
        "{braces} here",
        "PAR1 is a gene",
        "| text | size |\n|---|---|\n| a | 1 |\n",
        "BZh",
    ],
)
def test_prose_that_starts_like_a_format_is_prose(tmp_path, text):
    assert read(saved(tmp_path, "a.txt", text)).texts == [text]


def test_a_field_that_plain_text_cannot_have_is_refused(tmp_path):
    with pytest.raises(ml.InputError, match="looks like plain text, which has no field 'body'"):
        read(saved(tmp_path, "export", "id,content\n1,one\n"), text_field="body")


@pytest.mark.parametrize("content", [b"%PDF-1.7", random.Random(0).randbytes(5000)], ids=len)
def test_a_binary_file_is_refused_or_counted(tmp_path, content):
    with pytest.raises(ml.InputError, match="file:1: this"):
        read(saved(tmp_path, "file", content))
    assert [skip.reason for skip in read(tmp_path / "file", on_error="skip").skips] == ["not a text file"]


def test_one_stray_nul_does_not_make_a_file_binary(tmp_path):
    assert read(saved(tmp_path, "a.txt", "padded\0")).texts == ["padded\0"]


def test_spaces_after_its_tags_do_not_hide_a_wiki_page(tmp_path):
    assert read(saved(tmp_path, "wiki", wiki_pages(RECORDS).replace(b">\n", b"> \n"))).texts == TEXTS


def test_text_between_wiki_pages_is_not_lost(tmp_path):
    path = saved(tmp_path, "wiki", wiki_pages(RECORDS[3:]) + b"stray\n" + wiki_pages(RECORDS[3:]))
    found = read(path, on_error="skip")
    assert (found.texts, [skip.line for skip in found.skips]) == (["Last one"] * 2, [5])


def test_wikiextractor_files_are_read_as_it_writes_them():
    pages = read(real_data("text/wikiextractor-doc"), 50_000, id_field="id", skip_title=True)
    assert len(pages.texts) == real_data("text/wikiextractor-doc").read_text().count("</doc>")
    assert (pages.ids[1], pages.texts[0], pages.texts[1][:17]) == ("56564559", "", "Jarred Shaw (born")
    assert read(real_data("text/wikiextractor-json"), skip_title=True).texts[0].startswith("Anarchism is a")
    assert len(read(real_data("text/sentence-per-line.txt"), 999, document_per="paragraph").texts) == 60


@pytest.mark.parametrize(
    "text", ["Title\n\nBody\n\nMore", "\nTitle\r\n\r\nBody\n\nMore", "Two\nlines\n \nBody\n\nMore"]
)
def test_the_title_is_the_first_paragraph(text):
    assert read([{"text": text}], skip_title=True).texts == ["Body\n\nMore"]


def test_without_a_blank_line_the_title_is_the_first_line():
    assert read(["Title\nBody", "Title\nBody\n\n", "Only a title"], skip_title=True).texts == ["Body", "Body\n\n", ""]


@given(st.lists(st.sampled_from(["a", "bb", " ", "\n", "\n\n", "\r\n", "é"]), max_size=40), st.integers(1, 12))
def test_cutting_into_chunks_changes_no_document_or_line(parts, size):
    data = ("x\n" + "".join(parts)).encode()
    for unit in ("line", "paragraph"):
        assert read(io.BytesIO(data), size, document_per=unit) == read(io.BytesIO(data), document_per=unit)


@given(st.lists(st.text(st.characters(codec="utf-8", exclude_characters="\r\0"), min_size=1), min_size=1, max_size=5))
def test_any_text_survives_json_and_csv(texts):
    records = [{"id": number, "text": text} for number, text in enumerate(texts)]
    assert read(io.BytesIO(jsonl(records)), 7).texts == texts
    assert read(io.BytesIO(json.dumps(records).encode()), 7).texts == texts
    assert read(io.BytesIO(table(records)), 7, format="csv").texts == texts


@every_format
def test_a_document_past_the_limit_is_refused_with_the_option_that_raises_it(tmp_path, name):
    path = saved(tmp_path, name, WRITERS[name]([{"id": 1, "text": "é" * 50}]))
    assert len(read(path, max_document_bytes=100).texts) == 1
    with pytest.raises(ml.InputError, match="--max-document-bytes"):
        read(path, max_document_bytes=99)


class Endless(io.RawIOBase):
    def __init__(self, start):
        self.start, self.count = start, 0

    def read(self, size):
        data = (self.start[self.count :] + b"a" * size)[:size]
        self.count += size
        return data


@pytest.mark.parametrize(
    ("start", "options"),
    [
        (b'{"text": "', {}),
        (b'[{"text": "', {}),
        (b"id,text\n1,", {}),
        (b"", {}),
        (b"", {"document_per": "line"}),
        (b"", {"document_per": "paragraph"}),
        (b'<doc id="1">\n', {}),
    ],
)
def test_an_endless_line_is_refused_soon_after_the_limit(start, options):
    stream = Endless(start)
    with pytest.raises(ml.InputError, match=r"--max-(line|document)-bytes"):
        read(stream, max_line_bytes=1 << 20, max_document_bytes=1 << 20, **options)
    assert stream.count < 4 << 20


@pytest.mark.parametrize(
    ("content", "options", "lines"),
    [
        (b'{"text":"a"}\n{"text":"%s"}\n{"text":"b"}\n' % (b"x" * 50_000), {}, [1, 3]),
        (b"a\n\n" + b"long\n" * 10_000 + b"\nb\n", {"document_per": "paragraph"}, [1, 10_004]),
    ],
    ids=["line", "paragraph"],
)
@pytest.mark.parametrize("size", [1, 30, 1 << 20])
def test_reading_goes_on_after_a_skipped_giant(content, options, lines, size):
    found = read(io.BytesIO(content), size, on_error="skip", max_line_bytes=99, max_document_bytes=99, **options)
    assert (found.texts, found.lines, [skip.reason for skip in found.skips]) == (["a", "b"], lines, ["too long"])


@pytest.mark.parametrize("layout", ["%s\n", "[%s]"])
def test_the_limit_on_nesting_can_be_raised(layout):
    data = (layout % ('{"text": "x", "a": ' + "[" * 499 + "]" * 499 + "}")).encode()
    with pytest.raises(ml.InputError, match="--max-json-depth"):
        read(io.BytesIO(data), max_json_depth=499)
    assert read(io.BytesIO(data), max_json_depth=500).texts == ["x"]
