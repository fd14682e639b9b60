import base64
import gzip
import http.client
import io
import os
import random
import socket
import struct
import sys
import threading
import time
import traceback
import zipfile
from contextlib import suppress
from email.utils import formatdate
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import urlsplit

import fsspec
import pytest
from fsspec.implementations.memory import MemoryFileSystem

import maskloom as ml
from maskloom.storage.remote import retries, web
from maskloom.storage.remote.file_systems import open_url
from tests import toy

BODY = random.Random(0).randbytes(300_000)
OTHER = b"x" + BODY[1:-1] + b"x"
TEXT = b"w5 w6 w7\n" * 1000


class Handler(BaseHTTPRequestHandler):
    """Each GET takes the server's next step, and the last one repeats: the options of `answer`, or a function."""

    def do_GET(self):
        self.server.requests.append((self.path, self.headers))
        step = self.server.steps.pop(0) if len(self.server.steps) > 1 else self.server.steps[0]
        with suppress(ConnectionError):
            step(self) if callable(step) else self.answer(**step)

    def do_HEAD(self):
        self.answer(**self.server.head, cut=0)

    def answer(self, body=BODY, status=200, headers=None, tag='"1"', ranges=True, sized=True, cut=None, then=None):
        headers = {**({"ETag": tag} if tag else {}), **(headers or {})}
        if status != 200:
            body = b""
        elif ranges and (wanted := self.headers["Range"]):
            first, last = wanted.removeprefix("bytes=").split("-")
            size, body = len(body), body[int(first) : int(last or len(body)) + 1]
            status, sent = (206, f"{first}-{int(first) + len(body) - 1}") if body else (416, "*")
            headers["Content-Range"] = f"bytes {sent}/{size}"
        self.send_response(status)
        for name, value in {**headers, **({"Content-Length": len(body)} if sized else {})}.items():
            self.send_header(name, str(value))
        self.end_headers()
        self.wfile.write(body[:cut])
        if then == "reset":
            time.sleep(0.05)  # a reset drops what has not been read
            self.connection.setsockopt(socket.SOL_SOCKET, socket.SO_LINGER, struct.pack("ii", 1, 0))
            os.close(self.connection.detach())
        elif then == "stall":
            self.rfile.read(1)

    def log_message(self, *details):
        pass


@pytest.fixture(autouse=True)
def waits(monkeypatch):
    """The waits of back-off, which are not slept. No proxy is set."""
    for name in [name for name in os.environ if name.lower().endswith("_proxy")]:
        monkeypatch.delenv(name)
    monkeypatch.setattr(retries, "sleep", (waits := []).append)
    return waits


@pytest.fixture
def serve():
    servers = []

    def start(*steps, head=None):
        servers.append(server := ThreadingHTTPServer(("127.0.0.1", 0), Handler))
        server.steps, server.head, server.requests = list(steps), head or {"status": 403}, []
        server.host = f"127.0.0.1:{server.server_port}"
        server.url = f"http://{server.host}/a"
        threading.Thread(target=server.serve_forever, args=(0.005,)).start()
        return server

    yield start
    for server in servers:
        server.shutdown()
        server.server_close()


def read(url):
    with open_url(url) as file:
        return file.read()


def build(url, folder):
    return ml.build(url, folder / "c", tokenizer=toy.tokenizer(), document_per="line", workers=1, progress=False)


def ranges_asked(server):
    return [headers["Range"] for _, headers in server.requests]


def test_a_busy_server_is_asked_again_when_it_says(serve, waits):
    soon = formatdate(time.time() + 100, usegmt=True)
    busy = [
        {"status": status, "headers": {"Retry-After": when}} for status, when in ((429, 7), (503, soon), (503, "?"))
    ]
    assert read(serve(*busy, {}).url) == BODY
    assert waits[0] == 7 and 80 < waits[1] <= 100 and waits[2] < 3


def test_waits_grow_and_the_last_status_is_reported(serve, waits):
    with pytest.raises(ml.InputError, match=r"answered 502 Bad Gateway, after trying for 900 s"):
        read(serve({"status": 502}).url)
    assert waits[:6] == sorted(waits[:6]) and waits[0] < 1 and 20 < max(waits) < 40 and 880 < sum(waits) < 901


