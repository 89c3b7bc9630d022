"""The arguments of `windows`, checked against a table."""

import numbers
import warnings
from collections.abc import Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np

from lazyds.errors import DatasetError
from lazyds.model.column import Array
from lazyds.model.runs import Rows
from lazyds.model.table import SAMPLE, Table

EDGE = "edge"
# Far more than any window has, and few enough to list.
_MOST_OFFSETS = 1 << 26
_FARTHEST = 1 << 56


@dataclass(frozen=True)
class DimensionOffsets:
    """The offsets along one dimension: the same for all variables, or those of some by name."""

    shared: Rows | None
    by_variable: dict[str, Rows]

    def of(self, name: str) -> Rows | None:
        return self.by_variable.get(name, self.shared)

    @property
    def reach(self) -> tuple[int, int]:
        """How many places windows take before their anchor, and after it."""
        lists = self.by_variable.values() if self.shared is None else [self.shared]
        every = np.concatenate([[0], *lists])
        return -int(every.min()), int(every.max())


def window_dims(table: Table, name: str) -> tuple[str, ...]:
    """The dimensions along which a variable can be cut. A ragged one's samples come first."""
    dims = table.fields[name].dims
    return (SAMPLE, *dims[1:]) if table.ragged_dim(name) else dims


def checked_offsets(table: Table, offsets: Any) -> dict[str, DimensionOffsets]:
    if not isinstance(offsets, Mapping) or not offsets:
        raise DatasetError(
            f"offsets is {offsets!r}, but must map at least one dimension to its offsets, as "
            "{'sample': [-1, 0, 1]} or {'y': 64, 'x': 64} does."
        )
    checked = {}
    for dim, given in offsets.items():
        _check_dimension(table, dim)
        if not isinstance(given, Mapping):
            checked[dim] = DimensionOffsets(_listed(given, repr(dim)), {})
            continue
        along = [name for name in table.fields if dim in window_dims(table, name)]
        if not given:
            raise DatasetError(f"There are no offsets along {dim!r}. Give some for any of {along}.")
        for name in given:
            if name not in along:
                raise DatasetError(
                    f"The dataset has no variable {name!r} along {dim!r}. Give offsets for any "
                    f"of {along}."
                )
        lists = {name: _listed(each, f"{dim!r} for {name!r}") for name, each in given.items()}
        checked[dim] = DimensionOffsets(None, lists)
    return checked


def _check_dimension(table: Table, dim: Any) -> None:
    known = [each for each in table.sizes if each not in table.ragged]
    if dim in table.ragged:
        raise DatasetError(
            f"The dimension {dim!r} is ragged, and windows need one of a fixed size: any of "
            f"{known}. Open the source with a sample for each step, and use 'sample'."
        )
    if dim not in known:
        is_renamed = dim in table.fields and table.fields[dim].dims == (SAMPLE,)
        hint = f" {dim!r} lies along 'sample', so name that." if is_renamed else ""
        raise DatasetError(f"The dataset has no dimension {dim!r}, only {known}.{hint}")


def _is_whole(value: Any) -> bool:
    return isinstance(value, numbers.Integral) and not isinstance(value, bool)


def _listed(given: Any, where: str) -> Rows:
    if _is_whole(given):
        given = range(given)
    if isinstance(given, range) and given[_MOST_OFFSETS:]:
        raise DatasetError(
            f"The window along {where} has over {_MOST_OFFSETS:,} offsets. Give fewer."
        )
    try:
        offsets = np.asarray(given)
    except ValueError:
        offsets = np.asarray(None)
    if offsets.shape == (0,):
        raise DatasetError(
            f"There are no offsets along {where}. Give a positive number, or a list."
        )
    is_list = offsets.ndim == 1 and offsets.dtype.kind in "iu"
    if not is_list or np.abs(offsets.astype(float)).max() > _FARTHEST:
        raise DatasetError(
            f"The offsets along {where} are {given!r}, but must be whole numbers of places: a "
            "list such as [-1, 0, 1], or n for range(n)."
        )
    return offsets.astype(np.int64)


def checked_strides(stride: Any, dims: list[str]) -> dict[str, int]:
    """The stride along `sample` and each of `dims`, in that order. A number is for `dims`."""
    strides = dict.fromkeys([SAMPLE, *dims], 1)
    for dim, each in (
        stride if isinstance(stride, Mapping) else dict.fromkeys(dims, stride)
    ).items():
        if dim not in strides:
            raise DatasetError(
                f"stride names the dimension {dim!r}, but anchors lie only along {list(strides)}. "
                "Give offsets along it too, or leave it out."
            )
        if not (_is_whole(each) and 0 < each <= _FARTHEST):
            raise DatasetError(
                f"The stride along {dim!r} is {each!r}, but must be a positive whole number."
            )
        strides[dim] = int(each)
    return strides


def check_pad(pad: Any) -> None:
    is_edge = isinstance(pad, str) and pad == EDGE
    if not (pad is None or is_edge or isinstance(pad, numbers.Number | np.bool_)):
        raise DatasetError(f"pad is {pad!r}, but must be None, 'edge' or a number.")


def fill_of(pad: Any, name: str, dtype: np.dtype[Any]) -> Array | None:
    """What pads a variable, or `None` for its edge. No number stands for a text or a time."""
    if pad is None or isinstance(pad, str) or dtype.kind not in "biufc":
        return None
    value = pad.item() if isinstance(pad, np.generic) else pad
    try:
        with warnings.catch_warnings(action="ignore"):
            fill = np.array(value, dtype)
        # A float may be rounded, but not to infinity.
        rounded = dtype.kind in "fc" and (np.isfinite(fill) or not np.isfinite(complex(value)))
        if rounded or fill.item() == value:
            return fill
    except (OverflowError, TypeError, ValueError):
        pass
    raise DatasetError(
        f"{name!r} is {dtype}, which cannot hold pad={pad!r}. Use another value or pad='edge', or "
        "convert or drop the variable."
    )
