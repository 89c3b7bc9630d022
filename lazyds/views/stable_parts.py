"""Which part of a split a value falls in, whatever other values there are."""

import numbers
from typing import Any

import numpy as np
import xxhash

from lazyds.errors import DatasetError
from lazyds.model.column import Array
from lazyds.model.draws import seed_of, uniform
from lazyds.model.runs import Rows


def stable_parts(values: Array, shares: Array, seed: int) -> Rows:
    """The part of each value. Users keep these across releases, so this must never change."""
    chances = uniform(seed_of("stable split", seed), _numbers(values))
    edges = np.cumsum(shares)
    return np.searchsorted(edges / edges[-1], chances, "right")


def _numbers(values: Array) -> Rows:
    """64 bits for each value. They ignore its dtype, which a new file may widen."""
    kind = values.dtype.kind
    if kind in "biu":
        return values.astype(np.int64)
    if kind == "f":
        floats = np.where(np.isnan(values), np.nan, values.astype(np.float64))
        is_whole = (np.abs(floats) < 2.0**63) & (floats == np.floor(floats))
        whole = np.where(is_whole, floats, 0).astype(np.int64)
        return np.where(is_whole, whole, floats.view(np.int64))
    if kind in "mM":
        seconds = values.astype(f"{kind}8[s]")
        rest: Rows = (values - seconds).astype("m8[ns]").astype(np.int64)
        return seconds.astype(np.int64) * 10**9 + rest
    return np.fromiter(map(_number, values.tolist()), np.int64, len(values))


def _number(value: Any) -> int:
    if isinstance(value, str):
        value = value.encode(errors="surrogatepass")
    if isinstance(value, bytes):
        return xxhash.xxh3_64_intdigest(value) >> 1
    if isinstance(value, numbers.Real) and (array := np.array([value])).dtype.kind in "biuf":
        return int(_numbers(array)[0])
    raise DatasetError(
        f"stable=True splits by text, real numbers or times, but by= holds a value of type "
        f"{type(value).__name__}. Convert the values, as with astype(str)."
    )
