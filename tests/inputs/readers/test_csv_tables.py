import csv
import io

import pytest

import maskloom as ml
from tests.inputs.reading import read, saved

BODIES = ["Prices rose, again.", 'She said "no".', "Two\nlines; or three", "3"]


def written(rows, delimiter=","):
    text = io.StringIO()
    csv.writer(text, delimiter=delimiter).writerows(rows)
    return text.getvalue()


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.csv", ";"), ("a.tsv", "\t"), ("a.txt", ",")])
def test_a_table_with_no_header_is_read_by_column_number_from_its_first_row(tmp_path, name, delimiter):
    path = saved(tmp_path, name, written([(3, f"Title {n}", body) for n, body in enumerate(BODIES)], delimiter))
    found = read(path, text_field="3", id_field=2)
    assert (found.texts, found.lines, found.ids[0]) == (BODIES, [1, 2, 3, 5], "Title 0")


def test_the_cells_of_a_first_row_are_not_offered_as_names(tmp_path):
    with pytest.raises(ml.InputError, match=r"first row is \['1', 'Short'\]\. If the table has no header"):
        read(saved(tmp_path, "a.csv", "1,Short\n2,Long\n"))


def test_a_table_with_no_header_is_refused_with_the_number_that_reads_it(tmp_path):
    path = saved(tmp_path, "a.csv", written([(1, body, "x") for body in BODIES]))
    with pytest.raises(ml.InputError, match=r"--text-field 2\.$"):
        read(path)
    assert read(path, text_field="2").texts == BODIES
    with pytest.raises(ml.InputError, match=r"no field '4'; this table has \['1', '2', '3'\]"):
        read(path, text_field="4")


@pytest.mark.parametrize(
    ("content", "field"),
    [
        ("id,remark\n1,one\n2,two\n", "2"),
        ("label,text\na,one\nb,two\n", "2"),
        ("Export\n\n1,one\n2,two\n", "2"),
        ("0,1,2\na,b,one\nc,d,two\n", "2"),
        (",0,1\n0,one,a\n1,two,b\n", "0"),
        (",0,1\n0,a,one\n1,b,two\n", "1"),
        ("name,2020\na,one\nb,two\n", "2020"),
        ("one\ntwo\n", "1"),
    ],
)
def test_a_header_or_title_is_no_row_and_a_name_comes_before_a_number(tmp_path, content, field):
    assert read(saved(tmp_path, "a.csv", content), text_field=field).texts == ["one", "two"]


@pytest.mark.parametrize("row", ["{}\t{}\t2", "{}\t2\t{}"])
@pytest.mark.parametrize("texts", [['"We go.', "Pack.", 'Now."', "Gone."], ['"Go"', 'He said "go".']])
def test_tsv_quotes_that_seem_to_be_text_are_refused_with_the_option_that_reads_them(tmp_path, row, texts):
    rows = [row.format("id", "text"), *(row.format(*cells) for cells in enumerate(texts))]
    path = saved(tmp_path, "a.tsv", "\n".join(rows))
    with pytest.raises(ml.InputError, match=r"a\.tsv:2: .*--format tsv-unquoted; if not, --format tsv"):
        read(path, on_error="skip")
    assert read(path, format="tsv-unquoted").texts == texts
    assert len(read(path, format="tsv").texts) == 2


def test_quotes_that_join_the_numbered_rows_of_a_csv_are_refused(tmp_path):
    path = saved(tmp_path, "a.csv", 'id,text\n1,"We go.\n2,Pack.\n3,Now."\n')
    with pytest.raises(ml.InputError, match=r"a\.csv:2: quotes join 3 lines.*--format csv"):
        read(path)
    assert read(path, format="csv").texts == ["We go.\n2,Pack.\n3,Now."]
    mended = saved(tmp_path, "b.csv", 'id,text\n1,"""We go."\n2,Pack.\n3,"Now."""\n')
    assert read(mended).texts == ['"We go.', "Pack.", 'Now."']


@pytest.mark.parametrize("row", ["pos,{}", "{},1"])
def test_quotes_that_join_many_labelled_rows_of_a_csv_are_refused(tmp_path, row):
    rows = [row.format(text) for text in ("text", '"We go.', "Pack.", "Eat.", "Run.", 'Now."', "Gone.")]
    with pytest.raises(ml.InputError, match="quotes join 5 lines"):
        read(saved(tmp_path, "a.csv", "\n".join(rows)))


@pytest.mark.parametrize("name", ["a.csv", "a.txt"])
def test_a_first_row_that_holds_the_word_text_is_no_header(tmp_path, name):
    path = saved(tmp_path, name, "1,text,the first\n2,image,the second\n3,text,the third\n")
    with pytest.raises(ml.InputError, match="--text-field 3"):
        read(path)
    assert len(read(path, text_field="3").texts) == 3


@pytest.mark.parametrize("content", ["Report,March\nid,text\n1,one\n2,two\n", "Report\ntext\none\ntwo\n"])
def test_a_title_may_be_as_wide_as_the_header(tmp_path, content):
    assert read(saved(tmp_path, "a.txt", content), text_field="text").texts == ["one", "two"]


@pytest.mark.parametrize(("name", "delimiter"), [("a.csv", ","), ("a.tsv", "\t")])
def test_cells_of_many_lines_that_a_program_quoted_are_read(tmp_path, name, delimiter):
    texts = ["def f():\n\treturn 1", "It grew.\n2,000 came.", "Rain, rain\ngo, away", 'a "b"', "plain"]
    path = saved(tmp_path, name, written([("id", "text"), *enumerate(texts)], delimiter))
    assert read(path).texts == texts
    assert read(saved(tmp_path, name, written([["text"], *zip(texts)], delimiter))).texts == texts


@pytest.mark.parametrize("options", [{}, {"text_field": "1"}, {"text_field": "2"}])
@pytest.mark.parametrize("stop", [".", ""])
def test_one_column_of_sentences_with_commas_is_not_cut_at_them(tmp_path, options, stop):
    lines = [f"When it rains, we stay in{stop}", f"After lunch, he slept{stop}", f"If you go, take a coat{stop}"]
    path = saved(tmp_path, "a.csv", "\n".join(lines))
    with pytest.raises(ml.InputError, match=r"--format csv.*--format text"):
        read(path, **options)
    assert [text.strip() for text in read(path, format="text", document_per="line").texts] == lines
    assert read(path, format="csv", text_field="1").texts == ["When it rains", "After lunch", "If you go"]
