"""What it costs to add a small variable to a large cache, and to edit its function ten times."""

import shutil
import tempfile
from pathlib import Path

import dask.array as da
import numpy as np
import psutil
import xarray as xr

import lazyds
from benchmarks import harness
from benchmarks.harness import Figure, Target
from benchmarks.workloads import WrongDataError

ROW_SHAPE = (3, 128, 128)
EDITS = 10


def on_disk(folder: Path) -> int:
    """The bytes in a folder, with each linked file once."""
    files = (path.stat() for path in harness.files_under(folder))
    return sum({each.st_ino: each.st_size for each in files}.values())


def written() -> int:
    """The bytes that this process has passed to `write`, whatever has become of them."""
    counters = psutil.Process().io_counters()
    return int(getattr(counters, "write_chars", counters.write_bytes))


def add_variable(parent: xr.Dataset, factor: int, folder: Path) -> tuple[int, float]:
    """The bytes written and the seconds taken."""
    before, derived = written(), parent.assign(weight=parent.label * factor)
    child, seconds = harness.timed(lambda: lazyds.materialize(derived, cache_dir=folder, name="w"))
    size = written() - before
    if not (child.weight.equals(derived.weight) and child.image[-1].equals(parent.image[-1])):
        raise WrongDataError("the derived cache has other values")
    return size, seconds


def main() -> None:
    args = harness.arguments(__doc__).parse_args()
    rows = 200 if args.quick else 20_400
    images = da.random.default_rng(0).integers(
        0, 256, (rows, *ROW_SHAPE), np.uint8, chunks=(200, *ROW_SHAPE)
    )
    ds = xr.Dataset(
        {"image": (("sample", "c", "y", "x"), images), "label": ("sample", np.arange(rows))}
    )
    with harness.data_folder(args.data) as data, tempfile.TemporaryDirectory(dir=data) as scratch:
        home, apart = Path(scratch, "home"), Path(scratch, "apart")
        parent = lazyds.materialize(ds, cache_dir=home, version=1)
        size = on_disk(home)
        taken: dict[str, list[tuple[int, float]]] = {"beside its parent": [], "elsewhere": []}
        for factor in range(EDITS):
            taken["beside its parent"].append(add_variable(parent, factor, home))
            if factor < args.rounds:
                taken["elsewhere"].append(add_variable(parent, factor, apart))
                shutil.rmtree(apart)
        grown = on_disk(home) / size
    figures = {
        name: [Figure([each[0] / 1e6 for each in runs]), Figure([each[1] for each in runs])]
        for name, runs in taken.items()
    }
    harness.print_table(
        f"Adding 8 bytes a row to a cache of {size / 1e6:,.0f} MB",
        ["the derived cache lies", "MB written", "seconds"],
        ([name, *each] for name, each in figures.items()),
    )
    print(f"\nAfter {EDITS} edits the cache folder is {grown:.4f} times as large.")
    most = max(each[0] for each in taken["beside its parent"])
    harness.print_targets([Target("written, % of the cache", 100 * most / size, 1, at_most=True)])


if __name__ == "__main__":
    main()
