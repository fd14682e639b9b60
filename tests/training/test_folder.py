"""A run's folder: what it may hold, what it guards, and which model it keeps."""

import json
import os
import shutil
import signal
from pathlib import Path

import pytest
import torch
import transformers

import maskloom as ml
from maskloom.training import passes
from tests import toy
from tests.servers import FolderServer
from tests.support import move_cache
from tests.training.small_run import Interrupting, config, outcome, train
from tests.training.test_train import command

TEXTS = [toy.tokenizer().decode([id for sentence in document for id in sentence]) for document in toy.documents(80)]


@pytest.fixture(autouse=True)
def own_cache(tmp_path, monkeypatch):
    for kind in ("corpora", "places"):
        (tmp_path / "cache" / kind).mkdir(parents=True)
        move_cache(monkeypatch, kind, tmp_path / "cache" / kind)
    monkeypatch.chdir(tmp_path)


def empty_cache():
    for folder in Path("cache").iterdir():
        shutil.rmtree(folder)
        folder.mkdir()


def notes(texts=TEXTS, folder="notes"):
    Path(folder).mkdir(exist_ok=True)
    for number, text in enumerate(texts):
        Path(folder, f"patient-{number}.txt").write_text(text)
    return folder


def on_text(folder, text="notes", **options):
    return train(Path(folder), data=text, **{"tokenizer": toy.tokenizer(), "workers": 1, **options})


def files_with(folder, *words):
    files = (path for path in Path(folder).rglob("*") if path.is_file())
    return [str(path) for path in files if any(word.encode() in path.read_bytes() for word in words)]


def shown(*data):
    arguments = "--config", "run/recipe/recipe.yaml", *data, "--position", 8, "--json"
    return json.loads(command("show", *arguments))


@pytest.mark.parametrize("data", ["notes", {"path": "notes", "mix_by": "file"}])
def test_the_folder_names_no_text_and_no_file_and_its_rows_can_still_be_shown(data, tmp_path):
    notes([*TEXTS[:3], "\n\n".join(f"{first} {second}" for first in TEXTS for second in TEXTS[:9])])
    Path("words.json").write_text(json.dumps(dict.fromkeys(["secretword", *toy.VOCABULARY[5:]], 1)))
    on_text("run", data, steps=3, objective=ml.MLM(word_weights=str(tmp_path / "words.json")))
    assert files_with("run", str(tmp_path), "patient", "notes", "secretword", TEXTS[0][:30]) == []
    assert not [
        path for path in Path("run").rglob("*") if path.suffix in (".bin", ".pkl", ".pt") or path.stem == "tokens"
    ]
    rows = shown()
    assert "patient-" in rows[0]["sources"][0]["file"]
    empty_cache()
    with pytest.raises(ml.OptionError, match="as an argument"):
        shown()
    assert shown("notes") == rows
    with pytest.raises(ml.OptionError, match=r"not the recipe's data|does not know"):
        empty_cache(), shown(notes(TEXTS[:9], "others"))


def test_parts_that_are_named_by_their_paths_are_renamed_and_joined_corpora_can_be_shown(tmp_path):
    paths = [str(shutil.copytree(toy.sample(seed=seed).path, tmp_path / f"private{seed}")) for seed in range(2)]
    assert len(train(Path("mix"), data=ml.Mix({path: (ml.open(path), 1) for path in paths}), steps=1).part_losses) == 2
    assert files_with("mix", "private") == []
    train(Path("run"), data=paths, steps=1)
    rows = shown()
    for path in paths:
        os.rename(path, f"{path}-moved")
    with pytest.raises(ml.OptionError, match="as an argument"):
        shown()
    assert shown(*(f"{path}-moved" for path in paths)) == rows


def test_a_run_goes_on_after_the_cache_is_lost_and_refuses_other_text():
    on_text("unbroken", notes())
    with Interrupting(5), pytest.raises(SystemExit):
        on_text("run")
    empty_cache()
    Path("notes/patient-3.txt").write_text("w5 w6")
    with pytest.raises(ml.StateError, match=r"another run: .*other data"):
        on_text("run")
    on_text("run", notes())
    assert outcome(Path("run")) == outcome(Path("unbroken"))


def test_text_that_comes_once_is_built_beside_the_run():
    first = on_text("run", iter(TEXTS), steps=2)
    assert len(ml.open("run.text.corpus")) == len(TEXTS) and not Path("run/corpus").exists()
    assert train(Path("run"), data="run.text.corpus", steps=2).loss_after == first.loss_after


def test_a_run_takes_a_builds_options():
    Path("a.jsonl").write_text("\n".join(json.dumps({"body": f"w9\n\n{text}"}) for text in TEXTS * 2))
    transformers.BertForMaskedLM(config()).save_pretrained("model")
    options = "--text-field body --dedupe --skip-title --split none --workers 1 --held-out-tokens 0 -q"
    said = command("train", "model", "a.jsonl", "-o", "run", "--tokenizer", toy.sample().path, *options.split())
    assert f"{sum(len(toy.tokenizer().encode(text)) for text in TEXTS):,} tokens" in said
    assert "kept the last model" in said and "is not known" in said


