"""Arrays as a format describes them, before any axis is taken for `sample`."""

import math
from collections.abc import Callable, Set
from dataclasses import dataclass, field
from typing import Any, TypeVar

import numpy as np

from lazyds.model.column import Column
from lazyds.model.table import Ragged

T = TypeVar("T")


@dataclass(frozen=True)
class StoredArray:
    """One array. Describing it reads none of its values.

    Attributes:
        label: Which array in which file, for messages.
        dtype: What its values become: native numbers or times, or `TEXT`.
        dims: For each axis, the dimension that the file puts it on, if it does.
        column: Gives its reader, with the given axis moved to the front. A scalar is asked for 0.
        is_coord: Whether the file marks it as a coordinate.
        axis_labels: Names for axes that, unlike `dims`, say nothing about other arrays.
        ragged: If its rows vary in length, gives their starts and counts. `shape[0]` is then
            their number, and `column` gives their values end to end.
        ragged_dim: Names that dimension, where several arrays share it.
        as_bytes: If it holds byte strings, gives them as uint8: with one more axis, or ragged.
    """

    label: str
    shape: tuple[int, ...]
    dtype: np.dtype[Any]
    attrs: dict[str, Any]
    dims: tuple[str | None, ...]
    column: Callable[[int], Column]
    is_coord: bool = False
    axis_labels: tuple[str | None, ...] = ()
    ragged: Callable[[], Ragged] | None = None
    ragged_dim: str | None = None
    as_bytes: Callable[[], "StoredArray"] | None = None

    @property
    def size(self) -> int:
        return math.prod(self.shape)


@dataclass(frozen=True)
class ArrayFile:
    """What one file or store holds. A `/` in a name has become `.`.

    Attributes:
        attrs: Those of the root, and as `group.attr` those of the groups below.
        left_out: Why each thing that cannot be a variable was left out.
        names_axes: Whether the format names every axis, so that `sample` can be found by name.
        unasked: The coordinates that came along with `keys`. Files need not agree on those.
    """

    label: str
    arrays: dict[str, StoredArray]
    attrs: dict[str, Any] = field(default_factory=dict)
    left_out: dict[str, str] = field(default_factory=dict)
    names_axes: bool = False
    unasked: Set[str] = frozenset()


def axis_first(items: tuple[T, ...], axis: int) -> tuple[T, ...]:
    """A shape, or any tuple with an item for each axis, with that of `axis` moved to the front."""
    return items and (items[axis], *items[:axis], *items[axis + 1 :])
