"""Work that must not outgrow its input, at one size and at ten times that size."""

import functools
import logging
import pickle
import tempfile
import time
import tracemalloc
from collections.abc import Callable, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import dask
import h5py
import numpy as np
import psutil

import lazyds
from benchmarks import harness
from benchmarks.harness import FLAT, Target, number
from benchmarks.workloads import Array, WrongDataError

# Work counts as linear if ten times the input costs no more than this many times as much.
LINEAR = 10 * FLAT
BUDGET_MB = 64
STRING_BYTES = 100_000
ROW_SHAPE = (3, 61, 120)
# Past this size, metadata that doubles each round would soon fill the memory.
MOST_METADATA_BYTES = 100e6

Figures = dict[str, float]


@dataclass(frozen=True)
class Part:
    """One kind of growth. `prepare` and `measure` each run in a fresh process.

    Attributes:
        sizes: The base size under `--quick`, and otherwise.
        tenfold: By figure, the most that it may grow at ten times the size.
        at_most: By figure, the most that it may be at either size.
    """

    title: str
    unit: str
    sizes: tuple[int, int]
    measure: Callable[[Path, int], Figures]
    tenfold: Mapping[str, float]
    at_most: Mapping[str, float]
    prepare: Callable[[Path, int], None] | None = None


def require(condition: object, what: str) -> None:
    if not condition:
        raise WrongDataError(what)


def write(folder: Path, **arrays: Any) -> Path:
    with h5py.File(folder / "data.h5", "w") as file:
        file.update(arrays)
    return folder / "data.h5"


def write_text(folder: Path, rows: int) -> None:
    with h5py.File(folder / "data.h5", "w") as file:
        texts = file.create_dataset("text", (rows,), h5py.string_dtype())
        for row in range(rows):
            texts[row] = str(row).ljust(STRING_BYTES)


def build_text(folder: Path, rows: int) -> Figures:
    lazyds.materialize(folder / "data.h5", cache_dir=folder)
    return {}


def cache_text(folder: Path, rows: int) -> None:
    write_text(folder, rows)
    build_text(folder, rows)


def stream_text(folder: Path, rows: int) -> Figures:
    from lazyds.torch import StreamDataset

    cached = lazyds.materialize(folder / "data.h5", cache_dir=folder)
    held = harness.own_memory(psutil.Process())  # Importing torch is no part of the budget.
    stream = StreamDataset(cached, 4, shuffle="block", memory_budget=f"{BUDGET_MB}MB")
    seen = [int(text) for batch in stream for text in batch["text"]]
    require(sorted(seen) == list(range(rows)), "an epoch did not have each string once")
    return {"held": held}


def lineage(folder: Path, rounds: int) -> Figures:
    cache = functools.partial(lazyds.materialize, cache_dir=folder)
    ds = cache(write(folder, x=np.arange(100)))
    for seed in range(rounds):
        ds = cache(lazyds.concat([cache(part) for part in lazyds.split(ds, [0.5, 0.5], seed=seed)]))
        size = Path(ds.encoding["source"], "zarr.json").stat().st_size
        if size > MOST_METADATA_BYTES:
            print(f"Cut short after {seed + 1} of {rounds} rounds.")
            break
    require(sorted(ds.x.values) == list(range(100)), "samples were lost")
    return {"metadata kB": size / 1e3}


def write_records(folder: Path, parts: int) -> None:
    with h5py.File(folder / "data.h5", "w") as file:
        for n in range(100):
            file[f"r{n:03}/id"], file[f"r{n:03}/points"] = n, np.full((n % 5 + 1, 3), n)
    lazyds.materialize(lazyds.Records(folder / "data.h5"), cache_dir=folder)


def joins(folder: Path, parts: int) -> Figures:
    ds = lazyds.materialize(lazyds.Records(folder / "data.h5"), cache_dir=folder)
    pieces = [lazyds.select(ds, np.arange(n, n + 10) % 100) for n in range(parts)]
    start = time.perf_counter()
    whole = functools.reduce(lambda whole, piece: lazyds.concat([whole, piece]), pieces)
    pickled = pickle.dumps(whole)
    elapsed = time.perf_counter() - start
    last = lazyds.sample(pickle.loads(pickled), -1)
    require((last["points"] == (parts + 8) % 100).all(), "the last sample is another's")
    return {"seconds": elapsed, "pickle kB": len(pickled) / 1e3}


