import io
import json
import re
import tracemalloc
from unittest import mock

import pytest
from hypothesis import given
from hypothesis import strategies as st

import maskloom as ml
from maskloom.inputs.readers import json_lines
from tests.inputs.formats import jsonl
from tests.inputs.reading import read, saved

RECORDS = [{"id": 1, "text": "One."}, {"id": 2, "text": "Two."}]
TEXTS = ["One.", "Two."]
HOLDERS = {
    "data.text": {"version": 1, "data": RECORDS, "after": {"a": 1}},
    "result.rows.text": {"result": {"rows": RECORDS}},
    "data.parts.text": {"data": [{"parts": RECORDS[:1]}, {"parts": []}, {"parts": RECORDS[1:]}]},
    "*.text": dict(zip("ab", RECORDS, strict=True)),
    "text.*": {"text": dict(zip("01", TEXTS, strict=True))},
    "stories.*": {"stories": TEXTS},
}


@pytest.mark.parametrize("field", HOLDERS)
@pytest.mark.parametrize("indent", [None, 2])
@pytest.mark.parametrize("on_error", ["fail", "skip"])
def test_an_object_of_records_is_refused_with_the_field_that_reads_it(tmp_path, field, indent, on_error):
    value = {"stories": [text * 9 for text in TEXTS]} if field == "stories.*" else HOLDERS[field]
    with pytest.raises(ml.InputError, match=re.escape(f"--text-field '{field}'")):
        read(saved(tmp_path, "a.json", json.dumps(value, indent=indent)), on_error=on_error)
    assert read(saved(tmp_path, "a.json", json.dumps(HOLDERS[field], indent=indent)), text_field=field).texts == TEXTS


@pytest.mark.parametrize("field", HOLDERS)
def test_records_may_lie_under_a_key_of_each_line_and_in_memory(tmp_path, field):
    values = [HOLDERS[field]] * 2
    assert read(saved(tmp_path, "a.jsonl", jsonl(values)), text_field=field).texts == TEXTS * 2
    assert read(values, text_field=field).texts == TEXTS * 2


@pytest.mark.parametrize("indent", [None, 2])
def test_records_under_a_key_have_their_own_ids_numbers_and_faults(tmp_path, indent):
    path = saved(tmp_path, "a.json", json.dumps({"data": [RECORDS[0], {}, RECORDS[1]], "v": 7}, indent=indent))
    found = read(path, text_field="data.text", id_field="data.id", on_error="skip")
    assert (found.ids, found.lines, [skip.line for skip in found.skips]) == ([1, 2], [1, 3], [2])
    assert read(path, text_field="data.text", id_field="v", on_error="skip").ids == [7, 7]
    with pytest.raises(ml.InputError, match=r"a\.json, record 2: no field"):
        read(path, text_field="data.text")


def test_an_array_under_a_key_may_pass_the_limit_of_a_line_but_not_be_cut_short(tmp_path):
    data = json.dumps({"data": RECORDS * 500})
    assert read(saved(tmp_path, "a.json", data), text_field="data.text", max_line_bytes=99).texts == TEXTS * 500
    for lost in (1, 2, 9):
        with pytest.raises(ml.InputError, match=r"cut short|not JSON"):
            read(saved(tmp_path, "a.json", data[:-lost]), text_field="data.text", on_error="skip")


def test_records_with_another_field_and_lists_of_records_are_not_skipped_as_one(tmp_path):
    with pytest.raises(ml.InputError, match=r"'data\.body'"):
        read(saved(tmp_path, "a.json", json.dumps({"data": [{"body": "One."}] * 2})), on_error="skip")
    with pytest.raises(ml.InputError, match=r"--text-field '\*\.text'"):
        read(saved(tmp_path, "a.json", json.dumps([RECORDS])), on_error="skip")
    assert read(tmp_path / "a.json", text_field="*.text").texts == TEXTS
    lone = {"title": "A record that has a long title and no text.", "tags": ["a", "b"]}
    assert len(read(saved(tmp_path, "a.json", json.dumps(lone)), on_error="skip").skips) == 1


NAMES = st.sampled_from(["text", "Text", "a", "a.text", "id", '"[', "\\"])
LEAVES = st.sampled_from(["x", "NaN é", '\\"[{', "\ud800", "😀", None, 1, float("nan"), -float("inf")])
VALUES = st.recursive(LEAVES, lambda inner: st.lists(inner, max_size=3) | st.dictionaries(NAMES, inner), max_leaves=12)


@given(st.dictionaries(NAMES, VALUES), st.sampled_from(["text", "a.text", "a.*"]), st.sampled_from([None, "id"]))
def test_a_long_line_reads_as_a_short_one_does(record, text_field, id_field):
    def outcome():
        data = io.BytesIO(b'"first"\n' + json.dumps(record).encode())
        try:
            found = read(
                data, format="jsonl", text_field=text_field, id_field=id_field, max_json_depth=3, on_error="skip"
            )
        except ml.InputError as error:
            return str(error)
        return found.texts, found.ids, [skip.reason for skip in found.skips]

    expected = outcome()
    with mock.patch.multiple(json_lines, LONG_LINE=0, _STEP=3):
        assert outcome() == expected


@pytest.mark.parametrize(("rest", "reason"), [(b'"a": "\xff"}', "bad encoding"), (b'"a": [1,', "bad JSON")])
def test_a_fault_in_a_long_lines_unused_field_is_still_found(rest, reason):
    line = b'{"text": "x", "pad": "%s", %s' % (b" " * json_lines.LONG_LINE, rest)
    assert [skip.reason for skip in read(io.BytesIO(line), on_error="skip").skips] == [reason]


@pytest.mark.parametrize(
    "unused",
    [
        f'"a": {[[]] * 1_000_000}',
        f'"a": {json.dumps([float("nan"), 0.5] * 400_000)}',
        ",".join(f'"{number}":[]' for number in range(50_000)),
    ],
    ids=["lists", "lenient", "keys"],
)
def test_a_lines_unused_fields_never_become_objects(unused):
    line = f'{{{unused}, "text": "kept"}}'.encode()
    tracemalloc.start()
    try:
        assert read(io.BytesIO(line), 1 << 16).texts == ["kept"]
        assert tracemalloc.get_traced_memory()[1] < 5 * len(line)
    finally:
        tracemalloc.stop()


@pytest.mark.parametrize("inside", range(1, 9))
def test_a_number_may_lie_across_the_edge_of_what_has_been_read(inside):
    start, number = '{"a": "', '", "n": '
    text = start + "x" * (2**20 - len(start + number) - inside) + number + '-12.5e+17, "data": [{"text": "One."}]}'
    assert read(io.BytesIO(text.encode()), format="json", text_field="data.text").texts == ["One."]
