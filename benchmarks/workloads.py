"""The data that the contenders read, and the check of what they return."""

import io
from collections.abc import Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, Literal, TypeAlias

import h5py
import numpy as np
from numpy.typing import NDArray
from PIL import Image

from benchmarks.harness import photo_tar
from lazyds.threads import cached_property

Array: TypeAlias = NDArray[Any]
Batch: TypeAlias = Mapping[str, Any]
Kind: TypeAlias = Literal["rows", "ragged", "jpeg"]

BATCH = 256
CROP = 224
# As in the files that BigGAN's make_hdf5.py writes.
HDF5_CHUNK_ROWS = 500


class WrongDataError(Exception):
    """A contender returned something other than what was stored."""


@dataclass(frozen=True)
class Workload:
    """Samples with a `value` and a `label`. The label is the sample's number.

    A ragged batch has its values end to end, and `value_count` too.
    """

    name: str
    title: str
    kind: Kind
    length: int
    shape: tuple[int, ...]
    root: Path

    @property
    def folder(self) -> Path:
        return self.root / f"{self.name}-{self.length}"

    @property
    def npy(self) -> Path:
        return self.folder / "npy"

    @property
    def hdf5(self) -> Path:
        return self.folder / "source.h5"

    @property
    def tar(self) -> Path:
        return self.folder / "source.tar"

    def arrays(self) -> dict[str, Array]:
        """The source as memory maps. JPEGs are stored as ragged bytes, each photograph once."""
        paths = sorted(self.npy.glob("*.npy"))
        return {path.stem: np.asarray(np.load(path, mmap_mode="r")) for path in paths}

    def generate(self, photos: list[bytes]) -> None:
        """Write the sources, unless an earlier run did."""
        if self.hdf5.exists() or self.tar.exists():
            return
        self.npy.mkdir(parents=True, exist_ok=True)
        arrays = self._make(photos)
        for name, array in arrays.items():
            np.save(self.npy / f"{name}.npy", array)
        if self.kind == "jpeg":
            photo_tar(self.tar, photos, self.length, classes=self.length)
            return
        partial = self.hdf5.with_suffix(".partial")
        with h5py.File(partial, "w") as file:
            for name, array in arrays.items():
                file.create_dataset(name, data=array, chunks=(HDF5_CHUNK_ROWS, *array.shape[1:]))
        partial.replace(self.hdf5)

    def _make(self, photos: list[bytes]) -> dict[str, Array]:
        random, label = np.random.default_rng(0), np.arange(self.length)
        if self.kind == "rows":
            value = random.integers(0, 256, (self.length, *self.shape), np.uint8)
            return {"value": value, "label": label}
        if self.kind == "ragged":
            count = random.integers(7, 30, self.length)  # QM9 has 18 atoms to a molecule.
            positions = random.random((count.sum(), *self.shape), np.float32)
            start = count.cumsum() - count
            return {"value": positions, "start": start, "count": count, "label": label}
        sizes, which = np.array([len(photo) for photo in photos]), label % len(photos)
        packed, start = np.frombuffer(b"".join(photos), np.uint8), sizes.cumsum() - sizes
        return {"value": packed, "start": start[which], "count": sizes[which], "label": label}


def workloads(root: Path, quick: bool) -> dict[str, Workload]:
    """Every workload by name."""
    table: list[tuple[str, str, Kind, int, tuple[int, ...]]] = [
        ("raw", "3x128x128 rows", "rows", 80, (3, 128, 128)),
        ("3k", "3 KiB rows", "rows", 200, (3, 32, 32)),
        ("256b", "256-byte rows", "rows", 400, (256,)),
        ("ragged", "ragged molecules", "ragged", 400, (3,)),
        ("jpeg", "JPEGs to random 224-pixel crops", "jpeg", 6, (3, CROP, CROP)),
    ]
    return {
        name: Workload(
            name, title, kind, BATCH * (min(batches // 3, 6) if quick else batches), shape, root
        )
        for name, title, kind, batches, shape in table
    }


class Samples:
    """A workload's source, one `(value, label)` at a time: what the peers convert."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload

    @cached_property
    def arrays(self) -> dict[str, Array]:
        return self.workload.arrays()

    def __len__(self) -> int:
        return self.workload.length

    def __getitem__(self, row: int) -> tuple[Any, int]:
        arrays, row = self.arrays, int(row)
        if self.workload.kind == "rows":
            return np.array(arrays["value"][row]), row
        start = arrays["start"][row]
        value = np.array(arrays["value"][start : start + arrays["count"][row]])
        return value.tobytes() if self.workload.kind == "jpeg" else value, row


class Check:
    """Compares the batches of one epoch with the source."""

    def __init__(self, workload: Workload) -> None:
        self.workload, self.samples = workload, Samples(workload)
        self.seen = np.zeros(workload.length, np.int64)

    def batch(self, batch: Batch) -> None:
        """Raise unless these are stored samples, shuffled, and new to this epoch."""
        rows, value = np.asarray(batch["label"]), np.asarray(batch["value"])
        _require(((rows >= 0) & (rows < len(self.seen))).all(), "labels that were never stored")
        np.add.at(self.seen, rows, 1)
        _require(self.seen.max() == 1, "a sample twice in one epoch")
        _require(len(rows) < 16 or (np.diff(rows) != 1).any(), "samples in their stored order")
        if self.workload.kind == "jpeg":
            self._crops(rows, value)
            return
        stored = [self.samples[row][0] for row in rows]
        if self.workload.kind == "ragged":
            counts = [len(each) for each in stored]
            _require(np.array_equal(batch["value_count"], counts), "wrong counts")
        expected = np.concatenate(stored) if self.workload.kind == "ragged" else np.stack(stored)
        _require(value.dtype == expected.dtype, f"{value.dtype} values, not {expected.dtype}")
        _require(np.array_equal(value, expected), "values that do not belong to their labels")

    def finish(self) -> None:
        """Raise unless the epoch had every sample."""
        _require(self.seen.all(), "an epoch with samples missing")

    def _crops(self, rows: Array, crops: Array) -> None:
        # Each library draws its own crops, so they are matched to photographs by their colours.
        expected = (len(rows), *self.workload.shape)
        _require(crops.shape == expected, f"crops of shape {crops.shape}, not {expected}")
        _require(crops.dtype == np.uint8, f"{crops.dtype} crops")
        starts = self.samples.arrays["start"]
        _, firsts, photo_of = np.unique(starts, return_index=True, return_inverse=True)
        palettes = []
        for row in firsts:
            with Image.open(io.BytesIO(self.samples[row][0])) as image:
                image.draft("RGB", (image.width // 4, image.height // 4))
                palettes.append(_colours(np.asarray(image.convert("RGB"))))
        found = np.stack([_colours(crop.transpose(1, 2, 0)[::4, ::4]) for crop in crops])
        matches = (found @ np.log(np.stack(palettes) + 1e-6).T).argmax(axis=1) == photo_of[rows]
        _require(matches.mean() > 0.7, "crops that do not come from their labels' photographs")


def _colours(pixels: Array) -> Array:
    """The share of an image's pixels in each of 16³ colours."""
    bins = (pixels.reshape(-1, 3) >> 4) @ np.array([256, 16, 1])
    shares: Array = np.bincount(bins, minlength=4096) / len(bins)
    return shares


def _require(holds: object, found: str) -> None:
    if not holds:
        raise WrongDataError(f"it returned {found}")
