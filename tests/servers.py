"""A folder served over HTTP, with ranges, and an S3 server. Both listen on 127.0.0.1 alone."""

import os
import random
import sys
import threading
import time
from collections import Counter
from contextlib import contextmanager, suppress
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer

FAULTS = ("refused", "stalled", "cut", "corrupted")
_USUAL_HEADERS = {"Accept-Ranges": "bytes", "ETag": '"1"', "Last-Modified": "Thu, 01 Jan 2026 00:00:00 GMT"}
"""With these, S3 clients can read from it too."""


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def do_HEAD(self):
        self.do_GET(with_body=False)

    def do_GET(self, with_body=True):
        server, name = self.server, self.path.partition("?")[0].lstrip("/")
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
    request_queue_size = 512
    block_on_close = False

    def __init__(self, folder, delay=0.0):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.delay, self.url = folder, delay, f"http://127.0.0.1:{self.server_port}"
        self.fault_share, self.is_down, self.rng = 0.0, False, random.Random(0)
        self.sent, self.faults = [], Counter()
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
