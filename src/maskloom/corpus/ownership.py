"""What corpora and exports both ask of the folder that they are written to."""

import os
from pathlib import Path
from typing import Any

from maskloom.errors import DataError, OptionError


def output_path(output: Any) -> Path:
    if not isinstance(output, str | os.PathLike) or not os.fspath(output) or "://" in os.fspath(output):
        raise OptionError(f"output={output!r} must be the path of a folder on a mounted file system.")
    return Path(os.path.abspath(os.path.expanduser(output)))


def names_in(folder: Path) -> set[str]:
    """Without what the system itself leaves in an empty folder."""
    return set(os.listdir(folder)) - {"lost+found", ".DS_Store"}


def not_ours(folder: object, names: set[str], kind: str) -> DataError:
    return DataError(
        f"{folder}: holds files that are not {kind}, such as {min(names)!r}, and those are never overwritten. "
        "Choose a new or empty folder."
    )
