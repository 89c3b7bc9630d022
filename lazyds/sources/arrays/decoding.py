"""`decode_cf`: xarray's own decoding, applied to each read."""

import functools
import math
from collections.abc import Callable, Mapping, Sequence
from dataclasses import replace
from typing import Any

import numpy as np
import xarray as xr

from lazyds.convert.columns import conform
from lazyds.errors import SourceError, warn
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import TEXT, Array, Column
from lazyds.model.views import ElementwiseView
from lazyds.sources.arrays.stored import ArrayFile, StoredArray

_CODED_BY = ("_FillValue", "missing_value", "scale_factor", "add_offset", "_Unsigned", "dtype")
# Which type times get depends on all their values, so up to this many are decoded at once.
_EAGER_TIMES = 1 << 22


def cf_decoded(file: ArrayFile) -> ArrayFile:
    """A file with the values, attrs and coordinates that xarray would give it."""
    all_attrs = {name: _squeezed(each.attrs) for name, each in file.arrays.items()}
    attrs = _squeezed(file.attrs)
    listed = " ".join(str(each.pop("coordinates", "")) for each in (attrs, *all_attrs.values()))
    for own in all_attrs.values():
        if " since " in str(own.get("units")) and str(own.get("bounds")) in all_attrs:
            for name in own.keys() & {"units", "calendar"}:
                all_attrs[own["bounds"]].setdefault(name, own[name])
    numbered = {dim for each in file.arrays.values() if each.dtype != TEXT for dim in each.dims}
    arrays = {}
    for name, each in file.arrays.items():
        each = replace(
            each, attrs=all_attrs[name], is_coord=each.is_coord or name in listed.split()
        )
        if each.dtype != TEXT:
            each = each if each.ragged else _decoded_numbers(each)
        elif each.as_bytes and each.dims and each.dims[-1] not in (None, *numbered, *file.arrays):
            each = _joined_characters(each, each.as_bytes())
        arrays[name] = each
    return replace(file, arrays=arrays, attrs=attrs)


def with_common_floats(files: Sequence[ArrayFile]) -> list[ArrayFile]:
    """Decoded files with one float type for each array. Files packed differently decode to two."""
    changed = [dict(file.arrays) for file in files]
    for name in set.intersection(*map(set, changed)):
        types = {arrays[name].dtype for arrays in changed}
        is_exact = all(t.kind == "f" or (t.kind in "iu" and t.itemsize < 8) for t in types)
        if not is_exact or (dtype := np.result_type(*types)).kind != "f":
            continue
        for arrays in changed:
            if (each := arrays[name]).dtype != dtype:
                column = functools.partial(_as_type, each, dtype)
                arrays[name] = replace(each, dtype=dtype, column=column)
    return [replace(file, arrays=arrays) for file, arrays in zip(files, changed, strict=True)]


def _as_type(array: StoredArray, dtype: np.dtype[Any], axis: int) -> Column:
    return ElementwiseView(array.column(axis), functools.partial(np.asarray, dtype=dtype), dtype)


def _squeezed(attrs: Mapping[str, Any]) -> dict[str, Any]:
    """netCDF stores a number as an array of one."""
    return {
        name: each[0] if isinstance(each, np.ndarray) and each.shape == (1,) else each
        for name, each in attrs.items()
    }


def _decoded_numbers(array: StoredArray) -> StoredArray:
    attrs = array.attrs
    if "units" not in attrs and attrs.keys().isdisjoint(_CODED_BY):
        return array
    is_time = " since " in str(attrs.get("units"))
    if is_eager := is_time and array.size <= _EAGER_TIMES:
        values = array.column(0).load()
    else:
        values = np.zeros(1, array.dtype)
    try:
        result = _decode(attrs, values)
    except (ValueError, TypeError, OverflowError, ImportError) as error:
        if str(attrs.get("calendar", "standard")).endswith(("standard", "gregorian")):
            raise SourceError(
                f"xarray cannot decode {array.label}: {error} Read it as it is stored with "
                "decode_cf=False, or leave it out with keys=."
            ) from error
        result = xr.Variable((), None)
    if result.dtype == object:
        warn(
            f"{array.label} holds times that datetime64 cannot, in the calendar "
            f"{attrs.get('calendar', 'standard')!r}. They stay numbers, with their units."
        )
        return array
    fill = attrs.get("_FillValue", math.nan)
    masks_nan = isinstance(fill, float | np.floating) and math.isnan(fill)
    column = array.column
    if is_eager:
        column = functools.partial(_memory_column, result.values)
    elif result.dtype != array.dtype or not masks_nan or attrs.keys() & set(_CODED_BY[1:]):
        column = functools.partial(_decoding_column, array, result.dtype)
    return replace(array, dtype=result.dtype, attrs=dict(result.attrs), column=column)


def _decode(attrs: Mapping[str, Any], values: Array) -> xr.Variable:
    variable = xr.Variable([f"axis{n}" for n in range(values.ndim)], values, attrs)
    return xr.decode_cf(xr.Dataset({"v": variable}), decode_coords=False)["v"].variable.load()


def _decoded_values(
    attrs: Mapping[str, Any], label: str, dtype: np.dtype[Any], stored: Array
) -> Array:
    if not stored.size:
        return stored.astype(dtype)
    # Times come back from pandas read-only, and torch warns of those.
    return np.require(conform(_decode(attrs, stored).values, label, dtype), requirements="W")


def _decoding_column(array: StoredArray, dtype: np.dtype[Any], axis: int) -> Column:
    decode: Callable[[Array], Array] = functools.partial(
        _decoded_values, array.attrs, array.label, dtype
    )
    return ElementwiseView(array.column(axis), decode, dtype)


def _memory_column(values: Array, axis: int) -> Column:
    return MemoryColumn(np.moveaxis(values, axis, 0) if axis else values)


def _joined_characters(array: StoredArray, raw: StoredArray) -> StoredArray:
    """netCDF's strings, whose last axis counts single characters."""
    if raw.shape != (*array.shape, 1) or not array.size:
        return array
    texts = raw.column(0).load().reshape(array.shape).view(f"S{array.shape[-1]}")[..., 0]
    column = functools.partial(_memory_column, conform(texts, array.label, TEXT))
    return replace(
        array, shape=array.shape[:-1], dims=array.dims[:-1], column=column, as_bytes=None
    )
