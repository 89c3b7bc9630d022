"""A store's nodes as the arrays that xarray's Zarr backend would find, before any decoding."""

import base64
import contextlib
import functools
import struct
from collections.abc import Callable, Iterator, Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lazyds.errors import SourceError
from lazyds.model.column import TEXT, Array, RunColumn
from lazyds.model.runs import Rows, offsets_of
from lazyds.sources.arrays.ragged import ragged_from, runs_in_rows
from lazyds.sources.arrays.stored import ArrayFile, StoredArray, axis_first
from lazyds.sources.dtypes import leaves
from lazyds.sources.variable_names import variable_name
from lazyds.sources.zarr.chunks import ChunkedArray
from lazyds.sources.zarr.columns import ZarrColumn
from lazyds.sources.zarr.files import join_path
from lazyds.sources.zarr.hierarchy import Node

LONE_ARRAY = "data"
_DIMENSIONS = "_ARRAY_DIMENSIONS"
# Gives the length of each row of a column of byte arrays.
Measure = Callable[[ZarrColumn], Rows]


def describe_store(
    label: str, nodes: list[Node], arrays: Mapping[str, ChunkedArray], measure: Measure
) -> ArrayFile:
    """The arrays at and below `nodes[0]`. `arrays` has the chunks of each, by its path."""
    top = nodes[0].path
    described: dict[str, StoredArray] = {}
    attrs: dict[str, Any] = {}
    left_out = {}
    shapes = {node.path: node.document["shape"] for node in nodes if node.is_array}
    for node in nodes:
        name = variable_name(node.path.removeprefix(top))
        if not node.is_array:
            attrs |= {f"{name}.{k}" if name else k: v for k, v in _user_attrs(node.attrs).items()}
            continue
        name = name or LONE_ARRAY
        try:
            found = dict(_variables(node, arrays[node.path], _dims(node, top, shapes), measure))
        except Exception as error:
            # zarr-python has many errors for metadata that it does not know.
            left_out[name] = _why_unreadable(error)
            continue
        for fields, each in found.items():
            full = ".".join([name, *fields])
            if (other := described.setdefault(full, each)) is not each:
                raise SourceError(
                    f"{other.label} and {each.label} both give a variable named {full!r}. Open "
                    "one of them with group=."
                )
    names_axes = all(None not in each.dims for each in described.values())
    return ArrayFile(label, described, attrs, left_out, names_axes)


def _why_unreadable(error: Exception) -> str:
    if isinstance(error, TypeError) and "holds" in str(error):
        return str(error)
    cause = f"zarr-python does not know its metadata ({type(error).__name__}: {error})"
    if "codec" in cause.lower():
        return f"{cause}. Install the package that has its codec, and import it if it asks for that"
    return f"{cause}. A newer zarr-python may, unless it is damaged"


def _variables(
    node: Node, array: ChunkedArray, dims: tuple[str | None, ...], measure: Measure
) -> Iterator[tuple[tuple[str, ...], StoredArray]]:
    """The array, or each of its fields."""
    form = array.format
    for leaf in leaves(form.dtype):
        shape, dtype = (*form.shape, *leaf.shape), _value_dtype(leaf.dtype)
        column = functools.partial(_column, array, shape, dtype, leaf.field)
        attrs = _user_attrs(node.attrs) if leaf.field else _attrs(node, array, dims)
        each = StoredArray(
            array.label, shape, dtype, attrs, (*dims, *[None] * len(leaf.shape)), column
        )
        if leaf.dtype.kind == "S":
            each = replace(each, as_bytes=functools.partial(_fixed_as_bytes, each, array, leaf))
        elif leaf.dtype.kind == "O" and len(shape) == 1:
            each = replace(
                each, as_bytes=functools.partial(_varying_as_bytes, each, array, measure)
            )
        yield leaf.field, each


def _column(
    array: ChunkedArray, shape: tuple[int, ...], dtype: Any, fields: tuple[str, ...], axis: int
) -> ZarrColumn:
    if axis and axis >= len(array.grid):
        raise SourceError(
            f"Axis {axis} of {array.label} lies inside its type, so it cannot count the samples. "
            "Give sample_dim another."
        )
    return ZarrColumn(array, axis, axis_first(shape, axis), np.dtype(dtype), fields)


