import dataclasses
import re

import pytest
import typer

import maskloom as ml
from maskloom.cli import app
from maskloom.recipe import KINDS, Recipe
from tests import toy
from tests.cli.test_commands import run


def test_the_version_is_printed():
    assert run("--version") == f"maskloom {ml.__version__}\n"


@pytest.mark.parametrize("command", typer.main.get_command(app).commands)
def test_help_shows_no_python_types_and_a_recipe_command_lists_its_keys(command):
    text = run(command, "--help")
    assert not re.search(r"<(list|str|int|float|path)|None|[{}]", text)
    if command not in ("build", "merge", "verify", "eval", "compare", "scan"):
        assert all(word in text for word in ("objective.rate=0.15", "--seq-len N", "--batch-size N"))


def test_the_listed_keys_are_all_there_are():
    keys = {field.name for field in dataclasses.fields(Recipe)}
    for name in ("rows", "objective"):
        kinds = {kind: options for kind, options in KINDS[name].items() if kind != "custom"}
        keys |= {f"{name}.{field.name}" for options in kinds.values() for field in dataclasses.fields(options)}
        keys |= {*kinds, f"{name}.kind"}
    listed = set(re.findall(r"[\w.]+", run("show", "--help").partition("Recipe keys, as")[2]))
    assert keys | set(KINDS["layout"]) <= listed
    assert {key for key in listed if key.startswith(("rows.", "objective."))} <= keys


@pytest.mark.parametrize("command", [["show"], ["stats"], ["plan", "--num-epochs", 1]])
def test_the_size_flags_are_the_size_keys(command):
    command = [*command, toy.sample().path]
    flags = run(*command, "--seq-len", 24, "--batch-size", 3)
    assert flags == run(*command, "seq_len=24", "batch_size=3") != run(*command, "batch_size=3")
