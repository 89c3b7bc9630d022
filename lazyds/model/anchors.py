"""Where windows lie. An anchor's place is worked out from its number, so none is ever listed."""

import math
from dataclasses import dataclass
from typing import Self

import numpy as np

from lazyds.digests import digest_arrays, digest_json
from lazyds.model.column import Array, Column
from lazyds.model.provenance import Provenance
from lazyds.model.runs import Rows, offsets_of
from lazyds.threads import cached_property


@dataclass(frozen=True, eq=False)
class AnchorAxis:
    """The anchors along one dimension.

    Attributes:
        starts: Where each run that has anchors starts, and `stops` where it ends.
        bounds: The number of each such run's first anchor, and then how many there are.
        first: How far into its run that anchor lies.
    """

    starts: Rows
    stops: Rows
    bounds: Rows
    first: int
    stride: int

    @classmethod
    def fit(cls, edges: Rows, stride: int, before: int = 0, after: int = 0) -> Self:
        """Every `stride`-th place of each run that has `before` and `after` others beside it."""
        first = -(-before // stride) * stride
        counts = -((first + after - np.diff(edges)) // stride)
        used = counts > 0
        return cls(edges[:-1][used], edges[1:][used], offsets_of(counts[used]), first, stride)

    def __len__(self) -> int:
        return int(self.bounds[-1])

    def run_of(self, numbers: Rows) -> Rows | int:
        return 0 if len(self.starts) == 1 else np.searchsorted(self.bounds, numbers, "right") - 1

    def places(self, numbers: Rows) -> Rows:
        places: Rows = numbers * self.stride + self._origins[self.run_of(numbers)]
        return places

    @cached_property
    def _origins(self) -> Rows:
        return self.starts + self.first - self.bounds[:-1] * self.stride


@dataclass(frozen=True, eq=False)
class Cut:
    """What a window takes of one axis of a variable.

    Attributes:
        axis: Which of the grid's axes that is.
        offsets: From the anchor. `None` takes the anchor alone, and leaves no dimension.
    """

    axis: int
    offsets: Rows | None = None

    @cached_property
    def steps(self) -> Rows:
        return np.zeros(1, np.int64) if self.offsets is None else self.offsets

    @cached_property
    def span(self) -> int:
        return int(self.steps.max() - self.steps.min()) + 1

    @cached_property
    def is_stretch(self) -> bool:
        return bool((np.diff(self.steps) == 1).all())

    @property
    def description(self) -> list[object]:
        return [self.axis, None if self.offsets is None else self.offsets.tolist()]


@dataclass(frozen=True, eq=False)
class AnchorGrid:
    """Anchors in C order over some axes, of which `sample` is the first.

    Attributes:
        is_padded: Whether windows may reach out of their runs.
    """

    axes: tuple[AnchorAxis, ...]
    is_padded: bool = False

    @cached_property
    def size(self) -> int:
        return math.prod(map(len, self.axes))

    @cached_property
    def inner(self) -> tuple[int, ...]:
        """For each axis, how many anchors in a row share their place along it."""
        return tuple(math.prod(map(len, self.axes[n + 1 :])) for n in range(len(self.axes)))

    def numbers(self, axis: int, anchors: Rows) -> Rows:
        numbers = anchors // self.inner[axis] if self.inner[axis] > 1 else anchors
        return numbers % len(self.axes[axis]) if axis else numbers

    def places(self, axis: int, anchors: Rows) -> Rows:
        return self.axes[axis].places(self.numbers(axis, anchors))

    def covered(self, cut: Cut, anchors: Rows) -> tuple[Rows, Array | None]:
        """Each window's places, held within its run, and if it is padded which lay outside."""
        axis, numbers = self.axes[cut.axis], self.numbers(cut.axis, anchors)
        places = axis.places(numbers)[:, None] + cut.steps
        if not self.is_padded or cut.offsets is None:
            return places, None
        runs = axis.run_of(numbers)
        held = np.clip(places, axis.starts[runs, None], axis.stops[runs, None] - 1)
        return held, held != places

    @cached_property
    def digest(self) -> str:
        axes = [
            [digest_arrays([a.starts, a.stops, a.bounds]), a.first, a.stride] for a in self.axes
        ]
        return digest_json([axes, self.is_padded])


class AnchorColumn(Column):
    """Each anchor's place along one axis."""

    def __init__(self, grid: AnchorGrid, axis: int) -> None:
        self.grid, self.axis = grid, axis
        self.shape, self.dtype = (grid.size,), np.dtype(np.int64)

    def take(self, rows: Rows) -> Array:
        return self.grid.places(self.axis, rows)

    @cached_property
    def provenance(self) -> Provenance:
        return ("windows", self.grid.digest, self.axis)


class ValidColumn(Column):
    """Whether each place of a window lies within its runs, and so is not padding."""

    def __init__(self, grid: AnchorGrid, cuts: tuple[Cut, ...]) -> None:
        self.grid, self.cuts = grid, cuts
        self.shape, self.dtype = (grid.size, *(len(cut.steps) for cut in cuts)), np.dtype(bool)

    def take(self, rows: Rows) -> Array:
        valid = np.ones((len(rows), *self.shape[1:]), bool)
        for axis, cut in enumerate(self.cuts, 1):
            if (outside := self.grid.covered(cut, rows)[1]) is not None:
                np.moveaxis(valid, axis, 1)[outside] = False
        return valid

    @cached_property
    def provenance(self) -> Provenance:
        return ("windows", self.grid.digest, digest_json([cut.description for cut in self.cuts]))
