"""`document_per="auto"`."""

import json

import pytest

from tests.inputs.reading import read, saved
from tests.support import PROSE

PARAGRAPHS = [" ".join(paragraph.split()) for text in PROSE for paragraph in text.split("\n\n") if paragraph.strip()]


@pytest.mark.parametrize("size", [20_000, 1 << 20])
@pytest.mark.parametrize("between", ["\n\n", "\r\n \r\n", "\n"])
def test_a_long_file_is_cut_between_paragraphs_and_loses_nothing(between, size, tmp_path):
    text = "Title\n\n" + between.join(PARAGRAPHS)
    found = read(saved(tmp_path, "a.txt", text), size, document_per="auto", max_document_bytes=100_000)
    sections = found.texts
    assert [line for section in sections for line in section.splitlines() if line.strip()] == ["Title", *PARAGRAPHS]
    assert 8000 < len(text) / len(sections) < 20_000
    assert [text.split("\n")[line - 1].strip() for line in found.lines] == [each.splitlines()[0] for each in sections]


def test_a_short_file_is_whole_and_records_stay_records(tmp_path):
    assert read(saved(tmp_path, "a.txt", "One.\n\nTwo.\n"), document_per="auto").texts == ["One.\n\nTwo."]
    records = saved(tmp_path, "records", "".join(json.dumps({"body": text}) + "\n" for text in PROSE))
    assert read(records, document_per="auto", text_field="body").texts == PROSE
