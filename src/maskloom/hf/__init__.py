"""Hugging Face's Trainer for maskloom's loaders, and a check that a model can take packed rows."""

from maskloom.errors import MissingExtraError, import_extra

for _module in ("torch", "accelerate"):
    import_extra(_module, "hf")

_version = import_extra("transformers", "hf").__version__
if int(_version.split(".")[0]) < 5:
    raise MissingExtraError(
        f'ml.hf needs transformers 5, and {_version} is installed. In a checkout of maskloom, run: pip install ".[hf]"'
    )

from maskloom.hf.packing_check import check_packing  # noqa: E402
from maskloom.hf.trainer import Trainer  # noqa: E402

__all__ = ["Trainer", "check_packing"]
