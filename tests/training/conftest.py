import gc

import pytest


@pytest.fixture(autouse=True, scope="module")
def quick_garbage_collection():
    """Trainer collects garbage in every run, which takes most of a second once the frameworks are imported."""
    gc.freeze()
    yield
    gc.unfreeze()
