from maskloom.storage import cache
from tests.support import move_cache


def test_an_entry_with_any_bit_flipped_or_cut_anywhere_is_not_used(tmp_path, monkeypatch):
    move_cache(monkeypatch, "test", tmp_path)
    cache.store("test", "key", b"content")
    (entry,) = tmp_path.iterdir()
    whole = entry.read_bytes()
    number = int.from_bytes(whole, "big")
    flipped = [(number ^ 1 << bit).to_bytes(len(whole), "big") for bit in range(8 * len(whole))]
    for damaged in [*flipped, *(whole[:end] for end in range(len(whole)))]:
        entry.write_bytes(damaged)
        assert cache.load("test", "key") is None
    assert cache.cached("test", "key", lambda: b"made") == cache.cached("test", "key", bytes) == b"made"


def test_an_entry_under_anothers_name_is_not_used(tmp_path, monkeypatch):
    move_cache(monkeypatch, "test", tmp_path)
    cache.store("test", 1, b"one")
    cache.entry_path("test", 1).rename(cache.entry_path("test", 2))
    assert cache.load("test", 2) is None
