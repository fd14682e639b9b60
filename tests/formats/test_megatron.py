import os
import pickle

import pytest

import maskloom as ml
from maskloom.formats import megatron
from tests import naive as naive_rows
from tests import toy
from tests.formats import naive
from tests.formats.support import documents_of, flip

DOCUMENTS = toy.documents(40)


@pytest.mark.parametrize("code", [1, 3, 4, 5, 8])
def test_every_integer_type_gives_the_batches_and_the_split_of_a_built_corpus(tmp_path, code, cache_everything):
    naive.write_megatron(tmp_path / "a", DOCUMENTS, code)
    corpus, built = pickle.loads(pickle.dumps(ml.open(tmp_path, toy.tokenizer()))), toy.corpus(DOCUMENTS)
    assert documents_of(corpus) == DOCUMENTS
    assert documents_of(corpus.split(0.3)[1]) == documents_of(built.split(0.3)[1])
    batches = [toy.fingerprints(ml.Loader(data, 32, 8, rows=ml.Pairs())) for data in (corpus, built)]
    assert batches[0] == batches[1] != []


def test_a_pair_is_named_by_its_prefix_either_file_or_both(tmp_path):
    naive.write_megatron(tmp_path / "a", DOCUMENTS)
    paths = [tmp_path / name for name in ("a", "a.bin", "a.idx", "a.*")]
    assert {len(ml.open(path, toy.tokenizer())) for path in (*paths, paths[1:3])} == {40}
    with pytest.raises(ml.OptionError, match="store no tokenizer"):
        ml.open(tmp_path)
    paths[1].unlink()
    with pytest.raises(ml.DataError, match=r"a.bin: can't be read"):
        ml.open(tmp_path, toy.tokenizer())


@pytest.mark.parametrize(
    "rows",
    [
        ml.Sentences(),
        ml.Sentences(pack=True),
        ml.Chunks(),
        ml.Chunks(across_documents=True),
        ml.Pairs(task="sop"),
        ml.Pairs(),
    ],
)
def test_empty_sequences_and_documents_make_no_empty_rows(tmp_path, rows):
    documents = [[], [[]], [[], [5, 6], [], [7, 8], []], [[9, 10], [11]], [[], [12, 13, 14]], [[], []], []]
    naive.write_megatron(tmp_path / "a", documents)
    loader = ml.Loader(ml.open(tmp_path, toy.tokenizer()), 8, rows=rows, layout="segments", check=True)
    assert loader.account.used == 10
    examples = toy.rows(loader, 20 * loader.num_rows)
    assert all(max(sequence) > toy.MASK for row in toy.sequences(examples) for sequence in row)
    if isinstance(rows, ml.Pairs):
        assert (examples.second_starts[:, 0] > 2).all() and (examples.lengths - examples.second_starts[:, 0] > 1).all()


def test_changed_or_cut_files_are_noticed(tmp_path, cache_everything):
    naive.write_megatron(tmp_path / "a", DOCUMENTS)
    saved = pickle.dumps(ml.open(tmp_path, toy.tokenizer()))
    flip(tmp_path / "a.bin", 10)
    with pytest.raises(ml.DataError, match="has changed"):
        pickle.loads(saved)[0]
    flip(tmp_path / "a.idx", 34 + 4 * 2)
    with pytest.raises(ml.DataError, match=r"a.idx, sequence 4: does not start"):
        ml.open(tmp_path, toy.tokenizer())
    flip(tmp_path / "a.idx", 34 + 4 * 2)
    os.truncate(tmp_path / "a.bin", 100)
    with pytest.raises(ml.DataError, match=r"a.bin: has 100 bytes where a.idx says"):
        ml.open(tmp_path, toy.tokenizer())


@pytest.mark.interop
def test_offsets_past_two_gigabytes_are_read(tmp_path):
    (tmp_path / "a.idx").write_bytes(naive.megatron_index([2**31 - 1, 9, 2], [0, 1, 2, 3]))
    with open(tmp_path / "a.bin", "wb") as file:
        file.seek(2 * (2**31 + 8))
        file.write(bytes([5, 0, 6, 0]))
    assert ml.open(tmp_path, toy.tokenizer())[2].tolist() == [5, 6]
    (tmp_path / "a.bin").unlink()


@pytest.mark.parametrize("listed", [[], [0]])
@pytest.mark.parametrize("count", [1, 3, 4, 9])
def test_without_a_document_list_each_sequence_is_a_document(tmp_path, monkeypatch, cache_everything, listed, count):
    monkeypatch.setattr(megatron, "_STEP", 4)
    documents = [[naive_rows.flat(document)] for document in DOCUMENTS[:count]]
    naive.write_megatron(tmp_path / "a", documents)
    (tmp_path / "a.idx").write_bytes(naive.megatron_index([len(tokens) for (tokens,) in documents], listed))
    assert documents_of(ml.open(tmp_path, toy.tokenizer())) == documents


@pytest.mark.parametrize("listed", [[2], [0, 0], [0, 1]])
def test_a_document_list_that_leaves_sequences_out_is_refused(tmp_path, listed):
    naive.write_megatron(tmp_path / "a", [[[5], [6]]])
    (tmp_path / "a.idx").write_bytes(naive.megatron_index([1, 1], listed))
    with pytest.raises(ml.DataError, match="don't run in order"):
        ml.open(tmp_path, toy.tokenizer())


@pytest.mark.parametrize("sentences", [True, False])
def test_export_adds_eos_only_to_documents_that_lack_it(tmp_path, sentences):
    eos = toy.SEP
    naive.write_megatron(tmp_path / "a", [[[5], [6, eos]], [[]], [[7, eos], [8]], [[9, eos], []], [[eos]], [[10]]])
    expected = [[[5], [6, eos]], [[]], [[7, eos], [8, eos]], [[9, eos], []], [[eos]], [[10, eos]]]
    expected = expected if sentences else [[naive_rows.flat(document)] for document in expected]
    corpus = ml.open(tmp_path / "a", ml.Tokenizer(toy.tokenizer(), eos=eos))
    for name in ("once", "twice"):
        done = ml.export(corpus, tmp_path / name, "megatron", sentences=sentences, append_eos=True)
        assert naive.read_megatron(done.files[0]) == expected
        assert done.counts["tokens"] == 12
        corpus = ml.open(tmp_path / name)
