"""Time and memory at scale: a large cache, little memory, many shards, and a billion rows."""

import os
import sys
import time
from collections import defaultdict
from contextlib import nullcontext
from functools import partial
from itertools import takewhile
from pathlib import Path
from statistics import median
from typing import Any

import numpy as np
import psutil

import lazyds
from benchmarks import harness
from benchmarks.harness import FLAT, Figure, Run, Target, number
from benchmarks.memory_limit import memory_group, simulated_limit
from benchmarks.synthetic import Generated, consume, require_each_once, rows_in
from benchmarks.trials import Trial, preload
from benchmarks.workloads import BATCH, WrongDataError
from lazyds.torch import StreamDataset
from lazyds.torch.stream.order import EpochOrder, Sampling

OPEN_FILES = 1024
# What a sample may cost with ten times the shards, or in a cache that is larger than memory.
MOST_SLOWDOWN = 1.3
# A global shuffle of more than fits in memory can take very long, and is cut short.
BOX_SECONDS = 40


def report(
    title: str, unit: str, runs: dict[int, Run[float]], goal: float = MOST_SLOWDOWN
) -> list[Target]:
    """Compare a small run with a large one. Each returned its samples per second."""
    rows = [
        [f"{size:,}", number(run.result), number(1e9 / run.result), number(run.peak / 1e6)]
        for size, run in runs.items()
    ]
    harness.print_table(title, [unit, "samples/s", "ns each", "peak MB"], rows)
    small, large = runs.values()
    return [
        Target(f"{title}: time per sample, tenfold", small.result / large.result, goal, True),
        Target(f"{title}: memory, tenfold", large.peak / small.peak, FLAT, True),
    ]


def stream(build: str, options: dict[str, Any]) -> float:
    """The samples per second of a first epoch, opening included."""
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


def built(root: Path, source: Generated, **options: Any) -> str:
    with lazyds.materialize(source, cache_dir=root / "scale", **options) as cached:
        return str(cached.encoding["source"])


def shuffles(budget: float) -> dict[str, dict[str, Any]]:
    block = {"shuffle": "block", "memory_budget": min(512 << 20, int(budget))}
    return {"Block shuffle, cold": block, "Global shuffle, cold": {}}


def large_cache(root: Path, args: Any) -> list[Target]:
    size = args.gigabytes * 1e9 if args.gigabytes else 3e8 if args.quick else 2e10
    print(f"\nThe reader has the machine's {psutil.virtual_memory().total / 1e9:.1f} GB.")
    runs: dict[str, dict[int, Run[float]]] = defaultdict(dict)
    for each in (size / 10, size):
        build = built(root, Generated(rows_in(each)))
        for title, options in shuffles(size / 20).items():
            harness.evict(Path(build))
            runs[title][round(each / 1e6)] = harness.in_subprocess(stream, build, options)
    return [target for title in runs for target in report(title, "cache, MB", runs[title])]


def limited_stream(build: str, options: dict[str, Any], limit: int, group: Path | None) -> float:
    if group:
        (group / "cgroup.procs").write_text(str(os.getpid()))
    with nullcontext() if group else simulated_limit(Path(build), limit):
        return stream(build, options)


def little_memory(root: Path, args: Any) -> list[Target]:
    """One cache, read cold with all the machine's memory, and with a quarter of its own size."""
    if sys.platform != "linux":
        print("\nA limit on the page cache needs Linux, and is skipped.")
        return []
    limit = int(args.limit * 1e9 if args.limit else 2e7 if args.quick else 1e9)
    build = built(root, Generated(rows_in(4 * limit)))
    kind = "a cgroup's" if args.cgroup else "a simulated"
    print(f"\nThe cache takes {4 * limit / 1e9:g} GB, under {kind} limit of {limit / 1e9:g} GB.")

    def cold(options: dict[str, Any], limited: bool) -> float:
        harness.evict(Path(build))
        with memory_group(args.cgroup if limited else None, limit) as group, Trial() as trial:
            if limited:
                return trial.run(limited_stream, build, options, limit, group)
            return trial.run(stream, build, options)

    rows, targets = [], []
    for title, options in shuffles(limit / 4).items():
        contenders = {str(each): partial(cold, options, each) for each in (False, True)}
        fitting, limited = harness.in_turn(contenders, args.rounds).values()
        rows.append([title, fitting, limited])
        slowdown = fitting.median / limited.median
        targets.append(Target(f"{title}: time under the limit", slowdown, MOST_SLOWDOWN, True))
    harness.print_table("Samples per second", ["", "fits in memory", "under the limit"], rows)
    return targets


def stream_with_few_files(build: str) -> tuple[float, float]:
    """The samples per second of a first epoch, opening included, and of later ones."""
    import resource

    resource.setrlimit(resource.RLIMIT_NOFILE, (OPEN_FILES, OPEN_FILES))
    start, rates = time.perf_counter(), []
    ds = lazyds.open(build)
    batches = StreamDataset(ds, BATCH)
    for epoch in range(6):
        batches.set_epoch(epoch)
        ids = consume(batches)
        rates.append(len(ids) / (time.perf_counter() - start))
        require_each_once(ids, ds.sizes["sample"])
        start = time.perf_counter()
    return rates[0], median(rates[1:])


def many_shards(root: Path, args: Any) -> list[Target]:
    shard_bytes, row_bytes, builds = 64 << 10, 2048, {}
    for shards in (40, 400) if args.quick else (1_000, 10_000):
        source = Generated(shards * shard_bytes // row_bytes, row_bytes)
        build = built(root, source, shard_bytes=shard_bytes)
        harness.read_through(Path(build))
        files = harness.files_under(Path(build, "value"))
        builds[sum(each.suffix != ".json" for each in files)] = build
    rates: dict[int, list[tuple[float, float]]] = defaultdict(list)
    for _ in range(args.rounds):
        for shards, build in builds.items():
            with Trial() as trial:
                rates[shards].append(trial.run(stream_with_few_files, build))
    figures = {n: list(map(Figure, zip(*each, strict=True))) for n, each in rates.items()}
    title, epochs = f"ulimit -n {OPEN_FILES}", ["first epoch", "later epochs"]
    rows = [[f"{shards:,}", *each] for shards, each in figures.items()]
    harness.print_table(f"Samples per second under {title}", ["shards", *epochs], rows)
    return [
        Target(f"{title}, {name}: time, tenfold", few.median / many.median, MOST_SLOWDOWN, True)
        for name, few, many in zip(epochs, *figures.values(), strict=True)
    ]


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
    return report("An epoch's order", "rows", runs, goal=1)


def main() -> None:
    parts = {
        "cache": large_cache,
        "limit": little_memory,
        "shards": many_shards,
        "order": billion_rows,
    }
    parser = harness.arguments(__doc__)
    harness.add_subset(parser, "--only", list(parts))
    parser.add_argument("--gigabytes", type=float, help="the large cache's size (default: 20)")
    parser.add_argument(
        "--cgroup",
        type=Path,
        help="a memory cgroup of yours, to enforce the limit and not simulate it",
    )
    parser.add_argument(
        "--limit", type=float, help="GB of memory for the part `limit` (default: 1)"
    )
    args = parser.parse_args()
    preload(["benchmarks.synthetic"])
    with harness.data_folder(args.data) as root:
        targets = [each for name in args.only for each in parts[name](root, args)]
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
