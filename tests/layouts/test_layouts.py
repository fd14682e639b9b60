import numpy as np
import pytest

import maskloom as ml
from tests import toy
from tests.toy import CLS, MASK, SEP

EVERYTHING = ml.MLM(rate=1, mask_share=1, random_share=0, max_predictions=4)


def tiny(layout, documents=([[5], [6]], [[7], [8, 9]]), batch_size=3, seq_len=7, **options):
    """Two unswapped pairs and a filler row."""
    options = {"rows": ml.Pairs(task="sop"), "objective": EVERYTHING, "shuffle": False, "last": "pad", **options}
    loader = ml.Loader(toy.corpus(list(documents)), seq_len, batch_size, layout=layout, **options)
    epochs = (epoch * loader.num_rows for epoch in range(100))
    return loader.batch_at(
        next(start for start in epochs if not (toy.rows(loader, start=start).pair_labels == 1).any())
    )


def described(batch):
    return [(name, str(array.dtype), array.tolist()) for name, array in batch.items()]


INPUTS = [[CLS, MASK, SEP, MASK, SEP, 0, 0], [CLS, MASK, SEP, MASK, MASK, SEP, 0], [0] * 7]
REAL = [[1] * 5 + [0] * 2, [1] * 6 + [0], [0] * 7]
TYPES = [[0, 0, 0, 1, 1, 0, 0], [0, 0, 0, 1, 1, 1, 0], [0] * 7]
X = -100
LABELS = [[X, 5, X, 6, X, X, X], [X, 7, X, 8, 9, X, X], [X] * 7]


def test_hf():
    assert described(tiny("hf")) == [
        ("input_ids", "int64", INPUTS),
        ("attention_mask", "int64", REAL),
        ("labels", "int64", LABELS),
        ("token_type_ids", "int64", TYPES),
        ("next_sentence_label", "int64", [0, 0, X]),
    ]
    assert list(tiny("hf", rows=ml.Sentences())) == ["input_ids", "attention_mask", "labels"]


def test_bert():
    assert described(tiny("bert")) == [
        ("input_ids", "int64", INPUTS),
        ("input_mask", "int64", REAL),
        ("segment_ids", "int64", TYPES),
        ("masked_lm_positions", "int64", [[1, 3, 0, 0], [1, 3, 4, 0], [0] * 4]),
        ("masked_lm_ids", "int64", [[5, 6, 0, 0], [7, 8, 9, 0], [0] * 4]),
        ("masked_lm_weights", "float32", [[1, 1, 0, 0], [1, 1, 1, 0], [0] * 4]),
        ("next_sentence_labels", "int64", [[0]] * 3),
    ]


def test_static():
    assert described(tiny("static")) == [
        ("input_ids", "int64", INPUTS),
        ("segment_ids", "int64", TYPES),
        ("input_mask", "float32", [[[[0 if real else -1000 for real in row]]] for row in REAL]),
        ("masked_lm_positions", "int32", [1, 3, 0, 0, 8, 10, 11, 7, 14, 14, 14, 14]),
        ("masked_lm_labels", "int64", [5, 6, -1, -1, 7, 8, 9, -1, -1, -1, -1, -1]),
        ("next_sentence_labels", "int64", [0, 0, -1]),
        ("masked_lm_scale", "float32", [[2], [3], [1]]),
        ("position_ids", "int32", [list(range(7))] * 3),
    ]


def test_static_for_an_ipu():
    batch = tiny(ml.layouts.Static(micro_batch_size=1, int_dtype="int32", float_dtype="float16"))
    assert {str(array.dtype) for array in batch.values()} == {"int32", "float16"}
    assert batch["masked_lm_positions"].tolist() == [1, 3, 0, 0, 1, 3, 4, 0, 0, 0, 0, 0]


def test_a_target_at_place_0_keeps_its_slot():
    batch = tiny("static", rows=ml.Chunks(frame=False), batch_size=1)
    assert (batch["masked_lm_positions"].tolist(), batch["masked_lm_labels"].tolist()) == ([0, 1, 0, 0], [5, 6, -1, -1])


