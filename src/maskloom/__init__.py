"""Text in, training batches out, for masked and causal language models."""

import lazy_loader as _lazy_loader

from maskloom.__about__ import __version__ as __version__

# `__init__.pyi` lists the names. Each loads on first use, so that importing the package costs neither NumPy nor Numba.
__getattr__, __dir__, _names = _lazy_loader.attach_stub(__name__, __file__)
# `import *` leaves the submodules out, since `hf` needs an extra.
__all__ = [name for name in _names if name not in ("evaluation", "frameworks", "hf", "layouts")]
