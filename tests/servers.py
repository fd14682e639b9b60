"""A folder served over HTTP, as a part of the Hub and as buckets, and a whole S3 server. All listen on 127.0.0.1."""

import json
import os
import random
import re
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from urllib.parse import parse_qs, unquote, urlsplit

FAULTS = ("refused", "stalled", "cut", "corrupted")
DROP = "drop"
_USUAL_HEADERS = {"Accept-Ranges": "bytes", "ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
"""With these, S3 clients can read from it too."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def parse_request(self):
        """Reads the request. Returning False here ends it, before any `do_` method."""
        if not super().parse_request():
            return False
        self.body = self.rfile.read(int(self.headers["Content-Length"] or 0))
        self.server.requests.append((self.command, self.path, self.headers))
        answer = self.server.instead(self)
        if answer == DROP:
            self.close_connection = True
        elif answer:
            self._reply(*answer)
        return not answer

    def _reply(self, status, headers=(), body=""):
        self._start(status, len(body), headers)
        if self.command != "HEAD":
            self.wfile.write(body.encode())

    def _hub_listing(self, path):
        root, tree = self.server.folder, re.fullmatch(r"/api/datasets/u/d/tree/[^/]+/?(.*)", path)
        if not tree:
            return self._reply(200, {}, json.dumps({"id": "u/d", "sha": "0" * 40}))
        if not (root / tree[1]).is_dir():
            return self._reply(404, {"X-Error-Code": "EntryNotFound"})
        entries = [
            {"type": "file" if each.is_file() else "directory", "path": str(each.relative_to(root))}
            | {"oid": "0" * 40, "size": each.stat().st_size}
            for each in (root / tree[1]).glob("**/*" if "recursive=true" in self.path.lower() else "*")
        ]
        return self._reply(200, {}, json.dumps(entries))

    def _s3_listing(self, bucket, query):
        prefix, entries = query.get("prefix", [""])[0], set()
        for file in bucket.rglob("*"):
            key = str(file.relative_to(bucket))
            if file.is_file() and key.startswith(prefix):
                folder, slash, _ = key.removeprefix(prefix).partition("/")
                if slash and "delimiter" in query:
                    entries.add(f"<CommonPrefixes><Prefix>{prefix}{folder}/</Prefix></CommonPrefixes>")
                else:
                    entries.add(f"<Contents><Key>{key}</Key><Size>{file.stat().st_size}</Size></Contents>")
        listed = "".join(sorted(entries))
        self._reply(200, {}, f"<ListBucketResult><KeyCount>{len(entries)}</KeyCount>{listed}</ListBucketResult>")

    def do_PUT(self):
        file = self.server.folder / self.path.lstrip("/")
        file.parent.mkdir(parents=True, exist_ok=True)
        file.write_bytes(self.body)
        self._reply(200)

    def do_DELETE(self):
        (self.server.folder / self.path.lstrip("/")).unlink(missing_ok=True)
        self._reply(204)

    def do_HEAD(self):
        self.do_GET(with_body=False)

    def do_GET(self, with_body=True):
        server, name = self.server, self.path.partition("?")[0].lstrip("/")
        name = re.sub(r"^datasets/u/d/resolve/[^/]+/", "", name)
        if name.startswith("api/"):
            return self._hub_listing(unquote(f"/{name}"))
        if "list-type" in self.path:
            return self._s3_listing(server.folder / name, parse_qs(urlsplit(self.path).query))
        time.sleep(server.delay)
        fault = server.rng.choice(FAULTS) if server.rng.random() < server.fault_share else None
        server.faults[fault] += 1
        if server.is_down:
            self.close_connection = True
        elif fault == "refused" or not (server.folder / name).is_file():
            self._start(503 if fault == "refused" else 404, 0)
        else:
            with open(server.folder / name, "rb") as file:
                size = os.fstat(file.fileno()).st_size
                first, _, last = (self.headers["Range"] or "0-").removeprefix("bytes=").partition("-")
                start, end = int(first), min(size, int(last or size) + 1)
                count, sent = max(0, end - start), f"{start}-{end - 1}" if end > start else "*"
                status = 200 if not self.headers["Range"] else 206 if count else 416
                self._start(status, count, {"Content-Range": f"bytes {sent}/{size}"} if status != 200 else {})
                if with_body and count:
                    server.sent.append((name, start, end))
                    with suppress(OSError):
                        self._send(file, start, count, fault)

    def _start(self, status, size, headers=()):
        self.send_response(status)
        for name, value in {"Content-Length": size, **_USUAL_HEADERS, **dict(headers)}.items():
            self.send_header(name, str(value))
        self.end_headers()

    def _send(self, file, start, count, fault):
        if fault == "corrupted":
            body = bytearray(os.pread(file.fileno(), count, start))
            body[self.server.rng.randrange(count)] ^= 1
            self.wfile.write(body)
            return
        self.connection.sendfile(file, start, count // 2 + 1 if fault else count)
        self.close_connection = bool(fault)
        if fault == "stalled":
            self.rfile.read(1)

    def log_message(self, *details):
        pass


class FolderServer(ThreadingHTTPServer):
    """The folder is also the Hub's data set `u/d`, and each folder in it is a bucket."""

    request_queue_size = 512
    block_on_close = False

    def __init__(self, folder, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay, self.url = folder, delay, f"http://127.0.0.1:{self.server_port}"
        self.fault_share, self.is_down, self.rng = 0.0, False, random.Random(0)
        self.sent, self.faults, self.requests = [], Counter(), []
        self.instead = lambda request: None
        """May answer a request otherwise: with (status, headers, body), or DROP to close the connection."""
        threading.Thread(target=self.serve_forever, args=(0.005,), daemon=True).start()

    @property
    def bytes_sent(self):
        return sum(end - start for _, start, end in self.sent)

    def handle_error(self, request, address):
        if not isinstance(sys.exc_info()[1], ConnectionError):
            super().handle_error(request, address)

    def __exit__(self, *details):
        self.shutdown()
        self.server_close()


def s3_environment(endpoint):
    """Keeps every client from looking for a cloud or for real keys."""
    settings = {"ACCESS_KEY_ID": "a", "SECRET_ACCESS_KEY": "b", "DEFAULT_REGION": "us-east-1", "ENDPOINT_URL": endpoint}
    named = {f"AWS_{name}": value for name, value in {**settings, "EC2_METADATA_DISABLED": "true"}.items()}
    return named | {"S3_ENDPOINT_URL": endpoint}


@contextmanager
def s3_server(monkeypatch):
    """With an empty `bucket`."""
    import s3fs
    from moto.server import ThreadedMotoServer

    (server := ThreadedMotoServer("127.0.0.1", 0, verbose=False)).start()
    endpoint = f"http://127.0.0.1:{server.get_host_and_port()[1]}"
    for name, value in s3_environment(endpoint).items():
        monkeypatch.setenv(name, value)
    s3fs.S3FileSystem.clear_instance_cache()
    try:
        (system := s3fs.S3FileSystem(endpoint_url=endpoint)).call_s3("create_bucket", Bucket="bucket")
        yield system
    finally:
        server.stop()