def test_triple():
    assert described(tiny("triple")) == [
        ("input", "int32", INPUTS),
        ("target", "int32", [[CLS, 5, SEP, 6, SEP, 0, 0], [CLS, 7, SEP, 8, 9, SEP, 0], [0] * 7]),
        ("mask", "bool", (np.array(LABELS) != X).tolist()),
        ("meta", "int64", [[0, 0], [1, 0], [-1, -1]]),
    ]


def test_triple_carries_the_users_integer_ids(tmp_path):
    records = [{"id": 2**32 + 5, "text": "w5 w6 w7"}, {"id": "name", "text": "w8"}, {"id": "77", "text": "w9"}]
    corpus = ml.build(records, tmp_path / "c", tokenizer=toy.tokenizer(), id_field="id")
    batch = ml.Loader(corpus, 2, 4, rows=ml.Chunks(frame=False), layout="triple", shuffle=False).batch_at(0)
    assert batch["meta"].tolist() == [[2**32 + 5, 0], [2**32 + 5, 1], [1, 0], [77, 0]]


def test_packed_pairs_as_segments():
    options = {"rows": ml.Pairs(task="sop", pack=True, max_per_row=3), "objective": ml.MLM(rate=1)}
    batch = tiny("segments", batch_size=1, seq_len=12, **options)
    assert described(batch)[2:] == [
        ("segment_ids", "int32", [[1] * 6 + [2] * 5 + [0]]),
        ("position_ids", "int32", [[*range(6), *range(5), 0]]),
        ("token_type_ids", "int32", [[0, 0, 0, 1, 1, 1, 0, 0, 0, 1, 1, 0]]),
        ("cls_positions", "int32", [[0, 6, 0]]),
        ("next_sentence_label", "int32", [[0, 0, X]]),
    ]


def test_varlen_makes_each_run_of_padding_a_segment():
    documents = [[[5, 6, 7]], [[8, 9]], [[10] * 6]]
    batch = tiny(
        "varlen", documents, seq_len=6, rows=ml.Chunks(frame=False, pack=True, ends="sequence"), objective=ml.Causal()
    )
    assert batch["input_ids"].tolist() == [[10] * 6 + [5, 6, 7, 8, 9, 0] + [0] * 6]
    assert batch["position_ids"].tolist() == [[*range(6), 0, 1, 2, 0, 1, 0] + [0] * 6]
    assert batch["cu_seq_lens_q"].tolist() == batch["cu_seq_lens_k"].tolist() == [0, 6, 9, 11, 12, 18]
    assert (batch["cu_seq_lens_q"].dtype, batch["max_length_q"], batch["max_length_k"]) == (np.int32, 6, 6)


def test_varlen_scores_no_causal_label_across_rows():
    batch = tiny("varlen", batch_size=2, seq_len=3, rows=ml.Chunks(frame=False, ends="sequence"), objective=ml.Causal())
    assert batch["labels"].tolist() == [[X, 6, X, X, 8, 9]]


@pytest.mark.parametrize("layout", ["hf", "segments", "varlen", "bert", "static", "triple"])
@pytest.mark.parametrize("last", ["pad", "short"])
def test_batches_made_together_equal_those_made_alone(layout, last):
    loader = ml.Loader(toy.sample(20), 32, 7, rows=ml.Pairs(), layout=layout, last=last)
    assert loader.num_rows % 7
    for step, batch in enumerate(loader):
        alone = loader.batch_at(7 * step)
        assert list(batch) == list(alone)
        assert all(np.array_equal(batch[name], alone[name]) for name in batch)
        assert all(value.flags.c_contiguous and value.flags.writeable for value in batch.values() if np.ndim(value))


@pytest.mark.parametrize(
    ("layout", "options", "message"),
    [
        ("hf", {"rows": ml.Sentences(pack=True)}, r"HuggingFace\(model.config\)"),
        ("bert", {"rows": ml.Sentences(pack=True)}, "can't keep packed"),
        ("static", {"objective": ml.Causal()}, "For Causal"),
        (ml.layouts.Static(micro_batch_size=2), {}, "must divide batch_size=3"),
    ],
)
def test_a_layout_refuses_rows_that_it_would_misrepresent(layout, options, message):
    with pytest.raises(ml.Error, match=message):
        tiny(layout, **options)
