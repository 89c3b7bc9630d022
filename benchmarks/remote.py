"""A block shuffle over HTTP with 20 ms added to each request, against reading in order."""

import multiprocessing
import re
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from functools import partial
from http.client import HTTPConnection
from http.server import SimpleHTTPRequestHandler, ThreadingHTTPServer
from pathlib import Path
from statistics import fmean
from typing import Any
from urllib.parse import urlsplit

import numpy as np

import lazyds
from benchmarks import harness
from benchmarks.harness import Target, number
from benchmarks.synthetic import Generated, consume, require_each_once, rows_in
from benchmarks.workloads import BATCH, Array
from lazyds.torch import StreamDataset

CLASSES = 100
MIXING_BATCH = 64


class Handler(SimpleHTTPRequestHandler):
    """Serves files and ranges of them late, and counts requests and bytes."""

    protocol_version = "HTTP/1.1"
    disable_nagle_algorithm = True

    def __init__(self, *args: Any, delay: float, counts: Any, directory: str) -> None:
        self.delay, self.counts = delay, counts
        super().__init__(*args, directory=directory)

    def do_GET(self) -> None:
        time.sleep(self.delay)
        path = Path(self.translate_path(self.path))
        if not path.is_file():
            self.send_error(404)
            return
        start, stop = 0, (size := (status := path.stat()).st_size)
        if asked := re.fullmatch(r"bytes=(\d*)-(\d*)", self.headers.get("Range", "")):
            first, last = asked.groups()
            start = int(first) if first else max(size - int(last), 0)
            stop = min(int(last) + 1, size) if first and last else size
        self.send_response(206 if asked else 200)
        if asked:
            self.send_header("Content-Range", f"bytes {start}-{stop - 1}/{size}")
        self.send_header("Content-Length", str(stop - start))
        self.send_header("Accept-Ranges", "bytes")
        self.send_header("ETag", f'"{size:x}-{status.st_mtime_ns:x}"')
        self.send_header("Last-Modified", self.date_time_string(status.st_mtime))
        self.end_headers()
        sent = 0
        if self.command == "GET" and stop > start:
            with path.open("rb") as file, suppress(ConnectionError):
                sent = self.connection.sendfile(file, start, stop - start)
        with self.counts.get_lock():
            self.counts[0] += 1
            self.counts[1] += sent

    do_HEAD = do_GET

    def log_message(self, format: str, *args: Any) -> None:
        pass


class Server(ThreadingHTTPServer):
    # With the default of 5, a burst of connections waits a second to be retried.
    request_queue_size = 1024


def _serve(folder: str, delay: float, counts: Any, port: Any) -> None:
    server = Server(
        ("127.0.0.1", 0), partial(Handler, delay=delay, counts=counts, directory=folder)
    )
    port.put(server.server_port)
    server.serve_forever()


@contextmanager
def serving(folder: Path, delay: float) -> Iterator[tuple[str, Any]]:
    """The URL of a server process on loopback, and its counts of requests and of bytes."""
    context = multiprocessing.get_context("spawn")
    counts, port = context.Array("q", 2), context.Queue()
    process = context.Process(target=_serve, args=(str(folder), delay, counts, port), daemon=True)
    process.start()
    try:
        yield f"http://127.0.0.1:{port.get(timeout=120)}", counts
    finally:
        process.terminate()
        process.join()


def fetch_in_order(url: str, names: list[str]) -> None:
    """Download each shard whole over one connection, and do nothing with it."""
    parts, buffer = urlsplit(url), bytearray(8 << 20)
    connection = HTTPConnection(parts.netloc)
    for name in names:
        connection.request("GET", f"{parts.path}/{name}")
        response = connection.getresponse()
        while response.readinto(buffer):
            pass
    connection.close()


def classes_per_batch(ids: Array) -> list[int]:
    """How many classes each full batch has, were the rows sorted by class."""
    classes = (ids * CLASSES // len(ids))[: len(ids) // MIXING_BATCH * MIXING_BATCH]
    return [len(set(batch)) for batch in classes.reshape(-1, MIXING_BATCH).tolist()]


def measure(url: str, counts: Any, build: Path, budget: int, rounds: int) -> list[Target]:
    shards = [each for each in harness.files_under(build) if each.suffix != ".json"]
    stored = sum(each.stat().st_size for each in shards)
    length = lazyds.open(build).sizes["sample"]
    traffic = {}

    def epoch(shuffle: Any, batch: int = BATCH) -> Array:
        with lazyds.open(url) as ds:
            return consume(StreamDataset(ds, batch, shuffle=shuffle, memory_budget=budget))

    def rate(name: str) -> float:
        counts[:] = 0, 0
        ids, elapsed = harness.timed(readers[name])
        traffic[name] = counts[:]
        if ids is not None:
            require_each_once(ids, length)
        return stored / 1e6 / elapsed

    names = [each.relative_to(build).as_posix() for each in shards]
    readers: dict[str, Any] = {
        'shuffle="block"': partial(epoch, "block"),
        "shuffle=False": partial(epoch, False),
        "whole shards in order, unchecked and discarded": partial(fetch_in_order, url, names),
    }
    rates = harness.in_turn({name: partial(rate, name) for name in readers}, rounds)
    harness.print_table(
        f"{stored / 1e6:,.0f} MB over HTTP, with a memory budget of {budget / 1e6:,.0f} MB",
        ["reader", "MB/s", "requests", "bytes fetched / stored"],
        [[name, rates[name], calls, number(n / stored)] for name, (calls, n) in traffic.items()],
    )

    ours = classes_per_batch(epoch("block", MIXING_BATCH))
    uniform = classes_per_batch(np.random.default_rng(0).permutation(length))
    harness.print_table(
        f"Classes in a batch of {MIXING_BATCH}, from {CLASSES} sorted classes",
        ["order", "first batch", "first ten", "mean", "least"],
        [
            [name, each[0], number(fmean(each[:10])), number(fmean(each)), min(each)]
            for name, each in {'shuffle="block"': ours, "uniform": uniform}.items()
        ],
    )
    block, in_order, whole = (each.median for each in rates.values())
    return [
        Target("block shuffle / shuffle=False", block / in_order, 0.7),
        Target("block shuffle / whole shards in order", block / whole, 0.7),
    ]


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--delay", type=float, default=0.02, help="seconds added to each request")
    parser.add_argument("--budget", type=float, default=0.25, help="as a share of the data's size")
    args = parser.parse_args()
    size = 6e7 if args.quick else 2e9
    with harness.data_folder(args.data) as root:
        cached = lazyds.materialize(Generated(rows_in(size)), cache_dir=root / "remote")
        build = Path(cached.encoding["source"])
        harness.read_through(build)
        with serving(root / "remote", args.delay) as (server, counts):
            url = f"{server}/{build.parent.name}/{build.name}"
            targets = measure(url, counts, build, int(size * args.budget), args.rounds)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
