import pytest

from maskloom.formats import derived
from tests.support import move_cache


@pytest.fixture(autouse=True)
def cache_root(tmp_path_factory, monkeypatch):
    """A cache of this test's own."""
    root = tmp_path_factory.mktemp("cache")
    move_cache(monkeypatch, "records", root)
    return root


@pytest.fixture
def cache_everything(monkeypatch):
    monkeypatch.setattr(derived, "MIN_CACHED_BYTES", 0)
