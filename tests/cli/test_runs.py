"""`plan`, `show` and `stats` on columns, mixes and stages."""

import json
import re
from collections import Counter

import pytest

import maskloom as ml
from tests import toy
from tests.cli.test_commands import run

STAGES = """
stages:
  - {tokens: 3000, seq_len: 16, batch_size: {start: 2, end: 8, over_rows: 40}, exponent: 0}
  - {tokens: 2000, seq_len: 64, batch_size: 3, weights: {"<b>de": 1}}
"""


@pytest.fixture(scope="module")
def corpus(tmp_path_factory):
    records = [
        {"lang": lang, "score": number / 10, "text": " ".join(f"w{5 + (number + at) % 200}" for at in range(length))}
        for lang, count, length in (("en", 50, 200), ("<b>de", 200, 5))
        for number in range(count)
    ]
    return ml.build(records, tmp_path_factory.mktemp("runs") / "c", tokenizer=toy.tokenizer(), keep=["lang", "score"])


@pytest.fixture
def recipe(corpus, tmp_path):
    (tmp_path / "run.yaml").write_text(f"data: {{path: {corpus.path}, mix_by: lang}}{STAGES}")
    return tmp_path / "run.yaml"


def test_the_plan_is_what_the_loader_gives(recipe):
    plan = json.loads(run("plan", "--config", recipe, "last=short", "--json"))
    loader, steps, rows, tokens = ml.Loader.from_config(recipe, last="short"), Counter(), Counter(), Counter()
    for _ in range(len(loader)):
        steps[loader.stage] += 1
        for row in loader.sources(loader.position):
            rows[loader.stage] += 1
            tokens[row[0].part] += sum(source.end - source.start for source in row)
        next(iter(loader))
    assert [(stage["steps"], stage["rows"]) for stage in plan["stages"]] == [(steps[n], rows[n]) for n in (0, 1)]
    assert plan["steps"] == steps.total()
    assert {name: part["tokens"] for name, part in plan["parts"].items()} == tokens
    assert plan["parts"]["<b>de"]["repeats"] == pytest.approx(3.5, abs=0.01)
    printed = run("plan", "--config", recipe)
    assert "2 to 8 × 16" in printed and re.search(r"<b>de +3,500 .* 3\.50", printed)


def test_an_endless_mix_is_planned_by_part(corpus):
    plan = json.loads(run("plan", corpus.path, "data.mix_by=lang", "seq_len=32", "--num-steps", 2000, "--json"))
    assert plan["parts"]["en"]["tokens"] == pytest.approx(10 * plan["parts"]["<b>de"]["tokens"], rel=0.01)


def test_show_names_a_rows_stage_and_part(recipe):
    second = ml.Loader.from_config(recipe).stage_positions[1]
    shown = run("show", "--config", recipe, "--position", second - 1, "-n", 2)
    assert f"position {second - 1}, stage 0" in shown
    assert re.search(rf"position {second}, stage 1\n.*<b>de", shown)


def test_stats_and_the_page_show_columns_shares_and_stages(recipe, tmp_path):
    printed = run("stats", "--config", recipe, "--html", tmp_path / "page.html")
    page = (tmp_path / "page.html").read_text("utf-8")
    assert "<b>de" not in page and "&lt;b&gt;de" in page
    for text in ("column lang", "column score", "shares by tokens", "2 to 8 × 16"):
        assert text in printed and text in page
    shares = [
        json.loads(run("stats", "--config", recipe, "--stage", n, "--json"))["data"]["token_shares"] for n in (0, 1)
    ]
    assert (shares[0]["en"], shares[1]["<b>de"]) == (pytest.approx(0.5, abs=0.01), 1)


def test_shares_of_rows_that_are_not_those_of_the_text_are_pointed_out(corpus, tmp_path):
    parts = {name: {"path": str(corpus.path), "where": {"lang": name}, "weight": 1} for name in ("en", "<b>de")}
    (tmp_path / "mix.yaml").write_text(json.dumps({"data": {"mix": parts, "by": "rows"}}))
    (advice,) = re.findall(
        r"en has 50% of the rows but 9\d% of the tokens.* set (\S+)\.", run("stats", "--config", tmp_path / "mix.yaml")
    )
    after = json.loads(run("stats", "--config", tmp_path / "mix.yaml", advice, "--json"))
    assert after["data"]["token_shares"]["en"] == pytest.approx(0.5, abs=0.08)
    assert not any("of the rows but" in finding for finding in after["findings"])
