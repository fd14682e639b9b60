from collections import Counter

import numpy as np
import pytest

import maskloom as ml
from tests import naive, toy
from tests.support import BERT, ROBERTA, XLMR


def naive_frequencies(corpus):
    def spelled(tokens):
        return {"".join(toy.VOCABULARY[tokens[place]].lstrip("#") for place in word) for word in naive.words(tokens)}

    return Counter(word for tokens in corpus for word in spelled(tokens.tolist()))


@pytest.mark.parametrize("threads", [1, 3])
def test_frequencies_match_a_naive_count_commonest_first(threads):
    corpus = toy.sample(200, 4).split(0.2)[0]
    frequencies = corpus.document_frequencies(threads=threads)
    assert frequencies == naive_frequencies(corpus)
    assert list(frequencies.values()) == sorted(frequencies.values(), reverse=True)


def test_past_max_words_the_commonest_keep_exact_counts():
    corpus = toy.sample(200, 20)
    with pytest.warns(ml.DataWarning, match="more than 400 distinct"):
        frequencies = corpus.document_frequencies(max_words=400)
    expected = naive_frequencies(corpus)
    assert len(frequencies) == 400
    assert all(expected[word] == count for word, count in frequencies.items())
    assert {word for word, _ in expected.most_common(100)} <= set(frequencies)


def test_a_block_of_more_words_than_expected_is_counted_whole():
    words = np.stack(np.meshgrid(toy.WORDS[:60], toy.PIECES, toy.PIECES), axis=-1)
    assert len(toy.corpus([[words.reshape(-1).tolist()]]).document_frequencies()) == 150_000


@pytest.mark.parametrize(("name", "spelling"), [(BERT, "zurichsee"), (ROBERTA, "Zürichsee"), (XLMR, "Zürichsee")])
def test_words_are_spelled_as_the_tokenizer_normalises_them(name, spelling, tmp_path):
    texts = [{"text": "Zürichsee is a lake"}, {"text": "a lake called Zürichsee or Zürichsee"}]
    frequencies = ml.build(texts, tmp_path / "c", tokenizer=name).document_frequencies()
    assert frequencies == {spelling: 2, "a": 2, "lake": 2, "is": 1, "called": 1, "or": 1}