def many_variables(folder: Path, count: int) -> Figures:
    path = write(folder, **{f"v{n}": np.arange(100) + n for n in range(count)})
    mapped = lazyds.map_batches(dict, lazyds.open(path, cache_dir=folder), batch_size=10)
    cached = lazyds.materialize(mapped, cache_dir=folder)
    require(cached[f"v{count - 1}"].values[1] == count, "a variable has another's values")
    return {}


def note_setup(log: Path) -> None:
    with log.open("a") as file:
        file.write(".")


def add_one(batch: Mapping[str, Array], model: None) -> dict[str, Array]:
    return {"x": batch["x"] + 1}


def setups(folder: Path, steps: int) -> Figures:
    ds = lazyds.open(write(folder, x=np.arange(1000)), cache_dir=folder)
    for _ in range(steps):
        setup = functools.partial(note_setup, folder / "log")
        ds = lazyds.map_batches(add_one, ds, setup=setup, batch_size=10)
    require(lazyds.materialize(ds, cache_dir=folder).x.values[0] == steps, "a step was left out")
    return {"runs of each setup": (folder / "log").stat().st_size / steps}


def write_wide(folder: Path, rows: int) -> None:
    with h5py.File(folder / "data.h5", "w") as file:
        wide = file.create_dataset("x", (rows, 10_000), np.uint8)
        for start in range(0, rows, 100):
            wide[start : start + 100] = np.tile(np.arange(start, start + 100) % 256, (10_000, 1)).T


