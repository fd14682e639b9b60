"""Comparing models, and tools for quantizing one: calibration data, last-token accuracy, latency and throughput."""

import lazy_loader as _lazy_loader

# `__init__.pyi` lists the names. The command line reads `compare`'s options, and must not wait for the rest.
__getattr__, __dir__, __all__ = _lazy_loader.attach_stub(__name__, __file__)
