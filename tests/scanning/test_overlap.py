import json
import random
from functools import cache

import pytest

import maskloom as ml
from maskloom.tokenizer.training import train_tokenizer
from tests import toy
from tests.scanning.support import corpus_of, no_syncing, runs, scanned, spelled, words  # noqa: F401
from tests.support import BERT, GPT2, MODERNBERT, PROSE, XLMR

CLEAN = [" ".join(page.split()[:150]) for page in PROSE[:12]]
LONG = (
    "Photosynthesis was never on the menu. Otters, said the baker, prefer their marmalade cold and their rivers slow."
)
SHORT = "Quietly the old man put his hat on it."


@cache
def small_tokenizer(kind):
    return train_tokenizer([*PROSE[:30], *[f'{SHORT} "{SHORT}" {LONG}\n{SHORT}'] * 50], kind, 3000)


@pytest.mark.parametrize("item", [LONG, SHORT], ids=["long", "short"])
@pytest.mark.parametrize(
    "name",
    ["wordpiece", "bpe", *(pytest.param(name, marks=pytest.mark.interop) for name in (BERT, GPT2, MODERNBERT, XLMR))],
)
def test_an_item_is_found_wherever_it_lies_and_clean_documents_score_zero(name, item, tmp_path):
    tokenizer = ml.Tokenizer(name) if "/" in name else small_tokenizer(name)
    assert 8 <= len(tokenizer.encode(SHORT)) < 13 < len(tokenizer.encode(LONG))
    forms = ["{}", "{} And so on.", "It began. {} And so on.", "A title\n{}\n\nMore", 'He wrote "{}" and left']
    forms += ['{{"q": "{}", "a": 1}}', 'See "{}".', "[{}]"]
    texts = [*(form.format(item) for form in forms), item[:20], *CLEAN]
    corpus = ml.build(texts, tmp_path / "c", tokenizer=tokenizer, workers=1)
    corpus = ml.scan(corpus, against={"quiz": [f"{item}\n", "The end."]})
    shares = corpus.column("scan.overlap.quiz")
    uncovered = ((1 - shares) * corpus.column("tokens")).round()
    assert shares[0] == 1 and not shares[len(forms) :].any()
    around = [len(tokenizer.encode(form.format("a"))) - 1 for form in forms]
    assert uncovered[: len(forms)] == pytest.approx(around, abs=1)  # a quote may make one token with the full stop
    notes = corpus.manifest["scanned"]["scan.overlap.quiz"]
    assert (notes["items"], notes["too_short"], notes["most_found"][0]["documents"]) == (2, 1, len(forms))


def test_shares_are_those_of_a_slow_twin():
    rng = random.Random(0)
    items = [words(length, length) for length in (*range(5, 16), 40, 90)] + [[*words(9, 1), toy.UNK, *words(20, 2)]]
    documents = []
    for seed in range(300):
        pieces = [item[rng.choice([0, 0, 1]) : rng.choice([None, None, -1, 14])] for item in rng.choices(items, k=2)]
        documents.append(pieces[0] + words(rng.randrange(3), 1000 + seed) + pieces[1])
    documents += [items[-2][:10], items[-2][10:20]]  # a run does not go on into the next document
    known = {run for item in items if len(item) >= 8 for run in runs(item, min(13, len(item)))}

    def share(ids):
        starts = [(start, size) for size in range(8, 14) for start, run in enumerate(runs(ids, size)) if run in known]
        return len({start + place for start, size in starts for place in range(size)}) / len(ids)

    corpus = scanned(documents, shards=2, against={"test": [spelled(item).replace("[UNK]", "zzz") for item in items]})
    assert corpus.column("scan.overlap.test").tolist() == list(map(share, documents))


DOCUMENTS = [words(30, seed) for seed in range(6)]


def found_in(against, **options):
    corpus = scanned(DOCUMENTS, against={"test": against}, **options)
    return corpus.column("scan.overlap.test").nonzero()[0].tolist()


