"""The model that a run started from. A run's folder names no path, so a local one is noted in this machine's cache."""

import os
from contextlib import suppress
from pathlib import Path

from maskloom.errors import InputError, warn
from maskloom.storage import cache

_KIND = "bases"


def _stamp(folder: str | os.PathLike[str]) -> str:
    """Changes when a model is saved there again, but not when its folder is moved."""
    files = [*Path(folder).glob("*model*.safetensors"), *Path(folder).glob("pytorch_model*.bin")]
    return repr(sorted((path.name, path.stat().st_size, path.stat().st_mtime_ns) for path in files))


def remember_base(run: str | os.PathLike[str], base: str) -> None:
    if os.path.isdir(base):
        cache.store(_KIND, _stamp(run), _stamp(base).encode() + b"\0" + os.fsencode(os.path.abspath(base)))


def base_of(run: str) -> str | None:
    """The folder that `run` was trained from, if it is as it was. Or else the hub model that its card names."""
    from huggingface_hub.repocard import metadata_load

    from maskloom.models.loading import find_file

    if not Path(run, ".maskloom-run").is_dir():
        return None
    if not Path(run, "config.json").exists():
        raise InputError(f"{run}: has not finished. Finish it, or give one of the folders in its checkpoints/.")
    stamp, _, folder = (cache.load(_KIND, _stamp(run)) or b"").partition(b"\0")
    if folder and stamp.decode() == _stamp(os.fsdecode(folder)):
        return os.fsdecode(folder)
    with suppress(Exception):  # a card may be missing, or hold anything
        name = metadata_load(Path(run, "README.md"))["base_model"]
        if find_file(name, "config.json"):
            return str(name)
    warn(
        f"{run}: no model that it started from can be found, so it is scored alone. To compare it, name one before it."
    )
    return None
