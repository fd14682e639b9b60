"""A folder at a URL, and its small files, which are read whole."""

import logging
import posixpath
import re
from collections.abc import Callable, Iterator, Mapping
from functools import cache, cached_property, partial
from pathlib import Path
from typing import Any, TypeVar

from maskloom.errors import DataError, InputError, OptionError
from maskloom.storage.download import ATTEMPTS, Interruption, NoSuchFile, with_retries
from maskloom.storage.files import checksum
from maskloom.storage.parallel import about_to_wait
from maskloom.storage.range_cache import DEFAULT_LIMIT, RangeCache, checked_limit, range_cache
from maskloom.storage.remote import file_system, open_download
from maskloom.storage.urls import is_web, public_name

log = logging.getLogger("maskloom")

REQUESTS = 64
"""The most requests that one read has open at once."""
_STREAMED_BYTES = 1 << 25
_TO_THE_END = 1 << 50

Checked = TypeVar("Checked")


class RemoteFolder:
    def __init__(self, url: str, options: Mapping[str, Any] | None = None, cache_limit: object = None) -> None:
        if not isinstance(options, Mapping | None):
            raise OptionError("storage_options must be a mapping of the options of the URL's fsspec file system.")
        self._options = dict(options or {})
        if is_web(url) and self._options.keys() - {"headers"}:
            raise OptionError("the only storage option of a web address is `headers`. Leave the others out.")
        if url.startswith(("s3://", "s3a://")):  # the S3 client allows only 10 connections by default
            given = self._options.get("config_kwargs", {})
            self._options["config_kwargs"] = {"max_pool_connections": REQUESTS, **given}
        path = re.split(r"[?#]", url)[0] if is_web(url) else url
        self._query = url[len(path) :]
        self._url = path.removesuffix("/manifest.json").rstrip("/")
        self.name = public_name(self._url)
        self.limit = checked_limit(DEFAULT_LIMIT if cache_limit is None else cache_limit)

    def __getstate__(self) -> dict[str, Any]:
        return {name: value for name, value in self.__dict__.items() if name != "cache"}

    @cached_property
    def cache(self) -> RangeCache:
        return range_cache(self.limit)

    def _url_of(self, name: str) -> str:
        return f"{self._url}/{name}{self._query}"

    def download(self, name: str, start: int = 0, end: int = _TO_THE_END) -> bytes:
        """The bytes from `start` up to `end`, or to the file's end if that comes first. They are not checked."""
        about_to_wait()
        url = self._url_of(name)
        if not is_web(url):
            return with_retries(partial(self._from_store, url, start, end), f"{self.name}/{name}")
        with open_download(url, self._options.get("headers")) as download:
            data = download.read_range(start, end)
            if getattr(download, "ignores_ranges", False):
                _warn_of_whole_files(self.name)
            return data

    def _from_store(self, url: str, start: int, end: int) -> bytes:
        with file_system(url, self._options) as (system, path):
            try:
                return bytes(
                    system.cat_file(path) if end == _TO_THE_END else system.cat_file(path, start=start, end=end)
                )
            except (FileNotFoundError, PermissionError, IsADirectoryError, NotADirectoryError):
                raise
            except (OSError, EOFError) as error:
                raise Interruption(f"the request failed: {type(error).__name__}") from None

    def optional(self, name: str) -> bytes | None:
        try:
            return self.download(name)
        except NoSuchFile:
            return None

    def checked(self, name: str, attempt: Callable[[], Checked | None]) -> Checked:
        """Call `attempt` until it gives a result. It returns None for bytes that fail their checksum."""
        problem = "does not match its checksums"
        try:
            for _ in range(ATTEMPTS):
                if (result := attempt()) is not None:
                    return result
        except NoSuchFile:
            problem = "is missing"
        except InputError as error:
            raise DataError(f"{error} What was fetched stays in the cache.") from error.__cause__
        raise DataError(
            f"{self.name}/{name}: {problem}, so the corpus is damaged, or has changed since it was opened. Open it "
            "again. If `maskloom verify` fails too, upload it again."
        )

    def whole(self, name: str, expected: str) -> bytes:
        """All of a small file, through the cache, checked against the `expected` checksum."""

        def if_sound(data: bytes) -> bytes | None:
            return data if checksum(data) == expected else None

        return self.made_once(expected, lambda: self.checked(name, lambda: if_sound(self.download(name))))

    def made_once(self, identity: str, make: Callable[[], bytes]) -> bytes:
        """The result of `make`, cached under `identity`. The first process to ask makes it, while others wait."""
        key = checksum(identity.encode())

        def stored() -> bytes | None:
            data = self.cache.get_whole(key)
            return data[32:] if data[:32] == checksum(key.encode() + data[32:]).encode() else None

        if (content := stored()) is None:
            with self.cache.lock(key):
                if (content := stored()) is None:
                    content = make()
                    self.cache.put_whole(key, checksum(key.encode() + content).encode() + content)
        return content

    def stream(self, name: str, size: int) -> Iterator[bytes]:
        """Unchecked parts of a file of any size."""
        for start in range(0, size, _STREAMED_BYTES):
            yield self.download(name, start, min(size, start + _STREAMED_BYTES))

    # Writing

    def check_writable(self) -> None:
        if is_web(self._url):
            raise OptionError(f"{self.name}: a web address can't be written to. Write to a folder, and serve that.")

    def names(self) -> list[str]:
        with file_system(self._url, self._options) as (system, path):
            system.invalidate_cache()
            return [posixpath.relpath(found, path) for found in system.find(path)]

    def upload(self, name: str, file: Path) -> None:
        with file_system(self._url_of(name), self._options) as (system, path):
            if not system.async_impl:  # object stores have no folders, and would make a bucket
                system.makedirs(posixpath.dirname(path), exist_ok=True)
            system.put_file(str(file), path)

    def remove(self, name: str) -> None:
        with file_system(self._url_of(name), self._options) as (system, path):
            system.rm_file(path)


@cache
def _warn_of_whole_files(name: str) -> None:
    log.warning("%s: this server ignores ranges, so each request sends a file from its start, which is slow.", name)