def test_the_command_trains_on_a_corpus_at_a_url_and_scores_another():
    for seed, name in enumerate(("private", "general")):
        shutil.copytree(toy.sample(seed=seed).path, f"served/{name}")
    config().save_pretrained("shape")
    with FolderServer(Path("served")) as server:
        data = f"{server.url}/private", "--eval-data", f"other={server.url}/general"
        options = "--from-scratch --steps 1 --batch-size 4 --held-out-tokens 400 -q"
        said = command("train", "shape", *data, "-o", "run", *options.split())
        assert said.startswith("1 step, ") and "other: " in said and len(shown()) == 4
    assert files_with("run", server.url, "private") == []


def test_a_checkpoint_is_a_model_and_one_that_is_damaged_is_never_loaded():
    options = {"steps": 6, "save_every": 2, "schedule": "linear"}
    train(Path("run"), **options)
    expected = outcome(Path("run"))
    assert train(Path("next"), "run/checkpoints/step-00000002", steps=1).steps == 1
    shutil.rmtree("run/checkpoints/step-00000006")
    for name in ("model.safetensors", "optimizer.safetensors", "run.json"):
        file = Path("run/checkpoints/step-00000004", name)
        content = file.read_bytes()
        file.write_bytes(content[:-9] + bytes([content[-9] ^ 1]) + content[-8:])
        with pytest.raises(ml.DataError, match=f"step-00000004: .*{name} does not match.*Delete it"):
            train(Path("run"), **options)
        if name == "model.safetensors":
            with pytest.raises(ml.DataError, match=r"does not match.*another checkpoint"):
                train(Path("other"), file.parent)
        file.write_bytes(content)
    shutil.rmtree("run/checkpoints/step-00000004")
    train(Path("run"), **options)
    assert outcome(Path("run")) == expected


def test_a_full_disk_is_an_error_and_the_rerun_goes_on():
    import resource

    train(Path("unbroken"), steps=4)
    with Interrupting(2), pytest.raises(SystemExit):
        train(Path("run"), steps=4)
    limits, handler = resource.getrlimit(resource.RLIMIT_FSIZE), signal.signal(signal.SIGXFSZ, signal.SIG_IGN)
    resource.setrlimit(resource.RLIMIT_FSIZE, (os.path.getsize("unbroken/model.safetensors") + 9999, limits[1]))
    try:
        with pytest.raises(ml.DataError, match="can't be written"):
            train(Path("run"), steps=4)
    finally:
        resource.setrlimit(resource.RLIMIT_FSIZE, limits)
        signal.signal(signal.SIGXFSZ, handler)
    train(Path("run"), steps=4)
    assert outcome(Path("run")) == outcome(Path("unbroken"))


def test_a_finished_run_is_guarded_and_restored_with_or_without_its_checkpoints():
    first, expected = train(Path("run"), steps=3), outcome(Path("run"))
    Path("run/README.md").write_text("mine")
    for has_checkpoints in (True, False):
        os.remove("run/model.safetensors")
        train(Path("run"), steps=3)
        assert outcome(Path("run")) == expected
        assert (Path("run/README.md").read_text() == "mine") == has_checkpoints
        shutil.rmtree("run/checkpoints")
    os.remove("run/recipe/recipe.yaml")
    assert all(map(torch.equal, train(Path("run"), steps=3).model.parameters(), first.model.parameters()))
    assert Path("run/recipe/recipe.yaml").exists()
    with pytest.raises(ml.StateError, match="has finished without eval_data 'late'"):
        train(Path("run"), steps=3, eval_data={"late": toy.sample(seed=1)})
    with pytest.raises(ml.StateError, match="holds another run"):
        train(Path("run"), data=toy.sample(seed=1), steps=3)
    with pytest.raises(ml.StateError, match="give this folder as the model"):
        train(Path("run"), steps=4)
    assert train(Path("further"), "run", steps=1).loss_before == pytest.approx(first.loss_after)
    assert outcome(Path("run")) == expected


def overfit(folder, **options):
    """Twelve documents, trained on until they are known by heart."""
    data = toy.corpus(toy.documents(14, sentences=3))
    return train(
        Path(folder), data=data, steps=60, held_out_tokens=40, learning_rate=0.03, grad_accum_steps=1, **options
    )


def held_out_losses(folder):
    return {line["step"]: line["held_out_loss"] for line in outcome(Path(folder))[1] if "held_out_loss" in line}


