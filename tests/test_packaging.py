"""Installed as a user would: from a wheel or from git, outside the checkout."""

import json
import os
import shutil
import subprocess
import sys
from importlib.metadata import version

import pytest

from tests.support import BERT, PROSE, ROOT

JOB = """
import importlib.util, maskloom as ml
assert importlib.util.find_spec("torch") is None
corpus = ml.open("text.corpus")
print(ml.__file__, sum((batch["labels"] != -100).sum() for batch in ml.Loader(corpus, 64, 4)))
for framework in ("torch", "jax", "paddle"):
    try:
        ml.Loader(corpus, framework=framework)
    except ml.MissingExtraError as error:
        print(error)
"""


def run(*command, **options):
    result = subprocess.run(list(map(str, command)), capture_output=True, text=True, timeout=600, **options)
    assert result.returncode == 0, result.stderr
    return result.stdout


@pytest.fixture(scope="module")
def checkout(tmp_path_factory):
    """A repository of today's working tree."""
    folder = tmp_path_factory.mktemp("checkout")
    shutil.copytree(ROOT / "src", folder / "src", ignore=shutil.ignore_patterns("__pycache__"))
    for name in ("pyproject.toml", "README.md", "LICENSE"):
        shutil.copy(ROOT / name, folder)
    git = (
        "git",
        "-C",
        folder,
        "-c",
        "user.name=test",
        "-c",
        "user.email=test@example.invalid",
        "-c",
        "commit.gpgsign=false",
    )
    for arguments in (["init", "-q"], ["add", "."], ["commit", "-qm", "test"]):
        run(*git, *arguments)
    return folder


def new_environment(tmp_path_factory):
    folder = tmp_path_factory.mktemp("environment")
    run(sys.executable, "-m", "venv", folder)
    return folder


@pytest.fixture(scope="module")
def environment(tmp_path_factory):
    return new_environment(tmp_path_factory)


@pytest.fixture(scope="module")
def environment_for_torch(tmp_path_factory):
    return new_environment(tmp_path_factory)


def install(source, checkout, python, folder, extras="", *others):
    url = f"git+file://localhost{checkout}"  # with a name before it, pip 23 needs a host
    if source == "wheel":
        run(python, "-m", "pip", "wheel", "-q", "--no-deps", "-w", folder, checkout)
        url = next(folder.glob("maskloom-*.whl")).as_uri()
    run(python, "-m", "pip", "uninstall", "-qy", "maskloom")
    run(python, "-m", "pip", "install", "-q", "--no-compile", f"maskloom{extras} @ {url}", *others)


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.interop
def test_an_install_makes_batches_without_torch_or_a_folder_to_write(source, checkout, environment, tmp_path):
    python = environment / "bin" / "python"
    install(source, checkout, python, tmp_path)
    (package,) = environment.glob("lib/*/site-packages/maskloom")
    assert (package / "py.typed").exists() and (package / "__init__.pyi").exists()
    # Permissions don't bind root, but nobody can make a folder where a file stands.
    for init in package.rglob("__init__.py"):
        (init.parent / "__pycache__").touch()
    installed = sorted(package.rglob("*"))
    (tmp_path / "text.jsonl").write_text("".join(json.dumps({"text": text}) + "\n" for text in PROSE[:20]))
    variables = {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}
    if source == "git":  # nor is there any cache folder
        variables["MASKLOOM_CACHE"] = str(tmp_path / "text.jsonl" / "cache")
    options = {"cwd": tmp_path, "env": {**variables, "TMPDIR": str(tmp_path)}}
    run(environment / "bin" / "maskloom", "build", "text.jsonl", "-o", "text.corpus", "--tokenizer", BERT, **options)
    first, *missing = run(python, "-c", JOB, **options).splitlines()
    assert first.split()[0] == str(package / "__init__.py")
    assert int(first.split()[1]) > 1000
    assert [line.split("run: ")[1] for line in missing] == [
        f'pip install ".[{name}]"' for name in ("torch", "jax", "paddle")
    ]
    assert sorted(package.rglob("*")) == installed
    for blocker in package.rglob("__pycache__"):
        blocker.unlink()


@pytest.mark.parametrize("source", ["wheel", "git"])
@pytest.mark.interop
def test_an_install_does_the_readmes_job(source, checkout, environment_for_torch, tmp_path):
    programs = environment_for_torch / "bin"
    install(source, checkout, programs / "python", tmp_path, "[compare]", f"torch=={version('torch').split('+')[0]}")
    for number, text in enumerate(dict.fromkeys(PROSE)):
        (folder := tmp_path / ("novels" if number % 4 else "unseen")).mkdir(exist_ok=True)
        (folder / f"{number}.txt").write_text(text, "utf-8")
    options = {"cwd": tmp_path, "env": {name: value for name, value in os.environ.items() if name != "PYTHONPATH"}}
    train = "train distilbert/distilbert-base-uncased novels/ -o run --tokens 20K --seq-len 128"
    run(programs / "maskloom", *train.split(), **options)
    compare = "compare run --text new=unseen/ --words 100 --json"
    compared = json.loads(run(programs / "maskloom", *compare.split(), **options))
    assert compared["models"] == ["distilbert/distilbert-base-uncased", "run"]
    before, after = compared["scores"]["new"]["values"]
    assert after < before
