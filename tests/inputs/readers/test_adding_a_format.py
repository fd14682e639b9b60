import re
import subprocess
import sys

import pytest

import maskloom as ml
from maskloom.inputs.fields import row_of
from maskloom.inputs.input_chunks import Gatherer
from maskloom.inputs.reading import BadRecord, Reading
from tests import toy
from tests.support import ROOT


def test_the_manuals_one_file_and_one_line_add_a_format(tmp_path):
    section = (ROOT / "docs/reference/architecture.md").read_text().split("## Adding an input format")[1]
    code, line = re.search(r"```python.*?\n(.*?)```.*?`(\"verses\": .*?)`", section, re.S).groups()
    (tmp_path / "verses.py").write_text(code)
    (tmp_path / "poems").mkdir()
    (tmp_path / "poems/a.verses").write_bytes(b"w20 w21 / w22 / \xff / w23 | w24")
    (tmp_path / "poems/README.md").write_text("Left out, as it is beside any other file of records.")
    (tmp_path / "vocab.txt").write_text("\n".join(toy.VOCABULARY))
    program = f"""
from maskloom.inputs import readers
readers.__path__.append(".")
readers.FORMATS |= {{{line}}}
from maskloom.cli import app
app(["build", "--help"], standalone_mode=False)
app("build poems -o corpus --tokenizer vocab.txt --on-error skip".split(), standalone_mode=False)
"""
    shown = subprocess.check_output([sys.executable, "-c", program], cwd=tmp_path, text=True)
    assert re.search(r"ids,\W+verses", shown)
    corpus = ml.open(tmp_path / "corpus")
    account = corpus.manifest["builds"][0]["account"]
    assert [len(document) for document in corpus] == [2, 1]
    assert (account["files"], account["skipped"]) == ({"as verses": 1}, {"bad encoding": 1, "bad verse": 1})


def test_a_reader_that_gives_up_partway_is_never_skipped():
    def records():
        yield 1, "w20"
        raise BadRecord("bad verse", "this makes no sense.")

    with pytest.raises(ml.InputError, match=r"after a\.verses:1: this makes no sense"):
        list(Gatherer("a.verses", Reading(on_error="skip")).chunks(records(), row_of, 1 << 20))