@pytest.mark.parametrize("status", [401, 403, 404])
def test_a_refusal_is_reported_with_its_status_and_not_retried(serve, tmp_path, status):
    server = serve({"status": status})
    with pytest.raises(ml.InputError, match=f"{server.url}: .*answered {status}"):
        build(server.url, tmp_path)
    assert len(server.requests) == 1


@pytest.mark.parametrize("then", [None, "reset", "stall"])
def test_a_broken_download_resumes_where_it_stopped(serve, monkeypatch, then):
    monkeypatch.setattr(web, "STALL_SECONDS", 0.5 if then == "stall" else 60)
    server = serve({"cut": 5000, "then": then}, {})
    assert read(server.url) == BODY
    assert ranges_asked(server) == [None, "bytes=5000-"]


@pytest.mark.parametrize("tag", ['"1"', None])
def test_any_number_of_breaks_is_borne_while_bytes_come(serve, tag):
    assert read(serve({"cut": 10_000, "tag": tag}).url) == BODY


def test_a_slow_download_has_no_total_limit(serve, monkeypatch, waits):
    def drip(handler):
        handler.answer(body=b"x" * 25, cut=0)
        for _ in range(25):
            time.sleep(0.05)
            handler.wfile.write(b"x")

    monkeypatch.setattr(web, "STALL_SECONDS", 1)
    assert read(serve(drip).url) == b"x" * 25 and not waits


def test_a_server_that_ignores_ranges_repeats_no_bytes(serve):
    assert read(serve({"cut": 9000}, {"ranges": False, "cut": 100}, {"ranges": False}).url) == BODY


@pytest.mark.parametrize("ranges", [True, False])
@pytest.mark.parametrize(
    ("before", "after"),
    [
        ({}, {"tag": '"2"'}),
        ({}, {"body": BODY + b"x"}),
        ({}, {"tag": None}),
        ({"tag": None}, {"tag": None}),
        ({"tag": 'W/"1"'}, {"tag": 'W/"1"'}),
    ],
)
def test_a_file_that_changes_between_attempts_is_an_error(serve, before, after, ranges):
    with pytest.raises(ml.InputError, match="changed while"):
        read(serve({**before, "cut": 5000}, {"body": OTHER, "ranges": ranges, **after}).url)


@pytest.mark.parametrize(
    ("sent", "problem"), [(BODY[:5007], "5,007 of 300,000"), (BODY + b"x", "longer than")], ids="ab"
)
def test_a_size_that_only_head_announces_is_held_to(serve, sent, problem):
    with pytest.raises(ml.InputError, match=problem):
        read(serve({"body": sent, "sized": False, "ranges": False}, head={"tag": None}).url)


def test_content_encoding_is_undone_after_resuming_or_refused(serve):
    encoded = {"body": gzip.compress(BODY), "headers": {"Content-Encoding": "gzip"}, "cut": 100_000}
    assert read(serve(encoded).url) == BODY
    with pytest.raises(ml.InputError, match="Content-Encoding br"):
        read(serve({"headers": {"Content-Encoding": "br"}}).url)


@pytest.mark.parametrize("ranges", [True, False])
def test_ranges_are_read_in_any_order_through_failures(serve, ranges):
    server = serve({"status": 503}, {"ranges": ranges, "cut": 50}, {"ranges": ranges})
    with web.WebDownload(server.url) as file:
        for start, end in ((1000, 2000), (2000, 2001), (0, 10), (5, 5), (299_990, 400_000), (500_000, 500_001)):
            assert file.read_range(start, end) == BODY[start:end]
    assert ranges_asked(server)[0] == "bytes=1000-1999"


def test_signed_urls_and_redirects_are_sent_as_written(serve):
    signed = "/a%2Fb%7E/../c?sig=a%2Fb%3D%7e+&x=::y"
    target = serve({"cut": 200_000})
    first = serve({"status": 302, "headers": {"Location": f"http://{target.host}{signed}"}})
    assert read(f"http://u:p%2F@x@{first.host}{signed}") == BODY
    assert {path for path, _ in first.requests + target.requests} == {signed}
    assert first.requests[0][1]["Authorization"] == f"Basic {base64.b64encode(b'u:p/@x').decode()}"
    assert not any(headers["Authorization"] for _, headers in target.requests)
    read(f"http://{target.host}/é 100%.txt")
    assert target.requests[-1][0] == "/%C3%A9%20100%25.txt"


