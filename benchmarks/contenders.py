"""What a contender is; lazyds itself; and the readers of plain arrays."""

import os
from collections.abc import Callable, Iterable, Iterator, Mapping, Sequence
from dataclasses import dataclass
from pathlib import Path
from typing import Any, TypeAlias

import h5py
import numpy as np
import torch
from torch.utils.data import DataLoader

import lazyds
from benchmarks.harness import cores
from benchmarks.workloads import BATCH, CROP, Array, Batch, Kind, Workload
from lazyds.convert.dataset import to_dataset
from lazyds.model.arrays import NpyColumn
from lazyds.model.table import Field, Ragged, Table, make_origin
from lazyds.torch import Flip, MapDataset, RandomResizedCrop, StreamDataset, collate

# Gives the batches of the epoch with this number.
Epochs: TypeAlias = Callable[[int], Iterable[Batch]]


@dataclass(frozen=True)
class Format:
    """Files that are converted from a workload's source, into a folder of this name."""

    name: str
    write: Callable[[Workload, Path], None]


@dataclass(frozen=True)
class Contender:
    """One way to read a workload in shuffled batches.

    Attributes:
        package: The distribution that it needs.
        open: Makes the loader from the workload, its files and a worker count.
        files: A format to convert to, or else the `Workload` attribute that names a source.
        workers: The counts to probe.
        note: Where it does less work than lazyds, or is set up in a way worth knowing.
        fast: Whether it always runs whole epochs.
    """

    name: str
    package: str
    open: Callable[[Workload, Path, int], Epochs]
    files: Format | str
    kinds: Sequence[Kind] = ("rows", "ragged", "jpeg")
    workers: Sequence[int] = tuple(
        n for n in range(cores() + 1) if n & (n - 1) == 0 or n == cores()
    )
    note: str = ""
    fast: bool = False

    def path(self, workload: Workload) -> Path:
        if isinstance(self.files, Format):
            return workload.folder / self.files.name
        return Path(getattr(workload, self.files))


def shuffled(dataset: Any, workers: int, collate: Any = None) -> Epochs:
    """A stock `DataLoader` over a map-style dataset."""
    loader = DataLoader(
        dataset,
        BATCH,
        shuffle=True,
        num_workers=workers,
        collate_fn=collate,
        persistent_workers=workers > 0,
    )
    return lambda epoch: loader


def collate_ragged(items: Sequence[Mapping[str, Any]]) -> Batch:
    """Join ragged items as graph libraries do."""
    values = [torch.as_tensor(item["value"]) for item in items]
    return {
        "value": torch.cat(values),
        "value_count": torch.tensor([len(each) for each in values]),
        "label": torch.tensor([int(item["label"]) for item in items]),
    }


def collate_for(workload: Workload) -> Any:
    """The `collate_fn` of a peer, where the default will not do."""
    return collate_ragged if workload.kind == "ragged" else None


def write_cache(workload: Workload, folder: Path) -> None:
    source: Any
    if workload.kind == "rows":
        source = lazyds.HDF5(workload.hdf5)
    elif workload.kind == "jpeg":
        source = lazyds.Images(workload.tar)
    else:
        columns = {path.stem: NpyColumn(path) for path in workload.npy.glob("*.npy")}
        fields = {
            "value": Field(("atom", "xyz"), columns["value"]),
            "label": Field(("sample",), columns["label"]),
        }
        origin = make_origin("molecules", len(columns["value"]))
        atoms = Ragged(columns["start"], columns["count"], origin)
        source = to_dataset(Table(fields, {"atom": atoms}))
    build = lazyds.materialize(source, cache_dir=folder).encoding["source"]
    (folder / "build.txt").write_text(os.path.relpath(build, folder))


def _build(folder: Path) -> Path:
    return folder / (folder / "build.txt").read_text()


def _options(workload: Workload) -> dict[str, Any]:
    if workload.kind != "jpeg":
        return {"keys": ["value", "label"]}
    return {"keys": ["image", "label"], "augment": [RandomResizedCrop(CROP), Flip()]}


def _renamed(workload: Workload, epochs: Epochs) -> Epochs:
    if workload.kind != "jpeg":
        return epochs
    return lambda epoch: ({"value": b["image"], "label": b["label"]} for b in epochs(epoch))


def open_stream(workload: Workload, folder: Path, workers: int) -> Epochs:
    stream = StreamDataset(lazyds.open(_build(folder)), BATCH, **_options(workload))

    def epochs(epoch: int) -> Iterable[Batch]:
        stream.set_epoch(epoch)
        return stream

    return _renamed(workload, epochs)


def open_map(workload: Workload, folder: Path, workers: int, in_memory: bool = False) -> Epochs:
    dataset = MapDataset(lazyds.open(_build(folder)), in_memory=in_memory, **_options(workload))
    loader = shuffled(dataset, workers, collate if workload.kind == "ragged" else None)
    return _renamed(workload, loader)


def open_in_memory(workload: Workload, folder: Path, workers: int) -> Epochs:
    return open_map(workload, folder, workers, in_memory=True)


