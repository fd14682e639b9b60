"""Release 1 itself, taken from git history, stores things. Today's code opens them and carries on."""

import io
import json
import os
import shutil
import subprocess
import sys
import tarfile
from pathlib import Path

import pytest

import maskloom as ml
from tests.compatibility import program
from tests.support import ROOT

RELEASE_1 = "fc453bc"

pytestmark = [pytest.mark.interop, pytest.mark.filterwarnings("ignore::maskloom.DataWarning")]


@pytest.fixture(scope="module")
def stored(tmp_path_factory):
    command = ["git", "-C", ROOT, "archive", RELEASE_1, "src"]
    if not shutil.which("git") or (archive := subprocess.run(command, capture_output=True)).returncode:
        pytest.skip(f"needs commit {RELEASE_1} from git history, which this checkout does not have")
    release, folder = tmp_path_factory.mktemp("release"), tmp_path_factory.mktemp("stored")
    with tarfile.open(fileobj=io.BytesIO(archive.stdout)) as source:
        source.extractall(release, filter="data")
    # Its own cache, so that today's code must recognise inputs by reading them. Unoptimised kernels compile sooner.
    variables = {"PYTHONPATH": str(release / "src"), "MASKLOOM_CACHE": str(release / "cache"), "NUMBA_OPT": "0"}
    subprocess.run([sys.executable, program.__file__], cwd=folder, env=os.environ | variables, check=True)
    assert Path(json.loads((folder / "saved.json").read_text())["package"]).is_relative_to(release)
    return folder


@pytest.fixture
def saved(stored, monkeypatch):
    monkeypatch.chdir(stored)
    return json.loads(Path("saved.json").read_text())


def files_in(folder):
    return {path: path.stat().st_mtime_ns for path in Path(folder).rglob("*") if path.is_file()}


@pytest.mark.parametrize("name", program.RECIPES)
def test_its_states_resume_on_the_same_batches(saved, name):
    loader, run = program.RECIPES[name](), saved["runs"][name]
    loader.load_state_dict(run["state"])
    assert program.next_batches(loader) == run["batches"]


@pytest.mark.parametrize("name", [*program.BUILDS, "merged"])
def test_a_rerun_finds_its_builds_finished(saved, name):
    before = files_in(name)
    corpus = program.merge() if name == "merged" else program.build(name)
    assert files_in(name) == before
    assert corpus.digest == ml.open(name).digest


@pytest.mark.parametrize("name", [name for name in program.BUILDS if name != "appended"])
def test_the_same_inputs_give_the_same_corpus(saved, name, tmp_path):
    inputs, options = program.BUILDS[name]
    today = ml.build(inputs, tmp_path / name, **{"tokenizer": "vocab.txt", **options})
    assert today.digest == saved["digests"][name]
    assert list(map(today.origin, range(len(today)))) == list(map(ml.open(name).origin, range(len(today))))
