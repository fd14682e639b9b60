import os
import subprocess
import sys

import pytest

import maskloom as ml
from maskloom.storage.walking import find_files
from tests.inputs.reading import saved
from tests.support import ROOT


def names(given):
    return [file.name for match in find_files(given, lambda folder: folder.endswith("out")) for file in match.files]


def test_a_folder_is_read_in_the_order_of_whole_paths_and_through_links(tmp_path, monkeypatch):
    monkeypatch.chdir(tmp_path)
    for name in ("d/a/10", "d/a/2", "d/a.txt", "d/a/_metadata", "d/out/1", "d/x.index", "elsewhere/1"):
        saved(tmp_path, name, "text")
    os.symlink("../elsewhere", "d/link")
    os.symlink("..", "d/a/loop")
    os.mkfifo("d/pipe")
    assert names("d") == ["d/a.txt", "d/a/2", "d/a/10", "d/link/1", "d/x.index"]
    assert names("d/*/1") == ["d/link/1"]


@pytest.mark.parametrize("target", ["gone", "link"])
def test_a_link_that_leads_nowhere_is_reported(tmp_path, target):
    (tmp_path / "link").symlink_to(target)
    with pytest.raises(ml.InputError, match="link: can't be read"):
        names(str(tmp_path))


def test_opening_a_corpus_does_not_import_fsspec():
    program = "import sys, maskloom; maskloom.open(sys.argv[1]); assert 'fsspec' not in sys.modules"
    subprocess.run([sys.executable, "-c", program, ROOT / "tests/compatibility/v1/corpus"], check=True)