def gather(take: Callable[[str, Array], Array], rows: Array, ragged: bool) -> Batch:
    """A batch, from one indexed read of each array."""
    arrays = {"label": take("label", rows)}
    if ragged:
        starts, counts = take("start", rows), take("count", rows)
        rows = np.repeat(starts - (counts.cumsum() - counts), counts) + np.arange(counts.sum())
        arrays["value_count"] = counts
    arrays["value"] = take("value", rows)
    return {name: torch.from_numpy(array) for name, array in arrays.items()}


def open_memmap(workload: Workload, folder: Path, workers: int) -> Epochs:
    arrays = workload.arrays()

    def take(name: str, rows: Array) -> Array:
        return arrays[name].take(rows, axis=0)

    def epochs(epoch: int) -> Iterator[Batch]:
        for rows in np.random.default_rng(epoch).permutation(workload.length).reshape(-1, BATCH):
            yield gather(take, rows, workload.kind == "ragged")

    return epochs


class HDF5Items:
    """Items from a file that each process opens once, with the chunk cache off."""

    def __init__(self, workload: Workload) -> None:
        self.workload = workload
        self.arrays: dict[str, Any] = {}

    def __len__(self) -> int:
        return self.workload.length

    def __getitem__(self, row: int) -> Batch:
        if not self.arrays:
            self.arrays = dict(h5py.File(self.workload.hdf5, rdcc_nbytes=0))
            if self.workload.kind == "ragged":
                self.arrays.update({name: self.arrays[name][:] for name in ("start", "count")})
        arrays = self.arrays
        if self.workload.kind == "rows":
            return {"value": arrays["value"][row], "label": arrays["label"][row]}
        where = slice(arrays["start"][row], arrays["start"][row] + arrays["count"][row])
        return {"value": arrays["value"][where], "label": arrays["label"][row]}


class ReopenedItems(HDF5Items):
    """Items from a file that is opened for each one, as BigGAN's dataset does."""

    def __getitem__(self, row: int) -> Batch:
        with h5py.File(self.workload.hdf5, rdcc_nbytes=0) as file:
            return {"value": file["value"][row], "label": file["label"][row]}


def open_h5py(workload: Workload, path: Path, workers: int) -> Epochs:
    return shuffled(HDF5Items(workload), workers, collate_for(workload))


def open_reopened(workload: Workload, path: Path, workers: int) -> Epochs:
    return shuffled(ReopenedItems(workload), workers)


class ZarrBatches:
    """Whole batches from lazyds's cache through zarr-python, opened in the process that reads."""

    def __init__(self, workload: Workload, folder: Path) -> None:
        self.length, self.build = workload.length, _build(folder)
        self.arrays: dict[str, Any] = {}

    def __len__(self) -> int:
        return self.length

    def __getitems__(self, rows: Sequence[int]) -> Batch:
        if not self.arrays:
            self.arrays = {name: self.open(self.build / name) for name in ("value", "label")}
        return gather(self.take, np.array(rows), ragged=False)

    def open(self, path: Path) -> Any:
        import zarr

        return zarr.open_array(path, mode="r")

    def take(self, name: str, rows: Array) -> Array:
        return np.asarray(self.arrays[name].oindex[rows])


class TensorStoreBatches(ZarrBatches):
    """The same through TensorStore."""

    def open(self, path: Path) -> Any:
        import tensorstore

        spec = {"driver": "zarr3", "kvstore": {"driver": "file", "path": str(path)}}
        return tensorstore.open(spec, read=True).result()

    def take(self, name: str, rows: Array) -> Array:
        return np.asarray(self.arrays[name][rows].read().result())


def open_zarr(workload: Workload, folder: Path, workers: int) -> Epochs:
    return shuffled(ZarrBatches(workload, folder), workers, dict)


def open_tensorstore(workload: Workload, folder: Path, workers: int) -> Epochs:
    return shuffled(TensorStoreBatches(workload, folder), workers, dict)


CACHE = Format("lazyds", write_cache)
ARRAYS: tuple[Kind, ...] = ("rows", "ragged")
_SAME_CACHE = "reads lazyds's cache a batch at a time, and checks each chunk's CRC32C on every read"

CONTENDERS = [
    Contender("lazyds-stream", "lazyds", open_stream, CACHE, workers=[0], fast=True),
    Contender("lazyds-map", "lazyds", open_map, CACHE, fast=True),
    Contender("lazyds-memory", "lazyds", open_in_memory, CACHE, ARRAYS, fast=True),
    Contender(
        "memmap",
        "numpy",
        open_memmap,
        "npy",
        ARRAYS,
        workers=[0],
        note="the limit for one thread: a bare gather, with no DataLoader and no checksums",
        fast=True,
    ),
    Contender("h5py", "h5py", open_h5py, "hdf5", ARRAYS, note="no checksums"),
    Contender("h5py-reopen", "h5py", open_reopened, "hdf5", ["rows"], note="no checksums"),
    Contender("zarr", "zarr", open_zarr, CACHE, ["rows"], note=_SAME_CACHE),
    Contender("tensorstore", "tensorstore", open_tensorstore, CACHE, ["rows"], note=_SAME_CACHE),
]
