"""Runs the recipes of docs/how-to/migrating.md as they are printed, and checks what they make."""

import json
import re

import numpy as np
import pytest

import maskloom as ml
from tests.formats.support import whole
from tests.support import ROOT


@pytest.fixture(scope="module")
def recipes(tmp_path_factory):
    """The folder that they ran in, and each one's variables."""
    folder, results = tmp_path_factory.mktemp("recipes"), []
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for code in re.findall(
            r"```python\n(.*?)```", (ROOT / "docs/how-to/migrating.md").read_text("utf-8"), re.DOTALL
        ):
            exec(code, variables := {})
            results.append(variables)
    return dict(zip(("samples", "google", "feeder", "cramming", "weighted"), results, strict=True), folder=folder)


def test_googles_recipe_writes_ten_epochs_of_pairs_and_drops_nothing(recipes):
    loader, corpus = recipes["google"]["loader"], recipes["google"]["corpus"]
    batch = whole(ml.open(recipes["folder"] / "bert-records"))
    assert (len(corpus), len(corpus.sentences(0)), loader.account.dropped) == (20, 40, 0)
    assert batch["masked_lm_ids"].shape == (10 * loader.num_rows, 20)
    assert batch["next_sentence_labels"].mean() == pytest.approx(0.5, abs=0.05)
    assert batch["masked_lm_weights"].sum() / (batch["input_mask"].sum(axis=1) - 3).sum() == pytest.approx(
        0.15, abs=0.01
    )


def test_the_feeder_outlasts_its_records_and_indexes_micro_batches(recipes):
    feed, loader = recipes["feeder"]["feed"], recipes["feeder"]["loader"]
    assert loader.position == 201 * 32 > 2 * loader.num_rows
    assert [array.dtype.name for array in feed] == ["int32", "int32", "float16", *["int32"] * 3, "float16", "int32"]
    positions, labels = feed[3].reshape(8, -1), feed[4].reshape(8, -1)
    seen = np.take_along_axis(feed[0].reshape(8, -1), positions, axis=1)[labels >= 0]
    assert (seen == 103).mean() == pytest.approx(0.8, abs=0.07)


def test_the_cramming_recipe_serves_each_articles_chunks_with_coin_flip_masks(recipes):
    variables = recipes["cramming"]
    assert type(variables["batch"]["input"]).__module__.startswith("jax")
    batch, corpus = {name: np.asarray(values) for name, values in variables["batch"].items()}, variables["corpus"]
    for (article, number), tokens in zip(batch["meta"], batch["target"], strict=True):
        assert tokens.tolist() == corpus[article - 70_000][128 * number :][:128].tolist()
    assert len(set(batch["mask"].sum(axis=1))) > 3
    assert variables["done"].counts["dropped_tokens"] == sum(len(tokens) % 128 for tokens in corpus) > 0


def test_the_weighted_recipe_writes_epochs_without_titles_and_always_masks(recipes):
    folder, epochs = recipes["folder"] / "weighted-epochs", []
    for number in range(3):
        rows = list(map(json.loads, (folder / f"epoch_{number}.json").read_text().splitlines()))
        metrics = json.loads((folder / f"epoch_{number}_metrics.json").read_text())
        assert metrics == {"num_training_examples": len(rows), "max_seq_len": 128}
        assert {row["tokens_masked"][place] for row in rows for place in row["masked_lm_positions"]} == {"[MASK]"}
        assert all(22 <= len(row["tokens_original"]) <= 128 and "heading" not in row["tokens_original"] for row in rows)
        epochs.append(str(sorted(row["tokens_masked"] for row in rows)))
    assert len(set(epochs)) == 3
