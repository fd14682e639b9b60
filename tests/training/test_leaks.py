"""Held-out text that is trained on in another form, and `clean=True`."""

import json

import pytest

import maskloom as ml
from maskloom.training import leaks
from tests import toy
from tests.training.small_run import train
from tests.training.test_train import command

QUICK = {"steps": 2, "grad_accum_steps": 1}
BOOK = [[sentence for part in toy.documents(3, seed) for sentence in part] for seed in range(60)]


def second_edition(documents, length):
    """The same text, cut elsewhere."""
    tokens = [id for document in documents for sentence in document for id in sentence]
    return [[tokens[start : start + length]] for start in range(0, len(tokens), length)]


def test_held_out_documents_that_another_edition_trains_on_are_counted_and_not_scored(tmp_path, monkeypatch):
    corpus = toy.corpus([*BOOK, *second_edition(BOOK[:30], 10**6)])
    held = corpus.split(tokens=1500)[1]
    own = [number for number in range(len(held)) if held[number].tolist() in map(flat, BOOK[30:])]
    assert 0 < len(own) < len(held)
    result = train(tmp_path / "run", data=corpus, held_out_tokens=1500, eval_data={"own": held.select(own)}, **QUICK)
    assert result.leaked_documents == len(held) - len(own)
    assert result.loss_after == pytest.approx(result.part_losses["own"][1], abs=0.1)
    assert f"{result.leaked_documents} of {len(held) + len(own)} held-out" in (tmp_path / "run/README.md").read_text()

    monkeypatch.setattr(leaks, "_shares_in", None)  # a resumed run does not check again
    options = {**QUICK, "steps": 4, "held_out_tokens": 1500, "eval_data": {"own": held.select(own)}}
    assert train(tmp_path / "run", data=corpus, **options).leaked_documents == result.leaked_documents


def flat(document):
    return [id for sentence in document for id in sentence]


def test_with_none_left_there_is_no_held_out_loss(tmp_path):
    mix = ml.Mix({"book": (toy.corpus(BOOK), 1), "again": (toy.corpus(second_edition(BOOK, 10**6)), 1)})
    result = train(tmp_path, data=mix, **QUICK)
    assert result.leaked_documents > 0 and result.loss_before is None and result.loss_after is None


def test_a_named_set_that_is_all_trained_on_is_refused(tmp_path):
    again = toy.corpus(second_edition(BOOK, 90))
    with pytest.raises(ml.OptionError, match="every document of eval_data 'again'"):
        train(tmp_path, data=toy.corpus(BOOK), held_out_tokens=0, eval_data={"again": again}, **QUICK)


def test_past_the_limit_only_the_runs_own_rows_are_checked_and_it_says_so(tmp_path, monkeypatch, caplog):
    monkeypatch.setattr(leaks, "MOST_CHECKED", 3000)
    result = train(tmp_path, data=toy.corpus([*BOOK, *second_edition(BOOK, 10**6)]), **QUICK)
    assert f"checked only against the first {result.tokens} tokens" in caplog.text and result.loss_after is not None


def test_clean_leaves_out_copies_and_loops_and_its_recipe_repeats_the_run(tmp_path):
    corpus = toy.corpus([*BOOK, *BOOK[:20], [list(range(5, 25)) * 10]])
    options = {"steps": None, "epochs": 1, "batch_size": 64, "held_out_tokens": 0, "grad_accum_steps": 1}
    assert train(tmp_path / "run", data=corpus, clean=True, **options).tokens == sum(len(flat(each)) for each in BOOK)
    command("train", "--config", tmp_path / "run/recipe/recipe.yaml", "-o", tmp_path / "again")
    first, again = ((tmp_path / name / "metrics.jsonl").read_text().splitlines() for name in ("run", "again"))
    assert json.loads(first[-1]) == json.loads(again[-1])