def _fixed_as_bytes(text: StoredArray, array: ChunkedArray, leaf: Any) -> StoredArray:
    shape = (*text.shape, leaf.dtype.itemsize)
    column = functools.partial(_column, array, shape, np.uint8, leaf.field)
    return replace(
        text, shape=shape, dtype=np.dtype(np.uint8), dims=(*text.dims, None), column=column
    )


def _varying_as_bytes(text: StoredArray, array: ChunkedArray, measure: Measure) -> StoredArray:
    rows = _column(array, text.shape, object, (), 0)
    counts = measure(rows)
    ragged = functools.partial(ragged_from, counts)
    values = _ByteRowsColumn(rows, offsets_of(counts))
    return replace(text, dtype=values.dtype, column=lambda axis: values, ragged=ragged)


class _ByteRowsColumn(RunColumn):
    """A column of byte arrays, end to end. Row `i` starts at `offsets[i]`."""

    def __init__(self, rows: ZarrColumn, offsets: Rows) -> None:
        self.inputs, self.offsets, self.label = [rows], offsets, rows.array.label
        self.shape, self.dtype = (int(offsets[-1]),), np.dtype(np.uint8)
        self.block_rows = self.grain = max(1, rows.grain * len(self) // max(1, len(rows)))

    def runs(self, starts: Rows, counts: Rows) -> Array:
        pieces = runs_in_rows(self._take_checked, self.offsets, starts, counts)
        return np.concatenate([self.empty(0), *pieces])

    def _take_checked(self, rows: Rows) -> Array:
        values = self.inputs[0].take(rows)
        if list(map(len, values)) != (self.offsets[rows + 1] - self.offsets[rows]).tolist():
            raise SourceError(f"{self.label} has changed since lazyds opened it. Open it again.")
        return values


def _value_dtype(stored: np.dtype[Any]) -> np.dtype[Any]:
    if stored.kind in "SUTO":
        return TEXT
    if stored.kind not in "biufcmM":
        raise TypeError(f"its type, {stored}, holds neither plain numbers nor text")
    return stored.newbyteorder("=")


def _dims(node: Node, top: str, shapes: Mapping[str, Any]) -> tuple[str | None, ...]:
    """A dimension whose coordinate lies in a group below `top` is named as that coordinate is."""
    document, shape = node.document, node.document["shape"]
    names = document.get("dimension_names") or node.attrs.get(_DIMENSIONS)
    if names is None and "_NCZARR_ARRAY" in document:
        names = [each.rpartition("/")[2] for each in document["_NCZARR_ARRAY"].get("dimrefs", ())]
    if not isinstance(names, list) or len(names) != len(shape):
        return (None,) * len(shape)

    def qualified(name: str, size: int) -> str:
        group = node.path
        while len(group := group.rpartition("/")[0]) > len(top):
            if shapes.get(path := join_path(group, name)) == [size]:
                return variable_name(path.removeprefix(top))
        return name

    return tuple(
        qualified(str(n), size) if n else None for n, size in zip(names, shape, strict=True)
    )


def _user_attrs(attrs: Mapping[str, Any]) -> dict[str, Any]:
    return {k: v for k, v in attrs.items() if k != _DIMENSIONS and not k.lower().startswith("_nc")}


def _attrs(node: Node, array: ChunkedArray, dims: tuple[str | None, ...]) -> dict[str, Any]:
    attrs, form = _user_attrs(node.attrs), array.format
    if node.document["zarr_format"] == 2:
        # xarray stores `_FillValue` as the array's fill value. From other writers that is
        # usually 0, and does not mark missing data.
        is_xarrays = _DIMENSIONS in node.attrs or any(dims)
        if is_xarrays and form.fill_value is not None and form.dtype.kind in "iufc":
            attrs["_FillValue"] = form.fill_value
    elif form.dtype.kind in "fc" and "_FillValue" in attrs:
        # JSON has no NaN, so xarray writes the bytes of each float.
        with contextlib.suppress(TypeError, ValueError, struct.error):
            parts = attrs["_FillValue"] if form.dtype.kind == "c" else [attrs["_FillValue"]]
            numbers = [struct.unpack("<d", base64.b64decode(each))[0] for each in parts]
            attrs["_FillValue"] = complex(*numbers) if form.dtype.kind == "c" else numbers[0]
    return attrs
