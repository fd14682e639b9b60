import gzip
import os
from concurrent.futures import ThreadPoolExecutor

import numpy as np
import pytest

import maskloom as ml
from maskloom.formats import derived
from tests import toy
from tests.formats import naive
from tests.formats.support import as_rows
from tests.support import move_cache

pytestmark = pytest.mark.usefixtures("cache_everything")
ROWS = naive.bert_rows(12)


def entries(root):
    return {path: path.stat().st_mtime_ns for path in root.glob("*/*")}


@pytest.mark.parametrize("name", naive.WRITERS)
def test_an_entry_is_reused_until_it_or_its_file_changes(tmp_path, cache_root, name):
    path, write = tmp_path / name, naive.WRITERS[name]
    write(path, ROWS)
    before, first = path.stat(), ml.open(path, toy.tokenizer())
    made = entries(cache_root)
    assert as_rows(ml.open(path, toy.tokenizer())) == as_rows(first) == ROWS
    assert entries(cache_root) == made != {}

    write(path, ROWS[::-1])
    os.utime(path, ns=(before.st_atime_ns, before.st_mtime_ns))
    assert as_rows(ml.open(path, toy.tokenizer())) == ROWS[::-1]
    (entry,) = entries(cache_root)

    os.truncate(entry, entry.stat().st_size - 8)
    assert as_rows(ml.open(path, toy.tokenizer())) == ROWS[::-1]


def test_of_many_openers_one_decodes(tmp_path):
    (tmp_path / "a").write_bytes(b"a")
    calls = []

    def make():
        calls.append(1)
        return [bytes(1 << 20)] * 8

    with ThreadPoolExecutor(4) as pool:
        sizes = set(pool.map(lambda _: len(derived.derived(tmp_path / "a", "content", make)), range(4)))
    assert (sizes, calls) == ({8 << 20}, [1])


def test_without_a_cache_only_files_that_need_decoding_fail(tmp_path, monkeypatch):
    move_cache(monkeypatch, "records", None)
    naive.write_tfrecord(tmp_path / "a", ROWS)
    assert as_rows(ml.open(tmp_path / "a")) == ROWS
    (tmp_path / "b").write_bytes(gzip.compress((tmp_path / "a").read_bytes()))
    with pytest.raises(ml.DataError, match="MASKLOOM_CACHE"):
        ml.open(tmp_path / "b")


def test_the_digest_of_large_data_sees_its_size_its_ends_and_any_shift():
    data = np.zeros(derived.WHOLE_DIGEST_BYTES + 1, np.uint8)
    digests = {derived.content_digest([data]), derived.content_digest([data[1:]])}
    for changed in (slice(1), slice(-1, None), slice(1 << 20, 1 << 21)):
        data[changed] += 1
        digests.add(derived.content_digest([data]))
    assert len(digests) == 5
