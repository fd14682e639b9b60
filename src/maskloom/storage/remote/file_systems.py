"""Opening URLs: web addresses by `web`, and all others by fsspec. No error from here holds a credential."""

import io
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from glob import has_magic
from typing import IO, TYPE_CHECKING, Any

from maskloom.errors import Error, InputError, MissingExtraError, import_extra
from maskloom.storage.files import checksum
from maskloom.storage.remote.download import Download, NoSuchFile
from maskloom.storage.remote.retries import Interruption, T, answer_behind, interruption_behind, with_retries
from maskloom.storage.remote.urls import is_web, layers, public_name

if TYPE_CHECKING:
    from fsspec import AbstractFileSystem

_EXTRAS = {
    **dict.fromkeys(("http", "https"), ("aiohttp", "remote")),
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
}
"""For a protocol, the module that it needs and the extra that has it."""

Options = Mapping[str, Any]
"""The arguments of an fsspec file system."""
Details = dict[str, Any]
"""What a file system says of one file. Each has keys of its own."""


def on_file_system(
    url: str, action: Callable[["AbstractFileSystem", str], T], options: Options | None = None, first: bool = False
) -> T:
    """Call `action` with a URL's file system and its path there, again and again while its failure may pass."""
    attempt = _reporting(url, options)(lambda: action(*_url_to_file_system(url, options)))
    return with_retries(attempt, public_name(url), first=first)


class UrlListing:
    """For finding files: a URL's file `system`, and its `path` there."""

    def __init__(self, url: str) -> None:
        self._url = url
        self.system, self.path = on_file_system(url, lambda system, path: (system, path), first=True)

    def patiently(self, ask: Callable[[], T]) -> T:
        # A listing that broke off may have left a part of itself in the file system's cache.
        return with_retries(
            _reporting(self._url)(ask), public_name(self._url), self.system.invalidate_cache, first=True
        )

    def glob(self, pattern: str) -> dict[str, Details]:
        """On an object store, fsspec's own takes a folder whose listing failed for an empty one, except under `**`."""
        if "**" in pattern or not self.system.async_impl:
            return self.patiently(lambda: self.system.glob(pattern, detail=True))
        parent, name = posixpath.split(pattern)
        folders = [parent]
        if has_magic(parent):
            folders = [path for path, entry in self.glob(parent).items() if entry["type"] == "directory"]
        found = {}
        for folder in folders:
            with suppress(NoSuchFile):
                for entry in self.patiently(partial(self.system.ls, folder, detail=True)):
                    path = entry["name"].rstrip("/")
                    if path != folder and fnmatchcase(posixpath.basename(path), name):
                        found[path] = entry
        return found


def open_url(url: str) -> IO[bytes]:
    """A seekable file, without any Content-Encoding. Reading it to its end gives one whole version, or an error."""
    if is_web(url):
        return on_file_system(url, lambda system, path: system.open(path, "rb"))
    return io.BufferedReader(StoreDownload(url))


class StoreDownload(Download):
    """A file of any fsspec file system."""

    def __init__(self, url: str) -> None:
        super().__init__(public_name(url))
        self._url = url
        self._file: IO[bytes] | None = None
        self.with_retries(lambda: self.fetch(0, 0, None))

    def fetch(self, start: int, count: int, end: int | None) -> bytes:
        with _reporting(self._url):
            file = self._file or self._connect()
            if file.tell() != start:
                file.seek(start)
            return bytes(file.read(count))

    def _connect(self) -> IO[bytes]:
        system, path = _url_to_file_system(self._url)
        if self.size is not None:
            system.invalidate_cache(path)
        self.expect_size(system.info(path).get("size"))
        file = system.open(path, "rb")
        self._system, self._file = system, file  # an archive closes with its file system
        return file

    def disconnect(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._system = self._file = None


def _url_to_file_system(url: str, given: Options | None = None) -> tuple["AbstractFileSystem", str]:
    import fsspec

    check_extras(url)
    *outer, inner = layers(url)
    options = dict(given or {})
    if is_web(inner):
        from maskloom.storage.remote.web import WebFileSystem

        protocol = WebFileSystem.protocol
        if not outer:
            return WebFileSystem(inner), public_name(inner)
        fsspec.register_implementation(protocol, WebFileSystem)
        name = public_name(inner).rpartition("/")[2].replace(":", "")  # `tar://` detects the compression by it
        # Caching layers tell files apart by path, and two files may differ in their queries alone.
        url = "::".join([*outer, f"{protocol}://{checksum(inner.encode())}/{name}"])
        options = {protocol: {"url": inner}}
    return fsspec.core.url_to_fs(url, **options)


def check_extras(url: str) -> None:
    for layer in layers(url):
        if needed := _EXTRAS.get(layer.partition(":")[0].lower()):
            try:
                import_extra(*needed)
            except MissingExtraError as error:
                raise MissingExtraError(f"{public_name(url)}: {error}") from None


@contextmanager
def _reporting(url: str, options: Options | None = None) -> Iterator[None]:
    """Turns a library's error into an Interruption if it may pass, and otherwise into this URL's error."""
    try:
        yield
    except (Error, Interruption):
        raise
    except Exception as error:
        if interruption := interruption_behind(error):
            raise interruption from None
        name, answer = public_name(url), answer_behind(error)
        if isinstance(error, ImportError):
            raise MissingExtraError(f"{name}: {error}") from None
        is_missing = isinstance(error, FileNotFoundError) or (answer is not None and answer.status == 404)
        # A library's message may quote the options, a signed redirect, or any part of the URL in any spelling.
        is_safe = url == name and not answer and not any(text in str(error) for text in _texts(options))
        reason = answer.reason() if answer else type(error).__name__
        if is_safe and not is_missing:
            reason += f": {error}"
        kind = NoSuchFile if is_missing else InputError
        cause = error if is_safe and not options else None
        raise kind(f"{name}: can't be opened ({reason}). Check the URL and your access to it.") from cause


def _texts(options: object) -> list[str]:
    """The words of all the strings among these options, however deep."""
    if isinstance(options, Mapping):
        return [text for value in options.values() for text in _texts(value)]
    return options.split() if isinstance(options, str) else []
