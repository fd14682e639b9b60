"""Downloads over HTTP. Needs the `remote` extra.

fsspec's own HTTP reader can't resume, and reports every status as a missing file. aiohttp's errors quote URLs, those of
redirects and proxies too, so neither their text nor the errors themselves leave this module.
"""

import asyncio
import atexit
import concurrent.futures
import gzip
import io
import os
import re
from collections.abc import Awaitable, Callable, Coroutine, Mapping
from contextlib import AbstractAsyncContextManager
from functools import cache
from typing import IO, Any
from urllib.parse import quote

import aiohttp
import yarl
from fsspec import AbstractFileSystem
from fsspec.asyn import get_loop

from maskloom.errors import InputError
from maskloom.storage.remote.download import Download, NoSuchFile
from maskloom.storage.remote.retries import Answer, Interruption, T, broken_connection
from maskloom.storage.remote.urls import public_name

STALL_SECONDS = 60.0
"""How long a connection may stay silent. A download as a whole has no limit."""
_SKIP_BYTES = 1 << 20
"""Reading on through a gap of this size is quicker than a new request."""
_CONNECTIONS = 128
_BUSY = (429, 503)
_FAILURES = aiohttp.ClientError, aiohttp.http.HttpProcessingError, OSError, ValueError, asyncio.TimeoutError
_REMEDIES = {
    401: "Check the user and password, in the URL or in ~/.netrc.",
    403: "Check your access to it. A signed URL may have expired.",
    407: "Check the user and password in http_proxy and https_proxy.",
}
_UNSENDABLE = re.compile(r"[^!-~]|%(?![0-9a-fA-F]{2})")
_CONTENT_RANGE = re.compile(r"bytes (?:(\d+)-\d+|\*)/(?:(\d+)|\*)")

_Send = Callable[[aiohttp.ClientRequest], Awaitable[aiohttp.ClientResponse]]
_Request = AbstractAsyncContextManager[aiohttp.ClientResponse]


class WebFileSystem(AbstractFileSystem):
    """Serves one URL's file under any path, so that the outer layers of a chained URL never see its credentials."""

    protocol = "maskloom-web"
    cachable = False

    def __init__(self, url: str, **options: Any) -> None:
        super().__init__(**options)
        self._url = url

    def info(self, path: str, **options: Any) -> dict[str, Any]:
        with WebDownload(self._url) as download:
            download.with_retries(download.find_size, first=True)
            return {"name": path, "type": "file", "size": None if download.coding else download.size}

    def _open(self, path: str, mode: str = "rb", **options: Any) -> IO[bytes]:
        download = WebDownload(self._url)
        try:
            download.with_retries(lambda: download.connect(0, None))
        except BaseException:
            download.close()
            raise
        file = io.BufferedReader(download)
        if download.coding in ("gzip", "x-gzip"):
            decoded = gzip.GzipFile(fileobj=file, mode="rb")
            decoded.myfileobj = file  # type: ignore[assignment]  # so that both close together
            return decoded  # type: ignore[return-value]
        return file