def write_records(path, *records):
    path.parent.mkdir(exist_ok=True)
    path.write_text("".join(json.dumps(record) + "\n" for record in records))
    return path


def test_every_split_of_a_folder_is_read(tmp_path):
    for number, split in enumerate(["train", "validation", "test"]):
        write_records(tmp_path / f"{split}.jsonl", {"text": spelled(DOCUMENTS[number])})
    assert found_in(tmp_path) == [0, 1, 2]


def test_records_without_text_are_refused_until_their_fields_are_named(tmp_path):
    path = write_records(tmp_path / "a.jsonl", {"premise": spelled(DOCUMENTS[1]), "claim": spelled(DOCUMENTS[3][:9])})
    with pytest.raises(ml.InputError, match="--text-field"):
        found_in(path)
    assert found_in(path, text_field="premise") == [1]
    assert found_in(path, text_field=["premise", "claim"]) == [1, 3]


def test_plain_text_is_looked_for_by_its_lines_and_across_them(tmp_path):
    lines = [DOCUMENTS[0][:9], DOCUMENTS[2][:7], DOCUMENTS[2][7:14], DOCUMENTS[4][:7]]
    (tmp_path / "a.txt").write_text("\n".join(map(spelled, lines)))
    assert found_in(tmp_path / "a.txt") == [0, 2]
    assert found_in(tmp_path / "a.txt", document_per="line") == [0]


def test_ids_and_corpora_can_be_the_test_data(tmp_path):
    path = write_records(tmp_path / "a.jsonl", {"input_ids": [toy.CLS, *DOCUMENTS[5][:8], toy.SEP, toy.PAD]})
    assert found_in(path, tokens_field="input_ids") == [5]
    assert found_in(corpus_of(DOCUMENTS[1:3])) == found_in(corpus_of(DOCUMENTS[1:3]).path) == [1, 2]
    assert found_in([corpus_of(DOCUMENTS[1:3]).path, path], tokens_field="input_ids") == [1, 2, 5]
    with pytest.raises(ml.OptionError, match="Give the text itself"):
        found_in(toy.corpus([[DOCUMENTS[0]]], with_tokenizer=small_tokenizer("wordpiece")))


def test_bad_records_stop_a_scan_or_are_counted(tmp_path):
    (tmp_path / "a.jsonl").write_text(json.dumps({"text": spelled(DOCUMENTS[0])}) + '\n{"text": \n')
    with pytest.raises(ml.InputError, match=r"a\.jsonl:2"):
        found_in(tmp_path / "a.jsonl")
    corpus = scanned(DOCUMENTS, against=tmp_path / "a.jsonl", on_error="skip")
    assert corpus.manifest["scanned"]["scan.overlap.test"]["skipped"] == 1


def test_test_data_that_could_match_nothing_is_refused():
    with pytest.raises(ml.InputError, match="none of its 2 items has 8 tokens"):
        found_in(["w5 w6", "w7"])


def test_items_that_unknown_tokens_hide_are_counted():
    hidden = f"{spelled(DOCUMENTS[1][:7])} zzz {spelled(DOCUMENTS[1][7:14])}"
    corpus = scanned(DOCUMENTS, against=[hidden, spelled(DOCUMENTS[2])])
    assert corpus.manifest["scanned"]["scan.overlap.test"]["unknown"] == 1
    with pytest.raises(ml.InputError, match="knows too little"):
        found_in([hidden])


def test_unnamed_test_data_does_not_replace_other_data():
    first, second = [spelled(DOCUMENTS[1])], [spelled(DOCUMENTS[2])]
    corpus = ml.scan(scanned(DOCUMENTS, against=first), against=first)
    with pytest.raises(ml.OptionError, match="a name of its own"):
        ml.scan(corpus, against=second)
    assert ml.scan(corpus, against={"test": second}).column("scan.overlap.test").nonzero()[0].tolist() == [2]
