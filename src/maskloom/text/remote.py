"""URLs, by way of fsspec."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import urlsplit, urlunsplit

import fsspec

from maskloom.errors import InputError, MissingExtraError
from maskloom.storage.files import natural_key
from maskloom.text.inputs import Input

_VERSION_KEYS = ("etag", "generation", "blob_id", "digest", "content-md5", "lastmodified", "last_modified", "mtime")


def _is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def public_name(url: str) -> str:
    """Without a password or a signed query, because names are stored in the corpus."""
    if _is_web(url):
        url = urlunsplit(urlsplit(url)._replace(query="", fragment=""))
    return re.sub(r"://[^/@]*:[^/@]*@", "://", url)


def _failure(name: str, error: Exception) -> Exception:
    if isinstance(error, ImportError):
        return MissingExtraError(f"{name}: {error}")
    detail = "" if isinstance(error, FileNotFoundError) or _is_web(name) else f": {error}"  # it would repeat the URL
    return InputError(f"{name}: can't be opened ({type(error).__name__}{detail}). Check the URL and your access to it.")


@contextmanager
def open_url(url: str, name: str) -> Iterator[IO[bytes]]:
    try:
        system, path = fsspec.core.url_to_fs(url)
        # One plain request, since not every web server answers range requests.
        file: IO[bytes] = system.open(path, "rb", block_size=0) if _is_web(url) else system.open(path, "rb")
    except Exception as error:
        raise _failure(name, error) from error
    with file:  # `system` must live as long: an archive closes with it
        yield file


def url_inputs(url: str) -> tuple[list[Input], str | None]:
    """The files that a URL names, in order, and the start of their names if it is a folder."""
    try:
        system, path = fsspec.core.url_to_fs(url)
        if not _is_web(url) and re.search(r"[*?[]", path):
            found, is_folder = system.glob(path, detail=True), False
        else:
            details = system.info(path)
            if not (is_folder := details["type"] == "directory"):
                return [_url_input(url, details)], None
            found = system.find(path, detail=True)
    except Exception as error:
        raise _failure(public_name(url), error) from error

    def url_of(inner: str) -> str:
        # Keeps the host, and any outer layers of a chained URL.
        return url.replace(path, inner, 1) if path and path in url else str(system.unstrip_protocol(inner))

    names = sorted((name for name, details in found.items() if details["type"] == "file"), key=natural_key)
    return [_url_input(url_of(name), found[name]) for name in names], public_name(url) if is_folder else None


def _url_input(url: str, details: dict[str, Any]) -> Input:
    versions = [f"{value}" for key, value in sorted(details.items()) if key.lower() in _VERSION_KEYS and value]
    shared = versions and details.get("size") is not None and "memory://" not in url and not _is_web(url)
    return Input(public_name(url), url, details.get("size"), f"{details['size']} {versions}" if shared else None)