class WebDownload(Download):
    """The bytes as they are sent: ranges and sizes count those, whatever the Content-Encoding."""

    def __init__(self, url: str, headers: Mapping[str, str] | None = None) -> None:
        super().__init__(public_name(url))
        self.coding: str | None = None
        self.ignores_ranges = False
        self._headers = dict(headers or {})
        self._withheld = False
        """Whether the latest request was redirected to another origin, and so went without the user's headers."""
        self._url, self._loop = url, get_loop()
        self._marks: dict[str, str] = {}
        self._reply: _Reply | None = None
        self._pending = memoryview(b"")
        self._at = 0
        """Where in the file `_pending` starts."""
        self._until: int | None = None

    def fetch(self, start: int, count: int, end: int | None) -> bytes:
        reaches = self._until is None or start < self._until
        if not (self._reply and reaches and self._at <= start <= self._at + _SKIP_BYTES):
            if self.size is not None and start >= self.size:
                return b""
            self.connect(start, end)
        while self._reply:
            skipped = min(start - self._at, len(self._pending))
            piece, self._pending = self._pending[skipped:][:count], self._pending[skipped + count :]
            self._at += skipped + len(piece)
            if piece:
                return bytes(piece)
            self._pending = memoryview(self._run(self._reply.next()))
            if not self._pending:
                self.disconnect()
                if self._at < start and self.size is None:
                    raise Interruption(f"it ended after {self._at:,} bytes")
        return b""

    def find_size(self) -> None:
        """Ask with HEAD, and fall back on GET: signed URLs often allow only GET."""
        head = self._head()
        if head is None:
            self.connect(0, None)
        else:
            self.size, self.coding = head.content_length, _coding(head)

    def connect(self, start: int, end: int | None) -> None:
        self.disconnect()
        wanted = {"Range": f"bytes={start}-{'' if end is None else end - 1}"} if start or end else {}
        self._reply = self._run(self._request("GET", wanted))
        response = self._run(self._reply.next())
        sent = _CONTENT_RANGE.match(response.headers.get("Content-Range", ""))
        if response.status == 200:  # also from a server that ignores ranges
            self._at, self._until, size = 0, None, response.content_length
            self.ignores_ranges = start > 0
        elif response.status in (206, 416) and sent:
            self._at, self._until, size = int(sent[1] or start), end, int(sent[2]) if sent[2] else None
            if self._at > start:
                raise Interruption("the server sent another range than was asked for")
        else:
            raise self._refusal(response.status, response.headers)
        if response.status == 416:  # the range starts past the end
            self.disconnect()
        else:
            self._check_version(response)
        if size is None and self.size is None and (head := self._head()) and _coding(head) == self.coding:
            size = head.content_length
        self.expect_size(size)

    def disconnect(self) -> None:
        if self._reply:
            self._loop.call_soon_threadsafe(self._reply.task.cancel)
        self._reply, self._pending = None, memoryview(b"")

    def _head(self) -> aiohttp.ClientResponse | None:
        """The answer to HEAD, if it gives a size. Pages that are made on demand often give 0."""
        try:
            response: aiohttp.ClientResponse = self._run(self._run(self._request("HEAD", {})).next())
        except (Interruption, InputError):
            return None
        if response.status in _BUSY:
            raise self._refusal(response.status, response.headers)
        return response if response.status == 200 and response.content_length else None

    def _check_version(self, response: aiohttp.ClientResponse) -> None:
        coding = _coding(response)
        if coding in ("deflate", "br", "compress"):
            raise InputError(
                f"{self.name}: is sent with Content-Encoding {coding}, which was not asked for. "
                "Download it with `curl --compressed`, and give its path."
            )
        marks = {name: response.headers[name] for name in ("ETag", "Last-Modified") if name in response.headers}
        first = self.coding is None
        if first:
            self._marks, self.coding = marks, coding
        if coding != self.coding or any(self._marks.get(name, mark) != mark for name, mark in marks.items()):
            raise self.changed()
        # A weak ETag can stay the same when the bytes change. So can a Last-Modified that is the current second.
        tag, written, now = marks.get("ETag", "W/"), marks.get("Last-Modified"), response.headers.get("Date")
        exact = not tag.startswith("W/") or (None not in (written, now) and written != now)
        self.versioned = exact and marks == self._marks and (first or self.versioned)

    async def _request(self, method: str, headers: dict[str, str]) -> "_Reply":
        timeout = aiohttp.ClientTimeout(total=None, sock_connect=STALL_SECONDS, sock_read=STALL_SECONDS)
        origin, rest = re.split(r"(?<![:/])(?=[/?#]|$)", self._url, maxsplit=1)
        url = yarl.URL(str(yarl.URL(origin)) + rest, encoded=True)  # quoting it anew would break a signature

        async def add_users_headers(request: aiohttp.ClientRequest, send: _Send) -> aiohttp.ClientResponse:
            """Runs for each redirect too. Given them, aiohttp would pass most headers on, and clash with netrc."""
            is_home = (request.url.scheme, request.url.host, request.url.port) == (url.scheme, url.host, url.port)
            self._withheld = bool(self._headers) and not is_home
            if is_home:
                servers_cookies = request.headers.popall("Cookie", [])
                request.headers.update(self._headers)
                request.headers.update(headers)
                if servers_cookies:
                    request.headers["Cookie"] = "; ".join([*request.headers.getall("Cookie", []), *servers_cookies])
            return await send(request)

        steps = _quote_unsendable, add_users_headers
        return _Reply(_session(self._loop).request(method, url, headers=headers, timeout=timeout, middlewares=steps))

    def _run(self, coroutine: Coroutine[None, None, T]) -> T:
        try:
            return asyncio.run_coroutine_threadsafe(coroutine, self._loop).result()
        except (*_FAILURES, concurrent.futures.TimeoutError) as error:  # a type of its own before Python 3.11
            failure = self._failure(error)
        raise failure

    def _failure(self, error: Exception) -> Exception:
        if isinstance(error, aiohttp.ClientHttpProxyError):
            return self._refusal(error.status, error.headers or {}, "the proxy")
        if isinstance(error, aiohttp.ClientSSLError):
            problem, remedy = "its certificate or TLS fails", "For a private authority, set SSL_CERT_FILE."
        elif isinstance(error, aiohttp.TooManyRedirects | aiohttp.RedirectClientError):
            problem, remedy = "its redirects lead to no file", "Check the URL."
        elif isinstance(error, ValueError):
            problem = "it or its proxy is not a valid URL"
            remedy = "In a user or password, write / as %2F, ? as %3F, # as %23 and @ as %40."
        elif isinstance(error, aiohttp.SocketTimeoutError):
            return Interruption(f"nothing came for {STALL_SECONDS:g} s")
        else:
            peer = "proxy" if isinstance(error, aiohttp.ClientProxyConnectionError) else "host"
            return broken_connection(error, peer)
        return InputError(f"{self.name}: can't be opened ({problem}). {remedy}")

    def _refusal(self, status: int, headers: Mapping[str, str], peer: str = "the server") -> Exception:
        answer = Answer(status, headers)
        if interruption := answer.interruption(peer):
            return interruption
        remedy = _REMEDIES.get(status, "Check the URL.")
        if self._withheld:
            remedy += " It redirects to another scheme, host or port, which gets none of your headers."
            remedy += " If that place needs them, give its URL."
        kind = NoSuchFile if status in (404, 410) else InputError
        return kind(f"{self.name}: can't be opened ({answer.reason(peer)}). {remedy}")


