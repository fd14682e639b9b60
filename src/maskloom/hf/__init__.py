"""For Hugging Face models: a Trainer for loaders, a faster loss, attention for packed rows, and a check of packing."""

from maskloom.errors import MissingExtraError, import_extra

for _module in ("torch", "accelerate"):
    import_extra(_module, "hf")

_version = import_extra("transformers", "hf").__version__
if int(_version.split(".")[0]) < 5:
    raise MissingExtraError(
        f'ml.hf needs transformers 5, and {_version} is installed. In a checkout of maskloom, run: pip install ".[hf]"'
    )

from maskloom.hf.checks import check_packing, loss  # noqa: E402
from maskloom.hf.trainer import Trainer  # noqa: E402
from maskloom.models.attention import use_packed_attention  # noqa: E402

__all__ = ["Trainer", "check_packing", "loss", "use_packed_attention"]