def shuffled_derived(folder: Path, rows: int) -> Figures:
    ds = lazyds.open(folder / "data.h5", chunks={"sample": 800}, cache_dir=folder)
    order = np.random.default_rng(0).permutation(rows)
    view = lazyds.select(ds.assign(x=ds.x // 2), order)
    # Each thread holds a shard, so the smaller size needs several for the two to compare.
    cached = lazyds.materialize(view, cache_dir=folder, shard_bytes=16 << 20)
    require((cached.x[:100, 0].values == order[:100] % 256 // 2).all(), "rows are out of order")
    return {}


def cache_fields(folder: Path, rows: int) -> None:
    with h5py.File(folder / "data.h5", "w") as file:
        fields = file.create_dataset("z", (rows, *ROW_SHAPE), np.float32)
        for row in range(rows):
            fields[row] = np.full(ROW_SHAPE, row, np.float32)
    lazyds.materialize(folder / "data.h5", cache_dir=folder)


def look(folder: Path, rows: int) -> Figures:
    """A row here is one chunk, so each figure is also a multiple of the chunks needed."""
    from benchmarks.late_server import serving

    source, figures = folder / "data.h5", {}
    build = Path(lazyds.materialize(source, cache_dir=folder).encoding["source"])
    for name, path in {"cache": build, "source": source}.items():
        z = lazyds.open(path, cache_dir=folder).z
        require((z[4].values == 4).all(), "a look gave another row")
        tracemalloc.start()
        row = z[5].values
        figures[f"rows in memory, {name}"] = tracemalloc.get_traced_memory()[1] / row.nbytes
        tracemalloc.stop()
    with serving(build.parent, 0) as (server, counts):
        z, before = lazyds.open(f"{server}/{build.name}", cache_dir=folder).z, counts[1]
        require((z[5].values == 5).all(), "a look gave another row")
        figures["rows fetched, HTTP"] = (counts[1] - before) / row.nbytes
    return figures


def lacks_gpu(block: Array) -> Array:
    from distributed import get_worker

    return np.full(block.shape, get_worker().name != "gpu")


def annotations(folder: Path, blocks: int) -> Figures:
    from distributed import Client, Scheduler, SpecCluster, Worker

    logging.getLogger("distributed").setLevel(logging.ERROR)
    ds = lazyds.open(write(folder, x=np.arange(blocks)), chunks=1, cache_dir=folder)
    with dask.annotate(resources={"GPU": 1}):
        strayed = ds.x.data.map_blocks(lacks_gpu, meta=np.empty(0, bool))
    local = {"host": "127.0.0.1", "dashboard_address": "127.0.0.1:0"}
    workers = {
        name: {"cls": Worker, "options": {"nthreads": 1, "resources": resources, **local}}
        for name, resources in {"gpu": {"GPU": 1}, "cpu": {}}.items()
    }
    with SpecCluster(workers, {"cls": Scheduler, "options": local}) as cluster, Client(cluster):
        cached = lazyds.materialize(ds.assign(x=("sample", strayed)), cache_dir=folder)
    return {"tasks on a wrong worker": float(cached.x.values.sum())}


TIME, MEMORY = {"seconds": LINEAR}, {"added MB": FLAT}
LOOK = {"rows in memory, cache": 4, "rows in memory, source": 4, "rows fetched, HTTP": 2}
PARTS = {
    "text": Part(
        "Caching long text", "strings", (10, 3000), build_text, TIME | MEMORY, {}, write_text
    ),
    "budget": Part(
        f"Streaming long text in {BUDGET_MB} MB",
        "strings",
        (10, 3000),
        stream_text,
        TIME,
        {"added MB": BUDGET_MB * FLAT},
        cache_text,
    ),
    "lineage": Part(
        "Split, cache and join", "rounds", (1, 9), lineage, {"metadata kB": LINEAR}, {}
    ),
    "concat": Part(
        "concat in a loop",
        "parts",
        (5, 200),
        joins,
        TIME | {"pickle kB": LINEAR},
        {},
        write_records,
    ),
    "variables": Part("map_batches", "variables", (2, 25), many_variables, TIME, {}),
    "setup": Part("A chain of map_batches", "steps", (1, 3), setups, {}, {"runs of each setup": 1}),
    "shuffled": Part(
        "Caching shuffled derived data",
        "rows of 10 kB",
        (200, 10_000),
        shuffled_derived,
        TIME | MEMORY,
        {},
        write_wide,
    ),
    "look": Part("One row through dask", "rows", (14, 1400), look, {}, LOOK, cache_fields),
    "annotations": Part(
        "Annotated tasks", "blocks", (4, 40), annotations, {}, {"tasks on a wrong worker": 0}
    ),
}


def measured(name: str, folder: Path, size: int) -> Figures:
    """A part's figures, with the memory that was held before its work began."""
    return {"held": harness.own_memory(psutil.Process()), **PARTS[name].measure(folder, size)}


def figures_of(name: str, root: Path, size: int) -> Figures:
    with tempfile.TemporaryDirectory(dir=root) as folder:
        if prepare := PARTS[name].prepare:
            harness.in_subprocess(prepare, Path(folder), size)
        run = harness.in_subprocess(measured, name, Path(folder), size)
    held = run.result.pop("held")
    return {"seconds": run.seconds, "added MB": max(run.peak - held, 1e5) / 1e6, **run.result}


def report(name: str, root: Path, quick: bool) -> list[Target]:
    part = PARTS[name]
    base = part.sizes[0 if quick else 1]
    runs = {size: figures_of(name, root, size) for size in (base, 10 * base)}
    small, large = runs.values()
    rows = [[f"{size:,}", *map(number, figures.values())] for size, figures in runs.items()]
    harness.print_table(part.title, [part.unit, *small], rows)
    return [
        *(
            Target(f"{part.title}: {figure}, tenfold", large[figure] / small[figure], goal, True)
            for figure, goal in part.tenfold.items()
        ),
        *(
            Target(f"{part.title}: {figure}", max(small[figure], large[figure]), goal, True)
            for figure, goal in part.at_most.items()
        ),
    ]


def main() -> None:
    parser = harness.arguments(__doc__)
    harness.add_subset(parser, "--only", list(PARTS))
    args = parser.parse_args()
    with harness.data_folder(args.data) as root:
        targets = [each for name in args.only for each in report(name, root, args.quick)]
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
