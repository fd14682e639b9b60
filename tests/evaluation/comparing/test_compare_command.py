import json
import shlex
from html.parser import HTMLParser
from pathlib import Path

import pytest
import torch
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from tests.evaluation.comparing.small import PAIRS, TEXTS, changed, compare, examples, model, saved, trained
from tests.evaluation.comparing.test_labels import written
from tests.support import move_cache


def run(line):
    result = CliRunner().invoke(app, shlex.split(line), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result


@pytest.fixture(autouse=True)
def files(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    saved(trained(), "good"), saved(model(), "random")
    written(Path("held.jsonl"), [{"text": text} for text in TEXTS[:12]])
    written(Path("labels.jsonl"), examples(range(40)))
    written(Path("pairs.jsonl"), PAIRS[:8])
    Path("plain.txt").write_text("\n\n".join(TEXTS[12:20]), "utf-8")


def test_the_table_the_json_and_the_function_agree():
    line = "compare random good --text mine=held.jsonl --text plain.txt --labels labels.jsonl --frozen --pairs 'pair*'"
    result = run(line)
    scores = json.loads(run(f"{line} --json -q").stdout)["scores"]
    assert list(scores) == ["mine", "plain.txt", "labels", "pairs"]
    assert scores["mine"]["values"] == compare(["random", "good"], text="held.jsonl").scores["text"].values
    lines = [line for line in result.stdout.splitlines() if line.startswith("  good  ")]
    assert all(line.endswith(score["verdicts"][1]) for line, score in zip(lines, scores.values(), strict=True))
    assert "{:+.3f} to {:+.3f}".format(*scores["mine"]["intervals"][1]) in lines[0]
    assert "mine: 100%, 0:00:00 left" in result.stderr


def test_users_text_stays_text_on_the_page_and_in_the_terminal():
    evil = "<script>alert(1)</script><img src=x>\x1b[2J"
    models = {evil: model("bytes"), "other": changed(model("bytes"), torch.Tensor.neg_)}
    pairs = [{"sentence_good": f"{evil} {n}", "sentence_bad": f"{n} {evil}"} for n in range(2)]
    result = compare(models, text={evil: [{"text": f"{evil} {n}"} for n in range(2)]}, pairs=pairs)
    tags, parser = [], HTMLParser()
    parser.handle_starttag = lambda tag, attributes: tags.append(tag)
    parser.feed(result.to_html())
    assert (tags.count("svg"), tags.count("script"), tags.count("img")) == (2, 0, 0)
    assert result.to_html().count("&lt;script&gt;") > 8
    assert "\x1b" not in str(result) + result.to_html()


def test_the_page_replaces_only_a_page():
    with pytest.raises(ml.OptionError, match="not a page"):
        run("compare good --text held.jsonl --html held.jsonl")
    with pytest.raises(ml.DataError, match="can't be written"):
        run("compare good --text held.jsonl --html missing/page.html")
    for _ in range(2):
        run("compare good --text held.jsonl --html page.html")
    assert Path("page.html").read_text("utf-8").count("<h2>held.jsonl</h2>") == 1


def test_a_run_brings_its_base_and_train_prints_the_command(tmp_path, monkeypatch):
    move_cache(monkeypatch, "bases", tmp_path)
    printed = run("train random held.jsonl -o run --steps 1 --seq-len 32 --batch-size 2 --held-out-tokens 0 -q").stdout
    command = printed.splitlines()[-1].strip().removeprefix("maskloom ")
    assert command == "compare run --text mine=PATH --text general=PATH"

    def models(line=command):
        return json.loads(run(line.replace("PATH", "plain.txt") + " --json --words 9").stdout)["models"]

    assert models() == [str(tmp_path / "random"), "run"]
    checkpoint = "run/checkpoints/step-00000001"
    assert models(f"compare {checkpoint} run --text PATH") == [checkpoint, "run"]
    saved(trained(), "random")
    with pytest.warns(ml.DataWarning, match="scored alone"):
        assert models() == ["run"]
    Path("run/README.md").write_text("---\nbase_model: good\n---\n")
    assert models() == ["good", "run"]
    Path("run/config.json").unlink()
    with pytest.raises(ml.InputError, match="has not finished"):
        models()


def test_objects_are_scored_in_float32_and_left_as_they_were():
    network, tokenizer = model()
    network.bfloat16().train()
    saved((network, tokenizer), "half")
    values = (
        compare([torch.nn.DataParallel(network), "half"], text=TEXTS[:3], tokenizer=tokenizer).scores["text"].values
    )
    assert values[0] == pytest.approx(values[1], rel=1e-6)
    assert (network.dtype, network.training) == (torch.bfloat16, True)


@pytest.mark.parametrize(
    ("line", "message"),
    [
        ("good", "nothing to compare"),
        ("good --test-labels labels.jsonl", "as --labels"),
        ("good --pairs pairs.jsonl held.jsonl", "quote the glob"),
        ("good --pairs held.jsonl", "--good-field"),
        ("good --pairs pairs.jsonl --bad-field worse", "--bad-field"),
        ("good --text pairs=held.jsonl --pairs pairs.jsonl", "another name"),
        ("good --text held.jsonl --device abacus", "Try cpu"),
        ("good --text held.jsonl --words 0", "at least 1"),
        ("good --text missing.txt", "no such file"),
    ],
)
def test_a_mistake_is_named(line, message):
    with pytest.raises(ml.Error, match=message):
        run(f"compare {line}")


def test_a_corpus_and_a_broken_model_are_refused():
    ml.build("held.jsonl", "held.corpus", tokenizer="good", progress=False)
    with pytest.raises(ml.OptionError, match="Give the text itself"):
        run("compare good --text held.corpus")
    with pytest.raises(ml.InputError, match="NaN"):
        compare([changed(model(), lambda weights: weights.fill_(torch.nan))], text=TEXTS)
