"""`ml.train` and `maskloom train`."""

import json
import re
import shlex
import shutil
import signal
import subprocess
import sys

import pytest
import torch
import transformers
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from maskloom.training.model import ModelSource
from tests import toy
from tests.servers import FolderServer
from tests.support import BERT, GPT2, MODERNBERT, PROSE, ROOT, XLMR, move_cache
from tests.training.small_run import STEPS, Interrupting, config, outcome, train

DISTILBERT = "distilbert/distilbert-base-uncased"


def command(*arguments):
    result = CliRunner().invoke(app, list(map(str, arguments)), catch_exceptions=False)
    assert result.exit_code == 0, result.output
    return result.stdout


def text_as(kind, folder):
    """Without the paragraphs that these pages repeat, since held-out text that is also trained on is not scored."""
    seen, pages = set(), []
    for text in PROSE:
        pages.append("\n\n".join(each for each in text.split("\n\n") if each not in seen))
        seen.update(text.split("\n\n"))
    if kind == "one file":
        (folder / "all.txt").write_text("\n\n".join(pages))
        return folder / "all.txt"
    (folder / "texts").mkdir()
    for number, text in enumerate(pages):
        (folder / "texts" / f"{number}.txt").write_text(text)
    return folder / "texts"


def shrunk(name, folder):
    """A folder with a hub model's config and tokenizer, and tiny random weights."""
    sizes = {"hidden_size": 16, "num_hidden_layers": 1, "num_attention_heads": 2}
    settings = transformers.AutoConfig.from_pretrained(name)
    settings.update(sizes | {"layer_types": ["sliding_attention"]} if name == MODERNBERT else sizes)
    kind = transformers.AutoModelForCausalLM if name == GPT2 else transformers.AutoModelForMaskedLM
    kind.from_config(settings).save_pretrained(folder / "model")
    transformers.AutoTokenizer.from_pretrained(name).save_pretrained(folder / "model")
    return folder / "model"


def assert_it_learns(model, text, output, *options):
    said = command("train", model, text, "-o", output, "--held-out-tokens", "1K", *options)
    before, after = map(float, re.search(r"held-out loss (\S+) before, (\S+) after", said).groups())
    assert after < before - 0.02
    original, saved = (transformers.AutoTokenizer.from_pretrained(source) for source in (model, output))
    assert saved.model_max_length == original.model_max_length
    assert saved(PROSE[0][:500]) == original(PROSE[0][:500])
    if saved.mask_token:
        assert transformers.pipeline("fill-mask", str(output))(f"A {saved.mask_token} is here.")[0]["token_str"]
    else:
        assert transformers.pipeline("text-generation", str(output))("A list", max_new_tokens=2)
    assert "maskloom" not in (output / "config.json").read_text()


@pytest.mark.parametrize(
    ("name", "kind"),
    [
        (DISTILBERT, "one file"),
        (DISTILBERT, "a folder"),
        (GPT2, "one file"),
        pytest.param(MODERNBERT, "one file", marks=pytest.mark.interop),
        pytest.param(XLMR, "a folder", marks=pytest.mark.interop),
    ],
)
def test_text_becomes_a_better_model_that_a_pipeline_loads(name, kind, tmp_path):
    options = "--steps 4 --learning-rate 0.02 seq_len=32 batch_size=8".split()  # noqa: SIM905
    assert_it_learns(shrunk(name, tmp_path), text_as(kind, tmp_path), tmp_path / "run", *options)


@pytest.mark.interop
@pytest.mark.parametrize(
    ("name", "kind"),
    [(DISTILBERT, "one file"), (DISTILBERT, "a folder"), ("distilbert/distilgpt2", "a folder"), (XLMR, "one file")],
)
def test_a_pretrained_model_adapts_to_the_text(name, kind, tmp_path):
    text = text_as(kind, tmp_path)
    if name == XLMR:  # it knows these pages too well to gain from a few steps, so give it a spelling to learn
        text.write_text(text.read_text().replace(" the ", " ye "))
    assert_it_learns(name, text, tmp_path / "run", "--steps", 8, "--seq-len", 128, "--batch-size", 4)


@pytest.fixture(scope="module")
def unbroken(tmp_path_factory):
    folder = tmp_path_factory.mktemp("unbroken")
    return folder, train(folder, keep_model="last")


