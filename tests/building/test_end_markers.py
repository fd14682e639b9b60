import pytest

import maskloom as ml
from tests.building.support import build, tokenizer
from tests.inputs.reading import saved
from tests.support import GPT2

pytestmark = pytest.mark.filterwarnings("ignore::maskloom.DataWarning")
STORIES = ["The cat sat.", "It ran off.", "The end came.", "All was well."]


@pytest.mark.parametrize(
    "texts",
    [
        ["\n[SEP]\n".join(STORIES)],
        ["[SEP]".join(STORIES)],
        [" [SEP] ".join(STORIES).replace("The", "the").replace("It", "it").replace("All", "all")],
        [f"{story} [SEP]" for story in STORIES],
        [f"[CLS] {story}" for story in STORIES],
    ],
)
def test_markers_between_texts_are_refused_with_an_option_for_each_meaning(tmp_path, texts):
    with pytest.raises(ml.InputError, match=r"between texts [34] times.*--special-tokens keep.*--special-tokens text"):
        build(texts, tmp_path / "a")
    markers = {tokenizer().sep_id, tokenizer().cls_id}
    assert markers.isdisjoint(build(texts, tmp_path / "a", special_tokens="text")[0].tolist())
    assert markers.intersection(build(texts, tmp_path / "b", special_tokens="keep")[0].tolist())


@pytest.mark.parametrize("marker", ["<|endoftext|>", "</s>"])
@pytest.mark.parametrize("options", [{}, {"document_per": "line"}, {"special_tokens": "keep"}])
def test_another_tokenizers_markers_are_refused_too(tmp_path, marker, options):
    path = saved(tmp_path, "a.txt", "".join(f"{story}\n{marker}\n" for story in STORIES))
    with pytest.raises(ml.InputError, match=r"no such token.*JSON Lines.*--special-tokens text"):
        build(path, tmp_path / "a", **options)
    assert len(build(path, tmp_path / "a", special_tokens="text")) == 1


@pytest.mark.parametrize(
    "text",
    [
        "BERT puts [SEP] between two sentences.",
        "[SEP] is a token. [CLS] is another.",
        'end = "<|endoftext|>"\nstop = "[SEP]"\n',
        "It costs <s>ten</s>\nIt weighs <s>two</s>\n",
        "Paris is the capital of [MASK]",
        "A pair ends in [SEP], and [SEP] is special:\n\nA [SEP] B [SEP]\n",
    ],
)
def test_text_that_mentions_a_token_builds_and_stays_text(tmp_path, text):
    corpus = build([text] * 20, tmp_path / "a")
    assert corpus[0].tolist() == tokenizer().encode(text).tolist()


def test_one_page_of_markers_does_not_stop_a_large_input(tmp_path):
    assert len(build([*STORIES * 100, "\n[SEP]\n".join(STORIES)], tmp_path / "a")) == 401


def test_white_space_after_a_closing_marker_does_not_give_a_document_two_ends(tmp_path):
    gpt2 = ml.Tokenizer(GPT2)
    texts = [f"{story}<|endoftext|>\n" for story in STORIES]
    corpus = build(texts, tmp_path / "a", tokenizer=gpt2, special_tokens="keep")
    labels = ml.Loader(corpus, 16, len(texts), objective=ml.Causal()).batch_at(0)["labels"]
    assert (labels == gpt2.eos_id).sum(axis=1).tolist() == [1] * len(texts)
