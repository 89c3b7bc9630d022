"""`sample_dim="file"`: each file's arrays as one row."""

import functools
from collections.abc import Sequence
from dataclasses import replace

from lazyds.errors import SourceError
from lazyds.model.attrs import same_value
from lazyds.model.column import Array, Column
from lazyds.model.runs import Rows
from lazyds.model.table import SAMPLE
from lazyds.sources.arrays.ragged import ragged_from
from lazyds.sources.arrays.stored import ArrayFile, StoredArray


class OneRowColumn(Column):
    """All of another column, as a single row."""

    def __init__(self, whole: Column) -> None:
        self.inputs, self.shape, self.dtype = [whole], (1, *whole.shape), whole.dtype

    def take(self, rows: Rows) -> Array:
        return self.inputs[0].load()[None].take(rows, axis=0) if len(rows) else self.empty(0)


def as_single_samples(files: Sequence[ArrayFile], images: Sequence[str]) -> list[ArrayFile]:
    """The files, with an axis of length one before each array. A shared coordinate gets none."""
    changed: list[dict[str, StoredArray]] = [dict(file.arrays) for file in files]
    for name in dict.fromkeys(name for file in files for name in file.arrays):
        holders = [arrays for arrays in changed if name in arrays]
        parts = [arrays[name] for arrays in holders]
        if name in images:
            parts = [each.as_bytes() if each.as_bytes else each for each in parts]
        elif parts[0].is_coord and parts[0].shape and _all_equal(parts):
            continue
        is_ragged = name in images or len({each.shape[:1] for each in parts}) > 1
        for arrays, each in zip(holders, parts, strict=True):
            arrays[name] = _one_row(each, is_ragged and bool(each.shape))
    return [replace(file, arrays=arrays) for file, arrays in zip(files, changed, strict=True)]


def _all_equal(parts: Sequence[StoredArray]) -> bool:
    first = parts[0].column(0).load()
    return all(same_value(first, each.column(0).load()) for each in parts[1:])


def _one_row(array: StoredArray, is_ragged: bool) -> StoredArray:
    if array.ragged:
        raise SourceError(
            f"{array.label} has rows of varying length, which cannot lie inside one sample. Leave "
            "it out with keys=, or leave out sample_dim."
        )
    labels = array.axis_labels
    if is_ragged:
        rows = functools.partial(ragged_from, array.shape[:1])
        dim = array.dims[0]
        return replace(
            array,
            shape=(1, *array.shape[1:]),
            dims=(SAMPLE, *array.dims[1:]),
            ragged=rows,
            ragged_dim=dim and f"{dim}_values",
            is_coord=False,
            as_bytes=None,
        )
    return replace(
        array,
        shape=(1, *array.shape),
        dims=(SAMPLE, *array.dims),
        axis_labels=labels and (None, *labels),
        column=lambda axis: OneRowColumn(array.column(0)),
        as_bytes=None,
    )
