"""Opening URLs: web addresses by `web`, and all others by fsspec. No error from here holds a credential."""

import io
from collections.abc import Iterator, Mapping
from contextlib import contextmanager, suppress
from typing import IO, Any

from maskloom.errors import Error, InputError, MissingExtraError, import_extra
from maskloom.storage.download import Download, Interruption, NoSuchFile
from maskloom.storage.files import checksum
from maskloom.storage.urls import is_web, layers, public_name

__all__ = ["file_system", "is_web", "open_download", "open_url", "public_name"]

_EXTRAS = {
    **dict.fromkeys(("http", "https"), ("aiohttp", "remote")),
    **dict.fromkeys(("s3", "s3a"), ("s3fs", "s3")),
    **dict.fromkeys(("gs", "gcs"), ("gcsfs", "gcs")),
    **dict.fromkeys(("az", "abfs", "abfss"), ("adlfs", "azure")),
}
"""For a protocol, the module that it needs and the extra that has it."""


@contextmanager
def file_system(url: str, options: Mapping[str, Any] | None = None) -> Iterator[tuple[Any, str]]:
    """A URL's file system and its path there. Any failure inside the block is reported as this URL's."""
    try:
        yield _url_to_file_system(url, options)
    except (Error, Interruption):
        raise
    except Exception as error:
        raise _failure(url, error) from (error if url == public_name(url) else None)


@contextmanager
def open_url(url: str) -> Iterator[IO[bytes]]:
    """A seekable file, without any Content-Encoding. Reading it to its end gives one whole version, or an error."""
    with file_system(url) as (system, path):
        file: IO[bytes] = system.open(path, "rb") if is_web(url) else io.BufferedReader(open_download(url))
    with file:
        yield file


def open_download(url: str, headers: Mapping[str, str] | None = None) -> Download:
    """Open a URL to read byte ranges as they are stored, without decoding. The caller closes it."""
    if not is_web(url):
        return StoreDownload(url)
    _check_extras(url)
    from maskloom.storage.web import WebDownload

    return WebDownload(url, headers)


class StoreDownload(Download):
    """A file of any fsspec file system. The clients of object stores retry refused requests themselves."""

    def __init__(self, url: str) -> None:
        super().__init__(public_name(url))
        self._url = url
        self._system = self._file = None
        self.with_retries(lambda: self.fetch(0, 0, None))

    def fetch(self, start: int, count: int, end: int | None) -> bytes:
        try:
            file = self._file or self._connect()
            if file.tell() != start:
                file.seek(start)
            return bytes(file.read(count))
        except Error:
            raise
        except (ConnectionError, TimeoutError, EOFError) as error:
            raise Interruption(f"the connection broke: {type(error).__name__}") from None
        except Exception as error:
            raise _failure(self._url, error) from (error if self._url == self.name else None)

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
        from maskloom.storage.web import WebFileSystem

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


def _failure(url: str, error: Exception) -> Error:
    name = public_name(url)
    if isinstance(error, ImportError):
        return MissingExtraError(f"{name}: {error}")
    # If the URL may hold credentials, leave out the library's message: it may quote any part, in any spelling.
    detail = f": {error}" if url == name and not isinstance(error, FileNotFoundError) else ""
    kind = NoSuchFile if isinstance(error, FileNotFoundError) else InputError
    return kind(f"{name}: can't be opened ({type(error).__name__}{detail}). Check the URL and your access to it.")
