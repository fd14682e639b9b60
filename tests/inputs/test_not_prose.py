import pytest

import maskloom as ml
from tests.inputs.reading import read, saved

SUBRIP = "1\r\n00:00:01,000 --> 00:00:03,500\r\nGood morning.\r\n\r\n2\r\n00:00:04,000 --> 00:00:05,000\r\nIs it?\r\n"
WEBVTT = "WEBVTT\nKind: captions\n\n00:01.000 --> 00:03.500\nGood morning.\n"
FASTQ = "@read/1\nGATTACAGATTACA\n+\nIIIIHHGG##FF!!\n"


@pytest.mark.parametrize(("content", "kind"), [(SUBRIP, "SubRip"), (WEBVTT, "WebVTT"), (FASTQ, "FASTQ")])
def test_subtitles_and_sequencer_reads_are_not_taken_for_prose(tmp_path, content, kind):
    path = saved(tmp_path, "a.txt", content)
    with pytest.raises(ml.InputError, match=f"this is {kind}.*--format text"):
        read(path)
    assert read(path, format="text").texts[0].split() == content.split()


@pytest.mark.parametrize("text", ["@ann\nThanks\n+1 from me.", "1\nIt began at 10:00:00.", "WEBVTT is a format."])
def test_prose_that_starts_like_them_is_read(tmp_path, text):
    assert read(saved(tmp_path, "a.txt", text)).texts == [text]
