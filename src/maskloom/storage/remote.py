"""Reading URLs, by way of fsspec."""

import re
from collections.abc import Iterator
from contextlib import contextmanager
from typing import IO, Any
from urllib.parse import urlsplit, urlunsplit

from maskloom.errors import InputError, MissingExtraError


def is_web(url: str) -> bool:
    return url.startswith(("http://", "https://"))


def public_name(url: str) -> str:
    """Without a password or a signed query, because names are stored in the corpus."""
    if is_web(url):
        url = urlunsplit(urlsplit(url)._replace(query="", fragment=""))
    return re.sub(r"://[^/@]*:[^/@]*@", "://", url)


@contextmanager
def file_system(url: str) -> Iterator[tuple[Any, str]]:
    """A URL's file system and its path there. Any failure inside the block is reported as this URL's."""
    import fsspec

    try:
        yield fsspec.core.url_to_fs(url)
    except ImportError as error:
        raise MissingExtraError(f"{public_name(url)}: {error}") from error
    except Exception as error:
        detail = "" if isinstance(error, FileNotFoundError) or is_web(url) else f": {error}"  # it would repeat the URL
        raise InputError(
            f"{public_name(url)}: can't be opened ({type(error).__name__}{detail}). "
            "Check the URL and your access to it."
        ) from error


@contextmanager
def open_url(url: str) -> Iterator[IO[bytes]]:
    with file_system(url) as (system, path):
        # One plain request, since not every web server answers range requests.
        file: IO[bytes] = system.open(path, "rb", block_size=0) if is_web(url) else system.open(path, "rb")
    with file:  # `system` must live as long: an archive closes with it
        yield file
