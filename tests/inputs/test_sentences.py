import re
from itertools import accumulate, pairwise

import pytest
import sentencex
from hypothesis import given
from hypothesis import strategies as st

from maskloom.inputs import sentences
from maskloom.inputs.joined_texts import JoinedTexts
from maskloom.inputs.sentences import SPLITS, find_starts
from tests.support import real_data
from tests.tokenizer.support import real_records

PARTS = [
    "a",
    "The",
    "Mr",
    "1",
    ".",
    "!",
    "。",
    '"',
    ")",
    "[1]",
    " ",
    " " * 20,
    "\n",
    "\r\n",
    "\u2009",
    "\u2028",
    "é",
    "😀",
]
TEXT = st.lists(st.sampled_from(PARTS), max_size=25).map("".join)


def starts(text, split="sentence"):
    joined = JoinedTexts([text.encode()])
    return (find_starts(joined, split) - joined.begins[0]).tolist()


def marked(text, split="sentence"):
    return b"|".join(text.encode()[a:b] for a, b in pairwise([0, *starts(text, split), None])).decode()


def library_starts(text):
    plain, found, at = text.replace("\u2009", " "), [], 0
    for sentence in filter(None, map(str.strip, sentencex.segment("en", plain))):
        at = plain.index(sentence, at)
        found.append(len(text[:at].encode()))
        at += len(sentence)
    return found[1:]


def f_score(found, expected):
    shared = sum(len({*ours} & {*theirs}) for ours, theirs in zip(found, expected, strict=True))
    return 2 * shared / sum(map(len, found + expected))


@pytest.mark.parametrize(
    "expected",
    [
        "One. |Two! |Three? |4 is next.",
        "Dr. J. R. Smith of Acme Inc. Holdings met Mrs. Jones at 5 p.m. on Jan. 3.",
        "She left the U.S. |The U.S. Navy stayed.",
        "It reached No. 1 there. |He said no. |Pi is 3.14 or so, see example.com.",
        'He said "Go." |Then (it was late.) |He went.',
        '"Why?" she asked, and Yahoo! bought it... slowly.',
        "It is so.[1][note 2] |Others differ.",
        "A space is missing.|The rest is in numpy.Array.",
        "1. First item\n\n|2. Second item",
        "Er kam am 3. Mai an. |Sie war 25. |Dann ging sie.",
        "« Bonjour ! » |Il partit.",
        "Это написал А. С. Пушкин. |Он поэт.",
        "all in lower case. |still split . |twice",
        "A hard-wrapped\nLine goes on.\n|and ends\r\n\r\n|Heading\n \n|Text",
        "他说：「好。」|你呢？！|“走吧。”|好。",
        "यह एक वाक्य है। |यह दूसरा है।",
        "هل أنت هنا؟ |نعم.",
        "It was good.\u2009|It ended.\xa0|B\u2009. ",
        " \n\n Opening space. |Closing space. \n\n",
        "",
    ],
)
def test_sentences_start_where_a_reader_would_say(expected):
    assert marked(expected.replace("|", "")) == expected


@given(TEXT)
def test_lines_and_paragraphs_match_a_regular_expression(text):
    for split, gap in (("line", r"\n"), ("paragraph", r"\n[^\S\n]*\n")):
        assert marked(text, split) == re.sub(
            r"(?<=\S)\s+(?=\S)", lambda space, gap=gap: f"{space[0]}|" if re.search(gap, space[0]) else space[0], text
        )
    assert starts(text, "none") == []
    assert {*starts(text, "paragraph")} <= {*starts(text, "sentence")}


@given(st.lists(TEXT, min_size=1, max_size=6), st.sampled_from(SPLITS))
def test_a_text_is_split_the_same_beside_any_others(texts, split):
    joined = JoinedTexts([text.encode() for text in texts])
    alone = [begin + start for text, begin in zip(texts, joined.begins, strict=True) for start in starts(text, split)]
    assert find_starts(joined, split).tolist() == alone


@given(st.text())
def test_wide_characters_are_decoded(text):
    assert JoinedTexts([text.encode()]).wide_characters[1].tolist() == [ord(c) for c in text if not c.isascii()]


@pytest.mark.parametrize("unit", ["\n", " \n", ".", '"', '."', ".[1]", "。"])
def test_long_runs_end(unit):
    assert starts("Start." + unit * 200_000 + "\n\nEnd")[-1] == len(unit.encode()) * 200_000 + 8


def test_every_listed_word_fits_a_key():
    lists = (
        sentences.TITLES,
        sentences.ABBREVIATIONS,
        sentences.BEFORE_NUMBERS,
        sentences.OPENERS,
        sentences.AFTER_ORDINALS,
    )
    assert [word for words in lists for word in words.split() if len(word.encode()) > 7] == []


@pytest.mark.parametrize(("name", "step"), [("wikipedia", 3), ("udhr", 6)])
def test_real_text_is_split_much_as_sentencex_splits_it(name, step):
    texts = [record["text"] for record in real_records(name, 1500)[::step]]
    assert f_score(list(map(starts, texts)), list(map(library_starts, texts))) > 0.97


def test_known_sentences_are_recovered_at_least_as_well_as_by_sentencex():
    documents = [
        text.split("\n") for text in real_data("text/sentence-per-line.txt").read_text("utf-8").strip().split("\n\n")
    ]
    truth = [list(accumulate(len(line.encode()) + 1 for line in lines[:-1])) for lines in documents]
    texts = [" ".join(lines) for lines in documents]
    assert f_score(list(map(starts, texts)), truth) >= f_score(list(map(library_starts, texts)), truth) > 0.9
