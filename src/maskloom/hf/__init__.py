"""Hugging Face's Trainer, for maskloom's loaders."""

from maskloom.errors import import_extra

for _module in ("torch", "accelerate", "transformers"):
    import_extra(_module, "hf")

from maskloom.hf.trainer import Trainer  # noqa: E402

__all__ = ["Trainer"]
