import pytest

from maskloom.formats import cache


@pytest.fixture(autouse=True)
def cache_root(tmp_path_factory, monkeypatch):
    """A cache of this test's own. Setting MASKLOOM_CACHE would move the compiled kernels too."""
    root = tmp_path_factory.mktemp("cache")
    monkeypatch.setattr(cache, "cache_folder", lambda name: root)
    return root


@pytest.fixture
def cache_everything(monkeypatch):
    monkeypatch.setattr(cache, "MIN_CACHED_BYTES", 0)
