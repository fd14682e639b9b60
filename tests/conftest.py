import gc
import os

from hypothesis import HealthCheck, settings

# Inherited by the processes that tests start. Kernels check no bounds otherwise.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")

# A forked child must not collect earlier tests' garbage: Paddle's executor would crash, joining threads that are gone.
os.register_at_fork(after_in_child=gc.freeze)

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")

SLOW_FILES = {
    "test_docs.py",
    "test_examples.py",
    "test_faults.py",
    "test_train.py",
    "test_train_on_two_ranks.py",
    "test_two_ranks.py",
}


def pytest_collection_modifyitems(items):
    """Slow files go first, so that no worker is left alone with one at the end."""
    items.sort(key=lambda item: item.path.name not in SLOW_FILES)
    gc.freeze()  # or each full collection would walk all that the frameworks have imported


def pytest_make_parametrize_id(val, argname):
    """Workers must agree on the tests' names, and compressed bytes hold the time of day."""
    return argname if isinstance(val, bytes) else None
