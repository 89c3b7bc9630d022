"""Boxes of one shape out of the rows of an array. `Column.crops` says what the arguments are."""

import itertools
from typing import Any, TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyds.model.runs import Rows, group_by

Shape: TypeAlias = tuple[int, ...]
Index: TypeAlias = tuple[Any, ...]


def crop_array(array: NDArray[Any], rows: Rows, corners: Rows, shape: Shape) -> NDArray[Any]:
    """The crops of any array."""
    if array.flags.c_contiguous and array.dtype.kind in "biufcmM" and array.size:
        starts = rows * array.strides[0] + corners @ np.array(array.strides[1:], np.int64)
        content = array.reshape(-1).view(np.uint8)
        return gather_boxes(content, starts, shape, array.shape[1:], array.dtype)
    out = np.empty((len(rows), *shape), array.dtype)
    for at, (row, corner) in enumerate(zip(rows.tolist(), corners.tolist(), strict=True)):
        out[at] = array[row, *(slice(low, low + n) for low, n in zip(corner, shape, strict=True))]
    return out


def byte_strides(shape: Shape, dtype: np.dtype[Any]) -> list[int]:
    """The strides of a C-ordered array."""
    sizes = itertools.accumulate(shape[:0:-1], lambda a, b: a * b, initial=dtype.itemsize)
    return list(sizes)[::-1]


def gather_boxes(
    content: NDArray[Any], starts: Rows, shape: Shape, row_shape: Shape, dtype: np.dtype[Any]
) -> NDArray[Any]:
    """The box that starts at each of some bytes of `content`, which holds C-ordered rows."""
    out_shape, strides = (len(starts), *shape), byte_strides(row_shape, dtype)
    if 0 in out_shape:
        return np.empty(out_shape, dtype)
    # From the last axis that is cut onwards, a box's bytes are one line, copied as one item.
    last = max((n for n in range(len(shape)) if shape[n] != row_shape[n]), default=0)
    line = shape[last] * strides[last]
    outer, steps = shape[:last], strides[:last]
    extent = line + sum((size - 1) * step for size, step in zip(outer, steps, strict=True))
    count = len(content) - extent + 1
    if count * extent >= 2**62:
        # NumPy refuses a view that large, though it takes no memory.
        boxes = (np.ndarray((*outer, line), np.uint8, content, at, (*steps, 1)) for at in starts)
        return np.array(list(boxes)).view(dtype).reshape(out_shape)
    every = np.ndarray((count, *outer), f"V{line}", content, strides=(1, *steps))
    return np.ascontiguousarray(every[starts]).reshape(-1).view(dtype).reshape(out_shape)


def crops_by_chunk(
    rows: Rows, corners: Rows, shape: Shape, chunk_shape: Shape
) -> dict[Shape, list[tuple[Index, Index]]]:
    """Each chunk that some crops touch, with pairs of an index into them and one into it."""
    pieces: dict[Shape, list[tuple[Index, Index]]] = {}
    bands, within = np.divmod(rows, chunk_shape[0])
    # The frames of one window share a corner, and often a chunk.
    boxes, which = np.unique(np.column_stack([bands, corners]), axis=0, return_inverse=True)
    for box, at in group_by(which.reshape(-1)):
        band, *corner = boxes[box].tolist()
        for parts in itertools.product(*map(_overlaps, corner, shape, chunk_shape[1:])):
            cell, there, here = zip(*parts, strict=True)
            pieces.setdefault((band, *cell), []).append(((at, *there), (within[at], *here)))
    return pieces


def _overlaps(low: int, size: int, unit: int) -> list[tuple[int, slice, slice]]:
    found = []
    for number in range(low // unit, -(-(low + size) // unit)):
        edge = number * unit
        begin, end = max(low, edge), min(low + size, edge + unit)
        found.append((number, slice(begin - low, end - low), slice(begin - edge, end - edge)))
    return found
