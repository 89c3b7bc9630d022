"""Rows of any number that are a function of their ids, so that no file need hold them."""

from collections.abc import Iterable
from dataclasses import dataclass
from pathlib import Path

import dask.array as da
import h5py
import numpy as np
import xarray as xr

from benchmarks.workloads import HDF5_CHUNK_ROWS, Array, Batch, WrongDataError
from lazyds.fetch.workspace import Workspace
from lazyds.source_protocol import Identity

ROW_BYTES = 3 * 128 * 128
BLOCK_BYTES = 16 << 20


def rows_in(size: float, row_bytes: int = ROW_BYTES) -> int:
    """How many rows fill this many bytes."""
    return int(size // row_bytes)


def values(ids: Array, row_bytes: int = ROW_BYTES) -> Array:
    """The rows with these ids: one row of noise, with the id added to each 8 bytes."""
    noise = np.random.default_rng(0).integers(0, 2**62, row_bytes // 8)
    noise[0] = 0
    rows: Array = (noise + ids[:, None]).view(np.uint8)
    return rows


@dataclass(frozen=True)
class Generated:
    """A source whose `label` is each row's id."""

    length: int
    row_bytes: int = ROW_BYTES

    def identify(self, workspace: Workspace) -> Identity:
        return Identity("generated", [], options={"length": self.length, "row": self.row_bytes})

    def read(self, workspace: Workspace) -> xr.Dataset:
        ids = da.arange(self.length, chunks=BLOCK_BYTES // self.row_bytes, dtype=np.int64)
        chunks = (ids.chunks[0], (self.row_bytes,))
        meta = np.empty((0, 0), np.uint8)
        value = ids.map_blocks(values, self.row_bytes, chunks=chunks, new_axis=1, meta=meta)
        return xr.Dataset({"value": (("sample", "byte"), value), "label": ("sample", ids)})


def write_hdf5(path: Path, length: int) -> Path:
    """Write 3x128x128 rows and their ids to an HDF5 file, unless an earlier run did."""
    if not path.exists():
        partial, step = path.with_suffix(".partial"), min(HDF5_CHUNK_ROWS, length)
        with h5py.File(partial, "w") as file:
            file["label"] = ids = np.arange(length)
            shape = (3, 128, 128)
            value = file.create_dataset("value", (length, *shape), np.uint8, chunks=(step, *shape))
            for start in range(0, length, step):
                value[start : start + step] = values(ids[start : start + step]).reshape(-1, *shape)
        partial.replace(path)
    return path


def consume(batches: Iterable[Batch]) -> Array:
    """The ids of an epoch, having checked that each row starts with its own. That costs little."""
    ids = []
    for batch in batches:
        ids.append(np.array(batch["label"]))
        stamps = np.ascontiguousarray(np.asarray(batch["value"])[:, :8]).view(np.int64)[:, 0]
        if not np.array_equal(stamps, ids[-1]):
            raise WrongDataError("values do not belong to their labels")
    return np.concatenate(ids)


def require_each_once(ids: Array, length: int) -> None:
    """Raise unless these are the ids of a whole epoch."""
    if not np.array_equal(np.sort(ids), np.arange(length)):
        raise WrongDataError("an epoch did not have each sample once")
