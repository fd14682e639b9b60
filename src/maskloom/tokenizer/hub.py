"""A tokenizer's files on the Hugging Face hub."""

from contextlib import suppress
from pathlib import Path
from urllib.parse import quote

import huggingface_hub

from maskloom.errors import InputError
from maskloom.files import cache_folder


class HubRepository:
    """Serves files from the local hub cache, and asks the hub only about files that it has no answer for."""

    def __init__(self, name: str) -> None:
        self.name = name
        self.commit: str | None = None

    def find(self, file: str) -> Path | None:
        """The file, or None if the repository is known not to have it. Not knowing is an error."""
        try:
            path = self._find(file)
        except Exception as error:
            if _status(error) == 404:
                with suppress(OSError):
                    if note := self._absence_note(file):
                        note.touch()
                return None
            # Offline by choice, the cache is the repository, as it is for transformers.
            if self.commit and huggingface_hub.constants.HF_HUB_OFFLINE:
                return None
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"tokenizer {self.name!r} is no file or folder here, and its {file} could not be fetched from the hub "
                f"({reason}). Check the name, the network and your access, or give a local folder."
            ) from error
        if path is not None:
            self.commit = path.parent.name
        return path

    def _find(self, file: str) -> Path | None:
        cached = huggingface_hub.try_to_load_from_cache(self.name, file)
        if isinstance(cached, str):
            return Path(cached)
        note = self._absence_note(file)
        if cached is not None or (note and note.exists()):
            return None
        return Path(huggingface_hub.hf_hub_download(self.name, file))

    def _absence_note(self, file: str) -> Path | None:
        """The hub's own cache remembers a missing file only where the server is the hub itself, not a mirror."""
        folder = cache_folder("absent") if self.commit else None
        return folder / quote(f"{self.name}@{self.commit}@{file}", safe="@") if folder else None


def _status(error: BaseException | None) -> int | None:
    """The HTTP status behind an error, if a server answered."""
    while error is not None:
        if status := getattr(getattr(error, "response", None), "status_code", None):
            return int(status)
        error = error.__cause__
    return None
