"""Time and memory of a build: against xarray.to_zarr, at ten times the data, and on a cluster."""

import logging
import os
import shutil
import tempfile
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor, wait
from contextlib import ExitStack, contextmanager
from functools import partial
from pathlib import Path
from typing import Any

import dask.array as da
import h5py
import numpy as np
import psutil
import xarray as xr
import zarr

import lazyds
from benchmarks import harness
from benchmarks.harness import Target, number
from benchmarks.synthetic import ROW_BYTES, rows_in, values, write_hdf5
from benchmarks.workloads import Array, WrongDataError


@contextmanager
def empty_folder(root: Path) -> Iterator[Path]:
    with tempfile.TemporaryDirectory(dir=root) as folder:
        yield Path(folder)


def source_file(root: Path, size: float) -> Path:
    """An HDF5 file of this many bytes, written back to the disk and in the page cache."""
    path = write_hdf5(root / f"rows-{rows_in(size)}.h5", rows_in(size))
    sync(path)
    harness.read_through(path)
    return path


def sync(path: Path) -> None:
    for each in harness.files_under(path):
        with each.open("rb+") as file:
            os.fsync(file.fileno())


def build(source: Path, folder: Path) -> str:
    return str(lazyds.materialize(lazyds.HDF5(source), cache_dir=folder).encoding["source"])


def layout_of(store: str) -> dict[str, dict[str, Any]]:
    """The `encoding` that makes xarray write the same shards, chunks and codecs."""
    parts = "shards", "chunks", "filters", "serializer", "compressors"
    arrays = zarr.open_group(store, mode="r").arrays()
    return {name: {part: getattr(array, part) for part in parts} for name, array in arrays}


def to_zarr(source: Path, folder: Path, layout: dict[str, dict[str, Any]], synced: bool) -> str:
    with h5py.File(source, rdcc_nbytes=0) as file:
        variables = {
            name: (
                ("sample", "channel", "y", "x")[: array.ndim],
                da.from_array(array, chunks=layout[name]["shards"], name=name),
            )
            for name, array in file.items()
        }
        xr.Dataset(variables).to_zarr(folder, encoding=layout, zarr_format=3, consolidated=False)
    if synced:
        sync(folder)
    return str(folder)


def check(store: str, passes: int = 0) -> None:
    """Compare rows from all over a store with what they should be, through zarr-python."""
    array = zarr.open_array(f"{store}/value", mode="r")
    ids = np.linspace(0, array.shape[0] - 1, 16).astype(np.int64)
    expected = scramble(values(ids), passes)
    if not np.array_equal(np.reshape(array.oindex[ids], expected.shape), expected):
        raise WrongDataError(f"{store} does not hold the source's rows")


def against_xarray(root: Path, size: float, rounds: int) -> list[Target]:
    source = source_file(root, size)
    with empty_folder(root) as folder:
        layout = layout_of(build(source, folder))

    def rate(write: Any, *options: Any) -> float:
        with empty_folder(root) as folder:
            run = harness.in_subprocess(write, source, folder, *options)
            check(run.result)
        return size / 1e6 / run.seconds

    writers = {
        "lazyds: hashes the source and the content, and syncs": partial(rate, build),
        "xarray.to_zarr: no hash, no sync": partial(rate, to_zarr, layout, False),
        "xarray.to_zarr, then a sync": partial(rate, to_zarr, layout, True),
    }
    figures = harness.in_turn(writers, rounds)
    harness.print_table(f"HDF5 to Zarr, {size / 1e9:g} GB", ["writer", "MB/s"], figures.items())
    ours, unsynced, synced = (each.median for each in figures.values())
    return [
        Target("HDF5 to cache / xarray.to_zarr", ours / unsynced, 3),
        Target("HDF5 to cache / xarray.to_zarr and a sync", ours / synced, 3),
    ]


def tenfold(root: Path, size: float, rounds: int) -> list[Target]:
    runs = {}
    for each in (size, 10 * size):
        with empty_folder(root) as folder:
            source = source_file(root if each == size else folder, each)
            harness.evict(source)  # The larger may not fit in the page cache, so neither gets it.
            runs[each] = harness.in_subprocess(build, source, folder / "cache")
            check(runs[each].result)
    rows = [[f"{n / 1e9:g}", number(r.seconds), number(r.peak / 1e6)] for n, r in runs.items()]
    harness.print_table("A build from a cold source", ["GB", "seconds", "peak MB"], rows)
    small, large = runs.values()
    return [
        Target(f"peak GB of a {size / 1e8:g} GB build", large.peak / 1e9, 1.5, at_most=True),
        Target("time of a build at ten times the data", large.seconds / small.seconds, 10, True),
    ]


