"""A program that built its corpus with release 0.2 finds it finished, though today's rules would build another."""

import json
from pathlib import Path

import pytest

import maskloom as ml
from maskloom.corpus.manifest import seal
from tests import toy
from tests.compatibility.earlier_builds import CASES, build, write

BUILDS = json.loads(Path(__file__).with_name("v2").joinpath("builds.json").read_text())


def stored(record, folder):
    """A corpus that no case's inputs give, under the record of a build by release 0.2."""
    corpus = ml.build([{"text": "w20 w21."}], folder, tokenizer=toy.tokenizer(), progress=False)
    manifest = {name: value for name, value in corpus.manifest.items() if name != "checksum"}
    (folder / "manifest.json").write_bytes(seal(manifest | {"builds": [record]}))
    return corpus.digest


@pytest.mark.parametrize("case", CASES)
def test_a_rerun_returns_the_stored_corpus_until_an_input_changes(case, tmp_path):
    inputs, digest = write(case, tmp_path / "in"), stored(BUILDS[case], tmp_path / "out")
    for options in ({}, {"append": True}, {"overwrite": True}, {"part": (0, 2)}):
        assert build(case, inputs, tmp_path / "out", **options).digest == digest
    changed = max(inputs.iterdir())
    if changed.suffix == ".gz":
        changed = min(inputs.iterdir())
    changed.write_bytes(changed.read_bytes().replace(b"w1", b"w2"))
    with pytest.raises(ml.DataError, match="built from other inputs"):
        build(case, inputs, tmp_path / "out")


def test_a_setting_that_a_build_does_not_list_had_its_old_default(tmp_path):
    case = "splits and a key"
    inputs, _ = write(case, tmp_path / "in"), stored(BUILDS[case], tmp_path / "out")
    with pytest.raises(ml.DataError, match="built with special_tokens='text', not 'keep'"):
        build(case, inputs, tmp_path / "out", special_tokens="keep")


def test_a_build_in_a_new_folder_follows_todays_rules(tmp_path):
    case = "splits and a key"
    assert BUILDS[case]["account"]["kept"] == 4
    assert len(build(case, write(case, tmp_path / "in"), tmp_path / "out")) == 2
