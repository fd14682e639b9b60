"""The manual's code runs, its commands work, and its links lead somewhere."""

import json
import re
import shlex
import shutil

import pytest
from typer.testing import CliRunner

import maskloom as ml
from maskloom.cli import app
from tests.support import BERT, PROSE, ROOT

PAGES = [ROOT / "README.md", *sorted((ROOT / "docs").glob("*.md"))]
RUN_ELSEWHERE = {"migrating.md"}
"""Pages whose code has tests of its own, which also check what it makes."""


def blocks(page):
    return re.findall(r"^```(\w*)\n(.*?)^```", page.read_text("utf-8"), re.M | re.S)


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


@pytest.mark.parametrize("page", [page for page in PAGES if page.name not in RUN_ELSEWHERE], ids=lambda page: page.name)
def test_a_pages_code_runs(page, readers_folder, tmp_path, monkeypatch):
    monkeypatch.chdir(shutil.copytree(readers_folder, tmp_path / "reader"))
    namespace = {}
    for language, code in blocks(page):
        if language == "python":
            exec(compile(code, page.name, "exec"), namespace)
        elif language == "yaml":
            (tmp_path / "reader" / code.split()[1]).write_text(code)
        # Other commands need files or machines that a reader has and a test has not.
        for command in re.findall(
            r'^maskloom (\w+ (?:wiki\.corpus|"wiki/\*\.jsonl"|--config).*)', code.replace("\\\n", ""), re.M
        ):
            result = CliRunner().invoke(app, shlex.split(command, comments=True), catch_exceptions=False)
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
    assert [page.name for page in PAGES[1:] if f"docs/{page.name}" not in PAGES[0].read_text("utf-8")] == []
    api = (ROOT / "docs" / "api.md").read_text("utf-8")
    names = [name for module in (ml, ml.layouts, ml.frameworks, ml.evaluation) for name in module.__all__]
    assert [name for name in names if not re.search(rf"\b{name}\b", api)] == []
