"""What one HDF5 dataset holds, as variables: one for each field of a compound type."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any

import h5py
import numpy as np

from lazyds.fetch.in_place import SourceFile
from lazyds.fetch.workspace import Workspace
from lazyds.sources.dtypes import leaves
from lazyds.sources.hdf5.arrays.links import Backing
from lazyds.sources.hdf5.attrs import read_attrs
from lazyds.sources.hdf5.types import value_dtype
from lazyds.sources.saved_index import SavedIndex
from lazyds.sources.variable_names import name_text, variable_name
from lazyds.storage.local import LocalFile

# How HDF5 and netCDF-4 record dimensions, which become the dataset's own.
_SCALE_ATTRS = {"CLASS", "NAME", "REFERENCE_LIST"}
_AXIS_ATTRS = {"DIMENSION_LIST", "DIMENSION_LABELS", "_Netcdf4Dimid", "_Netcdf4Coordinates"}

_MOST_REMOTE_CHUNKS = 4096


@dataclass(frozen=True)
class DatasetStorage:
    """Where a dataset's bytes are. It holds no handle.

    Attributes:
        shape: The dataset's, with `axis` moved to the front.
        chunks: The shape of a chunk as it is stored, if there are chunks.
        is_filtered: Whether the chunks have to be decoded.
        backing: The sources of a virtual dataset.
        segments: The file, offset and size of each part of externally stored data.
        axis: The dataset's axis that counts the rows.
    """

    file: SourceFile
    path: str | bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunks: tuple[int, ...] | None
    is_filtered: bool
    backing: tuple[Backing, ...] = ()
    segments: tuple[tuple[SourceFile, int, int], ...] = ()
    axis: int = 0

    @property
    def chunk_rows(self) -> int | None:
        return self.chunks[self.axis] if self.chunks else None

    @property
    def may_list_chunks(self) -> bool:
        """Whether listing the chunks is quick. On a server, every few dozen take a request."""
        if isinstance(self.file, LocalFile) or not self.chunks:
            return True
        return math.prod(self.shape) <= _MOST_REMOTE_CHUNKS * math.prod(self.chunks)

    @property
    def label(self) -> str:
        return f"{name_text(self.path)!r} in {self.file.label}"

    @property
    def state(self) -> list[object]:
        """Which dataset this is, and the stamps of its files, as JSON."""
        stamps = [self.file.stamp, *(each.file.stamp for each in self.backing)]
        path = self.file.path if isinstance(self.file, LocalFile) else None
        return [path, repr(self.path), stamps]

    def index(self, workspace: Workspace, what: object, arrays: Callable[[], Any]) -> SavedIndex:
        """Some arrays about this dataset, by name, made once for each state of its files."""
        name, key = os.path.basename(self.file.label), ["hdf5", self.state, what]
        return SavedIndex.made(workspace, "index", name, key, lambda new: new.save(**arrays()))


@dataclass(frozen=True)
class FileVariable:
    """One variable in a file.

    Attributes:
        fields: The way to it through nested compound types.
        shape: The dataset's, and then that of an array type.
        dtype: What its values become. For a ragged variable, those of each row.
        scales: For each axis, the name of its netCDF dimension or dimension scale.
        labels: For each axis, its HDF5 dimension label.
    """

    storage: DatasetStorage
    fields: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_ragged: bool
    attrs: dict[str, Any]
    scales: tuple[str | None, ...]
    labels: tuple[str | None, ...]
    is_scale: bool

    @property
    def stored_dtype(self) -> np.dtype[Any]:
        stored = self.storage.dtype
        for name in self.fields:
            stored = stored.base[name]
        return stored.base


def is_bare_dimension(dataset: h5py.Dataset) -> bool:
    """Whether this is the placeholder that netCDF-4 writes for a dimension without values."""
    name = dataset.attrs.get("NAME") if dataset.is_scale else None
    return isinstance(name, bytes) and name.startswith(b"This is a netCDF dimension but not")


def dataset_variables(
    dataset: h5py.Dataset, storage: DatasetStorage
) -> Iterator[tuple[tuple[str, ...], FileVariable | str]]:
    """Each field, with its variable or the reason why it cannot be one."""
    is_scale = bool(dataset.is_scale)
    attrs = read_attrs(dataset, _AXIS_ATTRS | _SCALE_ATTRS if is_scale else _AXIS_ATTRS)
    scales, labels = _axis_names(dataset)
    for fields, inner, dtype in leaves(storage.dtype):
        shape, base = (*storage.shape, *inner), h5py.check_vlen_dtype(dtype)
        is_ragged = base is not None and not h5py.check_string_dtype(dtype)
        if is_ragged:
            dtype = np.dtype(base)
            if len(shape) != 1 or inner or dtype.kind not in "biufc":
                yield fields, "only one variable-length list of numbers in each row is supported"
                continue
        enum = h5py.check_enum_dtype(dtype)
        extra = (
            {"enum": {name_text(name): int(value) for name, value in enum.items()}} if enum else {}
        )
        if dtype.kind == "V":
            shape, dtype = (*shape, dtype.itemsize), np.dtype(np.uint8)
        try:
            dtype = value_dtype(dtype)
        except TypeError as error:
            yield fields, str(error)
            continue
        pad = (None,) * (len(shape) - len(storage.shape))
        names = (*scales, *pad), (*labels, *pad)
        yield (
            fields,
            FileVariable(storage, fields, shape, dtype, is_ragged, extra | attrs, *names, is_scale),
        )


def _axis_names(dataset: h5py.Dataset) -> tuple[list[str | None], list[str | None]]:
    scales: list[str | None] = [None] * dataset.ndim
    labels = scales.copy()
    if "DIMENSION_LABELS" in dataset.attrs:
        labels = [variable_name(axis.label) or None for axis in dataset.dims]
    for axis, references in enumerate(dataset.attrs.get("DIMENSION_LIST", [])[: dataset.ndim]):
        try:
            scales[axis] = variable_name(dataset.file[references[0]].name or "") or None
        except (IndexError, KeyError, ValueError, OSError, RuntimeError, TypeError):
            # No scale, or one that was left behind when the dataset was copied.
            continue
    if dataset.ndim and dataset.is_scale:
        scales[0] = variable_name(dataset.name)
    return scales, labels
