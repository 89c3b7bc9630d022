"""A real HTTP server on loopback that serves a folder, logs each request and fails on demand.

with serve(folder) as server:
    server.fail(Fault(cut_after=1000), Fault(status=503))  # the next two GET requests
    download(server.url("data.h5"))
    assert [request.range for request in server.gets] == [None, "bytes=1000-", "bytes=1000-"]
"""

import contextlib
import email.utils
import re
import socket
import ssl
import threading
import time
from collections import deque
from dataclasses import dataclass
from email.message import Message
from http.server import BaseHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from urllib.parse import quote, unquote, urlsplit


@dataclass(frozen=True)
class Fault:
    """What goes wrong with one response. The default is nothing."""

    status: int | None = None  # answer with this and no body
    headers: dict | None = None  # and with these
    hang_up: bool = False  # close the connection without an answer
    cut_after: int | None = None  # drop the connection after this many bytes of the body
    stall_after: int | None = None  # send this many bytes, then wait for `Server.release`
    wrong_bytes: bool = False  # flip the middle byte of the body


@dataclass
class Request:
    method: str
    path: str
    query: str
    headers: Message
    status: int | None = None
    length: int = 0  # bytes of the body that the server set out to send

    @property
    def range(self):
        return self.headers["Range"]


class Server(ThreadingHTTPServer):
    """Its attributes may be changed while it runs.

    Attributes:
        requests: Each request so far, oldest first.
        latency: Seconds added to each request.
        ranges: Whether `Range` is honoured.
        if_range: Whether `If-Range` is honoured.
        validators: Which of `ETag` and `Last-Modified` are sent.
        lengths: Whether `Content-Length` is sent.
        head: Whether HEAD is allowed. Signed URLs allow GET alone.
        redirects: From a path such as `/old.h5` to the location that it redirects to.
        authorization: The `Authorization` header to insist on.
        denies_missing: Whether all that is no file gets 403, as from a bucket that is not listed.
        connections: Each connection so far.
        always: A fault for every request, HEAD too.
        stalled: Set once a response has stalled.
        release: Set it to let stalled responses go on.
    """

    daemon_threads = True
    request_queue_size = 256

    def __init__(self, folder, latency=0.0, tls=None):
        super().__init__(("127.0.0.1", 0), _Handler)
        self.folder, self.latency = Path(folder), latency
        self.requests, self.faults, self.redirects = [], deque(), {}
        self.tls, self.connections, self.denies_missing = tls, [], False
        self.ranges = self.if_range = self.lengths = self.head = True
        self.validators = ("ETag", "Last-Modified")
        self.authorization = self.always = None
        self.stalled, self.release = threading.Event(), threading.Event()

    def url(self, name=""):
        scheme = "https" if self.tls else "http"
        return f"{scheme}://127.0.0.1:{self.server_port}/{quote(name, safe='/*')}"

    def fail(self, *faults):
        """Spoil the next GET requests for files, one fault each."""
        self.faults.extend(faults)

    @property
    def gets(self):
        return [request for request in self.requests if request.method == "GET"]

    def stop(self):
        """Go offline: open connections end, and new ones are refused."""
        self.release.set()
        self.shutdown()
        self.server_close()
        for connection in list(self.connections):
            with contextlib.suppress(OSError):
                connection.shutdown(socket.SHUT_RDWR)

    def get_request(self):
        connection, address = super().get_request()
        if self.tls:
            connection = self.tls.wrap_socket(connection, True, do_handshake_on_connect=False)
        self.connections.append(connection)
        return connection, address


@contextlib.contextmanager
def serve(folder, latency=0.0, tls=None):
    """`tls` is the `ssl.SSLContext` of a server that speaks HTTPS."""
    server = Server(folder, latency, tls)
    threading.Thread(target=server.serve_forever, args=(0.01,), daemon=True).start()
    try:
        yield server
    finally:
        server.stop()


class _Handler(BaseHTTPRequestHandler):
    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def handle(self):
        with contextlib.suppress(ConnectionError, ssl.SSLError):
            super().handle()

    def log_message(self, format, *args):
        pass

    def do_GET(self):
        server, parts = self.server, urlsplit(self.path)
        self.entry = Request(self.command, unquote(parts.path), parts.query, self.headers)
        server.requests.append(self.entry)
        time.sleep(server.latency)
        path = server.folder / self.entry.path.lstrip("/")
        fault = server.always or Fault()
        if self.command == "GET" and not server.always and path.is_file():
            with contextlib.suppress(IndexError):
                fault = server.faults.popleft()
        if fault.hang_up:
            self.close_connection = True
        elif fault.status:
            self.reply(fault.status, fault.headers)
        elif server.authorization not in (None, self.headers["Authorization"]):
            self.reply(401)
        elif self.command == "HEAD" and not server.head:
            self.reply(403)
        elif self.entry.path in server.redirects:
            self.reply(302, {"Location": server.redirects[self.entry.path]})
        elif server.denies_missing and not path.is_file():
            self.reply(403)
        elif ".." in path.parts or not path.exists():
            self.reply(404)
        elif path.is_dir():
            names = sorted(quote(each.name) + "/" * each.is_dir() for each in path.iterdir())
            page = "".join(f'<a href="{name}">{name}</a>\n' for name in names)
            self.reply(200, {"Content-Type": "text/html"}, page.encode())
        else:
            self.send_file(path, fault)

    do_HEAD = do_GET

    def send_file(self, path, fault):
        server, status = self.server, path.stat()
        size = status.st_size
        validators = {
            "ETag": f'"{size:x}-{status.st_mtime_ns:x}"',
            "Last-Modified": email.utils.formatdate(status.st_mtime, usegmt=True),
        }
        headers = {name: validators[name] for name in server.validators}
        current = not server.if_range or self.headers["If-Range"] in (None, *headers.values())
        asked = re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers["Range"] or "")
        code, start, stop = 200, 0, size
        if server.ranges:
            headers["Accept-Ranges"] = "bytes"
        if server.ranges and asked and current:
            first, last = asked.groups()
            start = int(first) if first else max(size - int(last), 0)
            stop = min(int(last) + 1, size) if first and last else size
            if start >= size:
                return self.reply(416, {"Content-Range": f"bytes */{size}"})
            code, headers["Content-Range"] = 206, f"bytes {start}-{stop - 1}/{size}"
        with path.open("rb") as file:
            file.seek(start)
            body = bytearray(file.read(stop - start))
        if fault.wrong_bytes:
            body[len(body) // 2] ^= 0xFF
        self.reply(code, headers, body, fault.cut_after, fault.stall_after)

    def reply(self, status, headers=None, body=b"", cut_after=None, stall_after=None):
        self.entry.status = status
        self.send_response(status)
        for name, value in (headers or {}).items():
            self.send_header(name, value)
        if self.server.lengths:
            self.send_header("Content-Length", str(len(body)))
        else:
            self.send_header("Connection", "close")
        self.end_headers()
        if self.command == "HEAD":
            return
        if cut_after is not None:
            body, self.close_connection = body[:cut_after], True
        self.entry.length = len(body)
        if stall_after is not None:
            self.wfile.write(body[:stall_after])
            self.server.stalled.set()
            self.server.release.wait()
            body = body[stall_after:]
        self.wfile.write(body)
