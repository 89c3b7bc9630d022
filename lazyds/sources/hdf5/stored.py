"""What one HDF5 dataset holds, as variables: one for each field of a compound type."""

import math
import os
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from pathlib import Path
from typing import Any

import h5py
import numpy as np

from lazyds.files.local import LocalFile
from lazyds.files.workspace import Workspace
from lazyds.model.column import TEXT
from lazyds.sources.hdf5.attrs import name_text, read_attrs
from lazyds.sources.hdf5.links import Backing

# How HDF5 and netCDF-4 record dimensions, which become the dataset's own.
_SCALE_ATTRS = {"CLASS", "NAME", "REFERENCE_LIST"}
_AXIS_ATTRS = {"DIMENSION_LIST", "DIMENSION_LABELS", "_Netcdf4Dimid", "_Netcdf4Coordinates"}


@dataclass(frozen=True)
class Storage:
    """Where a dataset's bytes are. It holds no handle.

    Attributes:
        chunk_rows: The rows in a chunk, if there are chunks.
        is_filtered: Whether the chunks have to be decoded.
        backing: The sources of a virtual dataset.
        segments: The file, offset and size of each part of externally stored data.
    """

    file: LocalFile
    path: str | bytes
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int | None
    is_filtered: bool
    backing: tuple[Backing, ...] = ()
    segments: tuple[tuple[LocalFile, int, int], ...] = ()

    @property
    def label(self) -> str:
        return f"{name_text(self.path)!r} in {self.file.label}"

    @property
    def state(self) -> list[object]:
        """Which dataset this is, and the stamps of its files, as JSON."""
        stamps = [self.file.stamp, *(each.file.stamp for each in self.backing)]
        return [self.file.path, repr(self.path), stamps]

    def stage(self, workspace: Workspace, what: object, build: Callable[[Path], object]) -> Path:
        """A folder with an index of this dataset, made once for each state of its files."""
        key = ["hdf5", self.state, what]
        return workspace.stage("index", os.path.basename(self.file.label), key, build)


@dataclass(frozen=True)
class Stored:
    """One variable in a file.

    Attributes:
        fields: The way to it through nested compound types.
        shape: The dataset's, and then that of an array type.
        dtype: What its values become. For a ragged variable, those of each row.
        scales: For each axis, the name of its netCDF dimension or dimension scale.
        labels: For each axis, its HDF5 dimension label.
    """

    storage: Storage
    fields: tuple[str, ...]
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    is_ragged: bool
    attrs: dict[str, Any]
    scales: tuple[str | None, ...]
    labels: tuple[str | None, ...]
    is_scale: bool

    @property
    def size(self) -> int:
        return math.prod(self.shape)


def dotted(path: str | bytes) -> str:
    """The variable name for a path in a file."""
    return name_text(path).strip("/").replace("/", ".")


def is_bare_dimension(dataset: h5py.Dataset) -> bool:
    """Whether this is the placeholder that netCDF-4 writes for a dimension without values."""
    name = dataset.attrs.get("NAME") if dataset.is_scale else None
    return isinstance(name, bytes) and name.startswith(b"This is a netCDF dimension but not")


def is_verbatim(dataset: h5py.Dataset) -> bool:
    """Whether the stored bytes are just what h5py would put in an array."""
    dtype = dataset.dtype
    return not dtype.hasobject and dataset.id.get_type() == h5py.h5t.py_create(dtype, logical=True)


def variables_of(
    dataset: h5py.Dataset, storage: Storage
) -> Iterator[tuple[tuple[str, ...], Stored | str]]:
    """Each field, with its variable or the reason why it cannot be one."""
    is_scale = bool(dataset.is_scale)
    attrs = read_attrs(dataset, _AXIS_ATTRS | _SCALE_ATTRS if is_scale else _AXIS_ATTRS)
    scales, labels = _axis_names(dataset)
    for fields, inner, dtype in _leaves(storage.dtype, (), ()):
        shape, base = (*storage.shape, *inner), h5py.check_vlen_dtype(dtype)
        is_ragged = base is not None and not h5py.check_string_dtype(dtype)
        if is_ragged:
            dtype = np.dtype(base)
            if len(shape) != 1 or inner or dtype.kind not in "biufc":
                yield fields, "only one variable-length list of numbers in each row is supported"
                continue
        if h5py.check_ref_dtype(dtype):
            yield fields, "it holds HDF5 references, which mean nothing outside the file"
            continue
        if dtype.type in (np.longdouble, np.clongdouble):
            yield fields, "it holds extended-precision numbers, which Zarr cannot store"
            continue
        enum = h5py.check_enum_dtype(dtype)
        extra = (
            {"enum": {name_text(name): int(value) for name, value in enum.items()}} if enum else {}
        )
        if dtype.kind == "V":
            shape, dtype = (*shape, dtype.itemsize), np.dtype(np.uint8)
        # By its string, so that the dtype loses h5py's metadata.
        dtype = TEXT if dtype.kind in "OS" else np.dtype(dtype.newbyteorder("=").str)
        pad = (None,) * (len(shape) - len(storage.shape))
        names = (*scales, *pad), (*labels, *pad)
        yield (
            fields,
            Stored(storage, fields, shape, dtype, is_ragged, extra | attrs, *names, is_scale),
        )


def _leaves(
    dtype: np.dtype[Any], fields: tuple[str, ...], shape: tuple[int, ...]
) -> Iterator[tuple[tuple[str, ...], tuple[int, ...], np.dtype[Any]]]:
    if dtype.subdtype:
        yield from _leaves(dtype.subdtype[0], fields, (*shape, *dtype.subdtype[1]))
    elif dtype.names:
        for name in dtype.names:
            yield from _leaves(dtype[name], (*fields, name), shape)
    else:
        yield fields, shape, dtype


def _axis_names(dataset: h5py.Dataset) -> tuple[list[str | None], list[str | None]]:
    scales: list[str | None] = [None] * dataset.ndim
    labels = scales.copy()
    if "DIMENSION_LABELS" in dataset.attrs:
        labels = [dotted(axis.label) or None for axis in dataset.dims]
    for axis, references in enumerate(dataset.attrs.get("DIMENSION_LIST", [])[: dataset.ndim]):
        try:
            scales[axis] = dotted(dataset.file[references[0]].name or "") or None
        except (IndexError, KeyError, ValueError, OSError, RuntimeError, TypeError):
            # No scale, or one that was left behind when the dataset was copied.
            continue
    if dataset.ndim and dataset.is_scale:
        scales[0] = dotted(dataset.name)
    return scales, labels
