"""A tokenizer's files on the Hugging Face hub."""

from contextlib import suppress
from pathlib import Path

import huggingface_hub
from huggingface_hub import constants

from maskloom.errors import InputError, warn
from maskloom.storage import cache
from maskloom.storage.remote.retries import answer_behind, interruption_behind, with_retries


class HubRepository:
    """Serves files from the local hub cache, and asks the hub only about files that it has no answer for."""

    def __init__(self, name: str) -> None:
        self.name = name
        # The cache's layout is documented. Reading it here saves importing an HTTP client.
        self._cache = Path(constants.HF_HUB_CACHE, "models--" + name.replace("/", "--"))
        self._found_any = False

    def find(self, file: str) -> Path | None:
        """The file, or None if the repository is known not to have it. If that can't be found out, warns or raises."""
        if commit := self._commit():
            path = self._cache / "snapshots" / commit / file
            if path.is_file():
                self._found_any = True
                return path
            noted = cache.load("absent", (self.name, commit, file)) is not None
            if noted or (self._cache / ".no_exist" / commit / file).exists():
                return None
        try:
            path = with_retries(lambda: self._download(file), "the hub", first=True)
        except Exception as error:
            self._explain_absence(file, error)
            return None
        self._found_any = True
        return path

    def _download(self, file: str) -> Path:
        try:
            return Path(huggingface_hub.hf_hub_download(self.name, file))
        except Exception as error:
            if interruption := interruption_behind(error):
                raise interruption from None
            raise

    def _explain_absence(self, file: str, error: Exception) -> None:
        answer = answer_behind(error)
        if answer and answer.status == 404:
            # The hub's cache remembers a missing file only where the server is the hub itself, not a mirror.
            cache.store("absent", (self.name, self._commit(), file), b"")
        elif self._found_any and constants.HF_HUB_OFFLINE:
            warn(
                f"tokenizer {self.name!r}: offline, and {file} is not in the hub cache. If the hub has that file, it "
                "may name other special tokens. Load the tokenizer once online."
            )
        else:
            reason = str(error.__cause__ or error).strip().partition("\n")[0]
            raise InputError(
                f"tokenizer {self.name!r} is no file or folder here, and its {file} could not be fetched from the hub "
                f"({reason}). Check the name, the network and your access, or give a local folder."
            ) from error

    def _commit(self) -> str:
        with suppress(OSError, ValueError):
            return (self._cache / "refs" / "main").read_text().strip()
        return ""
