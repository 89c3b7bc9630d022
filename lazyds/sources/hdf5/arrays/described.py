"""From what a walk found in an HDF5 file to the description that all array sources share."""

import functools
from dataclasses import replace

import numpy as np

from lazyds.errors import SourceError
from lazyds.fetch.workspace import Workspace
from lazyds.model.column import Column
from lazyds.model.table import SAMPLE
from lazyds.sources.arrays.options import SampleDim
from lazyds.sources.arrays.stored import ArrayFile, StoredArray, axis_first
from lazyds.sources.hdf5.arrays.columns import ragged_columns, variable_column
from lazyds.sources.hdf5.arrays.variables import FileVariable
from lazyds.sources.hdf5.arrays.walk import ArrayWalk
from lazyds.sources.hdf5.sizes import declared_bytes, hollow_error, is_hollow

# What may be declared and never written: of an array, of one row, and of what opening must read.
_HOLLOW_BYTES, _HOLLOW_ROW_BYTES, _HOLLOW_INDEX_BYTES = 1 << 44, 1 << 32, 1 << 27


def describe_file(
    workspace: Workspace, walk: ArrayWalk, group: str, sample_dim: SampleDim
) -> ArrayFile:
    """A file's arrays. Dimensions are named as from within `group`, where that is unambiguous."""
    scales = {scale for each in walk.variables.values() for scale in each.scales if scale}
    short = {s: name for s in scales if (name := s.removeprefix(f"{group}.")) not in scales}
    arrays = {}
    for name, each in walk.variables.items():
        _check_size(name, each)
        dims = tuple(
            short.get(scale, scale) if scale else label if label == sample_dim else None
            for scale, label in zip(each.scales, each.labels, strict=True)
        )
        arrays[name] = _array(workspace, replace(each, scales=dims))
    return ArrayFile(walk.file.label, arrays, walk.attrs, walk.left_out, unasked=walk.unasked)


def _array(workspace: Workspace, variable: FileVariable) -> StoredArray:
    array = StoredArray(
        variable.storage.label,
        variable.shape,
        variable.dtype,
        variable.attrs,
        variable.scales,
        functools.partial(_column, workspace, variable),
        is_coord=variable.is_scale and len(variable.shape) == 1 and not variable.fields,
        axis_labels=variable.labels,
    )
    if variable.is_ragged:
        parts = functools.cache(functools.partial(ragged_columns, workspace, variable))
        return replace(array, column=lambda axis: parts()[0], ragged=lambda: parts()[1])
    if (stored := variable.stored_dtype).kind == "S" and variable.dtype != np.uint8:
        raw = replace(
            variable,
            shape=(*variable.shape, stored.itemsize),
            dtype=np.dtype(np.uint8),
            scales=(*variable.scales, None),
            labels=(*variable.labels, None),
        )
        return replace(array, as_bytes=functools.partial(_array, workspace, raw))
    return array


def _column(workspace: Workspace, variable: FileVariable, axis: int) -> Column:
    if not axis:
        return variable_column(workspace, variable)
    storage, shape = variable.storage, variable.shape
    if storage.segments or axis >= len(storage.shape):
        raise SourceError(
            f"{storage.label} lies in a raw external file, or has its axis {axis} inside its type, "
            "so only its first axis can count the samples. Copy it into a plain dataset."
        )
    moved = axis_first(shape, axis)
    # Which rows a virtual dataset's sources hold is known for its first axis only.
    backing = tuple(replace(each, start=0, stop=moved[0]) for each in storage.backing)
    storage = replace(storage, shape=moved[: len(storage.shape)], backing=backing, axis=axis)
    return variable_column(workspace, replace(variable, storage=storage, shape=moved))


def _check_size(name: str, variable: FileVariable) -> None:
    storage, itemsize = variable.storage, variable.storage.dtype.itemsize
    size = declared_bytes(storage.shape, itemsize)
    files = {storage.file, *(b.file for b in storage.backing), *(s[0] for s in storage.segments)}
    stored = sum(file.stamp.size for file in files)
    is_index = variable.is_ragged or variable.is_scale or name == SAMPLE
    if is_hollow(size, stored, _HOLLOW_INDEX_BYTES if is_index else _HOLLOW_BYTES) or is_hollow(
        declared_bytes(storage.shape[1:], itemsize), stored, _HOLLOW_ROW_BYTES
    ):
        raise hollow_error(f"{storage.label}, of shape {storage.shape},", size, stored)
