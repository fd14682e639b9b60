import json

import pytest
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from tests.evaluation.tiny import TEXTS, decoder_as_encoder, naive, reference_tokenizer, tiny
from tests.support import BERT, maskloom


def saved(folder, model, name):
    model.save_pretrained(folder)
    reference_tokenizer(name).save_pretrained(folder)
    return folder


def run(*arguments):
    return CliRunner().invoke(app, ["eval", *map(str, arguments)], catch_exceptions=False)


@pytest.fixture
def file(tmp_path):
    (tmp_path / "passages.txt").write_text("\n".join(TEXTS), encoding="utf-8")
    return tmp_path / "passages.txt"


def test_json_goes_to_standard_output_and_progress_to_standard_error(tmp_path, file):
    model, name = tiny("gpt2")
    folder, results = saved(tmp_path / "model", model, name), tmp_path / "results.jsonl"
    done = maskloom("eval", folder, file, "--target", "word", "--limit", 9, "--json", "--passages", results)
    assert done.returncode == 0 and "9 of 9 passages" in done.stderr
    assert {"target": "word", "count": 9, "skipped": 0}.items() <= json.loads(done.stdout).items()
    lines = [json.loads(line) for line in results.read_text().splitlines()]
    assert [tuple(line["predicted"]) for line in lines] == [row[1] for row in naive(model, name, TEXTS[:9], "word")]
    assert [line["target_text"].strip() for line in lines] == [text.split()[-1] for text in TEXTS[:9]]


def test_a_masked_model_is_told_by_its_configuration_and_rows_are_cut_to_its_positions(tmp_path, file):
    file.write_text("word " * 300 + "\nshort one")
    output = run(saved(tmp_path / "model", *tiny("roberta")), file, "-q").stdout
    assert "of 2), perplexity" in output and "1 cut from the left to 128 tokens" in output


def test_a_saved_decoder_that_was_made_an_encoder_gets_masked_rows(tmp_path, file):
    model = decoder_as_encoder()
    run(saved(tmp_path / "model", model, BERT), file, "--tokenizer", BERT, "-q", "--passages", tmp_path / "out")
    scores = [json.loads(line)["log_probability"] for line in (tmp_path / "out").read_text().splitlines()]
    assert scores == pytest.approx([row[2] for row in naive(model, BERT, TEXTS, "token", early=1)], abs=1e-3)


def test_json_has_null_where_a_figure_is_undefined(tmp_path, file):
    output = run(saved(tmp_path / "model", *tiny("bert")), file, "--limit", 1, "--json", "-q").stdout
    assert json.loads(output)["standard_error"] is None


def test_a_model_saved_without_its_head_is_refused(tmp_path, file):
    model, name = tiny("bert")
    with pytest.raises(ml.InputError, match="would be random"):
        run(saved(tmp_path / "model", model.bert, name), file)


def test_a_model_that_names_its_own_code_needs_trust(tmp_path, file, monkeypatch):
    monkeypatch.setattr("transformers.dynamic_module_utils.HF_MODULES_CACHE", str(tmp_path / "modules"))
    model, name = tiny("bert")
    folder = saved(tmp_path / "model", model, name)
    expected = run(folder, file, "-q").stdout
    (folder / "scored.py").write_text("import transformers\nclass Own(transformers.BertForMaskedLM):\n    pass\n")
    settings = json.loads((folder / "config.json").read_text()) | {"auto_map": {"AutoModelForMaskedLM": "scored.Own"}}
    (folder / "config.json").write_text(json.dumps(settings))
    with pytest.raises(ml.OptionError, match="--trust-remote-code"):
        run(folder, file, "-q")
    assert run(folder, file, "-q", "--trust-remote-code").stdout == expected


def test_mistakes_are_named_before_any_work(tmp_path, file):
    folder = saved(tmp_path / "model", *tiny("bert"))
    for arguments, message in [
        ((tmp_path, file), "can't be loaded"),
        ((folder, tmp_path / "absent.txt"), "no such file"),
        ((folder, file, "--device", "abacus"), "--device abacus"),
        ((folder, file, "--passages", file), "overwrite the input"),
        ((folder, file, "--passages", tmp_path / "absent" / "out"), "can't be written"),
    ]:
        with pytest.raises(ml.Error, match=message):
            run(*arguments)
