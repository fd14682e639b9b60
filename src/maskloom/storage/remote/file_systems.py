"""Opening URLs: web addresses by `web`, and all others by fsspec. No error from here holds a credential."""

import io
import posixpath
from collections.abc import Callable, Iterator, Mapping
from contextlib import contextmanager, suppress
from fnmatch import fnmatchcase
from functools import partial
from glob import has_magic
from typing import IO, Any, TypeVar

from maskloom.errors import Error, InputError, MissingExtraError, import_extra
from maskloom.storage.files import checksum
from maskloom.storage.remote.download import Download, NoSuchFile
from maskloom.storage.remote.retries import Interruption, answer_behind, interruption_behind, with_retries
from maskloom.storage.remote.urls import is_web, layers, public_name

_EXTRAS = {
    **dict.fromkeys(("http", "https"), ("aiohttp", "remote")),
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
}
"""For a protocol, the module that it needs and the extra that has it."""

T = TypeVar("T")


def on_file_system(
    url: str, action: Callable[[Any, str], T], options: Mapping[str, Any] | None = None, first: bool = False
) -> T:
    """Call `action` with a URL's file system and its path there, again and again while its failure may pass."""

    def attempt() -> T:
        with _reporting(url, options):
            return action(*_url_to_file_system(url, options))

    return with_retries(attempt, public_name(url), first=first)


@contextmanager
def file_system(url: str) -> Iterator[tuple["PatientFileSystem", str]]:
    """For finding files: a URL's file system, and its path there."""
    system, path = on_file_system(url, lambda *found: found, first=True)
    yield PatientFileSystem(url, system), path


class PatientFileSystem:
    """The methods of an fsspec file system, which here wait out failures, and report others as the URL's."""

    def __init__(self, url: str, system: Any) -> None:
        self._url, self._system = url, system

    def __getattr__(self, method: str) -> Callable[..., Any]:
        return partial(self._call, getattr(self._system, method))

    def _call(self, function: Callable[..., T], *arguments: object, **options: object) -> T:
        def attempt() -> T:
            with _reporting(self._url):
                return function(*arguments, **options)

        # A listing that broke off may have left a part of itself in the file system's cache.
        return with_retries(attempt, public_name(self._url), self._system.invalidate_cache, first=True)

    def glob(self, pattern: str, detail: bool) -> dict[str, dict[str, Any]]:
        """On an object store, fsspec's own takes a folder whose listing failed for an empty one, except under `**`."""
        if "**" in pattern or not self._system.async_impl:
            return dict(self._call(self._system.glob, pattern, detail=detail))
        parent, name = posixpath.split(pattern)
        folders = [parent]
        if has_magic(parent):
            folders = [path for path, entry in self.glob(parent, detail).items() if entry["type"] == "directory"]
        found = {}
        for folder in folders:
            with suppress(NoSuchFile):
                for entry in self.ls(folder, detail=True):
                    path = entry["name"].rstrip("/")
                    if path != folder and fnmatchcase(posixpath.basename(path), name):
                        found[path] = entry
        return found


@contextmanager
def open_url(url: str) -> Iterator[IO[bytes]]:
    """A seekable file, without any Content-Encoding. Reading it to its end gives one whole version, or an error."""
    file: IO[bytes]
    if is_web(url):
        file = on_file_system(url, lambda system, path: system.open(path, "rb"))
    else:
        file = io.BufferedReader(StoreDownload(url))
    with file:
        yield file


def open_download(url: str, headers: Mapping[str, str] | None = None) -> Download:
    """Open a URL to read byte ranges as they are stored, without decoding. The caller closes it."""
    if not is_web(url):
        return StoreDownload(url)
    _check_extras(url)
    from maskloom.storage.remote.web import WebDownload

    return WebDownload(url, headers)


class StoreDownload(Download):
    """A file of any fsspec file system."""

    def __init__(self, url: str) -> None:
        super().__init__(public_name(url))
        self._url = url
        self._system = self._file = None
        self.with_retries(lambda: self.fetch(0, 0, None))

    def fetch(self, start: int, count: int, end: int | None) -> bytes:
        with _reporting(self._url):
            file = self._file or self._connect()
            if file.tell() != start:
                file.seek(start)
            return bytes(file.read(count))

    def _connect(self) -> Any:
        system, path = _url_to_file_system(self._url)
        if self.size is not None:
            system.invalidate_cache(path)
        self.expect_size(system.info(path).get("size"))
        self._system, self._file = system, system.open(path, "rb")  # an archive closes with its file system
        return self._file

    def disconnect(self) -> None:
        if self._file:
            with suppress(OSError):
                self._file.close()
        self._system = self._file = None


def _url_to_file_system(url: str, given: Mapping[str, Any] | None = None) -> tuple[Any, str]:
    import fsspec

    _check_extras(url)
    *outer, inner = layers(url)
    options = dict(given or {})
    if is_web(inner):
        from maskloom.storage.remote.web import WebFileSystem

        protocol = WebFileSystem.protocol
        if not outer:
            return WebFileSystem(inner), public_name(inner)
        fsspec.register_implementation(protocol, WebFileSystem)
        # Caching layers tell files apart by path, and two files may differ in their queries alone.
        url, options = (
            "::".join([*outer, f"{protocol}://{checksum(inner.encode())}/{_last_name(inner)}"]),
            {protocol: {"url": inner}},
        )
    system, path = fsspec.core.url_to_fs(url, **options)
    return system, path


def _last_name(url: str) -> str:
    """The URL's file name. `tar://` needs it to detect the compression."""
    return public_name(url).rpartition("/")[2].replace(":", "")


def _check_extras(url: str) -> None:
    for layer in layers(url):
        if needed := _EXTRAS.get(layer.partition(":")[0].lower()):
            try:
                import_extra(*needed)
            except MissingExtraError as error:
                raise MissingExtraError(f"{public_name(url)}: {error}") from None


@contextmanager
def _reporting(url: str, options: Mapping[str, Any] | None = None) -> Iterator[None]:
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
