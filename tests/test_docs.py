"""The manual's code runs, its commands work, and its links lead somewhere.

A block marked `not-run` needs files or machines that a reader has and a test has not. It must still parse.
"""

import json
import re
import shlex
import shutil
from itertools import pairwise

import pytest
import typer
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from maskloom.cli.arguments import is_override
from maskloom.loader.config import loader_arguments, read_config
from tests.support import BERT, PROSE, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").rglob("*.md"))]
RUN_ELSEWHERE = {"migrating.md"}
"""Pages whose code has tests of its own, which also check what it makes."""
SLOW = {"tutorial.md", "adapt-a-model.md", "clusters-and-buckets.md"}
TAKE_NAMES = {"--text", "--against", "--eval-data"}
OTHER_PROGRAMS = {"pip", "make", "dask", "jq", "export", "python"}


def blocks(text):
    """Each one's language, whether it is to be run, and its code."""
    found = re.findall(r"^```(.*)\n((?s:.*?))^```$", text, re.M)
    assert 2 * len(found) == text.count("```"), "a block is indented, or not closed"
    for label, code in found:
        assert re.fullmatch(r"(python|sh|yaml|text)( not-run)?", label), f"a block is labelled {label!r}"
        yield label.split()[0], not label.endswith("not-run"), code


def commands(code):
    """The arguments of each maskloom command, checked against its options and the recipe's keys."""
    for line in code.replace("\\\n", "").splitlines():
        words = shlex.split(line.removeprefix("accelerate launch -m "), comments=True)
        if words and words[0] not in OTHER_PROGRAMS:
            assert words[0] == "maskloom", f"an unknown program: {line}"
            typer.main.get_command(app).commands[words[1]].make_context(words[1], words[2:])
            if "--config" not in words:
                keys = [word for option, word in pairwise(words) if is_override(word) and option not in TAKE_NAMES]
                loader_arguments(ml.Loader, read_config(None, keys), {"data": None})
            yield words[1:]


def parse(text):
    for language, runs, code in blocks(text):
        if language == "python":
            compile(code, "page", "exec")
        elif language == "yaml":
            assert re.match(r"# \S+\.yaml\n", code), "a recipe starts with its file's name"
        elif language == "sh":
            assert list(commands(code)) or not runs, "nothing in this block would be run"


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_code_parses(page):
    parse(page.read_text("utf-8"))


@pytest.mark.parametrize(
    ("label", "code", "message"),
    [
        ("bash", "maskloom show x", "labelled"),
        ("sh not-run", "masklom show x", "unknown program"),
        ("sh not-run", "maskloom shows x", "shows"),
        ("sh not-run", "maskloom show x --length 3", "No such option"),
        ("sh not-run", "maskloom show x rows.packed=true", "unknown key"),
        ("sh not-run", 'maskloom show "x', "closing quotation"),
        ("sh", "pip install x", "nothing in this block"),
        ("python not-run", "ml.open(", "never closed"),
        ("yaml", "seq_len: 3", "file's name"),
    ],
)
def test_code_that_does_not_parse_is_noticed(label, code, message):
    with pytest.raises(Exception, match=message):
        parse(f"```{label}\n{code}\n```\n")


@pytest.fixture(scope="module")
def readers_folder(tmp_path_factory):
    """What the pages take the reader to have."""
    folder = tmp_path_factory.mktemp("reader")
    with pytest.MonkeyPatch.context() as patch:
        patch.chdir(folder)
        for name, texts in (("wiki", PROSE), ("code", PROSE[::2])):
            (folder / name).mkdir()
            (folder / name / "0.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in texts))
            ml.build(f"{name}/*.jsonl", f"{name}.corpus", tokenizer=BERT)
    return folder


@pytest.mark.parametrize(
    "page",
    [
        pytest.param(page, id=page.name, marks=[pytest.mark.interop] * (page.name in SLOW))
        for page in PAGES
        if page.name not in RUN_ELSEWHERE
    ],
)
def test_a_pages_code_runs(page, readers_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path / "reader"))
    namespace = {}
    for language, runs, code in blocks(page.read_text("utf-8")):
        if runs and language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif runs and language == "yaml":
            (tmp_path / "reader" / code.split()[1]).write_text(code)
        elif runs and language == "sh":
            for words in commands(code):
                result = CliRunner().invoke(app, words, catch_exceptions=False)
                assert result.exit_code == 0, result.output


def anchors(page):
    headings = re.findall(r"^#+ (.*)", re.sub(r"^```.*?^```", "", page.read_text("utf-8"), flags=re.M | re.S), re.M)
    return {re.sub(r"[^\w -]", "", heading.lower()).replace(" ", "-") for heading in headings}


@pytest.mark.parametrize("page", PAGES, ids=lambda page: page.name)
def test_a_pages_links_lead_somewhere(page):
    for name, anchor in re.findall(r"\]\((?!http)([\w./-]*)(?:#([\w-]+))?\)", page.read_text("utf-8")):
        target = page.parent / name if name else page
        assert target.exists()
        assert not anchor or anchor in anchors(target), f"{name}#{anchor}"


def test_the_readme_lists_every_page_and_the_api_page_every_name():
    assert [page.name for page in PAGES[1:] if str(page.relative_to(ROOT)) not in PAGES[0].read_text("utf-8")] == []
    api = (ROOT / "docs" / "reference" / "api.md").read_text("utf-8")
    names = [name for module in (ml, ml.layouts, ml.frameworks, ml.evaluation) for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", api)] == []
