import os

from hypothesis import HealthCheck, settings

# Inherited by the processes that tests start. Kernels check no bounds otherwise.
os.environ.setdefault("NUMBA_BOUNDSCHECK", "1")
os.environ.setdefault("TOKENIZERS_PARALLELISM", "false")
os.environ.setdefault("OMP_NUM_THREADS", "1")

settings.register_profile(
    "seeded", derandomize=True, deadline=None, database=None, max_examples=60, suppress_health_check=list(HealthCheck)
)
settings.load_profile("seeded")
