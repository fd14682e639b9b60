import gzip
import re
import subprocess

import pytest

import maskloom as ml
from tests.inputs.reading import read, saved


def test_the_advice_on_one_cp1252_file_converts_it_and_harms_no_other(tmp_path):
    odd = saved(tmp_path, "it's $HOME.txt", "Sold for £7.".encode("cp1252"))
    saved(tmp_path, "it's $HOME.utf8.txt", "Sold for £8.")
    with pytest.raises(ml.InputError) as caught:
        read(tmp_path)
    assert "--encoding cp1252" not in str(caught.value)
    subprocess.run(re.search("`(iconv .*)`", str(caught.value))[1], shell=True, check=True)
    assert odd.read_bytes() == b"Sold for \xa37."
    odd.unlink()
    assert sorted(read(tmp_path).texts) == ["Sold for £7.", "Sold for £8."]


def test_iconv_is_not_advised_on_compressed_bytes(tmp_path):
    with pytest.raises(ml.InputError, match=r"unpacked file\. Then `iconv -f cp1252 -t utf-8 < FILE "):
        read(saved(tmp_path, "a.txt.gz", gzip.compress(b"\xa37")))


def test_converting_is_not_advised_where_the_given_encoding_would_garble_the_copy(tmp_path):
    with pytest.raises(ml.InputError) as caught:
        read(saved(tmp_path, "a.txt", b"\x81"), encoding="cp1252")
    assert "UTF-8" not in str(caught.value)