def test_the_result_metrics_and_page_agree(unbroken):
    folder, result = unbroken
    first, *_, last = metrics = outcome(folder)[1]
    steps = [line for line in metrics if "loss" in line]
    assert len(metrics) - len(steps) == 11 and all(line["grad_norm"] > 0 for line in steps)
    assert (first["held_out_loss"], last["held_out_loss"]) == (result.loss_before, result.loss_after)
    assert [(line["step"], line["position"]) for line in steps] == [(step, 8 * step) for step in range(1, STEPS + 1)]
    rows = toy.rows(training_loader(), 8 * STEPS)
    assert result.tokens == last["tokens"] == sum(len(ids) - 2 for row in toy.sequences(rows) for ids in row)
    assert f"{result.loss_after:.3f} after" in (page := (folder / "report.html").read_text())
    assert "<polyline" in page and "<script" not in page and "http:" not in page
    assert result.model.config._attn_implementation == "sdpa" and not result.model.training


def training_loader(**options):
    data = toy.sample().split(tokens=400)[0]
    return ml.Loader(data, 32, 8, rows=ml.Sentences(pack=True, max_per_row=32), **{"layout": "segments"} | options)


def test_a_step_is_the_mean_over_its_targets_however_it_is_cut(tmp_path):
    for batch_size in (8, 2):
        train(tmp_path / f"{batch_size}", config(0), batch_size=batch_size, grad_accum_steps=8 // batch_size, steps=3)
    (whole, whole_metrics), (cut, cut_metrics) = outcome(tmp_path / "8"), outcome(tmp_path / "2")
    assert cut == pytest.approx(whole, abs=2e-4)
    assert cut_metrics == [pytest.approx(line, abs=1e-5) for line in whole_metrics]
    torch.manual_seed(0)
    model = transformers.BertForMaskedLM(config(0))
    layout = ml.layouts.HuggingFace(model.config)
    batch = training_loader(layout=layout, framework="torch", objective=ml.MLM(rate=0.3)).batch_at(0)
    assert whole_metrics[1]["loss"] == pytest.approx(model(**batch).loss.item(), abs=1e-5)


@pytest.mark.parametrize(("number", "stop"), [(signal.SIGTERM, SystemExit), (signal.SIGINT, KeyboardInterrupt)])
def test_a_signal_saves_and_the_rerun_ends_as_an_unbroken_run(unbroken, number, stop, tmp_path):
    with Interrupting(5, number), pytest.raises(stop):
        train(tmp_path)
    assert [path.name for path in (tmp_path / "checkpoints").iterdir()] == ["step-00000005"]
    train(tmp_path, save_every=2, keep_model="last")
    assert outcome(tmp_path) == outcome(unbroken[0])
    assert sorted(path.name[-2:] for path in (tmp_path / "checkpoints").iterdir()) == ["08", "09", "10", "12"]


@pytest.mark.parametrize("count", [2, pytest.param(40, marks=pytest.mark.interop)])
def test_killed_at_random_moments_and_losing_its_cache_a_run_keeps_the_same_earlier_model(count, tmp_path):
    program = [sys.executable, "-m", "tests.training.small_run", str(tmp_path), str(count)]
    result = subprocess.run(program, cwd=ROOT, capture_output=True, text=True, timeout=900)
    assert result.returncode == 0, result.stderr
    assert int(result.stdout) >= count
    for number in range(count):
        assert outcome(tmp_path / f"killed{number}") == outcome(tmp_path / "unbroken")


def test_a_finished_run_does_nothing_and_a_longer_one_goes_on(tmp_path):
    first = train(tmp_path, steps=4)
    stamps = {path: path.stat().st_mtime_ns for path in tmp_path.rglob("*.*") if path.is_file()}
    again = train(tmp_path, steps=4)
    assert (again.steps, again.loss_after) == (4, first.loss_after)
    assert all(map(torch.equal, again.model.parameters(), first.model.parameters()))
    assert {path: path.stat().st_mtime_ns for path in stamps} == stamps
    with pytest.warns(ml.DataWarning, match="a step had 8 rows and now has 4"):
        longer = train(tmp_path, steps=6, batch_size=2)
    assert (longer.steps, longer.loss_before) == (9, first.loss_before)
    assert [line["position"] for line in outcome(tmp_path)[1] if "loss" in line] == [8, 16, 24, 28, 32, 36, 40, 44, 48]


def test_an_epoch_is_every_token_once_and_tokens_are_met(tmp_path):
    assert train(tmp_path / "a", steps=None, batch_size=50).tokens == training_loader().account.used
    assert train(tmp_path / "b", steps=None, tokens="3K").tokens == pytest.approx(3000, rel=0.02)


@pytest.mark.parametrize(
    ("change", "named"),
    [
        ({"seq_len": 24}, "seq_len"),
        ({"seed": 1}, "seed"),
        ({"learning_rate": 0.5}, "learning_rate was 0.01"),
        ({"objective": ml.MLM(rate=0.2)}, "the objective"),
        ({"optimizer": "adamw"}, "optimizer was muon"),
        ({"schedule": "cosine"}, "schedule was wsd"),
        ({"data": toy.sample(seed=1)}, "data"),
    ],
)
def test_another_recipe_is_refused_by_name(unbroken, change, named):
    with pytest.raises(ml.StateError, match=f"holds another run: .*{named}"):
        train(unbroken[0], **change)


def test_a_folder_that_is_not_ours_is_left_alone(tmp_path):
    (tmp_path / "config.json").write_text("mine")
    with pytest.raises(ml.Error, match=r"config\.json"):
        train(tmp_path)
    assert [path.read_text() for path in tmp_path.iterdir()] == ["mine"]


def test_a_corpus_of_another_tokenizer_is_refused_before_training(tmp_path):
    with pytest.raises(ml.OptionError, match="is not the model's"):
        ml.train(BERT, toy.sample(), tmp_path / "run")
    assert not (tmp_path / "run").exists()
    options = ("--steps", 1, "--from-scratch", "--tokenizer", toy.sample().path, "seq_len=32", "batch_size=2")
    command("train", shrunk(BERT, tmp_path), toy.sample().path, "-o", tmp_path / "run", *options)
    assert json.loads((tmp_path / "run" / "config.json").read_text())["vocab_size"] == 256


def test_a_loss_that_is_not_finite_stops_the_run_and_the_advice_works(tmp_path):
    documents = toy.documents(60)
    documents[7][0][0] = documents[7][0][1] = poison = 255
    corpus = toy.corpus(documents)

    def poisoned():
        torch.manual_seed(0)
        model = transformers.BertForMaskedLM(config())
        embeddings = model.get_input_embeddings()
        embeddings.register_forward_hook(
            lambda _, ids, found: found.masked_fill(ids[0][..., None] == poison, torch.nan)
        )
        return model

    options = {"steps": None, "save_every": 1, "held_out_tokens": 0}
    with pytest.raises(ml.Error, match="the loss is nan") as stopped:
        train(tmp_path, poisoned(), corpus, **options)
    show, skip = re.search(r"maskloom (show .*)\n.*--skip (\S+)", str(stopped.value)).groups()
    assert "[unused0]" in command(*shlex.split(show))
    assert max(int(path.name[5:]) for path in (tmp_path / "checkpoints").iterdir()) == int(skip.split(":")[0]) // 8
    train(tmp_path, poisoned(), corpus, skip=[skip], **options)
    weights, metrics = outcome(tmp_path)
    assert torch.tensor(weights).isfinite().all()
    assert int(skip.split(":")[1]) not in [line["position"] for line in metrics]


def test_records_pairs_and_mixes_train(tmp_path):
    corpus = toy.corpus([[[5 + id % 20 for id in sentence] for sentence in document] for document in toy.documents(99)])
    pairs = ml.Loader(corpus, 32, rows=ml.Pairs())
    ml.export(pairs, tmp_path / "records", format="tfrecord")
    mix = ml.Mix({"a": (corpus, 9), "b": (toy.sample(), 1)})
    runs = {
        "records": (ml.open(tmp_path / "records", toy.tokenizer()), {"eval_data": corpus.split(0.1)[1]}),
        "pairs": (corpus, {"rows": ml.Pairs(pack=True)}),
        "mix": (mix, {}),
    }
    for name, (data, options) in runs.items():
        result = train(tmp_path / f"{name}-run", data=data, **options)
        assert type(result.model).__name__ == ("BertForMaskedLM" if name == "mix" else "BertForPreTraining")
        assert result.loss_after < result.loss_before


@pytest.mark.parametrize(
    ("options", "said"),
    [
        ({"tokens": 100}, "tokens and steps each set"),
        ({"steps": None, "tokens": "many"}, '"50M"'),
        ({"seq_len": 64}, "only 32 positions"),
        ({"objective": ml.Causal()}, "an encoder's"),
        ({"skip": "12"}, "ranges of positions"),
        ({"text_field": "body"}, "this data is tokenized"),
        ({"seqlen": 8}, "seq_len"),
        ({"report_to": "nothing"}, "nothing"),
        ({"data": toy.sample(1)}, "--held-out-tokens 0"),
    ],
)
def test_a_mistake_is_named_and_leaves_no_folder(options, said, tmp_path):
    with pytest.raises(ml.OptionError, match=said):
        train(tmp_path / "run", **options)
    assert not (tmp_path / "run").exists()


def test_a_tracker_gets_the_losses(tmp_path):
    from tensorboardX.proto.event_pb2 import Event

    result = train(tmp_path, steps=2, report_to="tensorboard")
    (events,) = (tmp_path / "logs").rglob("events.*")
    data, found = events.read_bytes(), {}
    while data:
        end = 12 + int.from_bytes(data[:8], "little")
        found |= {value.tag: value.simple_value for value in Event.FromString(data[12:end]).summary.value}
        data = data[end + 4 :]
    assert found["held_out_loss"] == pytest.approx(result.loss_after)


def test_a_corpus_at_a_url_and_its_exported_ids_train_like_the_local_corpus(tmp_path, monkeypatch):
    move_cache(monkeypatch, "remote", tmp_path)
    corpus = toy.sample()
    ml.export(corpus, tmp_path / "mds", "mds")

    def losses(data, name, **options):
        sizes = {"steps": 3, "seq_len": 32, "batch_size": 4, "rows": ml.Chunks(pack=True), "held_out_tokens": 300}
        result = ml.train(config(), data, tmp_path / name, tokenizer=corpus.tokenizer, **sizes, **options)
        return result.loss_before, result.loss_after

    expected = losses(corpus, "local")
    with FolderServer(corpus.path.parent) as server:
        assert losses(f"{server.url}/{corpus.path.name}", "remote") == expected
    assert losses(tmp_path / "mds", "ids", tokens_field="input_ids") == expected


def test_a_finished_runs_rows_can_be_shown_and_its_last_steps_taken_again_without_them(tmp_path):
    objective = ml.MLM(word_weights=toy.sample().document_frequencies())
    options = {"steps": 6, "save_every": 2, "objective": objective, "schedule": "linear"}
    train(tmp_path / "run", **options)
    weights, metrics = outcome(tmp_path / "run")
    before, step = (line for line in metrics if "loss" in line and line["step"] in (4, 5))
    shown = "--position", before["position"], "--count", 8, "--json"
    rows = json.loads(command("show", "--config", tmp_path / "run/recipe/recipe.yaml", *shown))
    assert (
        sum(each["end"] - each["start"] for row in rows for each in row["sources"]) == step["tokens"] - before["tokens"]
    )

    shutil.rmtree(tmp_path / "run/checkpoints/step-00000006")
    skip = [f"{before['position']}:{step['position']}"]
    train(tmp_path / "run", skip=skip, **options)
    train(tmp_path / "direct", skip=skip, **options)
    assert outcome(tmp_path / "run") == outcome(tmp_path / "direct")
    assert outcome(tmp_path / "run")[0] != weights


@pytest.mark.parametrize(("size", "fitted"), [(50368, 256), (100, 256), (384, 384)])
def test_a_new_model_gets_the_tokenizers_vocabulary_and_special_ids(size, fitted):
    model = ModelSource(transformers.ModernBertConfig(vocab_size=size), None, True, False)
    model.adopt_tokenizer(ml.Tokenizer(toy.sample().path, eos=0))
    found = model.config
    assert (found.vocab_size, found.pad_token_id, found.eos_token_id, found.sep_token_id) == (fitted, 0, 0, toy.SEP)
