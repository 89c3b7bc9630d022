"""Windows: patches beside other readers, steps beside plain rows, and a billion anchors."""

import functools
import time
from pathlib import Path

import numpy as np
import xarray as xr
from numpy.lib.stride_tricks import sliding_window_view

import lazyds
from benchmarks import harness
from benchmarks.harness import Target, in_subprocess, in_turn, print_table
from lazyds.torch import MapDataset, StreamDataset

BATCH, PATCH = 32, {"sample": 4, "y": 64, "x": 64}
SHAPE = tuple(PATCH.values())


def rate(read, batches, seconds):
    """Samples a second, over the batches in turn."""
    start, count = time.perf_counter(), 0
    while time.perf_counter() - start < seconds:
        read(batches[count % len(batches)])
        count += 1
    return count * len(batches[0]) / (time.perf_counter() - start)


def patch_readers(values, cached, folder):
    """Each gives the patches at some anchors, which are numbered in C order."""
    np.save(folder / "fields.npy", values)
    every = sliding_window_view(np.load(folder / "fields.npy", mmap_mode="r"), SHAPE)
    grid = every.shape[:3]
    ours = MapDataset(lazyds.windows(cached, PATCH))
    readers = {
        "memory map": lambda anchors: every[np.unravel_index(anchors, grid)],
        "lazyds": lambda anchors: ours[anchors]["v"],
    }

    def boxes(anchors):
        corners = np.stack(np.unravel_index(anchors, grid), 1)
        return [tuple(map(slice, each.tolist(), (each + SHAPE).tolist())) for each in corners]

    try:
        import tensorstore

        store = {"driver": "file", "path": f"{cached.encoding['source']}/v/"}
        array = tensorstore.open({"driver": "zarr3", "kvstore": store}).result()
        readers["TensorStore"] = lambda anchors: np.stack(
            [each.result() for each in [array[box].read() for box in boxes(anchors)]]
        )
    except ImportError:
        print("TensorStore is not installed.")
    try:
        import xbatcher

        stock = xr.open_zarr(cached.encoding["source"], chunks=None)[["v"]]
        # It lists its patches when it is made, so it gets only those that do not overlap.
        tiles = xbatcher.BatchGenerator(stock, PATCH)
        np.testing.assert_array_equal(tiles[0].v.values, values[:4, :64, :64])
        readers["xbatcher"] = lambda anchors: np.stack(
            [tiles[int(each) % len(tiles)].v.values for each in anchors]
        )
    except ImportError:
        print("xbatcher is not installed.")
    return readers, int(np.prod(grid))


def patches(values, cached, folder, rounds, seconds):
    readers, count = patch_readers(values, cached, folder)
    batches = np.random.default_rng(1).integers(count, size=(2000, BATCH))
    for name in readers.keys() - {"xbatcher"}:
        np.testing.assert_array_equal(readers[name](batches[0]), readers["memory map"](batches[0]))
    for name in ("memory map", "lazyds"):
        rate(readers[name], batches, seconds)
    rates = in_turn(
        {n: functools.partial(rate, r, batches, seconds) for n, r in readers.items()}, rounds
    )
    ratios = {name: rates["lazyds"].median / each.median for name, each in rates.items()}
    rows = [[name, rates[name], f"{ratios[name]:.2f}"] for name in rates]
    print_table("Random 4x64x64 patches", ["reader", "patches a second", "lazyds / it"], rows)
    goals = {"memory map": 0.9, "TensorStore": 10, "xbatcher": 70}
    return [Target(f"patches / {name}", ratios.get(name), goal) for name, goal in goals.items()]


def steps(values, width, folder, rounds, seconds):
    table = values.reshape(-1, width)
    cached = lazyds.materialize(xr.Dataset({"v": (("sample", "k"), table)}), cache_dir=folder)
    batches = np.random.default_rng(2).integers(len(table) - 3, size=(2000, max(8, 65536 // width)))
    plain, stepped = MapDataset(cached), MapDataset(lazyds.windows(cached, {"sample": 4}))
    np.testing.assert_array_equal(stepped[batches[0]]["v"], table[batches[0, :, None] + range(4)])
    # Batches of both hold as many bytes.
    cases = {"rows": (plain, batches.reshape(500, -1), 1), "windows of 4": (stepped, batches, 4)}

    def megabytes(dataset, rows, count):
        return rate(dataset.__getitem__, rows, seconds) * count * width * 4 / 1e6

    measures = {name: functools.partial(megabytes, *case) for name, case in cases.items()}
    in_turn(measures, 1)
    rates = in_turn(measures, rounds)
    print_table(f"Rows of {width * 4:,} bytes", ["samples", "MB a second"], rates.items())
    ratio = rates["windows of 4"].median / rates["rows"].median
    return Target(f"bytes of windows / rows of {width * 4:,} bytes", ratio, 0.8)


def first_batch(cache, stride):
    """The number of anchors, and the seconds to make their view and take a shuffled batch."""
    cached, start = lazyds.open(cache), time.perf_counter()
    view = lazyds.windows(cached, {"sample": 2, "y": 8, "x": 8}, stride=stride)
    batch = next(iter(StreamDataset(view, BATCH)))
    elapsed = time.perf_counter() - start
    (row, _), y, x = (batch[name][0].tolist() for name in ("id", "y_anchor", "x_anchor"))
    np.testing.assert_array_equal(
        batch["v"][0], cached.v[row : row + 2].values[:, y : y + 8, x : x + 8]
    )
    return view.sizes["sample"], elapsed


def many_anchors(rows, folder):
    plane = np.random.default_rng(3).integers(0, 256, (256, 256), "u1")
    values = xr.DataArray(np.arange(rows).astype("u1"), dims="sample").chunk(sample=256)
    ds = xr.Dataset(
        {"v": values + xr.DataArray(plane, dims=("y", "x")), "id": ("sample", np.arange(rows))}
    )
    cache = lazyds.materialize(ds, cache_dir=folder).encoding["source"]
    few, many = (in_subprocess(first_batch, cache, stride) for stride in (4, 1))
    lines = [[f"{r.result[0]:,}", f"{r.result[1]:.2f}", r.peak >> 20] for r in (few, many)]
    print_table("The view and its first batch", ["anchors", "seconds", "peak MiB"], lines)
    return [
        Target(f"seconds for {many.result[0]:,} anchors", many.result[1], 1, at_most=True),
        Target(
            "memory / that for 64 times fewer", many.peak / few.peak, harness.FLAT, at_most=True
        ),
    ]


def main():
    parser = harness.arguments(__doc__)
    harness.add_subset(parser, "--only", ["patches", "steps", "anchors"])
    # Single rounds differ by more than the margin of the targets.
    parser.set_defaults(rounds=11)
    args = parser.parse_args()
    seconds, targets = 0.02 if args.quick else 0.4, []
    values = np.random.default_rng(0).random((16 if args.quick else 2000, 128, 256), "f4")
    with harness.data_folder(args.data) as folder:
        if "patches" in args.only:
            ds = xr.Dataset({"v": (tuple(PATCH), values)})
            cached = lazyds.materialize(ds, cache_dir=folder)
            targets += patches(values, cached, Path(folder), args.rounds, seconds)
        if "steps" in args.only:
            targets += [steps(values, width, folder, args.rounds, seconds) for width in (64, 4096)]
        if "anchors" in args.only:
            targets += many_anchors(16 if args.quick else 16200, folder)
    harness.print_targets(targets)


if __name__ == "__main__":
    main()
