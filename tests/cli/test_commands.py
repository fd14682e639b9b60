import json
import os
import re
import subprocess
import sys

import pytest
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from tests import toy
from tests.support import BERT, GPT2, ROBERTA, ROOT, maskloom

HOSTILE = "<script>alert(1)</script> [bold red]x[/] \x1b[2J\x1b]0;title\x07 \u202eevil $a$ &amp;"


def run(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


@pytest.fixture(scope="module")
def hostile(tmp_path_factory):
    folder = tmp_path_factory.mktemp("hostile")
    (folder / "<b>\x1b[1m.jsonl").write_text(json.dumps({"id": HOSTILE, "text": HOSTILE}) + "\n")
    return ml.build(folder / "<b>\x1b[1m.jsonl", folder / "<i>.corpus", tokenizer=GPT2, id_field="id").path


def test_show_marks_targets_and_traces_rows_to_their_lines(tmp_path):
    (tmp_path / "in.jsonl").write_text('{"text": "w5"}\n\n{"text": "w6 w7p205"}\n')
    ml.build(tmp_path / "in.jsonl", tmp_path / "c", tokenizer=toy.tokenizer())
    recipe = ["seq_len=8", "shuffle=false", "objective.rate=1", "objective.mask_share=1", "objective.random_share=0"]
    assert run("show", tmp_path / "c", "--position", 5, "-n", 1, *recipe).splitlines()[2:] == [
        "position 5",
        f"  {tmp_path / 'in.jsonl'}:3, document 1, tokens 0:3",
        " [CLS] ⟦w6⟧ ⟦w7⟧⟦p205⟧ [SEP] ‹3 padding›",
    ]


@pytest.mark.filterwarnings("ignore:the whole file is one document")
@pytest.mark.parametrize("tokenizer", [BERT, GPT2])
@pytest.mark.parametrize("per", ["file", "paragraph"])
def test_show_gives_a_rows_own_line_in_plain_text_or_none(tokenizer, per, tmp_path):
    lines = [f"Line {number} is here." * (number % 7 != 1) for number in range(1, 90)]
    (path := tmp_path / "novel.txt").write_bytes("\r\n".join(lines).encode())
    ml.build(path, tmp_path / "c", tokenizer=tokenizer, document_per=per)
    command = "show", tmp_path / "c", "seq_len=16", "objective=causal", "-n", 30, "--json"
    for row in json.loads(run(*command)):
        assert row["sources"][0]["line"] == int(re.search(r"\d+", row["text"])[0])
    path.write_text("Another text.\n" * 90)
    assert {row["sources"][0]["line"] for row in json.loads(run(*command))} == {None}


def test_show_makes_whitespace_targets_visible(tmp_path):
    ml.build(["a  b\nc"], tmp_path / "c", tokenizer=ROBERTA)
    recipe = ["seq_len=7", "objective.rate=1", "objective.mask_share=1", "objective.random_share=0"]
    assert "⟦a⟧⟦␣⟧ ⟦b⟧⟦\\n⟧⟦c⟧" in run("show", tmp_path / "c", "-n", 1, *recipe)


def test_show_prints_what_the_loader_gives(tmp_path):
    (tmp_path / "recipe.yaml").write_text(f"data: {toy.sample().path}\nseq_len: 32\nframework: torch\nrows: pairs")
    rows = json.loads(run("show", "--config", tmp_path / "recipe.yaml", "rows.pack=true", "--position", 90, "--json"))
    batch = ml.Loader(toy.sample(), 32, 4, rows=ml.Pairs(pack=True), layout="segments").batch_at(90)
    for row, inputs, labels, segments in zip(
        rows, batch["input_ids"], batch["labels"], batch["segment_ids"], strict=True
    ):
        assert (row["input_ids"], row["labels"]) == (inputs[segments > 0].tolist(), labels[segments > 0].tolist())
        assert len(row["pair_labels"]) == len(row["sequence_starts"]) == segments.max()


def test_hostile_text_stays_text_in_a_terminal(hostile):
    plain = run("show", hostile, "objective=causal", "-n", 1)
    assert r"<script>alert(1)</script> [bold red]x[/] \x1b[2J\x1b]0;title\x07 \u202eevil" in plain
    assert all(character.isprintable() for character in plain.replace("\n", ""))
    coloured = maskloom(
        "show", hostile, "objective=causal", env={**os.environ, "FORCE_COLOR": "1", "TERM": "xterm"}
    ).stdout
    assert "\x1b[1mposition 0" in coloured
    assert not any(code in coloured for code in ("\x1b[2J", "\x1b]", "\x07", "\u202e", "\x1b[1m.jsonl"))


def test_hostile_text_stays_text_in_the_page_and_in_notebooks(hostile, tmp_path):
    run("stats", hostile, "objective=causal", "--html", tmp_path / "report.html")
    corpus = ml.open(hostile)
    loader = ml.Loader(corpus, objective=ml.Causal())
    for page in ((tmp_path / "report.html").read_text("utf-8"), corpus._repr_html_(), loader._repr_html_()):
        assert "&lt;script&gt;alert(1)" in page
        assert not any(text in page for text in ("<script", "<b>", "<i>", "\x1b", "\u202e", "$a$", "://"))


def test_stats_prints_text_and_json_and_writes_frequencies(tmp_path):
    corpus = toy.sample()
    assert f"{corpus.num_tokens:,}" in run("stats", corpus.path, "seq_len=64")
    statistics = json.loads(run("stats", corpus.path, "seq_len=64", "--json", "--df", tmp_path / "df.json"))
    assert statistics["epoch"]["rows"] == ml.Loader(corpus, 64).num_rows
    assert json.loads((tmp_path / "df.json").read_text()) == corpus.document_frequencies()


def test_bench_reports_this_recipes_rates():
    speed = json.loads(run("bench", toy.sample().path, "seq_len=32", "batch_size=3", "--seconds", 0.05, "--json"))
    assert speed["tokens_per_second"] == pytest.approx(96 * speed["batches_per_second"])
    assert "3 × 32" in run("bench", toy.sample().path, "seq_len=32", "batch_size=3", "rows.pack=true", "--seconds", 0)


@pytest.mark.parametrize(
    ("arguments", "message"),
    [
        (["stats", "DATA", "seqlen=3"], "Did you mean 'seq_len'"),
        (["show", "nowhere"], "nowhere"),
        (["show"], "no data"),
    ],
)
def test_a_failure_is_one_message_and_a_non_zero_exit(arguments, message):
    result = maskloom(*(toy.sample().path if word == "DATA" else word for word in arguments))
    assert (result.returncode, result.stdout, result.stderr.count("\n")) == (1, "", 1)
    assert result.stderr.startswith("error: ")
    assert message in result.stderr


def test_importing_and_help_load_nothing_heavy():
    result = subprocess.run(
        [sys.executable, "-X", "importtime", "-m", "maskloom", "--help"], capture_output=True, text=True
    )
    imported = {line.split("|")[-1].strip() for line in result.stderr.splitlines()}
    assert "maskloom.cli" in imported
    assert not imported & {"numpy", "numba", "torch", "jax", "paddle", "tokenizers"}


def example(name, *arguments):
    return subprocess.check_output([sys.executable, ROOT / "examples" / name, *arguments], text=True, timeout=400)


def test_the_demo_shows_masked_rows_and_a_speed():
    output = example("demo.py")
    assert "position 2" in output
    assert "per CPU-second" in output


@pytest.mark.interop
def test_the_example_model_learns():
    losses = [float(line.split()[-1]) for line in example("pretrain_bert.py", "--steps", "25").splitlines()]
    assert losses[-1] < losses[0] - 1.5


def test_commands_are_not_held_to_options_that_they_do_not_use():
    for command in ("show", "stats"):
        assert run(command, toy.sample().path, "layout=hf", "rows.pack=true")
    assert run("bench", toy.sample().path, "epoch=0", "--seconds", 0)


def test_an_output_link_is_followed_and_not_replaced(tmp_path):
    (tmp_path / "link.json").symlink_to("target.json")
    run("stats", toy.sample().path, "--df", tmp_path / "link.json")
    assert (tmp_path / "link.json").is_symlink()
    assert "w5" in json.loads((tmp_path / "target.json").read_text())


def test_a_narrow_output_encoding_is_no_failure():
    result = maskloom("show", toy.sample().path, env={**os.environ, "PYTHONIOENCODING": "ascii"})
    assert (result.returncode, "position 3" in result.stdout) == (0, True)
