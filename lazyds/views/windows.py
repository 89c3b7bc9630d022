"""The table of a table's windows."""

from collections.abc import Mapping
from dataclasses import replace
from typing import Any

import numpy as np

from lazyds.convert.blocks import fold_into_graph
from lazyds.digests import digest_json
from lazyds.errors import DatasetError, warn
from lazyds.model.anchors import AnchorAxis, AnchorColumn, AnchorGrid, Cut, ValidColumn
from lazyds.model.arrays import MemoryColumn
from lazyds.model.column import Column
from lazyds.model.runs import Rows, merge_runs, offsets_of
from lazyds.model.table import RECORD, SAMPLE, Field, Ragged, Table, make_origin
from lazyds.model.views import RunsView
from lazyds.model.windows import WindowView
from lazyds.views.overlap import overlap_attrs
from lazyds.views.window_options import (
    DimensionOffsets,
    check_pad,
    checked_offsets,
    checked_strides,
    fill_of,
    window_dims,
)
from lazyds.views.window_runs import Runs, find_runs, markers_of

STEP = "step"
# The attrs by which the adapters know frames: the dimension of those that are pixels, and for
# those that are files the variables that give their sizes and validity, and the padding's value.
FRAMES_DIM, FRAME_SIZES, FRAME_VALID, FRAME_PAD = (
    f"frame_{each}" for each in ("dim", "sizes", "valid", "pad")
)
ENCODED_FRAMES = "frames"
_MOST_ANCHORS = 1 << 62


def window_table(table: Table, offsets: Any, by: Any, stride: Any, pad: Any) -> Table:
    """A table whose samples are the anchors."""
    len(table)
    wanted = checked_offsets(table, offsets)
    strides = checked_strides(stride, list(wanted))
    check_pad(pad)
    markers = markers_of(table, by, list(strides))
    runs, axes, short = {}, [], 0
    for dim, step in strides.items():
        runs[dim] = Runs(np.array([0, table.sizes[dim]]))
        if dim in wanted or step > 1:
            runs[dim] = find_runs(table, dim, markers.get(dim))
        reach = wanted[dim].reach if dim in wanted and pad is None else (0, 0)
        axes.append(AnchorAxis.fit(runs[dim].edges, step, *reach))
        short += _report_short_runs(dim, runs[dim], axes[-1], reach)
    grid = AnchorGrid(tuple(axes), pad is not None)
    if grid.size > _MOST_ANCHORS:
        raise DatasetError(f"There would be {grid.size:,} windows. Use a larger stride.")
    builder = _TableBuilder(table, grid, list(strides), wanted, pad)
    for name in table.fields:
        builder.add(name, is_constant=name == RECORD and name in runs[SAMPLE].constant)
    extents = {dim: sum(each.reach) + 1 for dim, each in wanted.items()}
    overlapping = [
        dim
        for dim in wanted
        if strides[dim] < extents[dim] and len(axes[builder.dims.index(dim)]) > 1
    ]
    attrs = overlap_attrs(table, overlapping, runs[SAMPLE].constant) | {"short_runs": short}
    return builder.table(table.attrs | attrs)


def _report_short_runs(dim: str, runs: Runs, axis: AnchorAxis, reach: tuple[int, int]) -> int:
    lengths = np.diff(runs.edges)
    needed = f"A window along {dim!r} needs a run of {axis.first + reach[1] + 1:,}"
    if axis.first > reach[0]:
        needed += ", as the stride counts from a run's start"
    causes = f" Runs end at {' and at '.join(runs.causes)}." if runs.causes else ""
    if not len(axis):
        remedy = "Use fewer offsets, or pad=" if lengths.any() else "Choose some data"
        remedy += ", or say with an array in by= what the runs are." if causes else "."
        raise DatasetError(
            f"{needed}, but the longest has {lengths.max(initial=0):,}.{causes} {remedy}"
        )
    if short := len(lengths) - len(axis.starts):
        places = int(lengths.sum() - (axis.stops - axis.starts).sum())
        warn(
            f"{needed}, so {short:,} of the {len(lengths):,} runs give none, and their {places:,} "
            f"places are left out.{causes} pad= keeps them."
        )
    return short