def test_proxy_variables_are_honoured(serve, monkeypatch):
    def forward(handler):
        url = urlsplit(handler.path)
        connection = http.client.HTTPConnection("127.0.0.1", url.port)
        connection.request("GET", url.path)
        handler.answer(body=connection.getresponse().read())
        connection.close()

    origin, proxy = serve({}), serve(forward)
    monkeypatch.setenv("http_proxy", f"http://{proxy.host}")
    assert read(origin.url) == BODY
    monkeypatch.setenv("no_proxy", "127.0.0.1")
    assert read(origin.url) == BODY
    assert [path for path, _ in proxy.requests] == [origin.url] and len(origin.requests) == 2


def zipped():
    with zipfile.ZipFile(file := io.BytesIO(), "w") as archive:
        archive.writestr("a.txt", TEXT)
    return file.getvalue()


@pytest.mark.parametrize(
    "form",
    ["http://SECRET@{}/a?k=SECRET", "zip://*.txt::http://u:SECRET@SECRET@{}/a?k=SECRET", "http://SECRET@{}/a.zip"],
)
def test_no_credential_reaches_a_corpus_or_a_log(serve, tmp_path, caplog, form):
    caplog.set_level("DEBUG")
    server = serve({"status": 503}, {"body": zipped() if "zip" in form else TEXT})
    corpus = build(form.format(server.host), tmp_path)
    assert len(corpus) == 1000 and server.url in corpus.origin(0).file
    assert "Trying again" in caplog.text and "SECRET" not in caplog.text
    assert not any(b"SECRET" in path.read_bytes() for path in tmp_path.rglob("*") if path.is_file())


FAILING_URLS = [
    "http://SECRET@{}/a?k=SECRET",
    "zip://a::http://u:SECRET@{}/a?k=SECRET",
    "http://127.0.0.1:SECRET/SECRET@{}/a",
    " http://u:SECRET@{}/a",
    "memory://u:SECRET@{}/*.txt",
    "nosuchprotocol://SECRET@{}/a?k=SECRET",
]
FAILING_STEPS = [
    {"status": 403},
    {"cut": 0},
    {"status": 302, "headers": {"Location": "/b?k=SECRET"}},
    {"status": 302, "headers": {"Location": "nosuchprotocol://u:SECRET@127.0.0.1/"}},
    lambda handler: handler.wfile.write(b"SECRET\r\n\r\n"),
]


def test_no_credential_reaches_an_error_or_its_causes(serve, tmp_path, caplog):
    for form, step in [
        *((form, {"status": 403}) for form in FAILING_URLS),
        *((FAILING_URLS[0], s) for s in FAILING_STEPS),
    ]:
        url = form.format(serve(step).host)
        for call in (
            build,
            lambda url, folder: build([url.strip(), "a text"], folder),
            lambda url, folder: ml.open(url),
        ):
            with pytest.raises(ml.Error) as caught:
                call(url, tmp_path)
            assert "SECRET" not in "".join(traceback.format_exception(caught.value)) + caplog.text


@pytest.mark.parametrize(
    ("url", "module", "extra"),
    [("http://127.0.0.1:1/a", "aiohttp", "remote"), ("zip://a::s3://bucket/a.zip", "s3fs", "s3")],
)
def test_a_missing_library_names_its_extra(monkeypatch, tmp_path, url, module, extra):
    monkeypatch.setitem(sys.modules, module, None)
    with pytest.raises(ml.MissingExtraError, match=rf"needs {module}.*\[{extra}\]"):
        build(url, tmp_path)


@pytest.mark.parametrize("later", [BODY, OTHER], ids=["same", "changed"])
def test_other_file_systems_resume_too_and_never_mix(monkeypatch, tmp_path, later):
    class Breaking(io.BytesIO):
        def read(self, size):
            if self.tell():
                raise ConnectionResetError
            return super().read(min(size, 5000))

    fsspec.filesystem("memory").pipe(url := f"memory://{tmp_path.name}", BODY)
    files = iter([Breaking(BODY), io.BytesIO(later)])
    monkeypatch.setattr(MemoryFileSystem, "_open", lambda *arguments, **options: next(files))
    if later is BODY:
        assert read(url) == BODY
    else:
        with pytest.raises(ml.InputError, match="changed while"):
            read(url)