def test_the_best_model_is_kept_also_by_a_run_that_was_stopped_and_the_last_can_be_had():
    best, losses = overfit("run"), held_out_losses("run")
    assert list(losses) == list(range(0, 61, 6))
    del losses[0]
    assert best.kept_step == min(losses, key=losses.get) < 60 and best.loss_after == losses[best.kept_step]
    assert overfit("next", model="run").loss_before == pytest.approx(best.loss_after)
    with Interrupting(best.kept_step + 1), pytest.raises(SystemExit):
        overfit("stopped")
    overfit("stopped")
    assert outcome(Path("stopped")) == outcome(Path("run"))
    last = overfit("run", keep_model="last")
    assert (last.kept_step, last.loss_after) == (60, losses[60])
    assert outcome(Path("run"))[0] != outcome(Path("stopped"))[0]
    overfit("run")
    assert outcome(Path("run")) == outcome(Path("stopped"))


def test_without_checkpoints_the_kept_model_is_not_trained_again_for_a_missing_file():
    best, expected = overfit("run"), outcome(Path("run"))
    shutil.rmtree("run/checkpoints")
    files = {Path("run", name): Path("run", name).read_bytes() for name in ("README.md", "report.html", "config.json")}
    for file in files:
        file.unlink()
    assert overfit("run").kept_step == best.kept_step < 60 and not Path("run/checkpoints").exists()
    assert outcome(Path("run")) == expected and {file: file.read_bytes() for file in files} == files
    with pytest.raises(ml.StateError, match="only the other --keep-model"):
        overfit("run", keep_model="last")


def test_positions_that_were_trained_on_are_skipped_only_by_going_back():
    options = {"steps": 4, "save_every": 1}
    train(Path("run"), **options)
    with pytest.raises(ml.StateError, match="Delete the checkpoints from after them"):
        train(Path("run"), skip=["0:8"], **options)
    shutil.rmtree("run/checkpoints")
    for skip in (["0:8"], ["0:8"], ["0:4", "4:8"], []):
        assert train(Path("run"), skip=skip, **options).steps == 3


def test_named_sets_are_scored_without_what_the_run_trains_on():
    other = toy.sample(40, seed=5)
    mixed = toy.corpus(toy.documents(40, seed=5) + toy.documents(200)[:50])
    result = train(Path("run"), steps=2, held_out_tokens=0, eval_data={"other": other, "mixed": mixed})
    assert result.loss_after is None and result.part_losses["other"][1] < result.part_losses["other"][0]
    assert result.part_losses["mixed"] == pytest.approx(result.part_losses["other"], abs=0.02)
    with pytest.raises(ml.OptionError, match="trains on every document"):
        train(Path("leaky"), held_out_tokens=0, eval_data=toy.sample())


def test_text_to_evaluate_on_is_never_a_folder_of_splits():
    Path("splits").mkdir()
    for name in ("train", "test"):
        Path(f"splits/{name}.jsonl").write_text(json.dumps({"text": f"w7 w8 w{len(name) + 9}"}))
    with pytest.raises(ml.Error, match=r"test.*train|train.*test"):
        train(Path("run"), steps=1, eval_data={"general": "splits"})
    assert "general" in train(Path("run"), steps=1, eval_data={"general": "splits/test.jsonl"}).part_losses


def test_records_are_scored_only_on_named_sets():
    ml.export(ml.Loader(toy.sample(), 32), "records", epochs=2)
    assert train(Path("run"), data="records", tokenizer=toy.tokenizer(), steps=2).loss_after is None
    assert len(shown()) == 4
    scored = train(Path("scored"), data=ml.open("records"), steps=2, eval_data={"other": toy.sample(20, seed=5)})
    assert (scored.loss_before, scored.loss_after) == scored.part_losses["other"]


def test_a_later_stage_may_bring_a_new_part():
    parts = {name: (toy.sample(seed=seed), 1) for seed, name in enumerate("abc")}
    stages = [ml.Stage(tokens=600, weights={"a": 1, "b": 1}), ml.Stage(tokens=300, weights={"c": 1})]
    first = train(Path("run"), data=ml.Mix({name: parts[name] for name in "ab"}), steps=None, stages=stages[:1])
    longer = train(Path("run"), data=ml.Mix(parts), steps=None, stages=stages)
    assert longer.tokens == pytest.approx(900, abs=40) and longer.kept_step > first.steps
    assert longer.part_losses["a"][0] == first.part_losses["a"][0] and "c" in longer.part_losses


def test_evaluations_score_a_small_share_of_a_long_run(monkeypatch):
    monkeypatch.setattr("maskloom.training.held_out.LEAST_TOKENS", 1)
    rows, loss = {True: 0, False: 0}, passes.unchecked_loss

    def counting(model, batch):
        rows[model.training] += int((batch["labels"].view(-1, 32) != -100).any(1).sum())
        return loss(model, batch)

    monkeypatch.setattr(passes, "unchecked_loss", counting)
    train(Path("run"), data=toy.sample(2000), steps=10, batch_size=100, grad_accum_steps=1, held_out_tokens=None)
    assert rows[True] == 1000 and 0 < rows[False] / 3 < 0.05 * rows[True]


def test_fsdp_is_refused_by_name(monkeypatch):
    monkeypatch.setenv("ACCELERATE_USE_FSDP", "true")
    with pytest.raises(ml.OptionError, match="FSDP"):
        train(Path("run"))
