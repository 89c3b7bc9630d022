"""Masks as translucent layers to draw over their images."""

import math
from collections.abc import Sequence
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from lazyds.errors import DatasetError
from lazyds.imaging.fields import name_of
from lazyds.imaging.frame_files import frame_companions, frame_sizes
from lazyds.imaging.mask_fields import MaskReader, check_sizes, pixel_dims
from lazyds.imaging.panels import is_step
from lazyds.model.batches import read_batch
from lazyds.model.column import Array
from lazyds.model.table import Table

# More than a cell of the figure has pixels for.
_MOST_SIDE = 384


@dataclass(frozen=True)
class Overlay:
    """One mask's (y, x) ids, and the variable that they are from."""

    name: str
    ids: NDArray[np.int64]


class OverlayReader:
    """One variable's masks, for the images or fields of the variable `key`."""

    def __init__(self, table: Table, name: str, key: str) -> None:
        self.name, self.key, self.describe = name, key, name_of(table)
        self.table = table.only([name, *frame_companions(table, [name])])
        self.reader = MaskReader(table, name, pixel_dims(table.fields[key]))
        dims = table.fields[name].dims
        self.has_steps = not table.ragged_dim(name) and len(dims) > 3 and is_step(dims[1])

    def ids(self, row: int) -> list[Array]:
        """A sample's mask at each of its steps."""
        batch = read_batch(self.table, np.array([row]))
        masks = self.reader.read(batch, lambda _: self.describe(row))
        if not isinstance(masks, np.ndarray):
            return masks[0]
        return [_flattened(each) for each in (masks[0] if self.has_steps else [masks])]

    def steps(self) -> int:
        """How many steps a sample's mask has."""
        if self.reader.form == "frames":
            return frame_sizes(self.table, self.name).column.shape[1]
        return self.table.fields[self.name].column.shape[1] if self.has_steps else 1

    def over(self, row: int, sizes: Sequence[tuple[int, ...]]) -> list[Overlay]:
        """An overlay for each of a sample's steps, whose images have these heights and widths."""
        masks = self.ids(row)
        if len(masks) not in (1, len(sizes)):
            raise DatasetError(
                f"The mask {self.name!r} has {len(masks)} steps and {self.key!r} has {len(sizes)}, "
                "so one cannot be drawn over the other. Pass masks=[] to draw the images alone."
            )
        own, theirs = np.array([[each.shape for each in masks]]), np.array([sizes])
        check_sizes(self.name, own, {self.key: theirs}, lambda _: self.describe(row))
        return [Overlay(self.name, _reduced(each)) for each in masks] * (len(sizes) // len(masks))


def _flattened(masks: Array) -> Array:
    """One plane as it is. Of several, as for classes or objects, the strongest's number from 1."""
    planes = masks.reshape(math.prod(masks.shape[:-2]), *masks.shape[-2:])
    if len(planes) == 1:
        return np.asarray(planes[0])
    nothing = np.zeros((1, *planes.shape[1:]), planes.dtype)
    return np.asarray(np.concatenate([nothing, np.nan_to_num(planes)]).argmax(0))


def _reduced(mask: Array) -> NDArray[np.int64]:
    stride = math.ceil(max(mask.shape) / _MOST_SIDE)
    ids = mask[::stride, ::stride]
    if ids.dtype.kind == "f":
        ids = np.rint(np.nan_to_num(ids, posinf=0, neginf=0))
    return ids.astype(np.int64)
