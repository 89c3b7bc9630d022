"""Time and memory at ten times the size: a large cache, many shards, and a billion rows."""

import os
import tempfile
import time
from collections.abc import Iterator
from contextlib import contextmanager
from itertools import takewhile
from pathlib import Path
from typing import Any

import numpy as np
import psutil

import lazyds
from benchmarks import harness
from benchmarks.harness import FLAT, Run, Target, number
from benchmarks.synthetic import Generated, consume, require_each_once, rows_in
from benchmarks.workloads import BATCH, WrongDataError
from lazyds.torch import StreamDataset
from lazyds.torch.stream.order import EpochOrder, Sampling

OPEN_FILES = 256
# A global shuffle of more than fits in memory can take very long, and is cut short.
BOX_SECONDS = 40


def report(title: str, unit: str, runs: dict[int, Run[float]]) -> list[Target]:
    """Compare a small run with a large one. Each returned its samples per second."""
    rows = [
        [f"{size:,}", number(run.result), number(1e9 / run.result), number(run.peak / 1e6)]
        for size, run in runs.items()
    ]
    harness.print_table(title, [unit, "samples/s", "ns each", "peak MB"], rows)
    small, large = runs.values()
    return [
        Target(f"{title}: time per sample, tenfold", small.result / large.result, 1, True),
        Target(f"{title}: memory, tenfold", large.peak / small.peak, FLAT, True),
    ]


def stream(build: str, options: dict[str, Any], group: Path | None = None) -> float:
    """The samples per second of a first epoch, opening included."""
    if group:
        (group / "cgroup.procs").write_text(str(os.getpid()))
    start = time.perf_counter()
    ds = lazyds.open(build)
    batches = StreamDataset(ds, BATCH, **options)
    ids = consume(takewhile(lambda _: time.perf_counter() - start < BOX_SECONDS, batches))
    elapsed = time.perf_counter() - start
    if elapsed < BOX_SECONDS:
        require_each_once(ids, ds.sizes["sample"])
    else:
        print(f"Cut short after {len(ids):,} of {ds.sizes['sample']:,} samples: {options}")
    return len(ids) / elapsed


@contextmanager
def built(root: Path, source: Generated, **options: Any) -> Iterator[str]:
    """A cache that is deleted afterwards."""
    with tempfile.TemporaryDirectory(dir=root) as folder:
        with lazyds.materialize(source, cache_dir=folder, **options) as cached:
            build = cached.encoding["source"]
        yield build


@contextmanager
def memory_group(parent: Path | None, limit: int) -> Iterator[Path | None]:
    """A new cgroup below `parent`. Its limit covers the page cache, as `ulimit` does not."""
    if parent is None:
        yield None
        return
    group = parent / f"lazyds-benchmark-{os.getpid()}"
    group.mkdir()
    try:
        name = "memory.max" if (group / "memory.max").exists() else "memory.limit_in_bytes"
        (group / name).write_text(str(limit))
        yield group
    finally:
        group.rmdir()


def large_cache(root: Path, args: Any) -> list[Target]:
    size = args.gigabytes * 1e9 if args.gigabytes else 3e8 if args.quick else 2e10
    limit = int(args.limit * 1e9)
    if args.cgroup:
        print(f"\nThe reader is held to {limit / 1e9:g} GB, page cache included.")
    else:
        memory = psutil.virtual_memory().total
        print(f"\nThe reader is unconstrained: it has the machine's {memory / 1e9:.1f} GB.")
    shuffles: dict[str, dict[str, Any]] = {
        "Block shuffle, cold": {
            "shuffle": "block",
            "memory_budget": min(512 << 20, int(size / 20)),
        },
        "Global shuffle, cold": {},
    }
    runs: dict[str, dict[int, Run[float]]] = {title: {} for title in shuffles}
    for each in (size / 10, size):
        with built(root, Generated(rows_in(each))) as build:
            for title, options in shuffles.items():
                harness.evict(Path(build))
                with memory_group(args.cgroup, limit) as group:
                    run = harness.in_subprocess(stream, build, options, group)
                runs[title][round(each / 1e6)] = run
    return [target for title in runs for target in report(title, "cache, MB", runs[title])]


def stream_with_few_files(build: str) -> float:
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    return stream(build, {})


def many_shards(root: Path, args: Any) -> list[Target]:
    shard_bytes, row_bytes, runs = 64 << 10, 2048, {}
    for shards in (40, 400) if args.quick else (1_000, 10_000):
        source = Generated(shards * shard_bytes // row_bytes, row_bytes)
        with built(root, source, shard_bytes=shard_bytes) as build:
            files = harness.files_under(Path(build, "value"))
            found = sum(each.suffix != ".json" for each in files)
            runs[found] = harness.in_subprocess(stream_with_few_files, build)
    return report(f"Global shuffle under ulimit -n {OPEN_FILES}", "shards", runs)


def walk_order(size: int) -> float:
    """The rows per second at which a whole epoch's order is computed."""
    start, step, sums = time.perf_counter(), 1 << 14, [0, 0]
    epoch = EpochOrder(Sampling(size, seed=0, shuffle=True), epoch=0)
    for first in range(0, size, step):
        rows = epoch(np.arange(first, min(first + step, size)))[0].astype(np.uint64)
        sums = [sums[0] + int(rows.sum()), sums[1] + int((rows * rows).sum())]
    elapsed = time.perf_counter() - start
    # A permutation keeps the sum of the rows and of their squares, which need no memory.
    expected = [size * (size - 1) // 2, size * (size - 1) * (2 * size - 1) // 6]
    if any((found - wanted) % 2**64 for found, wanted in zip(sums, expected, strict=True)):
        raise WrongDataError("the order is not a permutation")
    return size / elapsed


def billion_rows(root: Path, args: Any) -> list[Target]:
    sizes = (10**6, 10**7) if args.quick else (10**8, 10**9)
    runs = {size: harness.in_subprocess(walk_order, size) for size in sizes}
    return report("An epoch's order", "rows", runs)


def main() -> None:
    parts = {"cache": large_cache, "shards": many_shards, "order": billion_rows}
    parser = harness.arguments(__doc__)
    harness.add_subset(parser, "--only", list(parts))
    parser.add_argument("--gigabytes", type=float, help="the large cache's size (default: 20)")
    parser.add_argument(
        "--cgroup", type=Path, help="a memory cgroup of yours, below which to confine its reader"
    )
    parser.add_argument("--limit", type=float, default=1.5, help="GB of memory under --cgroup")
    args = parser.parse_args()
    with harness.data_folder(args.data) as root:
        targets = [each for name in args.only for each in parts[name](root, args)]
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