class _TableBuilder:
    """Collects the windows of each variable, and what comes with them."""

    def __init__(
        self,
        source: Table,
        grid: AnchorGrid,
        dims: list[str],
        offsets: Mapping[str, DimensionOffsets],
        pad: Any,
    ) -> None:
        self.source, self.grid, self.dims, self.offsets, self.pad = source, grid, dims, offsets, pad
        self.fields: dict[str, Field] = {}
        self.added: dict[str, Field] = {}
        self.ragged: dict[str, Ragged] = {}
        self._layouts: dict[str, tuple[Rows, Rows]] = {}

    def table(self, attrs: dict[str, Any]) -> Table:
        for axis, dim in list(enumerate(self.dims))[1:]:
            anchors = Field((SAMPLE,), AnchorColumn(self.grid, axis), is_coord=True)
            self.added[self._new(f"{dim}_anchor")] = anchors
        return Table(self.fields | self.added, self.ragged, attrs)

    def add(self, name: str, *, is_constant: bool) -> None:
        field, dims = self.source.fields[name], window_dims(self.source, name)
        if not set(dims) & set(self.dims):
            self.fields[name] = field
            return
        # A dimension's own coordinate would be loaded as an index, with a value for each anchor.
        is_index = name == SAMPLE
        cuts = [self._cut(name, dim, is_constant or is_index) for dim in dims]
        names = [self._dim(name, dim, cut) for dim, cut in zip(dims, cuts, strict=True)]
        is_named = any(name in each.by_variable for each in self.offsets.values())
        moved = [(n, cut) for n, cut in zip(names, cuts, strict=True) if n is not None and cut]
        is_padded = bool(self.pad is not None and moved and (is_named or not field.is_coord))
        if is_padded:
            valid = ValidColumn(self.grid, tuple(cut for _, cut in moved))
            self.added[self._new(f"{name}_valid")] = Field((SAMPLE, *(n for n, _ in moved)), valid)
        if self.source.ragged_dim(name):
            self._add_ragged(name, cuts, names[0], is_padded)
            return
        fill = fill_of(self.pad, name, field.column.dtype) if is_padded else None
        view = WindowView(field.column, self.grid, tuple(cuts), fill)
        new_dims = (SAMPLE, *(each for each in names if each is not None))
        attrs = dict(field.attrs)
        if moved and moved[0][0] == new_dims[1] and _are_frames(view, new_dims):
            attrs[FRAMES_DIM] = new_dims[1]
        name = self._new(f"{SAMPLE}_anchor") if is_index else name
        self.fields[name] = Field(new_dims, view, attrs, field.is_coord)

    def _cut(self, name: str, dim: str, at_anchor: bool) -> Cut | None:
        if dim not in self.dims:
            return None
        given = self.offsets.get(dim, DimensionOffsets(None, {}))
        offsets = given.by_variable.get(name) if at_anchor else given.of(name)
        return Cut(self.dims.index(dim), offsets)

    def _dim(self, name: str, dim: str, cut: Cut | None) -> str | None:
        """What a variable's dimension is called in its windows, if they have it."""
        if cut is None or cut.offsets is None:
            return None if cut else dim
        is_own = name in self.offsets[dim].by_variable
        if dim != SAMPLE:
            return self._new(f"{name}_{dim}") if is_own else dim
        step = self._new(f"{name}_{STEP}" if is_own else STEP)
        self.added[step] = Field((step,), MemoryColumn(cut.offsets), is_coord=True)
        return step

    def _new(self, name: str) -> str:
        if name in self.source.fields or name in self.source.sizes:
            raise DatasetError(
                f"Windows need the name {name!r}, which the dataset has already. Rename that "
                f"first: ds.rename({{{name!r}: ...}})."
            )
        return name

    def _add_ragged(
        self, name: str, cuts: list[Cut | None], step: str | None, is_padded: bool
    ) -> None:
        """A window of a ragged variable is its steps' values end to end, and how many each has."""
        field = self.source.fields[name]
        old = dim = field.dims[0]
        ragged = self.source.ragged[old]
        if any(cuts[1:]):
            raise DatasetError(
                f"{name!r} is ragged, so windows can only be taken of it along 'sample'. Drop it, "
                f"or give no offsets along {field.dims[1:]}."
            )
        if step is None:
            self.fields[name] = field
            start, count = (
                WindowView(c, self.grid, (Cut(0),)) for c in (ragged.start, ragged.count)
            )
            self.ragged[dim] = Ragged(start, count, ragged.origin)
            return
        attrs, sizes_name = dict(field.attrs), self._new(f"{name}_sizes")
        if name in self.offsets[SAMPLE].by_variable:
            sharing = [each for each in self.source.fields if self.source.ragged_dim(each) == old]
            dim = self._new(f"{name}_{old}") if len(sharing) > 1 else old
        is_filled, is_frames = not isinstance(self.pad, str | None), _is_encoded(field)
        if is_frames:
            attrs |= {"encoded": ENCODED_FRAMES, FRAME_SIZES: sizes_name}
            if field.attrs["encoded"] == "mask":
                attrs["is_mask"] = True
            if is_padded and (fill := fill_of(self.pad, name, field.column.dtype)) is not None:
                attrs |= {FRAME_VALID: f"{name}_valid", FRAME_PAD: int(fill)}
        # A padded frame is painted when it is decoded, and takes its size from the edge's file.
        none = np.array(0, np.int64) if is_filled and not is_frames else None
        sizes = WindowView(ragged.count, self.grid, (cuts[0],), none)
        self.added[sizes_name] = Field((SAMPLE, step), sizes, is_coord=True)
        if dim not in self.ragged:
            self._lay_out(dim, ragged, sizes)
        values = fold_into_graph(RunsView(field.column, *self._layouts[dim]))
        self.fields[name] = replace(field, dims=(dim, *field.dims[1:]), column=values, attrs=attrs)

    def _lay_out(self, dim: str, ragged: Ragged, sizes: WindowView) -> None:
        """Anchors that share a place along `sample` share their values too."""
        along = AnchorGrid(self.grid.axes[:1], self.grid.is_padded)
        counts = WindowView(ragged.count, along, sizes.cuts, sizes.fill)
        starts = WindowView(ragged.start, along, sizes.cuts)
        totals, runs = [], []
        for first, slab in counts.slabs():
            totals.append(slab.sum(1))
            runs.append(merge_runs(starts.read(first, first + len(slab)).ravel(), slab.ravel()))
        begins, lengths = map(np.concatenate, zip(*runs, strict=True))
        self._layouts[dim] = begins, lengths
        edges = offsets_of(np.concatenate(totals))
        each_anchor = AnchorAxis.fit(np.array([0, along.size]), 1)
        grid = AnchorGrid((each_anchor, *self.grid.axes[1:]))
        start, count = (
            WindowView(MemoryColumn(each), grid, (Cut(0),)) for each in (edges[:-1], np.diff(edges))
        )
        described = [cut and cut.description for cut in sizes.cuts], sizes.fill is None
        token = digest_json([ragged.origin, along.digest, described])
        self.ragged[dim] = Ragged(start, count, make_origin(token, int(edges[-1])))


def _is_encoded(field: Field) -> bool:
    return field.column.dtype == np.uint8 and str(field.attrs.get("encoded")) in ("image", "mask")


def _are_frames(view: Column, dims: tuple[str, ...]) -> bool:
    """Whether windows that are cut along their second dimension are no single images."""
    if view.dtype != np.uint8:
        return False
    if dims[1] == STEP or dims[1].endswith(f"_{STEP}") or len(dims) > 4:
        return True
    return len(dims) == 4 and "channel" not in dims and view.shape[3] not in (1, 3, 4)
