import numpy as np
import pytest

import maskloom as ml
from tests import toy
from tests.toy import CLS, SEP


def test_causal_labels_are_the_inputs_and_stop_at_a_packed_boundary():
    corpus = toy.corpus([[[5, 6, 7]], [[8, 9]]])
    options = {"objective": ml.Causal(), "layout": "segments", "shuffle": False}
    packed = ml.Loader(corpus, 8, 1, rows=ml.Chunks(frame=False, pack=True), **options).batch_at(0)
    assert {name: array[0].tolist() for name, array in packed.items()} == {
        "input_ids": [5, 6, 7, SEP, 8, 9, SEP, 0],
        "labels": [-100, 6, 7, SEP, -100, 9, SEP, -100],
        "segment_ids": [1, 1, 1, 1, 2, 2, 2, 0],
        "position_ids": [0, 1, 2, 3, 0, 1, 2, 0],
    }
    assert ml.Loader(corpus, 6, 1, **options).batch_at(0)["labels"].tolist() == [[CLS, 5, 6, 7, SEP, -100]]


def one_word(tokens, word_ids, sequence_ids, rng):
    chosen = word_ids == rng.integers(word_ids.max() + 1)
    return np.where(chosen, toy.MASK, tokens), np.where(chosen, tokens, -100)


def test_a_custom_function_gets_one_row_with_its_words_and_sequences():
    seen = []

    def record(*arguments):
        seen.append([array.tolist() for array in arguments[:3]])
        return one_word(*arguments)

    corpus, rows = toy.corpus([[[5, 205, 6]], [[7]]]), ml.Sentences(pack=True)
    batch = ml.Loader(corpus, 10, 2, rows=rows, objective=ml.Custom(record), layout="segments", last="pad").batch_at(0)
    assert seen == [[[CLS, 5, 205, 6, SEP, CLS, 7, SEP], [-1, 0, 0, 1, -1, -1, 2, -1], [0] * 5 + [1] * 3]]
    assert np.array_equal(batch["input_ids"] == toy.MASK, batch["labels"] != -100)
    assert (batch["labels"] != -100).any()


def test_custom_rows_do_not_depend_on_batch_size_or_threads():
    def epoch(batch_size, threads):
        objective = ml.Custom(one_word)
        return toy.fingerprints(
            ml.Loader(toy.sample(20), 32, batch_size, objective=objective, last="pad", threads=threads)
        )

    assert epoch(1, 0) == epoch(7, 2)


@pytest.mark.parametrize(
    ("function", "message"),
    [
        (lambda tokens, *_: tokens, "must return"),
        (lambda tokens, *_: (tokens[1:], tokens[1:]), "must return"),
        (lambda tokens, *_: (tokens + 1000, tokens), "outside 0 to 255"),
        (lambda tokens, *_: (tokens, tokens * 0 - 1), "Use -100"),
        (lambda tokens, *_: (tokens, tokens), "Raise max_predictions"),
    ],
)
def test_a_wrong_result_is_refused_with_its_position(function, message):
    with pytest.raises(ml.Error, match=f"position 7.*{message}"):
        ml.Loader(toy.sample(), 32, 1, objective=ml.Custom(function, max_predictions=1)).batch_at(7)
