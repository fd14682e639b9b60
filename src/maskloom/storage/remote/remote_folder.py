"""A folder at a URL, and its small files, which are read whole."""

import posixpath
import re
from collections.abc import Callable, Iterable, Mapping
from contextlib import suppress
from functools import cache, partial
from pathlib import Path
from typing import TYPE_CHECKING

from maskloom.errors import DataError, InputError, OptionError, log
from maskloom.storage.files import Checksummed
from maskloom.storage.parallel import MOST_THREADS, about_to_wait
from maskloom.storage.remote.download import NoSuchFile
from maskloom.storage.remote.file_systems import Options, check_extras, on_file_system
from maskloom.storage.remote.range_cache import DEFAULT_LIMIT, RangeCache, checked_limit, range_cache
from maskloom.storage.remote.retries import Garbled, T, with_retries
from maskloom.storage.remote.urls import is_web, public_name

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_STREAMED_BYTES = 1 << 25
_TO_THE_END = 1 << 50


class RemoteFolder:
    def __init__(self, url: str, options: Options | None = None, cache_limit: int | str | None = None) -> None:
        if not isinstance(options, Mapping | None):
            raise OptionError("storage_options must be a mapping of the options of the URL's fsspec file system.")
        self._options = dict(options or {})
        if is_web(url) and self._options.keys() - {"headers"}:
            raise OptionError("the only storage option of a web address is `headers`. Leave the others out.")
        self._headers = _checked_headers(self._options.get("headers") or {}) if is_web(url) else {}
        self._answered = False
        """Whether the address has proved right, so that any outage is worth waiting out."""
        self._hub_url = ""
        if url.startswith(("s3://", "s3a://")):  # the S3 client allows only 10 connections by default
            given = self._options.get("config_kwargs", {})
            self._options["config_kwargs"] = {"max_pool_connections": MOST_THREADS, **given}
        path = re.split(r"[?#]", url)[0] if is_web(url) else url
        self._query = url[len(path) :]
        self._url = path.removesuffix("/manifest.json").rstrip("/")
        self.name = public_name(self._url)
        self.limit = checked_limit(DEFAULT_LIMIT if cache_limit is None else cache_limit)

    @property
    def cache(self) -> RangeCache:
        return range_cache(self.limit)

    def _url_of(self, name: str) -> str:
        return f"{self._url}/{name}{self._query}"

    def download(self, name: str, start: int = 0, end: int = _TO_THE_END) -> bytes:
        """The bytes from `start` up to `end`, or to the file's end if that comes first. They are not checked."""
        about_to_wait()
        url = self._url_of(name)
        if is_web(url):
            check_extras(url)
            from maskloom.storage.remote.web import WebDownload

            with WebDownload(url, self._headers) as download:
                download.first = not self._answered
                data = download.read_range(start, end)
                self._answered = True
                if download.ignores_ranges:
                    _warn_of_whole_files(self.name)
                return data
        if url.startswith("hf://"):
            return self._on_store(url, partial(self._from_hub, name, start, end))
        limits = {} if end == _TO_THE_END else {"start": start, "end": end}
        return self._on_store(url, lambda system, path: bytes(system.cat_file(path, **limits)))

    def _on_store(self, url: str, action: Callable[["AbstractFileSystem", str], T]) -> T:
        result = on_file_system(url, action, self._options, first=not self._answered)
        self._answered = True
        return result

    def _from_hub(self, name: str, start: int, end: int, system: "AbstractFileSystem", path: str) -> bytes:
        """One request. The Hub's file system would read ahead, and spend the rate limit on listings in each thread."""
        from huggingface_hub import constants, utils

        if not self._hub_url:
            self._hub_url = system.url(path).removesuffix(name)
        headers = utils.build_hf_headers(token=system.token)
        if end != _TO_THE_END:
            headers["Range"] = f"bytes={start}-{end - 1}"
        timeout = constants.HF_HUB_DOWNLOAD_TIMEOUT
        response = utils.get_session().get(self._hub_url + name, headers=headers, timeout=timeout)
        utils.hf_raise_for_status(response)
        if response.status_code == 200 and start:
            _warn_of_whole_files(self.name)
        return bytes(response.content if response.status_code == 206 else response.content[start:end])

    def checked(self, name: str, attempt: Callable[[], T]) -> T:
        """The result of `attempt`, which downloads from the file `name`, and raises Garbled if that fails its check."""
        try:
            return with_retries(attempt, self.name)
        except Garbled:
            problem = "does not match its checksums"
        except NoSuchFile:
            problem = "is missing"
        except InputError as error:
            raise DataError(f"{error} What was fetched stays in the cache.") from error.__cause__
        raise DataError(
            f"{self.name}/{name}: {problem}, so the corpus is damaged, or has changed since it was opened. Open it "
            "again. If `maskloom verify` fails too, upload it again."
        )

    def stream(self, name: str, expected: str, use: Callable[[Iterable[bytes]], T], size: int | None = None) -> T:
        """What `use` makes of a file's parts, if they have the `expected` checksum. A large file needs its `size`."""
        extents = [(0, _TO_THE_END)]
        if size:
            extents = [(start, min(size, start + _STREAMED_BYTES)) for start in range(0, size, _STREAMED_BYTES)]

        def attempt() -> T:
            parts = Checksummed(self.download(name, start, end) for start, end in extents)
            result = use(parts)
            if parts.checksum() != expected:
                raise Garbled
            return result

        return self.checked(name, attempt)

    def whole(self, name: str, expected: str) -> bytes:
        """All of a small file, through the cache, checked against the `expected` checksum."""
        return self.cache.made_once(expected, lambda: self.stream(name, expected, b"".join))

    def size_if_sound(self, name: str, expected: str, size: int | None = None) -> int:
        """Download a file, bypassing the cache, check it, and return its size."""
        return self.stream(name, expected, lambda parts: sum(map(len, parts)), size)

    # Writing

    def check_writable(self) -> None:
        if is_web(self._url):
            raise OptionError(f"{self.name}: a web address can't be written to. Write to a folder, and serve that.")

    def names(self) -> list[str]:
        def find(system: "AbstractFileSystem", path: str) -> list[str]:
            system.invalidate_cache()
            return [posixpath.relpath(found, path) for found in system.find(path)]

        return self._on_store(self._url, find)

    def upload(self, name: str, file: Path) -> None:
        def put(system: "AbstractFileSystem", path: str) -> None:
            if not system.async_impl:  # object stores have no folders, and would make a bucket
                system.makedirs(posixpath.dirname(path), exist_ok=True)
            system.put_file(str(file), path)

        self._on_store(self._url_of(name), put)

    def remove(self, name: str) -> None:
        with suppress(NoSuchFile):  # an attempt may have worked, and lost its answer
            self._on_store(self._url_of(name), lambda system, path: system.rm_file(path))


def _checked_headers(headers: object) -> dict[str, str]:
    """A token that was read from a file keeps its line's end, which is dropped here."""
    if isinstance(headers, Mapping) and all(isinstance(value, str | int) for value in headers.values()):
        texts = {str(name): str(value).strip() for name, value in headers.items()}
        if all((name + text).isprintable() for name, text in texts.items()):
            return texts
    raise OptionError('`headers` must map each name to one line of text, as in {"Authorization": "Bearer ..."}.')


@cache
def _warn_of_whole_files(name: str) -> None:
    log.warning("%s: this server ignores ranges, so each request sends a file from its start, which is slow.", name)
