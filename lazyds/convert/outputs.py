"""What the function of `map_batches` returns, as checked arrays."""

import contextlib
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import numpy as np

from lazyds.convert.columns import conform
from lazyds.errors import DatasetError
from lazyds.model.batches import Values
from lazyds.model.column import TEXT, Array

# A dtype, and the shape of one sample's values. That of a ragged variable starts with `None`.
RowSpec: TypeAlias = tuple[np.dtype[Any], tuple[Any, ...]]
Spec: TypeAlias = Mapping[str, RowSpec]


def rows_of(name: str, values: Any) -> Values:
    """A copy of one output for one batch. It is ragged if its rows differ in length."""
    with contextlib.suppress(DatasetError):
        array = _array(name, values)
        # pandas holds arrays of several lengths as objects.
        if not (array.dtype == object and array.ndim == 1 and any(map(np.ndim, array[:1]))):
            return Values(array)
    if not any(hasattr(row, "__len__") and not isinstance(row, str | bytes) for row in values):
        return Values(_array(name, values))
    rows = [_array(name, row) for row in values]
    # An empty list has no dtype and no later axes of its own.
    filled = [row for row in rows if row.shape[:1] != (0,)] or [max(rows, key=np.ndim)]
    if any(not row.ndim or row.shape[1:] != filled[0].shape[1:] for row in filled):
        raise _unequal(name)
    if any(row.dtype.kind in "OSUT" for row in filled):
        filled = [conform(row.astype(object), name, TEXT) for row in filled]
    return Values(np.concatenate(filled), np.array(list(map(len, rows)), np.int64))


def _array(name: str, values: Any) -> Array:
    try:
        array = np.asarray(values).copy()
    except ValueError as error:
        raise _unequal(name) from error
    # NumPy turns a NaN or a number among strings into text, without a word.
    if array.dtype.kind in "SU" and not isinstance(values, np.ndarray):
        return conform(np.array(values, object), name, TEXT)
    return array


def _unequal(name: str) -> DatasetError:
    return DatasetError(
        f"The function given to map_batches returned rows of {name!r} that differ in shape. Only "
        "the first axis of each may vary: transpose, pad or crop them."
    )


def spec_of(values: Values) -> RowSpec:
    array, counts = values
    return array.dtype, array.shape[1:] if counts is None else (None, *array.shape[1:])


def check_rows(values: Values, name: str, spec: Spec) -> Values:
    """One batch's output in the dtype and the shape that all are to have."""
    (array, counts), (dtype, shape) = values, spec[name]
    if shape[:1] == (None,):
        if counts is None and array.ndim > 1:
            counts = np.full(len(array), array.shape[1], np.int64)
            array = array.reshape(counts.sum(), *array.shape[2:])
        if counts is not None:
            whole = (len(array), *shape[1:])
            return Values(
                conform(array, name, dtype, whole) if len(array) else np.empty(whole, dtype), counts
            )
    elif counts is not None or (shape and array.ndim > 1 and array.shape[1] != shape[0]):
        found = array.dtype, (None, *array.shape[1 + (counts is None) :])
        remedy = {**spec, name: found if array.size else (dtype, (None, *shape[1:]))}
        outputs = {n: ("str" if d.kind in "OSUT" else str(d), s) for n, (d, s) in remedy.items()}
        raise DatasetError(
            f"The rows of {name!r} were declared with shape {shape}, or had it in the first batch, "
            f"but others differ in shape. If it is ragged, pass outputs={outputs}."
        )
    return Values(conform(array, name, dtype, (len(array), *shape)))


def concatenate(parts: Sequence[Values]) -> Values:
    """The outputs of several batches as one."""
    counts = [part.counts for part in parts if part.counts is not None]
    array = np.concatenate([part.array for part in parts])
    return Values(array, np.concatenate(counts) if counts else None)
