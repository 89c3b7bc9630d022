"""A block shuffle over HTTP at 20 ms a request, against its first release and litdata."""

import io
import json
import os
import sys
import tarfile
import tempfile
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from functools import partial
from http.client import HTTPConnection
from importlib.util import find_spec
from pathlib import Path
from statistics import fmean
from subprocess import PIPE, Popen, run
from typing import Any
from urllib.parse import urlsplit

import numpy as np

import lazyds
from benchmarks import harness
from benchmarks.harness import Target, number
from benchmarks.late_server import serving
from benchmarks.synthetic import Generated, require_each_once, rows_in, values
from benchmarks.workloads import BATCH, Array

CLASSES = 100
MIXING_BATCH = 64
REPOSITORY = Path(__file__).parents[1]
RELEASE = "66b0c78"
BLOCK, IN_ORDER, RELEASED = 'shuffle="block"', "shuffle=False", f"the same at {RELEASE}"
WHOLE = "whole shards in order, unchecked and discarded"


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


@contextmanager
def reader(library: str, code: Path) -> Iterator[Callable[..., tuple[float, Array]]]:
    """A process with the lazyds in the folder `code`. Each call gives an epoch's time and ids."""
    path = os.pathsep.join(filter(None, [str(code), os.environ.get("PYTHONPATH")]))
    # -P keeps the script's folder off the path, where its neighbours would hide libraries.
    command = [sys.executable, "-P", REPOSITORY / "benchmarks" / "remote_epochs.py", library]
    environment = os.environ | {"PYTHONPATH": path}
    with Popen(command, stdin=PIPE, stdout=PIPE, text=True, env=environment) as process:

        def epoch(**options: Any) -> tuple[float, Array]:
            assert process.stdin and process.stdout
            print(json.dumps({"batch": BATCH} | options), file=process.stdin, flush=True)
            seconds, ids = json.loads(process.stdout.readline())
            return seconds, np.array(ids)

        yield epoch


def check_out(commit: str, folder: Path) -> Path | None:
    """The package as it was at a commit, or `None` if this copy has no such history."""
    done = run(["git", "archive", commit, "lazyds"], cwd=REPOSITORY, capture_output=True)
    if done.returncode:
        return None
    with tarfile.open(fileobj=io.BytesIO(done.stdout)) as archive:
        archive.extractall(folder, filter="data")
    return folder


def write_litdata(folder: Path, length: int) -> None:
    """The same rows in litdata's chunks, of the size that it recommends."""
    os.environ["LITDATA_DISABLE_VERSION_CHECK"] = "1"
    if not (folder / "index.json").exists():
        from litdata.streaming import Cache

        folder.mkdir(exist_ok=True)
        cache = Cache(str(folder), chunk_bytes="64MB")
        for ids in np.array_split(np.arange(length), 1 + length // 256):
            for row, value in zip(ids.tolist(), values(ids), strict=True):
                cache[row] = {"value": value, "label": row}
        cache.done()
        cache.merge()


def print_mixing(ids: Array) -> None:
    ours = classes_per_batch(ids)
    uniform = classes_per_batch(np.random.default_rng(0).permutation(len(ids)))
    harness.print_table(
        f"Classes in a batch of {MIXING_BATCH}, from {CLASSES} sorted classes",
        ["order", "first batch", "first ten", "mean", "least"],
        [
            [name, each[0], number(fmean(each[:10])), number(fmean(each)), min(each)]
            for name, each in {BLOCK: ours, "uniform": uniform}.items()
        ],
    )


def measure(build: Path, length: int, budget: int, args: Any) -> list[Target]:
    shards = [each for each in harness.files_under(build) if each.suffix != ".json"]
    names = [each.relative_to(build).as_posix() for each in shards]
    stored, served, traffic = sum(each.stat().st_size for each in shards), build.parents[1], {}

    def rate(name: str) -> float:
        counts[:] = 0, 0
        elapsed, ids = readers[name]()
        traffic[name] = counts[:]
        print(f"{elapsed:6.2f} s  {name}", file=sys.stderr, flush=True)
        if ids is not None:
            require_each_once(ids, length)
        return stored / 1e6 / elapsed

    with ExitStack() as stack:
        server, counts = stack.enter_context(serving(served, args.delay))
        url = f"{server}/{build.parent.name}/{build.name}"
        options = {"url": url, "budget": budget}
        today = partial(stack.enter_context(reader("lazyds", REPOSITORY)), **options)
        readers: dict[str, Any] = {
            BLOCK: partial(today, shuffle="block"),
            IN_ORDER: partial(today, shuffle=False),
            WHOLE: lambda: (harness.seconds(partial(fetch_in_order, url, names)), None),
        }
        scratch = Path(stack.enter_context(tempfile.TemporaryDirectory()))
        if "released" in args.only and (code := check_out(RELEASE, scratch)):
            released = stack.enter_context(reader("lazyds", code))
            readers[RELEASED] = partial(released, shuffle="block", **options)
        if "litdata" in args.only and find_spec("litdata"):
            write_litdata(served / "litdata", length)
            harness.read_through(served / "litdata")
            for workers, ahead in ((0, 8), (harness.cores(), 4)):
                # Each in its own process: obstore, once used, cannot serve forked workers.
                epoch = stack.enter_context(reader("litdata", REPOSITORY))
                readers[f"litdata, {workers} workers, {ahead} chunks ahead"] = partial(
                    epoch, url="s3://litdata/", endpoint=server, workers=workers, ahead=ahead
                )
        # A round that is not counted, in which every process finishes starting.
        for name in readers:
            rate(name)
        rates = harness.in_turn({name: partial(rate, name) for name in readers}, args.rounds)
        mixed = today(shuffle="block", batch=MIXING_BATCH)[1]
    harness.print_table(
        f"{stored / 1e6:,.0f} MB over HTTP, with a memory budget of {budget / 1e6:,.0f} MB",
        ["reader", "MB/s", "requests", "bytes fetched / stored"],
        [[name, rates[name], calls, number(n / stored)] for name, (calls, n) in traffic.items()],
    )
    print_mixing(mixed)

    def against(name: str, goal: float) -> Target:
        others = [each.median for other, each in rates.items() if other.startswith(name)]
        ratio = rates[BLOCK].median / max(others) if others else None
        return Target(f"block shuffle / {name}", ratio, goal)

    return [
        against(RELEASED, 2),
        against("litdata", 1),
        against(IN_ORDER, 0.7),
        against(WHOLE, 0.7),
    ]


def main() -> None:
    parser = harness.arguments(__doc__)
    parser.add_argument("--delay", type=float, default=0.02, help="seconds added to each request")
    parser.add_argument("--budget", type=float, default=0.25, help="as a share of the data's size")
    parser.add_argument("--size", type=float, default=2e9, help="bytes of data")
    harness.add_subset(parser, "--only", ["released", "litdata"])
    args = parser.parse_args()
    size = 6e7 if args.quick else args.size
    with harness.data_folder(args.data) as root:
        served = root / f"remote-{size:.0f}"
        cached = lazyds.materialize(Generated(rows_in(size)), cache_dir=served)
        build = Path(cached.encoding["source"])
        harness.read_through(build)
        targets = measure(build, rows_in(size), int(size * args.budget), args)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
