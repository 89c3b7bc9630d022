"""Finding the samples whose values pass a test, and the runs of conformers that they leave."""

import functools
import operator
from collections.abc import Callable, Sequence
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

from lazyds.model.column import SLAB_BYTES, Array
from lazyds.model.runs import offsets_of
from lazyds.model.table import Table
from lazyds.progress import progress
from lazyds.sources.hdf5.records.layout import ConformerRuns

Mask: TypeAlias = NDArray[np.bool_]


def samples_with(table: Table, name: str, tests: Sequence[Callable[[Array], Mask]]) -> Mask:
    """For each test and each sample, whether any of the sample's values passes the test."""
    column, dim = table.fields[name].column, table.ragged_dim(name)
    ragged = table.ragged[dim] if dim else None
    longest = max((int(slab.max()) for _, slab in ragged.count.slabs()), default=1) if ragged else 1
    step = max(1, SLAB_BYTES // max(8, longest * column.row_bytes))
    found = np.zeros((len(tests), len(table)), bool)
    with progress(f"Checking {name}", len(table), unit=" samples") as advance:
        for low in range(0, len(table), step):
            high = min(low + step, len(table))
            starts = ragged.start.read(low, high) if ragged else np.arange(low, high)
            stops = starts + (ragged.count.read(low, high) if ragged else 1)
            values = column.read(int(starts[0]), int(stops[-1]))
            for row, test in zip(found, tests, strict=True):
                hits = offsets_of(test(values).sum(axis=tuple(range(1, values.ndim))))
                row[low:high] = hits[stops - starts[0]] > hits[starts - starts[0]]
            advance(high - low)
    return found


def fits_elements(table: Table, name: str, rules: list[list[int]]) -> Mask:
    """Whether each sample's atomic numbers fit any rule of an element filter."""
    numbers = sorted({abs(number) for rule in rules for number in rule})
    tests = [functools.partial(operator.eq, number) for number in numbers]
    has = dict(zip(numbers, samples_with(table, name, tests), strict=True))
    fits = np.zeros(len(table), bool)
    for rule in rules:
        fits |= np.all([has[abs(number)] == (number > 0) for number in rule], axis=0)
    return fits


def kept_runs(runs: ConformerRuns, keep: Mask) -> ConformerRuns:
    """The runs that are left of some, given whether each of their samples stays."""
    bounds = offsets_of(runs.length)
    edges = np.union1d(bounds, np.flatnonzero(keep[1:] != keep[:-1]) + 1)
    starts, lengths = edges[:-1], np.diff(edges)
    starts, lengths = starts[keep[starts]], lengths[keep[starts]]
    old = np.searchsorted(bounds, starts, "right") - 1
    return ConformerRuns(runs.record[old], runs.first[old] + starts - bounds[old], lengths)
