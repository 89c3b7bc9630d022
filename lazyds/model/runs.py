"""Arithmetic on runs: stretches of rows, each given by a start and a count."""

from collections.abc import Iterator
from typing import TypeAlias

import numpy as np
from numpy.typing import NDArray

Rows: TypeAlias = NDArray[np.int64]


def offsets_of(counts: Rows) -> Rows:
    """Where each run starts when they are laid end to end, and then their total."""
    offsets = np.zeros(len(counts) + 1, np.int64)
    np.cumsum(counts, out=offsets[1:])
    return offsets


def expand_runs(starts: Rows, counts: Rows) -> Rows:
    """Every row of every run, in order."""
    offsets = offsets_of(counts)
    return np.repeat(starts - offsets[:-1], counts) + np.arange(offsets[-1])


def merge_runs(starts: Rows, counts: Rows) -> tuple[Rows, Rows]:
    """The same rows in as few runs as can be: empty ones go, and ones that touch are joined."""
    starts, counts = starts[counts > 0], counts[counts > 0]
    if len(starts) < 2:
        return starts, counts
    first = np.flatnonzero(np.append(True, starts[1:] != starts[:-1] + counts[:-1]))
    return starts[first], np.add.reduceat(counts, first)


def cut_runs(bounds: Rows | int, starts: Rows, counts: Rows) -> tuple[Rows, Rows, Rows]:
    """Cut runs where they cross from one segment into the next.

    Segment `i` spans `bounds[i]` to `bounds[i + 1]`; one number is the length of them all.
    Returns, for each piece that is not empty and in order, its segment, its start within that
    segment and its length.
    """

    def segment_of(rows: Rows) -> Rows:
        if isinstance(bounds, int):
            return rows // bounds
        return np.searchsorted(bounds, rows, "right") - 1

    def start_of(segments: Rows) -> Rows:
        return segments * bounds if isinstance(bounds, int) else bounds[segments]

    starts, counts = starts[counts > 0], counts[counts > 0]
    stops = starts + counts
    first = segment_of(starts)
    pieces = segment_of(stops - 1) - first + 1
    if (pieces == 1).all():
        return first, starts - start_of(first), counts
    segments = expand_runs(first, pieces)
    begin = np.maximum(np.repeat(starts, pieces), start_of(segments))
    lengths = np.minimum(np.repeat(stops, pieces), start_of(segments + 1)) - begin
    kept = lengths > 0
    return segments[kept], (begin - start_of(segments))[kept], lengths[kept]


def group_by(keys: Rows) -> Iterator[tuple[int, Rows]]:
    """Each distinct key in ascending order, with the positions that hold it."""
    order = np.argsort(keys, kind="stable")
    ordered = keys[order]
    edges = [0, *(np.flatnonzero(ordered[1:] != ordered[:-1]) + 1).tolist(), len(keys)]
    for begin, end in zip(edges, edges[1:] if len(keys) else (), strict=False):
        yield int(ordered[begin]), order[begin:end]