@cache
def _session(loop: asyncio.AbstractEventLoop) -> aiohttp.ClientSession:
    """One for each process, so that connections serve many requests. fsspec starts a new loop after a fork."""
    session = aiohttp.ClientSession(
        connector=aiohttp.TCPConnector(limit=_CONNECTIONS),
        headers={"Accept-Encoding": "identity"},
        auto_decompress=False,
        read_bufsize=1 << 19,
        trust_env=True,
        requote_redirect_url=False,
    )
    atexit.register(_close, session, loop, os.getpid())
    return session


def _close(session: aiohttp.ClientSession, loop: asyncio.AbstractEventLoop, pid: int) -> None:
    if pid == os.getpid():
        concurrent.futures.wait([asyncio.run_coroutine_threadsafe(session.close(), loop)], timeout=1)
    else:  # the connections are the parent's
        session.detach()


class _Reply:
    """`next` gives the response, then its body's chunks, then b"".

    Chunks are read ahead into a queue, because aiohttp drops the data it has buffered when a connection fails.
    """

    def __init__(self, request: _Request) -> None:
        self._queue: asyncio.Queue[aiohttp.ClientResponse | bytes | Exception] = asyncio.Queue(8)
        self.task = asyncio.create_task(self._receive(request))

    async def _receive(self, request: _Request) -> None:
        try:
            async with request as response:
                await self._queue.put(response)
                async for chunk in response.content.iter_any():
                    await self._queue.put(chunk)
            await self._queue.put(b"")
        except Exception as error:
            await self._queue.put(error)

    async def next(self) -> Any:
        item = await self._queue.get()
        if isinstance(item, Exception):
            raise item
        return item


async def _quote_unsendable(request: aiohttp.ClientRequest, send: _Send) -> aiohttp.ClientResponse:
    """Spaces, other scripts and a bare % can't be sent as they are, yet users and redirects give them."""
    url = _UNSENDABLE.sub(lambda found: quote(found[0], errors="surrogateescape"), str(request.url))
    request.url = yarl.URL(url, encoded=True)
    return await send(request)


def _coding(response: aiohttp.ClientResponse) -> str:
    return response.headers.get("Content-Encoding", "").lower().replace("identity", "")
