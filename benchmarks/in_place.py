"""What opening a remote 1 GB file with `download=False`, and reading ten samples, moves."""

import tempfile
import zipfile
from pathlib import Path
from typing import Any

import h5py
import numpy as np

import lazyds
from benchmarks import harness
from benchmarks.harness import Target, number
from benchmarks.late_server import serving
from benchmarks.zips import zip_of

ROW = (3, 128, 128)
LAYOUTS: dict[str, dict[str, Any]] = {
    "contiguous": {},
    "a chunk for each row": {"chunks": (1, *ROW)},
    "gzip, 8 rows a chunk": {"chunks": (8, *ROW), "compression": "gzip", "compression_opts": 1},
}
RECORD_ROWS = 20


def rows_from(start: int, stop: int) -> np.ndarray:
    """Noise, which gzip cannot shrink, with each row's number in its first bytes."""
    noise = np.random.default_rng(0).integers(0, 256, ROW, np.uint8)
    rows = np.repeat(noise[None], stop - start, axis=0)
    rows[:, 0, 0, :8] = np.arange(start, stop, dtype="<i8")[:, None].view(np.uint8)
    return rows


def write_arrays(path: Path, count: int, layout: dict[str, Any]) -> None:
    with h5py.File(path, "w") as file:
        images = file.create_dataset("image", (count, *ROW), np.uint8, **layout)
        for start in range(0, count, 256):
            images[start : start + 256] = rows_from(start, min(start + 256, count))
        file["label"] = np.arange(count)


def write_records(path: Path, count: int) -> None:
    with h5py.File(path, "w") as file:
        for start in range(0, count, RECORD_ROWS):
            file[f"{start:08}/image"] = rows_from(start, start + RECORD_ROWS)


def traffic(root: Path, path: Path, kind: Any, **options: Any) -> list[tuple[int, int]]:
    """The requests and bytes of the first opening, and of ten samples from all over."""
    with serving(root, 0) as (url, counts), tempfile.TemporaryDirectory(dir=root) as cache:
        source = kind(f"{url.rstrip('/')}/{path.name}", **options)
        ds = lazyds.open(source, cache_dir=cache, download=False)
        opening = counts[0], counts[1]
        rows = np.random.default_rng(0).choice(ds.sizes["sample"], 10, replace=False)
        found = lazyds.select(ds, rows)["image"].values
        reading = counts[0] - opening[0], counts[1] - opening[1]
        local = lazyds.open(kind(path, **options), cache_dir=cache)
        assert np.array_equal(found, lazyds.select(local, rows)["image"].values)
    return [opening, reading]


def main() -> None:
    args = harness.arguments(__doc__).parse_args()
    count, photos = (200, 50) if args.quick else (20_400, 3000)
    results: dict[str, tuple[int, list[tuple[int, int]]]] = {}
    with harness.data_folder(args.data) as root:
        path = root / "in-place.h5"
        for name, layout in LAYOUTS.items():
            write_arrays(path, count, layout)
            results[f"HDF5, {name}"] = path.stat().st_size, traffic(root, path, lazyds.HDF5)
        write_records(path, count)
        results["HDF5, records of 1 MB"] = (
            path.stat().st_size,
            traffic(root, path, lazyds.Records, kinds="per_system"),
        )
        path.unlink()
        tar = harness.photo_tar(
            root / f"photos-{photos}.tar", harness.photographs(args.photos), photos
        )
        for name, path in {"zip": zip_of(tar, zipfile.ZIP_STORED), "tar": tar}.items():
            results[f"{name} of photographs"] = (
                path.stat().st_size,
                traffic(root, path, lazyds.Images),
            )
    header = ["file", "MB", "opening: requests", "MB", "ten samples: requests", "MB"]
    rows = [
        [name, number(size / 1e6), *(x for n, moved in steps for x in (n, number(moved / 1e6)))]
        for name, (size, steps) in results.items()
    ]
    harness.print_table("Reading in place", header, rows)
    harness.print_targets(
        Target(f"{name}: MB to open and read ten rows", sum(s[1] for s in steps) / 1e6, 10, True)
        for name, (_, steps) in results.items()
        if name.startswith("HDF5")
    )


if __name__ == "__main__":
    main()
