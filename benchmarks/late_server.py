"""A web server on loopback that answers late, and counts requests and bytes.

It does as little as it can, since it shares the cores with the reader, as a real one would not.
"""

import email.utils
import multiprocessing
import os
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from socketserver import StreamRequestHandler, ThreadingTCPServer
from typing import Any
from urllib.parse import unquote

_RANGE = re.compile(r"(?im)^range: bytes=(\d*)-(\d*)")


class Server(ThreadingTCPServer):
    daemon_threads = True
    # With the default of 5, a burst of connections waits a second to be retried.
    request_queue_size = 1024

    def __init__(self, folder: str, delay: float, counts: Any) -> None:
        super().__init__(("127.0.0.1", 0), Handler)
        self.folder, self.delay, self.counts = folder, delay, counts


class Handler(StreamRequestHandler):
    """GET and HEAD of files and of ranges of them, on a connection that stays open."""

    server: Server
    disable_nagle_algorithm = True

    def handle(self) -> None:
        with suppress(ConnectionError):
            while lines := list(iter(lambda: self.rfile.readline().decode().strip(), "")):
                time.sleep(self.server.delay)
                method, target, _ = lines[0].split()
                self.answer(method, unquote(target.partition("?")[0]), "\n".join(lines))

    def answer(self, method: str, name: str, request: str) -> None:
        if ".." in name or not os.path.isfile(path := self.server.folder + name):
            self.connection.sendall(b"HTTP/1.1 404 Not Found\r\nContent-Length: 0\r\n\r\n")
            return
        with open(path, "rb", buffering=0) as file:
            status = os.fstat(file.fileno())
            start, stop = 0, (size := status.st_size)
            head = ["HTTP/1.1 200 OK"]
            if asked := _RANGE.search(request):
                first, last = asked.groups()
                start = int(first) if first else max(size - int(last), 0)
                stop = min(int(last) + 1, size) if first and last else size
                head = ["HTTP/1.1 206 Partial", f"Content-Range: bytes {start}-{stop - 1}/{size}"]
            head += [
                f"Content-Length: {stop - start}",
                "Accept-Ranges: bytes",
                f'ETag: "{size:x}-{status.st_mtime_ns:x}"',
                f"Last-Modified: {email.utils.formatdate(status.st_mtime, usegmt=True)}",
            ]
            length = stop - start if method == "GET" else 0
            with self.server.counts.get_lock():
                self.server.counts[0] += 1
                self.server.counts[1] += length
            self.connection.sendall("\r\n".join([*head, "", ""]).encode())
            if length > 0:
                self.connection.sendfile(file, start, length)


def _serve(folder: str, delay: float, counts: Any, port: Any) -> None:
    server = Server(folder, delay, counts)
    port.put(server.server_address[1])
    server.serve_forever()


@contextmanager
def serving(folder: Path, delay: float) -> Iterator[tuple[str, Any]]:
    """The URL of a server process, and its counts of requests and of bytes."""
    context = multiprocessing.get_context("spawn")
    counts, port = context.Array("q", 2), context.Queue()
    process = context.Process(target=_serve, args=(str(folder), delay, counts, port), daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{port.get(timeout=120)}", counts
    finally:
        process.terminate()
        process.join()
