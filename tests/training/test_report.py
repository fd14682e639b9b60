"""A run's report.html and its model card."""

import json
import math
import re
from pathlib import Path

import pytest
import torch
import transformers
from huggingface_hub import ModelCard

import maskloom as ml
from maskloom.training import loop, report
from tests import toy
from tests.training.small_run import Interrupting, config, outcome, train

ENGLISH = ["she", "opened", "the", "."]
ODD_NAME = "<b>a|b</b> [x](y)"


def english_tokenizer(folder):
    """The toy vocabulary, with the words of one of the page's sentences."""
    (folder / "vocab.txt").write_text("\n".join([*toy.VOCABULARY[:5], *ENGLISH, *toy.VOCABULARY[9:]]))
    return ml.Tokenizer(folder / "vocab.txt")


def read(folder):
    return (folder / "report.html").read_text("utf-8"), (folder / "README.md").read_text("utf-8")


def fills(page):
    return re.findall(r">She opened the ___</td><td[^>]*>(.*?)</td><td[^>]*>(.*?)</td>", page)


def test_a_stopped_run_can_be_watched_and_ends_as_if_no_mask_had_been_filled(tmp_path, monkeypatch):
    data = toy.corpus(toy.documents(200), with_tokenizer=english_tokenizer(tmp_path))
    options = {"data": data, "steps": 6, "eval_every": 3, "keep_model": "last"}
    with Interrupting(4), pytest.raises(SystemExit):
        train(tmp_path / "run", **options)
    watched = (tmp_path / "run" / "report.html").read_text("utf-8")
    assert "at step 3, 50% of the run" in watched and '"refresh"' in watched
    train(tmp_path / "run", **options)
    page, card = read(tmp_path / "run")
    [(before, after)] = fills(page)
    assert before == fills(watched)[0][0] != after
    assert "kept from step 6, the last" in page and '"refresh"' not in page and "The water" not in page
    training_loss = re.search('<polyline points="(.*?)"', page)[1]
    assert len(training_loss.split()) == 6 and page.count("<svg") == 5
    assert ModelCard(card).data.to_dict() == {"library_name": "transformers", "pipeline_tag": "fill-mask"}

    monkeypatch.setattr(report, "_SENTENCES", ())
    train(tmp_path / "plain", **options)
    assert outcome(tmp_path / "plain") == outcome(tmp_path / "run")


@pytest.mark.filterwarnings("ignore:word_weights covers")
def test_a_staged_mix_shows_every_part_escaped_and_nothing_of_this_machine(tmp_path, monkeypatch):
    base = tmp_path / "secret-model"
    transformers.BertForMaskedLM(config()).save_pretrained(base)
    (base / "README.md").write_text("---\nbase_model: someone/base\nlicense: mit\n---\n")
    (tmp_path / "secret.json").write_text(json.dumps({f"w{id}": 2.0 for id in toy.WORDS}))
    names = [ODD_NAME, *(f"part {number}" for number in range(9))]
    data = ml.Mix({name: (toy.sample(40, seed=seed), 1) for seed, name in enumerate(names)})
    weighted = ml.MLM(unit="word", word_weights=tmp_path / "secret.json")
    stages = [ml.Stage(tokens=600, seq_len=16), ml.Stage(tokens=600, objective=weighted)]
    options = {"steps": None, "stages": stages, "eval_data": {"general": toy.sample(20, seed=99)}, "eval_every": 4}
    result = train(tmp_path / "run", base, data, learning_rate=3.0, held_out_tokens=2000, **options)
    page, card = read(tmp_path / "run")
    for text in (page, card):
        assert "secret" not in text and str(tmp_path.parent) not in text and "/tmp" not in text and "<b>" not in text
        assert f"got worse: its held-out loss rose from {result.loss_before:.3f} to {result.loss_after:.3f}" in text
        assert f"kept from step {result.kept_step}" in text and "word" in text
        assert all(f"{loss:.3f}" in text for both in result.part_losses.values() for loss in both)
    assert len(result.part_losses) == 11 and page.count("Held-out loss of") == 8 and "loss of general" in page
    assert ">stage 1<" in page and ">kept<" in page and "Top guesses" not in page
    assert r"| \<b\>a\|b\</b\> \[x\](y) |" in card
    front = ModelCard(card).data
    assert (front.base_model, front.license) == ("someone/base", "mit")
    monkeypatch.chdir(tmp_path / "run")
    loaded = {}
    exec(re.search("```python\n(.*?)```", card, re.DOTALL)[1], loaded)
    assert all(map(torch.equal, loaded["model"].parameters(), result.model.parameters()))


def test_a_new_causal_model_claims_no_base_and_its_page_outlives_odd_metrics(tmp_path, monkeypatch):
    base = tmp_path / "base"
    sizes = {"n_embd": 8, "n_layer": 1, "n_head": 1, "n_positions": 32}
    transformers.GPT2Config(vocab_size=256, bos_token_id=2, eos_token_id=3, **sizes).save_pretrained(base)
    (base / "README.md").write_text("---\nbase_model: someone/base\nlicense: mit\n---\n")
    save_model = loop.Loop.save_model

    def after_odd_lines(*arguments):
        odd = json.dumps({"step": 2, "position": 16, "tokens": 9, "loss": math.inf, "held_out_loss": math.nan})
        with Path(tmp_path / "run" / "metrics.jsonl").open("a") as file:
            file.write(f'{odd}\n{{"step": 3, "to')
        return save_model(*arguments)

    monkeypatch.setattr(loop.Loop, "save_model", after_odd_lines)
    data = toy.corpus(toy.documents(40), with_tokenizer=english_tokenizer(tmp_path))
    train(tmp_path / "run", base, data, from_scratch=True, steps=2, held_out_tokens=0)
    page, card = read(tmp_path / "run")
    assert len(fills(page)) == 1 and "Held-out loss" not in page and not re.search(r"\b(nan|inf)\b", page)
    assert ModelCard(card).data.to_dict() == {"library_name": "transformers", "pipeline_tag": "text-generation"}
    assert "from scratch" in card and "AutoModelForCausalLM" in card


def test_a_local_folder_that_a_card_names_as_its_base_is_not_passed_on(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    transformers.BertForMaskedLM(config()).save_pretrained("secret")
    Path("secret/README.md").write_text("---\nbase_model: secret\n---\n")
    train("run", "secret", steps=1, held_out_tokens=0)
    assert not any("secret" in text for text in read(Path("run")))
