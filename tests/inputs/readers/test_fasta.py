import gzip

import pytest

import maskloom as ml
from tests.building.support import quietly
from tests.inputs.reading import read, saved

FASTA = ">sp|P1| a protein\nMKTAYIAKQRQISFVK\nSHFSRQ*\n\n>chr2\nacgtNNAC\nGT-A\n>empty\n>last\nACGT"
SEQUENCES = ["MKTAYIAKQRQISFVKSHFSRQ*", "acgtNNACGT-A", "", "ACGT"]


@pytest.mark.parametrize("name", ["a.fasta", "a.fa.gz", "a.txt", "sequences"])
@pytest.mark.parametrize("newline", ["\n", "\r\n"])
@pytest.mark.parametrize("options", [{}, {"document_per": "line"}, {"format": "fasta", "size": 1}])
def test_fasta_gives_a_document_for_each_sequence(tmp_path, name, newline, options):
    data = FASTA.replace("\n", newline).encode()
    found = read(saved(tmp_path, name, gzip.compress(data) if name.endswith(".gz") else data), **options)
    assert (found.texts, found.lines, found.ids[0]) == (SEQUENCES, [1, 5, 8, 9], "sp|P1| a protein")


@pytest.mark.parametrize("sequences", [["MKV", "MLA"], ["acgt", "ggcc"], ["mktayiakqrqisfvkshfsrq"]])
def test_short_sequences_need_no_suffix(tmp_path, sequences):
    assert read(saved(tmp_path, "a", "".join(f">id\n{each}\n" for each in sequences))).texts == sequences


def test_a_corpus_has_each_header_as_its_id(tmp_path):
    corpus = quietly(saved(tmp_path, "a.fa", ">one x\nthe\n>two\nand\n"), tmp_path / "corpus")
    assert [corpus.origin(number).id for number in range(2)] == ["one x", "two"]


@pytest.mark.parametrize(
    ("name", "text"),
    [
        ("mail", "> Are you coming?\nYes\n> When?\nTomorrow\n"),
        ("mail", "> Are you coming?\nYES\n> Now?\nNO\n"),
        ("mail", ">Are you coming?\n>Tell me.\nI am, at six.\n"),
        ("mail", ">Bob wrote:\n>hi\nOK\nBYE\n"),
        ("a.md", "> Note\n\n--------------------------------\n"),
        ("a.md", "> Only a quotation.\n"),
        ("train.fa", "> سلام\nحال شما چطور است\n"),
    ],
)
def test_quoted_mail_and_markdown_are_not_fasta(tmp_path, name, text):
    assert read(saved(tmp_path, name, text)).texts == [text]


def test_a_sequence_past_the_limit_is_one_bad_record(tmp_path):
    path = saved(tmp_path, "a.fa", FASTA)
    with pytest.raises(ml.InputError, match=r"a\.fa:1: .*--max-document-bytes"):
        read(path, max_document_bytes=12)
    assert read(path, max_document_bytes=12, on_error="skip").texts == SEQUENCES[1:]


def test_text_that_is_called_fasta_is_refused_and_fasta_may_be_called_text(tmp_path):
    with pytest.raises(ml.InputError, match="not FASTA"):
        read(saved(tmp_path, "a", "Prose.\n" + FASTA), format="fasta", on_error="skip")
    assert read(saved(tmp_path, "a.fa", FASTA), format="text").texts == [FASTA]
