"""A column whose rows are windows of another."""

import copy
import functools
import math
from collections.abc import Iterator
from typing import Any

import numpy as np

from lazyds.digests import digest_arrays, digest_json
from lazyds.model.anchors import AnchorGrid, Cut
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import SLAB_BYTES, Array, Column, ColumnView, SliceView
from lazyds.model.provenance import Provenance
from lazyds.model.runs import Rows
from lazyds.threads import cached_property

# One chunk may give gigabytes of windows, which nothing should read at once.
_MOST_BYTES = 8 * SLAB_BYTES
# Offsets that leave out more than this many places for each one taken are read one by one.
_SPARSE = 8


class WindowView(ColumnView):
    """A window of a column at each anchor of a grid.

    Args:
        cuts: What a window takes of each of the column's axes. `None` takes all.
        fill: Stands for what lies outside a run, as a scalar array. `None` repeats the edge.
    """

    def __init__(
        self,
        column: Column,
        grid: AnchorGrid,
        cuts: tuple[Cut | None, ...],
        fill: Array | None = None,
    ) -> None:
        super().__init__([column])
        self.grid, self.cuts, self.fill = grid, cuts, fill
        pairs = list(zip(cuts, column.shape, strict=True))
        self._lengths = tuple(len(cut.steps) if cut else size for cut, size in pairs)
        kept = (cut is None or cut.offsets is not None for cut in cuts)
        self.shape = (grid.size, *(n for n, keep in zip(self._lengths, kept, strict=True) if keep))
        # The row of the whole column at which the input starts. Only a part's does not at 0.
        self._first_row = 0
        most = max(1, _MOST_BYTES // max(1, math.prod(self._lengths) * self.dtype.itemsize))
        self.grain = min(most, self.anchors_in(self.grain)) if self.grain > 1 else 1
        self.block_rows = self.block_rows and min(most, self.anchors_in(self.block_rows))

    @property
    def follows_samples(self) -> bool:
        """Whether the input lies along `sample`. A fixed field's rows serve every sample."""
        return self.cuts[0] is not None and self.cuts[0].axis == 0

    def anchors_in(self, rows: int) -> int:
        """About how many anchors lie in some consecutive rows of the input."""
        return math.ceil(rows / self.grid.axes[0].stride) * self.grid.inner[0]

    def input_rows(self, anchors: Rows) -> Rows:
        """The distinct rows of the input that some windows read."""
        if (cut := self.cuts[0]) is None:
            return np.arange(len(self.column))
        leaders = np.unique(self.grid.numbers(cut.axis, anchors)) * self.grid.inner[cut.axis]
        return np.unique(self.grid.covered(cut, leaders)[0]) - self._first_row

    def take(self, rows: Rows) -> Array:
        if not (len(rows) and all(self._lengths)):
            return self.empty(len(rows))
        first, *later = self.cuts
        if first is None:
            read = np.tile(np.arange(self._lengths[0]), len(rows))
        else:
            read = self.grid.covered(first, rows)[0].reshape(-1)
            read = read - self._first_row if self._first_row else read
        values = self._cropped(read, rows, later) if any(later) else self._whole(read)
        values = values.reshape(len(rows), *self._lengths)
        for axis, cut in enumerate(self.cuts if self.fill is not None else (), 1):
            if cut and (outside := self.grid.covered(cut, rows)[1]) is not None:
                np.moveaxis(values, axis, 1)[outside] = self.fill
        return values.reshape(len(rows), *self.shape[1:])

    def _whole(self, read: Rows) -> Array:
        if self.block_rows:
            distinct, inverse = np.unique(read, return_inverse=True)
            if len(distinct) < len(read):
                return self.column.take(distinct).take(inverse, axis=0)
        return self.column.take(read)

    def _cropped(self, read: Rows, anchors: Rows, cuts: list[Cut | None]) -> Array:
        """Some rows of the input, of which each anchor has as many, cut along the later axes."""
        corners, shape = np.zeros((len(anchors), len(cuts)), np.int64), list(self.column.shape[1:])
        picks: dict[int, Rows] = {}
        for axis, cut in enumerate(cuts):
            if cut is None:
                continue
            if cut.span > _SPARSE * len(cut.steps):
                singles = (Cut(cut.axis, step) for step in cut.steps[:, None])
                each = ([*cuts[:axis], single, *cuts[axis + 1 :]] for single in singles)
                return np.concatenate([self._cropped(read, anchors, c) for c in each], axis + 1)
            size, shape[axis] = shape[axis], min(cut.span, shape[axis])
            if cut.is_stretch and not self.grid.is_padded:
                corners[:, axis] = self.grid.places(cut.axis, anchors) + cut.steps[0]
                continue
            places = self.grid.covered(cut, anchors)[0]
            corners[:, axis] = np.minimum(places.min(1), size - shape[axis])
            picks[axis] = places - corners[:, axis, None]
        repeats = self._lengths[0]
        values = self.column.crops(read, np.repeat(corners, repeats, 0), tuple(shape))
        values = values.reshape(len(anchors), repeats, *shape)
        for axis, within in picks.items():
            values = _picked(values, within, axis + 2)
        return values.reshape(len(read), *values.shape[2:])

    def part(self, start: int, stop: int) -> Column:
        if start == stop or not self.follows_samples:
            return super().part(start, stop)
        low, high = self._reach(start, stop)
        return SliceView(self._over(self.column.part(low, high), low), start, stop)

    def apply(self, *arrays: Any) -> Any:
        (array,), blocks = arrays, []
        cost = max(1, self.row_bytes, self.column.nbytes // max(1, len(self)))
        step = max(1, _MOST_BYTES // cost)
        # A task holds no graph, and so not the input.
        bare = self._over(MemoryColumn(self.empty(0)), 0)
        for start in range(0, len(self), step):
            stop = min(start + step, len(self))
            low, high = self._reach(start, stop)
            blocks.append(
                array[low:high]
                .rechunk(-1)
                .map_blocks(
                    functools.partial(_windows_in, bare, low, start, stop),
                    drop_axis=range(array.ndim),
                    new_axis=range(len(self.shape)),
                    chunks=(stop - start, *self.shape[1:]),
                    meta=np.empty((0,) * len(self.shape), self.dtype),
                )
            )
        return np.concatenate(blocks)

    def _reach(self, start: int, stop: int) -> tuple[int, int]:
        """The stretch of the input that a stretch of windows reads."""
        if self.cuts[0] is None or not self.follows_samples:
            return 0, len(self.column)
        rows = self.grid.covered(self.cuts[0], np.array([start, stop - 1]))[0] - self._first_row
        return int(rows.min()), int(rows.max()) + 1

    def _over(self, column: Column, skipped: int) -> "WindowView":
        view = copy.copy(self)
        view.inputs, view._first_row = (column,), self._first_row + skipped
        vars(view).pop("provenance", None)
        return view

    @cached_property
    def provenance(self) -> Provenance:
        fill = None if self.fill is None else digest_arrays([self.fill])
        cuts = [cut and cut.description for cut in self.cuts]
        own = digest_json([self.grid.digest, cuts, fill, self._first_row])
        return ("windows", self.column.provenance, own)


def windows_in(column: Column) -> Iterator[WindowView]:
    """The outermost windows that a column is, or reads through."""
    pending = [column]
    for each in pending:
        if isinstance(each, WindowView):
            yield each
        elif isinstance(each, ColumnView):
            pending += each.inputs


def _windows_in(view: WindowView, low: int, start: int, stop: int, block: Array) -> Array:
    return view._over(MemoryColumn(np.asarray(block)), low).read(start, stop)


def _picked(values: Array, within: Rows, axis: int) -> Array:
    """Each window's own places along an axis. Most have the same ones, and often all there are."""
    plain = within.shape[1] == values.shape[axis]
    odd = np.flatnonzero((within != (np.arange(within.shape[1]) if plain else within[0])).any(1))
    out = values if plain else values.take(within[0], axis)
    for at in odd.tolist():
        out[at] = values[at].take(within[at], axis - 1)
    return out
