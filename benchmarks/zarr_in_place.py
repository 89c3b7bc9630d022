"""Shuffled epochs over a zstd Zarr store in place, against insitubatch and decompression alone.

The store has two variables of 2000 x 128 x 256 float32, in chunks of 8 samples. insitubatch needs
Python 3.12: install it in an environment of its own, and name that one's python with --peer.
"""

import contextlib
import os
import shutil
import subprocess
import sys
import time
import warnings
from collections.abc import Callable, Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path

import numcodecs
import numpy as np
import psutil
import zarr

import lazyds
from benchmarks import harness

NAMES = ("heat", "wind")
FIELD, CHUNK_ROWS, BATCH, EPOCHS = (128, 256), 8, 32, 3
BUDGETS = {"1GiB": 1 << 30, "256MiB": 256 << 20}
# Its default window, and one like that of the smaller budget.
PEER_WINDOWS = (16, 40)


def empty_store(path: Path, rows: int) -> list[zarr.Array]:
    group = zarr.create_group(path, overwrite=True)
    options = {"chunks": (CHUNK_ROWS, *FIELD), "dimension_names": ("time", "y", "x")}
    return [group.create_array(n, shape=(rows, *FIELD), dtype="f4", **options) for n in NAMES]


def weather_like(path: Path, rows: int) -> Path:
    """Write smooth fields with noise, unless an earlier run did. Each starts with its number."""
    if path.exists():
        return path
    rng, partial = np.random.default_rng(0), path.with_suffix(".partial")
    smooth = 280 + 20 * np.outer(*(np.sin(np.linspace(0, 6, size)) for size in FIELD))
    for array in empty_store(partial, rows):
        for start in range(0, rows, 10 * CHUNK_ROWS):
            count = min(10 * CHUNK_ROWS, rows - start)
            values = smooth.astype("f4") + rng.standard_normal((count, *FIELD), "f4")
            values[:, 0, 0] = np.arange(start, start + count)
            array[start : start + count] = values
    return partial.replace(path)


