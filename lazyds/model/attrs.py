"""The attrs of things that are joined: files, or datasets."""

from collections.abc import Mapping, Sequence
from typing import Any

import numpy as np

# Stored numbers cannot be decoded once they are joined to others that differ in one of these.
_PACKING = ("scale_factor", "add_offset", "calendar")


def join_attrs(all_attrs: Sequence[Mapping[str, Any]]) -> tuple[dict[str, Any], list[str]]:
    """The attrs that all agree on, and the names of the rest: one's would be wrong for another."""
    first, differing = all_attrs[0], []
    for name in dict.fromkeys(name for attrs in all_attrs for name in attrs):
        if not all(name in attrs and same_value(attrs[name], first[name]) for attrs in all_attrs):
            differing.append(name)
    return {name: value for name, value in first.items() if name not in differing}, differing


def is_packing(name: str, all_attrs: Sequence[Mapping[str, Any]]) -> bool:
    """Whether an attr says how to decode the stored numbers, as a time's units do."""
    is_time = name == "units" and any(" since " in str(each.get(name)) for each in all_attrs)
    return is_time or name in _PACKING


def same_value(one: Any, other: Any) -> bool:
    """Whether two attrs or arrays are equal. NaN is equal to itself."""
    if isinstance(one, np.ndarray) and isinstance(other, np.ndarray) and one.dtype == other.dtype:
        return np.array_equal(one, other, equal_nan=one.dtype.kind in "fcmM")
    one, other = (each.tolist() if hasattr(each, "tolist") else each for each in (one, other))
    if isinstance(one, Mapping) and isinstance(other, Mapping):
        return one.keys() == other.keys() and all(same_value(one[key], other[key]) for key in one)
    if isinstance(one, list | tuple) and isinstance(other, list | tuple):
        return len(one) == len(other) and all(map(same_value, one, other))
    return repr(one) == repr(other) or (np.isscalar(one) and np.isscalar(other) and one == other)
