"""Which datasets an exported file gets, and from which variables."""

from collections.abc import Callable, Mapping, Sequence
from dataclasses import dataclass, field
from typing import Any

import numpy as np

from lazyds.errors import DatasetError
from lazyds.imaging.fields import find_image, find_label, layout_of
from lazyds.model.column import Array, Column
from lazyds.model.table import Table

_CHUNK_BYTES = 1 << 20


@dataclass(frozen=True)
class Output:
    """One dataset of the file. `convert` gives its rows from the column's."""

    column: Column
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    chunk_rows: int | None
    convert: Callable[[Array], Array] = np.asarray
    attrs: Mapping[str, Any] = field(default_factory=dict)


def biggan_outputs(table: Table, chunk_rows: int, darken: bool) -> dict[str, Output]:
    name = find_image(table)
    _require_fixed(table, name)
    layout, images = layout_of(table.fields[name]), table.fields[name].column
    axes = (0, 3, 1, 2) if layout == "hwc" else (0, 1, 2, 3)[: len(images.shape)]
    shape = tuple(images.shape[axis] for axis in axes)
    otherwise = f"Or write the variables as they are, with keys={table.item_names()}."
    if shape[1:] != (3, shape[2], shape[2]):
        raise DatasetError(
            f"BigGAN's file holds square RGB images, but {name!r} has shape {images.shape}. Open "
            f"them with lazyds.Images(..., size=). {otherwise}"
        )
    try:
        labels = table.fields[find_label(table)].column
    except DatasetError as error:
        raise DatasetError(f"BigGAN's file needs labels. {error} {otherwise}") from None
    # BigGAN normalizes to float32, and truncates on the way back.
    normalized = (np.arange(256, dtype=np.float32) / 255 - 0.5) / 0.5
    darker = (255 * ((normalized + 1) / 2)).astype(np.uint8)

    def pixels(rows: Array) -> Array:
        return (darker[rows] if darken else rows).transpose(axes)

    return {
        "imgs": Output(images, shape, images.dtype, chunk_rows, pixels),
        "labels": Output(labels, shape[:1], np.dtype(np.int64), chunk_rows, np.ravel),
    }


def plain_outputs(
    table: Table,
    keys: Sequence[str] | Mapping[str, str] | None,
    chunk_rows: int | None,
    is_compressed: bool,
) -> dict[str, Output]:
    names = [keys] if isinstance(keys, str) else table.fields if keys is None else keys
    paths = dict(keys) if isinstance(keys, Mapping) else {name: name for name in names}
    if not paths:
        raise DatasetError(f"There is nothing to write. Choose keys from {list(table.fields)}.")
    outputs = {}
    for path, name in paths.items():
        if name not in table.fields:
            raise DatasetError(f"There is no variable {name!r}. Choose from {list(table.fields)}.")
        _require_fixed(table, name)
        each = table.fields[name]
        column, rows = each.column, chunk_rows
        if is_compressed and not rows:
            rows = max(1, _CHUNK_BYTES // max(1, column.row_bytes))
        outputs[path] = Output(column, column.shape, column.dtype, rows, attrs=each.attrs)
    return outputs


def _require_fixed(table: Table, name: str) -> None:
    column = table.fields[name].column
    if layout_of(table.fields[name]) == "encoded":
        raise DatasetError(
            f"{name!r} holds image files, and to_hdf5 writes arrays of one shape. Open them with "
            "lazyds.Images(..., size=), or leave them out with keys=."
        )
    if table.ragged_dim(name):
        fixed = [other for other in table.fields if not table.ragged_dim(other)]
        raise DatasetError(
            f"{name!r} is ragged, and to_hdf5 writes arrays of one shape. Choose keys from "
            f"{fixed}, or keep everything with lazyds.materialize."
        )
    if column.dtype.kind in "mM":
        raise DatasetError(
            f"HDF5 has no type for {name!r}, which is {column.dtype}. Make it int64."
        )