def repeated(small: Path, path: Path, rows: int, times: int) -> Path:
    """A store of so many copies of another. Its chunks are hard links, and take no room."""
    shutil.rmtree(path, ignore_errors=True)
    empty_store(path, rows * times)
    for name in NAMES:
        for number in range(rows * times // CHUNK_ROWS):
            source = small / name / f"c/{number % (rows // CHUNK_ROWS)}"
            shutil.copytree(source, path / name / f"c/{number}", copy_function=os.link)
    return path


def stream_of(path: Path, budget: int) -> Iterator[dict[str, np.ndarray]]:
    from lazyds.torch import StreamDataset

    with warnings.catch_warnings():
        # That a small budget mixes few chunks.
        warnings.simplefilter("ignore", lazyds.LazydsWarning)
        return iter(StreamDataset(lazyds.open(path), BATCH, shuffle="block", memory_budget=budget))


def stream_rate(path: Path, budget: int) -> float:
    """Samples per second over a whole epoch, the wait for its first window included."""
    batches, start = stream_of(path, budget), time.perf_counter()
    return sum(len(batch[NAMES[0]]) for batch in batches) / (time.perf_counter() - start)


def decompression_rate(chunks: list[bytes], rows: int) -> float:
    """The same for zstd alone, from memory, on all cores, into one buffer a thread."""

    def decode(share: list[bytes]) -> None:
        codec, out = numcodecs.Zstd(), np.empty((CHUNK_ROWS, *FIELD), "f4")
        for chunk in share:
            codec.decode(chunk, out)

    shares = [chunks[n :: harness.cores()] for n in range(harness.cores())]
    with ThreadPoolExecutor(len(shares)) as pool:
        return rows / harness.seconds(lambda: list(pool.map(decode, shares)))


@contextlib.contextmanager
def peer_rates(python: Path | None, path: Path) -> Iterator[dict[str, Callable[[], float]]]:
    """A measurement of insitubatch for each of its windows, if it is at hand."""
    if python is None:
        yield {}
        return
    # -P, since a module of this folder could hide one that it imports.
    command = [python, "-P", Path(__file__).with_name("insitubatch_epoch.py"), path, str(BATCH)]
    with subprocess.Popen(
        command, stdin=subprocess.PIPE, stdout=subprocess.PIPE, text=True
    ) as peer:

        def rate(window: int) -> float:
            print(window, file=peer.stdin, flush=True)
            return float(peer.stdout.readline())

        yield {f"insitubatch, {n} chunks": lambda n=n: rate(n) for n in PEER_WINDOWS}


def check(path: Path, rows: int) -> None:
    """Stop unless an epoch gives each sample once, shuffled, with zarr-python's values."""
    arrays, seen = {name: zarr.open_array(path / name, mode="r") for name in NAMES}, []
    for number, batch in enumerate(stream_of(path, BUDGETS["256MiB"])):
        ids = batch[NAMES[0]][:, 0, 0].numpy().astype(int)
        for name in NAMES if number % 16 == 0 else ():
            np.testing.assert_array_equal(batch[name], arrays[name].oindex[ids])
        seen += ids.tolist()
    assert sorted(seen) == list(range(rows)) != seen


def compare_speed(path: Path, rows: int, python: Path | None, rounds: int) -> list[harness.Target]:
    check(path, rows)
    chunks = [each.read_bytes() for each in harness.files_under(path) if each.suffix != ".json"]
    ours = {f"lazyds, {name}": lambda b=b: stream_rate(path, b) for name, b in BUDGETS.items()}
    limit = {"decompression alone": lambda: decompression_rate(chunks, rows)}
    with peer_rates(python, path) as peers:
        # Once untimed, for imports and the page cache.
        harness.in_turn(peers, 1)
        # A virtual machine may be slow to give a process memory that has lain unused for a while.
        # So each contender has epochs in a row, as in training, and its first is shown apart.
        contenders = ours | peers | limit
        taken = [
            {name: [epoch() for _ in range(EPOCHS)] for name, epoch in contenders.items()}
            for _ in range(rounds)
        ]
    first = {name: harness.Figure([each[name][0] for each in taken]) for name in contenders}
    rates = {name: harness.Figure([r for each in taken for r in each[name][1:]]) for name in first}
    most = rates["decompression alone"].median
    harness.print_table(
        f"A shuffled epoch in batches of {BATCH}, with a warm page cache",
        ["reader", "first epoch, samples/s", "later epochs", "of decompression alone"],
        [[name, first[name], each, f"{each.median / most:.0%}"] for name, each in rates.items()],
    )
    default = rates["lazyds, 1GiB"].median
    best_peer = max((rates[name].median for name in peers), default=None)
    return [
        harness.Target("later epochs, times insitubatch", best_peer and default / best_peer, 1.5),
        harness.Target("later epochs, % of decompression alone", 100 * default / most, 55),
    ]


def idle_memory_and_epoch(path: Path, budget: int) -> int:
    """Run an epoch, and give the process's memory before it."""
    batches = stream_of(path, budget)
    before = harness.own_memory(psutil.Process())
    sum(1 for _ in batches)
    return before


def compare_memory(small: Path, large: Path) -> list[harness.Target]:
    table, shares = [], []
    for name, budget in BUDGETS.items():
        runs = [harness.in_subprocess(idle_memory_and_epoch, at, budget) for at in (small, large)]
        table.append([name, *(harness.number((run.peak - run.result) / 2**20) for run in runs)])
        shares.append((runs[1].peak - runs[1].result) / budget)
    header = ["memory_budget", "MiB", "MiB at ten times the size"]
    harness.print_table("Peak memory of an epoch, above that of the idle process", header, table)
    return [harness.Target("memory at ten times, of the budget", max(shares), 1, at_most=True)]


def time_opening(path: Path, rounds: int) -> list[harness.Target]:
    """Opening reads no chunk and lists none, so the store needs none."""
    empty_store(path, 10**7 // len(NAMES) * CHUNK_ROWS)
    taken = harness.Figure([harness.seconds(lambda: lazyds.open(path)) for _ in range(rounds)])
    return [harness.Target("opening ten million chunks, s", max(taken.values), 1, at_most=True)]


def main() -> int:
    parser = harness.arguments(__doc__)
    parser.add_argument("--peer", type=Path, help="a python that has insitubatch")
    harness.add_subset(parser, "--only", ["speed", "memory", "opening"])
    args = parser.parse_args()
    rows, rounds = (80, 1) if args.quick else (2000, args.rounds)
    targets = []
    with harness.data_folder(args.data) as folder:
        path = weather_like(folder / f"weather-like-{rows}.zarr", rows)
        print(f"{harness.read_through(path) / 1e6:,.0f} MB stored, {harness.cores()} cores")
        if "opening" in args.only:
            targets += time_opening(folder / "vast.zarr", rounds)
        if "speed" in args.only:
            targets += compare_speed(path, rows, args.peer, rounds)
        if "memory" in args.only:
            targets += compare_memory(path, repeated(path, folder / "tenfold.zarr", rows, 10))
    harness.print_targets(targets)
    return 0


if __name__ == "__main__":
    sys.exit(main())