def scramble(block: Array, passes: int) -> Array:
    """Work for a core alone: each row stays in the processor's cache through all its passes."""
    out = block.copy()
    for row in out.reshape(len(out), ROW_BYTES).view(np.uint64):
        for _ in range(passes):
            row *= np.uint64(0x9E3779B97F4A7C15)
            row ^= row >> np.uint64(29)
    return out


@contextmanager
def cluster(workers: int) -> Iterator[Any]:
    from distributed import Client, LocalCluster

    loopback = "127.0.0.1:0"
    with (
        LocalCluster(  # type: ignore[no-untyped-call]
            n_workers=workers,
            threads_per_worker=1,
            host="127.0.0.1",
            dashboard_address=None,
            worker_dashboard_address=loopback,
            scheduler_kwargs={"dashboard": False, "dashboard_address": loopback},
            silence_logs=logging.ERROR,
        ) as local,
        Client(local, set_as_default=False) as client,  # type: ignore[no-untyped-call]
    ):
        yield client


def derived(
    client: Any, source: Path, passes: int, shard_bytes: int, watch: bool = True
) -> tuple[float, int]:
    """The seconds that a derived build takes, and the peak memory of its largest worker."""
    import dask

    workers = [psutil.Process(pid) for pid in client.run(os.getpid).values()]
    with empty_folder(source.parent) as folder, ThreadPoolExecutor(1) as thread:
        chunks = {"sample": rows_in(shard_bytes)}
        ds = lazyds.open(lazyds.HDF5(source), chunks=chunks, cache_dir=source.parent / "digests")
        value = ds["value"].data.map_blocks(scramble, passes, dtype=np.uint8)
        ds = ds.assign(value=ds["value"].copy(data=value))
        work = partial(lazyds.materialize, ds, cache_dir=folder, shard_bytes=shard_bytes)
        with dask.config.set(scheduler=client):
            future, peak = thread.submit(harness.timed, work), 0
            while not wait([future], timeout=0.02 if watch else None).done:
                peak = max(peak, *map(harness.own_memory, workers))
        cached, elapsed = future.result()
        check(cached.encoding["source"], passes)
        cached.close()
    return elapsed, peak


def on_cluster(root: Path, size: float, rounds: int) -> list[Target]:
    size, passes = size / 8, 200
    shard_bytes, small = int(size / 16), source_file(root, size)
    with ExitStack() as stack:
        clients = {count: stack.enter_context(cluster(count)) for count in (1, 2)}
        for client in clients.values():
            derived(client, small, 1, shard_bytes)  # Workers import on their first task.

        def elapsed(count: int) -> float:
            # Watching memory would take its share of the cores that are being timed.
            return derived(clients[count], small, passes, shard_bytes, watch=False)[0]

        times = harness.in_turn({str(n): partial(elapsed, n) for n in clients}, rounds)
        sources = {size: small, 10 * size: source_file(root, 10 * size)}
        peaks = {n: derived(clients[2], path, 1, shard_bytes)[1] for n, path in sources.items()}
    shutil.rmtree(root / "digests", ignore_errors=True)
    harness.print_table("A CPU-bound derived build", ["workers", "seconds"], times.items())
    rows = [[number(n / 1e6), number(peak / 1e6)] for n, peak in peaks.items()]
    harness.print_table("Memory of the largest of two workers", ["data, MB", "peak MB"], rows)
    growth = peaks[10 * size] / peaks[size]
    return [
        Target("two workers / one", times["1"].median / times["2"].median, 1.6),
        Target("worker memory at ten times the data", growth, harness.FLAT, at_most=True),
    ]


def main() -> None:
    parts = {"xarray": against_xarray, "memory": tenfold, "cluster": on_cluster}
    parser = harness.arguments(__doc__)
    harness.add_subset(parser, "--only", list(parts))
    args = parser.parse_args()
    size = 2e7 if args.quick else 1e9
    with harness.data_folder(args.data) as root:
        targets = [each for name in args.only for each in parts[name](root, size, args.rounds)]
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
