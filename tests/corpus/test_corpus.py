import pickle

import numpy as np
import pytest

import maskloom as ml
from tests import naive, toy


def contents(corpus):
    return [tuple(tokens) for tokens in corpus]


def test_documents_are_found_across_shards():
    documents = toy.documents(10)
    corpus = toy.corpus(documents, shards=4)
    assert [tokens.tolist() for tokens in corpus] == [naive.flat(document) for document in documents]
    assert [sentence.tolist() for sentence in corpus.sentences(-1)] == documents[-1]
    assert toy.corpus([[[5, 205, 6]]]).text(0) == "w5p205 w6"
    with pytest.raises(IndexError, match="this corpus has 10"):
        corpus[10]


def test_a_split_goes_by_content_so_copies_stay_together_and_additions_move_nothing():
    documents = toy.documents(1000)
    train, held_out = toy.corpus(documents).split(0.2)
    assert len(train) + len(held_out) == 1000
    assert len(held_out) == pytest.approx(200, abs=40)
    assert held_out.num_tokens == sum(map(len, held_out))
    more_train, more_held_out = toy.corpus([*toy.documents(50, seed=1), *documents[::-1], *documents], shards=3).split(
        0.2
    )
    assert set(contents(held_out)) <= set(contents(more_held_out))
    assert not set(contents(more_train)) & set(contents(more_held_out))


def test_a_split_depends_on_its_seed_and_can_be_split_again():
    corpus = toy.sample(1000)
    assert contents(corpus.split(0.2, seed=1)[1]) != contents(corpus.split(0.2)[1])
    validation, test = corpus.split(0.2)[1].split(0.5)
    assert min(len(validation), len(test)) > 60
    assert contents(pickle.loads(pickle.dumps(test))) == contents(test)


def test_a_loader_reads_only_its_side():
    _, held_out = toy.sample(200, 4).split(0.1)
    examples = toy.rows(ml.Loader(held_out, 512, shuffle=False))
    assert [tuple(row[0][1:-1]) for row in toy.sequences(examples)] == contents(held_out)


@pytest.mark.parametrize("fraction", [0, 1, 10, -0.1, "0.1"])
def test_a_fraction_must_leave_two_sides(fraction):
    with pytest.raises(ml.Error, match="fraction"):
        toy.sample().split(fraction)


def test_an_empty_side_is_refused_by_the_loader():
    with pytest.raises(ml.Error, match="larger share"):
        ml.Loader(toy.sample(3).split(1e-9)[1])


@pytest.mark.parametrize(
    ("name", "index", "value", "message"),
    [
        ("sentences", 3, 10**12, "sentence offsets"),
        ("sentences", 3, -1, "sentence offsets"),
        ("documents", 2, 10**9, "document offsets"),
        ("documents", -1, 1, "document offsets"),
        ("tokens", 0, 60_000, "document 0.*60000 is outside the vocabulary"),
    ],
)
def test_damage_is_an_error_and_never_a_stray_read(name, index, value, message):
    path = toy.drop_checksums(toy.corpus(toy.documents(10)).path)
    array = np.load(next(path.rglob(f"{name}.npy")), mmap_mode="r+")
    array[index] = value
    array.flush()
    with pytest.raises(ml.DataError, match=message):
        list(ml.Loader(ml.open(path), 16, 2, last="pad"))


@pytest.mark.parametrize("tokens", [1, 500, "2K", 10**9])
def test_a_split_by_tokens_holds_out_just_enough_and_keeps_copies_together(tokens):
    documents = toy.documents(100)
    corpus = toy.corpus([*documents, *documents[:50]], shards=3)
    train, held_out = corpus.split(tokens=tokens, seed=3)
    assert sorted(contents(train) + contents(held_out)) == sorted(contents(corpus))
    assert not set(contents(train)) & set(contents(held_out))
    wanted = 2000 if tokens == "2K" else tokens
    if wanted > corpus.num_tokens:
        assert len(set(contents(train))) == 1
    else:
        assert wanted <= held_out.num_tokens < wanted + 2 * max(map(len, held_out))
        assert set(contents(corpus.split(tokens=wanted // 2 + 1, seed=3)[1])) <= set(contents(held_out))


def test_a_split_that_leaves_a_side_empty_says_so_at_once():
    with pytest.warns(ml.DataWarning, match="holds out none of these 3 documents"):
        toy.sample(3).split(0.001)
    with pytest.warns(ml.DataWarning, match="holds out all"):
        toy.sample(3).split(0.999)
    with pytest.raises(ml.OptionError, match="only one distinct document"):
        toy.corpus([[[5, 6]]] * 2).split(tokens=1)
    with pytest.raises(ml.OptionError, match="a fraction"):
        toy.sample(3).split(0.5, tokens=1)
