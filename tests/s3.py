"""S3 on loopback: an emulator, a real server, and a gateway in front of either that misbehaves.

The real server is the one at `LAZYDS_TEST_S3`, which `.ci/s3-server` starts.
"""

import contextlib
import os
import socket
import subprocess
import sys
import threading
import time
import uuid
from http.client import HTTPConnection
from http.server import BaseHTTPRequestHandler
from urllib.parse import urlsplit

import pytest

from tests.http_server import Request, serve

SECRET = "a-secret-of-the-tests"


def listens(url):
    with socket.socket() as probe:
        return probe.connect_ex(("127.0.0.1", urlsplit(url).port)) == 0


@pytest.fixture(scope="session")
def emulator():
    pytest.importorskip("moto")
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        port = probe.getsockname()[1]
    command = [sys.executable, "-m", "moto.server", "-H", "127.0.0.1", "-p", str(port)]
    url = f"http://127.0.0.1:{port}"
    with subprocess.Popen(command, stderr=subprocess.DEVNULL, stdout=subprocess.DEVNULL) as server:
        try:
            for _ in range(600):
                if listens(url):
                    break
                time.sleep(0.1)
            yield url
        finally:
            server.kill()


@pytest.fixture
def real_server():
    url = os.environ.get("LAZYDS_TEST_S3", "")
    if not (url.startswith("http://127.0.0.1:") and listens(url)):
        pytest.skip("LAZYDS_TEST_S3 names no running server: see .ci/s3-server")
    return url


@pytest.fixture
def endpoint(request):
    """The real server where there is one, or the one that `on_both_servers` names."""
    running = "LAZYDS_TEST_S3" in os.environ and listens(os.environ["LAZYDS_TEST_S3"])
    default = "real_server" if running else "emulator"
    return request.getfixturevalue(getattr(request, "param", default))


on_both_servers = pytest.mark.parametrize("endpoint", ["emulator", "real_server"], indirect=True)


@pytest.fixture
def s3(endpoint):
    """The file system, and the arguments that put a cache in a new bucket."""
    options = {"endpoint_url": endpoint, "key": "testing", "secret": SECRET}
    fs = pytest.importorskip("s3fs").S3FileSystem(**options, use_listings_cache=False)
    fs.mkdir(bucket := uuid.uuid4().hex)
    return fs, {"cache_dir": f"s3://{bucket}/caches", "storage_options": options}


@contextlib.contextmanager
def gateway(target, tls=None):
    """A server that passes every request on to `target`, whatever host it names.

    So it also serves as a proxy. Its `refuse(request)` may give a status, S3's code for it, and
    headers, to answer with instead. It is asked again once `request.status` is the target's.
    """
    with serve(".", tls=tls) as server:
        server.RequestHandlerClass = _Gateway
        server.target, server.refuse = urlsplit(target), lambda request: None
        yield server


class _Gateway(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(OSError):
            super().handle()

    def log_message(self, format, *args):
        pass

    def do_GET(self):
        parts, server = urlsplit(self.path), self.server
        server.requests.append(
            entry := Request(self.command, parts.path, parts.query, self.headers)
        )
        sent = self.rfile.read(int(self.headers["Content-Length"] or 0))
        if not (refusal := server.refuse(entry)):
            with contextlib.closing(HTTPConnection(server.target.netloc)) as target:
                path = parts._replace(scheme="", netloc="").geturl()
                target.request(self.command, path, sent or None, dict(self.headers))
                answer = target.getresponse()
                entry.status, headers, body = answer.status, answer.headers, answer.read()
            refusal = server.refuse(entry)
        if refusal:
            entry.status, code, headers = refusal
            body = f"<Error><Code>{code}</Code><Message>Told {code}</Message></Error>".encode()
        self.send_response_only(entry.status)
        for name, value in headers.items():
            if name.lower() not in ("content-length", "transfer-encoding", "connection"):
                self.send_header(name, value)
        is_head = self.command == "HEAD"
        self.send_header(
            "Content-Length", headers.get("Content-Length", 0) if is_head else len(body)
        )
        self.end_headers()
        self.wfile.write(b"" if is_head else body)

    do_HEAD = do_PUT = do_POST = do_DELETE = do_GET

    def do_CONNECT(self):
        self.server.requests.append(Request(self.command, self.path, "", self.headers))
        with socket.create_connection(("127.0.0.1", self.server.target.port)) as target:
            self.send_response_only(200)
            self.end_headers()
            threading.Thread(target=_pump, args=(target, self.connection), daemon=True).start()
            _pump(self.connection, target)
        self.close_connection = True


def _pump(source, sink):
    with contextlib.suppress(OSError):
        while block := source.recv(1 << 16):
            sink.sendall(block)
